"""Turns blocks into library functions, and finds the functions that an op refers to."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir.block import Block

Function = Any  # TensorFlow's AtomicFunction, or a TF1 `Defun`.

CALL_OPS = frozenset(["PartitionedCall", "StatefulPartitionedCall"])
# Only ops call these functions, so their Python signature says nothing.
_UNTYPED = internals.function_type.from_structured_signature(((), {}), ())


def define(
    block: Block, name: str, operations: Sequence[tf.Operation], owns_graph: bool = True
) -> Function:
    """Registers `block`, whose ops are `operations`, as a function.

    Saving takes the function that `owns_graph` for the home of every tensor in that graph.
    """
    graph, c_api = block.graph, internals.c_api
    inputs = {t.op for t in block.inputs}
    with graph._c_graph.get() as c_graph:
        c_function = c_api.TF_GraphToFunction_wrapper(
            c_graph,
            name,
            False,
            [op._c_op for op in operations],
            [t._as_tf_output() for t in block.inputs],
            [t._as_tf_output() for t in block.outputs],
            [],
            [op._c_op for op in block.effects if op not in inputs],
            [],
            None,
            "",
        )
    context = internals.context.context()
    context.add_c_function(c_function)
    c_api.TF_DeleteFunction(c_function)
    # Saving reads the shapes of the arguments from here.
    graph.inputs, graph.outputs = list(block.inputs), list(block.outputs)
    graph._sluice_functions = {**getattr(graph, "_sluice_functions", {}), name.encode(): block}
    children = {f.name: f for op in operations for f in _with_descendants(functions_of(op))}
    return internals.atomic_function.AtomicFunction(
        name,
        context,
        _UNTYPED,
        list(children.values()),
        cached_graph=graph if owns_graph else None,
    )


def add_to_graph(functions: Sequence[Function], graph: tf.Graph) -> None:
    for function in _with_descendants(functions):
        name = tf.compat.as_str(function.name)
        if graph._is_function(name):
            continue
        if hasattr(graph, "_inlined") and hasattr(function, "children"):
            # One of ours, which is never run itself. Copying the definitions at every level
            # would make tracing quadratic in the depth of nesting.
            graph._functions[name] = function
        else:
            graph._add_function(function)


def retire(functions: Sequence[Function], graph: tf.Graph) -> None:
    """Takes replaced functions off the list of `graph`, or moves them last if still in use.

    Saving ties a custom gradient to the first function that it finds with the gradient's graph.
    """
    called = [function for op in graph.get_operations() for function in functions_of(op)]
    used = {function.name for function in _with_descendants(called)}
    for function in _with_descendants(functions):
        name = tf.compat.as_str(function.name)
        if graph._functions.pop(name, None) is not None and function.name in used:
            graph._functions[name] = function


def _with_descendants(functions: Sequence[Function]) -> list[Function]:
    found = {}
    for function in functions:
        found[function.name] = function
        found.update((child.name, child) for child in getattr(function, "children", ()))
    return list(found.values())


def find(graph: tf.Graph, name: str) -> Function:
    """The function called `name` in `graph` or a graph around it."""
    while (function := graph._get_function(name)) is None:
        if not hasattr(graph, "outer_graph"):
            raise KeyError(f"The graph has no function named {name!r}.")
        graph = graph.outer_graph
    return function


def functions_of(op: tf.Operation) -> list[Function]:
    """The functions that `op` calls, in the order of its attributes."""
    if op.graph._is_function(op.type):
        return [find(op.graph, op.type)]
    values = (op.get_attr(name) for name in _function_attributes(op.type))
    names = [f.name for value in values for f in (value if isinstance(value, list) else [value])]
    # The attribute of SymbolicGradient may name a plain op.
    return [find(op.graph, name) for name in names if name and not _is_op(name)]


def _is_op(name: str) -> bool:
    return internals.op_def_registry.get(name) is not None


@functools.cache
def _function_attributes(op_type: str) -> tuple[str, ...]:
    op_def = internals.op_def_registry.get(op_type)
    return tuple(a.name for a in op_def.attr if "func" in a.type) if op_def else ()


def block_of(function: Function, graph: tf.Graph) -> Block:
    """A function that `graph` knows, in the graph to which its custom gradients refer."""
    own = function.graph if hasattr(function, "graph") else parse(function, graph)
    return getattr(own, "_sluice_functions", {}).get(function.name) or as_block(own)


def parse(function: Function, graph: tf.Graph, input_shapes: Any = None) -> Any:
    """A new FuncGraph from the definition of a function that `graph` knows."""
    with graph.as_default():
        return internals.function_def_to_graph.function_def_to_graph(
            function.cached_definition, input_shapes=input_shapes, propagate_device_spec=True
        )


def as_block(graph: Any) -> Block:
    """All of a finished FuncGraph."""
    return Block(graph, tuple(graph.inputs), tuple(graph.outputs), tuple(graph.control_outputs))
