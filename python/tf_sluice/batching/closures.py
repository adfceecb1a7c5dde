"""Keeps a `tf.custom_gradient` on its batched op, by batching the closure when it is called."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.batching.lanes import Lanes, Value, select
from tf_sluice.ir import custom_gradients, graphs, static
from tf_sluice.ir.block import operations_between
from tf_sluice.ir.tensor_map import TensorMap

if TYPE_CHECKING:
    from tf_sluice.batching.batcher import Batcher


def batch_custom_gradient(
    batcher: "Batcher", op: tf.Operation, inputs: Sequence[Value]
) -> list[Value]:
    """The outputs of the IdentityN that joins a function's results, arguments and variables."""
    lanes, closure = batcher.lanes, internals.ops.get_gradient_function(op)
    # Each row has a cotangent of its own, even for a result that all rows share.
    tensors = [v.tensor if v.is_list else lanes.rows_of(v) for v in inputs]
    outputs = tf.raw_ops.IdentityN(input=tensors)

    def gradient(_: tf.Operation | None, *cotangents: Any) -> list[Any]:
        given = [None if t is None else tf.convert_to_tensor(t) for t in cotangents]
        likes = [None if t is None else like for t, like in zip(given, op.outputs)]
        traced = custom_gradients.trace(op, closure, likes, densely=True)
        results = [t for t in traced.flat_results if t is not None]
        values = TensorMap(
            (a, Value(t, True)) for a, t in zip(traced.arguments, given) if a is not None
        )
        own = Lanes(lanes.size, lanes.options, lanes.active)
        captures = graphs.captures_of(traced.graph)
        found = _Forward(batcher).values(own, [i.outer for i in captures])
        values.update(zip((i.inner for i in captures), found))
        computed: Iterator[tf.Tensor] = map(
            own.rows_of, batcher.within(own, values.items()).run(results, traced.effects)
        )
        if lanes.active is not None:
            computed = (select(lanes.active, t, tf.zeros_like(t)) for t in computed)
        return [None if t is None else next(computed) for t in traced.flat_results]

    custom_gradients.register(outputs[0].op, gradient)
    return [Value(t, v.is_batched or not v.is_list, v.lengths) for t, v in zip(outputs, inputs)]


def has_closure(op: tf.Operation) -> bool:
    if op.type != "IdentityN" or any(t.dtype == tf.resource for t in op.inputs):
        return False
    try:
        return internals.ops.get_gradient_function(op) is not _PLAIN_GRADIENT
    except LookupError:  # A model loaded without its gradients.
        return False


_PLAIN_GRADIENT = internals.ops.gradient_registry.lookup("IdentityN")


class _Forward:
    """The tensors whose batched values the forward pass has, in a block or around it."""

    def __init__(self, batcher: "Batcher") -> None:
        self._batcher = batcher

    def __contains__(self, tensor: object) -> bool:
        return self._find(self._batcher, tensor) is not None

    def values(self, lanes: Lanes, tensors: Sequence[tf.Tensor]) -> list[Value]:
        """Computes anew what only the closure needs, and which was therefore never batched."""
        operations = operations_between(self, tensors, has_run=lambda op: True)
        leaves = (t for t in (*tensors, *(t for op in operations for t in op.inputs)) if t in self)
        known = [(t, self._find(self._batcher, t)) for t in leaves]
        return self._batcher.within(lanes, known).run(tensors)  # type: ignore[arg-type]

    def _find(self, batcher: "Batcher", tensor: tf.Tensor) -> Value | None:
        if tensor in batcher.values:
            return batcher.values[tensor]
        if batcher.parent is not None:
            value = self._find(batcher.parent, tensor)
            is_gathered = batcher.lanes.root is not batcher.parent.lanes.root
            return batcher.lanes.root.narrowed(value) if value and is_gathered else value
        if (source := static.source_of(tensor)) is not tensor and not self._is_around(tensor):
            return self._find(self._batcher, source)
        pfor = batcher.shared.pfor
        if tensor in pfor._conversion_map:
            converted = pfor._conversion_map[tensor]
            return Value(converted.t, converted.is_stacked)
        is_outside = self._is_around(tensor) and getattr(tensor, "op", None) not in pfor.pfor_ops
        return Value(tensor) if not tf.is_symbolic_tensor(tensor) or is_outside else None

    def _is_around(self, tensor: tf.Tensor) -> bool:
        """Whether `tensor` belongs to the graph of the `vectorized_map`, or to one around it."""
        graph = self._batcher.shared.pfor.loop_var.graph
        while graph is not None and tf.is_symbolic_tensor(tensor) and tensor.graph is not graph:
            graph = getattr(graph, "outer_graph", None)
        return graph is not None and tf.is_symbolic_tensor(tensor)
