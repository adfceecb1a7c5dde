"""The pass that converts TF1 control flow as a graph runs."""

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from google.protobuf import text_format
from legacy.v1_graphs import (
    FEEDS,
    assert_same,
    build,
    merge,
    ops_in,
    run,
    session,
    switch,
    v1,
    v1_graph,
    wrapped,
)
from legacy.v1_programs import (
    calls,
    halve_or_add,
    reference_variables,
    rnn_gradient_in_a_cond,
    unfed_input_of_another_result,
)
from tensorflow.python.eager import context
from tensorflow.python.framework import function
from tf_sluice import dialect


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
    assert ops_in(executed) == ["_Arg", "Const", "SluiceStatelessCase", "_Retval"]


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
