"""Loops that compile themselves must keep the meaning of the plain kernels."""

import concurrent.futures
import contextlib
import itertools
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from runtime_support import compiling_at_once, recording
from tf_sluice.library import native

raw = tf.raw_ops
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -7.25, 1e-20, 90.0, -800.0, 3e38, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, -7, 31, 64, 2**31 - 1, -(2**31)]


@pytest.fixture
def at_once():
    with compiling_at_once():
        yield


@contextlib.contextmanager
def compiled_trips():
    """Yields a list that, after the block, holds how many iterations ran as compiled code."""
    count = []
    records = []
    try:
        with recording() as records:
            yield count
    finally:
        count.append(sum(record["compiled_trips"] for record in records))


def repeat(count, step, state, **options):
    body = lambda i, state: (i + 1, step(i, state))
    return sluice.while_loop(lambda i, _: i < count, body, (0, state), **options)[1]


def in_a_loop(fn):
    """`fn` as the body of a loop of two iterations, out of which nothing can be hoisted."""

    @tf.function(autograph=False)
    def loop(count, x, y):
        shapes = tf.function(fn, autograph=False).get_concrete_function(x, y).structured_outputs
        zeros = tf.nest.map_structure(lambda like: tf.zeros(like.shape, like.dtype), shapes)
        step = lambda i, _: fn(tf.where(i < 2, x, y), tf.where(i < 2, y, x))
        return repeat(count, step, zeros)

    return lambda x, y: loop(tf.constant(2), x, y)


def outcome(fn, *args):
    try:
        return fn(*args)
    except tf.errors.OpError as error:
        return type(error)


def assert_same_meaning(got, want, context=""):
    if isinstance(got, type) or isinstance(want, type):
        assert got is want, context
        return
    for a, b in zip(tf.nest.flatten(got), tf.nest.flatten(want), strict=True):
        assert a.shape == b.shape
        tolerance = {tf.float32: 2e-5, tf.float64: 1e-12}.get(b.dtype, 0)
        np.testing.assert_allclose(a, b, tolerance, tolerance * 1e-20, err_msg=context)


def pairs(values, dtype):
    return [tf.constant(side, dtype) for side in zip(*itertools.product(values, values))]


def on_any_numbers(x, y):
    results = {name: getattr(raw, name)(x=x) for name in ["Abs", "Neg", "Sign", "Square"]}
    for name in (
        "Add AddV2 Sub Mul Maximum Minimum SquaredDifference Equal NotEqual Less LessEqual "
        "Greater GreaterEqual"
    ).split():
        results[name] = getattr(raw, name)(x=x, y=y)
    both, p, q = tf.stack([x, y], 1), x > 0, y > 0
    return results | {
        "AddN": tf.add_n([x, y]),
        "Sum": tf.reduce_sum(both, 1),
        "Prod": tf.reduce_prod(both, 1),
        "Cumsum": tf.cumsum(both, 1),
        "Relu": tf.nn.relu(x),
        "Select": tf.where(p, x, y) + raw.Select(condition=q, x=y, y=y),
        "logic": tf.stack([p & q, p | q, ~p, tf.reduce_all([p, q], 0), tf.reduce_any([p, q], 0)]),
        "to bool": tf.cast(x, tf.bool),
        "to float": tf.cast(x, tf.float32),
        "moves": tf.pad(
            tf.tile(tf.roll(tf.reverse(tf.transpose(both), [0]), 3, 1), [2, 1]), [[1, 0], [0, 2]]
        ),
        "pieces": tf.concat(tf.split(both, 2, 1) + tf.split(both, [1, 1], 1), 0),
        "zero": x * 0 + tf.zeros_like(y) * tf.ones_like(y),
    }


