"""What a rewrite is given and what it returns."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from tf_sluice.ir import custom_gradients, rows
from tf_sluice.ir.block import has_custom_gradient
from tf_sluice.ir.constructs import Carry, Finals, Loop
from tf_sluice.ir.counting import Counting
from tf_sluice.ir.effects import holds_custom_gradient
from tf_sluice.ir.graphs import captures_of
from tf_sluice.ir.replay import Replay
from tf_sluice.rewrites.engines import engine_for


class Facts:
    """A loop, with analyses that are made when a rewrite first asks for them."""

    def __init__(self, loop: Loop, run_loop: Callable[[Loop], Finals]) -> None:
        self.loop = loop
        self.engine = engine_for(loop)
        self.run_loop = run_loop  # Stages a loop that a rewrite nests in its result.

    @functools.cached_property
    def operations(self) -> list[tf.Operation]:
        return self.loop.operations()

    @functools.cached_property
    def counting(self) -> Counting:
        return Counting(self.loop)

    @functools.cached_property
    def count(self) -> int | tf.Tensor:
        return self.counting.count()

    @functools.cached_property
    def capacity(self) -> int | tf.Tensor:
        """The rows in a buffer of all iterations. Only batching makes it exceed `count`."""
        return rows.capacity(self.count)

    @functools.cached_property
    def has_custom_gradient(self) -> bool:
        return any(map(holds_custom_gradient, self.operations))


@dataclasses.dataclass(frozen=True, eq=False)
class Rewritten:
    loop: Loop
    what: str
    # Runs after the new loop, to add the finals of carries that it no longer has.
    finish: Callable[[Finals], None] = lambda finals: None
    is_complete: bool = False  # The later rewrites were applied to a loop inside this one.


@dataclasses.dataclass(frozen=True)
class Declined:
    why: str


Replacement = Callable[[list[tf.Tensor]], list[tf.Tensor]]


def substitute(facts: Facts, replacements: Mapping[tf.Operation, Replacement]) -> Loop:
    """The loop with the results of each given op built anew from that op's inputs.

    Outer tensors that the replacements use become invariants.
    """
    loop = facts.loop
    replay = Replay((t, t) for t in loop.inputs())
    changed: set[tf.Operation] = set()
    with loop.graph.as_default(), loop.graph.name_scope(None):
        for op in facts.operations:
            if op in replacements:
                replay.stand_in(op, replacements[op]([replay.values[t] for t in op.inputs]))
            elif not changed.isdisjoint([*(t.op for t in op.inputs), *op.control_inputs]):
                replay.copy(op)
            else:
                replay.keep(op)
                continue
            changed.add(op)
        replay.copy_spares()
    for op in filter(has_custom_gradient, changed):
        op._clear_attr(custom_gradients.ATTR)  # Saving would trace it although it is unused.
    return dataclasses.replace(
        loop,
        carries=tuple(Carry(c.initial, c.current, replay.values[c.next]) for c in loop.carries),
        invariants=(*loop.invariants, *captures_of(loop.graph, loop.outer_values())),
        predicate=replay.values[loop.predicate],
        predicate_effects=tuple(replay.copies_of(loop.predicate_effects)),
        effects=tuple(replay.copies_of(loop.effects)),
    )


def count_of(things: Sequence[object], noun: str) -> str:
    return f"{len(things)} {noun}{'' if len(things) == 1 else 's'}"
