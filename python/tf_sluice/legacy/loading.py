"""`load_legacy`: a TF1 model as a function that runs on Sluice's kernels.

The graph is converted anew for each trace, with the caller's shapes in place of the model's, so
that the loops have static shapes wherever the caller's inputs do.
"""

import os
import uuid
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sluice import dialect
from tf_sluice import tf_internals as internals
from tf_sluice.ir import functions
from tf_sluice.ir.block import Block
from tf_sluice.legacy import graphs, model_files, state
from tf_sluice.legacy.convert import as_names, functionalize
from tf_sluice.legacy.graphs import GraphDef, ModelError
from tf_sluice.legacy.ref_variables import replace_reference_variables
from tf_sluice.legacy.tensor_arrays import refine_element_shapes, replace_tensor_arrays
from tf_sluice.restage import restage


def load_legacy(
    path: str | os.PathLike[str],
    inputs: str | Sequence[str] | Mapping[str, str],
    outputs: Any,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
) -> "LegacyFunction":
    """Loads a TF1 model as a function that can be called, differentiated and compiled.

    Args:
      path: a GraphDef (binary or text), a `.meta` file or a TF1 SavedModel.
      inputs: the names of the tensors that become the arguments, in order. They need not be
        placeholders. The keys of a mapping also serve as keywords.
      outputs: a tensor's name, or any structure of names, which the result will mirror.
      checkpoint: the prefix from which to restore variables, if not the model's own.

    Raises:
      ValueError: if the file, a name or the model's control flow is not usable.
    """
    keywords = list(inputs) if isinstance(inputs, Mapping) else []
    names = as_names(inputs.values() if isinstance(inputs, Mapping) else inputs)
    prefix = None if checkpoint is None else os.fspath(checkpoint)
    with tf.init_scope():
        return LegacyFunction(model_files.read(path), names, keywords, outputs, prefix)


class LegacyFunction(tf.Module):
    """What `load_legacy` returns. `variables` and `trainable_variables` hold the model's state."""

    def __init__(
        self,
        model: model_files.Model,
        inputs: list[str],
        keywords: list[str],
        outputs: Any,
        checkpoint: str | None,
    ) -> None:
        super().__init__()
        fetches = as_names(tf.nest.flatten(outputs))
        graph_def, placeholders, fetches = _cut_at_inputs(model.graph_def, inputs, fetches)
        nodes = graphs.nodes_by_name(graph_def)
        specs = [graphs.placeholder_spec(nodes[name], graph_def) for name in placeholders]
        setup = state.plan(model, nodes.keys() - set(placeholders), checkpoint)
        state.fill_in_files(graph_def, setup)
        for node in graph_def.node:
            if node.op in graphs.PLACEHOLDER_OPS and node.name not in placeholders:
                raise ModelError(f"the outputs also need '{node.name}'; add it to `inputs`")
        self._state = _load_variables(model, graph_def, setup, bool(checkpoint or model.checkpoint))
        for handle in _fill_tables(model, graph_def, setup):
            weakref.finalize(self, _destroy, handle)

        fetches = replace_reference_variables(graph_def, fetches)
        for name, variable in self._state.items():
            nodes[name].attr["shape"].shape.CopyFrom(variable.shape.as_proto())
        self._program = _Program(
            graph_def, placeholders, specs, self._state, fetches, outputs, keywords
        )
        self._program.convert(specs, refine=False)  # A refusal belongs here, not in the first call.
        self._general = tf.function(self._program.trace, specs, autograph=False)
        self._traced = tf.function(self._program.trace, autograph=False)
        self._eager = tf.function(self._program.trace, autograph=False, reduce_retracing=True)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._program.bind(args, kwargs)
        try:
            return (self._eager if tf.executing_eagerly() else self._traced)(*arguments)
        except ValueError:
            # A branch that these shapes never take may not even build with them.
            self._program.check(arguments)
            self._eager = self._traced = self._general
        return self._general(*arguments)

    def get_concrete_function(self, *specs: Any) -> Any:
        """The function for these tensors or `TensorSpec`s; by default for the model's own."""
        return self._traced.get_concrete_function(*(specs or self._program.specs))


