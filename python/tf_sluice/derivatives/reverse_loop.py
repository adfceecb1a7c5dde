"""The gradient of a loop: a second loop that undoes its iterations from last to first."""

import dataclasses
import operator
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sluice import stage
from tf_sluice.derivatives import activity, cotangents
from tf_sluice.derivatives.backpropagation import Parts, Rule, backpropagate
from tf_sluice.derivatives.cotangents import Part, Rows
from tf_sluice.derivatives.draws import with_repeatable_draws
from tf_sluice.derivatives.history import History
from tf_sluice.derivatives.history_choice import choose_history
from tf_sluice.derivatives.residuals import Backward, last_id
from tf_sluice.ir import emit, graphs, rows
from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import Finals, Invariant, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.replay import Replay
from tf_sluice.ir.tensor_map import TensorMap, TensorSet

Collect = Callable[[Finals], Part]


def loop_gradient(
    op: tf.Operation, given: Sequence[tf.Tensor | None], wanted: Sequence[bool], nested: Rule
) -> list[list[Part]]:
    """The parts of the cotangent of each input of a loop op."""
    loop = with_repeatable_draws(op)
    counting = Counting(loop)
    inner = list(emit.positions_of(op))
    seeds = TensorMap((t, g) for t, g in zip(inner, given) if g is not None)
    outputs = TensorMap(zip(inner, op.outputs))
    reaching = activity.inputs_reaching(op, frozenset(k for k, t in enumerate(inner) if t in seeds))
    sources = TensorSet(t for t, is_wanted in zip(inner, wanted) if is_wanted)
    step = _Step(loop, counting, seeds, sources, TensorSet(inner[k] for k in reaching), nested)

    found: Parts = TensorMap(
        (i.inner, [seeds[i.inner]]) for i in loop.all_invariants if i.inner in seeds
    )
    if any(t in sources for t in (*step.carried, *step.contributions)):
        history = choose_history(op, loop, counting, step.backward)
        for tensor, part in _run_backward(loop, counting, step, history, seeds, outputs):
            found.setdefault(tensor, []).append(part)
    return [found.get(t, []) if t in sources else [] for t in inner]


class _Step:
    """The gradient of one iteration, appended to the graph of the forward body."""

    def __init__(
        self,
        loop: Loop,
        counting: Counting,
        seeds: TensorMap[tf.Tensor],
        sources: TensorSet,
        reaching: TensorSet,
        nested: Rule,
    ) -> None:
        last_forward_id = last_id(loop.graph)
        operations = loop.body_operations()
        varying = activity.varying_in_loop(loop, sources)
        stacks = TensorMap(
            (stack.carry.current, stack)
            for stack in rows.stacks_of(loop, counting)
            if stack.carry.current not in sources
        )
        # For each carry with a cotangent: that cotangent as the step receives and returns it.
        self.carried: TensorMap[tuple[tf.Tensor, tf.Tensor]] = TensorMap()
        # The cotangents of stacked outputs, of which each step reads its own row.
        self.scanned: list[Invariant] = []
        received: TensorMap[tf.Tensor] = TensorMap()
        parts: Parts = TensorMap()
        scope = tf.get_current_name_scope()
        with graphs.building(loop.graph) as effects, loop.graph.name_scope(scope and f"{scope}/"):
            for carry in loop.carries:
                if carry.current not in varying or carry.current not in reaching:
                    continue
                if carry.current in stacks:
                    stack = stacks[carry.current]
                    row = self._read_cotangent(stack, seeds[carry.current])
                    parts.setdefault(stack.value, []).append(row)
                else:
                    received[carry.current] = cotangents.placeholder_for(carry.current)
                    parts.setdefault(carry.next, []).append(received[carry.current])
            backpropagate(operations, parts, varying, list(loop.outer_values()), nested)
            for current, cotangent in received.items():
                returned = cotangents.total(parts.get(current, []), current)
                self.carried[current] = (cotangent, loop.graph.capture(returned))
        self.contributions: Parts = TensorMap(
            (t, [cotangents.mapped(part, loop.graph.capture) for part in parts[t]])
            for t in loop.outer_values()
            if t in parts and t in sources
        )
        # Custom gradients may use outer tensors that the forward pass does not.
        self.captured = graphs.captures_of(loop.graph, loop.outer_values())
        inputs = [*(pair[0] for _, pair in self.carried.items())]
        inputs += [i.inner for i in (*self.scanned, *self.captured)]
        results = [pair[1] for _, pair in self.carried.items()]
        results += [
            t
            for _, own in self.contributions.items()
            for p in own
            for t in cotangents.tensors_of(p)
        ]
        self.backward = Backward(TensorSet(inputs), results, effects, last_forward_id)

    def _read_cotangent(self, stack: rows.Stack, cotangent: tf.Tensor) -> tf.Tensor:
        dense = rows.dense_source(cotangent)
        outer = cotangent if dense is None else dense
        self.scanned.append(Invariant(outer, graphs.placeholder(outer)))
        is_shaped = dense is not None or stack.value.shape.is_fully_defined()
        shape = None if is_shaped else tf.shape(stack.value)
        return rows.read_row(self.scanned[-1].inner, stack.index, stack.value, shape)


