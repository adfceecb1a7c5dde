"""Times each public function and command in each way of calling it, small and ten times as large.

Run `python -m benchmarks.interfaces [WORDS]`. Each row gives Sluice's figure and then stock's,
where stock has a counterpart. The first call includes tracing, and loading for a saved model.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
import tf_sluice as sluice
from tensorflow.python.ops import functional_ops

from benchmarks import measure, report
from benchmarks.engines import Call
from benchmarks.functionalize import chained_conds

SIZES = (40, 400)  # Rows of the input. A program of conditionals has one for every 40.
ROWS_PER_CONDITIONAL = 40
WIDTH = 8
FIRST_CALLS = 2
v1 = tf.compat.v1
Program = Callable[[tf.Tensor], tf.Tensor]


def _step(state: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.sin(state) * row + 0.5


def _in_a_row(choose: Callable[..., tf.Tensor]) -> Callable[[Any, tf.Tensor], tf.Tensor]:
    def program(flow: Any, x: tf.Tensor) -> tf.Tensor:
        for _ in range(x.shape[0] // ROWS_PER_CONDITIONAL):
            level = tf.reduce_mean(x)
            x = choose(flow, level, *(functools.partial(f, x) for f in (tf.sin, tf.cos, tf.exp)))
        return x

    return program


def _while(flow: Any, x: tf.Tensor) -> tf.Tensor:
    body = lambda i, state: (i + 1, _step(state, x[i]))
    return flow.while_loop(lambda i, _: i < x.shape[0], body, (tf.constant(0), x[0]))[1]


@functools.cache
def _concrete(function: Callable[..., Any], *specs: tf.TensorSpec) -> Any:
    with tf.init_scope():
        return tf.function(function, autograph=False).get_concrete_function(*specs)


def _functional(kind: str, flow: Any, x: tf.Tensor) -> tf.Tensor:
    ops, spec = sluice.functional if flow is sluice else functional_ops, tf.TensorSpec(x.shape)
    if kind == "While":
        test, body = (_concrete(f, tf.TensorSpec([]), spec) for f in (_remains, _count_down))
        return ops.While([tf.constant(x.shape[0] / 4), x], test, body)[1]
    branches, level = [_concrete(f, spec) for f in (_sines, _cosines)], tf.reduce_mean(x)
    if kind == "If":
        return ops.If(level > 0, [x], *branches)[0]
    index = tf.cast(level, tf.int32)
    if flow is sluice:
        return ops.Case(index, [x], branches)[0]
    return tf.raw_ops.Case(branch_index=index, input=[x], Tout=[x.dtype], branches=branches)[0]


_sines, _cosines = lambda x: [tf.sin(x)], lambda x: [tf.cos(x)]
_remains, _count_down = lambda n, x: n > 0, lambda n, x: [n - 1, tf.sin(x)]

PROGRAMS: dict[str, Callable[[Any, tf.Tensor], tf.Tensor]] = {
    "cond": _in_a_row(lambda flow, level, a, b, _: flow.cond(level > 0.5, a, b)),
    "case": _in_a_row(lambda flow, level, a, b, c: flow.case([(level > 1, a), (level > 0, b)], c)),
    "switch_case": _in_a_row(
        lambda flow, level, *fs: flow.switch_case(tf.cast(level, "int32"), fs)
    ),
    "while_loop": _while,
    "scan": lambda flow, x: flow.scan(_step, x),
    "foldl": lambda flow, x: flow.foldl(_step, x),
    "foldr": lambda flow, x: flow.foldr(_step, x),
    "map_fn": lambda flow, x: flow.map_fn(lambda row: _step(row, row), x),
    **{kind: functools.partial(_functional, kind) for kind in ("If", "Case", "While")},
}


def _traced(program: Program, x: tf.Tensor, **options: Any) -> Call:
    return functools.partial(tf.function(lambda x: program(x), autograph=False, **options), x)


def _gradient(program: Program, x: tf.Tensor) -> Call:
    def slope(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = program(x)
        return tf.convert_to_tensor(tape.gradient(y, x))

    return _traced(slope, x)


def _in_session(program: Program, x: tf.Tensor) -> Call:
    with tf.Graph().as_default():
        given = v1.placeholder(x.dtype, x.shape)
        return functools.partial(v1.Session().run, program(given), {given.name: x.numpy()})


def _module(program: Program, x: tf.Tensor) -> tf.Module:
    module = tf.Module()
    module.run = tf.function(lambda x: program(x), [tf.TensorSpec(x.shape)], autograph=False)
    return module


def _reloaded(program: Program, x: tf.Tensor) -> Call:
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(_module(program, x), folder)
        return functools.partial(tf.saved_model.load(folder).run, x)


WAYS: dict[str, Callable[[Program, tf.Tensor], Call]] = {
    "eager": lambda program, x: functools.partial(program, x),
    "function": _traced,
    "gradient": _gradient,
    "xla": functools.partial(_traced, jit_compile=True),
    "session": _in_session,
    "enabled": _traced,
    "reloaded": _reloaded,
}


@dataclasses.dataclass(frozen=True)
class Side:
    prepare: Callable[[], Call]
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def _input(rows: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(0).uniform(size=[rows, WIDTH]), tf.float32)


def _constructs(size: int) -> Iterator[tuple[str, list[Side]]]:
    x = _input(size)
    for way, prepare in WAYS.items():
        for name, program in PROGRAMS.items():
            on = lambda flow: functools.partial(prepare, functools.partial(program, flow), x)  # noqa: B023
            ours = Side(on(tf), sluice.enable) if way == "enabled" else Side(on(sluice))
            yield f"{way}/{name}", [ours, Side(on(tf))]


def _tools(size: int, folder: pathlib.Path) -> Iterator[tuple[str, list[Side]]]:
    x, graph_def = _input(10 * size), chained_conds(size)
    path = tf.io.write_graph(graph_def, str(folder), "model.pb", False)
    last = graph_def.node[-1].name
    ours, stock = (functools.partial(PROGRAMS["cond"], flow) for flow in (sluice, tf))

    def in_session() -> Call:
        with tf.Graph().as_default():
            tf.import_graph_def(graph_def, name="")
            return functools.partial(v1.Session().run, f"{last}:0", {"x:0": 0.5})

    def saving(save: Callable[..., None], program: Program) -> Call:
        return functools.partial(save, _module(program, x), str(folder / save.__name__))

    half, traced = tf.constant(0.5), lambda: _module(ours, x).run
    tools = {
        "functionalize": [lambda: functools.partial(sluice.functionalize, graph_def)],
        "load_legacy": [
            lambda: functools.partial(sluice.load_legacy(path, "x", last), half),
            in_session,
        ],
        "to_stock": [lambda: functools.partial(sluice.to_stock, traced())],
        "export": [lambda: saving(sluice.export, ours), lambda: saving(tf.saved_model.save, stock)],
        "explain": [lambda: functools.partial(sluice.explain, traced(), x)],
        "enable": [lambda: lambda: (sluice.enable(), sluice.disable())],
    }
    yield from ((f"tool/{name}", list(map(Side, sides))) for name, sides in tools.items())


def _compare(sides: list[Side], seconds: float) -> list[list[float]]:
    """For each side: the seconds of a warm call and of the first, and the first's memory."""
    try:
        sides[-1].prepare()()
    except TypeError:  # Stock cannot differentiate its functional While.
        sides = sides[:1]
    firsts: list[list[float]] = [[] for _ in sides]
    warm: list[list[float]] = [[] for _ in sides]
    calls, values, peaks = {}, {}, {}

    def first_call(k: int) -> None:
        start = time.perf_counter()
        calls[k] = sides[k].prepare()
        values[k] = calls[k]()
        firsts[k].append(time.perf_counter() - start)

    for _ in range(FIRST_CALLS):
        for k, side in enumerate(sides):
            with side.scope():
                peaks[k] = measure.memory_rise(functools.partial(first_call, k))
    if len(sides) > 1 and values[1] is not None:
        measure.check_values(values[0], values[1])
    for _ in range(4 * measure.ROUNDS if min(map(min, firsts)) < 0.3 else 1):
        for k, side in enumerate(sides):
            with side.scope():
                warm[k] += measure.time_calls(calls[k], seconds / (4 * measure.ROUNDS))
    return [[statistics.median(warm[k]), min(firsts[k]), peaks[k]] for k in range(len(sides))]


