"""Damaged functions give a result or an error, never a crash or a hang.

`SLUICE_FUZZ_RUNS` sets the number of mutated graphs, for a long run under the sanitizers.
"""

import collections
import os
import random

import pytest
import tensorflow as tf
from runtime_support import adopting, recording, repeat

v1 = tf.compat.v1


@pytest.fixture(scope="module")
def original():
    scale = tf.function(lambda x: tf.tanh(x) * 2.0)

    def step(i, x, rows, text):
        x = tf.cond(i % 2 < 1, lambda: scale(x) @ tf.ones([3, 3]), lambda: x[::-1] + 1.0)
        x = tf.switch_case(i, [lambda: x, lambda: repeat(2, lambda _, y: y * x, x)[0]])
        text += tf.as_string(tf.size(x))
        return i + 1, x, rows.write(i, tf.reduce_sum(tf.reshape(x, [-1]))), text

    with tf.Graph().as_default() as graph:
        state = 0, tf.ones([2, 3]), tf.TensorArray(tf.float32, 3), ""
        _, x, rows, text = tf.while_loop(lambda i, *_: i < 3, step, state)
        tf.identity_n([x, rows.stack(), text], name="result")
    return graph.as_graph_def()


def run(graph_def):
    # Leaves out the optimisers, which have their own ways with damaged functions.
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session, adopting():
        tf.import_graph_def(graph_def, name="")
        fetches = ["result:0", "result:1", "result:2"]
        return session.run(fetches, options=v1.RunOptions(timeout_in_ms=300))


def copy_of(original):
    graph_def = v1.GraphDef()
    graph_def.CopyFrom(original)
    graph_def.library.function.sort(key=lambda function: function.signature.name)
    return graph_def


def mutate(graph_def, rng):
    functions = [function for function in graph_def.library.function if function.node_def]
    function = rng.choice(functions)
    node, other = rng.choice(function.node_def), rng.choice(function.node_def)
    names = [f"^{other.name}", "missing", *other.input, *sorted(function.ret.values())]
    attr = node.attr[rng.choice(sorted(node.attr) or ["T"])]
    dtype = rng.choice([tf.float32, tf.int32, tf.bool, tf.string, tf.variant, tf.resource])
    argument = rng.choice([*function.signature.input_arg, *function.signature.output_arg])
    match rng.randrange(10):
        case 0 | 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 2:
            node.input.append(rng.choice(names))
        case 3 if node.input:
            node.input.pop()
        case 4:
            node.op = rng.choice(rng.choice(functions).node_def).op
        case 5:
            attr.CopyFrom(other.attr[rng.choice(sorted(other.attr) or ["T"])])
        case 6:
            argument.type = dtype.as_datatype_enum
        case 7 if function.ret:
            function.ret[rng.choice(sorted(function.ret))] = rng.choice(names)
        case _ if node.op == "Const":
            value = rng.choice([-1, 0, 7, [], [-1, 2], [[1]], [2] * 7])
            if node.attr["dtype"].type in (tf.int32, tf.float32):
                tensor = tf.make_tensor_proto(value, node.attr["dtype"].type)
                node.attr["value"].tensor.CopyFrom(tensor)
        case _ if attr.HasField("func"):
            attr.func.name = rng.choice(functions).signature.name
        case _ if attr.HasField("i"):
            attr.i = rng.choice([-1, 0, 3, 2**40])


def test_mutated_functions(original):
    outcomes = collections.Counter()
    for seed in range(int(os.environ.get("SLUICE_FUZZ_RUNS", "150"))):
        graph_def, rng = copy_of(original), random.Random(seed)
        for _ in range(rng.randint(1, 3)):
            mutate(graph_def, rng)
        with recording() as records:
            try:
                run(graph_def)
                outcomes["result"] += 1
            except (tf.errors.OpError, ValueError):
                outcomes["error"] += 1
        outcomes["planned"] += bool(records)
    assert outcomes["result"] and outcomes["error"] and outcomes["planned"] > outcomes["result"]


def loop_body(graph_def):
    (loop,) = [node for node in graph_def.node if node.op.endswith("While")]
    name = loop.attr["body"].func.name
    return next(f for f in graph_def.library.function if f.signature.name == name)


def first(function, op):
    return next(node for node in function.node_def if node.op.endswith(op))


def test_a_cycle_is_named(original):
    graph_def = copy_of(original)
    node = first(loop_body(graph_def), "AddV2")
    node.input.append(f"^{node.name}")
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"'{node.name}' depends on itself"):
        run(graph_def)


def test_a_branch_of_another_type_is_named(original):
    graph_def = copy_of(original)
    body = loop_body(graph_def)
    first(body, "If").attr["then_branch"].func.name = body.signature.name
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"it takes \(.*\) but is given"):
        run(graph_def)
