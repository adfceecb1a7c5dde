"""`sluice.functionalize` on the functions of a graph's library."""

import re

import numpy as np
import pytest
import tensorflow as tf
import tf_sluice as sluice
from google.protobuf import text_format
from legacy.v1_graphs import (
    FEEDS,
    assert_same,
    build,
    check,
    nodes_of,
    ops_in,
    run,
)
from legacy.v1_programs import calls, halve_or_add
from tensorflow.python.framework import function

IFS, WHILES = ("If", "StatelessIf"), ("While", "StatelessWhile")


def test_functions_are_converted_once_and_old_bodies_dropped():
    graph_def, fetches = build(calls)
    converted = check(graph_def, fetches)
    names = [each.signature.name for each in converted.library.function]
    assert sorted(name[:6] for name in names if name[:5] in ("inner", "outer")) == [
        "inner_",
        "outer_",
    ]
    assert sluice.functionalize(graph_def, include_functions=False) == graph_def


LIST_FUNCTIONS = """
node { name: "call" op: "caller" input: "x" input: "p" }
node { name: "direct" op: "on_lists" input: "x" input: "x" input: "x" input: "p"
       attr { key: "N" value { i: 3 } } }
library {
  function {
    signature { name: "on_lists" attr { name: "N" type: "int" }
      input_arg { name: "xs" type: DT_FLOAT number_attr: "N" } input_arg { name: "p" type: DT_BOOL }
      output_arg { name: "ys" type: DT_FLOAT number_attr: "N" }
      output_arg { name: "y" type: DT_FLOAT } }
    node_def { name: "rows" op: "Pack" input: "xs" FLOAT
               attr { key: "N" value { placeholder: "N" } } }
    node_def { name: "switch" op: "Switch" input: "rows:output:0" input: "p" FLOAT }
    node_def { name: "sin" op: "Sin" input: "switch:output_true:0" FLOAT }
    node_def { name: "merge" op: "Merge" input: "switch:output_false:0" input: "sin:y:0" FLOAT TWO }
    node_def { name: "items" op: "Unpack" input: "merge:output:0" FLOAT
               attr { key: "num" value { placeholder: "N" } } }
    ret { key: "ys" value: "items:output" } ret { key: "y" value: "items:output:1" } }
  function {
    signature { name: "caller" output_arg { name: "z" type: DT_FLOAT }
      input_arg { name: "x" type: DT_FLOAT } input_arg { name: "p" type: DT_BOOL } }
    node_def { name: "cos" op: "Cos" input: "x" FLOAT }
    node_def { name: "first" op: "on_lists" input: "x" input: "cos:y:0" input: "p" TWO }
    node_def { name: "second" op: "on_lists" input: "first:ys" input: "p" TWO }
    node_def { name: "sub" op: "Sub" input: "second:ys:0" input: "second:y:0" FLOAT }
    ret { key: "z" value: "sub:z:0" } } }
"""


def with_list_functions():
    text = re.sub(r"\bFLOAT", 'attr { key: "T" value { type: DT_FLOAT } }', LIST_FUNCTIONS)
    text = text.replace("TWO", 'attr { key: "N" value { i: 2 } }')
    return text_format.Merge(text, build(lambda x, p, q, n: x)[0])


def test_lists_in_a_signature_become_separate_tensors():
    converted = sluice.functionalize(with_list_functions())
    assert "Switch" not in ops_in(converted)
    x = np.float32(FEEDS[0]["x:0"])
    twice = lambda a: np.sin(np.sin(a))
    want = [twice(x) - twice(np.cos(x)), np.sin(x), x - np.cos(x), x]
    feeds = [{"x:0": x, "p:0": flag} for flag in (True, False)]
    assert_same(run(converted, ["call:0", "direct:2"], feeds), want)


@pytest.mark.parametrize("length", [-1, 0, 2**31 - 1])
def test_a_list_of_no_sensible_length_is_refused(length):
    graph_def = with_list_functions()
    callee = graph_def.node.add(name="user", op="NoOp").attr["_callee"].func
    callee.name, callee.attr["N"].i = "on_lists", length
    with pytest.raises(sluice.FunctionalizeError, match="list"):
        sluice.functionalize(graph_def)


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
