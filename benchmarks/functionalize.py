"""Times the conversion of TF1 graphs, and converted RNNs beside their originals.

python -m benchmarks.functionalize [stock] [scaling] [rnn]

Each conversion is measured in a process of its own, for its peak memory and because importing
Sluice would take the stock pass's work away from it.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import pathlib
import re
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def _builder() -> tuple[v1.GraphDef, Callable[..., str]]:
    """A graph with the placeholder `x`, and a function that adds a node on floats to it."""
    graph_def = v1.GraphDef()
    graph_def.versions.producer = tf.version.GRAPH_DEF_VERSION
    graph_def.node.add(name="x", op="Placeholder").attr["dtype"].type = tf.float32.as_datatype_enum
    graph_def.node[0].attr["shape"].shape.SetInParent()

    def add(op: str, *inputs: str) -> str:
        node = graph_def.node.add(name=f"n{len(graph_def.node)}", op=op, input=inputs)
        if op != "LoopCond":
            node.attr["T"].type = tf.float32.as_datatype_enum
        if op == "Merge":
            node.attr["N"].i = len(inputs)
        return node.name

    return graph_def, add


def chained_conds(count: int) -> v1.GraphDef:
    graph_def, add = _builder()
    value = "x"
    for _ in range(count):
        switch = add("Switch", value, add("Less", value, "x"))
        value = add("Merge", add("Sin", switch + ":0"), add("Cos", switch + ":1"))
    return graph_def


def nested_conds(count: int) -> v1.GraphDef:
    graph_def, add = _builder()
    value, others = "x", []
    for _ in range(count):
        switch = add("Switch", value, add("Less", value, add("Cos", value)))
        value = add("Sin", switch + ":0")
        others.append(switch + ":1")
    for other in reversed(others):
        value = add("Merge", value, other)
    return graph_def


def _loops(count: int, nested: bool) -> v1.GraphDef:
    graph_def, add = _builder()
    value, open_loops = "x", []

    def close(value: str) -> str:
        merge, switch = open_loops.pop()
        merge.input[1] = add("NextIteration", value)
        return add("Exit", switch + ":0")

    for index in range(count):
        entered = add("Enter", value)
        graph_def.node[-1].attr["frame_name"].s = b"frame%d" % index
        current = add("Merge", entered, entered)
        merge = graph_def.node[-1]
        switch = add("Switch", current, add("LoopCond", add("Less", current, add("Cos", current))))
        open_loops.append((merge, switch))
        value = add("Exp", switch + ":1")
        value = value if nested else close(value)
    while open_loops:
        value = close(value)
    return graph_def


GRAPHS: dict[str, tuple[Callable[[int], v1.GraphDef], int]] = {
    "chained conds": (chained_conds, 1000),
    "chained loops": (lambda count: _loops(count, nested=False), 1000),
    "nested conds": (nested_conds, 400),
    "nested loops": (lambda count: _loops(count, nested=True), 400),
}


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[0])


def measure_sluice(name: str, count: int) -> tuple[float, int]:
    """Seconds for the Python call, and the kilobytes that it adds to the peak memory."""
    import tf_sluice as sluice

    make = GRAPHS[name][0]
    sluice.functionalize(make(2))
    graph_def = make(count)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _kilobytes("VmRSS")
    sluice.functionalize(graph_def)
    memory = _kilobytes("VmHWM") - before
    return min(timeit.repeat(lambda: sluice.functionalize(graph_def), number=1, repeat=3)), memory


def measure_stock(count: int) -> float:
    """Seconds for TensorFlow's pass, which a session runs on the function of each XLA launch."""
    body = chained_conds(count)

    @tf.function(input_signature=[tf.TensorSpec([])], autograph=False)
    def chain(x: tf.Tensor) -> tf.Tensor:
        return tf.import_graph_def(body, {"x": x}, [body.node[-1].name + ":0"])[0]

    def start_session(launch: bool) -> float:
        with tf.Graph().as_default() as graph:
            x = v1.placeholder(tf.float32, [], "x")
            negated = -x
            function = chain.get_concrete_function()
            function.add_to_graph(graph)
            node = v1.NodeDef(name="launch", op="XlaLaunch", input=["y"])
            node.attr["function"].func.name = function.name
            node.attr["Nresources"].i = 0
            node.attr["Tconstants"].list.SetInParent()
            for key in ("Targs", "Tresults"):
                node.attr[key].list.type.append(tf.float32.as_datatype_enum)
            if launch:
                tf.import_graph_def(v1.GraphDef(node=[node]), {"y": x})
        with v1.Session(graph=graph) as session:
            start = time.perf_counter()
            session.run(negated, {x: 0})
            return time.perf_counter() - start

    start_session(launch=False)
    return start_session(launch=True) - start_session(launch=False)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    # Forking is safe while this process has run no TensorFlow op, and saves the import.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def report_stock() -> None:
    ours, _ = in_new_process(measure_sluice, "chained conds", 1000)
    stock = in_new_process(measure_stock, 1000)
    print(f"1,000 chained conds: {ours * 1e3:.1f} ms, stock {stock:.2f} s, {stock / ours:.0f}x")


