"""Ways to call a function, and comparisons, that the front-end tests share."""

import numpy as np
import tensorflow as tf


def eagerly(function, *arguments):
    return function(*arguments)


def traced(function, *arguments):
    return tf.function(function, autograph=False)(*arguments)


def compiled(function, *arguments):
    return tf.function(function, autograph=False, jit_compile=True)(*arguments)


def in_session(function, *arguments):
    values = [np.asarray(argument) for argument in arguments]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(value.dtype, value.shape) for value in values]
        return session.run(function(*inputs), {t.name: v for t, v in zip(inputs, values)})


def assert_same(got, want, tolerance=1e-5):
    tf.nest.assert_same_structure(got, want, check_types=False)
    for a, b in zip(*(tf.nest.flatten(v, expand_composites=True) for v in (got, want))):
        if a is None or b is None:
            assert a is b
        elif np.asarray(b).dtype.kind in "fc":
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def nodes_of(function, *arguments):
    """All nodes of the traced function, those of its library included."""
    concrete = tf.function(function, autograph=False).get_concrete_function(*arguments)
    graph = concrete.graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
