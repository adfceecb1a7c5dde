"""`tf.vectorized_map`, Jacobians and `ForwardAccumulator` through conditionals and loops."""

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from support import assert_same, compiled, eagerly, nodes_of, traced

engines = pytest.mark.parametrize("call", [traced, compiled])


def doubles(values):
    return tf.constant(values, tf.float64)


def rows(function):
    return lambda batch: tf.vectorized_map(function, batch)


def gradient(function):
    def differentiate(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_sum(function(x))
        return tf.convert_to_tensor(tape.gradient(y, x))

    return differentiate


def tangent(function):
    def differentiate(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = function(x)
        return accumulator.jvp(y)

    return differentiate


def repeat(count, step, state):
    return sluice.while_loop(
        lambda i, _: i < count, lambda i, s: (i + 1, step(i, s)), (tf.constant(0), state)
    )[1]


def root(a):
    step = lambda y: (0.5 * (y + a / y),)
    return sluice.while_loop(lambda y: tf.abs(y * y - a) > 1e-12, step, (a,))[0]


def magnitude(x):
    """Each branch is NaN where the other applies."""
    return sluice.cond(x > 0, lambda: tf.sqrt(x), lambda: tf.math.log(-x))


def own_power(x):
    """x to the power of its integer part."""
    return repeat(tf.cast(x, tf.int32), lambda _, y: y * x, tf.ones_like(x))


def one_by_one(function, batch):
    return tf.stack([function(row) for row in batch])


def op_types(function, *arguments):
    return [node.op for node in nodes_of(function, *arguments)]


@engines
def test_rows_on_the_other_branch_leak_no_nan(call):
    x = doubles([4.0, -2.0, 9.0])
    scaled = lambda w: rows(lambda e: magnitude(e * w))(x)
    assert_same(call(rows(magnitude), x), np.array([2, np.log(2), 3]))
    assert_same(call(gradient(rows(magnitude)), x), np.array([1 / 4, -1 / 2, 1 / 6]))
    assert_same(call(gradient(scaled), doubles(1.0)), np.float64(1 + 1 + 1.5))


def test_an_infinite_derivative_stays_in_its_row():
    function = lambda x: sluice.cond(x >= 0, lambda: tf.sqrt(x), lambda: -x)
    assert_same(traced(gradient(rows(function)), doubles([0, -1])), np.array([np.inf, -1]))


def test_inactive_rows_raise_no_error():
    table = tf.constant([10, 20, 30])

    def lookup(k):
        def checked():
            tf.debugging.assert_less(k, 3)
            return tf.gather(table, k) // (3 - k)

        total = repeat(3 - k, lambda i, s: s + table[k + i], 0)
        return sluice.cond(k < 3, checked, lambda: -1) + total

    assert_same(traced(rows(lookup), tf.constant([3, 0, 7, 2])), np.int32([-1, 63, -1, 60]))
    assert_same(traced(rows(lookup), tf.constant([5, 7])), np.int32([-1, -1]))


def test_an_active_row_does_raise():
    def function(k):
        def checked():
            tf.debugging.assert_less(k, 3, "too large")
            return k

        return sluice.cond(k > 0, checked, lambda: k)

    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        traced(rows(function), tf.constant([0, 5]))


@engines
def test_side_effects_happen_once_for_each_active_row(call):
    steps, total = tf.Variable(0.0), tf.Variable(0.0)

    def function(k):
        def add():
            total.assign_add(tf.cast(k, tf.float32))
            return k

        def step(_, s):
            steps.assign_add(1.0)
            return s + 1

        return repeat(sluice.cond(k > 1, add, lambda: k), step, 0)

    assert_same(call(rows(function), tf.constant([3, 0, 1, 5])), np.int32([3, 0, 1, 5]))
    assert (steps.numpy(), total.numpy()) == (9, 8)


@engines
def test_constructs_that_read_variables_can_feed_each_other(call):
    offset = tf.Variable(5)

    def function(k):
        moved = sluice.cond(k > 0, lambda: k + offset, lambda: offset + 1)
        return repeat(12 // moved, lambda _, s: s + offset, tf.gather([1, 2], moved - 6))

    assert_same(call(rows(function), tf.constant([2, -1])), np.int32([7, 11]))


@engines
def test_arrays_of_unknown_shape_in_a_loop_that_reads_a_variable(call):
    scale = tf.Variable(doubles(2.0))

    def function(v):
        def step(i, array):
            scaled = lambda: array.write(i, v * tf.gather(scale[None], i * 0))
            return sluice.cond(v[0] > 0, scaled, lambda: array.write(i, v))

        return repeat(2, step, tf.TensorArray(tf.float64, 2).write(0, v)).stack()

    x = doubles([[1, 2], [-1, 3]])
    assert_same(call(rows(function), x), one_by_one(function, x))


def test_each_row_draws_its_own_numbers():
    function = lambda k: repeat(k, lambda _, s: s + tf.random.uniform([]), 0.0)
    draws = traced(rows(function), tf.constant([2, 0, 2, 2])).numpy()
    assert draws[1] == 0 and len(set(draws)) == 4


@engines
def test_case_sends_an_index_out_of_range_to_the_default(call):
    branches = lambda k: [lambda: k * 10, lambda: k + 100, lambda: -k]
    function = lambda k: sluice.switch_case(k, branches(k))
    assert_same(call(rows(function), tf.constant([1, -4, 0, 2, 9])), np.int32([101, 4, 0, -2, -9]))


@engines
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: gradient(gradient(rows(f))),
        lambda f: rows(gradient(gradient(f))),
        lambda f: rows(tangent(gradient(f))),
    ],
)
def test_second_derivatives_with_a_trip_count_for_each_row(call, transform):
    assert_same(call(transform(own_power), doubles([3.5, 0.5, 2.5])), np.array([21.0, 0, 2]))


@engines
def test_nested_maps(call):
    x = doubles([[4.0, -2.0], [-1.0, 81.0], [-3.0, -5.0]])
    function = lambda e: sluice.cond(e > 0, lambda: root(e), lambda: e)
    assert_same(call(rows(rows(function)), x), np.where(x > 0, np.abs(x) ** 0.5, x))


@engines
def test_batch_jacobian(call):
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.transpose(sluice.scan(lambda a, e: a * e, tf.transpose(x)))
        return tape.batch_jacobian(y, x)

    want = np.array([[[1.0, 0], [3, 2]], [[1, 0], [7, 5]]])
    assert_same(call(function, doubles([[2, 3], [5, 7]])), want)


def test_per_example_gradients_of_variables_with_a_length_for_each_row():
    numbers = np.random.default_rng(0)
    table, weights = (tf.Variable(numbers.normal(size=shape)) for shape in ([5, 2], [2, 2]))
    tokens, lengths = tf.constant(numbers.integers(5, size=[3, 4])), tf.constant([4, 0, 2])

    def gradients(example):
        def step(t, h):
            embed = lambda: tf.gather(table, example[0][t])
            driven = sluice.cond(example[0][t] > 0, embed, lambda: h[0])
            return tf.tanh(h @ weights + driven)

        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(repeat(example[1], step, tf.ones([1, 2], tf.float64)))
        found = tape.gradient(loss, [table, weights], unconnected_gradients="zero")
        return [tf.convert_to_tensor(g) for g in found]

    want = [tf.stack(column) for column in zip(*map(gradients, zip(tokens, lengths)))]
    assert_same(traced(rows(gradients), (tokens, lengths)), want)


def test_a_rewritten_loop_with_a_length_for_each_row():
    numbers = np.random.default_rng(2)
    drive, mix = (tf.Variable(numbers.normal(size=[128, 128]) / 11) for _ in range(2))
    examples = doubles(numbers.normal(size=[3, 20, 1, 128])), tf.constant([20, 0, 7])

    def gradients(example):
        x, length = example
        with tf.GradientTape() as tape:
            tape.watch(x)
            last = repeat(length, lambda t, h: tf.sin(x[t] @ drive + h @ mix), x[0])
        found = tape.gradient(last, [x, drive, mix], unconnected_gradients="zero")
        return [last, *map(tf.convert_to_tensor, found)]

    first = (examples[0][0], examples[1][0])
    assert any("row_capacity" in node.name for node in nodes_of(gradients, first))
    want = [tf.stack(column) for column in zip(*map(gradients, zip(*examples)))]
    assert_same(traced(rows(gradients), examples), want)


def test_per_example_gradients_through_a_called_function():
    function = tf.function(lambda x: root(x) * own_power(x), autograph=False)
    x = doubles([2.25, 1.5, 4.0])
    want = one_by_one(gradient(lambda x: root(x) * own_power(x)), x)
    assert_same(traced(rows(gradient(function)), x), want)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_unknown_sizes(jit_compile):
    function = lambda v: sluice.cond(v[0] > 0, lambda: tf.sin(v) * own_power(v[0]), lambda: -v)
    signature = [tf.TensorSpec([None, None], tf.float64)]
    x = doubles([[2.5, 1.0], [-1.0, 3.0], [1.5, 2.0]])
    for transform, reference in [
        (rows(function), function),
        (gradient(rows(function)), gradient(function)),
    ]:
        batched = tf.function(transform, signature, autograph=False, jit_compile=jit_compile)
        assert_same(batched(x), one_by_one(reference, x))
        assert_same(batched(x[1:2]), one_by_one(reference, x[1:2]))


@engines
def test_per_example_gradients_of_slices_that_grow_with_the_counter(call):
    def function(x):
        step = lambda t, total: total + tf.reduce_sum(x[: t + 1] ** 2)
        return repeat(tf.cast(x[3], tf.int32), step, doubles(0.0))

    x = doubles([[1, 2, 3, 3], [1, 2, 3, 1], [1, 2, 3, 2]])
    want = np.array([[6.0, 8, 6, 0], [2, 0, 0, 0], [4, 4, 0, 0]])
    assert_same(call(rows(gradient(function)), x), want)


def test_xla_refuses_a_size_for_each_row():
    function = lambda k: sluice.cond(k > 0, lambda: tf.reduce_sum(tf.range(5)[:k]), lambda: k)
    with pytest.raises(ValueError, match="size may differ from row to row"):
        compiled(rows(function), tf.constant([2, 4]))


def test_no_rows():
    function = tf.function(rows(lambda x: root(magnitude(x))), [tf.TensorSpec([None], tf.float64)])
    assert function(doubles([])).shape == [0]


def test_a_carry_may_grow_if_the_results_agree():
    def function(k):
        body = lambda i, grown, total: (i + 1, tf.concat([grown, [k]], 0), tf.reduce_sum(grown))
        return sluice.while_loop(lambda i, *_: i < k, body, (0, tf.constant([1]), 0))

    assert_same(traced(rows(lambda k: function(k)[2]), tf.constant([3, 0, 2])), np.int32([7, 0, 3]))
    grown = rows(lambda k: function(k)[1])
    assert_same(traced(grown, tf.constant([2, 2])), np.int32([[1, 2, 2]] * 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="rows_must_have_one_shape"):
        traced(grown, tf.constant([1, 2]))


def test_a_growing_array_has_a_size_for_each_row():
    def fill(k):
        return repeat(
            k, lambda i, t: t.write(i, i * k), tf.TensorArray(tf.int32, 0, dynamic_size=True)
        )

    last = lambda k: (fill(k).size(), fill(k).read(k - 1))
    assert_same(
        traced(rows(last), tf.constant([3, 1, 2])), (np.int32([3, 1, 2]), np.int32([6, 0, 2]))
    )
    stacked = rows(lambda k: fill(k).stack())
    assert_same(traced(stacked, tf.constant([2, 2])), np.int32([[0, 2], [0, 2]]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ from row to row"):
        traced(stacked, tf.constant([2, 1]))


@engines
def test_each_row_writes_at_its_own_index(call):
    def positives(v):
        def body(i, count, kept):
            keep = lambda: (count + 1, kept.write(count, v[i]))
            return i + 1, *sluice.cond(v[i] > 0, keep, lambda: (count, kept))

        empty = tf.TensorArray(tf.float64, 3, element_shape=[])
        return sluice.while_loop(lambda i, *_: i < 3, body, (0, 0, empty))[2].stack()

    x = doubles([[1, -2, 3], [-4, -5, 6]])
    assert_same(call(rows(positives), x), np.array([[1.0, 3, 0], [6, 0, 0]]))


def test_costly_bodies_run_on_the_active_rows_alone():
    numbers = np.random.default_rng(1)
    weights = doubles(numbers.normal(size=[256, 256]) / 16)
    x = doubles(numbers.normal(size=[12, 1, 256]))
    layer = lambda h: tf.sin(tf.sin(h @ weights) @ weights)

    def function(h):
        h = sluice.cond(h[0, 0] > 0, lambda: layer(layer(h)), lambda: h)
        return repeat(tf.cast(tf.abs(h[0, 1]) * 5, tf.int32), lambda _, h: layer(h), h)

    assert sum(node.name.endswith("row_capacity") for node in nodes_of(rows(function), x)) >= 2
    assert_same(traced(rows(function), x), one_by_one(function, x))
    want = one_by_one(gradient(function), x)
    assert_same(traced(gradient(rows(function)), x), want)
    twice = tf.stack([x, x[::-1]])
    assert_same(traced(rows(gradient(rows(function))), twice), tf.stack([want, want[::-1]]))


def test_carries_that_all_rows_share_are_not_batched():
    def function(x):
        body = lambda i, shared, own: (i + 1, shared @ shared, own * shared[0, 0])
        return sluice.while_loop(lambda i, *_: i < 3, body, (0, tf.eye(2) * 2, x))[2]

    shapes = [
        [size.size for size in shape.dim]
        for node in nodes_of(rows(function), tf.ones([5]))
        if "pfor" in node.name and node.op.endswith("While")
        for shape in node.attr["output_shapes"].list.shape
    ]
    assert [2, 2] in shapes and [5] in shapes and [5, 2, 2] not in shapes


@engines
def test_a_custom_gradient_survives_batching(call):
    def function(x):
        limit = 2 * x

        @tf.custom_gradient
        def clipped(y):
            return y * 10, lambda dy: tf.minimum(dy * y, limit)

        return sluice.cond(x > 0, lambda: clipped(x * x), lambda: x)

    assert_same(call(gradient(rows(function)), doubles([1, -1, 3])), np.array([2.0, 1, 36]))


def test_after_reload(tmp_path):
    module = tf.Module()
    module.scale = tf.Variable(doubles(4.0))
    function = lambda x: sluice.cond(x > 0, lambda: root(x * module.scale), lambda: -x)
    module.one = tf.function(function, [tf.TensorSpec([], tf.float64)], autograph=False)
    module.many = tf.function(rows(function), [tf.TensorSpec([None], tf.float64)], autograph=False)
    tf.saved_model.save(module, tmp_path)
    loaded, x = tf.saved_model.load(tmp_path), doubles([4.0, -1.0, 9.0])
    slopes = np.array([1 / 2, -1, 1 / 3])
    assert_same(compiled(rows(loaded.one), x), np.array([4.0, 1, 6]))
    assert_same(traced(rows(gradient(loaded.one)), x), slopes)
    assert_same(gradient(loaded.many)(x), slopes)
    assert_same(traced(rows(tangent(loaded.one)), x), slopes)


def test_stock_ops_are_batched_when_enabled_and_stay_stock():
    def function(x):
        halve = lambda y: (y / 2,)
        return tf.cond(x > 0, lambda: tf.while_loop(lambda y: y > 1, halve, (x,))[0], lambda: x)

    x = doubles([6.0, -1.0, 1.5])
    stock = tf.function(function, [tf.TensorSpec([], tf.float64)], autograph=False)
    stock.get_concrete_function()
    with sluice.enable():
        assert_same(compiled(rows(stock), x), np.array([0.75, -1, 0.75]))
        assert not any(op.startswith("Sluice") for op in op_types(rows(function), x))


@pytest.mark.parametrize("call", [traced, compiled])
@pytest.mark.parametrize(
    "transform",
    [lambda f: tangent(tangent(f)), lambda f: tangent(gradient(f)), lambda f: gradient(tangent(f))],
)
def test_second_derivatives_with_forward_mode(call, transform):
    function = lambda x: sluice.cond(x > 0, lambda: root(x), lambda: x) + own_power(x)
    assert_same(call(transform(function), doubles(4.0)), np.float64(-1 / 32 + 12 * 16))


def test_forward_mode_keeps_no_history():
    types = op_types(tangent(root), doubles(4.0))
    assert not any("TensorList" in op for op in types)
    assert sum(op.endswith("While") for op in types) == 1


@pytest.mark.parametrize("jit_compile", [False, True])
def test_forward_mode_through_a_called_function(jit_compile):
    called = tf.function(lambda x: (root(x), tf.size(x)), autograph=False, jit_compile=jit_compile)
    function, x = lambda x: called(x)[0], doubles(4.0)
    assert not any("TensorList" in op for op in op_types(tangent(function), x))
    for call in (eagerly, traced):
        assert_same(call(tangent(function), x), np.float64(1 / 4))
        assert_same(call(tangent(tangent(function)), x), np.float64(-1 / 32))
        if not jit_compile:
            assert_same(call(gradient(tangent(function)), x), np.float64(-1 / 32))


@pytest.mark.parametrize("call", [eagerly, traced, compiled])
def test_a_variable_as_the_primal(call):
    weight = tf.Variable(doubles(2.0))
    scan = lambda: sluice.scan(lambda h, e: h * weight + e, doubles([1, 1, 1]), doubles(1.0))
    scan = tf.function(scan, autograph=False) if call is eagerly else scan

    def function():
        with tf.autodiff.ForwardAccumulator(weight, doubles(1.0)) as accumulator:
            y = scan()
        return accumulator.jvp(y)

    assert_same(call(function), np.array([1.0, 5, 17]))


@engines
def test_forward_mode_repeats_no_effect_and_no_draw(call):
    steps = tf.Variable(0.0)

    def function(x):
        def step(_, y):
            steps.assign_add(1.0)
            return sluice.cond(y > 0, lambda: y * (1 + tf.random.uniform([])), lambda: y)

        with tf.autodiff.ForwardAccumulator(x, 1.0) as accumulator:
            y = repeat(3, step, x)
        return y, accumulator.jvp(y)

    value, slope = call(function, tf.constant(2.0))
    assert_same(value, 2 * slope)
    assert steps.numpy() == 3


@engines
def test_a_jacobian_from_a_batch_of_tangents(call):
    def function(x):
        def column(direction):
            with tf.autodiff.ForwardAccumulator(x, direction) as accumulator:
                y = sluice.scan(lambda a, e: a * e, x)
            return accumulator.jvp(y)

        return tf.vectorized_map(column, tf.eye(3, dtype=tf.float64))

    assert_same(call(function, doubles([2, 3, 5])), np.array([[1.0, 3, 15], [0, 2, 10], [0, 0, 6]]))


def test_an_accumulator_of_batched_tangents():
    def function(x):
        batch = tf.autodiff.ForwardAccumulator._batch_accumulator(x, doubles([1.0, 3.0]))
        with batch as accumulator:
            y = root(x)
        return accumulator.jvp(y)

    assert_same(traced(function, doubles(4.0)), np.array([0.25, 0.75]))


def test_an_accumulator_inside_a_body():
    function = lambda x: repeat(2, lambda _, y: y + tangent(lambda z: z * own_power(z))(y), x)
    assert_same(traced(function, doubles(0.5)), eagerly(function, doubles(0.5)))
    assert_same(traced(tangent(function), doubles(0.5)), np.float64(3))


def test_forward_mode_follows_a_custom_gradient():
    @tf.custom_gradient
    def halved_slope(x):
        return tf.raw_ops.PreventGradient(input=x), lambda dy: dy / 2

    function = lambda x: repeat(3, lambda _, y: halved_slope(y), x)
    assert_same(traced(tangent(function), doubles(1.0)), np.float64(1 / 8))
    with pytest.raises(LookupError):
        traced(
            tangent(lambda x: repeat(3, lambda _, y: tf.raw_ops.PreventGradient(input=y), x)),
            doubles(1.0),
        )