def _run_backward(
    loop: Loop,
    counting: Counting,
    step: _Step,
    history: History,
    seeds: TensorMap[tf.Tensor],
    outputs: TensorMap[tf.Tensor],
) -> list[tuple[tf.Tensor, Part]]:
    """Runs the backward loop. Returns parts of the cotangents of the forward loop's inputs."""
    outer = loop.outer_values()
    initials = [seeds[t] if t in seeds else cotangents.zeros_for(outputs[t]) for t in step.carried]
    limit = history.count
    if loop.options.for_xla and history.room is not None and history.room is not limit:
        limit = tf.minimum(limit, history.room)  # Shows the bound to higher derivatives.
    last = limit - 1
    collectors: list[tuple[tf.Tensor, Collect]] = []
    with LoopBuilder(loop.options.named("grad"), limit) as builder:
        position = last - builder.counter
        replay = Replay(outer.items(), has_run=step.backward.is_forward)
        replay.values.update((i.inner, i.outer) for i in (*step.scanned, *step.captured))
        replay.values.update(
            (t, progression.at(position, t.dtype)) for t, progression in counting.inductions.items()
        )
        replay.values.update(history.restore(builder, position).items())
        for initial, (_, (received, _)) in zip(initials, step.carried.items()):
            replay.values[received] = builder.carry(initial, received.shape)
        replay.run(step.backward.outputs, step.backward.effects)
        for primal, (received, returned) in step.carried.items():
            current = replay.values[received]
            builder.update(current, replay(returned))
            collectors.append((primal, operator.itemgetter(current)))
        for inner, parts in step.contributions.items():
            summed: dict[int, list[Part]] = {}
            for part in parts:
                copy = cotangents.mapped(part, replay)
                room = _room_for(part, outer[inner], history)
                if isinstance(copy, Rows) and room is not None:
                    is_whole = _covers_in_order(part, outer[inner], counting)
                    collect = _stack_rows(builder, copy, outer[inner], position, room, is_whole)
                    collectors.append((inner, collect))
                else:
                    summed.setdefault(copy.axis if isinstance(copy, Rows) else 0, []).append(copy)
            for axis, own in summed.items():
                collectors.append((inner, _accumulate(builder, own, outer[inner], axis)))
    finals = stage.run_loop(builder.loop())
    found = [(tensor, collect(finals)) for tensor, collect in collectors]
    if not loop.options.jit_compile:
        return found
    # A loop that compiles itself may have grown a list, and cannot shrink its cotangent.
    lists = TensorMap((c.current, c.initial) for c in loop.carries if c.current.dtype == tf.variant)
    return [(t, cotangents.resized_like(p, lists[t]) if t in lists else p) for t, p in found]


def _room_for(part: Part, source: tf.Tensor, history: History) -> int | tf.Tensor | None:
    """How many iterations' worth of `part` to stack, or None to add them up as they come."""
    if not isinstance(part, Rows) or source.dtype == tf.variant:
        return None
    if history.room is not None or not isinstance(history.count, int):
        return history.room
    # Memory is to be spared, but the rows may take less of it than their sum.
    each, whole = part.values.shape.num_elements(), cotangents.spec_of(source).shape.num_elements()
    is_smaller = each is not None and whole is not None and history.count * each <= whole
    return history.count if is_smaller and part.is_lookup else None


def _accumulate(
    builder: LoopBuilder, parts: Sequence[Part], primal: tf.Tensor, axis: int
) -> Collect:
    """Sums with `axis` in front, where rows can be added in place."""
    with builder.outside():
        zeros = rows.to_first_axis(cotangents.zeros_for(primal), axis)
    running = builder.carry(zeros)
    parts = [dataclasses.replace(p, axis=0) if isinstance(p, Rows) else p for p in parts]
    builder.update(running, cotangents.total([running, *parts], running))
    return lambda finals: cotangents.first_axis_to(finals[running], axis)


def _covers_in_order(part: Rows, source: tf.Tensor, counting: Counting) -> bool:
    """Whether iteration k reads row k, and so the stacked rows are the whole cotangent."""
    progression = counting.progression(rows.unwrapped_index(part.indices))
    if part.is_lookup or progression is None or not progression.is_counter:
        return False
    count, shape = counting.static_count(), cotangents.spec_of(source).shape
    return count is not None and bool(shape.rank) and count == shape[part.axis]


def _stack_rows(
    builder: LoopBuilder,
    part: Rows,
    source: tf.Tensor,
    position: tf.Tensor,
    room: int | tf.Tensor,
    is_whole: bool,
) -> Collect:
    """Collects each iteration's rows of `source`, to be scattered once or never."""
    is_regular = part.indices.shape.is_fully_defined() or builder.options.for_xla
    part = part if is_regular else part.flattened()
    pieces = [part.values] if is_whole else [part.values, part.indices]
    pieces = list(map(builder.graph.capture, pieces))
    with builder.outside():
        stacks = [builder.add(rows.new_stack(t, position, room)) for t in pieces]

    def join(items: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
        shape = None
        # After zero iterations the list cannot tell the shape of its items.
        if like is pieces[0] and not builder.options.for_xla and not like.shape.is_fully_defined():
            leading = part.indices.shape.as_list() if is_regular else [-1]
            shape = cotangents.shape_of_rows(source, part.axis, leading)
        if is_regular:
            return rows.paddable(rows.as_dense(items, like, room, shape))
        return rows.paddable(rows.concatenated(items, like, shape))

    def collect(finals: Finals) -> Part:
        values, *indices = (join(finals[stack], t) for stack, t in zip(stacks, pieces))
        if is_whole:
            return cotangents.first_axis_to(values, part.axis)
        return dataclasses.replace(part, indices=indices[0], values=values)

    return collect
