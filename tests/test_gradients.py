"""Reverse mode, against Python loops under an eager tape."""

import contextlib
import itertools

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from gradient_programs import POINT, PROGRAMS, at_run_time, double, expected, repeat
from gradient_ways import WAYS, compiled, flow_with, gradient, reloaded, symbolic_gradient, traced
from support import assert_same, nodes_of

v1 = tf.compat.v1
PLAIN, CHECKPOINTED = flow_with(), flow_with(checkpoints=2)
flows = pytest.mark.parametrize("flow", [PLAIN, CHECKPOINTED], ids=["stacked", "checkpointed"])
engines = pytest.mark.parametrize("jit_compile", [False, True], ids=["steps", "xla"])
X = tf.constant(POINT)


def function(python_function, jit_compile=False):
    return tf.function(python_function, autograph=False, jit_compile=jit_compile)


def cases():
    """Every program in the basic ways, and in a few more that change from program to program."""
    graph_ways = itertools.cycle(way for way in WAYS if "xla" not in way and way != "tape_inside")
    xla_ways = itertools.cycle(way for way in WAYS if "xla" in way)
    for index, (name, program) in enumerate(PROGRAMS.items()):
        yield name, "tape_inside", None, 1
        yield name, "tape_inside", 2, 1
        yield name, next(graph_ways), None, program.highest_order
        if program.compiles:
            yield name, next(xla_ways), (None, None, 3)[index % 3], 1


@pytest.mark.parametrize(("name", "way", "checkpoints", "order"), list(cases()))
def test_program(name, way, checkpoints, order):
    differentiated = WAYS[way](PROGRAMS[name].build(flow_with(checkpoints)), order)
    assert_same(differentiated(X), expected(name, order), 1e-7)


@pytest.mark.parametrize(
    ("name", "way", "checkpoints", "order"),
    [
        ("counted", "tf_gradients", 1, 3),
        ("counted_at_run_time", "tape_outside", None, 3),
        ("counted_at_run_time", "tape_inside", 1, 1),
        ("counted_at_run_time", "tape_inside", 10**9, 1),
        ("until_convergence", "tape_outside", 3, 2),
        ("until_convergence", "xla_tape_inside", None, 2),
        ("until_convergence", "xla_tape_outside", 2, 2),
        ("scans", "xla_tape_outside", None, 2),
        ("growing_tensor", "tape_inside", 2, 2),
        ("custom_gradient", "tape_inside", 2, 2),
        ("growing_array_stops_early", "tape_inside", 2, 2),
        ("variable_written_in_body", "reloaded", 2, 2),
        ("string_carry", "tape_outside", 2, 1),
        ("growing_array_filters", "xla_tape_outside", 3, 1),
        ("stock_outside", "xla_unknown_size", None, 1),
        ("ignored_results_are_nan", "tape_outside", None, 2),
        ("ignored_results_are_nan", "tape_outside", 2, 2),
        ("gradient_descent_inside", "xla_reloaded", None, 1),
    ],
)
def test_higher_orders_and_rare_combinations(name, way, checkpoints, order):
    test_program(name, way, checkpoints, order)


@pytest.mark.parametrize(
    ("name", "call"), [("loops_in_branches", traced), ("nested_maps", compiled)]
)
def test_a_saved_gradient_is_differentiated_again(name, call):
    saved = reloaded(traced(gradient(PROGRAMS[name].build(PLAIN))))
    assert_same(call(gradient(saved))(X), expected(name, 2), 1e-7)


@flows
def test_a_tape_outside_follows_nothing_that_only_decides_or_is_stopped(flow):
    def program(flow):
        def step(i, state):
            y, edge = state
            y = tf.where(edge < 1, tf.sin(y) * (1 + tf.stop_gradient(edge)), y)
            return y, tf.sqrt(y - y)

        return lambda x: repeat(flow, 3, step, (x, x))[0]

    assert_same(gradient(gradient(traced(program(flow))))(X), gradient(gradient(program(tf)))(X))


@pytest.mark.parametrize("name", ["until_convergence", "scans", "growing_array_filters"])
def test_single_compiled_construct(name):
    differentiated = traced(gradient(PROGRAMS[name].build(flow_with(jit_compile=True))))
    assert_same(differentiated(X), expected(name, 1), 1e-7)


