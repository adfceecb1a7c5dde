"""How ordinary ops are batched: by a rule here, by pfor's converter, or else row by row.

The rules cover indexing that loops and their gradients do at every step, where pfor would loop.
"""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sluice import stage
from tf_sluice import tf_internals as internals
from tf_sluice.batching import kinds
from tf_sluice.batching.lanes import Lanes, Value
from tf_sluice.ir import rows, static
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.op_kinds import names
from tf_sluice.ir.replay import copy_op

Rule = Callable[[Lanes, tf.Operation, Sequence[Value]], tf.Tensor | None]

# Any values are safe in the inputs of these ops and in their derivatives, which are constant.
_HARMLESS = static.SHAPE_OPS | names(
    """Add AddN AddV2 Cast ConcatV2 Equal ExpandDims Greater GreaterEqual Identity
    IdentityN Less LessEqual LogicalAnd LogicalNot LogicalOr Neg NotEqual Pack Select SelectV2
    Squeeze StopGradient Sub Transpose Unpack ZerosLike"""
)
# The same holds for the first input of these.
_READS = names("BroadcastTo GatherNd GatherV2 Reshape Slice StridedSlice Sum TensorScatterAdd")
# pfor would print all rows at once, the inactive ones too.
_PRINTS = frozenset(["Print", "PrintV2", "StringFormat"])


def convert(
    lanes: Lanes,
    op: tf.Operation,
    inputs: Sequence[Value],
    pfor: Callable[[], object],
    may_loop: bool,
) -> Sequence[Value]:
    harmless = len(inputs) if op.type in _HARMLESS else int(op.type in _READS)
    inputs = [*inputs[:harmless], *map(lanes.mirrored, inputs[harmless:])]
    is_mirrored = all(value.lanes is lanes or not value.is_batched for value in inputs)
    outputs = _by_rule(lanes, op, inputs)
    if outputs is None and not (op.type in _PRINTS and lanes.active is not None):
        outputs = _by_pfor(op, inputs, pfor)
    if outputs is None:
        if not may_loop and op.type not in _PRINTS:
            raise ValueError(
                f"No pfor vectorization defined for {op.name} ({op.type}) with these inputs, and "
                "fallback_to_while_loop is off."
            )
        return _row_by_row(lanes, op, inputs)
    # Each row draws its own random numbers, and so no longer follows the donor.
    is_mirrored &= not op._is_stateful
    return [dataclasses.replace(v, lanes=lanes if is_mirrored else None) for v in outputs]


def _by_rule(lanes: Lanes, op: tf.Operation, inputs: Sequence[Value]) -> list[Value] | None:
    result = _RULES[op.type](lanes, op, inputs) if op.type in _RULES else None
    return None if result is None else [Value(result, True)]


def _by_pfor(
    op: tf.Operation, inputs: Sequence[Value], pfor: Callable[[], object]
) -> list[Value] | None:
    converter = internals.pfor._pfor_converter_registry.get(op.type)
    if converter is None:
        return None
    wrapped = [internals.pfor.wrap(tf.convert_to_tensor(v.tensor), v.is_batched) for v in inputs]
    try:
        results = converter(internals.pfor._PforInput(pfor(), op, wrapped))
    except internals.pfor.ConversionNotImplementedError:
        return None
    if isinstance(results, tf.Operation):
        return []
    results = [results] if isinstance(results, internals.pfor.WrappedTensor) else results
    return [Value(result.t, result.is_stacked) for result in results]


