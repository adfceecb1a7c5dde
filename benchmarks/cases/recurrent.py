"""Differentiable loops over a sequence: recurrent cells, filters and dynamic programming."""

from typing import Any

import numpy as np

from benchmarks.cases.registry import DIFFERENTIABLE, Program, Random, algorithm


@algorithm(DIFFERENTIABLE, (1, 32), (32, 256))
def rnn(random: Random, batch: int, width: int) -> Program:
    steps = 500 if batch == 1 else 100

    def run(cf: Any, xp: Any, wx: Any, wh: Any, bias: Any, xs: Any) -> Any:
        return cf.scan(lambda h, x: xp.tanh(x @ wx + h @ wh + bias), xs, xp.zeros([batch, width]))

    weights = [random.weights(width, width), random.weights(width, width), random.normal(width)]
    inputs = [*weights, random.normal(steps, batch, width)]
    return Program(run, inputs, 3, flops=4 * steps * batch * width**2, gradient_cost=2.5)


@algorithm(DIFFERENTIABLE, (1, 64), (4, 256), (16, 128), (64, 256))
def lstm(random: Random, batch: int, width: int) -> Program:
    steps = {1: 200, 64: 50}.get(batch, 100)

    def run(cf: Any, xp: Any, kernel: Any, bias: Any, xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            h, c = state
            i, f, g, o = xp.split(xp.concat([x, h], 1) @ kernel + bias, 4, 1)
            c = xp.sigmoid(f) * c + xp.sigmoid(i) * xp.tanh(g)
            h = xp.sigmoid(o) * xp.tanh(c)
            return (h, c), h

        return cf.over_time(step, xs, (xp.zeros([batch, width]), xp.zeros([batch, width])))

    inputs = [
        random.weights(2 * width, 4 * width),
        random.normal(4 * width, scale=0.1),
        random.normal(steps, batch, width),
    ]
    return Program(run, inputs, 2, flops=16 * steps * batch * width**2, gradient_cost=2.5)


@algorithm(DIFFERENTIABLE, (8, 32), (32, 192))
def gru(random: Random, batch: int, width: int) -> Program:
    steps = 200 if batch == 8 else 80

    def run(cf: Any, xp: Any, wx: Any, wh: Any, bias: Any, xs: Any) -> Any:
        def step(h: Any, x: Any) -> Any:
            xz, xr, xn = xp.split(x @ wx + bias, 3, 1)
            hz, hr, hn = xp.split(h @ wh, 3, 1)
            z = xp.sigmoid(xz + hz)
            return z * h + (1 - z) * xp.tanh(xn + xp.sigmoid(xr + hr) * hn)

        return cf.scan(step, xs, xp.zeros([batch, width]))

    inputs = [
        random.weights(width, 3 * width),
        random.weights(width, 3 * width),
        random.normal(3 * width, scale=0.1),
        random.normal(steps, batch, width),
    ]
    return Program(run, inputs, 3, flops=12 * steps * batch * width**2, gradient_cost=2.5)


@algorithm(DIFFERENTIABLE, (1, 8), (16, 48))
def hmm_likelihood(random: Random, batch: int, states: int) -> Program:
    """The forward algorithm in log space, as in a CRF's normaliser."""

    def run(cf: Any, xp: Any, transitions: Any, emissions: Any) -> Any:
        def step(alpha: Any, emission: Any) -> Any:
            return xp.reduce_logsumexp(alpha[:, :, None] + transitions, 1) + emission

        return xp.reduce_logsumexp(cf.foldl(step, emissions, xp.zeros([batch, states])), 1)

    steps = 300 if batch == 1 else 100
    emissions = random.normal(steps, batch, states) - np.float32(np.log(states) + 1)
    return Program(run, [random.normal(states, states), emissions], 2)


@algorithm(DIFFERENTIABLE, (4,), (64,))
def kalman_filter(random: Random, states: int) -> Program:
    """Filters a series of scalar observations."""

    def run(cf: Any, xp: Any, dynamics: Any, sensor: Any, observations: Any) -> Any:
        def step(state: Any, observation: Any) -> Any:
            mean, covariance = state
            mean = dynamics @ mean
            covariance = dynamics @ covariance @ xp.transpose(dynamics) + 0.1 * xp.eye(states)
            gain = covariance @ xp.transpose(sensor)
            gain = gain / (sensor @ gain + 0.5)
            mean = mean + gain * (observation - sensor @ mean)
            return (mean, covariance - gain @ (sensor @ covariance)), mean

        return cf.over_time(step, observations, (xp.zeros([states, 1]), xp.eye(states)))

    inputs = [random.weights(states, states), random.normal(1, states), random.normal(200)]
    return Program(run, inputs, 2)


@algorithm(DIFFERENTIABLE, (4,), (2048,))
def holt_smoothing(random: Random, series: int) -> Program:
    """Exponential smoothing with a trend, with rates fitted per series."""

    def run(cf: Any, xp: Any, level_rate: Any, trend_rate: Any, xs: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            level, trend = state
            a, b = xp.sigmoid(level_rate), xp.sigmoid(trend_rate)
            new_level = a * x + (1 - a) * (level + trend)
            return new_level, b * (new_level - level) + (1 - b) * trend

        levels, trends = cf.scan(step, xs, (xp.zeros([series]), xp.zeros([series])))
        return levels + trends

    steps = 1000 if series == 4 else 400
    inputs = [random.normal(series), random.normal(series), random.normal(steps, series)]
    return Program(run, inputs, 2)


@algorithm(DIFFERENTIABLE, (16, 16), (256, 64))
def attention_per_example(random: Random, length: int, width: int) -> Program:
    """Independent iterations, which are costly at the larger size."""
    examples = 128 if length == 16 else 24

    def run(cf: Any, xp: Any, wq: Any, wk: Any, wv: Any, xs: Any) -> Any:
        def attend(x: Any) -> Any:
            scores = (x @ wq) @ xp.transpose(x @ wk) / width**0.5
            return xp.nn.softmax(scores) @ (x @ wv)

        return cf.map_fn(attend, xs)

    weights = [random.weights(width, width) for _ in range(3)]
    projections, mixing = 6 * length * width**2, 4 * length**2 * width
    return Program(
        run,
        [*weights, random.normal(examples, length, width)],
        3,
        flops=examples * (projections + mixing),
        gradient_cost=(2 * projections + 3 * mixing) / (projections + mixing),
    )
