"""A `History` that keeps a few states of the forward loop and recomputes the others from them.

The forward loop stores states as it goes, so it runs only once. The backward loop carries the same
buffers and reuses their slots. Both are plain loops, which can be differentiated in their turn.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import stage
from tf_sluice.derivatives import buffers, history, residuals, schedule, variables
from tf_sluice.derivatives.graph_machine import GraphMachine, as_integer, as_tensors
from tf_sluice.derivatives.pure_body import pure_body, recomputation
from tf_sluice.ir import emit, graphs
from tf_sluice.ir.block import fixpoint, operations_between, skip_identities
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import Carry, Finals, Loop, Options
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap, TensorSet

# Without a request, as many checkpoints as fit in this many bytes, within these limits.
_DEFAULT_BYTES = 32 << 20
_FEWEST_BY_DEFAULT, _MOST_BY_DEFAULT = 8, 128
# The tables of a schedule are allocated before the trip count is known.
_MOST_CHECKPOINTS = 1 << 16


class Needs:
    """What it takes to compute the forward tensors that a gradient uses, at any iteration."""

    def __init__(self, loop: Loop, counting: Counting, backward: residuals.Backward) -> None:
        self.loop, self.counting = loop, counting
        given = TensorSet([*loop.outer_values(), *counting.inductions])
        used = residuals.forward_tensors_used(backward, loop.inputs(), loop.options.for_xla)
        self.wanted = [t for t in used if t not in given and skip_identities(t) not in given]
        self.body = body = pure_body(loop, self.wanted)
        unsaved = [t for t in self.wanted if t not in body.copies]
        self.wanted = [t for t in self.wanted if t in body.copies]
        changing = [
            _State(c.current, body.copies[c.current], body.copies[c.next])
            for c in loop.carries
            if c.current not in given and c.next in body.copies
        ]
        changing += [
            _State(handle, value, body.after[handle])
            for handle, value in body.before.items()
            if body.after[handle] is not value
        ]

        def inputs_of(state: frozenset[_State]) -> TensorSet:
            results = [*(body.copies[t] for t in self.wanted), *(s.next for s in state)]
            return TensorSet(t for op in operations_between((), results) for t in op.outputs)

        def grow(state: frozenset[_State]) -> list[_State]:
            inputs = inputs_of(state)
            return [s for s in changing if s.current in inputs]

        needed = fixpoint([], grow)
        inputs = inputs_of(needed)
        self.state = [s for s in changing if s in needed]
        self.saved = [t for t in body.lost if t in body.copies and body.copies[t] in inputs]
        self.saved += unsaved
        self.steady = [h for h, v in body.before.items() if v in inputs and body.after[h] is v]


@dataclasses.dataclass(frozen=True, eq=False)
class _State:
    """A carry or a written variable."""

    source: tf.Tensor  # The forward loop's inner input.
    current: tf.Tensor  # In the pure body, as is `next`.
    next: tf.Tensor


class _Store:
    """What a forward op has gained for checkpointing.

    Later gradients of the op share it. They must: TensorFlow differentiates a function again and
    again until no gradient asks for a new forward tensor.
    """

    def __init__(self, op: tf.Operation, needs: Needs) -> None:
        loop = needs.loop
        self.budget = _budget(needs)
        self.is_binomial = needs.counting.is_counted
        with graphs.beside(op):
            machine = GraphMachine(_bookkeeping(loop.options, "schedule"))
            self.sweep: Any = (
                schedule.BinomialSweep(machine, self.budget, as_integer(needs.counting.count()))
                if self.is_binomial
                else schedule.OnlineSweep(machine, self.budget)
            )
            start = as_tensors(self.sweep.start)
        with loop.graph.as_default(), graphs.clear_control_inputs():
            self.progress = tf.nest.map_structure(graphs.placeholder, start)
            following, self._slot = self.sweep.admit(
                self.progress, as_integer(loop.counter.current)
            )
        self.carries = list(map(Carry, start, self.progress, following))
        self.buffers: TensorMap[tf.Tensor] = TensorMap()

    def keep(self, op: tf.Operation, loop: Loop, source: tf.Tensor) -> None:
        """Adds a buffer for the carry or variable `source`, unless it has one."""
        if source in self.buffers:
            return
        outer = op.inputs[emit.positions_of(op)[source]]
        value = variables.read_first(loop, source) if source.dtype == tf.resource else source
        with graphs.beside(op):
            initial = buffers.new(value, outer, self.budget + 1, loop.options.for_xla)
        with loop.graph.as_default(), graphs.clear_control_inputs():
            current = self.buffers[source] = graphs.placeholder(initial)
            self.carries.append(Carry(initial, current, buffers.write(current, self._slot, value)))


class CheckpointedHistory:
    room: int | tf.Tensor | None = None

    def __init__(self, op: tf.Operation, needs: Needs, capacity: int | tf.Tensor | None) -> None:
        """Makes `op` keep checkpoints, and stack `needs.saved` in lists of `capacity` rows."""
        self._needs, loop = needs, needs.loop
        self._options = dataclasses.replace(loop.options, name=f"{loop.options.name}_recompute")
        snapshots = history.snapshots(op, loop, needs.steady)
        known = loop.inputs()
        loop = loop.plus(invariants=[i for i in snapshots if i.inner not in known])
        if needs.state:
            buffers.check_lists(needs.loop, [state.source for state in needs.state])
            self._store = store = getattr(op, "_sluice_store", None) or _Store(op, needs)
            for state in needs.state:
                store.keep(op, needs.loop, state.source)
            op._sluice_store = store
            loop = loop.plus(carries=[c for c in store.carries if c.current not in known])
        finals, self._saved = history.stack(op, loop, needs.counting, needs.saved, capacity)
        self.count = history.trip_count(loop, needs.counting, finals)
        self._steady = [finals[i.inner] for i in snapshots]
        self._buffers = [finals[self._store.buffers[s.source]] for s in needs.state]
        history.record_outputs([*self._steady, *self._buffers])
        emit.add_notes(finals[loop.counter.current].op, [self._describe()])
        self._finals: Finals = finals

    def restore(self, builder: LoopBuilder, position: tf.Tensor) -> TensorMap[tf.Tensor]:
        state = self._rewind(builder, position) if self._needs.state else []
        replay = self._iteration(position, state)
        values = TensorMap((t, buffers.read(s, position, t)) for t, s in self._saved.items())
        copies = self._needs.body.copies
        values.update((t, replay(copies[t])) for t in self._needs.wanted)
        return values

    def _rewind(self, builder: LoopBuilder, position: tf.Tensor) -> list[tf.Tensor]:
        """Builds the state with which iteration `position` began."""
        store, kinds = self._store, [state.current for state in self._needs.state]
        with builder.outside():
            progress = tf.nest.map_structure(self._finals.__getitem__, store.progress)
            left, slots = store.sweep.finish(progress, as_integer(self.count))
        trail = tf.nest.map_structure(builder.carry, left)
        kept = list(map(builder.carry, self._buffers))
        machine = GraphMachine(_bookkeeping(self._options, "segment"))

        def advance(work: Any, start: tf.Tensor, count: tf.Tensor, entry: tf.Tensor) -> Any:
            state = self._advance(work[0], tf.cast(start, tf.int32), tf.cast(count, tf.int32))
            slot = machine.get(slots, entry)
            return state, [buffers.write(b, slot, value) for b, value in zip(work[1], state)]

        slot = machine.get(slots, trail.newest)
        work = ([buffers.read(b, slot, like) for b, like in zip(kept, kinds)], kept)
        extended, (state, rewritten) = schedule.rewind(
            machine, store.budget, trail, as_integer(position), work, advance
        )
        following = [*extended._replace(newest=extended.newest - 1), *rewritten]
        for current, value in zip([*trail, *kept], following):
            builder.update(current, value)
        return state

    def _advance(
        self, state: Sequence[tf.Tensor], start: tf.Tensor, count: tf.Tensor
    ) -> list[tf.Tensor]:
        """Builds the state after `count` iterations, the first of which is `start`."""
        with LoopBuilder(self._options, count, order_effects=False) as builder:
            currents = [builder.carry(t, s.current.shape) for t, s in zip(state, self._needs.state)]
            replay = self._iteration(start + builder.counter, currents)
            for current, part in zip(currents, self._needs.state):
                builder.update(current, replay(part.next))
        finals = stage.run_loop(builder.loop())
        return [finals[current] for current in currents]

    def _iteration(self, position: tf.Tensor, state: Sequence[tf.Tensor]) -> Replay:
        """A replay of the pure body as iteration `position`."""
        needs, body = self._needs, self._needs.body
        given = TensorMap(needs.loop.outer_values().items())
        given.update((t, p.at(position, t.dtype)) for t, p in needs.counting.inductions.items())
        given.update((t, buffers.read(s, position, t)) for t, s in self._saved.items())
        replay = recomputation((body.copies[t], v) for t, v in given.items() if t in body.copies)
        replay.values.update(zip((body.before[handle] for handle in needs.steady), self._steady))
        replay.values.update(zip((part.current for part in needs.state), state))
        return replay

    def _describe(self) -> str:
        needs, parts = self._needs, []
        if needs.state:
            kind = "binomial" if self._store.is_binomial else "online"
            size = residuals.describe_size([state.current for state in needs.state])
            parts.append(f"{self._store.budget} checkpoints of {size} ({kind} schedule)")
        if needs.saved:
            parts.append(f"{residuals.describe_size(needs.saved)} per iteration")
        return f"gradient: keeps {' and '.join(parts) or 'nothing'}"


def _budget(needs: Needs) -> int:
    budget = needs.loop.options.checkpoints
    if budget is None:
        size = residuals.estimated_bytes([state.current for state in needs.state])
        budget = min(max(_DEFAULT_BYTES // max(size, 1), _FEWEST_BY_DEFAULT), _MOST_BY_DEFAULT)
    bound = needs.counting.static_bound()
    return min(budget, _MOST_CHECKPOINTS, budget if bound is None else max(bound - 1, 1))


def _bookkeeping(options: Options, role: str) -> Options:
    """For the schedule's loops, which are compiled only as part of something larger."""
    if options.jit_compile:
        options = dataclasses.replace(options, jit_compile=None, for_xla=graphs.is_for_xla())
    return options.named(role)
