"""`functionalize`: the Python face of the C++ pass that converts TF1 control flow."""

from collections.abc import Callable, Iterable

from google.protobuf import message
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tf_sluice import dialect
from tf_sluice.library import native


class FunctionalizeError(ValueError):
    """The graph is malformed, or its control flow has no structured meaning."""


def functionalize(
    graph_def: GraphDef,
    outputs: Iterable[str] | str | None = None,
    *,
    node_filter: Callable[[NodeDef], bool] | None = None,
    include_functions: bool = True,
) -> GraphDef:
    """Returns a new graph with stock If, Case and While in place of TF1 control flow.

    Args:
      graph_def: the graph, which is left unchanged.
      outputs: names of ops or tensors. If given, only what they need is kept.
      node_filter: is asked about each TF1 control-flow node. A construct that it rejects stays.
      include_functions: whether to convert the functions that the graph calls, too.

    Raises:
      FunctionalizeError: with the nodes at fault and the reason.
    """
    if not isinstance(graph_def, GraphDef):
        raise TypeError(f"functionalize takes a GraphDef, but got a {type(graph_def).__name__}.")
    names = None if outputs is None else as_names(outputs)
    rejected = set() if node_filter is None else _rejected_nodes(graph_def, node_filter)
    try:
        serialized = graph_def.SerializeToString()
    except message.EncodeError as error:
        raise FunctionalizeError("the graph is larger than 2 GiB") from error
    converted, refusal = native.functionalize(serialized, names, rejected, include_functions)
    if refusal is not None:
        raise FunctionalizeError(refusal.decode(errors="backslashreplace"))
    result = GraphDef.FromString(converted)
    return dialect.to_stock(result) if b"Sluice" in converted else result


def as_names(names: Iterable[str] | str) -> list[str]:
    """Takes one name or several, and checks that they are strings."""
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"Expected the name of an op or tensor, but got {name!r}.")
    return listed


def _rejected_nodes(
    graph_def: GraphDef, node_filter: Callable[[NodeDef], bool]
) -> set[tuple[str, str]]:
    bodies = [("", graph_def.node)]
    bodies += [(each.signature.name, each.node_def) for each in graph_def.library.function]
    return {
        (function, node.name)
        for function, nodes in bodies
        for node in nodes
        if native.is_v1_control_flow(node.op) and not node_filter(node)
    }
