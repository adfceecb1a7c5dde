"""Programs that are hard to differentiate.

A program maps a vector of three doubles to a tensor. It takes its control flow from `flow`, so that
plain Python loops under an eager tape can give the expected values.
"""

import functools
import types

import numpy as np
import tensorflow as tf
from gradient_ways import flow_with, gradient, repeated

POINT = np.array([0.7, -0.4, 1.3])
PROGRAMS = {}


@functools.cache
def expected(name, order):
    tf.config.run_functions_eagerly(True)
    try:
        program = PROGRAMS[name].build(flow_with())
        return repeated(gradient, order, program)(tf.constant(POINT)).numpy()
    finally:
        tf.config.run_functions_eagerly(False)


def program(compiles=True, highest_order=2, variables=lambda: ()):
    """Registers `function(flow, x, *variables)`."""

    def register(function):
        def build(flow):
            own = variables()
            return lambda x: function(flow, x, *own)

        PROGRAMS[function.__name__] = types.SimpleNamespace(
            build=build, compiles=compiles, highest_order=highest_order
        )
        return function

    return register


def double(value):
    return tf.cast(value, tf.float64) if tf.is_tensor(value) else tf.constant(value, tf.float64)


def repeat(flow, count, step, state, **keywords):
    body = lambda i, state: (i + 1, step(i, state))
    return flow.while_loop(lambda i, _: i < count, body, (tf.constant(0), state), **keywords)[1]


def at_run_time(count, x):
    """`count`, as no compiler can know it."""
    return count + tf.cast(x[0] > 100, tf.int32)


def one_variable(value):
    return lambda: [tf.Variable(value, dtype=tf.float64)]


@program()
def counted(flow, x):
    return repeat(flow, 7, lambda i, y: tf.sin(y * x) + double(i) * 0.1, x)


@program()
def counted_at_run_time(flow, x):
    return repeat(flow, at_run_time(9, x), lambda i, y: tf.sin(y * x) + double(i) * 0.1, x)


@program()
def until_convergence(flow, x):
    target = x * x + 1
    is_off = lambda y: tf.reduce_max(tf.abs(y * y - target)) > 1e-4
    return flow.while_loop(is_off, lambda y: (0.75 * y + 0.25 * target / y,), (target,))[0]


@program()
def stops_before_bound(flow, x):
    step = lambda y: (y * 1.3 + tf.sin(y) * x * 0.1,)
    return flow.while_loop(lambda y: y[0] < 4, step, (x,), maximum_iterations=20)[0]


@program()
def huge_bound(flow, x):
    step = lambda y: (y * 1.3 + tf.sin(y) * x * 0.1,)
    return flow.while_loop(lambda y: y[0] < 4, step, (x,), maximum_iterations=2**31 - 1)[0]


@program()
def zero_trips(flow, x):
    late = repeat(flow, at_run_time(0, x), lambda i, y: tf.sin(y) * x[i], x * x)
    return late + repeat(flow, 0, lambda i, y: tf.sin(y) * x[i], x)


@program(compiles=False)
def zero_trips_over_rows_of_unknown_size(flow, x):
    table = tf.tile(x[:, None], [1, at_run_time(2, x)])
    step = lambda i, s: s * tf.reduce_sum(table[i] + tf.gather(table, tf.range(i)))
    return repeat(flow, at_run_time(0, x), step, x)


