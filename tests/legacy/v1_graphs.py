"""Builds TF1 graphs, and compares them with their conversions in plain sessions."""

import contextlib
import itertools

import numpy as np
import tensorflow as tf
import tf_sluice as sluice
from tensorflow.python.grappler import tf_optimizer
from tensorflow.python.ops import control_flow_util
from tf_sluice import dialect
from tf_sluice.library import native

v1, raw = tf.compat.v1, tf.raw_ops

TYPES = {"x": tf.float32, "p": tf.bool, "q": tf.bool, "n": tf.int32}
FEEDS = [
    {"x:0": x, "p:0": p, "q:0": q, "n:0": n}
    for x, n, (p, q) in zip(
        [0.7, -1.2, 1.6, 0.3], [2, 3, 0, 1], itertools.product([True, False], repeat=2)
    )
]


@contextlib.contextmanager
def v1_graph():
    before = control_flow_util.ENABLE_CONTROL_FLOW_V2
    control_flow_util.ENABLE_CONTROL_FLOW_V2 = False
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        control_flow_util.ENABLE_CONTROL_FLOW_V2 = before


def build(program):
    """The graph of `program(x, p, q, n)`, and the names of its results."""
    with v1_graph() as graph:
        results = program(*(v1.placeholder(dtype, [], name) for name, dtype in TYPES.items()))
        names = [
            tf.identity(result, f"out{i}").name for i, result in enumerate(tf.nest.flatten(results))
        ]
    return graph.as_graph_def(), names


def switch(data, predicate):
    return raw.Switch(data=data, pred=predicate)


def merge(*inputs):
    return raw.Merge(inputs=list(inputs))


def after(waits, make):
    with tf.control_dependencies(tf.nest.flatten(waits)):
        return make()


def repeat(count, step, initial):
    return v1.while_loop(lambda i, a: i < count, lambda i, a: (i + 1, step(i, a)), [0, initial])[1]


def counter(name="counter"):
    """A resource variable that the session's `init` op sets to zero."""
    handle = raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name=name, name=name)
    raw.AssignVariableOp(resource=handle, value=0.0, name="init")
    return handle


def read(handle):
    return raw.ReadVariableOp(resource=handle, dtype=tf.float32)


def bump(handle, amount=1.0):
    return raw.AssignAddVariableOp(resource=handle, value=amount)


def ops_in(graph_def):
    return [node.op for node in dialect.all_nodes(graph_def)]


def nodes_of(graph_def, *ops):
    return [node for node in dialect.all_nodes(graph_def) if node.op in ops]


def session(graph_def):
    config = v1.ConfigProto(operation_timeout_in_ms=30_000)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    result = v1.Session(graph=graph, config=config)
    if any(node.name == "init" for node in graph_def.node):
        result.run("init")
    return result


def run(graph_def, fetches, feeds=FEEDS):
    """Runs each fetch in turn for each feed, in one session. None stands for an error."""
    present = {node.name + ":0" for node in graph_def.node}
    results = []
    with session(graph_def) as opened:
        for feed, fetch in itertools.product(feeds, fetches):
            try:
                results.append(opened.run(fetch, {k: v for k, v in feed.items() if k in present}))
            except tf.errors.OpError:
                results.append(None)
    return results


def wrapped(graph_def, inputs, outputs):
    whole = v1.wrap_function(lambda: tf.import_graph_def(graph_def, name=""), [])
    return whole.prune(inputs, outputs)


def unlowered(graph_def):
    """A copy that runs on TensorFlow's If and While kernels, and not as Switch and Merge again."""
    result = dialect.to_stock(graph_def)
    for node in dialect.all_nodes(result):
        node.attr.pop("_lower_using_switch_merge", None)
    return result


def assert_same(got, want):
    assert [value is None for value in got] == [value is None for value in want]
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want)):
        if b is not None:
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def check(graph_def, fetches, feeds=FEEDS, prune=False):
    """Asserts that the conversion is complete, stable and equivalent. Returns it."""
    init = [node.name for node in graph_def.node if node.name == "init"]
    outputs = [*tf.nest.flatten(fetches), *init] if prune else None
    converted = sluice.functionalize(graph_def, outputs)
    assert not any(map(native.is_v1_control_flow, ops_in(converted)))
    assert sluice.functionalize(converted, outputs) == converted
    want = run(graph_def, fetches, feeds)
    assert any(value is not None for value in want)
    assert_same(run(converted, fetches, feeds), want)
    assert_same(run(unlowered(converted), fetches, feeds), want)
    return converted


def optimized(graph_def, fetches, optimizers=()):
    """The graph after Grappler."""
    meta_graph = v1.MetaGraphDef(graph_def=graph_def)
    meta_graph.collection_def["train_op"].node_list.value.extend(fetches)
    config = v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.min_graph_nodes = -1
    options.remapping = options.OFF
    options.optimizers.extend(optimizers)
    return tf_optimizer.OptimizeGraph(config, meta_graph)


class Cell:
    """A plain recurrent cell for `dynamic_rnn`."""

    def __init__(self, weights):
        self.weights = weights
        self.state_size = self.output_size = weights.shape[1]

    def zero_state(self, batch, dtype):
        return tf.zeros([batch, self.state_size], dtype)

    def __call__(self, inputs, state):
        state = tf.tanh(tf.matmul(tf.concat([inputs, state], 1), self.weights))
        return state, state
