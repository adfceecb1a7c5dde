"""Splits a long loop into a loop over blocks, each short enough for the memory budget."""

import dataclasses

import tensorflow as tf

from tf_sluice.ir.builder import LoopBuilder
from tf_sluice.ir.constructs import Finals
from tf_sluice.ir.replay import Replay
from tf_sluice.rewrites import batch, budget, sink
from tf_sluice.rewrites.outcome import Declined, Facts, Rewritten

# A shorter block would not make its products any more efficient.
_SHORTEST_BLOCK = 2


def work_in_blocks(facts: Facts) -> Rewritten | Declined:
    """Nests the loop, so that batching and sinking apply to one block at a time."""
    if refusal := budget.refusal(facts):
        return refusal
    demand = batch.Plan(facts).demand + sink.Plan(facts).demand
    if not demand.held or demand.fits(facts):
        return Declined("the loop fits the memory budget as a whole")
    length = _block_length(facts, demand)
    if length is None:
        return Declined("no block length fits the memory budget")
    return _nest(facts, length)


def _block_length(facts: Facts, demand: budget.Demand) -> int | None:
    size = demand.bytes_per_iteration()
    longest = budget.UNSIZED_BLOCK if size is None else demand.allowance(facts) // 2 // max(size, 1)
    if longest < _SHORTEST_BLOCK:
        return None
    count = facts.counting.static_count()
    if count is None:
        return longest
    # Equal blocks have static shapes, which XLA needs and the rest prefer.
    shortest = max(_SHORTEST_BLOCK, min(longest, count) // 3)
    divisors = (n for n in range(min(longest, count), shortest - 1, -1) if count % n == 0)
    return next(divisors, None if facts.loop.options.for_xla else longest)


def _nest(facts: Facts, length: int) -> Rewritten:
    loop, inductions = facts.loop, facts.counting.inductions
    count = facts.counting.count()
    carries = [c for c in loop.carries if c.current not in inductions]
    is_even = isinstance(count, int) and count % length == 0
    outer_options = dataclasses.replace(loop.options, tier="blocks")
    inner_options = dataclasses.replace(
        loop.options.named("block"),
        tier="block",
        jit_compile=False if loop.options.jit_compile is False else None,
    )
    with LoopBuilder(outer_options, -(-count // length)) as outer:
        outer.graph.function_captures.control.update(loop.graph.function_captures.control)
        states = [outer.carry(c.initial, c.current.shape) for c in carries]
        first = outer.counter * length
        limit = length if is_even else tf.minimum(count - first, length)
        with LoopBuilder(inner_options, limit) as inner:
            position = first + inner.counter
            replay = Replay(loop.outer_values().items())
            replay.values.update((t, p.at(position, t.dtype)) for t, p in inductions.items())
            replay.values.update((c.current, inner.carry(s)) for c, s in zip(carries, states))
            for carry, value in zip(carries, replay.run([c.next for c in carries], loop.effects)):
                inner.update(replay(carry.current), value)
        inner_finals = facts.run_loop(inner.loop())
        for carry, state in zip(carries, states):
            outer.update(state, inner_finals[replay(carry.current)])

    def finish(finals: Finals) -> None:
        finals.update((c.current, finals[state]) for c, state in zip(carries, states))
        finals.update((t, p.at(count, t.dtype)) for t, p in inductions.items())

    return Rewritten(outer.loop(), f"{length} iterations each", finish, is_complete=True)