class _Program:
    """The prepared graph. It is kept apart so that `tf.Module` does not track its contents."""

    def __init__(
        self,
        graph_def: GraphDef,
        placeholders: list[str],
        specs: list[tf.TensorSpec],
        variables: Mapping[str, tf.Variable],
        fetches: list[str],
        structure: Any,
        keywords: list[str],
    ) -> None:
        self._graph_def, self._placeholders, self.specs = graph_def, placeholders, specs
        self._variables, self._fetches = dict(variables), fetches
        self._structure, self._keywords = structure, keywords
        self._lists = replace_tensor_arrays(graph_def, fetches)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tf.Tensor]:
        args = [*args, *(kwargs.pop(key) for key in self._keywords[len(args) :] if key in kwargs)]
        if kwargs or len(args) != len(self.specs):
            raise TypeError(f"The model takes the inputs {self._keywords or self._placeholders}.")
        return [tf.convert_to_tensor(value, spec.dtype) for value, spec in zip(args, self.specs)]

    def check(self, arguments: Sequence[Any]) -> None:
        for name, spec, argument in zip(self._placeholders, self.specs, arguments):
            if not spec.is_compatible_with(tf.TensorSpec(argument.shape, argument.dtype)):
                raise ValueError(
                    f"Input '{name}' must be {spec.dtype.name} of shape {spec.shape}, "
                    f"but is {argument.dtype.name} of shape {argument.shape}."
                ) from None

    def convert(self, arguments: Sequence[Any], refine: bool = True) -> GraphDef:
        self.check(arguments)
        graph_def = GraphDef()
        graph_def.CopyFrom(self._graph_def)
        graph_def.versions.producer = max(graph_def.versions.producer, graphs.FIRST_SCALAR_VERSION)
        nodes = graphs.nodes_by_name(graph_def)
        for name, spec, argument in zip(self._placeholders, self.specs, arguments):
            shape = spec.shape.merge_with(argument.shape)
            graphs.make_placeholder(nodes[name], tf.TensorSpec(shape, spec.dtype))
        for node in graph_def.node:
            if node.op == "Merge":
                node.attr.pop("_output_shapes", None)
        kept = [*self._fetches, *self._placeholders, *self._variables]
        converted = functionalize(graph_def, kept)
        while refine and refine_element_shapes(graph_def, self._lists, converted):
            converted = functionalize(graph_def, kept)
        return dialect.to_sluice(converted)

    def trace(self, *arguments: tf.Tensor) -> Any:
        graph_def = self.convert(arguments)
        handles = [variable.handle for variable in self._variables.values()]
        for variable in self._variables.values():
            internals.resource_variable_ops.variable_accessed(variable)
        graph = internals.func_graph.FuncGraph("legacy")
        with graph.as_default():
            tf.import_graph_def(graph_def, name="")
        inputs = [
            graph.get_tensor_by_name(f"{n}:0") for n in [*self._placeholders, *self._variables]
        ]
        outputs = [graph.get_tensor_by_name(graphs.tensor_name(name)) for name in self._fetches]
        outer = tf.compat.v1.get_default_graph()
        # Imported functions do not know those that they call, so they are all handed on.
        names = [function.signature.name for function in graph_def.library.function]
        functions.add_to_graph([functions.find(graph, name) for name in names], outer)
        captured = [outer.capture(handle) for handle in handles]
        results = restage(Block(graph, tuple(inputs), tuple(outputs), ()), [*arguments, *captured])
        return tf.nest.pack_sequence_as(self._structure, results)


