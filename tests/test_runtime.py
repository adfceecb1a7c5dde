"""What the CPU kernels run, in which order and on which threads, and how they stop."""

import concurrent.futures
import os
import pathlib
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from runtime_support import adopted, adopting, kernel_runs, recording, repeat
from support import assert_same, traced

v1 = tf.compat.v1
needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core")


def assert_like_stock(function, *arguments):
    want = traced(function, *arguments)
    ours = adopted(function)
    with recording() as records:
        # Later calls reuse the first one's slots, and may choose other threads.
        for _ in range(3):
            assert_same(ours(*arguments), want)
    assert records and not any(record["handed_off"] for record in records)
    return records


def test_stock_ops_are_left_alone_unless_enabled():
    with recording() as records:
        assert traced(lambda n: repeat(n, lambda i, s: s + i, 0), tf.constant(5)) == (10,)
    assert records == []


def test_ops_in_called_functions_are_adopted():
    inner = tf.function(lambda n: repeat(n, lambda i, s: s + i, 0))
    (record,) = assert_like_stock(lambda n: inner(n)[0] + 1, tf.constant(5))
    assert (record["calls"], record["trips"]) == (3, 15)


@pytest.mark.parametrize("size", [(), (50,)])
@pytest.mark.parametrize("trips", [0, 1, 5])
def test_carries_that_swap_repeat_or_come_from_outside(size, trips):
    def function(n, x):
        def step(i, a, b, c, d, e):
            total = a + b
            return b, a, total, total, x

        return repeat(n, step, x, x * 2, x, x, x * 3), x

    assert_like_stock(function, tf.constant(trips), tf.fill(size, 1.5))


def test_nested_flow_and_its_gradient():
    def function(x):
        def step(i, h):
            branches = [
                lambda: h,
                lambda: h * x,
                lambda: repeat(i, lambda _, g: tf.sin(g) + x, h)[0],
            ]
            return tf.switch_case(i % 5 - 1, branches) + h

        with tf.GradientTape() as tape:
            tape.watch(x)
            (y,) = repeat(7, step, x)
        return y, tape.gradient(y, x)

    assert_like_stock(function, tf.linspace(0.0, 1.0, 30))


def test_a_carry_may_change_rank():
    def function(x):
        grow = lambda i, x: tf.stack([x + 1, x * 2])
        return repeat(7, grow, x, shape_invariants=(tf.TensorShape([]), tf.TensorShape(None)))

    assert_like_stock(function, tf.constant(1.0))


def test_unused_carries_and_outputs_are_not_computed():
    def function(x):
        step = lambda i, used, unused: (used + 1, tf.linalg.inv(unused))
        used, _ = repeat(3, step, 0, x)
        return used

    with recording() as records:
        assert adopted(function)(tf.zeros([2, 2])) == 3
    assert not kernel_runs(records)


def test_an_unused_carry_in_a_dataset_function():
    def double(n):
        used, _ = repeat(n, lambda i, a, b: (a + 2, tf.reshape(b, [2])), 0, tf.stack([n, n]))
        return used

    with adopting():
        doubled = tf.data.Dataset.from_tensor_slices([1, 2, 3]).map(double)
        assert list(doubled.as_numpy_iterator()) == [2, 4, 6]


def test_invariant_ops_run_once_and_only_if_the_body_does():
    function = adopted(lambda n, x: repeat(n, lambda i, y: y + tf.linalg.inv(x), x)[0])
    with recording() as records:
        assert_same(function(tf.constant(4), tf.eye(2)), 5 * tf.eye(2))
    assert kernel_runs(records)["MatrixInverse"] == 1
    assert_same(function(tf.constant(0), tf.zeros([2, 2])), tf.zeros([2, 2]))


def test_effects_run_in_order_without_any_output():
    log = []
    counter = tf.Variable(0)
    note = lambda tag: tf.numpy_function(lambda n: log.append((tag, int(n))), [counter], [])
    bump = tf.function(lambda: counter.assign_add(1))

    def step(i):
        note("before")
        tf.cond(i % 2 == 0, lambda: (bump(), None)[1], lambda: None)
        note("after")
        return ()

    adopted(lambda: (repeat(3, step), None)[1])()
    assert [n for _, n in log] == [0, 1, 1, 1, 1, 2]
    assert [tag for tag, _ in log] == ["before", "after"] * 3