def on_floats(x, y):
    results, square = on_any_numbers(x, y), tf.reshape(y, [14, 14])
    for name in (
        "Atan Ceil Exp Expm1 Floor IsFinite IsInf IsNan Log Log1p Reciprocal Round Rsqrt "
        "Sigmoid Sqrt Tanh Sin Cos Tan Sinh Cosh Rint"
    ).split():
        results[name] = getattr(raw, name)(x=x)
    for name in ["Atan2", "Div", "DivNoNan", "MulNoNan", "Pow", "RealDiv"]:
        results[name] = getattr(raw, name)(x=x, y=y)
    return results | {
        "Softplus": tf.nn.softplus(x),
        "Elu": tf.nn.elu(x),
        "LeakyRelu": tf.nn.leaky_relu(x),
        "Relu6": tf.nn.relu6(x),
        "Softsign": tf.nn.softsign(x),
        "Einsum": tf.einsum("i,j->ij", x[:14], y[:14]),
        "Cumprod": tf.math.cumprod([x, y]),
        "MatrixDiag": tf.linalg.diag(y[:14]),
        "MatrixDiagPart": tf.linalg.diag_part(square),
        "MatrixSetDiag": tf.linalg.set_diag(square, x[:14]),
        "MatrixBandPart": tf.linalg.band_part(square, 1, 2),
        "MirrorPad": tf.pad(y, [[2, 1]], "REFLECT"),
        "PadV2": tf.pad(y, [[2, 1]], constant_values=2),
        "TanhGrad": raw.TanhGrad(y=x, dy=y),
        "Mean": tf.reduce_mean([x, y], 0),
        "MatMul": x[:14, None] @ y[None, :14],
        "BatchMatMul": x[:, None, None] @ y[:, None, None],
        "BiasAdd": tf.nn.bias_add(x[None], y),
        "overflow": tf.math.log(tf.exp(x)),
        "product of overflows": tf.exp(x) * tf.exp(y),
        "root of square": tf.sqrt(x * x),
        "square root by power": x**0.5,
        "small powers": tf.stack([x**0, x**1, x**2, x**-1]),
    }


def on_integers(x, y):
    results = on_any_numbers(x, y) | {"Invert": raw.Invert(x=x), "OneHot": tf.one_hot(x, 3)}
    for name in ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]:
        results[name] = getattr(raw, name)(x=x, y=y)
    return results


@pytest.mark.parametrize(
    ("ops", "values", "dtype"),
    [
        (on_floats, FLOATS, tf.float32),
        (on_floats, FLOATS, tf.float64),
        (on_integers, INTEGERS, tf.int32),
        (on_integers, INTEGERS, tf.int64),
    ],
)
def test_ops_agree_on_edge_values(ops, values, dtype, at_once):
    x, y = pairs(values, dtype)
    with compiled_trips() as trips:
        got = in_a_loop(ops)(x, y)
    assert trips == [2]
    for name, want in ops(x, y).items():
        assert_same_meaning(got[name], want, name)


