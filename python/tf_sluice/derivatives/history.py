"""How the backward loop gets the forward values of the iteration that it is undoing."""

from collections.abc import Sequence
from typing import Protocol

import tensorflow as tf

from tf_sluice.derivatives import buffers, residuals, variables
from tf_sluice.ir import emit, graphs, recording, rows, static
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import LOOP_OPS, Carry, Finals, Invariant, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.read import read_loop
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
    if len(loop.inputs()) == len(op.inputs):
        return emit.finals_of(op)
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


class StackedHistory:
    """Keeps the residuals of every iteration."""

    def __init__(
        self, op: tf.Operation, loop: Loop, counting: Counting, backward: residuals.Backward
    ) -> None:
        self._op, self._loop, self._counting = op, loop, counting
        operations, handles = loop.operations(), variables.handles_of(loop)
        reads = [op for op in operations if op.type == "ReadVariableOp" and op.inputs[0] in handles]
        written = variables.written_by(operations, handles) if reads else TensorSet()
        # Only XLA would copy a variable for each iteration.
        steady = TensorMap(
            (read.outputs[0], handles[read.inputs[0]])
            for read in reads
            if loop.options.for_xla and handles[read.inputs[0]] not in written
        )
        stacks = _stacks(loop, counting)
        # A state that is stacked as it leaves an iteration is at hand as it enters the next.
        lagging = [
            c
            for c in loop.carries
            if c.next in stacks and _is_uniform(c) and c.current not in stacks
        ]
        needed, used = residuals.choose_residuals(
            backward,
            TensorSet([*loop.inputs(), *steady]),
            [*loop.outer_values(), *steady],
            counting.inductions,
            TensorSet([*stacks, *(c.current for c in lagging)]),
            loop.options.for_xla,
        )
        self._lagging = TensorMap((c.current, c) for c in lagging if c.current in TensorSet(needed))
        self.needed = list(
            TensorSet(self._lagging[t].next if t in self._lagging else t for t in needed)
        )
        self._steady = TensorMap((t, handle) for t, handle in steady.items() if t in used)

    def record(self, capacity: int | tf.Tensor | None) -> "StackedHistory":
        """Makes the op stack the residuals, in lists of `capacity` rows or growing ones."""
        op, loop, known = self._op, self._loop, self._loop.inputs()
        taken = snapshots(op, loop, [handle for _, handle in self._steady.items()])
        loop = loop.plus(invariants=dict.fromkeys(i for i in taken if i.inner not in known))
        finals, self._stacked = stack(op, loop, self._counting, self.needed, capacity)
        self._values = TensorMap(zip(self._steady, (finals[i.inner] for i in taken)))
        record_outputs(list(TensorSet(value for _, value in self._values.items())))
        note = residuals.describe(self.needed, "per iteration")
        emit.add_notes(finals[loop.counter.current].op, [note])
        self.count = trip_count(loop, self._counting, finals)
        self.room: int | tf.Tensor | None = self.count if capacity is None else capacity
        return self

    def restore(self, builder: LoopBuilder, position: tf.Tensor) -> TensorMap[tf.Tensor]:
        read = ((t, buffers.read(s, position, t)) for t, s in self._stacked.items())
        values = TensorMap([*read, *self._values.items()])
        for current, carry in self._lagging.items():
            earlier = rows.read_row(self._stacked[carry.next], tf.maximum(position - 1, 0), current)
            values[current] = tf.where(position > 0, earlier, carry.initial)
        return values


def _is_uniform(carry: Carry) -> bool:
    return carry.current.dtype.is_floating and carry.current.shape.is_fully_defined()


def stack(
    op: tf.Operation,
    loop: Loop,
    counting: Counting,
    tensors: Sequence[tf.Tensor],
    capacity: int | tf.Tensor | None,
) -> tuple[Finals, TensorMap[tf.Tensor]]:
    """Enlarges `op` to `loop` with a stack for each of `tensors`. Returns its finals, and those."""
    stacks, originals = _stacks(loop, counting), tensors
    if loop.options.for_xla:
        tensors = [rows.stacked_beside(t) if t.dtype == tf.variant else t for t in tensors]
        buffers.check_lists(loop, originals)
    else:
        tensors = list(map(_as_table, tensors))
    index = None if capacity is None else loop.counter.current
    size = counting.static_bound() if capacity is None else capacity
    with graphs.beside(op):
        added = TensorMap((t, rows.new_stack(t, index, size)) for t in tensors if t not in stacks)
    stacks.update(added.items())
    finals = enlarge(op, loop.plus(carries=[carry for _, carry in added.items()]))
    lists = [finals[stacks[t].current] for t in tensors]
    record_outputs(lists)
    if loop.options.for_xla:
        lists = [_dense_beside(items, t, capacity) for items, t in zip(lists, tensors)]
    return finals, TensorMap(zip(originals, lists))


def _as_table(tensor: tf.Tensor) -> tf.Tensor:
    """The rows that a nested loop stacked as one tensor, if their number and shape are fixed.

    A saved gradient may be compiled later, and XLA has no lists of lists.
    """
    op = tensor.op
    if op.type not in LOOP_OPS or not rows.is_list(tensor):
        return tensor
    size = rows.reserved_size(op.inputs[tensor.value_index])
    loop, current = read_loop(op), list(emit.positions_of(op))[tensor.value_index]
    counting = Counting(loop)
    row = next((t for t, c in _stacks(loop, counting).items() if c.current is current), None)
    if row is None or static.byte_size(row) is None or not size or size != counting.static_bound():
        return tensor
    return rows.stacked_beside(tensor, lambda: rows.as_dense(tensor, row, size))


def _stacks(loop: Loop, counting: Counting) -> TensorMap[Carry]:
    """The carries whose row `i` is the value of an inner tensor in iteration `i`."""
    return TensorMap(
        (stack.value, stack.carry)
        for stack in rows.stacks_of(loop, counting)
        if stack.progression.is_counter
        and (not loop.options.for_xla or stack.carry.next.op.type != "TensorListPushBack")
    )


def snapshots(op: tf.Operation, loop: Loop, handles: Sequence[tf.Tensor]) -> list[Invariant]:
    """Invariants that pass the values of variables through `op`, which does not write them."""
    taken: TensorMap[Invariant] = getattr(op, "_sluice_snapshots", TensorMap())
    op._sluice_snapshots = taken
    for handle in handles:
        if handle not in taken:
            value = variables.read_before(op, loop.outer_values()[handle])
            with loop.graph.as_default():
                taken[handle] = Invariant(value, graphs.placeholder(value))
    return [taken[handle] for handle in handles]


def record_outputs(outputs: Sequence[tf.Tensor]) -> None:
    """Lets outer tapes differentiate through outputs that one op has gained."""
    if outputs:
        recording.record_construct(outputs[0].op, [t.value_index for t in outputs])


def _dense_beside(items: tf.Tensor, like: tf.Tensor, capacity: int | tf.Tensor | None) -> tf.Tensor:
    """Under XLA a list can neither leave a compiled function nor be a row of another list."""
    return rows.stacked_beside(items, lambda: rows.as_dense(items, like, capacity))
