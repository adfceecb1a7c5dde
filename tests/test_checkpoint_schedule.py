"""The checkpoint schedules, run on Python integers against a search for the optimum."""

import functools
import math

import pytest
from tf_sluice.derivatives import schedule


class IntegerMachine:
    def select(self, test, if_true, if_false):
        return if_true if test else if_false

    def table(self, size, first=0, stride=0):
        return {index: first + stride * index for index in range(size)}

    def get(self, table, index):
        return table[index]

    def put(self, table, index, value):
        assert index in table
        return {**table, index: value}

    def repeat(self, test, step, state):
        while test(state):
            state = step(state)
        return state


def repetitions(count, budget, online):
    """Reverses `count` steps, checking every state. Returns how often each step was taken."""
    machine, slots_in_use, taken = IntegerMachine(), {}, [1] * (count - 1) + [0]
    sweep = schedule.OnlineSweep(machine, budget)
    if not online:
        sweep = schedule.BinomialSweep(machine, budget, count)
    progress = sweep.start
    for step in range(count):
        progress, slot = sweep.admit(progress, step)
        slots_in_use[slot] = step
    trail, slots = sweep.finish(progress, count)

    def advance(state, start, steps, entry):
        assert state == start and steps > 0
        for step in range(start, start + steps):
            taken[step] += 1
        slots_in_use[slots[entry]] = start + steps
        return start + steps

    for target in reversed(range(count)):
        state = slots_in_use[slots[trail.newest]]
        trail, state = schedule.rewind(machine, budget, trail, target, state, advance)
        assert state == target
        trail = trail._replace(newest=trail.newest - 1)
    assert set(slots_in_use) <= set(range(budget + 1))
    return taken


@functools.cache
def fewest_steps(count, budget):
    """By trying every place for the first checkpoint."""
    if count <= 1 or budget == 0:
        return 0 if count <= 1 else math.inf
    return min(
        stride + fewest_steps(count - stride, budget - 1) + fewest_steps(stride, budget)
        for stride in range(1, count)
    )


def fewest_repetitions(count, budget):
    return next(r for r in range(count + 1) if math.comb(budget + r, r) >= count)


@pytest.mark.parametrize("budget", range(1, 9))
def test_binomial_schedule_is_optimal(budget):
    for count in range(130):
        assert sum(repetitions(count, budget, online=False)) == fewest_steps(count, budget)


@pytest.mark.parametrize("budget", range(1, 9))
def test_online_schedule_is_near_optimal(budget):
    for count in range(130):
        taken, best = repetitions(count, budget, online=True), fewest_steps(count, budget)
        assert max(taken) == fewest_repetitions(count, budget)
        assert sum(taken) <= (best if count <= math.comb(budget + 2, 2) else 4 / 3 * best)


@pytest.mark.parametrize("spare", [1 << 16, 32, 2])
def test_strides_of_the_longest_loop_fit_in_64_bits(spare):
    class Checked(IntegerMachine):
        def repeat(self, test, step, state):
            state = super().repeat(test, step, state)
            assert state[3] * state[0] < 2**63
            return state

    assert 0 < schedule.binomial_stride(Checked(), 2**31 - 1, spare) < 2**31 - 1
