"""Differentiable loops with a fixed trip count: steppers, solvers and samplers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.cases.registry import DIFFERENTIABLE, Program, Random, algorithm


def runge_kutta(slope: Callable[[Any], Any], y: Any, dt: float) -> Any:
    k1 = slope(y)
    k2 = slope(y + dt / 2 * k1)
    k3 = slope(y + dt / 2 * k2)
    k4 = slope(y + dt * k3)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


@algorithm(DIFFERENTIABLE, (1, 16), (32, 128))
def neural_ode(random: Random, batch: int, width: int) -> Program:
    steps = 100 if batch == 1 else 30

    def run(cf: Any, xp: Any, w1: Any, b1: Any, w2: Any, y0: Any) -> Any:
        slope = lambda y: xp.tanh(y @ w1 + b1) @ w2
        return cf.repeat(steps, lambda y: runge_kutta(slope, y, 1 / steps), y0)

    inputs = [
        random.weights(width, 2 * width),
        random.normal(2 * width, scale=0.1),
        random.weights(2 * width, width),
        random.normal(batch, width),
    ]
    return Program(run, inputs, 3, flops=32 * steps * batch * width**2)


@algorithm(DIFFERENTIABLE, (2,), (4096,))
def pendulums(random: Random, count: int) -> Program:
    """Damped pendulums, stepped by the semi-implicit Euler method."""
    steps = 1000 if count == 2 else 300

    def run(cf: Any, xp: Any, length: Any, damping: Any, angle: Any) -> Any:
        def step(state: Any) -> Any:
            angle, speed = state
            speed = speed - 0.005 * (9.81 / length * xp.sin(angle) + damping * speed)
            return angle + 0.005 * speed, speed

        return cf.repeat(steps, step, (angle, xp.zeros([count])))[0]

    inputs = [1 + random.uniform(count), random.uniform(count), random.uniform(count)]
    return Program(run, inputs, 3)


@algorithm(DIFFERENTIABLE, (16,), (192,))
def heat_equation(random: Random, side: int) -> Program:
    """A five-point stencil on a square with cold edges and varying conductivity."""
    steps = 300 if side == 16 else 100

    def run(cf: Any, xp: Any, conductivity: Any, start: Any) -> Any:
        def step(u: Any) -> Any:
            p = xp.pad(u, [[1, 1], [1, 1]])
            laplacian = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u
            return u + 0.1 * conductivity * laplacian

        return cf.repeat(steps, step, start)

    return Program(run, [random.uniform(side, side), random.uniform(side, side)], 2)


@algorithm(DIFFERENTIABLE, (16,), (512,))
def sinkhorn(random: Random, points: int) -> Program:
    """Entropic optimal transport, a fixed-point iteration."""
    steps = 200 if points == 16 else 50

    def run(cf: Any, xp: Any, cost: Any) -> Any:
        kernel = xp.exp(-cost / 0.1)

        def step(scalings: Any) -> Any:
            u = 1 / xp.linalg.matvec(kernel, scalings[1])
            return u, 1 / xp.linalg.matvec(kernel, u, transpose_a=True)

        u, v = cf.repeat(steps, step, (xp.ones([points]), xp.ones([points])))
        return u[:, None] * kernel * v

    return Program(run, [random.uniform(points, points)])


@algorithm(DIFFERENTIABLE, (32,), (768,))
def jacobi_solver(random: Random, unknowns: int) -> Program:
    """Solves a diagonally dominant linear system."""
    steps = 300 if unknowns == 32 else 40

    def run(cf: Any, xp: Any, matrix: Any, target: Any) -> Any:
        def step(x: Any) -> Any:
            return x + 0.5 * (target - xp.linalg.matvec(matrix, x)) / diagonal

        diagonal = xp.linalg.diag_part(matrix)
        return cf.repeat(steps, step, xp.zeros([unknowns]))

    matrix = random.weights(unknowns, unknowns) + 2 * np.eye(unknowns, dtype=np.float32)
    return Program(run, [matrix, random.normal(unknowns)], 2)


@algorithm(DIFFERENTIABLE, (1, 8), (32, 64))
def langevin_sampler(random: Random, chains: int, features: int) -> Program:
    """Unadjusted Langevin MCMC for logistic regression, with the noise drawn beforehand."""
    steps, rows = (400, 64) if chains == 1 else (100, 512)

    def run(cf: Any, xp: Any, data: Any, labels: Any, noise: Any) -> Any:
        def step(theta: Any, kick: Any) -> Any:
            errors = labels - xp.sigmoid(xp.matmul(theta, data, transpose_b=True))
            return theta + 0.002 * (errors @ data - theta) + 0.004**0.5 * kick

        return cf.scan(step, noise, xp.zeros([chains, features]))

    inputs = [
        random.normal(rows, features),
        random.integers(2, rows).astype(np.float32),
        random.normal(steps, chains, features),
    ]
    return Program(run, inputs, flops=4 * steps * chains * rows * features)
