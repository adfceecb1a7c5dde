"""Measures gradients of long loops with checkpoints, and of deeply nested constructs.

Run `python -m benchmarks.checkpoints [long] [depth]`.
"""

import argparse
import concurrent.futures
import functools
import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
import tf_sluice as sluice

from benchmarks import measure, report

STATE_ELEMENTS = 1 << 18  # 1 MiB of float32.
CHECKPOINTS = 32
ENGINES = ("sluice", "sluice_xla", "equinox")
Gradient = Callable[[int], np.ndarray]


def _step(y: Any, tanh: Callable[[Any], Any]) -> Any:
    return y + 1e-4 * tanh(y)


def _start(elements: int) -> np.ndarray:
    return np.linspace(-1, 1, elements, dtype=np.float32)


def _gradient_of(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def gradient(x: tf.Tensor, *rest: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(function(x, *rest))
        return tape.gradient(loss, x)

    return gradient


def long_gradient(engine: str, is_counted: bool, elements: int) -> Gradient:
    """The gradient for a given number of steps. A float counter hides that number from Sluice."""
    counter = np.int32 if is_counted else np.float32
    if engine == "equinox":
        import equinox.internal
        import jax

        def total(x: Any, steps: Any) -> Any:
            return equinox.internal.while_loop(
                lambda state: state[0] < steps,
                lambda state: (state[0] + 1, _step(state[1], jax.numpy.tanh)),
                (counter(0), x),
                kind="checkpointed",
                checkpoints=CHECKPOINTS,
            )[1].sum()

        function, start = jax.jit(jax.grad(total)), jax.numpy.asarray(_start(elements))
        return lambda steps: np.asarray(function(start, counter(steps)))

    def final(x: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
        body = lambda i, y: (i + 1, _step(y, tf.tanh))
        state = (tf.constant(counter(0)), x)
        return sluice.while_loop(lambda i, _: i < steps, body, state, checkpoints=CHECKPOINTS)[1]

    traced = tf.function(_gradient_of(final), autograph=False, jit_compile=engine == "sluice_xla")
    x = tf.constant(_start(elements))
    return lambda steps: traced(x, tf.constant(counter(steps))).numpy()


def _check(gradient: np.ndarray, steps: int) -> None:
    y = _start(STATE_ELEMENTS)[::4096].astype(np.float64)
    expected = np.ones_like(y)
    for _ in range(steps):
        y, expected = _step(y, np.tanh), expected * (1 + 1e-4 / np.cosh(y) ** 2)
    measure.check_values(gradient[::4096], expected)


def _measure_long(engine: str, is_counted: bool, steps: int) -> tuple[float, int]:
    """The seconds of a second call, and how far memory rose over the first, compiling included."""
    long_gradient(engine, is_counted, elements=8)(2)  # Starts the runtime and the compiler.
    gradient = long_gradient(engine, is_counted, STATE_ELEMENTS)
    peak = measure.memory_rise(lambda: _check(gradient(steps), steps))
    return measure.time_calls(lambda: gradient(steps), 0)[0], peak


def long_loop_rows(steps: int, engines: list[str]) -> list[list[str]]:
    os.environ["TF_USE_SYSTEM_ALLOC"] = "1"
    context = multiprocessing.get_context("spawn")
    rows = [[f"{steps:,} steps, 1 MiB, {CHECKPOINTS} checkpoints", "count", "seconds", "extra MB"]]
    for engine in engines:
        for is_counted in (False,) if engine == "equinox" else (True, False):
            # A process of its own, which has no freed memory to reuse.
            with concurrent.futures.ProcessPoolExecutor(1, context) as process:
                seconds, peak = process.submit(_measure_long, engine, is_counted, steps).result()
            count = "known" if is_counted else "unknown"
            rows.append([engine, count, f"{seconds:.2f}", f"{peak / 1e6:.0f}"])
    return rows


def chain(flow: Any, depth: int, x: tf.Tensor) -> tf.Tensor:
    leaf = lambda: tf.sin(x) * x
    return flow.cond(x > depth, leaf, lambda: chain(flow, depth - 1, x)) if depth else leaf()


def nest(flow: Any, depth: int, x: tf.Tensor) -> tf.Tensor:
    if not depth:
        return tf.sin(x) * x
    body = lambda i, y: (i + 1, nest(flow, depth - 1, y))
    return flow.while_loop(lambda i, _: i < 1, body, (0, x))[1]


def conds_in_a_row(flow: Any, length: int, x: tf.Tensor) -> tf.Tensor:
    for _ in range(length):
        x = flow.cond(x > 0, lambda x=x: tf.sin(x) * x + 0.5, lambda x=x: -x)
    return x


def loops_in_a_row(flow: Any, length: int, x: tf.Tensor) -> tf.Tensor:
    for _ in range(length):
        body = lambda i, y: (i + 1, tf.sin(y) * y + 0.5)
        x = flow.while_loop(lambda i, _: i < 3, body, (0, x))[1]
    return x


def long_body(flow: Any, length: int, x: tf.Tensor) -> tf.Tensor:
    body = lambda i, y: (i + 1, functools.reduce(lambda z, _: tf.sin(z) + x, range(length), y))
    return flow.while_loop(lambda i, _: i < 3, body, (0, x))[1]


PROGRAMS = {
    "if/elif chain": (chain, (6, 12, 24, 48)),
    "nested loops": (nest, (2, 4, 8, 16)),
    "conds in a row": (conds_in_a_row, (1, 24)),
    "loops in a row": (loops_in_a_row, (1, 12)),
    "one long body": (long_body, (100,)),
}


def _first_call(program: Callable[..., tf.Tensor], flow: Any, size: int) -> tuple[float, Any]:
    function = tf.function(_gradient_of(functools.partial(program, flow, size)), autograph=False)
    gc.collect()  # Otherwise a full collection lands in one measurement or another.
    start = time.perf_counter()
    result = function(tf.constant(0.5))
    return time.perf_counter() - start, result


def depth_rows(rounds: int) -> list[list[str]]:
    for flow in (sluice, tf):  # One-off start-up costs.
        _first_call(chain, flow, 1)
        _first_call(nest, flow, 1)
    gc.freeze()
    rows = [["trace and first call of a gradient", "size", "sluice ms", "stock ms", "speed-up"]]
    for name, (program, sizes) in PROGRAMS.items():
        for size in sizes:
            runs = [_first_call(program, sluice, size) for _ in range(rounds)]
            ours = statistics.median(seconds for seconds, _ in runs)
            rows.append([name, str(size), f"{ours * 1e3:.0f}", "", ""])
            if len(sizes) < 4 or size < sizes[-1]:  # Stock takes minutes on the deepest.
                stock = [_first_call(program, tf, size) for _ in range(rounds)]
                measure.check_values(runs[0][1], stock[0][1])
                theirs = statistics.median(seconds for seconds, _ in stock)
                rows[-1][3:] = [f"{theirs * 1e3:.0f}", f"{theirs / ours:.1f}x"]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["long", "depth", []])
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3, help="of each first call")
    parser.add_argument("-e", "--engines", nargs="+", choices=ENGINES, default=ENGINES)
    arguments = parser.parse_args()
    parts = arguments.parts or ["long", "depth"]
    if "long" in parts:
        print(report.table(long_loop_rows(arguments.steps, arguments.engines)), flush=True)
    if "depth" in parts:
        print(report.table(depth_rows(arguments.rounds)))


if __name__ == "__main__":
    main()