def test_seeded_random_streams_continue_across_calls():
    def draws(wrap):
        tf.random.set_seed(3)
        function = wrap(
            lambda: repeat(
                4, lambda i, x: 2 * x + tf.random.uniform([], seed=1), 0.0, parallel_iterations=1
            )
        )
        return [function(), function()]

    got = draws(adopted)
    assert got[0] != got[1]
    assert_same(got, draws(tf.function))
    tf.random.set_seed(None)


def test_bodies_with_iterators_compiled_calls_and_convolutions():
    double = tf.function(lambda x: 2 * x, jit_compile=True)
    dataset = tf.data.Dataset.range(100).map(lambda n: tf.cast(n, tf.float32))

    def function(x):
        iterator = iter(dataset)

        def step(i, x):
            x = tf.nn.conv2d(x, tf.ones([2, 2, 3, 3]) / 20, 1, "SAME")
            return double(tf.nn.max_pool2d(x, 2, 1, "SAME")) + next(iterator)

        return repeat(4, step, x)

    assert_like_stock(function, tf.random.stateless_normal([2, 5, 5, 3], [1, 2]))


def test_an_error_names_its_op_and_line_and_leaves_the_next_call_sound():
    counter = tf.Variable(0)

    @tf.function
    def function(x, n):
        def step(i, total):
            counter.assign_add(1)
            return i + 1, total + tf.gather(x, counter - 1, name="pick")

        counter.assign(0)
        return sluice.while_loop(lambda i, _: i < n, step, (0, 0.0), jit_compile=False)[1]

    with pytest.raises(tf.errors.InvalidArgumentError, match="not in") as error:
        function(tf.ones(3), tf.constant(9))
    assert "pick" in error.value.message and __file__ in error.value.message
    assert counter == 4
    assert function(tf.ones(3), tf.constant(3)) == 3


def test_a_timeout_stops_a_loop():
    with tf.Graph().as_default(), v1.Session() as session:
        limit = v1.placeholder(tf.int64, [])
        (count,) = sluice.while_loop(lambda i: i < limit, lambda i: (i + 1,), (np.int64(0),))
        with pytest.raises(tf.errors.DeadlineExceededError):
            session.run(count, {limit: 2**62}, v1.RunOptions(timeout_in_ms=100))
        assert session.run(count, {limit: 5}) == 5
        endless = sluice.while_loop(lambda x: x > 0, lambda x: (x * 2,), (1.0,))
        with pytest.raises(tf.errors.DeadlineExceededError):
            session.run(endless, options=v1.RunOptions(timeout_in_ms=100))


def test_a_session_fetches_outputs_in_turn_and_grows():
    with tf.Graph().as_default(), v1.Session() as session, adopting():
        noise = lambda: tf.random.uniform([], seed=1)
        a, b = repeat(3, lambda i, a, b: (a + noise(), b + 2), 0.0, 0)
        first = session.run(a)
        assert session.run(b) == 6
        assert session.run([a, b])[0] != first
        assert session.run(repeat(b, lambda i, s: s + b, 0)) == (36,)


def test_a_session_needs_no_feed_for_an_output_that_is_not_fetched():
    with tf.Graph().as_default(), v1.Session() as session, adopting():
        x, y = v1.placeholder(tf.int32, []), v1.placeholder(tf.int32, [])
        a, b = repeat(3, lambda i, a, b: (a + x, b * y), x, y + 1)
        c, d = tf.cond(x > 0, lambda: (a + 1, b + 1), lambda: (a, b))
        assert session.run(c, {x: 2}) == 9
        assert session.run(d, {x: 2, y: 2}) == 25


def test_a_loop_that_waits_for_another_op_needs_only_one_thread():
    config = v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    with tf.Graph().as_default(), v1.Session(config=config) as session, adopting():
        queue = tf.queue.FIFOQueue(1, tf.int32, [[]])
        (total,) = repeat(3, lambda i, s: repeat(2, lambda j, s: s + queue.dequeue(), s), 0)
        (sent,) = repeat(6, lambda i, n: tf.tuple([n + 1], control_inputs=[queue.enqueue(i)]), 0)
        assert session.run([total, sent], options=v1.RunOptions(timeout_in_ms=20000)) == [15, 6]


