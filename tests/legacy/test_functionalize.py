"""`sluice.functionalize` and the graph pass, one kind of graph at a time."""

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from google.protobuf import text_format
from legacy.v1_graphs import (
    FEEDS,
    Cell,
    after,
    assert_same,
    build,
    bump,
    check,
    counter,
    merge,
    nodes_of,
    ops_in,
    raw,
    read,
    repeat,
    run,
    session,
    switch,
    v1,
    v1_graph,
)
from tensorflow.python.eager import context
from tensorflow.python.framework import convert_to_constants, function
from tf_sluice import dialect

IFS, WHILES = ("If", "StatelessIf"), ("While", "StatelessWhile")


def wrapped(graph_def, inputs, outputs):
    whole = v1.wrap_function(lambda: tf.import_graph_def(graph_def, name=""), [])
    return whole.prune(inputs, outputs)


def enter(value, constant=False):
    return raw.Enter(data=value, frame_name="frame", is_constant=constant)


def wired_loop(initial, iterate):
    """`iterate` takes the Merge of each variable, and returns their next values and the results."""
    merges = [merge(entered, entered) for entered in map(enter, initial)]
    following, results = iterate(*merges)
    for merged, value in zip(merges, following):
        merged[0].op._update_input(1, raw.NextIteration(data=value))
    return [raw.Exit(data=result) for result in results]


def counting(i, n):
    """The loop's predicate, and the next value of its counter."""
    going = raw.LoopCond(input=i < enter(n, True))
    return going, switch(i, going)[1] + enter(1, True)


def exit_side_ops(x, p, q, n):
    def iterate(i, a):
        going, following = counting(i[0], n)
        last, current = switch(a[0], going)
        no, yes = switch(last, enter(p, True))
        invariant = switch(enter(x, True), going)[0]
        return [following, tf.sin(current)], [last, last, merge(-no, yes * a[0])[0], invariant]

    return wired_loop([0, x], iterate)


def variables_without_switch(x, p, q, n):
    def iterate(i, a, b):
        going, following = counting(i[0], n)
        first = tf.cast(a[1], tf.float32)
        total = after(following, lambda: b[0] + a[0] + first)
        return [following, after(following, lambda: tf.sin(a[0])), total], [switch(b[0], going)[0]]

    return wired_loop([0, x, x], iterate)


def test_shared_enter():
    graph_def, names = build(
        lambda x, p, q, n: v1.while_loop(
            lambda i, a, b: i < n, lambda i, a, b: (i + 1, a * 2, b + a), [0, x, x]
        )
    )
    next(node for node in graph_def.node if node.name == "while/Merge_2").input[0] = "while/Enter_1"
    check(graph_def, names)


def loop_with_two_ways_out(x, p, q, n):
    def iterate(i, a):
        running = i[0] < enter(n, True)
        done, a = switch(a[0], running)
        small = a < enter(2.0, True)
        large, a = switch(a, small)
        i = switch(switch(i[0], running)[1], small)[1]
        return [i + enter(1, True), a + a], [done, -large]

    return merge(*wired_loop([0, x], iterate))


def state_shared_by_predicate_and_body(x, p, q, n):
    handle = counter()

    def iterate(a):
        inner, one = enter(handle, True), enter(1.0, True)
        calls = after(after(a[0], lambda: bump(inner, one)), lambda: read(inner))
        last, current = switch(a[0], raw.LoopCond(input=a[0] < calls * enter(0.5, True)))
        return [current + calls], [last + calls]

    return *wired_loop([x], iterate), read(handle)


def effect_in_predicate(x, p, q, n):
    handle = counter()
    test = lambda i: after(after(i, lambda: bump(handle)), lambda: i < n)
    return v1.while_loop(test, lambda i: i + 1, [0]), read(handle)


def loop_over_a_switched_value(x, p, q, n):
    no, yes = switch(x, p)
    steps, value = v1.while_loop(lambda i, a: i < n, lambda i, a: (i + 1, a * 2), [0, yes])
    return merge(no, value)[0], steps


def complementary_comparisons(x, p, q, n):
    below, same, above = (switch(x, test)[1] for test in (n < 2, tf.equal(n, 2), n > 2))
    return merge(below - 1, same * 2, above * 3), merge(switch(x, x > 0)[1], -switch(x, x <= 0)[1])


def effect_in_one_result_of_a_cond(x, p, q, n):
    handle = counter()
    both = v1.cond(p, lambda: (x * 2, after(bump(handle), lambda: x * 3)), lambda: (x, x))
    return both[0], read(handle), both[1], read(handle)


def effect_in_one_result_of_a_loop(x, p, q, n):
    handle = counter()
    step = lambda i, a, b: (i + 1, a * 2, after(after(b, lambda: bump(handle)), lambda: b + 1))
    _, a, b = v1.while_loop(lambda i, a, b: i < n, step, [0, x, x])
    return a, read(handle), b, read(handle)


