"""Describes a model: its likely inputs and outputs, and its tree of conds and loops."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import outline, regions
from tf_sluice import tf_internals as internals
from tf_sluice.legacy import graphs, meta_graphs
from tf_sluice.legacy.convert import functionalize
from tf_sluice.legacy.graphs import GraphDef, NodeDef
from tf_sluice.legacy.model_files import Model

_MOST_LISTED = 24
_HOUSEKEEPING_OPS = re.compile(
    r"Save|Restore|MergeV2Checkpoints|WriteFile|(Resource)?(Sparse)?Apply[A-Z]|.*Summary"
)
_NO_RESULT_OPS = re.compile(
    r"Const|Placeholder|Variable|VarHandleOp|(Var)?Is(Variable)?Initialized|Assign|(Ref)?Switch"
    r"|(Ref)?Enter|TensorArrayV|Stack"
)
_BOOKKEEPING_NAMES = re.compile(r"(^|/)(gradients(_\d+)?/|(switch_[tf]|pred_id|read)$|Read/)")
_EXIT_NAMES = re.compile(r"(^|/)Exit(_\d+)?$")
_LOOP_BOOKKEEPING = re.compile(r"(loop_counter|maximum_iterations)(_\d+)*$")


def likely_outputs(model: Model, graph_def: GraphDef | None = None) -> list[str]:
    """The outputs of the model's signatures, or else the results that nothing reads."""
    graph_def = graph_def or model.graph_def
    signed = [
        name
        for key, signature in sorted(model.meta_graph.signature_def.items())
        for _, tensor in sorted(signature.outputs.items())
        for name in meta_graphs.mentioned_names(tensor)
        if not key.startswith("__")
    ]
    if signed:
        return list(dict.fromkeys(signed))
    housekeeping = _descendants(graph_def, _HOUSEKEEPING_OPS)
    read = {
        graphs.node_name(source)
        for node in graph_def.node
        for source in node.input
        if not _BOOKKEEPING_NAMES.search(node.name) and node.name not in housekeeping
    }
    ends = [
        node.name
        for node in graph_def.node
        if node.name not in read
        and node.name not in housekeeping
        and _has_result(node)
        and not _BOOKKEEPING_NAMES.search(node.name)
    ]
    # In a model with inputs, what depends on none is a leftover.
    fed = _descendants(graph_def, re.compile("Placeholder(V2)?$"))
    ends = [name for name in ends if name in fed] or ends
    return [name + ":0" for name in [n for n in ends if not _EXIT_NAMES.search(n)] or ends]


def describe(model: Model) -> outline.Region:
    """The tree that `sluice inspect` prints. TF1 constructs appear as they would be converted."""
    graph_def = functionalize(model.graph_def)
    inputs = [
        _typed(node.name, graphs.placeholder_spec(node, graph_def))
        for node in graph_def.node
        if node.op.startswith("Placeholder") and node.attr["dtype"].type
    ]
    name = model.file.parent if model.file.stem == "saved_model" else model.file
    root = outline.Region(str(name), facts=[("nodes", str(len(model.graph_def.node)))])
    root.facts += _listed("inputs", inputs) + _listed("outputs", likely_outputs(model, graph_def))

    functions = {function.signature.name: function for function in graph_def.library.function}
    root.children = regions.find_regions(
        graph_def,
        lambda node, around: _facts(node, functions),
        sorted(model.meta_graph.object_graph_def.concrete_functions),
    )
    return root


def _facts(node: NodeDef, functions: Mapping[str, Any]) -> list[tuple[str, str]]:
    data = [graphs.node_name(source) for source in node.input if source[:1] != "^"]
    if node.op.endswith("While"):
        return _loop_facts(node, data, functions[node.attr["body"].func.name])
    results = [_typed("", spec) for spec in _output_specs(node, "Tout")]
    return [("on", data[0]), *_listed("reads", data[1:]), *_listed("results", results)]


def _loop_facts(node: NodeDef, initial: Sequence[str], body: Any) -> list[tuple[str, str]]:
    variables: list[str] = []
    invariants: list[str] = []
    signature = body.signature
    for name, spec, argument, result in zip(
        initial, _output_specs(node, "T"), signature.input_arg, signature.output_arg
    ):
        if not _LOOP_BOOKKEEPING.search(name):
            is_invariant = body.ret.get(result.name) == argument.name
            (invariants if is_invariant else variables).append(_typed(name, spec))
    return _listed("variables", variables) + _listed("invariants", invariants)


def _output_specs(node: NodeDef, types_key: str) -> list[tf.TensorSpec]:
    types = node.attr[types_key].list.type
    shapes = node.attr["output_shapes"].list.shape or [None] * len(types)
    return [tf.TensorSpec(tf.TensorShape(shape), dtype) for shape, dtype in zip(shapes, types)]


def _typed(name: str, spec: tf.TensorSpec) -> str:
    sizes = "..." if spec.shape.rank is None else ",".join(str(s) for s in spec.shape.as_list())
    return f"{name} {spec.dtype.name}[{sizes.replace('None', '?')}]".lstrip()


def _listed(label: str, items: Sequence[str]) -> list[tuple[str, str]]:
    if len(items) > _MOST_LISTED:
        items = [*items[:_MOST_LISTED], f"and {len(items) - _MOST_LISTED} more"]
    return [("" if place else label, item) for place, item in enumerate(items)]


def _has_result(node: NodeDef) -> bool:
    op_def = internals.op_def_registry.get(node.op)
    return not _NO_RESULT_OPS.match(node.op) and (op_def is None or bool(op_def.output_arg))


def _descendants(graph_def: GraphDef, ops: re.Pattern[str]) -> set[str]:
    """The nodes whose op matches, and all that depend on them."""
    reverse = {node.name: NodeDef() for node in graph_def.node}
    for node in graph_def.node:
        for source in reverse.keys() & map(graphs.node_name, node.input):
            reverse[source].input.append(node.name)
    roots: Iterable[str] = (node.name for node in graph_def.node if ops.match(node.op))
    return graphs.ancestors(reverse, roots)