def test_concurrent_calls():
    def function(n, x):
        return repeat(n, lambda i, x: tf.cond(i % 2 == 0, lambda: x + 3, lambda: x - 1), x)[0]

    with adopting():
        concrete = tf.function(function).get_concrete_function(tf.constant(0), tf.zeros(40))
        call = lambda n: concrete(tf.constant(2 * n), tf.zeros(40)).numpy()
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = list(pool.map(call, range(400)))
    np.testing.assert_array_equal(results, np.arange(0, 800, 2)[:, None] + np.zeros(40))


class Overlap:
    """A slow op that sees whether two of its runs were ever under way together."""

    def __init__(self):
        self.running = self.most = 0

    def __call__(self, x, stateful=False):
        def wait(x):
            self.running += 1
            self.most = max(self.most, self.running)
            time.sleep(0.003)
            self.running -= 1
            if np.any(x == 1000):
                raise ValueError("too large")
            return x + 1

        return tf.reshape(tf.numpy_function(wait, [x], x.dtype, stateful=stateful), x.shape)


@needs_two_cores
@pytest.mark.parametrize(("parallel_iterations", "overlaps"), [(10, True), (1, False)])
def test_costly_independent_iterations_overlap(parallel_iterations, overlaps):
    slow = Overlap()

    def function(xs):
        step = lambda i, rows, total: (i + 1, rows.write(i, y := slow(xs[i])), 2 * total + y)
        state = 0, tf.TensorArray(tf.int32, 25), xs[0]
        _, rows, total = tf.while_loop(
            lambda i, *_: i < 25, step, state, parallel_iterations=parallel_iterations
        )
        return rows.stack(), total

    xs = tf.reshape(tf.range(500), [25, 20])
    want = function(xs)
    ours = adopted(function)
    assert_same(ours(xs), want)
    assert (slow.most > 1) == overlaps
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        ours(xs + 700)
    assert_same(ours(xs), want)


@needs_two_cores
def test_costly_independent_steps_overlap_and_share_their_input():
    slow = Overlap()

    def branch(x):
        shared = x * 2
        return slow(shared) + slow(-shared) * (shared + 1)

    function = lambda x: tf.cond(x[0] >= 0, lambda: branch(x), lambda: x)
    want, ours = function(tf.range(50)), adopted(function)
    # On a busy machine a helper often comes too late, and threads are then tried less often.
    for _ in range(50):
        assert_same(ours(tf.range(50)), want)
    assert slow.most > 1


def test_effects_of_different_iterations_never_overlap():
    pure, ordered = Overlap(), Overlap()
    function = lambda: repeat(10, lambda i, s: s + pure(i) * ordered(i, stateful=True), 0)
    assert adopted(function)() == (385,)
    assert ordered.most == 1


def test_the_profiler_sees_ops_in_bodies(tmp_path):
    function = adopted(lambda x: repeat(3, lambda i, x: tf.linalg.inv(x, name="needle"), x))
    function(tf.eye(2))
    with tf.profiler.experimental.Profile(str(tmp_path)):
        function(tf.eye(2))
    (profile,) = tmp_path.rglob("*.xplane.pb")
    assert b"needle:MatrixInverse" in profile.read_bytes()


def run_on_two_cpus(build):
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as s:
        result = build()
        with recording() as records:
            s.run(v1.global_variables_initializer())
            values = s.run(result)
    return values, {record["handed_off"] for record in records}


def test_a_body_that_spans_devices_goes_to_stock_kernels():
    def step(i, x):
        with tf.device("/CPU:1"):
            x = 2 * x
        return i + 1, sluice.cond(i > 0, lambda: x + 1, lambda: x)

    result, reasons = run_on_two_cpus(lambda: sluice.while_loop(lambda i, _: i < 3, step, (0, 1)))
    assert result[1] == 11
    assert "part of it is placed on /device:CPU:1" in reasons


@pytest.mark.parametrize(("device", "is_handed_off"), [("/CPU:0", True), ("/CPU:1", False)])
def test_a_resource_on_another_device_goes_to_stock_kernels(device, is_handed_off):
    def build():
        with tf.device("/CPU:1"):
            variable = tf.Variable(5)
        with tf.device(device):
            return sluice.while_loop(lambda x: x < 12, lambda x: (x + variable,), (0,))

    (result,), reasons = run_on_two_cpus(build)
    assert result == 15
    assert any(reasons) == is_handed_off


@pytest.mark.parametrize("name", ["runtime_process.py", "runtime_load.py"])
def test_checks_that_need_a_process_of_their_own(name):
    script = pathlib.Path(__file__).with_name(name)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, script], check=True, timeout=600, env=environment)
