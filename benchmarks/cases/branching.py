"""Loops that XLA can compile and whose path depends on the data. Timed forward only."""

from typing import Any

import numpy as np

from benchmarks.cases.registry import Program, Random, algorithm


@algorithm(["scalar"], (50,), (300,))
def collatz(random: Random, limit: int) -> Program:
    """The total length of the Collatz sequences that start below `limit`."""

    def run(cf: Any, xp: Any, limit: Any) -> Any:
        def step(n: Any, total: Any) -> Any:
            return cf.cond(xp.equal(n % 2, 0), lambda: n // 2, lambda: 3 * n + 1), total + 1

        def follow(start: Any, total: Any) -> Any:
            return start + 1, cf.while_loop(lambda n, _: n > 1, step, (start, total))[1]

        return cf.while_loop(lambda start, _: start < limit, follow, (1, 0))[1]

    return Program(run, [np.int32(limit)])


@algorithm(["scalar"], (1000,), (10000,))
def metropolis(random: Random, steps: int) -> Program:
    """A random-walk chain on a Laplace density. Its dyadic draws keep the arithmetic exact."""

    def run(cf: Any, xp: Any, moves: Any, thresholds: Any) -> Any:
        def step(i: Any, x: Any, accepted: Any) -> Any:
            proposal = x + moves[i]
            is_accepted = thresholds[i] < xp.abs(x) - xp.abs(proposal)
            x, accepted = cf.cond(
                is_accepted, lambda: (proposal, accepted + 1), lambda: (x, accepted)
            )
            return i + 1, x, accepted

        return cf.while_loop(lambda i, *_: i < steps, step, (0, 0.0, 0))[1:]

    return Program(run, [np.round(random.normal(steps) * 64) / 64, np.log(random.uniform(steps))])


@algorithm(["dynamic"], (64,), (1024,))
def conjugate_gradient(random: Random, unknowns: int) -> Program:
    def run(cf: Any, xp: Any, matrix: Any, target: Any) -> Any:
        def step(x: Any, residual: Any, direction: Any, norm: Any) -> Any:
            image = xp.linalg.matvec(matrix, direction)
            rate = norm / xp.reduce_sum(direction * image)
            residual = residual - rate * image
            new_norm = xp.reduce_sum(residual * residual)
            return x + rate * direction, residual, residual + new_norm / norm * direction, new_norm

        start = (xp.zeros([unknowns]), target, target, xp.reduce_sum(target * target))
        return cf.while_loop(lambda x, r, d, norm: norm > 1e-9, step, start)[0]

    root = random.weights(unknowns, unknowns)
    matrix = root @ root.T + 0.01 * np.eye(unknowns, dtype=np.float32)
    return Program(run, [matrix, random.normal(unknowns)])


@algorithm(["dynamic"], (8,), (128,))
def viterbi(random: Random, states: int) -> Program:
    def run(cf: Any, xp: Any, transitions: Any, emissions: Any) -> Any:
        def advance(state: Any, emission: Any) -> Any:
            scores = state[0][:, None] + transitions
            return xp.reduce_max(scores, 0) + emission, xp.argmax(scores, 0, xp.int32)

        start = (xp.zeros([states]), xp.zeros([states], xp.int32))
        scores, parents = cf.scan(advance, emissions, start)
        last = xp.argmax(scores[-1], 0, xp.int32)
        return cf.scan(lambda state, parent: parent[state], parents, last, reverse=True)

    return Program(run, [random.normal(states, states), random.normal(500, states)])


@algorithm(["dynamic"], (32, 64), (256, 2000))
def greedy_decoding(random: Random, width: int, vocabulary: int) -> Program:
    def run(cf: Any, xp: Any, embedding: Any, recurrent: Any, readout: Any) -> Any:
        def step(length: Any, token: Any, h: Any, score: Any) -> Any:
            h = xp.tanh(embedding[token][None] + h @ recurrent)
            scores = xp.nn.log_softmax(h @ readout)[0]
            token = xp.argmax(scores[1:], 0, xp.int32) + 1
            return length + 1, token, h, score + scores[token]

        is_unfinished = lambda length, token, *_: (length < 200) & (token > 0)
        return cf.while_loop(is_unfinished, step, (0, 1, xp.zeros([1, width]), 0.0))

    weights = [random.weights(width, width), random.weights(width, vocabulary)]
    return Program(run, [random.normal(vocabulary, width), *weights])
