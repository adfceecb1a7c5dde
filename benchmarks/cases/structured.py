"""Differentiable loops around convolutions, graphs and Fourier transforms."""

from typing import Any

import numpy as np

from benchmarks.cases.registry import DIFFERENTIABLE, Program, Random, algorithm


@algorithm(DIFFERENTIABLE, (16, 16))
def convolutional_lstm(random: Random, side: int, channels: int) -> Program:
    def run(cf: Any, xp: Any, kernel: Any, bias: Any, xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            h, c = state
            gates = xp.nn.conv2d(xp.concat([x, h], 3), kernel, 1, "SAME") + bias
            i, f, g, o = xp.split(gates, 4, 3)
            c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
            h = xp.sigmoid(o) * xp.tanh(c)
            return (h, c), h

        return cf.over_time(step, xs, (xp.zeros([2, side, side, channels]),) * 2)

    kernel = random.normal(3, 3, 2 * channels, 4 * channels, scale=0.05)
    frames = random.normal(20, 2, side, side, channels)
    return Program(run, [kernel, random.normal(4 * channels), frames], 2)


@algorithm(DIFFERENTIABLE, (32, 32))
def recursive_convolution(random: Random, side: int, channels: int) -> Program:
    """One layer applied ten times. Its convolutions are large enough for TensorFlow's kernels."""

    def run(cf: Any, xp: Any, kernel: Any, bias: Any, images: Any) -> Any:
        layer = lambda x: xp.nn.relu(xp.nn.conv2d(x, kernel, 1, "SAME") + bias)
        return cf.repeat(10, layer, images)

    kernel = random.normal(3, 3, channels, channels, scale=0.06)
    images = random.normal(8, side, side, channels)
    return Program(run, [kernel, random.normal(channels, scale=0.1), images], 2)


@algorithm(DIFFERENTIABLE, (1000, 32))
def message_passing(random: Random, nodes: int, width: int) -> Program:
    def run(cf: Any, xp: Any, weights: Any, start: Any, sources: Any, targets: Any) -> Any:
        def step(h: Any) -> Any:
            received = xp.math.unsorted_segment_sum(xp.gather(h, sources), targets, nodes)
            return xp.tanh(h + 0.1 * received @ weights)

        return cf.repeat(20, step, start)

    edges = [random.integers(nodes, 5 * nodes) for _ in range(2)]
    return Program(run, [random.weights(width, width), random.normal(nodes, width), *edges], 2)


@algorithm(DIFFERENTIABLE, (2000,))
def burgers_equation(random: Random, cells: int) -> Program:
    """A finite-volume scheme with Rusanov's flux."""

    def run(cf: Any, xp: Any, start: Any) -> Any:
        def step(u: Any) -> Any:
            left, right = u[:-1], u[1:]
            speed = xp.sqrt(xp.maximum(left * left, right * right) + 1e-4)
            flux = 0.25 * (left * left + right * right) - 0.5 * speed * (right - left)
            return xp.concat([u[:1], u[1:-1] - 0.2 * (flux[1:] - flux[:-1]), u[-1:]], 0)

        return cf.repeat(500, step, start)

    return Program(run, [random.uniform(cells)])


@algorithm(DIFFERENTIABLE, (256,))
def schroedinger_equation(random: Random, points: int) -> Program:
    """The split-step Fourier method. Complex numbers run on TensorFlow's kernels."""

    def run(cf: Any, xp: Any, potential: Any, start: Any, drift: Any) -> Any:
        def step(wave: Any) -> Any:
            kick = xp.exp(xp.complex(0.0, -0.01 * (potential + xp.abs(wave) ** 2)))
            return xp.signal.ifft(drift * xp.signal.fft(kick * wave))

        return xp.abs(cf.repeat(100, step, xp.complex(start, 0.0))) ** 2

    drift = np.exp(-0.001j * np.fft.fftfreq(points, 1 / points) ** 2).astype(np.complex64)
    return Program(run, [random.uniform(points), 1 + random.uniform(points), drift], 2)
