"""Keeps lists inside a compiled function when a tape outside it asks for the gradient.

TensorFlow then builds the backward pass as a second function, and each forward tensor that it
mentions becomes a result of the first. XLA can return no list, so dense tensors go in their place.
"""

import tensorflow as tf

from tf_sluice.ir import graphs, rows


def pass_lists_densely(forward: tf.Graph) -> None:
    """Replaces the lists that the current graph has captured from `forward` so far."""
    graph = tf.compat.v1.get_default_graph()
    if graph is forward or isinstance(graph, graphs.InnerGraph) or not graph.building_function:
        return
    for outer, inner in list(graph.captures):
        if outer.dtype != tf.variant or getattr(outer, "graph", None) is not forward:
            continue
        with graphs.clear_control_inputs():
            stand_in = rows.as_list(graph.capture(rows.stacked_beside(outer)))
        graphs.reroute(inner, stand_in)
        graph.function_captures.pop(id(outer), is_by_ref=False)
        graph.inputs = [t for t in graph.inputs if t is not inner]
