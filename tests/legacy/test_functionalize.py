"""`sluice.functionalize`, one kind of graph at a time."""

import pytest
import tensorflow as tf
import tf_sluice as sluice
from google.protobuf import text_format
from legacy.v1_graphs import (
    FEEDS,
    after,
    assert_same,
    build,
    bump,
    check,
    counter,
    nodes_of,
    ops_in,
    raw,
    read,
    repeat,
    run,
    session,
    switch,
    v1,
    wrapped,
)
from legacy.v1_programs import (
    complementary_comparisons,
    edge_across_frames,
    effect_before_a_dead_node,
    effect_in_one_result_of_a_cond,
    effect_in_one_result_of_a_loop,
    effect_in_predicate,
    exit_in_every_iteration,
    exit_side_ops,
    growing_variable,
    loop_over_a_switched_value,
    loop_with_two_ways_out,
    nest_of_conds,
    race,
    reference_variables,
    rnn_gradient_in_a_cond,
    state_shared_by_predicate_and_body,
    trigger_after_a_branch,
    unfed_input_of_another_result,
    variable_that_stops_early,
    variables_without_switch,
    varying_resource,
)
from tensorflow.python.framework import convert_to_constants

IFS, WHILES = ("If", "StatelessIf"), ("While", "StatelessWhile")


def test_shared_enter():
    graph_def, names = build(
        lambda x, p, q, n: v1.while_loop(
            lambda i, a, b: i < n, lambda i, a, b: (i + 1, a * 2, b + a), [0, x, x]
        )
    )
    next(node for node in graph_def.node if node.name == "while/Merge_2").input[0] = "while/Enter_1"
    check(graph_def, names)


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        exit_side_ops,
        variables_without_switch,
        loop_with_two_ways_out,
        state_shared_by_predicate_and_body,
        effect_in_predicate,
        loop_over_a_switched_value,
        complementary_comparisons,
        effect_in_one_result_of_a_cond,
        effect_in_one_result_of_a_loop,
        effect_before_a_dead_node,
        trigger_after_a_branch,
        unfed_input_of_another_result,
        reference_variables,
        varying_resource,
        growing_variable,
        rnn_gradient_in_a_cond,
    ],
)
def test_behaves_as_the_original(program, prune):
    graph_def, fetches = build(program)
    converted = check(graph_def, fetches, prune=prune)
    for op in ("AssignAddVariableOp", "AssignAdd", "ReadVariableOp", "StackPushV2"):
        assert ops_in(converted).count(op) <= ops_in(graph_def).count(op)


def test_switch_n_becomes_case():
    graph_def, _ = build(lambda x, p, q, n: x)
    text_format.Merge(
        """node { name: "s" op: "_SwitchN" input: ["x", "n"]
                  attr { key: "T" value { type: DT_FLOAT } }
                  attr { key: "num_outs" value { i: 3 } } }
           node { name: "a" op: "Neg" input: "s:0" attr { key: "T" value { type: DT_FLOAT } } }
           node { name: "b" op: "Exp" input: "s:1" attr { key: "T" value { type: DT_FLOAT } } }
           node { name: "m" op: "Merge" input: ["s:2", "a", "b"]
                  attr { key: "T" value { type: DT_FLOAT } } attr { key: "N" value { i: 3 } } }""",
        graph_def,
    )
    assert ops_in(check(graph_def, ["m:0", "m:1"])).count("StatelessCase") == 1


def test_names_outside_constructs_survive():
    graph_def, _ = build(
        lambda x, p, q, n: v1.cond(p, lambda: x, lambda: -x) + repeat(n, lambda i, a: a * x, x)
    )
    check(graph_def, ["cond/Merge:0", "cond/Merge:1", "while/Exit:0", "while/Exit_1:0"])


def test_fetching_a_dead_tensor_raises():
    graph_def, fetches = build(lambda x, p, q, n: switch(x, p)[1] * 2)
    for names, prune in [([*fetches, "mul:0"], False), (["Switch:0"], True)]:
        converted = check(graph_def, names, prune=prune)
        assert sum(value is None for value in run(converted, names[:1])) == 2


def test_a_constant_predicate_can_still_be_fed():
    graph_def, fetches = build(
        lambda x, p, q, n: v1.cond(tf.constant(False, name="training"), lambda: -x, lambda: x)
    )
    check(graph_def, fetches, [{"x:0": 1.0}, {"x:0": 1.0, "training:0": True}])