def test_eager_call_with_checkpoints():
    assert_same(gradient(PROGRAMS["counted"].build(CHECKPOINTED))(X), expected("counted", 1))


@pytest.mark.parametrize("name", ["counted", "until_convergence"])
def test_checkpoints_compose_with_batching_and_forward_mode(name):
    program = PROGRAMS[name].build(CHECKPOINTED)
    reference = gradient(PROGRAMS[name].build(PLAIN))
    points = tf.stack([X, X * 3, -X])
    batched = function(lambda: tf.vectorized_map(gradient(program), points))
    assert_same(batched(), tf.stack([reference(point) for point in points]))

    def along_x(first_derivative):
        with tf.autodiff.ForwardAccumulator(X, X) as accumulator:
            result = first_derivative(X)
        return accumulator.jvp(result)

    assert_same(function(lambda: along_x(gradient(program)))(), along_x(reference))


@contextlib.contextmanager
def tf1_graph(control_flow_v2):
    if not control_flow_v2:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            yield session
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("control_flow_v2", [True, False])
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    ("name", "checkpoints"),
    [
        ("loops_in_branches", None),
        ("until_convergence", 2),
        ("array_read_at_any_index", None),
        ("array_results_read_singly", 2),
        ("array_written_in_branch", None),
        ("stock_inside", None),
    ],
)
def test_tf1_graph(name, checkpoints, has_run, control_flow_v2):
    want = expected(name, 1)
    with tf1_graph(control_flow_v2) as session:
        x = v1.placeholder(tf.float64, [3])
        y = PROGRAMS[name].build(flow_with(checkpoints))(x)
        if has_run:
            session.run(y, {x.name: POINT})
        if has_run and not control_flow_v2 and name.startswith("array"):
            # TF1 arrays are resources, so the loop cannot run a second time.
            with pytest.raises(ValueError, match="before the first Session"):
                tf.gradients(y, x)
        else:
            found = symbolic_gradient(lambda _: y)(x)
            assert_same(session.run(found, {x.name: POINT}), want, 1e-7)


def test_session_that_has_run_never_repeats_a_side_effect():
    with tf1_graph(True) as session:
        x = tf.constant(POINT)
        y = repeat(PLAIN, 3, lambda i, y: y * tf.random.uniform([], dtype=tf.float64), x)
        session.run(y)
        with pytest.raises(ValueError, match="before the first Session"):
            tf.gradients(y, x)


@flows
@engines
def test_gradient_of_a_variable_that_changes_afterwards(flow, jit_compile):
    weight = tf.Variable(double(0.0))

    def train():
        weight.assign(1.5)
        with tf.GradientTape(persistent=True) as outer:
            with tf.GradientTape(persistent=True) as inner:
                step = lambda i, y: flow.cond(i > 0, lambda: y * weight, lambda: y)
                y = repeat(flow, at_run_time(5, X), step, double(1.0))
            weight.assign(100.0)
            first = inner.gradient(y, weight)
        return first, inner.gradient(y, weight), outer.gradient(first, weight)

    assert_same(function(train, jit_compile)(), (4 * 1.5**3, 4 * 1.5**3, 12 * 1.5**2))


@flows
@engines
def test_variable_changes_between_a_call_and_its_gradient(flow, jit_compile):
    weight = tf.Variable(double(1.5))
    scaled = tf.function(lambda y: y * weight, experimental_attributes={"_noinline": True})
    power = function(lambda: repeat(flow, 4, lambda i, y: scaled(y), double(1.0)), jit_compile)
    with tf.GradientTape() as tape:
        y = power()
    weight.assign(100.0)
    assert_same(tape.gradient(y, weight), np.float64(4 * 1.5**3))


@flows
@engines
@pytest.mark.parametrize("is_nested", [False, True])
def test_random_draws_are_not_repeated(flow, jit_compile, is_nested):
    generator = tf.random.Generator.from_seed(1)

    def scaled(y):
        return (
            y * tf.random.uniform([3], 1, 2, tf.float64) * generator.uniform([], 1, 2, tf.float64)
        )

    def step(i, y):
        return flow.cond(i > 0, lambda: scaled(y), lambda: y) if is_nested else scaled(y)

    def both():
        with tf.GradientTape() as tape:
            tape.watch(X)
            y = repeat(flow, 7, step, X)
        return y, tape.gradient(y, X)

    y, slope = function(both, jit_compile)()
    assert_same(slope * X, y, 1e-12)