def _cut_at_inputs(
    graph_def: GraphDef, inputs: Sequence[str], fetches: Sequence[str]
) -> tuple[GraphDef, list[str], list[str]]:
    """Returns the graph between inputs and fetches, with its placeholders and the new fetches."""
    inputs = [graphs.tensor_name(name) for name in inputs]
    if len(set(inputs)) < len(inputs):
        raise ModelError(f"an input is named twice in {inputs}")
    graph_def = graphs.pruned(graph_def, [*fetches, *inputs])
    nodes = graphs.nodes_by_name(graph_def)
    computed = [n for n in inputs if nodes[graphs.node_name(n)].op not in graphs.PLACEHOLDER_OPS]
    graph = graphs.imported(functionalize(graph_def, computed))
    renamed = {}
    for name in computed:
        tensor = graph.get_tensor_by_name(name)
        placeholder = graphs.add_node(graph_def, nodes, graphs.node_name(name) + "/fed")
        graphs.make_placeholder(placeholder, tf.TensorSpec(tensor.shape, tensor.dtype.base_dtype))
        renamed[name] = placeholder.name
        if len(tensor.op.outputs) == 1:
            renamed["^" + tensor.op.name] = "^" + placeholder.name
    for source, readers in graphs.readers_of(graph_def).items():
        for node, position in readers if source in renamed else ():
            node.input[position] = renamed[source]
    placeholders = [renamed.get(name, graphs.node_name(name)) for name in inputs]
    fetches = [renamed.get(name, name) for name in map(graphs.tensor_name, fetches)]
    return graphs.pruned(graph_def, [*fetches, *placeholders]), placeholders, fetches


def _load_variables(
    model: model_files.Model, graph_def: GraphDef, setup: state.Setup, is_restored: bool
) -> dict[str, tf.Variable]:
    nodes = [node for node in graph_def.node if node.op in graphs.VARIABLE_OPS]
    if not nodes:
        return {}
    if setup.initialized and not is_restored and (others := _stray_checkpoints(model)):
        raise ModelError(
            f"{model.file} has no checkpoint of its own name, but others lie beside it. "
            f"Say which holds its variables, as in checkpoint={others[-1]!r}"
        )
    if setup.initialized:
        warnings.warn(
            f"No checkpoint of {model.file} holds {len(setup.initialized)} of its variables, such "
            f"as '{setup.initialized[0]}'. They start from their initializers.",
            stacklevel=4,
        )
    source = state.graph_for(model, [*setup.ops, *(node.name for node in nodes)], setup)
    with graphs.imported(source).as_default() as graph:
        tensors = [graph.get_tensor_by_name(node.name + ":0") for node in nodes]
        reads = [
            tf.raw_ops.ReadVariableOp(resource=tensor, dtype=node.attr["dtype"].type)
            if tensor.dtype == tf.resource
            else tensor
            for node, tensor in zip(nodes, tensors)
        ]
    with state.session(graph, setup) as session:
        values = session.run(reads)
    trainable = state.trainable_names(model)
    return {
        node.name: tf.Variable(
            value,
            trainable=read.dtype.is_floating and (trainable is None or node.name in trainable),
            name=node.name,
            shape=read.shape if read.shape.is_compatible_with(value.shape) else None,
        )
        for node, read, value in zip(nodes, reads, map(np.asarray, values))
    }


def _stray_checkpoints(model: model_files.Model) -> list[str]:
    """The prefixes beside the model that it could restore, and that have no graph of their own."""
    indexes = model.file.parent.glob("*.index") if model.meta_graph.HasField("saver_def") else ()
    return sorted(str(i.with_suffix("")) for i in indexes if not i.with_suffix(".meta").exists())


def _fill_tables(
    model: model_files.Model, graph_def: GraphDef, setup: state.Setup
) -> list[tf.Tensor]:
    """Gives each table a name of its own in this process, fills it, and returns the handles."""
    tables = {node.name: node for node in graph_def.node if "HashTable" in node.op}
    if not tables:
        return []
    source = state.graph_for(model, [*setup.ops, *tables], setup)
    for node in source.node:
        if node.name in tables:
            node.attr["shared_name"].s = tables[node.name].attr["shared_name"].s = (
                uuid.uuid4().hex.encode()
            )
    wrapped = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(source, name=""), [])
    ops = map(wrapped.graph.get_operation_by_name, setup.ops)
    fillers = [op for op in ops if op.inputs[0].op.name in tables]
    handles = [name + ":0" for name, node in tables.items() if node.op.endswith("V2")]
    return wrapped.prune([], [handles, fillers])()[0]


def _destroy(handle: tf.Tensor) -> None:
    with tf.init_scope():
        tf.raw_ops.DestroyResourceOp(resource=handle)