def test_a_placeholder_made_in_a_branch_can_be_fed():
    inner = lambda: v1.placeholder(tf.float32, [], "y") * 2
    graph_def, fetches = build(lambda x, p, q, n: v1.cond(p, inner, lambda: x))
    check(graph_def, fetches, [{**feed, "cond/y:0": 4.0} for feed in FEEDS])


def frozen_at(graph_def, name, value):
    with tf.Graph().as_default():
        frozen = tf.constant(value, name=name).op.node_def
    next(node for node in graph_def.node if node.name == name).CopyFrom(frozen)
    return graph_def


def test_frozen_batch_norm():
    def program(x, p, q, n):
        mean = raw.VariableV2(shape=[], dtype=tf.float32, name="mean")
        train = lambda: after(v1.assign(mean, x), lambda: v1.assign_sub(mean, x) * 0 + x)
        return v1.cond(p, train, lambda: x - mean)

    graph_def, fetches = build(program)
    frozen_at(graph_def, "mean", 0.5)
    with pytest.raises(ValueError, match="incompatible"):
        session(graph_def)
    want = [feed["x:0"] - (0 if feed["p:0"] else 0.5) for feed in FEEDS]
    assert_same(run(sluice.functionalize(graph_def), fetches), want)


def test_frozen_resource_variable():
    def program(x, p, q, n):
        mean = raw.VarHandleOp(dtype=tf.float32, shape=[], name="mean")
        return v1.cond(p, lambda: after(bump(mean, x), lambda: x + 0), lambda: x - read(mean))

    graph_def, fetches = build(program)
    want = [feed["x:0"] - (0 if feed["p:0"] else 0.5) for feed in FEEDS]
    assert_same(run(sluice.functionalize(frozen_at(graph_def, "mean", 0.5)), fetches), want)


def test_a_cond_under_control_dependencies_is_one_op():
    def program(x, p, q, n):
        handle = counter()
        return after(bump(handle), lambda: v1.cond(p, lambda: read(handle) * 2, lambda: x + 1))

    assert len(nodes_of(check(*build(program)), *IFS)) == 1


def test_first_generation_stacks():
    graph_def, fetches = build(
        lambda x, p, q, n: tf.gradients(repeat(n, lambda i, a: tf.sin(a), x), x)
    )
    want = run(graph_def, fetches)
    for node in graph_def.node:
        if node.op.startswith("Stack"):
            node.op = node.op.removesuffix("V2")
            node.input[:] = [] if node.op == "Stack" else node.input
        elif node.attr.get("T") == v1.AttrValue(type=tf.resource.as_datatype_enum):
            node.op, node.attr["T"].type = "RefEnter", tf.string.as_datatype_enum
    assert_same(run(sluice.functionalize(graph_def), fetches), want)


def test_lowered_tf2_function():
    @tf.function(input_signature=[tf.TensorSpec([], name="x"), tf.TensorSpec([], tf.int32, "n")])
    def model(x, n):
        for i in tf.range(n):
            x = tf.sin(x) if i % 2 == 0 else x * 2
        return x

    frozen = convert_to_constants.convert_variables_to_constants_v2(model.get_concrete_function())
    assert "Enter" in ops_in(frozen.graph.as_graph_def())
    check(frozen.graph.as_graph_def(), [frozen.outputs[0].name])


def test_form_of_the_result():
    def program(x, p, q, n):
        handle = counter()
        rows = tf.fill([2, 3], x)
        with tf.device("/cpu:0"):
            pair = v1.cond(p, lambda: (rows * 2, x + 1), lambda: (rows, x - 1))
            return pair, repeat(n, lambda i, a: a + tf.reshape(read(handle), []) * x, rows)

    graph_def, fetches = build(program)
    for node in nodes_of(graph_def, "Merge", "LoopCond"):
        for key in ("_xla_outside_compilation", "_tpu_replicate", "_XlaFrontendAttributes"):
            node.attr[key].s = b"value"
    before = graph_def.SerializeToString(deterministic=True)
    converted = sluice.functionalize(graph_def, fetches)
    assert graph_def.SerializeToString(deterministic=True) == before
    assert sluice.functionalize(v1.GraphDef.FromString(before), fetches) == converted

    (cond,), (loop,) = nodes_of(converted, *IFS), nodes_of(converted, *WHILES)
    assert (cond.op, loop.op) == ("StatelessIf", "While")
    assert loop.attr["T"].list.type[-1] == tf.resource
    for node in (cond, loop):
        assert node.device == "/device:CPU:0"
        assert node.attr["_tpu_replicate"].s == node.attr["_xla_outside_compilation"].s == b"value"
        assert node.attr["_XlaFrontendAttributes"].s == b"value"
    with tf.Graph().as_default():
        results = tf.import_graph_def(converted, return_elements=fetches)
    assert [result.shape for result in results] == [[2, 3], [], [2, 3]]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_plain_tensorflow_differentiates_and_compiles_the_result(jit_compile):
    def program(x, p, q, n):
        y = repeat(n, lambda i, a: v1.cond(p, lambda: tf.sin(a) * x, lambda: a * a), x)
        return y, tf.gradients(y, x)

    graph_def, fetches = build(program)
    converted = sluice.functionalize(graph_def, fetches[0])

    function = wrapped(converted, ["x:0", "p:0", "n:0"], fetches[0])

    @tf.function(jit_compile=jit_compile)
    def imported(feed):
        y = function(*feed.values())
        return [y] if jit_compile else [y, *tf.gradients(y, feed["x:0"])]

    feeds = [{k: tf.constant(v) for k, v in feed.items() if k != "q:0"} for feed in FEEDS]
    got = [value for feed in feeds for value in imported(feed)]
    assert_same(got, run(graph_def, fetches[: 2 - jit_compile]))


