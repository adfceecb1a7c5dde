"""Finds how to fill the variables and tables that some outputs read, and nothing else.

A variable is restored from the model's checkpoint where that holds it, and otherwise initialized.
The model's own restore and init ops are never run whole: they may do anything.
"""

import dataclasses
import graphlib
import pathlib
from collections.abc import Iterable, Iterator, Mapping

import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from tf_sluice.legacy import graphs, meta_graphs
from tf_sluice.legacy.graphs import GraphDef, NodeDef
from tf_sluice.legacy.model_files import Model

_ASSIGN_OPS = ("Assign", "AssignVariableOp")
_TABLE_FILLERS = ("InitializeTable", "LookupTableImport")


@dataclasses.dataclass
class Setup:
    """Ops to run before the outputs.

    Attributes:
      waves: lists of op names. Each list needs the earlier ones to have run.
      files: the path to put in each tensor that names the checkpoint or an asset.
      initialized: the variables that no checkpoint holds.
    """

    waves: list[list[str]] = dataclasses.field(default_factory=list)
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    initialized: list[str] = dataclasses.field(default_factory=list)

    @property
    def ops(self) -> list[str]:
        return [name for wave in self.waves for name in wave]


def plan(model: Model, needed: set[str], checkpoint: str | None = None) -> Setup:
    """Plans for the nodes named in `needed`. `checkpoint` takes the place of the model's own."""
    nodes = graphs.nodes_by_name(model.graph_def)
    saver = model.meta_graph.saver_def
    setup = Setup(files=dict(_asset_paths(model)))
    if checkpoint is not None and not saver.restore_op_name:
        raise graphs.ModelError(f"{model.file} has no saver with which to read a checkpoint")
    prefix = checkpoint or model.checkpoint
    restoring = graphs.ancestors(nodes, [saver.restore_op_name]) if saver.restore_op_name else set()
    fillers = _initializers(model, nodes, restoring)
    restored = {}
    if prefix and restoring:
        setup.files[graphs.node_name(saver.filename_tensor_name)] = str(prefix)
        restored = _fillers_among(nodes[name] for name in sorted(restoring))
    elif _is_saved_with_variables(model, nodes, needed):
        raise graphs.ModelError(f"{model.file.parent} lacks its variables/variables.index")

    fillers |= restored
    waits: dict[str, set[str]] = {}
    pending = fillers.keys() & needed
    while pending:
        name = pending.pop()
        waits[name] = (graphs.ancestors(nodes, [fillers[name]]) & fillers.keys()) - {name}
        pending |= waits[name] - waits.keys()
    sorter = graphlib.TopologicalSorter(waits)
    sorter.prepare()
    while wave := sorted(sorter.get_ready()):
        setup.waves.append([fillers[name] for name in wave])
        sorter.done(*wave)
    setup.initialized = sorted(
        name for name in waits.keys() - restored.keys() if nodes[name].op in graphs.VARIABLE_OPS
    )
    return setup


def graph_for(model: Model, roots: Iterable[str], setup: Setup) -> GraphDef:
    """The part of the graph that `roots` need, with the file names filled in."""
    graph_def = graphs.pruned(model.graph_def, roots)
    fill_in_files(graph_def, setup)
    return graph_def


def fill_in_files(graph_def: GraphDef, setup: Setup) -> None:
    for node in graph_def.node:
        if node.name in setup.files:
            graphs.make_constant(node, setup.files[node.name], tf.string)


def session(graph: tf.Graph, setup: Setup) -> tf.compat.v1.Session:
    """A session that runs `graph` as it is written, with the setup done."""
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    result = tf.compat.v1.Session(graph=graph, config=config)
    for wave in setup.waves:
        result.run(wave)
    return result


def trainable_names(model: Model) -> set[str] | None:
    """None for a bare graph, which does not say."""
    if not model.meta_graphs:
        return None
    listed = _variables(model, tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
    return {graphs.node_name(variable.variable_name) for variable in listed}


def _variables(model: Model, key: str) -> list[VariableDef]:
    collection = model.meta_graph.collection_def.get(key)
    return [*map(VariableDef.FromString, collection.bytes_list.value)] if collection else []


def _is_saved_with_variables(model: Model, nodes: Mapping[str, NodeDef], needed: set[str]) -> bool:
    return (
        hasattr(model.proto, "meta_graphs")
        and bool(model.meta_graph.saver_def.restore_op_name)
        and any(nodes[name].op in graphs.VARIABLE_OPS for name in needed)
    )


def _asset_paths(model: Model) -> Iterator[tuple[str, str]]:
    for asset in meta_graphs.assets(model.meta_graph):
        name = pathlib.PurePath(asset.filename)
        if name.is_absolute() or ".." in name.parts:
            raise graphs.ModelError(f"the asset '{asset.filename}' lies outside the model")
        yield graphs.node_name(asset.tensor_info.name), str(model.file.parent / "assets" / name)


def _fillers_among(nodes: Iterable[NodeDef]) -> dict[str, str]:
    return {
        graphs.node_name(node.input[0]): node.name
        for node in nodes
        if node.input and (node.op in _ASSIGN_OPS or node.op.startswith(_TABLE_FILLERS))
    }


def _initializers(
    model: Model, nodes: Mapping[str, NodeDef], restoring: set[str]
) -> dict[str, str]:
    found = _fillers_among(
        node
        for node in nodes.values()
        if node.name not in restoring
        and (node.op not in _ASSIGN_OPS or node.input[:1] == [node.name.removesuffix("/Assign")])
    )
    for variable in _variables(model, tf.compat.v1.GraphKeys.GLOBAL_VARIABLES):
        if graphs.node_name(variable.initializer_name) in nodes:
            name = graphs.node_name(variable.variable_name)
            found[name] = graphs.node_name(variable.initializer_name)
    return found
