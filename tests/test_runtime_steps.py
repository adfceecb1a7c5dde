"""Each native step against the kernel that it stands in for, on edge values and on errors."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from runtime_support import adopted, kernel_runs, recording, repeat
from support import assert_same

ops = tf.raw_ops


def planned(function, *examples):
    """`function` as the taken branch of a conditional, with no shape known when it is traced."""
    specs = [tf.TensorSpec(None, tf.convert_to_tensor(e).dtype) for e in examples]

    def conditional(taken, *arguments):
        branch = lambda: function(*arguments)
        return tf.cond(taken, branch, branch)

    call = adopted(conditional, input_signature=[tf.TensorSpec([], tf.bool), *specs])
    return lambda *arguments: call(True, *arguments)


def outcome(function, arguments):
    try:
        return function(*map(tf.convert_to_tensor, arguments))
    except tf.errors.OpError as error:
        return type(error)


def check(function, *argument_lists, on_kernels=()):
    """The first arguments must run natively; all must give what the kernels give."""
    ours = planned(function, *argument_lists[0])
    for index, arguments in enumerate(argument_lists):
        with recording() as records:
            got = outcome(ours, arguments)
        want = outcome(function, arguments)
        if isinstance(want, type):
            assert got is want, arguments
        else:
            assert_same(got, want, 1e-6)
        if index == 0:
            assert records and set(kernel_runs(records)) == set(on_kernels)


def apply_all(unary, binary):
    def function(x, y):
        results = {name: getattr(ops, name)(x=x) for name in unary.split()}
        return results | {name: getattr(ops, name)(x=x, y=y) for name in binary.split()}

    return function


def pairs(dtype, values):
    return list(itertools.product(np.array(values, dtype), repeat=2))


ORDERED = "AddV2 Sub Mul Maximum Minimum Equal NotEqual Less LessEqual Greater GreaterEqual"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_scalars(dtype):
    function = apply_all(
        "Neg Abs Sign Square Reciprocal Sqrt Rsqrt Exp Expm1 Log Log1p Sin Cos Tan Atan Tanh "
        "Sigmoid Floor Ceil Rint Round IsNan IsInf IsFinite",
        f"{ORDERED} RealDiv DivNoNan MulNoNan FloorDiv FloorMod Pow SquaredDifference Atan2",
    )
    check(function, *pairs(dtype, [2.5, -3.5, 0, -0.0, 2, 200, np.inf, -np.inf, np.nan]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8, np.uint32, np.uint64])
def test_integer_scalars(dtype):
    limits = np.iinfo(dtype)
    values = [7, 2, 0, 70, limits.max] + ([-1, -7, limits.min] if limits.min else [])
    unary = "Invert Neg Abs Sign Square" if limits.min else "Invert"
    bitwise = "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"
    check(apply_all(unary, f"{ORDERED} {bitwise}"), *pairs(dtype, values))
    # The kernels trap on the one quotient that overflows.
    divisible = [(x, y) for x, y in pairs(dtype, values) if (x, y) != (limits.min, -1)]
    check(apply_all("", "FloorDiv FloorMod TruncateDiv"), *divisible)


def test_integer_power():
    check(apply_all("", "Pow"), *pairs(np.int32, [3, 0, -2, 41]))


def test_casts_and_selects():
    dtypes = [tf.float32, tf.int32, tf.int64, tf.bool]
    casts = lambda x: [tf.cast(tf.cast(x, a), b) for a in dtypes for b in dtypes]
    check(casts, *[[np.float64(x)] for x in (2.7, -2.7, 0, 1e12, np.nan)])
    choose = lambda c, x, y: (tf.where(c, x, y), tf.add_n([x, y, x]), tf.where(c, "a", "b"))
    check(choose, (True, 1.0, 2.0), (False, 1.0, 2.0), (True, [1.0, 2.0], [3.0, 4.0]))


def test_scalar_steps_decline_tensors():
    check(apply_all("Neg", "AddV2 Less"), (1, 2), ([1, 2], 3), ([1, 2], [1, 2, 3]), (4, 5))


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_shapes():
    def describe(x):
        return tf.shape(x), tf.shape_n([x, x], tf.int64), tf.size(x), tf.rank(x), tf.zeros_like(x)

    check(describe, [numbers(3, 4)], [numbers(0, 2)], [1.0], [numbers(1, 2, 1, 2, 1, 2, 3)])


def test_reshapes():
    x = numbers(3, 1, 4)
    wanted = [[4, 3], [-1, 2], [-1, -1], [5, -1], [0, -1], [-2, -6], [2] * 2 + [1] * 5 + [3]]
    check(tf.reshape, *[(x, shape) for shape in wanted], (numbers(0, 4), [0, -1]))
    check(tf.expand_dims, *[(x, axis) for axis in (0, 3, -1, -4, 4, -5)])
    check(tf.squeeze, [x], [numbers(1, 1)])
    check(lambda x: tf.squeeze(x, -2), [x], [numbers(3, 4)], [numbers(3)])
    check(lambda x: ops.EnsureShape(input=x, shape=[3, None]), [x[:, 0]], [x], [numbers(4, 3)])


def test_tensors_from_shapes():
    check(tf.fill, ([3, 5], 2.5), ([0], 1.0), ([-1], 1.0), ([2], [1.0, 2.0]), ([600, 600], 3.0))
    check(tf.range, (2, 20, 3), (5, 5, 1), (5, 0, -2), (5, 0, 1), (0, 5, 0))
    check(tf.where, [[False, True, True, False]], [[False]], [[[True], [False]]])


def test_gradient_shapes():
    shapes = [np.int32(s) for s in ([2, 3], [3], [], [1], [1, 1], [1, 3], [2, 1], [0, 3], [4])]
    broadcast = lambda x, y: tuple(ops.BroadcastGradientArgs(s0=x, s1=y))
    check(broadcast, *itertools.product(shapes, repeat=2))
    offsets = lambda axis, x, y: ops.ConcatOffset(concat_dim=axis, shape=[x, y, x])
    check(offsets, (1, [2, 3], [2, 4]), (-2, [2, 3], [5, 3]), (0, [2, 3], [2, 4]), (2, [1], [1]))


def test_strings():
    def function(x, y):
        joined = tf.strings.join([x + y, x, y], ", ")
        return joined, x, x == y, x != y, tf.strings.length(joined)

    check(function, ("ab", "ab"), ("long " * 20, ""), ("", "\0"), (["a", "b"], "c"))
    spans = itertools.product((1, 0, 5, 6, -1, -5, -6), (2, 0, 9, -1))
    check(tf.strings.substr, *[("hello", *span) for span in spans], ("", 0, 1))
    check(tf.as_string, [-(2**31)], [0], [[1, 2]])


def test_a_string_grown_in_place_leaves_its_earlier_values_alone():
    def function(start):
        grow = lambda i, text, earlier: (text + "x" * 30, tf.where(i == 2, text, earlier))
        return start, repeat(6, grow, start, start)

    assert_same(adopted(function)(tf.constant("y" * 40)), function(tf.constant("y" * 40)))


def test_lists():
    def write_and_read(written, read, item):
        empty = ops.TensorListReserve(element_shape=[2], num_elements=3, element_dtype=tf.float32)
        filled = ops.TensorListSetItem(input_handle=empty, index=written, item=item)
        return ops.TensorListLength(input_handle=filled), ops.TensorListGetItem(
            input_handle=filled, index=read, element_shape=[2], element_dtype=tf.float32
        )

    item = [1.0, 2.0]
    indices = [(1, 1), (1, 2), (3, 0), (0, 3)]
    cases = [(*pair, item) for pair in indices] + [(0, 0, [1.0])]
    check(write_and_read, *cases, on_kernels=["TensorListSetItem"])

    def push_and_pop(limit, item):
        stack = ops.EmptyTensorList(
            element_shape=-1, max_num_elements=limit, element_dtype=tf.float32
        )
        for factor in (2.0, 3.0):
            stack = ops.TensorListPushBack(input_handle=stack, tensor=item * factor)
        return ops.TensorListPopBack(
            input_handle=stack, element_shape=-1, element_dtype=tf.float32
        )[1]

    check(push_and_pop, (-1, 1.0), (2, numbers(5, 5)), (1, 1.0), on_kernels=["EmptyTensorList"])


def test_a_shared_list_is_not_updated_in_place():
    def function():
        first = tf.TensorArray(tf.int32, 4, clear_after_read=False).unstack([0, 0, 0, 0])
        step = lambda i, new, _: (i + 1, new.write(i, i + 1), new)
        _, new, old = tf.while_loop(lambda i, *_: i < 4, step, (0, first, first))
        return first.stack(), old.stack(), new.stack()

    assert_same(adopted(function)(), tuple(np.int32([[0, 0, 0, 0], [1, 2, 3, 0], [1, 2, 3, 4]])))


@pytest.mark.parametrize("width", [3, 320])
@pytest.mark.parametrize("order", [range(6), range(5, -1, -1), [0, 1, 2, 1, 0, 3, 5, 4], [0, 1, 2]])
def test_lists_filled_in_any_order(width, order):
    def fill(xs):
        source = tf.TensorArray(tf.float32, 6, clear_after_read=False).unstack(xs)

        def step(i, rows, fork, first):
            position = tf.constant(list(order))[i]
            item = source.read(position) + tf.cast(i, tf.float32)
            written = rows.write(position, item)
            first = tf.cond(i < 1, lambda: written.read(position), lambda: first)
            return i + 1, written, rows.write(position, -item), first

        empty = tf.TensorArray(tf.float32, 6, element_shape=[width])
        state = 0, empty, empty, xs[0]
        _, rows, fork, first = tf.while_loop(lambda i, *_: i < len(order), step, state)
        return rows.stack() * 2, rows.stack(), fork.stack(), first, source.stack() + 1, xs

    want = tf.function(fill, autograph=False)(numbers(6, width))
    assert_same(adopted(fill)(tf.constant(numbers(6, width))), want)
    assert_same(planned(fill, numbers(6, width))(numbers(6, width)), want)


@pytest.mark.parametrize("shape", [(), (40,)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_variable_updates_leave_earlier_reads_alone(shape, dtype):
    def run(call):
        variable = tf.Variable(np.ones(shape, dtype))
        outside = variable.read_value()

        def step(i, total):
            before = variable.read_value()
            variable.assign_add(before * 2)
            variable.assign_sub(tf.ones_like(before))
            middle = variable.read_value()
            variable.assign(middle + 1)
            return total + before * middle

        return call(lambda: repeat(5, step, outside))(), outside, variable.read_value()

    assert_same(run(adopted), run(lambda function: function))


def test_reads_between_sparse_updates():
    def run(call):
        variable = tf.Variable(numbers(20))

        def step(i, total):
            before = variable.read_value()
            variable.scatter_nd_add([[i]], [10.0])
            return total + before * variable

        return call(lambda: repeat(5, step, tf.zeros(20)))()

    assert_same(run(adopted), run(lambda function: function))


def test_gather_and_lookup():
    rows = tf.Variable(numbers(4, 10))
    check(rows.sparse_read, [2], [[[0, 3], [1, 1]]], [4], [-1], [np.int32([])])
    words = tf.lookup.KeyValueTensorInitializer(["a", "b"], [3, 4])
    table = tf.lookup.StaticHashTable(words, -1)
    check(table.lookup, ["b"], ["c"], [["a", "z"] * 10])
    names = tf.lookup.KeyValueTensorInitializer(np.int64([1]), ["one"])
    check(tf.lookup.StaticHashTable(names, "?").lookup, [np.int64(1)], [np.int64([1, 2])])


LIST_EDITS = st.tuples(
    st.sampled_from(["set", "set", "set", "set_scaled", "get", "stack", "fork", "gather", "push"]),
    st.integers(0, 3),
)


@settings(max_examples=40)
@given(
    st.sampled_from(["reserve", "unstack"]),
    st.sampled_from([1, 5, 16, 100]),
    st.sampled_from([[], [0, 1], [3, 2], [0, 1, 2, 3]]),
    st.lists(LIST_EDITS, max_size=6),
)
def test_no_edit_of_a_list_shows_in_what_was_read_before(origin, width, filled, edits):
    def function(rows):
        read = {"element_shape": [width], "element_dtype": tf.float32}
        if origin == "reserve":
            items = ops.TensorListReserve(num_elements=tf.shape(rows)[0], **read)
        else:
            items = ops.TensorListFromTensor(tensor=rows + 1, element_shape=[width])
        seen, forks = [], []
        for k, (edit, index) in enumerate([*(("set", i) for i in filled), *edits]):
            if edit in ("set", "set_scaled"):
                item = rows[index] - k if edit == "set" else 2 * (seen or [rows])[-1][0]
                items = ops.TensorListSetItem(input_handle=items, index=index, item=item)
            elif edit == "get":
                seen.append(ops.TensorListGetItem(input_handle=items, index=index, **read)[None])
            elif edit == "stack":
                seen.append(ops.TensorListStack(input_handle=items, **read))
            elif edit == "gather":
                seen.append(ops.TensorListGather(input_handle=items, indices=[index], **read))
            elif edit == "push":
                items = ops.TensorListPushBack(input_handle=items, tensor=rows[index])
            else:
                forks.append(ops.TensorListSetItem(input_handle=items, index=index, item=rows[0]))
        return seen, [ops.TensorListStack(input_handle=h, **read) for h in (*forks, items)]

    rows = tf.reshape(tf.range(4.0 * width), [4, width])
    assert_same(planned(function, rows)(rows), function(rows))
