"""Batches a loop.

If each row has its own predicate, the loop runs until the last row ends. Rows start together, so a
carry that depends on no batched value, like the counter, is still one value inside the body.

The gradient of such a loop reads each row's residuals from its own last iteration backwards. There
the longest rows start and the others join as their turn comes, so that all read the same item.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from tf_sluice import stage
from tf_sluice.batching import kinds, lists, working_set
from tf_sluice.batching.lanes import Kind, Lanes, Value, merge, select
from tf_sluice.ir import rows
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import Carry, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.read import blocks_of, read_loop
from tf_sluice.ir.tensor_map import TensorMap

if TYPE_CHECKING:
    from tf_sluice.batching.batcher import Batcher

Values = TensorMap[Value]

# A working set is gathered anew once fewer than this share of its rows are active.
_LEAST_OCCUPANCY = 0.75
_GUESSED_TRIPS = 16


def batch_loop(
    batcher: "Batcher",
    op: tf.Operation,
    inputs: Sequence[Value],
    is_used: Callable[[tf.Tensor], bool],
) -> list[Value]:
    loop = read_loop(op)
    loop = dataclasses.replace(loop, options=batcher.lanes.options_for(loop.options))
    plan = kinds.plan_of(op, [value.kind for value in inputs])
    arguments = blocks_of(op)[1].inputs
    values = TensorMap(zip(arguments, inputs))
    values.setdefault(loop.counter.current, Value(tf.constant(0)))
    outputs = TensorMap(zip(arguments, op.outputs))
    for carry in loop.all_carries:
        like = outputs.get(carry.current, carry.current)
        values[carry.current] = batcher.widened(
            values[carry.current], plan.inner[carry.current], like
        )
    if plan.is_masked:
        used = [c for c in loop.all_carries if c.current in outputs and is_used(outputs[c.current])]
        values.update(_MaskedLoop(batcher, loop, plan, used).run(values).items())
    else:
        values.update(_batch_uniform(batcher, loop, values).items())
    return [values[t] for t in arguments]


def _static_limit(loop: Loop) -> int | None:
    """XLA sizes growing lists and residuals by a bound that the op shows."""
    return Counting(loop).static_bound() if loop.options.for_xla else None


def _carry(builder: LoopBuilder, initial: Value, shape: tf.TensorShape) -> Value:
    lengths = None if initial.lengths is None else builder.carry(initial.lengths)
    return dataclasses.replace(
        initial, tensor=builder.carry(initial.tensor, shape), lengths=lengths
    )


def _batch_uniform(batcher: "Batcher", loop: Loop, initials: Values) -> Values:
    lanes = batcher.lanes
    builder = LoopBuilder(loop.options, _static_limit(loop))
    currents: Values = TensorMap([(loop.counter.current, Value(builder.counter))])
    for carry in loop.carries:
        initial = lanes.mirrored(initials[carry.current])
        if initial.is_list and kinds.writes_between(carry.current, carry.next) is None:
            initial = dataclasses.replace(initial, lanes=None)
        currents[carry.current] = _carry(
            builder, initial, batcher.shape_of(carry.current, initial.kind)
        )
    flat = [t for _, value in currents.items() for t in value.tensors()]

    def restored(tensors: Iterator[tf.Tensor]) -> list[tuple[tf.Tensor, Value]]:
        return [(t, Value.take(value.kind, tensors, value.lanes)) for t, value in currents.items()]

    def test(*tensors: tf.Tensor) -> tf.Tensor:
        inner = batcher.within(lanes, [*initials.items(), *restored(iter(tensors))])
        return inner.run([loop.predicate], loop.predicate_effects)[0].tensor

    builder.only_while(test, *flat)
    with builder:
        inner = batcher.within(lanes, [*initials.items(), *currents.items()])
        for carry, value in zip(
            loop.carries, inner.run([c.next for c in loop.carries], loop.effects)
        ):
            current = currents[carry.current]
            value = lanes.mirrored(inner.widened(value, current.kind, carry.next))
            for tensor, following in zip(current.tensors(), value.tensors()):
                builder.update(tensor, following)
    finals = stage.run_loop(builder.loop())
    return TensorMap(restored(finals[t] for t in flat))


@dataclasses.dataclass(frozen=True, eq=False)
class _State:
    """What a masked loop carries."""

    unfinished: Value
    carries: Sequence[Value]
    # For some carries, the value or the length that each row had when it ended.
    results: Sequence[Value]

    def values(self) -> list[Value]:
        return [self.unfinished, *self.carries, *self.results]

    def tensors(self) -> list[tf.Tensor]:
        return [t for value in self.values() for t in value.tensors()]

    def holding(self, values: Sequence[Value]) -> "_State":
        split = 1 + len(self.carries)
        return _State(values[0], values[1:split], values[split:])


class _MaskedLoop:
    def __init__(
        self, batcher: "Batcher", loop: Loop, plan: kinds.Plan, used: Sequence[Carry]
    ) -> None:
        self._batcher, self._loop, self._plan = batcher, loop, plan
        self._carries = loop.all_carries
        self._writes = {c: kinds.writes_between(c.current, c.next) for c in self._carries}
        self._stacks = [stack.carry for stack in rows.stacks_of(loop, Counting(loop))]
        self._recorded = [c for c in used if not self._keeps_ended_rows(c)]

    def _keeps_ended_rows(self, carry: Carry) -> bool:
        """Whether the carry itself can hold the results of rows that have ended."""
        kind = self._plan.inner[carry.current]
        if carry.current.dtype == tf.variant:
            return Kind.RAGGED in kind or not kinds.grows(self._writes[carry])
        is_regular = carry.current.shape.is_fully_defined() or self._loop.options.for_xla
        return bool(kind) and (is_regular or self._plan.key is not None)

    def run(self, initials: Values) -> Values:
        lanes = self._batcher.lanes
        self._invariants = [(t, initials[t]) for t in self._loop.outer_values()]
        self._blank = [c for c in self._stacks if rows.is_unwritten(initials[c.current].tensor)]
        carries = [initials[c.current] for c in self._carries]
        unfinished = self._test(lanes, self._invariants, carries)
        results = [self._result(lanes, initials[c.current]) for c in self._recorded]
        state = _State(unfinished, carries, results)
        moved = [t for t, value in initials.items() if value.kind]
        moved += [c.current for c in self._recorded]
        is_plain = self._plan.key is None and self._loop.options.checkpoints is None
        if is_plain and working_set.pays(
            lanes, self._loop.operations(), moved, runs=_GUESSED_TRIPS
        ):
            state = self._iterate(lanes, state, None, None, lambda s: self._phase(lanes, s))
        else:
            step = lambda s: self._step(lanes, self._invariants, s)
            # Rows that wait their turn may take longer together than any does alone.
            limit = _static_limit(self._loop) if self._plan.key is None else None
            state = self._iterate(lanes, state, limit, None, step)
        finals = TensorMap((c.current, value) for c, value in zip(self._carries, state.carries))
        for carry, result in zip(self._recorded, state.results):
            final = finals[carry.current]
            finals[carry.current] = (
                dataclasses.replace(final, lengths=result.tensor) if final.is_list else result
            )
        return finals

    def _result(self, lanes: Lanes, value: Value) -> Value:
        return Value(
            lists.lengths_of(lanes, value) if value.is_list else lanes.rows_of(value), True
        )

    def _test(
        self, lanes: Lanes, invariants: Sequence[tuple[tf.Tensor, Value]], carries: Sequence[Value]
    ) -> Value:
        """The active rows that go on."""
        currents = zip((c.current for c in self._carries), carries)
        inner = self._batcher.within(lanes, [*invariants, *currents])
        (holds,) = inner.run([self._loop.predicate], self._loop.predicate_effects)
        mask = tf.cast(tf.reshape(lanes.rows_of(holds), [lanes.size]), tf.bool)
        return Value(lanes.among_active(mask), True)

    def _iterate(
        self,
        lanes: Lanes,
        initial: _State,
        limit: int | None,
        fewest: tf.Tensor | None,
        step: Callable[[_State], _State],
    ) -> _State:
        """Repeats `step` while more than the `fewest` rows, by default none, are unfinished."""
        builder = LoopBuilder(self._loop.options, limit)
        originals = [None, *(c.current for c in (*self._carries, *self._recorded))]
        currents = []
        for original, value in zip(originals, initial.values()):
            shape = value.tensor.shape
            if original is not None and original.dtype != tf.variant:
                shape = lanes.shape_for(original.shape) if value.is_batched else original.shape
            currents.append(dataclasses.replace(_carry(builder, value, shape), lanes=None))
        current = initial.holding(currents)
        if fewest is None:
            builder.only_while(tf.reduce_any, current.unfinished.tensor)
        else:
            is_busy = lambda mask: tf.reduce_sum(tf.cast(mask, tf.int32)) > fewest
            builder.only_while(is_busy, current.unfinished.tensor)
        with builder:
            for tensor, following in zip(current.tensors(), step(current).tensors()):
                builder.update(tensor, following)
        finals = stage.run_loop(builder.loop())
        tensors = (finals[t] for t in current.tensors())
        return initial.holding([Value.take(value.kind, tensors, None) for value in currents])

    def _phase(self, lanes: Lanes, state: _State) -> _State:
        """Iterates on the unfinished rows alone, until enough of them have ended."""
        subset = working_set.WorkingSet(lanes, state.unfinished.tensor)
        invariants = [(t, subset.narrowed(value)) for t, value in self._invariants]
        narrow = state.holding(list(map(subset.narrowed, state.values())))
        count = tf.reduce_sum(tf.cast(narrow.unfinished.tensor, tf.float64))
        fewest = tf.cast(count * _LEAST_OCCUPANCY, tf.int32)
        step = lambda s: self._step(subset.lanes, invariants, s)
        narrow = self._iterate(subset.lanes, narrow, None, fewest, step)
        return state.holding(
            [
                Value(subset.scatter(old.tensor, new.tensor), True) if old.is_batched else new
                for old, new in zip(state.values(), narrow.values())
            ]
        )

    def _step(
        self, outer: Lanes, invariants: Sequence[tuple[tf.Tensor, Value]], state: _State
    ) -> _State:
        values = TensorMap(invariants)
        for carry, value in zip(self._carries, state.carries):
            values[carry.current] = dataclasses.replace(value, is_blank=carry in self._blank)
        active = state.unfinished.tensor
        if (key := self._plan.key) is not None:
            keys = outer.rows_of(self._batcher.within(outer, values.items()).run([key])[0])
            turn = tf.reduce_max(tf.where(active, keys, keys.dtype.min))
            active = tf.logical_and(active, tf.equal(keys, turn))
            values[key] = Value(turn)
        lanes = outer.only(active)
        inner = self._batcher.within(lanes, values.items())
        computed = inner.run([c.next for c in self._carries], self._loop.effects)
        following = [
            inner.widened(value, old.kind, carry.next)
            for carry, old, value in zip(self._carries, state.carries, computed)
        ]
        unfinished = self._test(lanes, invariants, following).tensor
        ending = tf.logical_and(active, tf.logical_not(unfinished))
        ended = outer.among_active(tf.logical_not(state.unfinished.tensor))
        if key is not None:
            unfinished = tf.where(active, unfinished, state.unfinished.tensor)
        results = []
        for carry, old in zip(self._recorded, state.results):
            new = self._result(lanes, following[self._carries.index(carry)])
            results.append(Value(merge(ending, new.tensor, old.tensor, ended, lanes.options), True))
        carries = [
            self._updated(outer, active, *entry)
            for entry in zip(self._carries, following, state.carries)
        ]
        return _State(Value(unfinished, True), carries, results)

    def _updated(
        self, outer: Lanes, active: tf.Tensor, carry: Carry, new: Value, old: Value
    ) -> Value:
        """The next value of a carry, in which inactive rows stay as they are."""
        if new.is_list:
            items = new.tensor
            if self._writes[carry] is None:
                item = self._batcher.typed(carry.next)()
                items = lists.selected(active, items, old.tensor, item, outer.options)
            lengths = None if new.lengths is None else select(active, new.lengths, old.lengths)
            return Value(items, new.is_batched, lengths)
        if not self._keeps_ended_rows(carry):
            return new
        idle = outer.among_active(tf.logical_not(active))
        return Value(merge(active, new.tensor, old.tensor, idle, outer.options), True)
