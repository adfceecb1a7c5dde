"""The ways in which users ask for the gradient of a function of three doubles."""

import functools
import tempfile
import types

import tensorflow as tf
import tf_sluice as sluice

_LOOPS = ("while_loop", "scan", "map_fn", "foldl", "foldr")


def flow_with(checkpoints=None, jit_compile=None):
    keywords = {"jit_compile": jit_compile}
    flow = {
        name: functools.partial(getattr(sluice, name), **keywords)
        for name in ("cond", "switch_case")
    }
    keywords["checkpoints"] = checkpoints
    flow |= {name: functools.partial(getattr(sluice, name), **keywords) for name in _LOOPS}
    return types.SimpleNamespace(**flow)


def gradient(function):
    """A function of `x` with the shape of `x`, which every entry of the Jacobian influences."""

    def differentiated(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = weighted(function(x))
        return tf.convert_to_tensor(tape.gradient(loss, x, unconnected_gradients="zero"))

    return differentiated


def symbolic_gradient(function):
    def differentiated(x):
        (found,) = tf.gradients(weighted(function(x)), x, unconnected_gradients="zero")
        return tf.convert_to_tensor(found)

    return differentiated


def weighted(y):
    flat = tf.reshape(y, [-1])
    return tf.reduce_sum(tf.sin(flat + tf.cast(tf.range(tf.size(flat)), y.dtype)))


def traced(function, shape=(3,), **keywords):
    signature = [tf.TensorSpec(shape, tf.float64)]
    return tf.function(function, signature, autograph=False, **keywords)


def compiled(function, shape=(3,)):
    return traced(function, shape, jit_compile=True)


def reloaded(function):
    module = tf.Module()
    module.function = function
    module.kept = [*function.get_concrete_function().variables]
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        loaded = tf.saved_model.load(folder)
    return lambda x: loaded.function(x)


def repeated(differentiate, order, function):
    for _ in range(order):
        function = differentiate(function)
    return function


# Each maps a function and an order to that derivative of it.
WAYS = {
    "tape_inside": lambda f, n: traced(repeated(gradient, n, f)),
    "tape_outside": lambda f, n: repeated(gradient, n, traced(f)),
    "tape_between": lambda f, n: traced(repeated(gradient, n, traced(f))),
    "tf_gradients": lambda f, n: traced(repeated(symbolic_gradient, n, f)),
    "unknown_size": lambda f, n: traced(repeated(gradient, n, f), [None]),
    "reloaded": lambda f, n: repeated(gradient, n, reloaded(traced(f))),
    "xla_tape_inside": lambda f, n: compiled(repeated(gradient, n, f)),
    "xla_tape_outside": lambda f, n: repeated(gradient, n, compiled(f)),
    "xla_unknown_size": lambda f, n: compiled(repeated(gradient, n, f), [None]),
    "xla_reloaded": lambda f, n: compiled(repeated(gradient, n, reloaded(traced(f)))),
}