def effect_before_a_dead_node(x, p, q, n):
    handle = counter()
    no, yes = switch(x, tf.constant(False))
    return merge(no, after(bump(handle), lambda: yes * 2))[0], read(handle)


def trigger_after_a_branch(x, p, q, n):
    handle = counter()
    return after(after(bump(handle, switch(x, p)[1]), raw.ControlTrigger), lambda: read(handle))


def unfed_input_of_another_result(x, p, q, n):
    label = v1.placeholder(tf.float32, [], "label")
    chosen = v1.cond(p, lambda: (x * 2, label * 2), lambda: (x, label))[0]
    step = lambda i, a, b: (i + 1, a * 2, b + label)
    return chosen, v1.while_loop(lambda i, a, b: i < n, step, [0, x, x])[1]


def reference_variables(x, p, q, n):
    variable = raw.VariableV2(shape=[], dtype=tf.float32)
    ready = raw.IsVariableInitialized(ref=variable)
    start = v1.cond(ready, lambda: variable + 0.0, lambda: v1.assign(variable, x) + 0.0)
    add = lambda a: v1.assign_add(variable, after(a, lambda: tf.identity(a)))
    step = lambda i, a: v1.cond(q, lambda: add(a) * 0.1, lambda: a)
    variable = after(start, lambda: raw.RefIdentity(input=variable))
    return repeat(n, step, start), variable + 0.0


def varying_resource(x, p, q, n):
    first, second = counter(), raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name="second")
    with tf.control_dependencies([raw.AssignVariableOp(resource=second, value=x)]):
        swapped = v1.while_loop(
            lambda i, a, b: i < n, lambda i, a, b: (i + 1, b, a), [0, first, second]
        )
    return read(swapped[1])


def growing_variable(x, p, q, n):
    return v1.while_loop(
        lambda i, a: i < n,
        lambda i, a: (i + 1, tf.concat([a, a], 0)),
        [0, tf.stack([x])],
        [tf.TensorShape([]), tf.TensorShape([None])],
    )[1]


def rnn_gradient_in_a_cond(x, p, q, n):
    def rnn():
        inputs = tf.reshape(tf.range(16.0) / 9, [2, 4, 2])
        lengths = tf.stack([n, 4])
        return tf.reduce_sum(v1.nn.dynamic_rnn(Cell(weights), inputs, lengths, dtype=tf.float32)[0])

    weights = tf.fill([4, 2], x)
    return tf.gradients(v1.cond(p, rnn, lambda: x * x), x)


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


def halve_or_add(a):
    return v1.cond(a > 1, lambda: a / 2, lambda: repeat(2, lambda i, b: b + 1, a))


def calls(x, p, q, n):
    inner = function.Defun(tf.float32, func_name="inner")(halve_or_add)
    outer = function.Defun(tf.float32, func_name="outer")(lambda a: inner(a) * 2)
    cases = raw.Case(branch_index=n, input=[x], Tout=[tf.float32], branches=[outer, inner])
    return inner(x), outer(x), cases, raw.PartitionedCall(args=[x], Tout=[tf.float32], f=outer)


def test_functions_are_converted_once_and_old_bodies_dropped():
    graph_def, fetches = build(calls)
    converted = check(graph_def, fetches)
    names = [each.signature.name for each in converted.library.function]
    assert sorted(name[:6] for name in names if name[:5] in ("inner", "outer")) == [
        "inner_",
        "outer_",
    ]
    assert sluice.functionalize(graph_def, include_functions=False) == graph_def


def test_symbolic_gradient_and_custom_gradient_follow_their_function():
    def program(x, p, q, n):
        slope = function.Defun(tf.float32, tf.float32, func_name="slope")(
            lambda a, dy: dy * halve_or_add(a)
        )
        return tf.gradients(function.Defun(tf.float32, grad_func=slope)(halve_or_add)(x), x)

    graph_def, fetches = build(program)
    assert "SymbolicGradient" in ops_in(graph_def)
    check(graph_def, fetches)


def test_a_polymorphic_function_is_converted_for_each_type():
    graph_def, _ = build(lambda x, p, q, n: x)
    of_t = 'attr { key: "T" value { placeholder: "T" } }'
    text_format.Merge(
        f"""library {{ function {{
          signature {{ name: "Flip" attr {{ name: "T" type: "type" }}
            input_arg {{ name: "a" type_attr: "T" }} input_arg {{ name: "p" type: DT_BOOL }}
            output_arg {{ name: "b" type_attr: "T" }} }}
          node_def {{ name: "s" op: "Switch" input: ["a", "p"] {of_t} }}
          node_def {{ name: "n" op: "Neg" input: "s:output_true:0" {of_t} }}
          node_def {{ name: "m" op: "Merge" input: ["s:output_false:0", "n:y:0"] {of_t}
                      attr {{ key: "N" value {{ i: 2 }} }} }}
          ret {{ key: "b" value: "m:output:0" }} }} }}""",
        graph_def,
    )
    for name, source, dtype in [
        ("a", "x", tf.float32),
        ("b", "n", tf.int32),
        ("c", "a", tf.float32),
    ]:
        node = graph_def.node.add(name=name, op="Flip", input=[source, "p"])
        node.attr["T"].type = dtype.as_datatype_enum
    converted = sluice.functionalize(graph_def)
    assert len(nodes_of(converted, *IFS)) == 2
    assert_same(run(converted, ["a:0", "b:0", "c:0"], FEEDS[1:3]), [1.2, -3, -1.2, 1.6, 0, 1.6])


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


