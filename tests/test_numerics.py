"""The step list's tensor math against TensorFlow's own kernels."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from numerics_support import check, in_loop, numbers, rerun_with
from runtime_support import adopted

raw = tf.raw_ops
REALS = [np.float32, np.float64]
NUMBERS = [*REALS, np.int32, np.int64]


def edges(dtype):
    if dtype in REALS:
        limits = np.finfo(dtype)
        sizes = [0, 1e-20, 1e-4, 0.5, 1, 1.5, 2.5, 6, 7.9, 15, 40, 87, 200, 1e5, limits.max, np.inf]
        return np.array([np.nan, *sizes, *(-np.array(sizes))], dtype)
    limits = np.iinfo(dtype)
    return np.array([limits.min, -100, -7, -2, -1, 0, 1, 2, 3, 7, 1000, limits.max], dtype)


UNARY_OF_NUMBERS = "Neg Abs Sign Square"
UNARY_OF_REALS = """Sqrt Rsqrt Floor Ceil Rint Round Exp Expm1 Log Log1p Sin Cos Tan Atan Erf Erfc
    Reciprocal Tanh Sigmoid IsNan IsInf IsFinite"""
ACTIVATIONS = "Relu Relu6 LeakyRelu Elu Selu Softplus Softsign"
BINARY_OF_NUMBERS = (
    "AddV2 Sub Mul Maximum Minimum Less LessEqual Greater GreaterEqual Equal NotEqual"
)
BINARY_OF_REALS = "RealDiv FloorDiv Pow SquaredDifference MulNoNan DivNoNan Xlogy Xdivy"
GRADIENTS = "TanhGrad SigmoidGrad ReciprocalGrad SqrtGrad RsqrtGrad"
ACTIVATION_GRADIENTS = "ReluGrad Relu6Grad LeakyReluGrad SoftplusGrad SoftsignGrad"


@pytest.mark.parametrize("dtype", NUMBERS)
def test_unary_ops_on_edge_values(dtype):
    def body(x):
        names = UNARY_OF_NUMBERS.split() + UNARY_OF_REALS.split() * (dtype in REALS)
        results = {name: getattr(raw, name)(x=x) for name in names}
        results |= {f"Cast {to.__name__}": tf.cast(x, to) for to in [*NUMBERS, np.bool_]}
        results["from bool"] = tf.cast(x > 0, dtype)
        if dtype in REALS:
            results |= {name: getattr(raw, name)(features=x) for name in ACTIVATIONS.split()}
            results |= {f"Pow {k}": x**k for k in (0, 1, 2, 7, 0.5, 2.5, -1, -6, -0.5, -1.5, 0.3)}
        return results

    # Whole vectors, because some of TensorFlow's kernels treat the last few elements differently.
    check(body, [np.resize(edges(dtype), 64)])


@pytest.mark.parametrize("dtype", NUMBERS)
def test_binary_ops_on_edge_values(dtype):
    def body(x, y):
        names = BINARY_OF_NUMBERS + " "
        names += BINARY_OF_REALS if dtype in REALS else "BitwiseAnd BitwiseOr BitwiseXor"
        results = {name: getattr(raw, name)(x=x, y=y) for name in names.split()}
        results["SelectV2"] = tf.where((x < y) | ~(x > 0) & (y > 1), x, y)
        if dtype in REALS:
            results |= {name: getattr(raw, name)(y=x, dy=y) for name in GRADIENTS.split()}
            results["EluGrad"] = raw.EluGrad(gradients=x, outputs=y)
            for name in ACTIVATION_GRADIENTS.split():
                results[name] = getattr(raw, name)(gradients=x, features=y)
        else:
            divisor = tf.where(y == 0, tf.ones_like(y), y)
            results |= {"FloorDiv": x // divisor, "FloorMod": x % divisor}
            results |= {f"by {k}": tf.stack([x // k, x % k]) for k in (-3, 1, 7, 2**31 - 1)}
        return results

    check(body, [np.resize(grid, 1152) for grid in np.meshgrid(edges(dtype), edges(dtype))])


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 3), (3, 5, 17), (7, 33, 130)])
def test_chains_under_every_broadcast(shape, dtype):
    shapes = [shape, (), shape[2:], (shape[1], 1), (shape[0], 1, shape[2])]
    arithmetic = [tf.add, tf.subtract, tf.multiply]
    chains = itertools.cycle(itertools.product(arithmetic, arithmetic, [False, True]))
    plan = list(zip(itertools.permutations(range(len(shapes)), 3), chains))

    def body(*xs):
        results = []
        for n, ((i, j, k), (first, second, is_right)) in enumerate(plan):
            inner = first(xs[i] + n, xs[j])
            value = second(xs[k], inner) if is_right else second(inner, xs[k])
            results.append(tf.where(xs[j] > xs[k], value, xs[i]) if n % 3 == 0 else value)
        return results

    check(body, [numbers(*s, dtype=dtype) for s in shapes])


@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((1, 2, 3), np.int64),
        ((5, 19, 70), np.float64),
        ((4, 3001, 7), np.float32),
        ((96, 16, 64), np.int32),
        ((1, 40009, 1), np.float32),
    ],
)
def test_reductions_over_every_set_of_axes(shape, dtype):
    def body(x):
        results = {}
        for count in range(4):
            for axes in itertools.combinations([0, -2, 2], count):
                for fold in (tf.reduce_sum, tf.reduce_max, tf.reduce_min):
                    results[f"{fold.__name__} {axes}"] = fold(x + count, axes, count == 2)
                results[f"mean {axes}"] = tf.reduce_mean(tf.cast(x, tf.float64), axes)
                results[f"prod {axes}"] = tf.reduce_prod(tf.sign(2 * x + 1), axes)
                results[f"any {axes}"] = tf.reduce_any(x > 3, axes)
                results[f"all {axes}"] = tf.reduce_all(x < 4, axes)
        for axis in range(3):
            results[f"argmax {axis}"] = tf.argmax(x, axis)
            results[f"argmin {axis}"] = tf.argmin(tf.transpose(x), axis, tf.int32)
            results[f"turned {axis}"] = tf.reduce_sum(tf.transpose(x)[..., ::-1], axis)
        results["bias"] = raw.BiasAddGrad(out_backprop=x)
        return results

    check(body, [numbers(*shape, dtype=dtype)])


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("width", [3, 37])
def test_reductions_on_edge_values(width, dtype):
    values = [np.nan, np.inf, -np.inf, 0, 1, np.finfo(dtype).min]
    rows = np.array(list(itertools.product(values, repeat=3)), dtype)
    rows = np.concatenate([rows[:, :2], np.repeat(rows[:, 2:], width - 2, 1)], 1)

    def body(x, turned):
        folds = [tf.reduce_max, tf.reduce_min, tf.argmax, tf.argmin]
        sums = [tf.reduce_sum(tf.where(x == values[-1], x * 0, x), 1)]
        # oneDNN's Softmax, which some processors get, loses NaN. The plain kernel follows this.
        powers = tf.exp(x - tf.reduce_max(x, 1, True))
        softmax = powers / tf.reduce_sum(powers, 1, True)
        normalised = [softmax if tf.executing_eagerly() else tf.nn.softmax(x), tf.nn.log_softmax(x)]
        return [f(x, 1) for f in folds] + [f(turned, 0) for f in folds] + sums + normalised

    check(body, [rows, rows.T])


PRODUCTS = [
    *[(1, 1, 1), (1, 70, 1), (3, 1, 5), (4, 4, 4), (7, 19, 33), (1, 64, 256), (2, 300, 21)],
    *[(70, 130, 1), (80, 40, 3), (1, 300, 330), (5, 260, 530), (50, 128, 200), (300, 70, 130)],
    *[(13, 1700, 70), (200, 1601, 17), (9, 520, 521)],
]


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("fixed", [0, 1, 2], ids=["none fixed", "right fixed", "left fixed"])
def test_products_in_every_transposition(fixed, dtype):
    turns = list(itertools.product([False, True], repeat=2))
    lefts = [numbers(*s, dtype=dtype) for m, k, _ in PRODUCTS for s in [(m, k), (k, m)]]
    rights = [numbers(*s, dtype=dtype) + 1 for _, k, n in PRODUCTS for s in [(k, n), (n, k)]]

    def body(*xs):
        a, b = xs[: len(lefts)], xs[len(lefts) :]
        a, b = (b, a) if fixed == 2 else (a, b)
        return {
            f"{sizes} {p} {q}": tf.matmul(a[2 * i + p], b[2 * i + q], p, q)
            + a[2 * i][:, :1] * b[2 * i][0]
            for i, sizes in enumerate(PRODUCTS)
            for p, q in turns
        }

    check(body, *[(lefts + rights, []), (lefts, rights), (rights, lefts)][fixed])


def test_batched_products_and_einsum():
    def body(x, y, z, w):
        return [
            x @ y,
            x @ w,
            tf.matmul(z, y[0], adjoint_a=True),
            tf.matmul(x[:, :1], x[:1], adjoint_b=True),
            tf.linalg.matvec(x, w[:, 0]),
            tf.einsum("abik,abkj->bjai", x, y),
            tf.einsum("abik,bki->a", x, z),
            tf.einsum("abik,kj->abij", x, w),
            tf.einsum("i,j->ij", w[0], w[:, 0]),
        ]

    check(body, [numbers(2, 3, 9, 40), numbers(2, 3, 40, 70), numbers(3, 40, 9)], [numbers(40, 5)])


@pytest.mark.parametrize(
    "shape, dtype",
    [((4, 6, 2), np.int64), ((4, 6, 35), np.bool_), ((20, 36, 70), np.float32)],
)
def test_data_movement(shape, dtype):
    def body(x, rows, one):
        x = x ^ tf.constant(True) if dtype == np.bool_ else x + 1
        with_holes = raw.StridedSliceGrad(
            shape=shape,
            begin=[1, 2],
            end=[3, -1],
            strides=[1, 1],
            dy=x[1, 2:-1],
            shrink_axis_mask=1,
        )
        results = [
            *[x[1], x[:, -1], x[..., 1], x[::-1, 1::2], x[None, 1:-1, ..., None, ::-3], x[9::-2]],
            *[x[one], x[-one], x[:, one], x[one : one + 2], x[..., one:, ::-one], x[one, one, one]],
            *[tf.slice(x, [1, 2, 0], [2, -1, 1]), tf.slice(x, [one, one, 0], [2, 3, -1])],
            *[x[one:1], x[:, 2:one], tf.slice(x, [one, 6, 0], [1, 0, -1]), tf.shape(x)[3:]],
            *tf.split(x, 2, 1),
            *tf.split(x, [1, -1, 2], -2),
            *tf.unstack(x[:, :3], axis=1),
            *[tf.transpose(x, order) for order in itertools.permutations(range(3))],
            *[tf.reshape(tf.transpose(x), [-1, 2]), tf.reshape(x[:, :4], [shape[0], 2, 2, -1])],
            *[tf.squeeze(x[:1, :, :1]), tf.expand_dims(x, -2), tf.reverse(x, [0, -1])],
            *[tf.tile(x, [2, 1, 3]), tf.broadcast_to(x[:, :1], [2, *shape]), tf.zeros_like(x)],
            *[tf.roll(x, [1, -8], [0, 1]), tf.roll(x, one, 2), tf.fill([3, 2], x[0, 0, 0])],
            *[tf.pad(x, [[1, 0], [2, 3], [0, 1]]), with_holes, tf.one_hot(rows, 3, axis=1)],
            raw.PadV2(input=x, paddings=[[0, 0], [0, 0], [1, 1]], constant_values=x[1, 1, 1]),
            raw.Select(condition=tf.range(shape[0]) > one, x=x, y=x[::-1]),
            tf.tensor_scatter_nd_update(x, rows, x[:3, 0]),
            tf.where(rows[:, 0] > 0),
        ]
        for axis in range(3):
            results += [tf.concat([x, x[::-1], x], axis), tf.stack([x, x[:, ::-1]], axis + 1)]
            results += [tf.gather(x, rows, axis=axis), tf.gather(x, one, axis=axis)]
        return results

    check(body, [numbers(*shape, dtype=dtype), [[0, 1], [1, 1], [1, 0]], 1])


def random_graph(seed, size):
    """Ops on values of whatever shapes arise. All results are whole numbers that stay small."""

    def body(*inputs):
        random, values = np.random.default_rng(seed), list(inputs)

        def pick(fits=lambda _: True):
            options = [x for x in values if fits(x)]
            return options[-min(random.geometric(0.35), len(options))]

        def broadcasts(a, b):
            pairs = list(itertools.zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))
            fits = all(1 in pair or pair[0] == pair[1] for pair in pairs)
            return fits and np.prod([max(pair) for pair in pairs]) <= 4 * size

        def product(a):
            turns_a, turns_b = random.integers(2, size=2).astype(bool)
            rows, depth = a.shape[-2:][:: 1 - 2 * turns_a]
            fits = lambda b: b.shape.rank == 2 and b.shape[int(turns_b)] == depth
            b = pick(fits) if any(map(fits, values)) else None
            if b is None or np.prod(a.shape) // depth * b.shape[1 - turns_b] > 4 * size:
                return a
            result = tf.matmul(tf.sign(a), b, bool(turns_a), bool(turns_b))
            return result + pick(lambda c: broadcasts(result, c)) if rows % 3 else result

        for _ in range(25):
            a = pick(lambda x: x.shape.rank > 0)
            b = pick(lambda x, a=a: broadcasts(a, x))
            twin = pick(lambda x, a=a: x.shape == a.shape)
            axis = int(random.integers(a.shape.rank))
            cut = (slice(None),) * axis + (slice(a.shape[axis] // 3, None, random.choice([1, -2])),)
            can_grow = np.prod(a.shape) <= size and a.shape.rank < 4
            moves = [
                lambda a, b, twin, axis: a + b,
                lambda a, b, twin, axis: tf.sign(a) * b - twin,
                lambda a, b, twin, axis: tf.where(a < b, twin, -b),
                lambda a, b, twin, axis: tf.sign(tf.reduce_sum(tf.sign(a), axis, axis % 2 == 0)),
                lambda a, b, twin, axis: twin - tf.reduce_max(a, axis, True),
                lambda a, b, twin, axis: tf.cast(tf.argmax(a, axis) % 5, a.dtype),
                lambda a, b, twin, axis, cut=cut: a[cut],
                lambda a, b, twin, axis: tf.transpose(a, random.permutation(a.shape.rank)),
                lambda a, b, twin, axis: tf.reshape(a, [a.shape[axis], -1]),
                lambda a, b, twin, axis: tf.roll(a, 1, axis),
                lambda a, b, twin, axis: tf.gather(a, tf.range(a.shape[axis]) // 2, axis=axis),
                *[lambda a, b, twin, axis: tf.sign(product(a))] * 3 * (a.shape.rank > 1),
                *[lambda a, b, twin, axis: tf.concat([a + 1, twin], axis)] * int(can_grow),
                *[lambda a, b, twin, axis: tf.stack([-a, twin, a], axis + 1)] * int(can_grow),
                *[lambda a, b, twin, axis: tf.expand_dims(a, axis)] * int(can_grow),
            ]
            values.append(moves[random.integers(len(moves))](a, b, twin, axis))
        return values[len(inputs) + 4 :: 5]

    return body


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs(seed):
    random = np.random.default_rng(seed)
    m, n, k = (int(x) for x in random.choice([1, 2, 3, 7, 30, 64, 100, 192, 333], 3))
    dtype = REALS[seed % 3 == 0]
    varying = [numbers(*s, dtype=dtype) for s in [(), (k,), (2, m, k), (m, n), (m, k)]]
    fixed = [numbers(*s, dtype=dtype) + 1 for s in [(n,), (k, n)]]
    check(random_graph(seed, max(2 * m * k, m * n, k * n)), varying, fixed)


@pytest.mark.parametrize("dtype", REALS)
def test_losses(dtype):
    def body(logits, labels):
        dense = tf.one_hot(labels, 21, dtype=dtype)
        return [
            *raw.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels),
            *raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=dense),
            tf.nn.l2_loss(logits[3:]),
        ]

    logits = numbers(40, 21, dtype=dtype)
    logits[[0, 1, 2], [5, 5, 5]] = [np.nan, np.inf, -np.inf]
    check(body, [logits, np.arange(40) % 21], slack=8)


def random_program(seed, side):
    """Large enough for passes and threads, with sharing, stencils and folds to break them up."""

    def body(*values):
        random, values = np.random.default_rng(seed), list(values)
        weights = values.pop()
        moves = [
            lambda a, b: a + b,
            lambda a, b: a * tf.sign(b) - b,
            lambda a, b: tf.maximum(a, b[0]),
            lambda a, b: a - tf.reduce_max(b, 1, True),
            lambda a, b: a - tf.reduce_min(b, 0),
            lambda a, b: a + tf.sign(tf.reduce_sum(tf.sign(b))),
            lambda a, b: tf.pad(a[2:, 1:] - b[:-2, :-1], [[1, 1], [0, 1]]),
            lambda a, b: tf.concat([a[:, 5:] + 1, -b[:, :5]], 1),
            lambda a, b: tf.roll(a, 1, 0) - tf.transpose(b),
            lambda a, b: tf.sign(a) @ weights + b,
            lambda a, b: tf.reshape(tf.reshape(a, [-1])[::-1] + 1, [side, side]),
        ]
        for _ in range(14):
            a, b = (values[-min(random.geometric(0.4), len(values))] for _ in range(2))
            values.append(moves[random.integers(len(moves))](a, b))
        return values[-1], values[-4]

    return body


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_that_update_their_carries(seed):
    side = [7, 64, 150, 257][seed % 4]
    body = random_program(seed, side)
    x, weights = tf.constant(numbers(side, side)), tf.constant(numbers(side, side).T)

    def run(x, weights):
        def step(i, a, b):
            return i + 1, *(tf.minimum(tf.abs(v), 50) for v in body(a, b, weights))

        return tf.while_loop(lambda i, *_: i < 4, step, (0, x, x + 1))[1:]

    np.testing.assert_array_equal(adopted(run)(x, weights), run(x, weights))
    np.testing.assert_array_equal(x, numbers(side, side))


def test_shapes_that_change_in_every_trip():
    def run(rest, weights):
        def step(rest, seen):
            row = rest[:1] @ weights + tf.reduce_sum(tf.sign(seen), 0)
            return tf.sign(rest[1:] @ weights), tf.concat([seen, row], 0)

        shapes = [tf.TensorShape([None, 90])] * 2
        return tf.while_loop(lambda r, _: tf.size(r) > 0, step, [rest, rest[:0]], shapes)[1]

    inputs = tf.constant(numbers(30, 90)), tf.constant(numbers(90, 90))
    np.testing.assert_array_equal(adopted(run)(*inputs), run(*inputs))


def test_packed_weights_follow_their_variable_and_their_outer_loop():
    weights = tf.Variable(numbers(100, 100))

    def run(x):
        def outer(i, x, matrix):
            product = lambda x: tf.sign(tf.matmul(x @ weights, matrix, transpose_b=True))
            x = tf.while_loop(lambda j, _: j < 2, lambda j, x: (j + 1, product(x)), (0, x))[1]
            weights.assign(-weights)
            return i + 1, x, matrix + 1

        return tf.while_loop(lambda i, *_: i < 3, outer, (0, x, numbers(100, 100).T))[1]

    x, compiled = tf.constant(numbers(2, 100)), adopted(run)
    actual = [compiled(x), compiled(x)]
    np.testing.assert_array_equal(actual, [run(x), run(x)])


BAD_INPUTS = {
    "broadcast": lambda x, k: x + x[:, :k],
    "product": lambda x, k: x @ x[:k],
    "gather": lambda x, k: tf.gather(x, [0, 2 * k]),
    "gather one": lambda x, k: tf.gather(x, -k),
    "row": lambda x, k: x[2 * k],
    "slice": lambda x, k: tf.slice(x, [k, 0], [k, 1]),
    "division": lambda x, k: tf.cast(tf.cast(x, tf.int32) // (k - 3), tf.float32),
    "axis": lambda x, k: tf.reduce_sum(x, k),
    "reshape": lambda x, k: tf.reshape(x, [k, -1]),
    "concat": lambda x, k: tf.concat([x, x[:, :k]], 0),
    "pad": lambda x, k: tf.pad(x, [[0, -k], [0, 0]]),
    "label": lambda x, k: tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1, 2, 2 * k], x),
    "scatter": lambda x, k: tf.tensor_scatter_nd_add(x, [[k, 2 * k]], [1.0]),
    "scatter_nd": lambda x, k: tf.scatter_nd([[k + 1]], x[:1], [4, 4]),
    "gather_nd": lambda x, k: tf.gather_nd(x, [[0, k + 1]]),
    "batched gather": lambda x, k: tf.gather(x, [k + 1, 0, 0, 0], batch_dims=1),
    "segment": lambda x, k: tf.math.unsorted_segment_sum(x, [0, 1, 2, k], 3),
    "cumsum": lambda x, k: tf.cumsum(x, k),
    "band": lambda x, k: tf.linalg.band_part(x, k + 2, 0),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input_raises_tensorflows_error(name):
    body = lambda x, k: [tf.tanh(BAD_INPUTS[name](x * 2, k))]
    with pytest.raises(tf.errors.InvalidArgumentError):
        in_loop(body, [tf.float32])([tf.ones([4, 4])], [tf.constant(3)], tf.constant(3))


@pytest.mark.parametrize("instructions", ["avx2", "baseline"])
def test_narrower_instruction_sets(instructions):
    rerun_with(
        instructions, __file__, "edge_values or (transposition and right) or shape2 or shape4"
    )
