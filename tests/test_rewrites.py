"""Each rewrite fires on loops as users write them, and changes no value, gradient or error."""

import threading

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from support import assert_same, compiled, nodes_of, traced
from tf_sluice.rewrites import budget, engines

STEPS, BATCH, WIDTH = 12, 2, 128


def normal(*shape):
    return tf.constant(np.random.default_rng(sum(shape)).normal(size=shape) / 12)


W, U, XS = normal(WIDTH, WIDTH), normal(WIDTH, WIDTH) * 0.5, normal(STEPS, BATCH, WIDTH)


def applied(function, *arguments):
    """The names of the rewrites that were applied to any loop of `function`."""
    notes = [
        n.decode()
        for node in nodes_of(function, *arguments)
        for n in node.attr["_sluice_notes"].list.s
    ]
    return {note.split(":")[0] for note in notes if ": applied" in note}


def with_gradients(program, cf):
    def function(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            result = program(cf, *inputs)
            loss = tf.reduce_sum(tf.sin(result))
        return result, tape.gradient(loss, inputs, unconnected_gradients="zero")

    return function


def scanned_rnn(cf, xs, w, u):
    return cf.scan(lambda h, x: tf.tanh((x * 2) @ w + h @ u + w[0]), xs, tf.zeros_like(xs[0]))


def concatenating_rnn(cf, xs, w, u):
    def body(t, h, outputs):
        h = tf.tanh(tf.concat([xs[t], h], 1) @ tf.concat([w, u], 0))
        return t + 1, h, outputs.write(t, h)

    count = tf.shape(xs)[0]
    start = (0, tf.zeros_like(xs[0]), tf.TensorArray(xs.dtype, count))
    return cf.while_loop(lambda t, *_: t < count, body, start)[2].stack()


def batch_major_backwards(cf, xs, w, u):
    by_batch = tf.transpose(xs, [1, 0, 2])
    step = lambda t, h: (t - 2, tf.tanh(tf.matmul(by_batch[:, t], w, transpose_b=True) + h @ u))
    return cf.while_loop(lambda t, _: t > -10, step, (-1, xs[0]))[1]


def unstacked_cell(cf, xs, w, u):
    cell = tf.function(lambda x, h: tf.tanh(x @ w + h @ u))
    source = tf.TensorArray(xs.dtype, tf.shape(xs)[0]).unstack(xs)
    step = lambda t, h: (t + 1, cell(source.read(t), h))
    return cf.while_loop(lambda t, _: t < tf.shape(xs)[0], step, (0, xs[0]))[1]


def embedded_tokens(cf, xs, w, u):
    tokens = tf.argmax(xs, 2)
    return cf.foldr(lambda h, ids: tf.tanh(tf.gather(u, ids) @ w + h @ u), tokens, xs[0])


def matrix_vector_iteration(cf, xs, w, u):
    step = lambda i, v: (i + 1, tf.tanh(tf.linalg.matvec(w, v)) + tf.linalg.matvec(u, v, True))
    return cf.while_loop(lambda i, _: i < 20, step, (0, xs[0, 0]))[1]


PROGRAMS = {
    scanned_rnn: {"hoist invariants", "batch scanned work", "sink products"},
    concatenating_rnn: {"split products", "batch scanned work", "sink products"},
    batch_major_backwards: {"batch scanned work", "sink products"},
    unstacked_cell: {"inline calls", "read dense rows", "batch scanned work", "sink products"},
    embedded_tokens: {"batch scanned work", "sink products"},
    matrix_vector_iteration: {"sink products"},
}


def assert_same_as_eager(result, program, *inputs):
    dense = lambda values: tf.nest.map_structure(tf.convert_to_tensor, values)
    assert_same(dense(result), dense(with_gradients(program, tf)(*inputs)), 1e-9)


@pytest.mark.parametrize("call", [traced, compiled])
@pytest.mark.parametrize("program", PROGRAMS)
def test_rewrites_fire_and_keep_values_and_gradients(program, call, monkeypatch):
    monkeypatch.setattr(engines, "XLA_CPU", engines.ACCELERATOR)
    assert PROGRAMS[program] <= applied(with_gradients(program, sluice), XS, W, U)
    assert_same_as_eager(call(with_gradients(program, sluice), XS, W, U), program, XS, W, U)


@pytest.mark.parametrize("call", [traced, compiled])
@pytest.mark.parametrize("program", [scanned_rnn, concatenating_rnn, matrix_vector_iteration])
def test_long_loops_run_in_blocks(program, call, monkeypatch):
    monkeypatch.setattr(engines, "XLA_CPU", engines.ACCELERATOR)
    monkeypatch.setattr(budget.Demand, "allowance", lambda *_: 60_000)
    assert "work in blocks" in applied(with_gradients(program, sluice), XS, W, U)
    assert_same_as_eager(call(with_gradients(program, sluice), XS, W, U), program, XS, W, U)


@pytest.mark.parametrize("program", [scanned_rnn, concatenating_rnn, unstacked_cell])
@pytest.mark.parametrize("batch", [None, 3])
def test_unknown_lengths_and_batches_run_in_blocks(program, batch):
    w, u = normal(256, 256), normal(256, 256) / 2
    specs = [tf.TensorSpec([None, batch, 256], w.dtype), *[tf.TensorSpec(w.shape, w.dtype)] * 2]
    assert {"work in blocks", "sink products"} <= applied(with_gradients(program, sluice), *specs)
    function = tf.function(with_gradients(program, sluice), input_signature=specs)
    for steps in (1, budget.UNSIZED_BLOCK, budget.UNSIZED_BLOCK + 3):
        xs = normal(steps, 3, 256)
        assert_same_as_eager(function(xs, w, u), program, xs, w, u)


def test_custom_gradients_follow_their_ops_through_rewrites_and_saving(tmp_path, monkeypatch):
    @tf.custom_gradient
    def bend(x):
        slope = 2 * tf.cos(x)  # Only the gradient needs it.
        return tf.sin(x), lambda dy: dy * slope

    def program(cf, xs, w, u):
        cell = tf.function(lambda h, x: bend(x @ w + h @ u))
        return cf.foldl(cell, xs, xs[0])

    monkeypatch.setattr(budget.Demand, "allowance", lambda *_: 20_000)
    assert {"inline calls", "work in blocks"} <= applied(with_gradients(program, sluice), XS, W, U)
    reference = lambda cf, xs, w, u: cf.foldl(lambda h, x: bend(x @ w + h @ u), xs, xs[0])
    assert_same_as_eager(traced(with_gradients(program, sluice), XS, W, U), reference, XS, W, U)
    module = tf.Module()
    module.run = tf.function(lambda *inputs: program(sluice, *inputs))
    module.run(XS, W, U)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    reloaded = with_gradients(lambda cf, *inputs: loaded.run(*inputs), None)
    assert_same_as_eager(reloaded(XS, W, U), reference, XS, W, U)


def test_scanned_inputs_keep_dense_gradients():
    gradient = traced(with_gradients(batch_major_backwards, sluice), XS, W, U)[1][0]
    assert isinstance(gradient, tf.Tensor)


def test_stacked_projections_move_after_the_loop():
    def program(cf, xs, w, u):
        body = lambda t, h, out: (t + 1, tf.tanh(h @ u), out.write(t, h @ w))
        start = (0, xs[0], tf.TensorArray(xs.dtype, STEPS))
        return cf.while_loop(lambda t, *_: t < STEPS, body, start)[2].stack()

    assert "sink products" in applied(lambda *inputs: program(sluice, *inputs), XS, W, U)
    assert_same_as_eager(traced(with_gradients(program, sluice), XS, W, U), program, XS, W, U)


def test_checkpoints_forbid_rewrites_that_take_memory():
    program = lambda xs: sluice.foldl(lambda h, x: tf.tanh(x @ W + h @ U), xs, xs[0], checkpoints=3)
    assert not applied(program, XS) & {"batch scanned work", "work in blocks"}


def test_hoisting_raises_nothing_and_leaks_no_nan_when_there_are_no_iterations():
    def program(n, x, index):
        with tf.GradientTape() as tape:
            tape.watch(x)
            invariant = lambda: (
                tf.gather(x, index) + tf.math.log(x[0]) + tf.cast(1 // index, x.dtype)
            )
            y = sluice.while_loop(
                lambda i, _: i < n, lambda i, y: (i + 1, y + invariant()), (0, x[1])
            )[1]
        return y, tf.convert_to_tensor(tape.gradient(y, x))

    x, zero = tf.constant([0.0, 2.0]), tf.constant(0)
    assert "hoist invariants" in applied(program, zero, x, zero)
    for index in (0, 7):
        assert_same(traced(program, zero, x, tf.constant(index)), (x[1], np.float32([0, 1])))
    assert_same(
        traced(program, zero + 2, x + 1, zero + 1), (np.float32(3 + 2 * 4), np.float32([2, 3]))
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        traced(lambda *inputs: program(*inputs)[0], zero + 1, x, zero + 7)


def test_a_variable_written_in_the_loop_is_read_each_time():
    steady, changing = tf.Variable(2.0), tf.Variable(1.0)

    def step(total, x):
        changing.assign_add(1.0)
        return total + x * steady * changing

    assert traced(lambda xs: sluice.foldl(step, xs, 0.0), tf.ones([3])) == 2 * (2 + 3 + 4)


def test_a_variable_that_python_changes_is_read_each_time():
    v = tf.Variable([1.0, 1.0])

    def step(total, x):
        done = tf.py_function(lambda x: v.assign_add([1.0, 1.0])[0] * x, [total], tf.float32)
        return total + v[0] + 0 * tf.reshape(done, [])

    assert "hoist invariants" not in applied(lambda xs: sluice.foldl(step, xs, 0.0), tf.ones([3]))


def test_a_loop_can_poll_a_flag():
    stop = tf.Variable(False)
    wait = tf.function(lambda: sluice.while_loop(lambda n: ~stop, lambda n: n + 1.0, [0.0]))
    wait.get_concrete_function()
    timer = threading.Timer(0.2, stop.assign, [True])
    timer.start()
    wait()
    timer.join()
    assert stop


def test_writes_before_a_bad_index_still_happen():
    count = tf.Variable(0)

    def step(t, h):
        row = tf.identity(XS[t] @ W)
        with tf.control_dependencies([row]):
            return t + 1, h + row * tf.cast(count.assign_add(1), h.dtype)

    with pytest.raises(tf.errors.InvalidArgumentError, match="out of bounds"):
        traced(lambda: sluice.while_loop(lambda t, _: t <= STEPS, step, (0, XS[0]), None, 1))
    assert count == STEPS


def test_idle_carries_leave_the_loop():
    program = lambda x: sluice.while_loop(lambda i, k: i < k, lambda i, k: (i + 1, k), (0, x))
    assert "remove idle carries" in applied(program, tf.constant(3))
    assert traced(program, tf.constant(3)) == (3, 3)


@pytest.mark.parametrize(
    ("other_side", "is_selected"), [(lambda y: y * 3 + 1, True), (lambda y: tf.sqrt(-y), False)]
)
def test_only_safe_conds_become_selects(other_side, is_selected):
    def program(cf, xs):
        step = lambda y, x: cf.cond(y[0] > 0, lambda: y / 2 - x, lambda: other_side(y))
        return cf.foldl(step, xs, xs[0])

    xs = tf.constant([[4.0] * 2, [0.5] * 2, [-3.0] * 2, [1.0] * 2], tf.float64)
    function = tf.function(with_gradients(program, sluice), jit_compile=True)
    assert ("conds to selects" in applied(function, xs)) == is_selected
    assert_same_as_eager(function(xs), program, xs)
