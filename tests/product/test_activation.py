"""`enable` and `disable` switch cleanly, and `explain` reports what happened."""

import concurrent.futures
import threading
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from product.kernels import observe
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import cond_v2, functional_ops, map_fn, while_v2
from tensorflow.python.ops.parallel_for import pfor
from tf_sluice import dialect
from tf_sluice.library import native
from tf_sluice.outline import Region


@pytest.fixture(autouse=True)
def leave_disabled():
    yield
    sluice.disable()


def tensorflow_state():
    gradients = {op: ops.gradient_registry.lookup(op) for op in dialect.SLUICE_NAMES}
    owners = (cond_v2, while_v2, functional_ops, map_fn, context.FunctionCallOptions)
    converters = dict(pfor._pfor_converter_registry)
    return native.is_enabled(), gradients, converters, [dict(vars(owner)) for owner in owners]


def power(x):
    y = tf.ones_like(x)
    for i in tf.range(10):
        if i == 4:
            break
        y *= x
    return y


def gradient(function):
    def differentiate(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    return differentiate


def runs_on_our_kernels(call):
    return observe(call)[1]


def test_disable_undoes_any_number_of_enables():
    before = tensorflow_state()
    sluice.enable()
    patched = tensorflow_state()
    sluice.enable()
    assert tensorflow_state() == patched != before
    sluice.disable()
    sluice.disable()
    assert tensorflow_state() == before


def test_a_block_withdraws_only_its_own_call():
    before = tensorflow_state()
    with pytest.raises(KeyError), sluice.enable():
        with sluice.enable():
            pass
        assert native.is_enabled()
        raise KeyError
    assert tensorflow_state() == before

    with sluice.enable():
        sluice.disable()
        sluice.enable()
    assert native.is_enabled()


def test_threads_enable_and_trace_at_once():
    before, start = tensorflow_state(), threading.Barrier(4)

    def work(x):
        start.wait()
        for _ in range(3):
            with sluice.enable():
                slope = tf.function(gradient(power))(tf.constant(x))
                assert native.is_enabled()
        return float(slope)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1.0, 2.0, 3.0, 4.0])) == [4, 32, 108, 256]
    assert tensorflow_state() == before


def test_graphs_hold_stock_ops_and_outlive_the_block():
    x = tf.constant(2.0)
    with sluice.enable():
        function = tf.function(power).get_concrete_function(x)
    types = {node.op for node in dialect.all_nodes(function.graph.as_graph_def())}
    assert types & set(dialect.SLUICE_NAMES) and not types & set(dialect.STOCK_NAMES)
    assert [float(f(x)) for f in (function, gradient(function))] == [16, 32]
    assert gradient(gradient(function))(x) == 48


def test_a_function_that_already_ran_moves_to_our_kernels_and_back():
    function = tf.function(power)
    call = lambda: np.testing.assert_equal(function(tf.constant(2.0)).numpy(), 16)
    assert not runs_on_our_kernels(call)
    with sluice.enable():
        assert runs_on_our_kernels(call)
    assert not runs_on_our_kernels(call)


def test_a_loaded_stock_model_runs_and_differentiates_on_our_kernels(tmp_path):
    module = tf.Module()
    module.power = tf.function(power, input_signature=[tf.TensorSpec([])])
    tf.saved_model.save(module, str(tmp_path))
    loaded, x = tf.saved_model.load(str(tmp_path)), tf.constant(2.0)
    with sluice.enable():
        assert runs_on_our_kernels(lambda: loaded.power(x))
        assert gradient(loaded.power)(x) == 32
    assert gradient(gradient(loaded.power))(x) == 48


def test_a_switch_and_merge_graph_runs_on_our_kernels():
    tf.compat.v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            x = tf.compat.v1.placeholder(tf.float32, [])
            y = tf.while_loop(lambda y: y < 100, lambda y: (y * x,), (x,))[0]
    finally:
        tf.compat.v1.enable_control_flow_v2()
    assert "Merge" in {op.type for op in graph.get_operations()}
    with sluice.enable(), tf.compat.v1.Session(graph=graph) as session:
        assert runs_on_our_kernels(lambda: np.testing.assert_equal(session.run(y, {x: 3}), 243))


@pytest.mark.parametrize(
    "program",
    [
        lambda x: tf.scan(tf.multiply, x, reverse=True),
        lambda x: tf.map_fn(lambda e: tf.cond(e > 2, lambda: e * e, lambda: -e), x),
        lambda x: tf.foldr(tf.multiply, x),
        lambda x: tf.switch_case(tf.size(x) - 2, [lambda: x, lambda: x * x], default=lambda: -x),
        lambda x: tf.case([(x[0] > 5, lambda: x), (x[0] > 0, lambda: x**3)], lambda: -x),
        lambda x: tf.compat.v1.while_loop(lambda y: y[0] < 9, lambda y: y * x, [x]),
        lambda x: tf.vectorized_map(lambda e: tf.scan(tf.multiply, e * tf.ones(3)), x),
    ],
    ids=["scan", "map_fn", "foldr", "switch_case", "case", "v1_while_loop", "vectorized_map"],
)
def test_values_and_gradients_are_those_of_eager_tensorflow(program):
    x = tf.constant([1.5, 2.0, 3.0])
    both = lambda x: (program(x), gradient(program)(x))
    expected = both(x)
    with sluice.enable():
        np.testing.assert_allclose(
            tf.concat([tf.reshape(t, [-1]) for t in tf.function(both)(x)], 0),
            tf.concat([tf.reshape(t, [-1]) for t in expected], 0),
            rtol=1e-6,
        )


