"""Appends the gradient of a body or branch to the graph that holds it.

There, gradient functions find every forward tensor that they refer to. `residuals` then decides
which of those the forward pass keeps.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import cotangents
from tf_sluice.derivatives.cotangents import Part, Rows
from tf_sluice.ir import functions, graphs, rows, static
from tf_sluice.ir.block import has_custom_gradient
from tf_sluice.ir.constructs import CONSTRUCT_OPS
from tf_sluice.ir.tensor_map import TensorMap, TensorSet

Parts = TensorMap[list[Part]]
# Maps an op, its outputs' cotangents and which inputs matter to the parts of the inputs' ones.
Rule = Callable[[tf.Operation, Sequence[tf.Tensor | None], Sequence[bool]], list[list[Part]]]

_RENAMING_OPS = frozenset(["Identity", "ReadVariableOp"])


def backpropagate(
    operations: Sequence[tf.Operation],
    seeds: Parts,
    varying: Container[tf.Tensor],
    tables: Sequence[tf.Tensor],
    construct_rule: Rule,
) -> Parts:
    """Adds to `seeds` the cotangents of all tensors in `varying`.

    Args:
      operations: the forward ops, in order.
      seeds: the cotangents of their results.
      varying: the tensors whose cotangents are of use.
      tables: inputs whose cotangent should stay sparse when single rows are read.
      construct_rule: differentiates nested loops and conditionals.
    """
    sparse = TensorSet(tables)
    for op in operations:
        if _is_renaming(op) and op.inputs[0] in sparse:
            sparse.add(op.outputs[0])
    for op in reversed(operations):
        wanted = [t in varying for t in op.inputs]
        if not any(wanted) or not any(t in seeds for t in op.outputs):
            continue
        if _is_renaming(op):
            gradients = [seeds[op.outputs[0]]]
        else:
            with tf.name_scope(f"{op.name}_grad"), op.graph._original_op(op), _placed_like(op):
                given = [cotangents.total(seeds[t], t) if t in seeds else None for t in op.outputs]
                if op.type in CONSTRUCT_OPS:
                    gradients = construct_rule(op, given, wanted)
                elif op.type == "TensorListSetItem":
                    gradients = _write_gradient(op, given[0])
                elif op.type == "TensorListGather":
                    gradients = _gather_gradient(op, given[0])
                else:
                    gradients = _row_gradient(op, given[0], sparse) or _op_gradient(op, given)
        for tensor, is_wanted, parts in zip(op.inputs, wanted, gradients):
            if is_wanted and parts:
                seeds.setdefault(tensor, []).extend(parts)
    return seeds


def _is_renaming(op: tf.Operation) -> bool:
    return op.type in _RENAMING_OPS and not has_custom_gradient(op)


def _placed_like(op: tf.Operation) -> AbstractContextManager[None]:
    return op.graph.device(op.device or None)


def _row_gradient(op: tf.Operation, given: tf.Tensor, sparse: TensorSet) -> list[list[Part]] | None:
    read = rows.row_read(op)
    if read is None and op.type == "GatherV2" and rows.is_scanned(op):
        axis = static.integer_of(op.inputs[2]) or 0
        return [[Rows(op.inputs[1], rows.to_first_axis(given, axis), axis)]]
    if read is None or has_custom_gradient(op):
        return None
    if op.type != "TensorListGetItem" and read.source not in sparse:
        return None
    index = read.checked_index(read.index, read.source)
    is_lookup = op.type == "GatherV2" and read.axis == 0 and not rows.is_scanned(op)
    return [[Rows(index, given, read.axis, is_lookup)]]


def _write_gradient(op: tf.Operation, given: tf.Tensor) -> list[list[Part]]:
    """Needs only the shape of the item, where TensorFlow's rule would keep its value."""
    items, index, item = op.inputs
    rest = rows.lists.tensor_list_set_item(given, index, cotangents.zeros_for(item))
    # Under XLA a list has the same size throughout.
    if op.get_attr("resize_if_index_out_of_bounds") and not graphs.is_for_xla(op.graph):
        rest = cotangents.resized_like(rest, items)
    return [[rest], [], [cotangents.item_of(given, index, item)]]


def _gather_gradient(op: tf.Operation, given: tf.Tensor) -> list[list[Part]]:
    """TensorFlow's rule scatters, which XLA cannot do and which drops repeated indices."""
    items, indices = op.inputs[:2]
    if graphs.is_for_xla(op.graph):
        # Unlike its length, the shape of the stacked list is a constant to XLA.
        length = tf.shape(rows.stacked(items))[0]
        return [[rows.as_list(tf.math.unsorted_segment_sum(given, indices, length))]]
    if indices.op.type == "Range":
        return _op_gradient(op, [given])
    distinct, places = tf.unique(indices)
    totals = tf.math.unsorted_segment_sum(given, places, tf.size(distinct))
    shape = rows.lists.tensor_list_element_shape(items, shape_type=tf.int32)
    blank = rows.lists.tensor_list_reserve(shape, rows.lists.tensor_list_length(items), given.dtype)
    return [[rows.lists.tensor_list_scatter(totals, distinct, input_handle=blank)]]


def _op_gradient(op: tf.Operation, given: Sequence[tf.Tensor | None]) -> list[list[Part]]:
    function = _gradient_function(op)
    if function is None:
        return []
    filled = [
        cotangents.zeros_for(t) if g is None and cotangents.is_differentiable(t) else g
        for t, g in zip(op.outputs, given)
    ]
    gradients = function(op, *filled)
    gradients = gradients if isinstance(gradients, (list, tuple)) else [gradients]
    if len(gradients) != len(op.inputs):
        raise ValueError(
            f"The gradient of {op.name} ({op.type}) has {len(gradients)} entries for "
            f"{len(op.inputs)} inputs."
        )
    return [[] if g is None else [cotangents.as_part(g)] for g in gradients]


def _gradient_function(op: tf.Operation) -> Callable | None:
    try:
        return internals.ops.get_gradient_function(op)
    except LookupError:
        if op.graph._is_function(op.type):
            return functions.find(op.graph, op.type).python_grad_func or _symbolic_gradient
        raise LookupError(
            f"No gradient defined for operation '{op.name}' (op type: {op.type}), inside a loop "
            "or conditional. Wrap its result in tf.stop_gradient, or give it a tf.custom_gradient."
        ) from None


def _symbolic_gradient(op: tf.Operation, *given: tf.Tensor) -> list[tf.Tensor]:
    return internals.gradients_util._SymGrad(op, given)
