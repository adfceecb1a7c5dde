"""Rewrites TF1 reference variables as resource variables, in a graph with Switch and Merge nodes.

Each reference becomes the variable's handle. An op that took it for a value gets a read, and an op
that changed it becomes its resource form followed by an Identity of the handle.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.legacy import graphs
from tf_sluice.legacy.graphs import GraphDef, NodeDef

_RENAMED = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
}


def replace_reference_variables(graph_def: GraphDef, fetches: Sequence[str]) -> list[str]:
    """Edits `graph_def` in place, and returns the names that now give `fetches`."""
    nodes = graphs.nodes_by_name(graph_def)
    readers = graphs.readers_of(graph_def)
    variables = [node for node in graph_def.node if node.op in ("Variable", "VariableV2")]
    pending = [(f"{node.name}:0", node.attr["dtype"].type) for node in variables]
    handles = dict(pending)
    changers = {}
    reads = []
    while pending:
        handle, dtype = pending.pop()
        for node, position in readers.get(handle, ()):
            op_def = internals.op_def_registry.get(node.op)
            if not op_def or not op_def.input_arg[min(position, len(op_def.input_arg) - 1)].is_ref:
                reads.append((node, position, dtype))
            elif node.name not in changers:
                changers[node.name] = node
                for port, output in enumerate(op_def.output_arg):
                    if output.is_ref:
                        handles[f"{node.name}:{port}"] = dtype
                        pending.append((f"{node.name}:{port}", dtype))

    def read(handle: str, dtype: int, after: Sequence[str] = ()) -> str:
        node = graphs.add_node(graph_def, nodes, graphs.node_name(handle) + "/value")
        node.input.extend(after)
        return graphs.rewrite(node, "ReadVariableOp", [handle], dtype=graphs.type_attr(dtype)).name

    for node, position, dtype in reads:
        # A reference is read when its reader runs. A Merge ignores dead control inputs.
        after = [name for name in node.input if name[:1] == "^" and node.op != "Merge"]
        node.input[position] = read(node.input[position], dtype, after)
    for node in changers.values():
        _use_handle(node, graph_def, nodes)
    for node in variables:
        graphs.rewrite(node, "VarHandleOp", [])
    return [
        read(name, handles[tensor]) if (tensor := graphs.tensor_name(name)) in handles else name
        for name in fetches
    ]


def _use_handle(node: NodeDef, graph_def: GraphDef, nodes: dict[str, NodeDef]) -> None:
    inputs = [name for name in node.input if name[:1] != "^"]
    resource = graphs.type_attr(tf.resource)
    if node.op.startswith("Ref") and node.op != "RefSelect":
        graphs.rewrite(node, node.op.removeprefix("Ref"), inputs, T=resource)
        return
    op = _RENAMED.get(node.op, "Resource" + node.op)
    op_def = internals.op_def_registry.get(op)
    if op_def is None:
        raise graphs.ModelError(f"{node.op} '{node.name}' has no form for resource variables")
    dtype = graphs.type_attr(node.attr["T" if "T" in node.attr else "dtype"].type)
    if op_def.output_arg:
        graphs.rewrite(node, op, inputs, dtype=dtype)
        return
    change = graphs.add_node(graph_def, nodes, node.name + "/change")
    name = change.name
    change.CopyFrom(node)
    change.name = name
    graphs.rewrite(change, op, inputs, dtype=dtype)
    node.input.append("^" + name)
    graphs.rewrite(node, "Identity", inputs[:1], T=resource)
