"""Keeps lists inside a compiled function when a tape outside it asks for the gradient.

TensorFlow then builds the backward pass as a second function, and each forward tensor that it
mentions becomes a result of the first. XLA can return no list, so dense tensors go in their place.
"""

import tensorflow as tf

from tf_sluice.ir import graphs, rows
from tf_sluice.ir.block import skip_identities
from tf_sluice.ir.recording import Rules

_FULL_LISTS = ("TensorListReserve", "TensorListSetItem", "TensorListFromTensor")


def pass_lists_densely(forward: tf.Graph) -> None:
    """Replaces the lists that the current graph has captured from `forward` so far."""
    graph = tf.compat.v1.get_default_graph()
    is_function = graph.building_function and not graph.is_control_flow_graph
    if graph is forward or not is_function:
        return
    for outer, inner in list(graph.captures):
        if getattr(outer, "graph", None) is not forward or not _is_full_list(outer):
            continue
        with graphs.clear_control_inputs():
            stand_in = rows.as_list(graph.capture(rows.stacked_beside(outer)))
        graphs.reroute(inner, stand_in)
        graph.function_captures.pop(id(outer), is_by_ref=False)
        graph.inputs = [t for t in graph.inputs if t is not inner]


def _is_full_list(tensor: tf.Tensor) -> bool:
    """Stock loops push rows, and a dense tensor would not say how many they have pushed."""
    op = skip_identities(tensor).op
    if tensor.dtype != tf.variant:
        return False
    if op.type in ("ZerosLike", "AddN"):
        return _is_full_list(op.inputs[0])
    is_ours = op.type.startswith("Sluice") or op._gradient_function is Rules.gradient
    return is_ours or op.type in _FULL_LISTS
