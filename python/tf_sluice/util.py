"""Counterparts of TensorFlow's `control_flow_util_v2`, for authors of control-flow libraries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import functions
from tf_sluice.ir.constructs import CASE_OPS, IF_OPS, LOOP_OPS
from tf_sluice.ir.emit import maybe_propagate_compile_time_consts_in_xla, maybe_set_lowering_attr
from tf_sluice.ir.graphs import (
    CondBranchFuncGraph,
    WhileBodyFuncGraph,
    WhileCondFuncGraph,
    clear_control_inputs,
    unique_fn_name,
)

__all__ = [
    "CondBranchFuncGraph",
    "WhileBodyFuncGraph",
    "WhileCondFuncGraph",
    "clear_control_inputs",
    "create_new_tf_function",
    "get_func_graph",
    "get_op_and_outputs",
    "graph_wrapped_for_higher_order_tape_gradients",
    "in_defun",
    "in_while_loop_defun",
    "maybe_propagate_compile_time_consts_in_xla",
    "maybe_set_lowering_attr",
    "output_all_intermediates",
    "resource_input_index",
    "run_as_function_for_tape_gradients",
    "unique_fn_name",
    "unique_grad_fn_name",
]

_WRAPPER_NAME = "cflow_gradient_wrapper"
_STOCK = internals.control_flow_v2_func_graphs


def in_defun() -> bool:
    """Whether a function, other than a body or a branch, is being traced around this call."""
    if tf.executing_eagerly():
        return False
    enclosing = _graph_and_outer_graphs(tf.compat.v1.get_default_graph())
    outermost = next(g for g in enclosing if not getattr(g, "is_control_flow_graph", False))
    return isinstance(outermost, internals.func_graph.FuncGraph)


def in_while_loop_defun(graph: tf.Graph) -> bool:
    """Whether `graph` is the predicate or body of a loop, Sluice's or stock."""
    kinds = (_STOCK.WhileCondFuncGraph, _STOCK.WhileBodyFuncGraph)
    return not tf.executing_eagerly() and isinstance(graph, kinds)


def create_new_tf_function(func_graph: Any) -> str:
    """Adds a finished FuncGraph to its outer graph as a function, and returns the name."""
    block = functions.as_block(func_graph)
    arguments = {t.op for t in block.inputs}
    operations = [op for op in func_graph.get_operations() if op not in arguments]
    function = functions.define(block, func_graph.name, operations)
    functions.add_to_graph([function], func_graph.outer_graph)
    return func_graph.name


def unique_grad_fn_name(forward_name: str) -> str:
    """A new name for the gradient of the function `forward_name`."""
    return unique_fn_name(forward_name, "_grad")


def resource_input_index(
    tensor_name: str,
    input_names: Sequence[str],
    node_defs: Mapping[str, Any],
    functions: Mapping[str, Any],
) -> int:
    """The position in `input_names` of the resource that `tensor_name` passes on.

    It is followed back through Identity, function calls, and If, Case and While of both dialects.

    Raises:
      ValueError: the resource is made inside, or branches return different resources.
    """
    names = list(input_names)
    while not (matches := {tensor_name, f"{tensor_name}:0"}.intersection(names)):
        node_name, *rest = tensor_name.split(":")
        node, output = node_defs[node_name], int(rest[-1]) if rest else 0
        if node.op in ("Identity", "IdentityN") or node.op in LOOP_OPS:
            tensor_name = node.input[output]
            continue
        callees, first_argument = _callees(node)
        sources = {_returned_argument(functions[f.name], output, functions) for f in callees}
        if len(sources) != 1:
            raise ValueError(f"The branches of {node_name} return different resources.")
        tensor_name = node.input[first_argument + sources.pop()]
    return names.index(matches.pop())


def _callees(node: Any) -> tuple[Sequence[Any], int]:
    if node.op in functions.CALL_OPS:
        return [node.attr["f"].func], 0
    if node.op in IF_OPS:
        return [node.attr["then_branch"].func, node.attr["else_branch"].func], 1
    if node.op in CASE_OPS:
        return node.attr["branches"].list.func, 1
    raise ValueError(f"The resource is not an input: {node.name} ({node.op}) creates it.")


def _returned_argument(function: Any, output: int, library: Mapping[str, Any]) -> int:
    definition = getattr(function, "cached_definition", function)
    return resource_input_index(
        definition.ret[definition.signature.output_arg[output].name],
        [argument.name for argument in definition.signature.input_arg],
        {node.name: node for node in definition.node_def},
        library,
    )


def output_all_intermediates() -> bool:
    """Whether a construct should output every intermediate before any gradient is asked for.

    That is so only after `tf.compat.v1.experimental.output_all_intermediates(True)`. Sluice's own
    constructs never need it.
    """
    return bool(internals.control_flow_util_v2._EXPERIMENTAL_OUTPUT_ALL_INTERMEDIATES_OVERRIDE)


def get_func_graph(op: tf.Operation, input_shapes: Sequence[Any] | None, func_name: str) -> Any:
    """A new FuncGraph of the function `func_name`, as `op` sees it.

    Raises:
      KeyError: neither the graph of `op` nor one around it has that function.
    """
    return functions.parse(functions.find(op.graph, func_name), op.graph, input_shapes)


def get_op_and_outputs(op_or_outputs: Any) -> tuple[tf.Operation | None, Sequence[tf.Tensor]]:
    """Splits what an op function returns: its tensors, or the op itself if it has none."""
    if isinstance(op_or_outputs, tf.Operation):
        return op_or_outputs, []
    return (op_or_outputs[0].op, op_or_outputs) if op_or_outputs else (None, [])


def graph_wrapped_for_higher_order_tape_gradients(graph: tf.Graph) -> bool:
    """Whether `graph` is, or lies in, a function made by `run_as_function_for_tape_gradients`."""
    return any(_WRAPPER_NAME in getattr(g, "name", "") for g in _graph_and_outer_graphs(graph))


def run_as_function_for_tape_gradients(make_op: Callable[[Any], Any], inputs: Any) -> Any:
    """`make_op(inputs)`, inside a function if tapes may take a higher-order gradient of it.

    Tapes then see the outputs that a gradient adds to the op.
    """
    utilities = internals.gradients_util
    order = utilities.PossibleTapeGradientTypes(inputs)
    is_wrapped = _WRAPPER_NAME in getattr(tf.compat.v1.get_default_graph(), "name", "")
    if order != utilities.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER or is_wrapped:
        return make_op(inputs)

    def wrapper(tensors: Any) -> Any:
        return make_op(tensors)

    wrapper.__name__ = _WRAPPER_NAME
    return tf.function(wrapper, autograph=False)(inputs)


def _graph_and_outer_graphs(graph: Any) -> Iterator[Any]:
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)
