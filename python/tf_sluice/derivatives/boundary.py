"""Decides what a function hands to its gradient, when a tape outside it asks for that.

TensorFlow then builds the backward pass as a second function, and each forward tensor that it
mentions becomes a result of the first. XLA can return no list, and a higher derivative
differentiates every result, whether or not the gradient varies with it.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import activity, cotangents
from tf_sluice.ir import graphs, rows
from tf_sluice.ir.block import skip_identities
from tf_sluice.ir.recording import Rules

_FULL_LISTS = ("TensorListReserve", "TensorListSetItem", "TensorListFromTensor")


def is_crossed(forward: tf.Graph) -> bool:
    """Whether the current graph is a function that holds the gradient of `forward`."""
    graph = tf.compat.v1.get_default_graph()
    return graph is not forward and graph.building_function and not graph.is_control_flow_graph


def pass_lists_densely(forward: tf.Graph) -> None:
    """Replaces the lists that the current graph has captured from `forward` so far."""
    graph = tf.compat.v1.get_default_graph()
    for outer, inner in _captures_from(forward):
        if _is_full_list(outer):
            with graphs.clear_control_inputs():
                _replace(outer, inner, rows.as_list(graph.capture(rows.stacked_beside(outer))))


def pass_constants_as_such(
    forward: tf.Graph, version: int, fillers: Sequence[tf.Tensor], gradients: Sequence[Any]
) -> None:
    """Stops derivatives at the captured tensors with which `gradients` do not vary.

    Args:
      forward: the graph that they come from.
      version: that of the current graph before `gradients` were built.
      fillers: the zeros that TensorFlow gave for ignored outputs, each of which captures one.
      gradients: those of one construct.
    """
    graph = tf.compat.v1.get_default_graph()
    added = graph.get_operations()[version:]
    own = {*added, *(t.op for t in fillers)}
    results = [t for t in tf.nest.flatten(gradients, expand_composites=True) if t is not None]
    varying = activity.reaching(added, results)
    for outer, inner in _captures_from(forward):
        if inner in varying or outer.dtype == tf.resource or not own.issuperset(inner.consumers()):
            continue
        if cotangents.is_differentiable(outer):
            _replace(outer, inner, graph.capture(_stopped_beside(outer)))


def _captures_from(forward: tf.Graph) -> list[tuple[tf.Tensor, tf.Tensor]]:
    captures = tf.compat.v1.get_default_graph().captures
    return [(outer, inner) for outer, inner in captures if getattr(outer, "graph", None) is forward]


def _replace(outer: tf.Tensor, inner: tf.Tensor, stand_in: tf.Tensor) -> None:
    if stand_in is inner:
        return
    graph = inner.graph
    graphs.reroute(inner, stand_in)
    graph.function_captures.pop(id(outer), is_by_ref=False)
    graph.inputs = [t for t in graph.inputs if t is not inner]


def _stopped_beside(tensor: tf.Tensor) -> tf.Tensor:
    """Always the same tensor, as TensorFlow repeats the gradient until it captures no new one."""
    for op in (tensor.op, *tensor.consumers()):
        if op.type == "StopGradient":
            return op.outputs[0]
    with graphs.beside(tensor.op):
        stopped = tf.raw_ops.StopGradient(input=tensor)
    internals.handle_data_util.copy_handle_data(tensor, stopped)
    return stopped


def _is_full_list(tensor: tf.Tensor) -> bool:
    """Stock loops push rows, and a dense tensor would not say how many they have pushed."""
    op = skip_identities(tensor).op
    if tensor.dtype != tf.variant:
        return False
    if op.type in ("ZerosLike", "AddN", "StopGradient"):
        return _is_full_list(op.inputs[0])
    is_ours = op.type.startswith("Sluice") or op._gradient_function is Rules.gradient
    return is_ours or op.type in _FULL_LISTS