@program()
def counts_down_in_strides(flow, x):
    body = lambda i, y: (i - 2, tf.cos(y) * x[i // 4] + double(i))
    return flow.while_loop(lambda i, _: i >= 0, body, (tf.constant(9, tf.int64), x))[1]


@program()
def carries_trade_places(flow, x):
    step = lambda i, s: (s[1], s[2], tf.sin(s[0]) * s[1], x, double([1, 2, 3]), s[3] * s[4] + s[5])
    return tf.stack(repeat(flow, 5, step, (x, x * x, tf.ones_like(x), -x, x, x)))


@program()
def bound_is_outer_counter(flow, x):
    inner = lambda i, y: repeat(flow, i, lambda j, z: tf.sin(z * x) + double(j), y)
    return repeat(flow, 4, inner, x)


@program()
def loops_in_branches(flow, x):
    def step(i, y):
        longer = lambda: repeat(flow, i + 1, lambda j, z: tf.tanh(z) * x, y)
        return flow.switch_case(i % 3, [longer, lambda: y * y, lambda: flow.scan(tf.multiply, y)])

    return flow.cond(x[0] > 0, lambda: repeat(flow, 5, step, x), lambda: x)


@program()
def untaken_branch_is_nan(flow, x):
    step = lambda total, e: flow.cond(e > 0, lambda: total * tf.sqrt(e), lambda: total * e)
    return flow.foldl(step, x, double(1.5))


@program()
def ignored_results_are_nan(flow, x):
    def step(i, state):
        branch = lambda: (tf.sin(state[0]) * x, tf.sqrt(x - x))
        y, note = flow.cond(i < 9, branch, lambda: state)
        return y, note + tf.raw_ops.PreventGradient(input=y)

    return repeat(flow, 3, step, (x, x))[0]


@program()
def scans(flow, x):
    step = lambda h, e: (tf.tanh(h[0] * e + h[1]), h[1] * e)
    forward = flow.scan(step, x, (x[0], x[1]))[0]
    return flow.scan(lambda a, e: a * e + x[2], forward, reverse=True) * flow.foldr(tf.multiply, x)


@program()
def nested_maps(flow, x):
    return flow.map_fn(lambda a: flow.map_fn(lambda b: tf.sin(a * b) * x, x), x)


@program()
def recurrent_network(flow, x):
    weights, inputs = tf.sin(x[:, None] * x), tf.cos(double(np.arange(10.0).reshape(5, 2, 1)) * x)
    return flow.scan(lambda h, e: tf.tanh(h @ weights + e @ weights + x), inputs, inputs[0])


@program()
def rows_and_columns(flow, x):
    table = x[:, None] * tf.sin(x)
    step = lambda i, y: y * table[i] + table[:, i] * table[-1 - i] + table[..., (2 * i) % 3] * y[i]
    return repeat(flow, at_run_time(3, x), step, x)


@program()
def lookups(flow, x):
    table = x[:, None] * tf.sin(x)

    def step(i, y):
        rows = tf.gather(table, [[i % 3, 0], [0, 0]])
        picked = flow.cond(i > 1, lambda: tf.gather(table, i % 2), lambda: tf.gather(y, [2, 2, 0]))
        return tf.reduce_sum(rows * y, [0, 1]) * 0.3 + picked

    return repeat(flow, 4, step, x)


@program()
def prefix_slices(flow, x):
    return repeat(flow, 3, lambda i, s: s * tf.reduce_sum(x[: i + 1] ** 2), double(1.0))


@program()
def array_read_and_overwritten(flow, x):
    def step(i, array):
        return array.write((2 * i) % 3, tf.sin(array.read(i % 3) * array.read(1)) + x[0])

    array = tf.TensorArray(tf.float64, 3, clear_after_read=False).unstack(x)
    return repeat(flow, at_run_time(5, x), step, array).stack()


@program()
def array_partly_overwritten(flow, x):
    array = tf.TensorArray(tf.float64, 3, clear_after_read=False).unstack(x * x)
    return repeat(flow, 2, lambda i, a: a.write(2 - i, tf.sin(x[i])), array).stack()


@program()
def array_read_at_any_index(flow, x):
    array = tf.TensorArray(tf.float64, 3, clear_after_read=False).unstack(tf.exp(x))
    return repeat(flow, 5, lambda i, y: tf.sin(y) * array.read((i * i) % 3), x)


@program()
def array_written_in_branch(flow, x):
    def step(i, array):
        return flow.cond(x[i] > 0, lambda: array.write(i, x * x[i]), lambda: array.write(i, -x))

    return repeat(flow, 3, step, tf.TensorArray(tf.float64, 3)).stack()


@program()
def array_results_read_singly(flow, x):
    step = lambda i, s: (tf.sin(s[0]) * x, s[1].write(i, s[0]))
    _, array = repeat(flow, 4, step, (x, tf.TensorArray(tf.float64, 4, clear_after_read=False)))
    return array.read(3) * array.read(1)


@program()
def growing_array(flow, x):
    step = lambda i, s: (tf.sin(s[0]) * x, s[1].write(i, s[0]))
    array = tf.TensorArray(tf.float64, 0, dynamic_size=True)
    return repeat(flow, 4, step, (x, array))[1].stack()


@program()
def growing_array_stops_early(flow, x):
    body = lambda y, array: (y * 1.5 + 0.1 * x, array.write(array.size(), y))
    array = tf.TensorArray(tf.float64, 0, dynamic_size=True).write(0, x * x)
    return flow.while_loop(lambda y, _: y[0] < 3, body, (x, array), maximum_iterations=9)[1].stack()


@program()
def growing_array_filters(flow, x):
    def inner(i, array):
        append = lambda j, a: flow.cond(x[j] > 0, lambda: a.write(a.size(), x * x[j]), lambda: a)
        return repeat(flow, 3, append, array)

    array = repeat(flow, 2, inner, tf.TensorArray(tf.float64, 0, dynamic_size=True))
    array = repeat(flow, 2, lambda i, a: a.write(2 * i + 4, tf.sin(x)).write(2 * i + 5, x), array)
    return array.write(array.size(), -x).stack()


@program(compiles=False)
def growing_tensor(flow, x):
    return repeat(flow, 5, lambda i, y: tf.concat([tf.sin(y), y[-2:] * x[0]], 0), x)


@program(compiles=False)
def broadcast_in_first_iteration(flow, x):
    return repeat(flow, 4, lambda i, y: tf.sin(y * x) + y, x[:1])


@program(compiles=False)
def rank_changes(flow, x):
    return repeat(flow, 3, lambda i, y: tf.stack([tf.sin(y), y * x[i]]), x[0])


@program(compiles=False)
def branches_differ_in_shape(flow, x):
    step = lambda i, y: flow.cond(
        tf.equal(i % 2, 0), lambda: tf.sin(y[1:]), lambda: tf.tile(y * y, [2])
    )
    return repeat(flow, 4, step, x)


@program(compiles=False)
def gathers_of_varying_length(flow, x):
    step = lambda i, s: s * tf.reduce_sum(tf.sin(tf.gather(x, tf.range(i + 1) % 3)))
    return repeat(flow, 5, step, x[0])


@program(compiles=False)
def ragged_carry(flow, x):
    step = lambda i, rows: tf.concat([rows * x[i], tf.sin(rows[:1])], 0)
    return repeat(flow, 3, step, tf.RaggedTensor.from_row_lengths(x, [2, 1])).flat_values


@program(compiles=False, highest_order=1)  # TensorFlow stops there.
def ragged_map(flow, x):
    rows = tf.RaggedTensor.from_row_lengths(x, [2, 0, 1])
    return flow.map_fn(lambda row: tf.reduce_sum(tf.sin(row * x[0])), rows)


@program(compiles=False)
def sparse_carry(flow, x):
    step = lambda i, s: tf.sparse.add(
        s.with_values(tf.sin(s.values)), s.with_values(s.values * x[i])
    )
    return tf.sparse.to_dense(repeat(flow, 3, step, tf.SparseTensor([[0], [2], [3]], x, [5])))


@program(compiles=False)
def string_carry(flow, x):
    step = lambda i, s: (s[0] + "a", tf.sin(s[1]) * double(tf.strings.length(s[0])))
    return repeat(flow, 5, step, (tf.constant("a"), x))[1]


@program()
def complex_carry(flow, x):
    turn = tf.complex(x, x * x)
    result = repeat(flow, 4, lambda i, z: tf.exp(z * 0.2j) * turn[i % 3], turn)
    return tf.math.real(result) * tf.math.imag(result)


@program()
def integer_and_boolean_state(flow, x):
    def step(i, state):
        k, flags, y = state
        return (
            (k * 2 + 1) % 3,
            tf.math.logical_xor(flags, y > 0),
            tf.where(flags, y * x[k], tf.cos(y)),
        )

    return repeat(flow, at_run_time(6, x), step, (tf.constant(1), x > 1, x))[2]


@program()
def calls_functions(flow, x):
    inner = tf.function(lambda y: repeat(flow, 2, lambda i, z: tf.sin(z) * y, y), autograph=False)
    outer = tf.function(lambda a, b: (inner(a) * b, tf.math.log(b)), autograph=False)
    return repeat(flow, 3, lambda i, y: outer(y, x)[0], x)


@program()
def stock_inside(flow, x):
    def step(i, y):
        y = tf.cond(tf.equal(i % 2, 0), lambda: tf.sin(y) * x, lambda: y * y)
        return repeat(tf, 2, lambda j, z: tf.cos(z) * y, y)

    return repeat(flow, 3, step, x)


@program()
def stock_outside(flow, x):
    def step(i, y):
        y = flow.cond(tf.equal(i % 2, 0), lambda: tf.sin(y) * x, lambda: y * y)
        return tf.cond(i > 0, lambda: repeat(flow, 2, lambda j, z: tf.cos(z) * y, y), lambda: y)

    return repeat(tf, 3, step, x, maximum_iterations=3)


@program()
def gradient_descent_inside(flow, x):
    energy = lambda y: repeat(flow, 2, lambda j, z: tf.sin(z) * x, y)
    return repeat(flow, 3, lambda i, y: y - 0.1 * gradient(energy)(y), x * x)


@program()
def custom_gradient(flow, x):
    @tf.custom_gradient
    def cube(y):
        square = y * y
        return square * y, lambda dy: dy * 2.5 * square

    return repeat(flow, 4, lambda i, y: tf.sin(cube(y)) * x, x)


@program()
def stopped_gradient(flow, x):
    step = lambda i, s: (s[0] * tf.stop_gradient(s[1]) * x, tf.sin(s[1]) + tf.round(s[0]))
    return tf.add_n(repeat(flow, 3, step, (x, x)))


@program(variables=one_variable([0.5, 1.5, -1.0]))
def variable_read_in_branch_and_call(flow, x, weights):
    weights.assign([0.5, 1.5, -1.0])
    scaled = tf.function(lambda y: y * weights, autograph=False)

    def step(i, y):
        lookup = lambda: tf.sin(y) * tf.gather(weights, i % 3)
        return flow.cond(tf.equal(i % 2, 0), lookup, lambda: scaled(tf.cos(y)) * x)

    result = repeat(flow, at_run_time(5, x), step, x)
    weights.assign([9.0, 9.0, 9.0])
    return result


@program(variables=one_variable(0.0))
def variable_written_in_body(flow, x, scale):
    scale.assign(0.5)

    def step(i, y):
        y = y * scale
        scale.assign_add(tf.stop_gradient(y[0]) * 0.3)
        return tf.sin(y) * scale + x

    return repeat(flow, at_run_time(6, x), step, x)


@program(variables=one_variable([0.0, 0.0]))
def variable_written_in_nested_constructs(flow, x, scales):
    scales.assign([0.5, 0.8])

    def bump(j, z):
        scales.scatter_add(tf.IndexedSlices(double([0.1]), tf.stack([j])))
        return tf.sin(z) * scales[0]

    def halve(y):
        scales.assign(scales * 0.5)
        return y * scales[1]

    def step(i, y):
        return flow.cond(tf.equal(i % 2, 0), lambda: repeat(flow, 2, bump, y), lambda: halve(y)) * x

    return repeat(flow, at_run_time(5, x), step, x)


@program(compiles=False)  # XLA draws other numbers.
def stateless_noise(flow, x):
    noise = lambda i: double(tf.random.stateless_uniform([3], [i, 7], alg="philox"))
    return repeat(flow, at_run_time(5, x), lambda i, y: tf.sin(y * noise(i)) + x, x)


@program()
def checked(flow, x):
    def step(i, y):
        tf.debugging.assert_less(i, 100)
        return tf.debugging.check_numerics(tf.sin(y), "y") * x

    return repeat(flow, at_run_time(4, x), step, x)


@program()
def array_gathered(flow, x):
    step = lambda i, a: a.write(i + 1, tf.reduce_prod(a.gather(tf.stack([i, i + 1, 0]))))
    array = tf.TensorArray(tf.float64, 3, clear_after_read=False).unstack(x)
    return repeat(flow, 2, step, array).stack()