def test_compiled_scans_and_maps_differentiate_from_outside_and_in_a_branch():
    def product_of_squares(x):
        return tf.scan(tf.multiply, tf.map_fn(lambda e: e * e, x))[-1]

    branching = lambda x: tf.cond(x[0] > 0, lambda: product_of_squares(x), lambda: x[1])
    x = tf.constant([1.0, 2.0, 3.0])
    with sluice.enable():
        outside = gradient(tf.function(product_of_squares, jit_compile=True))(x)
        inside = tf.function(gradient(branching), jit_compile=True)(x)
    np.testing.assert_allclose([outside, inside], [[72, 36, 24]] * 2, rtol=1e-6)


def facts_of(report, kind):
    return [dict(region.facts) for region in report.walk() if region.kind == kind]


def test_explain_reports_source_trips_rewrites_and_gradient_memory():
    def loss(weights):
        step = lambda h, x: tf.tanh(x + h @ tf.sin(weights))
        return sluice.scan(step, tf.ones([50, 2, 8]), tf.zeros([2, 8]), jit_compile=False)

    forward, backward = facts_of(sluice.explain(gradient(loss), tf.eye(8)), "loop")
    assert forward["source"].endswith(f"test_activation.py:{loss.__code__.co_firstlineno + 2}")
    assert forward["engine"] == "step list"
    assert forward["not compiled"] == "jit_compile=False"
    assert forward["trips"].startswith("50,") and backward["trips"].startswith("50,")
    assert forward["hoist invariants"].startswith("applied")
    assert forward["conds to selects"] == "declined, the body has no cond"
    assert "MB over all trips" in forward["gradient"]


def test_explain_follows_nesting_and_runs_side_effects_once():
    odd_steps = tf.Variable(0)

    @tf.function
    def halve_or_triple(n):
        if n % 2 == 0:
            return n // 2
        odd_steps.assign_add(1)
        return 3 * n + 1

    def collatz(n):
        while n > 1:
            n = halve_or_triple(n)

    with sluice.enable():
        (loop,) = sluice.explain(collatz, tf.constant(27)).children
    assert odd_steps.numpy() == 41
    assert dict(loop.facts)["trips"].startswith("111,")
    assert facts_of(loop, "cond")[0]["runs"] == "111"


def test_explain_names_the_op_that_stops_compilation():
    join = lambda words: sluice.foldl(lambda text, word: tf.strings.join([text, word]), words)
    (loop,) = facts_of(sluice.explain(join, tf.constant(["a", "b", "c"])), "loop")
    assert "StringJoin" in loop["not compiled"]


def test_explain_names_other_engines():
    x = tf.constant(2.0)
    (stock,) = facts_of(sluice.explain(power, x), "loop")
    assert "sluice.enable()" in stock["engine"]
    compiled = tf.function(lambda x: sluice.scan(tf.add, x * tf.ones(3)), jit_compile=True)
    assert facts_of(sluice.explain(compiled, x), "loop")[0]["engine"].startswith("XLA")


def drawn_text(region):
    texts = ElementTree.fromstring(region._repr_svg_()).iter("{http://www.w3.org/2000/svg}text")
    return [element.text for element in texts]


def test_names_stay_text_in_the_tree_and_the_diagram():
    name = r'<a href="x">&\N'
    region = Region("top", children=[Region(name, "loop", [("note", "\x1b[2J")])])
    assert str(region).splitlines() == ["top", f"└─ {name}", r"      note  \x1b[2J"]
    assert drawn_text(region) == ["top", name, "note", r"\x1b[2J"]


def test_a_deep_nest_prints_whole_and_is_drawn_in_part():
    region = Region("innermost")
    for _ in range(2000):
        region = Region("loop", "loop", children=[region])
    assert len(str(region).splitlines()) == 2001
    assert drawn_text(region)[-1] == "… and 1976 more"


def test_stock_gradients_of_nested_loops_are_batched_with_a_trip_count_for_each_row():
    def repeat(step, y):
        count = tf.cast(tf.abs(y) * 17, tf.int32) % 4
        return tf.while_loop(lambda i, _: i < count, lambda i, z: (i + 1, step(z)), (0, y))[1]

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = repeat(lambda y: repeat(lambda z: tf.sin(z * x) + 0.3, y) * 1.1, x)
        return tape.gradient(y, x)

    points = tf.linspace(-1.3, 1.9, 7)
    traced_by_stock = tf.function(slope).get_concrete_function(points[0])
    with sluice.enable():
        found = tf.function(lambda: tf.vectorized_map(traced_by_stock, points))()
    np.testing.assert_allclose(found, [slope(x) for x in points], rtol=1e-4)


def test_per_example_gradients_through_break_and_continue():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.zeros([2])
            for i in tf.range(tf.shape(x)[0]):
                if x[i, 0] > 1:
                    break
                if x[i, 1] < 0:
                    continue
                total = tf.sin(total) + x[i] * x[i]
        return tf.convert_to_tensor(tape.gradient(total, x))

    x = tf.constant([[0.3, 0.5], [0.2, -0.4], [-1.5, 0.7], [0.6, -0.9]])
    with sluice.enable():
        found = tf.function(lambda: tf.vectorized_map(tf.function(slope), tf.stack([x, -x])))()
    np.testing.assert_allclose(found, [slope(x), slope(-x)], rtol=1e-5)


@pytest.mark.parametrize("accumulate", [tf.scan, tf.foldl])
def test_per_example_gradients_without_an_initializer(accumulate):
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = accumulate(lambda state, row: tf.sin(state) * row, x)
        return tape.gradient(y, x)

    x = tf.reshape(tf.range(12.0), [2, 3, 2])
    with sluice.enable():
        found = tf.function(lambda: tf.vectorized_map(slope, x))()
    np.testing.assert_allclose(found, list(map(slope, x)), rtol=1e-4)
