"""Chooses the forward tensors that a gradient keeps. It recomputes the rest from them.

Invariants are free, cheap ops may be repeated, and of what remains the fewest bytes are kept.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_sluice.derivatives.min_cut import UNCUTTABLE, lightest_cut
from tf_sluice.ir import op_kinds, rows, static
from tf_sluice.ir.block import has_custom_gradient, operations_between
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.tensor_map import TensorMap, TensorSet

# Keeping a tensor costs an allocation and two list ops, worth about this many bytes of copying.
_BYTES_PER_RESIDUAL = 2048
_LARGEST_REPEATED_TRANSCENDENTAL = 1024
_GUESSED_DIMENSION = 64
_SUMMARY_OPS = static.SHAPE_OPS | {"TensorListLength", "TensorListElementShape"}


@dataclasses.dataclass(frozen=True, eq=False)
class Backward:
    """The gradient ops in a graph that they share with their forward ops."""

    inputs: TensorSet  # Cotangents, and whatever else only the backward pass is given.
    outputs: Sequence[tf.Tensor]
    effects: Sequence[tf.Operation]
    last_forward_id: int

    def is_forward(self, op: tf.Operation) -> bool:
        return op._id <= self.last_forward_id


def last_id(graph: tf.Graph) -> int:
    return max((op._id for op in graph.get_operations()[-1:]), default=0)


def choose_residuals(
    backward: Backward,
    forward_inputs: TensorSet,
    fixed: Iterable[tf.Tensor],
    known: Iterable[tf.Tensor],
    kept: TensorSet,
    for_xla: bool,
) -> tuple[list[tf.Tensor], TensorSet]:
    """The tensors to keep, and all forward tensors that the backward pass then reads.

    Args:
      backward: what needs them.
      forward_inputs: the inputs of the forward block.
      fixed: inputs that never change. Work on them alone is done once, however costly.
      known: inputs that the backward pass has anyway.
      kept: tensors that the forward pass outputs already.
      for_xla: whether shapes must stay compile-time constants.
    """
    fixed, free = TensorSet(fixed), TensorSet(known)
    free.update(fixed)
    operations, forward, demanded = _split(backward, forward_inputs, for_xla)
    repeatable: TensorMap[Sequence[tf.Tensor]] = TensorMap()
    shape_like, bounded = TensorSet(), TensorSet()
    for op in operations:
        outputs = [t for t in op.outputs if t not in forward_inputs]
        if effect_of(op) != Effect.NONE or has_custom_gradient(op) or op.type == "FakeParam":
            continue
        if for_xla:
            _classify_for_xla(op, shape_like, bounded)
        is_cheap = _is_cheap(op, free) or any(t in bounded or t in shape_like for t in outputs)
        if all(t in fixed for t in op.inputs) and (len(fixed) or not op.inputs):
            fixed.update(outputs if _is_hoistable(op) else ())
            is_cheap = is_cheap or _is_hoistable(op)
        if is_cheap and all(t in free for t in op.inputs):
            free.update(outputs)
        elif is_cheap:
            repeatable.update((t, [i for i in op.inputs if i not in free]) for t in outputs)

    def weight(tensor: tf.Tensor) -> int:
        if tensor in kept:
            return 0
        if tensor in repeatable and (tensor in shape_like or tensor in bounded):
            return UNCUTTABLE
        return _BYTES_PER_RESIDUAL + _estimated_bytes(tensor)

    candidates = TensorSet(t for t in forward if t not in free)
    cut = set(
        lightest_cut(
            [id(t) for t in demanded if t in candidates],
            {id(t): [id(i) for i in inputs] for t, inputs in repeatable.items()},
            {id(t): weight(t) for t in candidates},
        )
    )
    chosen = TensorSet(t for t in candidates if id(t) in cut)
    stops = TensorSet([*chosen, *forward_inputs])
    repeated = operations_between(stops, demanded, has_run=lambda op: True)
    return list(chosen), TensorSet([*demanded, *(t for op in repeated for t in op.inputs)])


def forward_tensors_used(backward: Backward, forward_inputs: TensorSet, for_xla: bool) -> TensorSet:
    return _split(backward, forward_inputs, for_xla)[2]


def _split(
    backward: Backward, forward_inputs: TensorSet, for_xla: bool
) -> tuple[list[tf.Operation], TensorSet, TensorSet]:
    """The forward ops behind `backward`, all forward tensors, and those that gradient ops use."""
    stops = TensorSet([*forward_inputs, *backward.inputs])
    operations = operations_between(stops, backward.outputs, backward.effects, backward.is_forward)
    # The gradient of a nested construct gives it new inputs, which are forward whatever their age.
    feeding: set[tf.Operation] = set()
    for op in reversed(operations):
        if op in feeding or backward.is_forward(op):
            feeding.update([op, *(t.op for t in op.inputs)])
    forward, demanded = TensorSet(forward_inputs), TensorSet(backward.outputs)
    forward_operations = []
    for op in operations:
        if op in feeding or _may_move_forward(op, forward, for_xla):
            forward.update(op.outputs)
            forward_operations.append(op)
        else:
            demanded.update(op.inputs)
    return forward_operations, forward, TensorSet(t for t in demanded if t in forward)


def _may_move_forward(op: tf.Operation, forward: TensorSet, for_xla: bool) -> bool:
    """Whether a gradient op only sums up forward tensors, which then need not be kept."""
    if op.control_inputs:
        return False
    if op.type == "TensorListStack" and for_xla:  # XLA cannot stack lists, only dense tensors.
        return op.inputs[0] in forward
    return op.type == "Const" or (op.type in _SUMMARY_OPS and all(t in forward for t in op.inputs))


def _is_hoistable(op: tf.Operation) -> bool:
    return op.type in op_kinds.CHEAP_OR_TRANSCENDENTAL or op.type in op_kinds.PRODUCTS


def _is_cheap(op: tf.Operation, free: TensorSet) -> bool:
    if op.type in op_kinds.TRANSCENDENTAL:
        # In single precision they cost less than a trip to memory and back.
        result = op.outputs[0]
        return (
            result.dtype == tf.float32
            or _estimated_elements(result) <= _LARGEST_REPEATED_TRANSCENDENTAL
        )
    if any(t.dtype == tf.variant and t not in free for t in op.inputs):
        return False  # A second reference to a list would make every write copy it.
    is_lookup = op.type in ("GatherV2", "GatherNd") or rows.row_read(op) is not None
    if is_lookup and op.inputs[0] not in free:
        return op.inputs[0].shape.is_fully_defined()
    return is_lookup or op.type in op_kinds.CHEAP or op.type in _SUMMARY_OPS


def _classify_for_xla(op: tf.Operation, shape_like: TensorSet, bounded: TensorSet) -> None:
    """Finds what XLA cannot keep in a buffer: shapes, and tensors whose size follows a value."""
    if op.type in static.SHAPE_OPS:
        shape_like.update(op.outputs)
    variable = [t for t in op.inputs if t.op.type != "Const"]
    if variable and all(t in shape_like for t in variable):
        shape_like.update(t for t in op.outputs if t.dtype.is_integer)
    sizes_follow_values = op.type in op_kinds.SIZED_BY_VALUES and any(
        t.op.type != "Const" and t not in shape_like
        for t in op.inputs[op_kinds.SIZED_BY_VALUES[op.type] :]
    )
    if (sizes_follow_values and rows.row_read(op) is None) or any(t in bounded for t in op.inputs):
        bounded.update(t for t in op.outputs if not t.shape.is_fully_defined())


def _estimated_elements(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        return _GUESSED_DIMENSION**2
    return math.prod(_GUESSED_DIMENSION if size is None else size for size in tensor.shape)


def _estimated_bytes(tensor: tf.Tensor) -> int:
    if tensor.op.type in _SUMMARY_OPS:
        return 0
    return _estimated_elements(tensor) * (tensor.dtype.size or 8)


def estimated_bytes(tensors: Iterable[tf.Tensor]) -> int:
    return sum(map(_estimated_bytes, tensors))


def describe(residuals: Sequence[tf.Tensor], unit: str) -> str:
    """A note for `explain`."""
    return f"gradient: keeps {len(residuals)} tensors, {describe_size(residuals)} {unit}"


def describe_size(tensors: Sequence[tf.Tensor]) -> str:
    sizes = [static.byte_size(t) for t in tensors]
    return f"{'at least ' if None in sizes else ''}{sum(filter(None, sizes)):,} bytes"
