"""Takes the measurements: values first, then interleaved times, and peak memory apart."""

import ctypes
import gc
import pathlib
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tf_sluice.library import native

from benchmarks.cases import CASES, Case
from benchmarks.engines import ENGINES, Call
from benchmarks.results import Measurement, Result

ROUNDS = 5
TOLERANCE = 2e-3
"""The largest error allowed in a float32 result, as a share of that result's largest element."""


def check_values(actual: Any, expected: Any) -> None:
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if theirs.dtype.kind == "f":
            bound = TOLERANCE * np.abs(theirs).max()
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, equal_nan=False)
        else:
            np.testing.assert_array_equal(ours, theirs)


def time_calls(call: Call, seconds: float) -> list[float]:
    """The time of each call, from calling at least once and until `seconds` have passed."""
    marks = [time.perf_counter()]
    while len(marks) == 1 or marks[-1] - marks[0] < seconds:
        call()
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()


def _warm_up(call: Call, seconds: float) -> None:
    """Lets loops get hot, waits for what that compiles, and leaves time for the engines' trials."""
    time_calls(call, seconds)
    while native.is_compiling():
        while native.is_compiling():
            time.sleep(0.005)
        time_calls(call, seconds / 2)


def _prepare(case: Case, engine: str) -> Call:
    return ENGINES[engine].prepare(case.build(), differentiate=case.suite == "gradient")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def time_case(case: Case, engines: list[str], seconds: float, warm_up: float) -> Result:
    """Times `case` for about `seconds` on each engine whose values agree with stock's."""
    measurements = {name: Measurement() for name in engines}
    calls: dict[str, Call] = {}
    expected = None
    gc.collect()
    for name in engines:
        try:
            call = _prepare(case, name)
            with ENGINES[name].scope():
                start = time.perf_counter()
                values = call()
                measurements[name].first_call = time.perf_counter() - start
                expected = values if name == "stock" else expected
                check_values(values, expected)
                if name in ("sluice", "enabled"):
                    _warm_up(call, warm_up)
            calls[name] = call
        except Exception as error:
            if name == "stock":
                raise
            measurements[name].error = _first_line(error)

    # A collection or a busy moment can double one first call, so those that are compared get more.
    for name in [name for name in calls if name in ("stock", "sluice", "enabled")] * 2:
        with ENGINES[name].scope():
            (seconds_taken,) = time_calls(_prepare(case, name), 0)
        measurements[name].first_call = min(measurements[name].first_call, seconds_taken)

    samples: dict[str, list[float]] = {name: [] for name in calls}
    # One of the clients' targets is a 2% difference, which takes more samples to resolve.
    for _ in range(ROUNDS * (4 if case.suite == "clients" else 1)):
        for name, call in calls.items():
            with ENGINES[name].scope():
                samples[name] += time_calls(call, seconds / ROUNDS)

    for name, call in calls.items():
        try:
            # A hot loop may have changed engine by now. Training steps change their own result.
            if case.suite != "clients":
                with ENGINES[name].scope():
                    check_values(call(), expected)
            measurements[name].seconds = statistics.median(samples[name])
        except AssertionError as error:
            measurements[name].error = _first_line(error)

    program = case.build()
    flops = program.flops * (program.gradient_cost if case.suite == "gradient" else 1)
    return Result(case.suite, case.algorithm, case.size, flops, measurements)


def _status_bytes(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", status)[0])


def peak_memory(case_name: str, engine: str) -> int:
    """How far resident memory rises over tracing and the first two calls, in bytes.

    Run this in a new process. Allocators would otherwise serve it from what was left before.
    """
    cases = {case.name: case for case in CASES}
    with ENGINES[engine].scope():
        _prepare(cases["gradient/pendulums/2"], engine)()  # Starts the runtime.
    call = _prepare(cases[case_name], engine)
    with ENGINES[engine].scope():
        return memory_rise(lambda: (call(), call()))


def memory_rise(action: Callable[[], object]) -> int:
    """How far resident memory rises while `action` runs, in bytes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    private_before = _status_bytes("RssAnon")
    action()
    return _status_bytes("VmHWM") - _status_bytes("RssFile") - private_before


def peak_flops() -> float:
    """The best rate at which NumPy or TensorFlow multiplies large float32 matrices."""
    side = 2048
    matrix = np.ones((side, side), np.float32)
    tensor = tf.constant(matrix)
    products = (lambda: tensor @ tensor, lambda: matrix @ matrix)
    return 2 * side**3 / min(min(time_calls(product, 0.7)) for product in products)
