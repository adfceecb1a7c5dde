"""What TensorFlow's executor and graph passes promise, Sluice's kernels keep too."""

import concurrent.futures
import contextlib
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from legacy.v1_graphs import after, v1_graph
from runtime_support import recording
from support import assert_same
from tensorflow.python.data.experimental.ops.map_defun import map_defun
from tensorflow.python.eager import cancellation

v1, raw = tf.compat.v1, tf.raw_ops
DIALECTS = pytest.mark.parametrize("dialect", ["sluice", "enabled"])


@contextlib.contextmanager
def session_for(dialect, threads=0):
    """Yields the module to take control flow from, and a session."""
    config = v1.ConfigProto(
        inter_op_parallelism_threads=threads,
        use_per_session_threads=True,
        operation_timeout_in_ms=60_000,
    )
    with (
        v1_graph() if dialect == "tf1" else tf.Graph().as_default(),
        v1.Session(config=config) as session,
        sluice.enable() if dialect in ("enabled", "tf1") else contextlib.nullcontext(),
    ):
        yield sluice if dialect == "sluice" else tf, session


def thrice(cf, step, x, **options):
    return cf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, step(i, x)), (0, x), **options)[1]


def assert_like_stock(dialect, program, threads=0):
    results = []
    for each in ("stock", dialect):
        with session_for(each, threads) as (cf, session):
            results.append(program(cf, session))
    assert_same(*results)


@DIALECTS
@pytest.mark.parametrize("kind", ["cond", "loop"])
def test_waiting_for_an_output_runs_its_effects_and_no_others(dialect, kind):
    def program(cf, session):
        count = tf.Variable(0)
        bumped = lambda x: after(count.assign_add(1), lambda: x + 1)
        if kind == "cond":
            flag = v1.placeholder_with_default(True, [])
            plain, affected = cf.cond(flag, lambda: (1, bumped(tf.constant(0))), lambda: (0, 0))
        else:
            plain, affected = cf.while_loop(
                lambda i, _: i < 3, lambda i, x: (i + 1, bumped(x)), (0, 0)
            )
        runs = [tf.group(affected), affected.op, (affected * 2).op, [tf.group(affected), plain]]
        runs += [tf.group(plain), plain.op, plain]
        if kind == "loop":
            whole = affected.op.inputs[0].op
            runs += [whole, after(whole, lambda: plain + 1)]
        counts = []
        for run in runs:
            session.run(count.initializer)
            session.run(run)
            counts.append(session.run(count))
        assert counts[0] > 0 and counts[4] == 0
        return counts

    assert_like_stock(dialect, program)


