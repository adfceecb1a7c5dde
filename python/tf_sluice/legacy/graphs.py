"""Reads and edits the flat node list of a GraphDef, without importing it."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from tf_sluice import tf_internals as internals

PLACEHOLDER_OPS = ("Placeholder", "PlaceholderV2")
VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
FIRST_SCALAR_VERSION = 22
"""In older graphs, a placeholder of unknown shape is written like a scalar."""


class ModelError(ValueError):
    """A model file, or a request about one, is not usable. The message is for the user."""


def node_name(reference: str) -> str:
    """`a` for `a`, `a:1` and `^a`."""
    return reference.removeprefix("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    """Adds `:0` to a name that has no port."""
    return reference if ":" in reference else reference + ":0"


def nodes_by_name(graph_def: GraphDef) -> dict[str, NodeDef]:
    return {node.name: node for node in graph_def.node}


def readers_of(graph_def: GraphDef) -> Mapping[str, list[tuple[NodeDef, int]]]:
    """For each tensor name, and each `^node`, the nodes that take it and at which input."""
    readers = collections.defaultdict(list)
    for node in graph_def.node:
        for position, source in enumerate(node.input):
            readers[source if source[:1] == "^" else tensor_name(source)].append((node, position))
    return readers


def ancestors(nodes: Mapping[str, NodeDef], roots: Iterable[str]) -> set[str]:
    """The names of the nodes that `roots` need, their own included."""
    found: set[str] = set()
    pending = list(roots)
    while pending:
        name = node_name(pending.pop())
        if name not in nodes:
            raise ModelError(f"the graph has no node named '{name}'")
        if name not in found:
            found.add(name)
            pending += nodes[name].input
    return found


def pruned(graph_def: GraphDef, roots: Iterable[str]) -> GraphDef:
    """A copy with just what `roots` need."""
    kept = ancestors(nodes_by_name(graph_def), roots)
    result = GraphDef(versions=graph_def.versions, library=graph_def.library)
    result.node.extend(node for node in graph_def.node if node.name in kept)
    for node in result.node:
        # Colocation names nodes that may be gone, and means nothing on one device.
        node.attr.pop("_class", None)
        node.device = ""
    return result


def rewrite(node: NodeDef, op: str, inputs: Iterable[str], **attrs: Any) -> NodeDef:
    """Makes `node` an `op`, keeping its control inputs and the attributes that `op` also has."""
    declared = {attr.name for attr in internals.op_def_registry.get(op).attr}
    node.op = op
    node.input[:] = [*inputs, *(source for source in node.input if source[:1] == "^")]
    node.ClearField("experimental_type")
    for key in set(node.attr) - declared:
        del node.attr[key]
    for key in declared & set(attrs):
        node.attr[key].CopyFrom(attrs[key])
    return node


def type_attr(dtype: Any) -> tf.compat.v1.AttrValue:
    return tf.compat.v1.AttrValue(type=tf.as_dtype(dtype).as_datatype_enum)


def make_constant(node: NodeDef, value: Any, dtype: tf.DType) -> NodeDef:
    tensor = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(value, dtype))
    return rewrite(node, "Const", [], dtype=type_attr(dtype), value=tensor)


def make_placeholder(node: NodeDef, spec: tf.TensorSpec) -> NodeDef:
    del node.input[:]
    shape = tf.compat.v1.AttrValue(shape=spec.shape.as_proto())
    return rewrite(node, "Placeholder", [], dtype=type_attr(spec.dtype), shape=shape)


def placeholder_spec(node: NodeDef, graph_def: GraphDef) -> tf.TensorSpec:
    shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
    is_old = graph_def.versions.producer < FIRST_SCALAR_VERSION and node.op == "Placeholder"
    if shape.rank == 0 and is_old:
        shape = tf.TensorShape(None)
    return tf.TensorSpec(shape, tf.as_dtype(node.attr["dtype"].type))


def imported(graph_def: GraphDef) -> tf.Graph:
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def add_node(graph_def: GraphDef, nodes: dict[str, NodeDef], stem: str) -> NodeDef:
    """Adds an empty node with an unused name, to the graph and to `nodes`."""
    name = stem
    while name in nodes:
        name = f"{stem}_{len(nodes)}" if name == stem else name + "_"
    nodes[name] = graph_def.node.add(name=name)
    return nodes[name]
