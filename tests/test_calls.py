"""Repeated calls skip TensorFlow's dispatch and run as one plan, and nobody can tell."""

import copy
import functools
import gc
import re
import sys
import threading
import weakref

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from support import assert_same
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tf_sluice.calls import shortcuts

# Enough for a call to be traced, seen again, watched and then repeated.
CALLS = 6
A, B = tf.constant([1.0, 2.0]), tf.constant([5.0, -3.0])


def tripled(x, module=sluice):
    step = lambda i, total: (i + 1, total + x)
    return module.while_loop(lambda i, _: i < 3, step, (0, tf.zeros_like(x)))[1]


@pytest.fixture
def taken(monkeypatch):
    """Grows by one for each call that takes a shortcut."""
    calls, run = [], shortcuts._Shortcut.run
    monkeypatch.setattr(shortcuts._Shortcut, "run", lambda *a: calls.append(1) or run(*a))
    return calls


def settle(function, *args, **kwargs):
    for _ in range(CALLS):
        result = function(*args, **kwargs)
    return result


def test_each_kind_of_argument_reaches_its_parameter(taken):
    def function(x, y=2.0, *rest, scale=1, **named):
        extra = tf.nest.flatten([rest, named])
        total = tripled(tf.convert_to_tensor(x)) * scale - y
        return {"total": total, "extra": [k * tf.cast(t, tf.float32) for k, t in enumerate(extra)]}

    traced = tf.function(function)
    u, v = tf.Variable(A), tf.Variable(B)
    array = np.float32([7, 8])
    calls = [
        ((A, A), {}),
        ((A, B), {}),
        ((B, A), {}),
        ((A,), {}),
        ((A, 3.0), {"scale": 2}),
        ((A, 3.0), {"scale": 4}),
        ((), {"y": A, "x": B}),
        ((), {"x": A, "y": B}),
        ((A, B, [B, (A, 1)], {"q": A, "p": B}), {"z": A, "w": B}),
        ((A, B, [A, (B, 1)], {"p": A, "q": B}), {"w": A, "z": B}),
        ((u, u), {}),
        ((u, v), {}),
        ((v, u), {}),
        ((array, array), {}),
        ((A, array), {}),
        ((tf.ones([3]), tf.zeros([])), {}),
    ]
    for _ in range(CALLS):
        del taken[:]
        for args, kwargs in calls:
            assert_same(traced(*args, **kwargs), function(*args, **kwargs))
        u.assign_add(B)
        array += 1
    assert len(taken) == len(calls)


@pytest.mark.parametrize("argument", [A, [1, 2], np.float32([1, 2]), np.float64([1, 2])])
def test_a_signature_converts_and_checks_arguments(argument):
    function = tf.function(lambda x: tripled(x), input_signature=[tf.TensorSpec([2])])
    assert_same(settle(function, argument), 3 * A)
    for _ in range(CALLS):
        with pytest.raises(TypeError, match="Can not cast"):
            function(tf.ones([3]))


def test_data_passed_as_python_values_is_not_kept():
    length = lambda text: tripled(tf.strings.length(text))
    function = tf.function(length, input_signature=[tf.TensorSpec([], tf.string)])
    data = bytes(1000)
    references = sys.getrefcount(data)
    assert settle(function, data) == settle(function.get_concrete_function(), data) == 3000
    assert sys.getrefcount(data) == references


def test_methods_concrete_and_loaded_functions(taken, tmp_path):
    class Model(tf.Module):
        def __init__(self, weight):
            self.weight = tf.Variable(weight)

        @tf.function
        def step(self, x):
            return tripled(x * self.weight.assign_add(1.0))

    first, second = Model(0.0), Model(10.0)
    assert_same(settle(first.step, A), 3 * CALLS * A)
    assert_same(settle(second.step, A), 3 * (10 + CALLS) * A)
    concrete = first.step.get_concrete_function(A)
    assert_same(settle(concrete, B), 6 * CALLS * B)
    tf.saved_model.save(first, str(tmp_path), signatures=concrete)
    loaded = tf.saved_model.load(str(tmp_path))
    del taken[:]
    assert_same(settle(loaded.step, B), 9 * CALLS * B)
    assert_same(settle(loaded.signatures["serving_default"], x=B)["output_0"], 12 * CALLS * B)
    assert len(taken) >= 4


def test_stock_flow_takes_shortcuts_only_while_enabled(taken):
    stock, plain = tf.function(lambda x: tripled(x, tf)), tf.function(lambda x: 3 * x)
    settle(stock, A)
    with sluice.enable():
        settle(plain, A)
        assert not taken
        assert_same(settle(stock, A), 3 * A)
    count = len(taken)
    assert_same(settle(stock, A), 3 * A)
    assert len(taken) == count > 0


