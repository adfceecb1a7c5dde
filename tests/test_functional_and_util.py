"""`sluice.functional` and `sluice.util`."""

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from support import assert_same, eagerly, traced
from tf_sluice import functional, util

SCALAR = tf.TensorSpec([])


def concrete(function, *specs):
    return tf.function(function, autograph=False).get_concrete_function(*specs)


@pytest.mark.parametrize("call", [eagerly, traced])
def test_if_follows_the_truth_of_any_tensor(call):
    double, negate = concrete(lambda x: 2 * x, SCALAR), concrete(lambda x: -x, SCALAR)
    for value, want in [(3, 10), (0, -5), (0.5, 10), ("a", 10), ("", -5), ([0], 10), ([], -5)]:
        assert call(lambda c: functional.If(c, [5.0], double, negate), tf.constant(value)) == want


@pytest.mark.parametrize("call", [eagerly, traced])
def test_composite_results_are_repacked(call):
    def rows(lengths):
        build = lambda x: {"rows": tf.RaggedTensor.from_row_lengths(x, lengths)}
        return concrete(build, tf.TensorSpec([3]))

    x, branches = tf.constant([1.0, 2.0, 3.0]), [rows([1, 2]), rows([3, 0])]
    picked = call(lambda p: functional.If(p, [x], *branches), tf.constant(True))
    assert picked["rows"].to_list() == [[1.0], [2.0, 3.0]]
    picked = call(lambda k: functional.Case(k, [x], branches), tf.constant(7))
    assert picked["rows"].to_list() == [[1.0, 2.0, 3.0], []]


@pytest.mark.parametrize("call", [eagerly, traced])
def test_while_with_captures_is_differentiable(call):
    rate = tf.Variable(3.0)
    specs = (tf.TensorSpec([], tf.int32), SCALAR)
    test, body = concrete(lambda n, y: n, *specs), concrete(lambda n, y: (n - 1, y * rate), *specs)

    def program(x):
        with tf.GradientTape() as tape:
            y = functional.While([4, x], test, body)[1]
        return y, tape.gradient(y, rate)

    assert_same(call(program, tf.constant(2.0)), (np.float32(162), np.float32(216)))


def test_wrong_input_types_are_named():
    double = concrete(lambda x: 2 * x, SCALAR)
    with pytest.raises(TypeError, match=r"float32.*int32"):
        functional.If(True, [1], double, double)


def test_knows_which_graph_is_being_traced():
    seen = []

    def note():
        graph = tf.compat.v1.get_default_graph()
        seen.append((type(graph), util.in_defun(), util.in_while_loop_defun(graph)))
        return tf.constant(False)

    def program():
        sluice.while_loop(lambda p: note(), lambda p: sluice.cond(note(), note, lambda: p), [True])

    concrete(program)
    with tf.Graph().as_default():
        program()
    kinds = [util.WhileCondFuncGraph, util.WhileBodyFuncGraph, util.CondBranchFuncGraph]
    in_loop = [True, True, False]
    assert seen == [(k, inside, w) for inside in (True, False) for k, w in zip(kinds, in_loop)]
    assert not util.in_defun()
    assert not util.output_all_intermediates()


def test_builds_and_reads_back_an_op():
    def branch(x, scale):
        graph = util.CondBranchFuncGraph(util.unique_fn_name("my/scope/", "branch"))
        with graph.as_default():
            graph.outputs = [x * scale]
        return tf.compat.v1.NameAttrList(name=util.create_new_tf_function(graph))

    def program(p, x):
        with tf.control_dependencies([x]), util.clear_control_inputs():
            assert not tf.constant(0).op.control_inputs
        graph, value = tf.compat.v1.get_default_graph(), tf.compat.v1.AttrValue
        floats = value(list={"type": [tf.float32.as_datatype_enum]})
        attrs = {"then_branch": value(func=branch(x, 2)), "else_branch": value(func=branch(x, 3))}
        attrs |= {"Tcond": value(type=tf.bool.as_datatype_enum), "Tin": floats, "Tout": floats}
        op, outputs = util.get_op_and_outputs(
            graph.create_op("SluiceIf", [p, x], attrs=attrs).outputs
        )
        util.maybe_set_lowering_attr(op)
        util.maybe_propagate_compile_time_consts_in_xla(op)
        assert not any(name.startswith("_") for name in op.node_def.attr)
        name = op.get_attr("then_branch").name
        assert name.startswith("my_scope_branch")
        assert util.unique_grad_fn_name(name) != util.unique_grad_fn_name(name)
        assert util.get_func_graph(op, [x.shape], name).outputs[0].shape == [2]
        with pytest.raises(KeyError, match="missing"):
            util.get_func_graph(op, [], "missing")
        return outputs[0], tf.gradients(outputs[0], x)[0]

    result = traced(program, tf.constant(False), tf.constant([1.0, 2.0]))
    assert_same(result, (np.float32([3, 6]), np.float32([3, 3])))


