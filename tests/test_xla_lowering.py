"""The XLA kernels against eager TensorFlow, inside a compiled function and compiling themselves."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from xla_support import (
    assert_same,
    everywhere,
    grad,
    inside_only,
    outside_only,
    renamed,
    repeat,
    self_compiling,
)

raw = tf.raw_ops
both_ways = pytest.mark.parametrize("how", [everywhere, self_compiling])
ROWS = tf.constant([[1.0, 2.0], [0.5, -1.0], [3.0, 0.25]])
ANY_ROWS = tf.TensorSpec([None, None])
YES, NO = tf.constant(True), tf.constant(False)


def scan(x):
    return tf.scan(lambda a, row: tf.sin(a) * row + 0 * tf.stop_gradient(a), x)


def nested(x):
    inner = lambda i, y: tf.cond(i % 2 == 0, lambda: y * x, lambda: tf.sin(y))
    outer = lambda _, y: repeat(3, inner, y, maximum_iterations=3)
    return repeat(2, outer, x, maximum_iterations=2)


def loop_in_branch(x):
    return tf.cond(x[0, 0] > 0, lambda: scan(x)[-1], lambda: x[1])


def shapes_flow_in(x):
    shape, axis = tf.shape(x), tf.rank(x) - 1
    branch = lambda y: tf.reshape(tf.cumsum(y, axis), shape)
    step = lambda i, y: tf.cond(i > 0, lambda: branch(y), lambda: y + tf.ones(shape))
    return repeat(3, step, x)


def shapes_flow_out(x):
    size = tf.cond(x[0, 0] > 0, lambda: tf.size(x), lambda: tf.reduce_prod(tf.shape(x)))
    _, y, size = tf.while_loop(lambda i, *_: i < 2, lambda i, y, n: (i + 1, y * x, n), (0, x, size))
    return tf.reshape(y, [size])


def index_with_range(x):
    wide = tf.concat([x, x * x], 1)
    return repeat(3, lambda i, y: y * wide[-i, 1:-1], x[0], maximum_iterations=3)


def dynamic_sizes(x):
    positive = tf.boolean_mask(x[:, 1], x[:, 1] > 0)
    either = tf.cond(x[0, 0] > 0, lambda: positive, lambda: x[0])
    invariants = (tf.TensorShape([]), tf.TensorShape([None]))
    step = lambda _, y: tf.boolean_mask(y, y > 0.3) * 2
    return either, repeat(2, step, x[:, 1], shape_invariants=invariants)


def bounded_size(x):
    count = tf.minimum(tf.cast(tf.abs(x[0, 1]), tf.int32), 5)
    return repeat(2, lambda _, total: total + tf.reduce_sum(tf.ones([count])), 0.0)


PROGRAMS = [
    scan,
    grad(scan),
    grad(nested),
    grad(loop_in_branch),
    shapes_flow_in,
    shapes_flow_out,
    grad(index_with_range),
    bounded_size,
]


@both_ways
@pytest.mark.parametrize("program", PROGRAMS)
def test_agrees_with_eager(program, how):
    compiled = renamed(program, how, signature=[tf.TensorSpec([None, 2])])
    for x in (ROWS, -ROWS):
        assert_same(compiled(x), program(x))


def test_bounded_dynamic_shapes():
    compiled = renamed(dynamic_sizes, signature=[tf.TensorSpec([None, 2])])
    for x in (ROWS, -ROWS):
        assert_same(compiled(x), dynamic_sizes(x))


@pytest.mark.parametrize("how", [inside_only, outside_only])
@pytest.mark.parametrize("program", [grad(nested), shapes_flow_in])
def test_nests_with_stock_ops(program, how):
    assert_same(renamed(program, how, signature=[tf.TensorSpec([None, 2])])(ROWS), program(ROWS))


@both_ways
def test_arguments_can_be_compile_time_constants(how):
    def program(x, axis):
        step = lambda i, y: tf.cond(i > 0, lambda: tf.reverse(y, [axis]), lambda: y * x)
        return repeat(2, step, x)

    compiled = renamed(program, how)
    for axis in (tf.constant(0), tf.constant(1)):
        assert_same(compiled(ROWS, axis), program(ROWS, axis))


def test_trip_count_and_data_are_not_compiled_in():
    def program(x, n):
        step = lambda i, y: y + x[n - 1 - i] * x[n - 1, :1] + tf.slice(x, [n - 1, 0], [1, 1])[0]
        y = repeat(n, step, x[0], maximum_iterations=n)
        y = repeat(2, lambda _, y: y + x[tf.cast(x[0, 0], tf.int32)], y)
        return tf.reshape(y, tf.cond(x[0, 0] > 0, lambda: tf.shape(y), lambda: tf.shape(x[0])))

    compiled = renamed(program, signature=[tf.TensorSpec([None, None]), tf.TensorSpec([], "int32")])
    assert_same(compiled(ROWS, 2), program(ROWS, 2))
    assert_same(compiled(-ROWS, 3), program(-ROWS, 3))
    # XLA refuses a constant index that is out of range, and clamps one that it does not know.
    assert compiled(ROWS * 9, 9).shape == [2]


def test_case_sends_other_indices_to_the_last_branch():
    program = lambda k, x: tf.switch_case(k, [lambda: x + 1, lambda: x * 3], lambda: -x)
    compiled = renamed(program)
    got = [compiled(tf.constant(k), tf.constant(2.0)) for k in (0, 1, 2, 9, -1)]
    assert_same(got, [3.0, 6.0, -2.0, -2.0, -2.0])


def test_a_constant_predicate_may_choose_between_shapes():
    program = lambda x: tf.cond(tf.shape(x)[0] > 2, lambda: x[:2], lambda: tf.concat([x, x], 1))
    compiled = renamed(program, signature=[ANY_ROWS])
    for x in (ROWS, ROWS[:1]):
        assert_same(compiled(x), program(x))


@both_ways
def test_variables_read_or_written_in_one_branch(how):
    read, written = tf.Variable(2.0), tf.Variable(1.0)

    def step(i, total):
        return total + tf.cond(i % 2 == 0, lambda: written.assign_add(3.0), lambda: read * 10)

    assert_same(renamed(lambda n: repeat(n, step, 0.0), how)(tf.constant(3)), 4.0 + 20.0 + 7.0)
    assert_same([read.numpy(), written.numpy()], [2.0, 7.0])


@both_ways
def test_a_condition_may_write(how):
    tests = tf.Variable(0)
    loop = lambda x: tf.while_loop(lambda _: tests.assign_add(1) < 4, lambda y: [y * 2], [x])
    assert_same(renamed(loop, how)(tf.constant(1.0)), [8.0])
    assert tests.numpy() == 4


def test_a_variable_can_give_a_shape():
    size = tf.Variable(2)
    compiled = renamed(lambda x: repeat(2, lambda _, y: y + tf.reduce_sum(tf.ones([size])), x))
    assert_same(compiled(tf.constant(0.0)), 4.0)
    size.assign(5)
    assert_same(compiled(tf.constant(0.0)), 10.0)


@both_ways
def test_uninitialised_variables(how):
    handle = raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name=f"unset_{how.__name__}")
    read = lambda: raw.ReadVariableOp(resource=handle, dtype=tf.float32)

    def assign(value):
        raw.AssignVariableOp(resource=handle, value=value)
        return value

    with pytest.raises(tf.errors.OpError, match="uninitialized"):
        renamed(lambda p: tf.cond(p, read, lambda: 0.0), how)(YES)
    with pytest.raises(tf.errors.FailedPreconditionError, match="only some branches"):
        renamed(lambda p: tf.cond(p, lambda: assign(1.0), lambda: 0.0), how)(YES)
    renamed(lambda p: tf.cond(p, lambda: assign(1.0), lambda: assign(2.0)), how)(NO)
    assert read().numpy() == 2.0


@both_ways
def test_zero_rows(how):
    signature = [ANY_ROWS if how is everywhere else tf.TensorSpec([None, 2])]
    compiled = renamed(lambda x: tf.map_fn(lambda row: row + 1, x), how, signature=signature)
    assert compiled(tf.zeros([0, 2])).shape == [0, 2]
    total = lambda x: repeat(tf.shape(x)[0], lambda i, s: s + x[i] + tf.gather(x, i), tf.ones([2]))
    assert_same(renamed(total, how, signature=[ANY_ROWS])(tf.zeros([0, 2])), np.ones(2))


def _fill_growing_array(n):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    return repeat(n, lambda i, a: a.write(a.size(), tf.cast(i, tf.float32)), array).stack()


def test_a_growing_array_never_comes_back_empty():
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot grow without a bound"):
        renamed(_fill_growing_array)(tf.constant(3))


def _growing(size=0):
    return tf.TensorArray(tf.float32, size, dynamic_size=True)


def _writes_around_the_loop(x):
    array = repeat(3, lambda i, a: a.write(i + 1, x[i] * 2), _growing().write(0, x[0]))
    return array.write(array.size(), x[1]).stack()


def _keeps_some_rows(x):
    keep = lambda i, a: tf.cond(x[i, 1] > 0, lambda: a.write(a.size(), x[i]), lambda: a)
    return repeat(3, keep, _growing()).stack()


def _flattens(x):
    row = lambda i, a: repeat(2, lambda j, a: a.write(2 * i + j, x[i, j]), a)
    return repeat(3, row, _growing()).stack()


def _stops_early(x):
    step = lambda i, y, a: (i + 1, y * 2, a.write(i, y))
    state = (0, tf.abs(x[0]), _growing(1))
    return tf.while_loop(lambda i, y, a: y[0] < 10, step, state, maximum_iterations=50)[2].stack()


@pytest.mark.parametrize(
    "program", [_writes_around_the_loop, _keeps_some_rows, _flattens, _stops_early]
)
def test_a_growing_array_keeps_its_writes_in_a_bounded_loop(program):
    compiled = renamed(program)
    for x in (ROWS, -ROWS):
        assert_same(compiled(x), program(x))


def test_a_growing_array_that_overflows_raises():
    compiled = renamed(lambda n: repeat(n, lambda i, a: a.write(i, 1.0), _growing(2)).stack())
    assert_same(compiled(tf.constant(2)), np.ones(2))
    with pytest.raises(tf.errors.OpError, match="grew beyond the room"):
        compiled(tf.constant(3))


def test_lists_grow_when_a_loop_compiles_itself():
    compiled = renamed(_fill_growing_array, self_compiling)
    for n in (3, 20, 1):
        assert_same(compiled(tf.constant(n)), np.arange(n))


@pytest.mark.parametrize("known_predicate", [False, True])
def test_placeholders_take_the_shape_of_the_other_branch(known_predicate):
    def defines(x):
        return x * 2, raw.TensorListFromTensor(tensor=x, element_shape=[-1])

    def lacks(x):
        fake = lambda dtype: tf.identity(raw.FakeParam(dtype=dtype, shape=tf.TensorShape(None)))
        return fake(tf.float32), fake(tf.variant)

    def program(p, x):
        branches = [tf.function(f).get_concrete_function(x) for f in (defines, lacks)]
        doubled, rows = raw.If(
            cond=NO if known_predicate else p,
            input=[x],
            Tout=[tf.float32, tf.variant],
            then_branch=branches[0],
            else_branch=branches[1],
        )
        return doubled, raw.TensorListStack(
            input_handle=rows, element_shape=[-1], element_dtype=tf.float32
        )

    compiled = renamed(program)
    assert [y.shape for y in compiled(NO, ROWS)] == [[3, 2], [3, 2]]
    if not known_predicate:
        assert_same(compiled(YES, ROWS), (ROWS * 2, ROWS))


def test_v1_tensor_arrays_their_gradients_and_stacks():
    def program(x):
        array, flow = raw.TensorArrayV3(size=3, dtype=tf.float32)
        stack = raw.StackV2(max_size=3, elem_type=tf.float32)

        def write(i, flow):
            flow = raw.TensorArrayWriteV3(handle=array, index=i, value=x[i], flow_in=flow)
            raw.StackPushV2(handle=stack, elem=x[i] * 2)
            gradient, _ = raw.TensorArrayGradV3(handle=array, flow_in=flow, source="loss")
            add = lambda: raw.TensorArrayWriteV3(handle=gradient, index=0, value=x[i], flow_in=flow)
            return tf.cond(i > 0, add, lambda: flow)

        flow = repeat(3, write, flow)
        gradient, _ = raw.TensorArrayGradV3(handle=array, flow_in=flow, source="loss")
        read = lambda h, i: raw.TensorArrayReadV3(handle=h, index=i, flow_in=flow, dtype=tf.float32)
        return read(array, 1), read(gradient, 0), raw.StackPopV2(handle=stack, elem_type=tf.float32)

    assert_same(renamed(program)(ROWS), (ROWS[1], ROWS[1] + ROWS[2], ROWS[2] * 2))


def test_tokens_pass_through_loops_and_branches():
    value = tf.compat.v1.AttrValue
    after_entry = {
        "_xla_token_input_nodes": value(list=value.ListValue(s=[b"_xla_token_arg_node"]))
    }
    compiled = renamed(nested, attrs=after_entry)
    assert "token[]" in compiled.experimental_get_compiler_ir(ROWS)("hlo")


@both_ways
@pytest.mark.parametrize(
    ("program", "message"),
    [
        (
            lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: x[:1]),
            r"f32\[3,2\] in one and f32\[1,2",
        ),
        (
            lambda x: repeat(2, lambda _, y: tf.concat([y, y], 0), x),
            r"f32\[3,2\] on entry and f32\[6,2\] after",
        ),
        (lambda x: tf.cond(x > 0, lambda: x, lambda: -x), r"must be a scalar, but it is bool\[3,2"),
        (
            lambda x: repeat(2, lambda _, y: tf.strings.to_number(tf.as_string(y)), x),
            "has no AsString kernel",
        ),
    ],
)
def test_errors_name_the_cause(program, message, how):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        renamed(program, how, signature=[tf.TensorSpec(None)])(ROWS)


LATE_IMPORT = """
import tensorflow as tf
tf.function(lambda x: x + 1, jit_compile=True)(tf.ones([]))
from xla_support import renamed, repeat
assert renamed(lambda x: repeat(3, lambda _, y: y * 2, x))(tf.ones([])) == 8

tf.config.optimizer.set_jit("autoclustering")
as_text = lambda _, y: tf.strings.to_number(tf.as_string(y + 1))
program = renamed(lambda x: tf.abs(repeat(3, as_text, -x * x - x)) * x + x, jit_compile=False)
assert [program(tf.ones([])) for _ in range(4)] == [2] * 4
"""


def test_import_after_xla_has_run_and_auto_clustering(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_cpu_global_jit --tf_xla_enable_lazy_compilation=0")
    subprocess.run([sys.executable, "-c", LATE_IMPORT], check=True)