def test_an_op_requested_as_a_target_is_skipped_while_it_is_dead():
    def program(x, p, q, n):
        total = raw.VariableV2(shape=[], dtype=tf.float32, name="total")
        raw.Assign(ref=total, value=0.0, name="init")
        raw.AssignAdd(ref=total, value=switch(x, p)[1], name="update")
        return total + 0.0

    graph_def, fetches = build(program)
    with session(sluice.functionalize(graph_def, ["^update", "init", *fetches])) as opened:
        for flag in (False, True, False):
            opened.run("update", {"x:0": 2, "p:0": flag})
        assert opened.run(fetches) == [2]


@pytest.mark.parametrize(
    ("rejected", "ifs", "whiles"),
    [
        ("other/", 2, 1),
        ("outer/loop/inner/", 2, 1),
        ("outer/loop/LoopCond", 3, 0),
        ("outer/Merge", 2, 1),
        ("", 0, 0),
    ],
)
def test_node_filter_leaves_the_constructs_it_rejects(rejected, ifs, whiles):
    def program(x, p, q, n):
        step = lambda i, a: (i + 1, v1.cond(q, lambda: a * 2, lambda: a + 1, name="inner"))
        loop = lambda: v1.while_loop(lambda i, a: i < n, step, [0, x], name="loop")[1]
        y = v1.cond(p, loop, lambda: x, name="outer")
        return v1.cond(p, lambda: -y, lambda: y + 3, name="other")

    graph_def, fetches = build(program)
    accepts = lambda node: not node.name.startswith(rejected)
    converted = sluice.functionalize(graph_def, node_filter=accepts)
    assert (len(nodes_of(converted, *IFS)), len(nodes_of(converted, *WHILES))) == (ifs, whiles)
    assert_same(run(converted, fetches), run(graph_def, fetches))
    assert_same(run(check(converted, fetches), fetches), run(graph_def, fetches))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (race, "of Merge 'Merge' .*'mul' and 'mul_1'.* live together"),
        (exit_in_every_iteration, "Exit 'Exit' can run while loop 'frame' goes on"),
        (variable_that_stops_early, "'NextIteration.*different conditions"),
        (edge_across_frames, "'add' is in loop 'frame' but depends on Placeholder 'x'"),
    ],
)
def test_refusals_name_the_nodes_and_the_reason(program, message):
    with pytest.raises(sluice.FunctionalizeError, match=message):
        sluice.functionalize(build(program)[0])


def test_bad_requests():
    graph_def, fetches = build(lambda x, p, q, n: repeat(n, lambda i, a: a * x, x))
    for name, message in [
        ("y", "no node named 'y'"),
        ("x:1", "no tensor"),
        ("while/mul", "inside loop"),
    ]:
        with pytest.raises(ValueError, match=message):
            sluice.functionalize(graph_def, [name])
    graph_def.node.add(name="odd", op="NotAnOp")
    with pytest.raises(ValueError, match="unknown op 'NotAnOp' in node 'odd'"):
        sluice.functionalize(graph_def)
    assert sluice.functionalize(graph_def, "out0") == sluice.functionalize(graph_def, fetches)


def test_deep_nests_convert_up_to_the_limit():
    assert len(nodes_of(sluice.functionalize(nest_of_conds(4096), "merge0"), *IFS)) == 4096
    with pytest.raises(ValueError, match="nested more than 4096 deep"):
        sluice.functionalize(nest_of_conds(4097))
