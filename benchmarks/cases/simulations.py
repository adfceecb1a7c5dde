"""Further differentiable loops, of kinds that the kernels and rewrites were not first tuned on."""

from typing import Any

import numpy as np

from benchmarks.cases.registry import DIFFERENTIABLE, Program, Random, algorithm


@algorithm(DIFFERENTIABLE, (96,))
def reaction_diffusion(random: Random, side: int) -> Program:
    """The Gray-Scott model on a torus."""

    def run(cf: Any, xp: Any, u: Any, v: Any) -> Any:
        def laplacian(a: Any) -> Any:
            return sum(xp.roll(a, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * a

        def step(state: Any) -> Any:
            u, v = state
            reaction = u * v * v
            return (
                u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u),
                v + 0.08 * laplacian(v) + reaction - 0.1 * v,
            )

        return cf.repeat(100, step, (u, v))[1]

    return Program(run, [random.uniform(side, side), random.uniform(side, side) / 2], 2)


@algorithm(DIFFERENTIABLE, (64,))
def n_bodies(random: Random, bodies: int) -> Program:
    """Softened gravity, stepped by the leapfrog method."""

    def run(cf: Any, xp: Any, masses: Any, positions: Any) -> Any:
        def step(state: Any) -> Any:
            x, speed = state
            offsets = x[None] - x[:, None]
            distances = xp.sqrt(xp.reduce_sum(offsets * offsets, 2) + 0.1)
            pulls = masses / (distances * distances * distances)
            speed = speed + 0.001 * xp.reduce_sum(offsets * pulls[:, :, None], 1)
            return x + 0.001 * speed, speed

        return cf.repeat(100, step, (positions, xp.zeros([bodies, 3])))[0]

    return Program(run, [random.uniform(bodies), random.normal(bodies, 3)], 2)


@algorithm(DIFFERENTIABLE, (8, 64))
def selective_state_space(random: Random, batch: int, width: int) -> Program:
    """A diagonal state-space layer whose step size depends on its input."""

    def run(cf: Any, xp: Any, decay: Any, gate: Any, into: Any, out_of: Any, xs: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            rate = xp.nn.softplus(x @ gate)[:, :, None]
            h = xp.exp(-rate * decay) * h + rate * x[:, :, None] * (x @ into)[:, None]
            return h, xp.reduce_sum(h * (x @ out_of)[:, None], 2)

        return cf.over_time(step, xs, xp.zeros([batch, width, 16]))

    weights = [random.weights(width, size) for size in (width, 16, 16)]
    return Program(run, [random.uniform(width, 16), *weights, random.normal(200, batch, width)], 4)


@algorithm(DIFFERENTIABLE, (200, 8))
def soft_value_iteration(random: Random, states: int, actions: int) -> Program:
    def run(cf: Any, xp: Any, rewards: Any, transitions: Any) -> Any:
        def step(values: Any) -> Any:
            expected = xp.reduce_sum(transitions * values, 2)
            return xp.reduce_logsumexp(rewards + 0.9 * expected, 1)

        return cf.repeat(50, step, xp.zeros([states]))

    odds = random.uniform(states, actions, states)
    return Program(run, [random.normal(states, actions), odds / np.sum(odds, 2, keepdims=True)])


@algorithm(DIFFERENTIABLE, (256, 64))
def unrolled_sparse_coding(random: Random, features: int, batch: int) -> Program:
    """Iterative soft thresholding with a learned dictionary."""

    def run(cf: Any, xp: Any, atoms: Any, signals: Any) -> Any:
        def step(codes: Any) -> Any:
            error = codes @ atoms - signals
            moved = codes - 0.1 * xp.matmul(error, atoms, transpose_b=True)
            return xp.nn.relu(moved - 0.01) - xp.nn.relu(-moved - 0.01)

        return cf.repeat(60, step, xp.zeros([batch, features])) @ atoms

    return Program(run, [random.weights(features, 64), random.normal(batch, 64)])