def test_marks_stock_ops_for_lowering_or_for_xla():
    def attrs(p):
        branch = concrete(lambda: 1.0)
        result = tf.raw_ops.If(
            cond=p, input=[], Tout=[tf.float32], then_branch=branch, else_branch=branch
        )
        op = util.get_op_and_outputs(result)[0]
        util.maybe_set_lowering_attr(op)
        util.maybe_propagate_compile_time_consts_in_xla(op)
        seen.append({name for name in op.node_def.attr if name.startswith("_")})

    seen = []
    for jit_compile in (False, True):
        tf.function(attrs, jit_compile=jit_compile).get_concrete_function(tf.constant(True))
    assert seen == [{"_lower_using_switch_merge"}, {"_xla_propagate_compile_time_consts"}]


def test_resources_are_followed_through_calls_and_constructs():
    swap = tf.function(lambda a, b: (b, a))

    def program(p, a, b):
        b, a = swap(a, tf.identity(b))
        b = sluice.cond(p, lambda: b, lambda: tf.identity(b))
        b = tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h), (0, b))[1]
        made = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[])
        return a, b, made, sluice.cond(p, lambda: a, lambda: b)

    handle = tf.TensorSpec([], tf.resource)
    function = concrete(program, tf.TensorSpec([], tf.bool), handle, handle)
    definition = function.function_def

    def source(output):
        return util.resource_input_index(
            definition.ret[definition.signature.output_arg[output].name],
            [argument.name for argument in definition.signature.input_arg],
            {node.name: node for node in definition.node_def},
            function.graph._functions,
        )

    assert (source(0), source(1)) == (1, 2)
    with pytest.raises(ValueError, match="VarHandleOp"):
        source(2)
    with pytest.raises(ValueError, match="different resources"):
        source(3)


def test_wraps_an_op_only_for_higher_order_tapes():
    wrapped = []

    def make_op(inputs):
        graph = tf.compat.v1.get_default_graph()
        wrapped.append(util.graph_wrapped_for_higher_order_tape_gradients(graph))
        return inputs[0] ** 3

    def program(x):
        util.run_as_function_for_tape_gradients(make_op, [x])
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = util.run_as_function_for_tape_gradients(make_op, [x])
            slope = inner.gradient(y, x)
        return outer.gradient(slope, x)

    assert traced(program, tf.constant(2.0)) == 12
    assert wrapped == [False, True]


def test_a_loop_without_a_counter_is_batched():
    specs = [tf.TensorSpec([])]
    is_small = tf.function(lambda x: x < 10).get_concrete_function(*specs)
    double = tf.function(lambda x: [2 * x]).get_concrete_function(*specs)
    grow = lambda x: sluice.functional.While([x], is_small, double)[0]
    found = tf.function(lambda xs: tf.vectorized_map(grow, xs))(tf.constant([1.0, 3.0, 11.0]))
    assert found.numpy().tolist() == [16, 12, 11]


def test_second_derivative_of_a_loop_whose_counter_has_no_shape():
    """Each gradient must find what the last made the loop keep, or TensorFlow asks forever."""
    specs = [tf.TensorSpec(None, tf.int32), tf.TensorSpec([])]
    test = tf.function(lambda i, y: i < 3).get_concrete_function(*specs)
    body = tf.function(lambda i, y: [i + 1, y * y]).get_concrete_function(*specs)
    power = tf.function(lambda x: tf.raw_ops.While(input=[0, x], cond=test, body=body)[1])
    x = tf.constant(1.0)
    with sluice.enable(), tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = power(x)
        slope = inner.gradient(y, x)
    assert outer.gradient(slope, x) == 8 * 7
