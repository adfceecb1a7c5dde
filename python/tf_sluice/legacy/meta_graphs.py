"""Converts a whole model, and brings its signatures and collections up to date."""

import dataclasses
from collections.abc import Iterator, Sequence, Set
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import AssetFileDef

from tf_sluice import dialect
from tf_sluice import tf_internals as internals
from tf_sluice.legacy import graphs
from tf_sluice.legacy.convert import functionalize
from tf_sluice.legacy.model_files import MetaGraphDef, Model
from tf_sluice.library import native

_Keys = tf.compat.v1.GraphKeys
_CONTEXT_KEYS = (_Keys.COND_CONTEXT, _Keys.WHILE_CONTEXT)
_SETUP_KEYS = (
    "saved_model_main_op",
    "legacy_init_op",
    _Keys.TABLE_INITIALIZERS,
    _Keys.ASSET_FILEPATHS,
)
_SETUP_SIGNATURE = "__saved_model_init_op"


def functionalize_model(model: Model, outputs: Sequence[str] | None = None) -> Model:
    """With `outputs`, keeps what they need and what it takes to restore and initialize them."""
    if not model.meta_graphs:
        return dataclasses.replace(model, proto=functionalize(model.proto, outputs))
    proto = type(model.proto)()
    proto.CopyFrom(model.proto)
    result = dataclasses.replace(model, proto=proto)
    present = [graphs.nodes_by_name(each.graph_def) for each in result.meta_graphs]
    for name in map(graphs.node_name, outputs or ()):
        if not any(name in nodes for nodes in present):
            raise graphs.ModelError(f"the graph has no node named '{name}'")
    for meta_graph, nodes in zip(result.meta_graphs, present):
        _convert(meta_graph, outputs and [o for o in outputs if graphs.node_name(o) in nodes])
    return result


def assets(meta_graph: MetaGraphDef) -> list[AssetFileDef]:
    packed = meta_graph.collection_def.get("saved_model_assets")
    older = (
        [AssetFileDef.FromString(item.value) for item in packed.any_list.value] if packed else []
    )
    return [*meta_graph.asset_file_def, *older]


def mentioned_names(proto: Any) -> Iterator[str]:
    """The names of tensors and ops in a signature's tensor, a variable, a saver or the like."""
    for field, value in proto.ListFields():
        for item in value if field.is_repeated else [value]:
            if field.message_type is not None and field.name != "tensor_shape":
                yield from mentioned_names(item)
            elif field.name.endswith("name") and field.name not in ("full_name", "filename"):
                yield item


def _convert(meta_graph: MetaGraphDef, outputs: Sequence[str] | None) -> None:
    graph_def = meta_graph.graph_def
    if meta_graph.object_graph_def.nodes:
        if outputs or any(native.is_v1_control_flow(n.op) for n in dialect.all_nodes(graph_def)):
            raise graphs.ModelError("this is a TF2 SavedModel; only TF1 models can be rewritten")
        return
    before = set(graphs.nodes_by_name(graph_def))
    if outputs is not None:
        support = [name for name in _support(meta_graph) if graphs.node_name(name) in before]
        outputs = [*outputs, *support, *_inputs_of_kept_signatures(meta_graph, outputs)]
    graph_def.CopyFrom(functionalize(graph_def, outputs))
    _forget(meta_graph, before - set(graphs.nodes_by_name(graph_def)))
    if meta_graph.meta_info_def.HasField("stripped_op_list"):
        op_list = internals.meta_graph.stripped_op_list_for_graph(graph_def)
        meta_graph.meta_info_def.stripped_op_list.CopyFrom(op_list)


def _support(meta_graph: MetaGraphDef) -> Iterator[str]:
    for proto in [meta_graph.saver_def, *assets(meta_graph)]:
        yield from mentioned_names(proto)
    for key, collection in sorted(meta_graph.collection_def.items()):
        if key in _SETUP_KEYS:
            yield from collection.node_list.value
        elif key in (_Keys.GLOBAL_VARIABLES, _Keys.LOCAL_VARIABLES):
            for item in collection.bytes_list.value:
                yield from _names_in_item(key, item)
    if _SETUP_SIGNATURE in meta_graph.signature_def:
        yield from _names_in(meta_graph.signature_def[_SETUP_SIGNATURE].outputs)


def _inputs_of_kept_signatures(meta_graph: MetaGraphDef, outputs: Sequence[str]) -> Iterator[str]:
    needed = graphs.ancestors(graphs.nodes_by_name(meta_graph.graph_def), outputs)
    for _, signature in sorted(meta_graph.signature_def.items()):
        if any(graphs.node_name(name) in needed for name in _names_in(signature.outputs)):
            yield from _names_in(signature.inputs)


def _names_in(tensors: Any) -> list[str]:
    return [name for key in sorted(tensors) for name in mentioned_names(tensors[key])]


def _names_in_item(key: str, item: bytes) -> list[str]:
    kind = internals.ops.get_collection_proto_type(key)
    return list(mentioned_names(kind.FromString(item))) if kind else []


def _forget(meta_graph: MetaGraphDef, gone: Set[str]) -> None:
    """Removes each entry that names a node in `gone`."""

    def applies(names: Any) -> bool:
        return gone.isdisjoint(map(graphs.node_name, names))

    for key, signature in list(meta_graph.signature_def.items()):
        for role, tensor in list(signature.outputs.items()):
            if not applies(mentioned_names(tensor)):
                del signature.outputs[role]
        if not signature.outputs or not applies(_names_in(signature.inputs)):
            del meta_graph.signature_def[key]
    for key, collection in list(meta_graph.collection_def.items()):
        if collection.HasField("node_list"):
            values = collection.node_list.value
            values[:] = [name for name in values if applies([name])]
        elif collection.HasField("bytes_list"):
            values = collection.bytes_list.value
            values[:] = [
                item
                for item in values
                if key not in _CONTEXT_KEYS and applies(_names_in_item(key, item))
            ]
        else:
            continue
        if not values:
            del meta_graph.collection_def[key]