def test_tapes_eager_mode_and_strategies_are_respected():
    traces = []
    function = tf.function(lambda x: traces.append(tf.executing_eagerly()) or tripled(x))
    settle(function, A)
    with tf.GradientTape() as tape:
        tape.watch(A)
        result = function(A)
    assert_same(tape.gradient(result, A), tf.fill([2], 3.0))
    assert_same(tf.function(lambda x: function(x) + function(A))(B), 3 * (A + B))
    assert traces == [False]
    tf.config.run_functions_eagerly(True)
    try:
        function(A)
    finally:
        tf.config.run_functions_eagerly(False)
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        function(A)
    assert traces == [False, True, False]


def test_inputs_that_are_not_arguments_are_read_in_each_call():
    factors = [2.0]

    @tf.function
    def with_default(x, factors=factors):
        return tripled(x) * sum(factors)

    @tf.function
    def with_closure(x):
        graph = tf.compat.v1.get_default_graph()
        read = lambda: tf.constant(sum(factors))
        return tripled(x) * graph.capture_call_time_value(read, tf.TensorSpec([]))

    for function in (with_default, with_closure):
        settle(function, A)
        factors.append(1.0)
        assert_same(function(A), 3 * sum(factors) * A)


def test_skipped_calls_count_against_the_retracing_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr(polymorphic_function.logging, "warning", warnings.append)
    function = tf.function(lambda x, k: tripled(x) + k)
    for k in range(8):
        for _ in range(20):
            function(A, 0)
        function(A, k)
    assert not warnings


def test_a_function_can_be_copied_and_keeps_nothing_alive():
    function = tf.function(lambda x: tripled(x))
    argument = A + 1
    settle(function, argument)
    assert_same(settle(copy.copy(function), B), 3 * B)
    references = weakref.ref(argument), weakref.ref(function.get_concrete_function(A))
    del argument
    assert references[0]() is None
    del function
    gc.collect()
    assert references[1]() is None


def test_an_error_beside_a_loop_names_its_line_in_every_call():
    @tf.function
    def function(x, index):
        return tf.gather(tripled(x), index, name="pick")

    settle(function, A, tf.constant(1))
    for _ in range(CALLS):
        with pytest.raises(tf.errors.InvalidArgumentError, match="not in") as raised:
            function(A, tf.constant(2))
        assert re.search(r"(?s)node pick defined at.*in function", raised.value.message)
    assert not [entry for entry in raised.traceback if "tf_sluice" in str(entry.path)]
    assert function(A, tf.constant(1)) == 6


def executed_ops(function, *arguments):
    context.enable_run_metadata()
    try:
        result = function(*arguments)
        (graph,) = context.export_run_metadata().function_graphs[-1].partition_graphs
    finally:
        context.disable_run_metadata()
    return result, [node.op for node in graph.node if node.op not in ("_Arg", "_Retval", "Const")]


def test_ops_around_loops_join_the_plan_and_keep_their_effects():
    def make(module):
        total = tf.Variable(A)

        def function(x):
            before = total.read_value()
            total.assign_add(tripled(tf.exp(x), module))
            noise = tf.random.uniform([2], seed=3)
            result = tripled(total + noise, module)
            total.assign_sub(x)
            return before, result, result, x

        tf.random.set_seed(1)
        return tf.function(function), total

    (ours, our_total), (stock, stock_total) = make(sluice), make(tf)
    result, ops = executed_ops(ours, B)
    assert ops == ["SluiceCase"]
    assert_same(result, stock(B))
    assert_same(settle(ours, A), settle(stock, A))
    assert_same(our_total.value(), stock_total.value())


@pytest.mark.parametrize("name", ["gelu", "relu", "tanh", "sigmoid", "silu", "leaky_relu", "elu"])
def test_what_grappler_fused_runs_in_the_plan(name):
    def function(module, x, weights, bias):
        activate = getattr(tf.nn, name)
        return tripled(activate(tf.nn.bias_add(tripled(x, module) @ weights, bias)), module)

    arguments = [tf.random.stateless_normal(shape, [0, 1]) for shape in ([5, 8], [8, 6], [6])]
    ours, stock = (tf.function(functools.partial(function, m)) for m in (sluice, tf))
    assert_same(ours(*arguments), stock(*arguments))


def test_ops_that_may_wait_or_see_their_thread_stay_outside():
    threads = []

    @tf.function
    def function(x):
        note = lambda x: threads.append(threading.current_thread()) or x
        return tf.exp(tripled(tf.numpy_function(note, [x + 1], tf.float32)))

    result, ops = executed_ops(function, A)
    assert sorted(ops) == ["AddV2", "PyFunc", "SluiceStatelessCase"]
    assert_same(result, tf.exp(3 * (A + 1)))
    assert threading.current_thread() not in threads


def test_denormals_flush_in_the_call_and_not_after_it():
    tiny = tf.constant([1e-30, 1.0])
    function = lambda module: tf.function(lambda x: tripled(x * x[0] ** (1 / 3), module))
    assert settle(function(sluice), tiny)[0] == function(tf)(tiny)[0] == 0
    assert np.float32(1e-30) * np.float32(1e-10) > 0
