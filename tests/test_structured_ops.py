"""Convolutions, diagonals, indexing and sums of products against TensorFlow's own kernels."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numerics_support import check, numbers, rerun_with

raw = tf.raw_ops
PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))
MARGINS = st.lists(st.integers(0, 3), min_size=4, max_size=4)


@settings(max_examples=60)
@given(
    st.sampled_from([(1, 7, 5), (3, 4, 9), (2, 32, 24)]),
    st.sampled_from([(1, 1), (1, 3), (2, 1), (3, 2), (16, 1), (5, 70)]),
    PAIRS,
    st.one_of(st.just((1, 1)), PAIRS),
    st.sampled_from([(1, 1), (1, 1), (1, 1), (2, 3)]),
    st.one_of(st.sampled_from(["SAME", "VALID"]), MARGINS),
    st.booleans(),
    st.sampled_from([np.float32, np.float64]),
)
def test_convolutions(image, channels, taps, strides, dilations, padding, is_depthwise, dtype):
    assume(dilations == (1, 1) or (strides == (1, 1) and image[1] == 32 and not is_depthwise))
    assume(not is_depthwise or (strides[0] == strides[1] and channels[1] < 4))
    options = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1], "padding": padding}
    if not isinstance(padding, str):
        options |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, *padding, 0, 0]}
    name = "DepthwiseConv2dNative" if is_depthwise else "Conv2D"

    def body(x, w):
        y = getattr(raw, name)(input=x, filter=w, **options)
        results = [y]
        back = {"out_backprop": tf.sign(y + 1), **options}
        if dilations == (1, 1):
            op = getattr(raw, f"{name}BackpropFilter")
            results.append(op(input=x, filter_sizes=w.shape, **back))
        if dilations == strides == (1, 1):
            op = getattr(raw, f"{name}BackpropInput")
            results.append(op(input_sizes=x.shape, filter=w, **back))
        return results

    x, w = numbers(*image, channels[0], dtype=dtype), numbers(*taps, *channels, dtype=dtype)
    check(body, [x], [w]) if taps[0] % 2 else check(body, [x, w])


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (2, 5, 5), (130, 130), (4, 7), (3, 9, 2)])
def test_diagonals_and_bands(shape):
    def body(x):
        diagonal = tf.linalg.diag_part(x)
        results = [diagonal, tf.linalg.diag_part(tf.linalg.matrix_transpose(x)) + 1]
        results += [tf.linalg.diag(diagonal), tf.linalg.diag(diagonal, padding_value=7)]
        results += [tf.linalg.band_part(x, *k) for k in itertools.product([-1, 0, 1], repeat=2)]
        return results + ([tf.linalg.set_diag(x, -diagonal)] if shape[-1] == shape[-2] else [])

    x = numbers(*shape)
    x.flat[-2:] = np.nan
    check(body, [x])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("shape", [(6,), (6, 20), (6, 3, 11)])
def test_indexing_and_running_totals(shape, dtype):
    def body(x, rows):
        pairs = tf.stack([rows, rows % 3], 1)[:, : len(shape)]
        results = [
            tf.gather_nd(x, pairs),
            tf.gather_nd(x, pairs[0]),
            tf.gather_nd(x, rows[None, :, None]),
            tf.scatter_nd(rows[:, None], x, [8, *shape[1:]]),
            tf.scatter_nd(pairs, tf.gather_nd(x, pairs), shape),
            tf.math.unsorted_segment_sum(x, rows - 1, 7),
            tf.math.unsorted_segment_sum(x, rows[0], 6),
            tf.math.unsorted_segment_sum(x, tf.cast(tf.abs(x), tf.int64), 5),
        ]
        if len(shape) > 1:
            results.append(tf.gather(x, rows % 3, batch_dims=1))
            results.append(tf.gather(x, tf.cast(pairs % 3, tf.int64), axis=1, batch_dims=1))
        if len(shape) > 2:
            results.append(tf.gather(x, tf.cast(x[..., :4] + 4, tf.int32), axis=-1, batch_dims=2))
        flags = [False, True]
        for axis, exclusive, reverse in itertools.product(range(-1, len(shape)), flags, flags):
            results += [op(x, axis, exclusive, reverse) for op in (tf.cumsum, tf.math.cumprod)]
        return results

    check(body, [numbers(*shape, dtype=dtype), np.int32([5, 0, 0, 2, 5, 3])])


@pytest.mark.parametrize("shape", [(20, 9, 40), (1, 300, 17), (200, 8, 200)])
def test_sums_of_a_matrix_times_a_repeated_vector(shape):
    def body(last, middle, leading, matrix):
        shared = matrix * last
        return [
            tf.reduce_sum(last * matrix, 2),
            tf.reduce_mean(matrix * middle[:, None], 1),
            tf.reduce_sum(matrix * leading[:, :, None], 1),
            tf.reduce_sum(matrix * leading[:, :, None], [0, 1]),
            tf.reduce_sum(matrix[:1] * leading[:, :, None], 1),
            tf.reduce_sum(tf.transpose(matrix[0]) * middle, 1),
            tf.reduce_sum(-matrix * last),
            tf.reduce_sum(shared + 1, 2),
            tf.reduce_sum(shared, -1, keepdims=True) + shared,
        ]

    vectors = [numbers(shape[2]), numbers(shape[1]), numbers(*shape[:2])]
    check(body, vectors, [numbers(*shape)])
    check(body, [*vectors, numbers(*shape)])


@pytest.mark.parametrize("shape", [(40,), (9000,), (16, 16), (70, 130), (1, 17, 33), (24, 24, 24)])
def test_gradients_of_a_stencil(shape):
    def body(u, weights):
        margins = [min(2, size - 1) for size in shape]
        corners = itertools.product(*(range(margin + 1) for margin in margins))
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(u)
            windows = [
                u[tuple(slice(k, k + size - m) for k, size, m in zip(corner, shape, margins))]
                for corner in corners
            ]
            total = sum(windows[::2]) - 3 * windows[1]
        inner = weights[tuple(slice(margin, None) for margin in margins)] + total
        return [tape.gradient(y, u, inner) for y in (total, windows[0], windows[-1])]

    check(body, [numbers(*shape), -numbers(*shape)])


def test_a_narrower_instruction_set():
    rerun_with("avx2", __file__, "not narrower")
