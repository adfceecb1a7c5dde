"""Runs functions traced by stock TensorFlow on Sluice's kernels, by renaming their ops."""

import itertools

import numpy as np
import tensorflow as tf
import tf_sluice  # noqa: F401

STOCK_OPS = {f"{state}{kind}" for state in ("", "Stateless") for kind in ("If", "Case", "While")}
_serial = itertools.count()


def everywhere(op, is_outermost):
    return "Sluice" + op


def outside_only(op, is_outermost):
    return "Sluice" + op if is_outermost else op


def inside_only(op, is_outermost):
    return op if is_outermost else "Sluice" + op


def self_compiling(op, is_outermost):
    return ("SluiceXla" + op.removeprefix("Stateless")) if is_outermost else "Sluice" + op


def _rename(graph_def, name_of, attrs):
    suffix = f"_v{next(_serial)}"
    functions = graph_def.library.function
    bodies = [(graph_def.node, True)] + [(function.node_def, False) for function in functions]
    for function in functions:
        function.signature.name += suffix
    for nodes, is_outermost in bodies:
        for node in nodes:
            if node.op in STOCK_OPS:
                node.op = name_of(node.op, is_outermost)
                for key, value in attrs.items():
                    node.attr[key].CopyFrom(value)
            for value in node.attr.values():
                for function in [value.func] if value.HasField("func") else value.list.func:
                    function.name += suffix


def renamed(fn, name_of=everywhere, *, jit_compile=None, signature=None, attrs=None):
    """`fn` as a function that is compiled whole, unless its ops compile themselves."""
    traced = tf.function(fn, jit_compile=True, autograph=False)

    def run(*args):
        concrete = traced.get_concrete_function(*args)
        graph_def = concrete.graph.as_graph_def()
        _rename(graph_def, name_of, attrs or {})
        with tf.init_scope():
            tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(library=graph_def.library))
        feeds = zip(concrete.inputs, [*args, *concrete.captured_inputs])
        outputs = tf.import_graph_def(
            graph_def,
            {placeholder.name: tf.identity(value) for placeholder, value in feeds},
            [output.name for output in concrete.outputs],
        )
        return tf.nest.pack_sequence_as(concrete.structured_outputs, outputs)

    whole = name_of is not self_compiling if jit_compile is None else jit_compile
    return tf.function(run, jit_compile=whole, input_signature=signature, autograph=False)


def assert_same(got, want, rtol=1e-5):
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=1e-6)


def repeat(count, step, state, **options):
    body = lambda i, state: (i + 1, step(i, state))
    return tf.while_loop(lambda i, _: i < count, body, (0, state), **options)[1]


def grad(fn):
    def gradient(x, *args):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fn(x, *args)
        return tf.convert_to_tensor(tape.gradient(y, x))

    return gradient
