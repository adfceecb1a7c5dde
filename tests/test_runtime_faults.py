"""Damaged functions give a result or an error, never a crash or a hang.

`SLUICE_FUZZ_RUNS` sets the number of mutated graphs, for a long run under the sanitizers.
"""

import collections
import functools
import os
import random

import pytest
import tensorflow as tf
from damage import damaged
from runtime_support import adopting, compiling_at_once, recording, repeat
from tf_sluice.dialect import all_nodes

v1 = tf.compat.v1
RUNS = int(os.environ.get("SLUICE_FUZZ_RUNS", "300"))
# Compiling takes longer, so those engines get fewer graphs.
ENGINES = {"steps": RUNS, "hot": RUNS // 8, "xla": RUNS // 8}


@functools.cache
def original(engine="steps"):
    scale = tf.function(lambda x: tf.tanh(x) * 2.0)

    def step(i, x, rows, text):
        x = tf.cond(i % 2 < 1, lambda: scale(x) @ tf.ones([3, 3]), lambda: x[::-1] + 1.0)
        x = tf.switch_case(i, [lambda: x, lambda: repeat(2, lambda _, y: y * x, x)[0]])
        x = tf.concat(tf.split(x, 3, 1), 1) + tf.gather(tf.transpose(x), i % 2, axis=1)
        text += tf.as_string(tf.size(x)) if engine == "steps" else tf.size(x)
        return i + 1, x, rows.write(i, tf.reduce_sum(tf.reshape(x, [-1]))), text

    with tf.Graph().as_default() as graph:
        state = 0, tf.ones([2, 3]), tf.TensorArray(tf.float32, 3), "" if engine == "steps" else 0
        _, x, rows, text = tf.while_loop(lambda i, *_: i < 3, step, state)
        tf.identity_n([x, rows.stack(), text], name="result")
    graph_def = graph.as_graph_def()
    if engine == "xla":
        loop_of(graph_def).op = "SluiceXlaWhile"
    return graph_def


def run(graph_def):
    # Leaves out the optimisers, which have their own ways with damaged functions.
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with tf.Graph().as_default(), v1.Session(config=config) as session, adopting():
        tf.import_graph_def(graph_def, name="")
        fetches = ["result:0", "result:1", "result:2"]
        return session.run(fetches, options=v1.RunOptions(timeout_in_ms=1000))


def copy_of(graph_def):
    return v1.GraphDef.FromString(graph_def.SerializeToString())


def outcome_of_mutant(engine, seed):
    with recording() as records, compiling_at_once(engine == "hot"):
        try:
            run(damaged(original(engine), random.Random(seed)))
        except (tf.errors.OpError, ValueError, KeyError, TypeError):
            return "error in mid-run" if records else "error"
    return "result"


@pytest.mark.parametrize("engine", ENGINES)
def test_mutated_functions(engine):
    outcomes = collections.Counter(outcome_of_mutant(engine, n) for n in range(ENGINES[engine]))
    assert outcomes["result"] and outcomes["error"]


def loop_of(graph_def):
    (loop,) = [node for node in graph_def.node if node.op.endswith("While")]
    return loop


def loop_body(graph_def):
    name = loop_of(graph_def).attr["body"].func.name
    return next(f for f in graph_def.library.function if f.signature.name == name)


def first(function, op):
    return next(node for node in function.node_def if node.op.endswith(op))


def test_a_cycle_is_named():
    graph_def = copy_of(original())
    node = first(loop_body(graph_def), "AddV2")
    node.input.append(f"^{node.name}")
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"'{node.name}' depends on itself"):
        run(graph_def)


def test_a_branch_of_another_type_is_named():
    graph_def = copy_of(original())
    body = loop_body(graph_def)
    first(body, "If").attr["then_branch"].func.name = body.signature.name
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"it takes \(.*\) but is given"):
        run(graph_def)


def test_endless_recursion_is_named():
    graph_def = copy_of(original())
    body = loop_body(graph_def).signature
    arguments = [argument.name for argument in body.input_arg]
    loop_body(graph_def).node_def.add(name="again", op=body.name, input=arguments)
    with pytest.raises(tf.errors.InvalidArgumentError, match="always calls itself"):
        run(graph_def)


def test_recursion_that_ends_runs():
    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)], autograph=False)
    def stand_in(n):
        return n

    @tf.function(input_signature=stand_in.input_signature, autograph=False)
    def factorial(n):
        return tf.cond(n > 1, lambda: n * stand_in(n - 1), lambda: 1)

    with tf.Graph().as_default() as graph:
        tf.identity_n(3 * repeat(3, lambda i, total: total + factorial(i + 3), 0), name="result")
    graph_def = graph.as_graph_def()
    calls = [node.attr["f"].func for node in all_nodes(graph_def) if "f" in node.attr]
    inner, outer = sorted(calls, key=lambda call: "factorial" in call.name)
    inner.name = outer.name
    assert run(graph_def)[0] == 6 + 24 + 120
