"""Decides whether the gradient of a loop stacks residuals or recomputes them from checkpoints."""

import tensorflow as tf

from tf_sluice.derivatives import residuals
from tf_sluice.derivatives.checkpoints import CheckpointedHistory, Needs
from tf_sluice.derivatives.history import History, StackedHistory
from tf_sluice.ir import graphs
from tf_sluice.ir.constructs import Loop
from tf_sluice.ir.counting import Counting

# XLA allocates and clears a stack at the size of the loop's bound, however early the loop ends.
_LARGEST_STACK_BYTES = 1 << 30
_LARGEST_LOOSE_BOUND = 4096


def choose_history(
    op: tf.Operation, loop: Loop, counting: Counting, backward: residuals.Backward
) -> History:
    capacity: int | tf.Tensor | None = counting.static_count()
    if loop.options.for_xla:
        with graphs.beside(op):
            capacity = counting.compile_time_bound()
    is_unbounded = loop.options.for_xla and capacity is None
    stacked = None
    if loop.options.checkpoints is None and not is_unbounded:
        stacked = StackedHistory(op, loop, counting, backward)
        if not loop.options.for_xla or not _is_wasteful(stacked, counting):
            return stacked.record(capacity)
    needs = Needs(loop, counting, backward)
    if needs.saved and is_unbounded:
        raise _unbounded_error(loop, needs.saved[0].op)
    return CheckpointedHistory(op, needs, capacity)


def _is_wasteful(stacked: StackedHistory, counting: Counting) -> bool:
    bound = counting.static_bound()
    if bound is None:
        return False
    is_loose = counting.static_count() is None and bound > _LARGEST_LOOSE_BOUND
    return is_loose or bound * residuals.estimated_bytes(stacked.needed) > _LARGEST_STACK_BYTES


def _unbounded_error(loop: Loop, culprit: tf.Operation) -> ValueError:
    place = f" ({loop.options.source})" if loop.options.source else ""
    return ValueError(
        f"{loop.options.name}{place}: the gradient needs the result of {culprit.name} "
        f"({culprit.type}) in each iteration. It draws random numbers or has side effects, so it "
        "cannot be recomputed, and XLA can save it only if the loop has a bound. Pass a constant "
        "`maximum_iterations`, or use stateless random ops."
    )