def report_scaling() -> None:
    for name, (_, count) in GRAPHS.items():
        small, large = (in_new_process(measure_sluice, name, n) for n in (count, 10 * count))
        print(
            f"{name}, {count:,} to {10 * count:,}: "
            f"{small[0] * 1e3:.0f} to {large[0] * 1e3:.0f} ms ({large[0] / small[0]:.1f}x), "
            f"{small[1] >> 10} to {large[1] >> 10} MB ({large[1] / small[1]:.1f}x)"
        )


class Cell:
    """An LSTM or GRU cell, with the ops that TF1's own cells use."""

    def __init__(self, kind: str, width: int) -> None:
        self.kind, self.output_size = kind, width
        self.state_size = (width, width) if kind == "lstm" else width
        random = np.random.default_rng(0)
        self.layers = {
            gates: [
                tf.constant(random.normal(0, width**-0.5, shape), tf.float32)
                for shape in ([2 * width, gates * width], [gates * width])
            ]
            for gates in (1, 2, 4)
        }

    def zero_state(self, batch: tf.Tensor, dtype: tf.DType) -> Any:
        return tf.nest.map_structure(lambda n: tf.zeros([batch, n], dtype), self.state_size)

    def dense(self, gates: int, x: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
        kernel, bias = self.layers[gates]
        return tf.nn.bias_add(tf.concat([x, h], 1) @ kernel, bias)

    def __call__(self, x: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        if self.kind == "gru":
            reset, update = tf.split(tf.sigmoid(self.dense(2, x, state)), 2, 1)
            h = update * state + (1 - update) * tf.tanh(self.dense(1, x, reset * state))
            return h, h
        i, j, f, o = tf.split(self.dense(4, x, state[1]), 4, 1)
        c = state[0] * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
        h = tf.tanh(c) * tf.sigmoid(o)
        return h, (c, h)


def time_rnn(kind: str, batch: int, width: int, steps: int = 100) -> tuple[float, float]:
    """Seconds for one call in a session and through `load_legacy`."""
    import tf_sluice as sluice

    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, None, width], "x")
        y = tf.identity(v1.nn.dynamic_rnn(Cell(kind, width), x, dtype=tf.float32)[0], "y")
    v1.enable_control_flow_v2()
    with tempfile.TemporaryDirectory() as folder:
        model = sluice.load_legacy(tf.io.write_graph(graph, folder, "rnn.pb", False), "x", "y")
    data = np.random.default_rng(1).normal(size=[batch, steps, width]).astype(np.float32)
    with contextlib.closing(v1.Session(graph=graph)) as session:
        calls = [lambda: session.run(y, {x: data}), lambda: model(data).numpy()]
        np.testing.assert_allclose(calls[1](), calls[0](), atol=1e-4)
        original, loaded = (min(timeit.repeat(call, number=5, repeat=12)) / 5 for call in calls)
    return original, loaded


def report_rnn() -> None:
    for kind, (batch, width) in itertools.product(["lstm", "gru"], [(1, 64), (8, 128), (32, 256)]):
        original, loaded = time_rnn(kind, batch, width)
        print(
            f"{kind} {batch}x{width}, 100 steps: session {original * 1e3:.2f} ms, "
            f"load_legacy {loaded * 1e3:.2f} ms, {original / loaded:.1f}x"
        )


def main() -> None:
    reports = {"stock": report_stock, "scaling": report_scaling, "rnn": report_rnn}
    parser = argparse.ArgumentParser("python -m benchmarks.functionalize", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(reports)} (default: all)")
    parts = parser.parse_args().parts or reports
    if unknown := set(parts) - set(reports):
        parser.error(f"no part named {', '.join(sorted(unknown))}")
    tf.get_logger().setLevel("ERROR")
    for name, report in reports.items():
        if name in parts:
            report()


if __name__ == "__main__":
    main()
