"""Variables as values, so that a gradient sees what the forward loop saw, whatever came after."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import cotangents
from tf_sluice.ir import graphs
from tf_sluice.ir.block import skip_identities
from tf_sluice.ir.constructs import Loop
from tf_sluice.ir.effects import Effect, effect_of, inner_operations, written_resources
from tf_sluice.ir.tensor_map import TensorMap, TensorSet

# Maps an op, the value of its variable and its other inputs to its outputs and the new value.
Access = Callable[..., tuple[Sequence[tf.Tensor], tf.Tensor]]


def _reading(read: Callable[..., tf.Tensor]) -> Access:
    return lambda op, value, *inputs: ([read(op, value, *inputs)], value)


def _writing(write: Callable[..., tf.Tensor]) -> Access:
    return lambda op, value, *inputs: ([], write(value, *inputs))


def _scattering(scatter: Callable[..., tf.Tensor]) -> Access:
    def write(value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
        shape = tf.concat([tf.shape(indices), tf.shape(value)[1:]], 0)
        return scatter(value, indices[..., None], tf.broadcast_to(updates, shape))

    return _writing(write)


def _skip(
    op: tf.Operation, state: tf.Tensor, algorithm: tf.Tensor, delta: tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """A generator gives its state and adds 256 for each draw to its counter of one or two words."""
    low = state[:1] + tf.cast(delta, tf.int64) * 256
    has_high_word = tf.not_equal(algorithm, tf.random.Algorithm.THREEFRY.value)
    high = state[1:2] + tf.cast(has_high_word & (state[:1] < 0) & (low >= 0), tf.int64)
    return [tf.pad(state, [[0, 1]])[:3]], tf.concat([low, high, state[2:]], 0)


ACCESSES: dict[str, Access] = {
    "ReadVariableOp": _reading(lambda op, value: value),
    "VariableShape": _reading(lambda op, value: tf.shape(value, op.outputs[0].dtype)),
    "ResourceGatherNd": _reading(lambda op, value, indices: tf.gather_nd(value, indices)),
    "ResourceGather": _reading(
        lambda op, value, indices: tf.gather(value, indices, batch_dims=op.get_attr("batch_dims"))
    ),
    "RngReadAndSkip": _skip,
    "AssignVariableOp": _writing(lambda value, new: new),
    "AssignAddVariableOp": _writing(tf.add),
    "AssignSubVariableOp": _writing(tf.subtract),
    "ResourceScatterUpdate": _scattering(tf.tensor_scatter_nd_update),
    "ResourceScatterAdd": _scattering(tf.tensor_scatter_nd_add),
    "ResourceScatterSub": _scattering(tf.tensor_scatter_nd_sub),
    "ResourceScatterNdUpdate": _writing(tf.tensor_scatter_nd_update),
    "ResourceScatterNdAdd": _writing(tf.tensor_scatter_nd_add),
    "ResourceScatterNdSub": _writing(tf.tensor_scatter_nd_sub),
}


def assigned(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """`new`, differentiated as a read after an assignment is: towards the variable alone."""
    if not cotangents.is_differentiable(old):
        return tf.ensure_shape(new, old.shape)
    nothing = old - tf.stop_gradient(old)
    is_finite = tf.equal(nothing, nothing)
    return tf.ensure_shape(tf.stop_gradient(new), old.shape) + tf.where(is_finite, nothing, 0)


def is_variable(handle: tf.Tensor) -> bool:
    return internals.default_gradient.supports_default_grad(handle)


def handles_of(loop: Loop) -> TensorMap[tf.Tensor]:
    """For each resource that `loop` is given, the first of its inputs that names that resource."""
    first: TensorMap[tf.Tensor] = TensorMap()
    return TensorMap(
        (i.inner, first.setdefault(skip_identities(i.outer), i.inner))
        for i in loop.invariants
        if i.inner.dtype == tf.resource
    )


def written_by(
    operations: Sequence[tf.Operation],
    handles: TensorMap[tf.Tensor],
    everything: Iterable[tf.Tensor] | None = None,
) -> TensorSet:
    """The entries in `handles` of what `operations` may write, or `everything` if unclear."""
    writers = [op for op in operations if effect_of(op) == Effect.WRITES]
    written = [handles.get(skip_identities(t), None) for t in written_resources(writers)]
    if any(handle is None for handle in written) or any(map(_calls_python, writers)):
        return TensorSet((h for _, h in handles.items()) if everything is None else everything)
    return TensorSet(written)


def _calls_python(op: tf.Operation) -> bool:
    inner = (i for i in inner_operations(op) if effect_of(i) == Effect.WRITES)
    return "PyFunc" in op.type or any(map(_calls_python, inner))


def read_before(op: tf.Operation, handle: tf.Tensor) -> tf.Tensor:
    """The value with which a variable enters `op`. The caller must make it an input of `op`."""
    ordering = op.graph.experimental_acd_manager
    earlier = []
    if ordering is not None:
        earlier = [w for w in _writers(handle) if ordering._n_operations < w._id < op._id]
    with graphs.beside(op), tf.control_dependencies([*op.control_inputs, *earlier]):
        value = _read(handle)
    if ordering is not None:
        # Program order would put it after writes that follow `op`.
        ordering.run_independently(value.op)
    return value


def read_first(loop: Loop, handle: tf.Tensor) -> tf.Tensor:
    """The value with which a variable enters an iteration."""
    operations, handles = loop.body_operations(), handles_of(loop)
    with loop.graph.as_default(), graphs.clear_control_inputs():
        value = _read(handle)
    for op in operations:
        if handle in written_by([op], handles):
            op._add_control_input(value.op)
    return value


def _read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=cotangents.spec_of(handle).dtype)


def _writers(handle: tf.Tensor) -> Iterator[tf.Operation]:
    names = [skip_identities(handle)]
    for name in names:
        for op in name.consumers():
            if op.type == "Identity":
                names += op.outputs
            elif name in written_resources([op]):
                yield op