TABLE = tf.reshape(tf.range(12.0), [3, 4])
GUARDED_FLOAT_OPS = {
    "floored division": lambda x, y: (x // y, x % y),
    "cast": lambda x, y: (tf.cast(x, tf.int32), tf.cast(y, tf.int64)),
    "extremes": lambda x, y: [
        f([x, y]) for f in (tf.argmax, tf.argmin, tf.reduce_max, tf.reduce_min)
    ],
    "softmax": lambda x, y: (
        tf.reduce_sum(tf.nn.softmax([x, y]) * [1, 2]),
        tf.nn.log_softmax([x, y]),
    ),
    "erf": lambda x, y: tf.math.erf(tf.cast(x + y, tf.float64)),
    "relu gradient": lambda x, y: raw.ReluGrad(gradients=x, features=y),
    "sigmoid gradient": lambda x, y: raw.SigmoidGrad(y=x, dy=y),
    "sqrt gradient": lambda x, y: raw.SqrtGrad(y=tf.sqrt(x), dy=y),
    "check": lambda x, y: tf.debugging.check_numerics(x, "x") + y,
}


def asserts(i, j):
    with tf.control_dependencies([tf.Assert(i < j, ["not less", i])]):
        return i + j


GUARDED_INTEGER_OPS = {
    "division": lambda i, j: (i // j, i % j, tf.truncatediv(i, j)),
    "shift": lambda i, j: (tf.bitwise.left_shift(i, j), tf.bitwise.right_shift(i, j)),
    "assert": asserts,
    "gather": lambda i, j: (
        tf.gather(TABLE, [i, j], axis=1),
        tf.gather(TABLE, [i, j, i], batch_dims=1),
    ),
    "gather_nd": lambda i, j: tf.gather_nd(TABLE, [[i, j]]),
    "index": lambda i, j: (tf.reshape(TABLE[i, 1:-1], [2]), tf.reshape(TABLE[..., None, j], [3])),
    "index gradient": lambda i, j: raw.StridedSliceGrad(
        shape=[3, 4], begin=[i], end=[i + 1], strides=[1], dy=TABLE[1], shrink_axis_mask=1
    ),
    "segments": lambda i, j: tf.math.unsorted_segment_sum(TABLE, [i, j, i], 2),
    "slice": lambda i, j: tf.slice(TABLE, [i, j], [2, 2]),
    "scatter": lambda i, j: (
        tf.tensor_scatter_nd_add(TABLE, [[i, j], [i, j]], [1.0, 2.0]),
        tf.tensor_scatter_nd_update(TABLE, [[i]], TABLE[:1]),
    ),
    "list": lambda i, j: tf.TensorArray(tf.float32, 3).unstack(TABLE).write(i, TABLE[0]).read(j),
}


@pytest.mark.parametrize("name", GUARDED_FLOAT_OPS | GUARDED_INTEGER_OPS)
def test_guarded_ops_agree_or_raise_the_same_error(name, at_once):
    is_float = name in GUARDED_FLOAT_OPS
    op = (GUARDED_FLOAT_OPS | GUARDED_INTEGER_OPS)[name]
    loop, plain = in_a_loop(op), tf.function(op, autograph=False)
    values = [0, 0.5, -7.25, 3e38, np.inf, -np.inf, np.nan] if is_float else [0, 1, -1, 2, -7, 64]
    with compiled_trips() as trips:
        for x, y in zip(*map(tf.unstack, pairs(values, tf.float32 if is_float else tf.int32))):
            assert_same_meaning(outcome(loop, x, y), outcome(plain, x, y), f"{x}, {y}")
    assert trips[0] > 0


def test_an_error_in_mid_loop_leaves_variables_as_the_plain_kernels_do(at_once):
    total = tf.Variable(0.0)

    def step(i, last):
        total.assign_add(TABLE[i, 0] + 1)
        return last + 1

    loop = tf.function(lambda n: repeat(n, step, 0))
    with compiled_trips() as trips:
        assert loop(tf.constant(3)) == 3
    assert (trips, total.numpy()) == ([3], 15)
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of bounds"):
        loop(tf.constant(5))
    assert total.numpy() == 30


def test_stacked_rows_gradients_and_ignored_state(at_once):
    def program(cf, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            step = lambda a, row: (tf.sin(a[0]) * row, a[1] + row)
            rows = cf.scan(step, x, (x[0], x[1]))[0]
            halved = cf.while_loop(lambda y: y[0] > 0.01, lambda y: [y * y / 2], [rows[1] + 1])[0]
            loss = tf.reduce_sum(rows) + halved
        return rows, tape.gradient(loss, x)

    with compiled_trips() as trips:
        got = tf.function(program)(sluice, TABLE / 12)
    assert trips[0] > 6
    assert_same_meaning(got, program(tf, TABLE / 12))


def test_nested_scans_compile_as_one(at_once):
    program = lambda x: sluice.scan(lambda a, row: sluice.scan(tf.add, a * row), x, x[0])
    native.start_recording()
    got = tf.function(program)(TABLE)
    assert [record["compiled_trips"] for record in native.stop_recording() if record["trips"]] == [
        3
    ]
    assert_same_meaning(got, tf.scan(lambda a, row: tf.cumsum(a * row), TABLE, TABLE[0]))


def test_a_list_outgrows_its_room(at_once):
    array = lambda: tf.TensorArray(tf.int32, 0, dynamic_size=True)
    loop = tf.function(lambda n: repeat(n, lambda i, a: a.write(a.size(), i * i), array()).stack())
    with compiled_trips() as trips:
        np.testing.assert_array_equal(loop(tf.constant(100)), np.arange(100) ** 2)
    assert trips[0] > 64


@pytest.mark.parametrize(
    "step",
    [
        lambda i, x: x + tf.cast(tf.random.uniform([]) > 2, x.dtype) + 1,
        lambda i, x: tf.cast(tf.cast(x, tf.float16) + 1, x.dtype),
        lambda i, x: x + tf.reduce_max(tf.ones([3])[: i + 1]),
    ],
    ids=["random", "half precision", "varying shape"],
)
def test_what_xla_would_change_stays_on_the_step_list(step, at_once):
    with compiled_trips() as trips:
        assert tf.function(lambda n: repeat(n, step, 0.0))(tf.constant(3)) == 3
    assert trips == [0]


def test_jit_compile_false_forbids_compiling(at_once):
    loop = tf.function(lambda n: repeat(n, lambda i, x: x * 2, 1.0, jit_compile=False))
    with compiled_trips() as trips:
        assert loop(tf.constant(3)) == 8
    assert trips == [0]


def test_compilations_stop_when_shapes_keep_changing(at_once):
    loop = tf.function(lambda x: repeat(tf.size(x), lambda i, y: y + x, x))
    loop = loop.get_concrete_function(tf.TensorSpec([None]))
    with compiled_trips() as trips:
        for n in range(2, 14):
            np.testing.assert_array_equal(loop(tf.ones([n])), np.full(n, n + 1))
    assert trips == [sum(range(2, 10))]


def test_an_endless_inner_loop_can_be_cancelled(at_once):
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, [])
        spin = lambda i, y: sluice.while_loop(lambda z: z > 0, lambda z: [tf.sqrt(z)], [y])[0]
        result = repeat(2, spin, x)
        with tf.compat.v1.Session() as session:
            assert session.run(result, {x: -1}) == -1
            with pytest.raises(tf.errors.DeadlineExceededError):
                session.run(result, {x: 2}, tf.compat.v1.RunOptions(timeout_in_ms=300))


def test_threads_share_a_loop_across_the_switch():
    loop = tf.function(lambda n: repeat(n, lambda i, s: (s * 31 + i) % 1009, n))
    want = {}
    for n in range(20000, 20008):
        want[n] = n
        for i in range(n):
            want[n] = (want[n] * 31 + i) % 1009
    deadline, trips = time.monotonic() + 60, [0]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        while trips == [0] and time.monotonic() < deadline:
            with compiled_trips() as trips:
                got = list(pool.map(lambda n: int(loop(tf.constant(n))), [*want] * 10))
            assert got == [*want.values()] * 10
    assert trips[0] > 0


IN_A_NEW_PROCESS = """
import time
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism
from test_hot_loops import compiled_trips, native, repeat

def step(i, x):
    for k in range(100):
        x = tf.sin(x) + tf.exp(-x * k)
    return x

loop = tf.function(lambda n: repeat(n, step, tf.ones([3])), autograph=False)
tf.config.experimental.enable_op_determinism()
native.set_compile_at_once(True)
with compiled_trips() as trips:
    loop(tf.constant(3))
assert trips == [0]
native.set_compile_at_once(False)
disable_op_determinism()

# The first job only prepares the loop's functions, and is brief. The second compiles.
deadline = time.monotonic() + 20
while time.monotonic() < deadline:
    loop(tf.constant(300))
    if native.is_compiling():
        time.sleep(0.1)
        if native.is_compiling():
            break
"""


def test_determinism_keeps_one_engine_and_exit_during_a_compilation_is_clean(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], check=True, timeout=200)