@flows
def test_side_effects_happen_once(flow):
    calls, visits = [], tf.Variable(0)

    def step(i, y):
        tf.numpy_function(lambda i: calls.append(int(i)), [i], [])
        counted = lambda: (visits.assign_add(1), tf.sin(y))[1]
        return flow.cond(
            i % 2 == 0, counted, lambda: repeat(flow, 2, lambda j, z: counted() * z, y)
        )

    program = gradient(gradient(lambda x: repeat(flow, 6, step, x)))
    found = traced(program)(X)
    assert (calls, int(visits)) == (list(range(6)), 9)
    with_python_loops = lambda i, y: tf.sin(y) if i % 2 == 0 else tf.sin(y) ** 2 * y
    assert_same(found, gradient(gradient(lambda x: repeat(tf, 6, with_python_loops, x)))(X))


def value_and_slope(step, count):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = repeat(PLAIN, count, step, X)
    return y, tape.gradient(y, X)


def test_unbounded_compiled_loop_draws_random_numbers_once():
    def step(i, y):
        noisy = lambda j, z: z * tf.exp(tf.random.normal([3], dtype=y.dtype))
        y = tf.nn.dropout(y, 0.01)
        return sluice.cond(i > 1, lambda: repeat(PLAIN, 2, noisy, y), lambda: y)

    run = function(lambda count: value_and_slope(step, count), jit_compile=True)
    y, slope = run(tf.constant(7))
    assert_same(slope * X, y, 1e-12)
    assert not np.array_equal(y, run(tf.constant(7))[0])


@pytest.mark.parametrize(
    ("algorithm", "state"), [("philox", [-900, 5, 7]), ("threefry", [-900, 5])]
)
def test_unbounded_compiled_loop_replays_a_generator(algorithm, state):
    """The low word of the counter wraps around in the second iteration."""
    generator = tf.random.Generator.from_state(state, algorithm)
    step = lambda i, y: y * generator.uniform([3], 1, 2, tf.float64)
    y, slope = function(lambda count: value_and_slope(step, count), True)(tf.constant(4))
    assert_same(slope * X, y, 1e-12)
    assert generator.state[0] == -900 + 4 * 3 * 256


def test_unbounded_compiled_loop_refuses_what_it_cannot_repeat():
    step = lambda i, y: y * tf.random.shuffle(tf.stop_gradient(y))
    with pytest.raises(ValueError, match=r"RandomShuffle.*maximum_iterations"):
        compiled(gradient(lambda x: repeat(PLAIN, at_run_time(3, x), step, x)))(X)


@pytest.mark.parametrize(
    ("count", "index", "reason"),
    [
        (None, lambda i, x: i, "the loop has none"),
        (3, lambda i, x: tf.cast(x[0] * double(i), tf.int32), "depends on .*Cast"),
    ],
)
def test_growing_array_without_a_bound_raises(count, index, reason):
    def program(x):
        body = lambda i, y, array: (i + 1, y * 2, array.write(index(i, x), y))
        state = (0, x, tf.TensorArray(tf.float64, 1, dynamic_size=True))
        test = lambda i, y, _: y[0] < 9
        return sluice.while_loop(test, body, state, maximum_iterations=count)[2].stack()

    with pytest.raises(ValueError, match=reason):
        compiled(program)(X)


@pytest.mark.parametrize("index", [1, 3, 6])
def test_growing_array_takes_a_later_write_anywhere(index):
    def program(k):
        array = tf.TensorArray(tf.int32, 0, dynamic_size=True)
        return repeat(PLAIN, 3, lambda i, a: a.write(i, i + 1), array).write(k, 9).stack()

    want = np.pad([1, 2, 3], (0, max(0, index - 2)))
    want[index] = 9
    np.testing.assert_array_equal(tf.function(program, jit_compile=True)(tf.constant(index)), want)