def race(x, p, q, n):
    return merge(switch(x, p)[1] * 2, switch(x, q)[1] * 3)[0]


def exit_in_every_iteration(x, p, q, n):
    return wired_loop([0], lambda i: ([counting(i[0], n)[1]], [i[0]]))


def variable_that_stops_early(x, p, q, n):
    def iterate(i, a):
        going, following = counting(i[0], n)
        last, current = switch(a[0], going)
        return [following, switch(current, enter(p, True))[1]], [last]

    return wired_loop([0, x], iterate)


def edge_across_frames(x, p, q, n):
    return raw.Exit(data=enter(x, True) + x)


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


def nest_of_conds(depth):
    graph_def, _ = build(lambda x, p, q, n: x)
    attr = {"T": v1.AttrValue(type=1)}
    add = lambda name, op, *inputs, **more: graph_def.node.add(
        name=name, op=op, input=inputs, attr=attr | more
    )
    value = "x"
    for level in range(depth):
        add(f"less{level}", "Less", value, "x")
        add(f"switch{level}", "Switch", value, f"less{level}")
        value = add(f"sin{level}", "Sin", f"switch{level}:0").name
    for level in reversed(range(depth)):
        value = add(f"merge{level}", "Merge", value, f"switch{level}:1", N=v1.AttrValue(i=2)).name
    return graph_def


def test_deep_nests_convert_up_to_the_limit():
    assert len(nodes_of(sluice.functionalize(nest_of_conds(4096), "merge0"), *IFS)) == 4096
    with pytest.raises(ValueError, match="nested more than 4096 deep"):
        sluice.functionalize(nest_of_conds(4097))


def executed_ops(graph_def, fetches):
    metadata = v1.RunMetadata()
    options = v1.RunOptions(output_partition_graphs=True)
    with session(graph_def) as opened:
        values = opened.run(fetches, FEEDS[0], options, metadata)
    return values, set(ops_in(metadata.partition_graphs[0]))


@pytest.mark.parametrize(
    "program", [rnn_gradient_in_a_cond, unfed_input_of_another_result, reference_variables, calls]
)
def test_the_pass_converts_a_session_graph_only_under_enable(program):
    graph_def, fetches = build(program)
    want, before = executed_ops(graph_def, fetches[:1])
    with sluice.enable():
        got, ops = executed_ops(graph_def, fetches[:1])
        every_result = run(graph_def, fetches)
    assert_same(got, want)
    assert_same(every_result, run(graph_def, fetches))
    assert before.isdisjoint(dialect.STOCK_NAMES)
    assert "Switch" not in ops
    assert program is calls or ops & set(dialect.STOCK_NAMES)


def test_the_pass_leaves_a_graph_that_it_refuses():
    graph_def, fetches = build(lambda x, p, q, n: merge(switch(x, p)[1], switch(x, q)[1])[0])
    with sluice.enable():
        values, ops = executed_ops(graph_def, fetches)
    assert "Merge" in ops
    np.testing.assert_allclose(values, [FEEDS[0]["x:0"]])


def test_the_pass_converts_a_function():
    graph_def, fetches = build(lambda x, p, q, n: halve_or_add(x))
    imported = wrapped(graph_def, ["x:0"], fetches)
    with sluice.enable():
        context.enable_run_metadata()
        got = imported(tf.constant(0.5))
        (executed,) = context.export_run_metadata().function_graphs[-1].partition_graphs
        context.disable_run_metadata()
    assert got[0] == 2.5
    assert "SluiceStatelessIf" in ops_in(executed)


def test_the_function_of_an_xla_launch_is_converted_where_stock_fails():
    def negated(a):
        return merge(switch(a, a > 0)[1] * 2, -switch(a, ~(a > 0))[1])[0]

    with v1_graph() as graph:
        function.Defun(tf.float32, func_name="negated")(negated).add_to_graph(graph)
        v1.placeholder(tf.float32, [], "x")
    graph_def = graph.as_graph_def()
    text_format.Merge(
        """node { name: "launch" op: "XlaLaunch" input: "x"
             attr { key: "Tconstants" value { list {} } } attr { key: "Nresources" value { i: 0 } }
             attr { key: "Targs" value { list { type: DT_FLOAT } } }
             attr { key: "Tresults" value { list { type: DT_FLOAT } } }
             attr { key: "function" value { func { name: "negated" } } } }""",
        graph_def,
    )
    assert_same(run(graph_def, ["launch:0"]), [1.4, 1.2, 3.2, 0.6])
