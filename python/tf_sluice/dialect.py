"""Moves graphs between TensorFlow's If, Case and While ops and Sluice's.

The two dialects share their signatures, so a move renames nodes and touches nothing else.
Functions keep their names. Arguments are left unchanged.
"""

from collections.abc import Iterator, Mapping

from tensorflow.core.framework import graph_pb2, node_def_pb2

_STOCK_OPS = ("If", "StatelessIf", "Case", "StatelessCase", "While", "StatelessWhile")

SLUICE_NAMES: Mapping[str, str] = {op: "Sluice" + op for op in _STOCK_OPS}
STOCK_NAMES: Mapping[str, str] = {
    **{ours: stock for stock, ours in SLUICE_NAMES.items()},
    "SluiceXlaIf": "If",
    "SluiceXlaWhile": "While",
}


def all_nodes(graph_def: graph_pb2.GraphDef) -> Iterator[node_def_pb2.NodeDef]:
    """Yields the nodes of the graph, then those of each function in its library."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def to_sluice(graph_def: graph_pb2.GraphDef) -> graph_pb2.GraphDef:
    """Returns a copy whose conditionals and loops run on Sluice's kernels."""
    return _renamed(graph_def, SLUICE_NAMES)


def to_stock(graph_def: graph_pb2.GraphDef) -> graph_pb2.GraphDef:
    """Returns a copy that loads without Sluice."""
    return _renamed(graph_def, STOCK_NAMES)


def _renamed(graph_def: graph_pb2.GraphDef, names: Mapping[str, str]) -> graph_pb2.GraphDef:
    result = graph_pb2.GraphDef()
    result.CopyFrom(graph_def)
    for node in all_nodes(result):
        node.op = names.get(node.op, node.op)
    return result