@pytest.mark.parametrize("dialect", ["sluice", "enabled", "tf1"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_dequeue_may_be_written_before_its_enqueue(dialect, is_nested):
    with session_for(dialect) as (cf, session):
        queue = tf.queue.FIFOQueue(1, tf.int32, [[]])

        def step(i, total):
            taken = cf.cond(i >= 0, queue.dequeue, lambda: 0) if is_nested else queue.dequeue()
            return after(queue.enqueue(i), lambda: total + taken)

        assert session.run(thrice(cf, step, 0)) == 3


def test_a_tf1_loop_may_wait_for_its_next_iteration():
    with session_for("tf1") as (_, session):
        queue = tf.queue.FIFOQueue(9, tf.int32, [[]])

        def step(i, total):
            with tf.control_dependencies([queue.enqueue(i)]):
                return total + tf.reduce_sum(queue.dequeue_many(tf.where(i < 1, 2, 0)))

        assert session.run(thrice(tf, step, 10)) > 10


def test_queue_ops_in_program_order_stay_planned():
    queue = tf.queue.FIFOQueue(1, tf.int32, [[]])
    step = lambda i, total: (queue.enqueue(i), total + queue.dequeue())[1]
    with recording() as records:
        assert tf.function(lambda: thrice(sluice, step, 0))() == 3
    assert [(record["trips"], record["handed_off"]) for record in records] == [(3, "")]


@DIALECTS
def test_one_thread_is_enough_for_stateless_ops_that_call_functions(dialect):
    inverse = tf.function(lambda x: 1 / x + 1, input_signature=[tf.TensorSpec([])])

    def program(cf, session):
        x = v1.placeholder(tf.float32, [2])
        step = lambda _, x: map_defun(inverse, [x], [tf.float32], [[]])[0]
        return session.run(thrice(cf, lambda _, x: thrice(cf, step, x), x), {x: [1, 2]})

    assert_like_stock(dialect, program, threads=1)


def test_one_thread_is_enough_for_a_stateless_body_with_tf1_control_flow():
    def step(i, x):
        no, yes = raw.Switch(data=x, pred=i > 0)
        return raw.Merge(inputs=[no + 1, yes * 2])[0]

    with session_for("sluice", threads=1) as (cf, session):
        x = v1.placeholder(tf.float32, [])
        assert session.run(thrice(cf, step, x), {x: 1}) == 8


@DIALECTS
def test_an_op_that_a_graph_pass_replaces(dialect):
    def program(cf, session):
        x = v1.placeholder(tf.float32, [])
        stacked = cf.cond(x > 0, lambda: tf.parallel_stack([x, x + 1]), lambda: tf.zeros(2))
        return session.run(stacked, {x: 1})

    with session_for(dialect) as (cf, session):
        assert_same(program(cf, session), np.float32([1, 2]))


def test_resources_that_end_with_the_step():
    def step(i, x):
        array, flow = raw.TensorArrayV3(size=1, dtype=tf.float32)
        flow = raw.TensorArrayWriteV3(handle=array, index=0, value=x + 1, flow_in=flow)
        x = raw.TensorArrayReadV3(handle=array, index=0, flow_in=flow, dtype=tf.float32)
        scratch = v1.assign(raw.TemporaryVariable(shape=[], dtype=tf.float32, var_name="t"), x)
        return raw.DestroyTemporaryVariable(ref=v1.assign_add(scratch, 1.0), var_name="t")

    with session_for("sluice") as (cf, session):
        result = thrice(cf, step, 1.0)
        assert [session.run(result) for _ in range(2)] == [7, 7]


def test_buffers_of_others_are_never_updated_in_place():
    # A session uses an aligned array without copying it.
    spare = np.zeros(5000, np.float32)
    fed = spare[-spare.ctypes.data % 64 // 4 :][:4096]
    with session_for("sluice") as (cf, session):
        x = v1.placeholder(tf.float32, fed.shape)
        variables = [v1.Variable(fed, use_resource=kind) for kind in (True, False)]
        session.run([variable.initializer for variable in variables])
        sources = [x, tf.constant(fed), *(variable.value() for variable in variables)]
        results = [thrice(cf, lambda _, y: y + 1, source) for source in sources]
        for _ in range(2):
            np.testing.assert_array_equal(session.run(results, {x: fed}), 3)
    assert not fed.any()


def counting(first, second, limit, jit_compile=None):
    """Adds one to each variable in turn, `limit` times."""

    def step(i):
        after(first.assign_add(1), lambda: second.assign_add(1))
        return (after(second.read_value(), lambda: i + 1),)

    @tf.function
    def run():
        first.assign(0)
        second.assign(0)
        start = tf.constant(0, tf.int64)
        return sluice.while_loop(lambda i: i < limit, step, (start,), jit_compile=jit_compile)[0]

    return run


@pytest.mark.parametrize("jit_compile", [False, None, True])
@pytest.mark.parametrize("cause", ["timeout", "cancellation"])
def test_a_stopped_loop_leaves_whole_iterations_and_a_sound_next_call(cause, jit_compile):
    with contextlib.ExitStack() as stack:
        if cause == "timeout":
            _, session = stack.enter_context(session_for("sluice"))
        first, second, limit = (tf.Variable(1, dtype=tf.int64) for _ in range(3))
        call = counting(first, second, limit, jit_compile)
        if cause == "timeout":
            session.run(v1.global_variables_initializer())
            value, result = session.run, call()
            call = lambda: session.run(result)
        else:
            value = lambda tensors: tf.nest.map_structure(int, tensors)
        assert call() == 1
        value(limit.assign(2**62))
        if cause == "timeout":
            with pytest.raises(tf.errors.DeadlineExceededError):
                session.run(result, options=v1.RunOptions(timeout_in_ms=500))
        else:
            manager = cancellation.CancellationManager()
            with concurrent.futures.ThreadPoolExecutor() as pool:
                running = pool.submit(manager.get_cancelable_function(call.get_concrete_function()))
                time.sleep(0.5)
                manager.start_cancel()
                assert isinstance(running.exception(), tf.errors.CancelledError)
        counts = value([first, second])
        # A loop that compiles itself stores its variables only when it ends.
        assert counts[0] == counts[1] and (counts[0] == 0) == bool(jit_compile)
        value(limit.assign(5))
        assert call() == 5 and value([first, second]) == [5, 5]


@pytest.mark.parametrize("outer", ["loop", "cond"])
def test_an_endless_loop_inside_a_compiled_construct_times_out(outer):
    with session_for("sluice") as (cf, session):
        x = v1.placeholder(tf.float32, [])
        spin = lambda y: cf.while_loop(lambda z: z > 0, lambda z: [tf.sqrt(z)], [y])[0]
        if outer == "loop":
            result = thrice(cf, lambda _, y: spin(y), x, jit_compile=True)
        else:
            result = cf.cond(x > -5, lambda: spin(x), lambda: x, jit_compile=True)
        assert session.run(result, {x: -1}) == -1
        with pytest.raises(tf.errors.DeadlineExceededError):
            session.run(result, {x: 2}, v1.RunOptions(timeout_in_ms=100))


def test_closing_a_session_stops_its_loop():
    with session_for("sluice") as (cf, session), concurrent.futures.ThreadPoolExecutor() as pool:
        started = tf.queue.FIFOQueue(1, tf.float32, [[]])
        x = after(started.enqueue(1.0), lambda: tf.constant(1.0))
        running = pool.submit(session.run, cf.while_loop(lambda x: x > 0, tf.sqrt, [x]))
        session.run(started.dequeue())
        session.close()
        assert isinstance(running.exception(), tf.errors.CancelledError)


def test_a_loop_goes_on_while_another_call_holds_the_helper_threads():
    released, waiting = threading.Event(), threading.Semaphore(0)

    def nap(blocks, x):
        time.sleep(0.02)
        if blocks:
            waiting.release()
            released.wait()
        return x

    @tf.function
    def hog(blocks, x):
        naps = lambda: [tf.numpy_function(nap, [blocks, y], y.dtype, False) for y in (x, -x)]
        return sluice.cond(x[0] > 0, naps, lambda: [x, x])

    def step(i, x):
        # Each branch asks for a helper a few times before it gives up on threads.
        for _ in range(200):
            invert = lambda x=x: (tf.linalg.inv(x) + 2 * tf.linalg.inv(2 * x)) / 2
            x = sluice.cond(x[0, 0] > 0, invert, lambda x=x: x)
        return i + 1, x

    loop = lambda: sluice.while_loop(lambda i, _: i < 20, step, (0, tf.eye(96)))[1]
    work = tf.function(loop, autograph=False)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        for _ in range(3):
            hog(tf.constant(False), tf.ones(9))
        pool.submit(hog, tf.constant(True), tf.ones(9))
        waiting.acquire()
        # Two naps mean that a helper has one. On one core none does.
        waiting.acquire(timeout=1)
        try:
            assert_same(pool.submit(work).result(timeout=200), tf.eye(96))
        finally:
            released.set()
