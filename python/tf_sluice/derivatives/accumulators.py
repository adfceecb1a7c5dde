"""What `ForwardAccumulator` needs around constructs, where its own rules raise or waste work."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import activity, cotangents, tangents
from tf_sluice.derivatives.tangents import Tangents
from tf_sluice.ir import graphs, recording, rows
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.op_kinds import names
from tf_sluice.ir.replay import copy_op

_STEPWISE = names("Ceil Floor FloorDiv Rint Round TruncateDiv")


def plain_op_tangents(
    op_type: str,
    attrs: Any,
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    given: Tangents,
    use_batch: bool = False,
) -> Tangents | None:
    """Takes the place of TensorFlow's rule for all plain ops, and leaves most of them to it."""
    if outputs and tf.is_symbolic_tensor(outputs[0]):
        op = outputs[0].op
        if isinstance(op.graph, graphs.InnerGraph) and op.graph.hides_from_accumulators():
            return None
        # With nested accumulators, TensorFlow raises on any op without a tangent, like `x > 0`.
        is_constant = op.type in _STEPWISE or activity.blocks_gradient(op)
        if is_constant or not any(map(internals.backprop_util.IsTrainable, outputs)):
            return None
        # It also raises on any op that returns a list.
        has_lists = any(t.dtype == tf.variant for t in (*inputs, *outputs))
        if has_lists and tangents.is_linear(op) and not use_batch:
            return _list_tangents(op, given)
    return internals.forwardprop._jvp_dispatch(op_type, attrs, inputs, outputs, given, use_batch)


def _list_tangents(op: tf.Operation, given: Tangents) -> Tangents:
    inputs = [
        t if tangent is None or rows.is_unwritten(t) else graphs.local(tangent)
        for t, tangent in zip(op.inputs, given)
    ]
    outputs = tangents.applied(op, inputs)
    recording.record_copy(outputs[0].op)
    return [t if cotangents.is_differentiable(t) else None for t in outputs]


def for_each_direction(
    rule: Callable[[tf.Operation, Tangents], list[tf.Tensor]], op: tf.Operation, given: Tangents
) -> list[tf.Tensor]:
    """Applies `rule` to a construct, whose tangents may have a leading axis of directions."""
    batched = {k: t for k, t in enumerate(given) if t is not None and _has_axis(t, op.inputs[k])}
    if not batched:
        return rule(op, given)
    if effect_of(op) > Effect.CHECKS:
        raise ValueError(
            f"{op.name} draws random numbers or has side effects, which a batch of tangents would "
            "repeat. Use one ForwardAccumulator for each direction."
        )

    def one_direction(own: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        return rule(copy_op(op, op.inputs), [own.get(k, t) for k, t in enumerate(given)])

    return tf.vectorized_map(tf.autograph.experimental.do_not_convert(one_direction), batched)


def _has_axis(tangent: tf.Tensor, primal: tf.Tensor) -> bool:
    rank = cotangents.spec_of(primal).shape.rank
    return rank is not None and tangent.shape.rank == rank + 1