def _row_by_row(lanes: Lanes, op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    """Runs `op` once for each active row, in order."""
    lists = [t for t, v in zip(op.inputs, inputs) if v.is_list and v.kind]
    lists += [t for t in op.outputs if t.dtype in (tf.variant, tf.resource)]
    if lists:
        raise ValueError(
            f"vectorized_map cannot batch {op.name} ({op.type}), as each row would need its own "
            f"{lists[0].dtype.name} {lists[0].name}."
        )
    # XLA would give every row the size of one of them, and it cannot check that they agree.
    if lanes.options.for_xla and kinds.is_sized_per_row(op, [value.kind for value in inputs]):
        raise ValueError(
            f"Under XLA, vectorized_map cannot batch {op.name} ({op.type}), whose size may differ "
            "from row to row. Use a mask, or tf.slice with one size for all rows."
        )
    count, order = lanes.size, None
    if lanes.active is not None:
        count, order = tf.reduce_sum(tf.cast(lanes.active, tf.int32)), active_first(lanes.active)
        count = tf.minimum(count, lanes.size)  # Shows the bound to gradients under XLA.
    with LoopBuilder(lanes.options.named("rows"), count) as builder:
        row = builder.counter if order is None else tf.gather(order, builder.counter)
        arguments = [rows.read_row(v.tensor, row) if v.is_batched else v.tensor for v in inputs]
        results = copy_op(op, arguments).outputs
        for result, original in zip(results, op.outputs):
            result.set_shape(original.shape)
        with builder.outside():
            stacks = [builder.add(rows.new_stack(t, row, lanes.size)) for t in results]
    finals = stage.run_loop(builder.loop())
    return [Value(rows.as_dense(finals[s], t, lanes.size), True) for s, t in zip(stacks, results)]


def active_first(active: tf.Tensor) -> tf.Tensor:
    """The numbers of all rows: the active ones in order, then the others."""
    ones = tf.cast(active, tf.int32)
    numbers = tf.range(static.dimension(active, 0))
    before = tf.cumsum(ones, exclusive=True)
    places = tf.where(active, before, tf.reduce_sum(ones) + numbers - before)
    return tf.scatter_nd(places[:, None], numbers, tf.shape(numbers))


def _read_row(lanes: Lanes, op: tf.Operation, inputs: Sequence[Value]) -> tf.Tensor | None:
    """`x[i]` and `tf.gather(x, i)` stay row reads, whose gradient costs one row."""
    source, index = inputs[:2]
    read = rows.row_read(op)
    if op.type == "GatherV2" and read is None:
        axis = static.integer_of(op.inputs[2])
        if axis is None or index.is_batched or op.get_attr("batch_dims"):
            return None
        return tf.gather(source.tensor, index.tensor, axis=axis + (axis >= 0))
    if read is None or (op.type == "StridedSlice" and static.value_of(index.tensor) is not None):
        return None
    position = index.tensor
    if op.type == "StridedSlice":
        position = position[..., op.get_attr("shrink_axis_mask").bit_length() - 1]
    axis = read.axis + source.is_batched
    position = dataclasses.replace(read, axis=axis).checked_index(position, source.tensor)
    if not index.is_batched:
        return rows.read_row(source.tensor, position, axis=axis)
    if source.is_batched:
        return tf.gather(source.tensor, position, axis=axis, batch_dims=1)
    found = tf.gather(source.tensor, position, axis=axis)
    return rows.to_first_axis(found, axis)


def _subscript_gradient(
    lanes: Lanes, op: tf.Operation, inputs: Sequence[Value]
) -> tf.Tensor | None:
    """The gradient of `x[i]` with an index for each row."""
    shape, begin, _, _, given = inputs
    is_first_axis = op.get_attr("shrink_axis_mask") == 1 and op.inputs[1].shape == [1]
    if not is_first_axis or shape.is_batched or not begin.is_batched:
        return None
    index = tf.cast(begin.tensor[:, 0], tf.int32)
    index = tf.where(index < 0, index + tf.cast(shape.tensor[0], tf.int32), index)
    places = tf.stack([tf.range(lanes.size), index], 1)
    return tf.scatter_nd(places, lanes.rows_of(given), lanes.sized(shape.tensor))


def _numbered(lanes: Lanes, indices: Value) -> tf.Tensor | None:
    """Indices for the `_nd` ops, each with the number of its row in front."""
    places = lanes.rows_of(indices)
    if places.shape.rank is None:
        return None
    numbers = tf.cast(tf.range(lanes.size), places.dtype)
    numbers = tf.reshape(numbers, [lanes.size, *[1] * (places.shape.rank - 1)])
    column = tf.broadcast_to(numbers, tf.concat([tf.shape(places)[:-1], [1]], 0))
    column.set_shape(places.shape[:-1].concatenate([1]))
    return tf.concat([column, places], -1)


def _gather_nd(lanes: Lanes, op: tf.Operation, inputs: Sequence[Value]) -> tf.Tensor | None:
    source, indices = inputs
    places = _numbered(lanes, indices) if source.is_batched else indices.tensor
    return None if places is None else tf.gather_nd(source.tensor, places)


def _scatter_nd(lanes: Lanes, op: tf.Operation, inputs: Sequence[Value]) -> tf.Tensor | None:
    indices, updates, shape = inputs
    if shape.is_batched or (places := _numbered(lanes, indices)) is None:
        return None
    sizes = tf.cast(lanes.sized(shape.tensor), places.dtype)
    return tf.scatter_nd(places, lanes.rows_of(updates), sizes)


def _scatter_into(lanes: Lanes, op: tf.Operation, inputs: Sequence[Value]) -> tf.Tensor | None:
    target, indices, updates = inputs
    if (places := _numbered(lanes, indices)) is None:
        return None
    return copy_op(op, [lanes.rows_of(target), places, lanes.rows_of(updates)]).outputs[0]


def _pass_on(lanes: Lanes, op: tf.Operation, inputs: Sequence[Value]) -> tf.Tensor | None:
    if op.type == "PlaceholderWithDefault":
        shape = lanes.shape_for(op.outputs[0].shape)
        return tf.compat.v1.placeholder_with_default(inputs[0].tensor, shape)
    return copy_op(op, [inputs[0].tensor]).outputs[0]


_RULES: dict[str, Rule] = {
    "GatherV2": _read_row,
    "StridedSlice": _read_row,
    "StridedSliceGrad": _subscript_gradient,
    "GatherNd": _gather_nd,
    "ScatterNd": _scatter_nd,
    **{f"TensorScatter{k}": _scatter_into for k in ("Add", "Max", "Min", "Sub", "Update")},
    **dict.fromkeys(
        ["Identity", "PlaceholderWithDefault", "PreventGradient", "Snapshot"], _pass_on
    ),
}