def test_run_time_bound_is_not_compiled_in():
    def power(x, count):
        step = lambda i, y: y * x
        return gradient(lambda y: repeat(PLAIN, count, step, y * y, maximum_iterations=count))(x)

    run = function(lambda x, count: power(x, count), jit_compile=True)
    programs = {run.experimental_get_compiler_ir(X, tf.constant(n))("hlo") for n in (5, 6)}
    assert len({text.split("\n", 1)[1] for text in programs}) == 1
    assert_same(run(X, tf.constant(6)), power(X, 6))


@flows
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.complex64])
def test_other_dtypes(flow, dtype):
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = repeat(flow, 3, lambda i, y: y * x[i], x)
        return tape.gradient(y, x)

    found = function(slope)(tf.cast([1.0, 2.0, 0.5], dtype))
    np.testing.assert_array_equal(found.numpy().astype(complex), [4.5, 2.75, 8.0])


@flows
@pytest.mark.parametrize("count", [0, 3])
def test_lookups_keep_sparse_gradients(flow, count):
    table = tf.Variable(tf.ones([50, 2]))

    def slope():
        with tf.GradientTape() as tape:
            y = repeat(flow, count, lambda i, s: s + tf.gather(table, [i, 7]), tf.zeros([2, 2]))
        return tape.gradient(y, table)

    found = function(slope)()
    want = np.zeros([50, 2], np.float32)
    np.add.at(want, [*range(count), *[7] * count], 1)
    assert isinstance(found, tf.IndexedSlices)
    assert_same(tf.convert_to_tensor(found), want)


@flows
@engines
def test_recompute_grad_reads_variables(flow, jit_compile):
    weight = tf.Variable(double(2.0))
    step = tf.recompute_grad(lambda y: y * weight)

    def slope():
        with tf.GradientTape() as tape:
            y = repeat(flow, 4, lambda i, y: flow.cond(i > 0, lambda: step(y), lambda: y), X[0])
        return tape.gradient(y, weight)

    assert_same(function(slope, jit_compile)(), np.float64(12 * POINT[0]))


def test_ignored_results_put_no_nan_in_second_derivatives():
    def program(flow):
        step = lambda i, state: (tf.sin(state[0]), tf.sqrt(state[0] - state[0]))
        return lambda x: repeat(flow, 3, step, (x, x))[0]

    want = gradient(gradient(program(tf)))(X)
    assert_same(traced(gradient(gradient(program(PLAIN))), [None])(X), want)


def test_missing_gradient_names_the_op():
    step = lambda i, y: tf.raw_ops.Bincount(arr=[0, 1, 2], size=3, weights=y)
    with pytest.raises(LookupError, match="Bincount"):
        traced(gradient(lambda x: repeat(PLAIN, 2, step, x)))(X)


def lists_in(program, *arguments):
    nodes = nodes_of(program, *arguments)
    return [node for node in nodes if node.op in ("TensorListReserve", "EmptyTensorList")]


def test_only_what_the_gradient_needs_is_stacked():
    linear = lambda x: repeat(PLAIN, at_run_time(5, x), lambda i, y: 2 * y + x, x)
    assert not lists_in(gradient(linear), X)
    assert len(lists_in(gradient(PROGRAMS["counted"].build(PLAIN)), X)) == 1


def test_checkpoints_are_the_only_lists_and_survive_reloading():
    program = reloaded(traced(PROGRAMS["counted_at_run_time"].build(flow_with(checkpoints=5))))
    nodes = nodes_of(gradient(program), X)
    assert {node.op for node in lists_in(gradient(program), X)} == {"TensorListReserve"}
    sizes = [node for node in nodes if node.name.endswith("TensorListReserve/num_elements")]
    assert {int(tf.make_ndarray(node.attr["value"].tensor)) for node in sizes} == {6}


def test_nested_branches_are_not_computed_twice():
    def chain(depth, x):
        leaf = lambda: tf.linalg.matvec(x[:, None] * x, x) ** 2
        return sluice.cond(x[0] > depth, leaf, lambda: chain(depth - 1, x)) if depth else leaf()

    shallow, deep = (len(nodes_of(gradient(lambda x, d=d: chain(d, x)), X)) for d in (4, 12))
    assert deep < 3.2 * shallow
