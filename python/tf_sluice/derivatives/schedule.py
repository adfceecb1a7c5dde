"""Chooses which loop states to keep for the backward pass, and what to recompute from them.

State `i` is the one with which step `i` begins. A schedule with `budget` checkpoints uses slots
0 to `budget`: the extra one holds the state that is being worked on. State 0 is never evicted.

With a known step count the schedule is binomial, and takes the fewest steps possible (Griewank and
Walther, "Algorithm 799: revolve"). Otherwise the first sweep places checkpoints by levels (Wang,
Moin and Iaccarino, "Minimal repetition dynamic checkpointing algorithm for unsteady adjoint
calculation"), and the way back is binomial between them.

Nothing here knows TensorFlow. A `Machine` does the arithmetic, on Python integers or on tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

Integer = Any
Table = Any
S = TypeVar("S")

_PERMANENT = 1 << 40  # A level that no count of 32 bits reaches.


class Machine(Protocol):
    """What a schedule needs besides `+`, `-`, `*`, `//` and `<`."""

    def select(self, test: Any, if_true: Integer, if_false: Integer) -> Integer: ...

    def table(self, size: int, first: int = 0, stride: int = 0) -> Table: ...

    def get(self, table: Table, index: Integer) -> Integer: ...

    def put(self, table: Table, index: Integer, value: Integer) -> Table: ...

    def repeat(self, test: Callable[[S], Any], step: Callable[[S], S], state: S) -> S: ...


class Trail(NamedTuple):
    """The states at hand, oldest first."""

    newest: Integer  # The last entry in use.
    steps: Table  # The step that each entry's state begins.


def rewind(
    machine: Machine,
    budget: int,
    trail: Trail,
    target: Integer,
    work: S,
    advance: Callable[[S, Integer, Integer, Integer], S],
) -> tuple[Trail, S]:
    """Extends `trail` until its newest state is that of step `target`, the last yet to be undone.

    `advance(work, start, count, entry)` must take `count` steps from the newest state, which is
    that of step `start`, and keep the result as `entry`.
    """

    def extend(state: tuple[Trail, Integer, S]) -> tuple[Trail, Integer, S]:
        (newest, steps), start, work = state
        count = binomial_stride(machine, target + 1 - start, budget - newest)
        entry, end = newest + 1, start + count
        work = advance(work, start, count, entry)
        return Trail(entry, machine.put(steps, entry, end)), end, work

    start = machine.get(trail.steps, trail.newest)
    trail, _, work = machine.repeat(lambda s: s[1] < target, extend, (trail, start, work))
    return trail, work


def binomial_stride(machine: Machine, length: Integer, spare: Integer) -> Integer:
    """How far from its first state to put the next checkpoint in a stretch of two steps or more.

    `spare` counts the checkpoints that the stretch may use, its first state among them.
    """

    # With r repetitions of each step, they suffice for (spare + r choose r) steps.
    def widen(state: tuple[Integer, ...]) -> tuple[Integer, ...]:
        repetitions, _, short, enough = state
        repetitions += 1
        return repetitions, short, enough, enough * (spare + repetitions) // repetitions

    _, shorter, short, _ = machine.repeat(lambda s: s[3] < length, widen, (1, 0, 1, spare + 1))
    furthest = length - short + shorter
    return machine.select(short < furthest, short, furthest)


class BinomialSweep:
    """The first sweep of a loop that is known to take `count` steps."""

    def __init__(self, machine: Machine, budget: int, count: Integer) -> None:
        self._machine, self._budget = machine, budget
        empty = Trail(0, machine.table(budget + 1))
        planned, _ = rewind(machine, budget, empty, count - 1, (), lambda *_: ())
        self.start = planned._replace(newest=0)

    def admit(self, trail: Trail, step: Integer) -> tuple[Trail, Integer]:
        """The sweep's next state, and the slot to which the state of `step` goes."""
        machine = self._machine
        is_past = machine.get(trail.steps, trail.newest) < step
        slot = machine.select(is_past, trail.newest + 1, trail.newest)
        return trail._replace(newest=slot), slot

    def finish(self, trail: Trail, count: Integer) -> tuple[Trail, Table]:
        """The states that the sweep leaves, and the slot of each entry."""
        return trail, self._machine.table(self._budget + 1, stride=1)


class Levels(NamedTuple):
    """The slots, linked from the newest state to the oldest."""

    newest: Integer
    # The slot whose level rose last. The states just before it can go if their level is lower.
    promoted: Integer
    steps: Table
    levels: Table
    previous: Table


class OnlineSweep:
    """The first sweep of a loop that may end after any step. Each step takes constant time."""

    def __init__(self, machine: Machine, budget: int) -> None:
        self._machine, self._budget = machine, budget
        # All slots start out as states that can go, linked in a ring with a permanent anchor.
        anchor, size = budget + 1, budget + 2
        self.start = Levels(
            newest=anchor,
            promoted=anchor,
            steps=machine.table(size),
            levels=machine.put(machine.table(size), anchor, _PERMANENT),
            previous=machine.put(machine.table(size, first=1, stride=1), anchor, 0),
        )

    def admit(self, state: Levels, step: Integer) -> tuple[Levels, Integer]:
        """Replaces a state that can go or, failing that, the newest one, whose level then rises."""
        get, put, select = self._machine.get, self._machine.put, self._machine.select
        newest, promoted, steps, levels, previous = state
        victim = get(previous, promoted)
        evicts = get(levels, victim) < get(levels, promoted)
        slot = select(evicts, victim, newest)
        level = select(step < 1, _PERMANENT, select(evicts, 0, get(levels, newest) + 1))
        before_slot = get(previous, slot)
        previous = put(previous, promoted, select(evicts, before_slot, victim))
        previous = put(previous, slot, select(evicts, newest, before_slot))
        promoted = select(evicts, promoted, newest)
        steps, levels = put(steps, slot, step), put(levels, slot, level)
        return Levels(slot, promoted, steps, levels, previous), slot

    def finish(self, state: Levels, count: Integer) -> tuple[Trail, Table]:
        """The states that the sweep leaves, and the slot of each entry."""
        machine = self._machine

        def follow(walk: tuple[Integer, Integer, Table, Table]) -> tuple[Any, ...]:
            entry, slot, steps, slots = walk
            steps = machine.put(steps, entry, machine.get(state.steps, slot))
            slots = machine.put(slots, entry, slot)
            return entry - 1, machine.get(state.previous, slot), steps, slots

        newest = machine.select(self._budget < count, self._budget, count - 1)
        blank = machine.table(self._budget + 1)
        walk = (newest, state.newest, blank, blank)
        _, _, steps, slots = machine.repeat(lambda s: 0 < s[0], follow, walk)  # noqa: SIM300
        return Trail(newest, steps), slots