def _process(*arguments: object) -> list[float]:
    """As `_compare`, for one run of Python. The process reports its own peak as it exits."""
    code, *rest = map(str, arguments)
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()));"
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", peak + code, *rest], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    done.check_returncode()
    return [seconds, seconds, 1024 * int(re.findall(r"VmHWM:\s+(\d+)", done.stdout)[0])]


def _commands(size: int, folder: pathlib.Path) -> Iterator[tuple[str, list[tuple[object, ...]]]]:
    model = tf.io.write_graph(chained_conds(size), str(folder), "model.pb", False)
    run, out = "import tf_sluice_command; tf_sluice_command.run()", folder / "out.pb"
    if size == SIZES[0]:
        yield "process/import", [("import tf_sluice",), ("import tensorflow",)]
    yield "process/functionalize", [(run, "functionalize", model, "-o", out)]
    yield "process/verify", [(run, "verify", model, model)]
    yield "process/inspect", [(run, "inspect", model)]
    yield "process/export", [(run, "export", model, "-o", out)]


def _row(name: str, figures: list[list[float]]) -> list[str]:
    cells = [name]
    for column, scale in zip(zip(*figures), (1e3, 1e3, 1e-6)):
        cells.append(
            " / ".join(f"{value * scale:.{2 if value < 0.01 else 0}f}" for value in column)
        )
        cells += [f"{column[1] / column[0]:.2f}x" if column[1:] else ""] if scale > 1 else []
    return cells


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="regular expressions that way/name/size must match"
    )
    parser.add_argument("--seconds", type=float, default=0.1, help="of warm calls on each side")
    arguments = parser.parse_args()
    gc.freeze()  # Otherwise collecting TensorFlow's own objects takes most of the run.
    rows = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as name:
            cases = (*_constructs(size), *_tools(size, pathlib.Path(name)))
            jobs = {n: functools.partial(_compare, sides, arguments.seconds) for n, sides in cases}
            for case, runs in _commands(size, pathlib.Path(name)):
                jobs[case] = lambda runs=runs: [_process(*run) for run in runs]  # type: ignore[misc]
            for case, job in jobs.items():
                if all(re.search(word, f"{case}/{size}") for word in arguments.words):
                    rows.append(_row(f"{case}/{size}", job()))
    header = ["way/name/size", "warm ms", "speed-up", "first ms", "speed-up", "peak MB"]
    print(report.table([header, *sorted(rows)]))


if __name__ == "__main__":
    main()
