"""How the backward loop gets the forward values of the iteration that it is undoing."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import residuals
from tf_sluice.ir import emit, graphs, recording, rows
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import Finals, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.tensor_map import TensorMap, TensorSet


class History(Protocol):
    # The number of forward iterations.
    count: int | tf.Tensor
    # How many rows the backward loop may stack, or None if its memory must stay bounded.
    room: int | tf.Tensor | None

    def restore(self, builder: LoopBuilder, position: tf.Tensor) -> TensorMap[tf.Tensor]:
        """Values, in the backward body, from which all forward tensors of `position` follow.

        Invariants and inductions are left to the caller. Positions arrive from last to first.
        """


def enlarge(op: tf.Operation, loop: Loop) -> Finals:
    """The finals of `loop`, which is that of `op` with more carries."""
    if not emit.is_frozen(op):
        return emit.enlarge_loop(op, loop)
    require_repeatable(op)
    with graphs.beside(op), tf.control_dependencies(op.control_inputs):
        return emit.emit_loop(loop)[1]


def require_repeatable(op: tf.Operation) -> None:
    if effect_of(op) > Effect.CHECKS:
        raise ValueError(
            f"{op.name} draws random numbers or has side effects, and a Session has run its graph "
            "already. Build its gradient before the first Session.run."
        )


def trip_count(loop: Loop, counting: Counting, finals: Finals) -> int | tf.Tensor:
    count = counting.static_count()
    return finals[loop.counter.current] if count is None else count


@dataclasses.dataclass(eq=False)
class StackedHistory:
    """Keeps the residuals of every iteration."""

    count: int | tf.Tensor
    room: int | tf.Tensor | None
    stacked: TensorMap[tf.Tensor]

    @classmethod
    def record(
        cls,
        op: tf.Operation,
        loop: Loop,
        counting: Counting,
        backward: residuals.Backward,
        capacity: int | tf.Tensor | None,
    ) -> "StackedHistory":
        """Makes `op` stack what `backward` needs, in lists of `capacity` rows or growing ones."""
        for_xla = loop.options.for_xla
        stacks = TensorMap(
            (stack.value, stack.carry)
            for stack in rows.stacks_of(loop, counting)
            if stack.progression.is_counter
            and (not for_xla or stack.carry.next.op.type != "TensorListPushBack")
        )
        needed = residuals.choose_residuals(
            backward,
            loop.inputs(),
            loop.outer_values(),
            counting.inductions,
            TensorSet(stacks),
            for_xla,
        )
        index = None if capacity is None else loop.counter.current
        size = counting.static_bound() if capacity is None else capacity
        with graphs.beside(op):
            added = TensorMap(
                (t, rows.new_stack(t, index, size)) for t in needed if t not in stacks
            )
        stacks.update(added.items())
        finals = enlarge(op, loop.plus(carries=[carry for _, carry in added.items()]))
        lists = [finals[stacks[t].current] for t in needed]
        record_outputs(lists)
        emit.add_notes(
            finals[loop.counter.current].op, [residuals.describe(needed, "per iteration")]
        )
        if for_xla:
            lists = [_dense_beside(items, t, capacity) for items, t in zip(lists, needed)]
        count = trip_count(loop, counting, finals)
        return cls(count, count if capacity is None else capacity, TensorMap(zip(needed, lists)))

    def restore(self, builder: LoopBuilder, position: tf.Tensor) -> TensorMap[tf.Tensor]:
        return TensorMap((t, rows.read_row(s, position, t)) for t, s in self.stacked.items())


def record_outputs(outputs: Sequence[tf.Tensor]) -> None:
    """Lets outer tapes differentiate through outputs that one op has gained."""
    if outputs:
        recording.record_construct(outputs[0].op, [t.value_index for t in outputs])


def _dense_beside(items: tf.Tensor, like: tf.Tensor, capacity: int | tf.Tensor | None) -> tf.Tensor:
    """Under XLA a list can neither leave a compiled function nor be a row of another list."""
    if like.dtype == tf.variant:
        return items
    # Higher orders repeat until no gradient asks for a new forward tensor.
    for consumer in items.consumers():
        if hasattr(consumer, "_sluice_residual"):
            recording.record_copy(consumer)
            return consumer.outputs[0]
    with graphs.beside(items.op):
        dense = rows.as_dense(items, like, capacity)
    dense.op._sluice_residual = True
    internals.handle_data_util.copy_handle_data(like, dense)
    return dense
