"""Runs two models on the same inputs and measures how far their outputs differ.

Each runs in a plain session, pruned to the outputs. Random ops are seeded by node name, which
conversion keeps, so that both models draw the same numbers.
"""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sluice import dialect
from tf_sluice import tf_internals as internals
from tf_sluice.legacy import graphs, state
from tf_sluice.legacy.convert import functionalize
from tf_sluice.legacy.graphs import ModelError
from tf_sluice.legacy.model_files import Model

TRIALS = 4
DEFAULT_SIZE = 3
"""Of a dimension that the model leaves open."""


@dataclasses.dataclass
class Difference:
    """The worst that the trials showed for one output."""

    largest: float = 0.0
    matches: bool = True
    remark: str = ""


class Runner:
    """One model, ready to compute `outputs` from its placeholders and the tensors in `fed`."""

    def __init__(self, model: Model, outputs: Sequence[str], fed: Sequence[str]) -> None:
        nodes = graphs.nodes_by_name(model.graph_def)
        fed = [name for name in fed if graphs.node_name(name) in nodes]
        cut = {graphs.node_name(name): graphs.NodeDef() for name in fed}
        needed = graphs.ancestors(nodes | cut, outputs)
        setup = state.plan(model, needed - cut.keys())
        graph_def = state.graph_for(model, [*outputs, *fed, *setup.ops], setup)
        _make_repeatable(graph_def)
        # Converts nothing, but checks the graph and repairs what freezing broke.
        graph = graphs.imported(functionalize(graph_def, node_filter=lambda node: False))
        self.inputs = {
            tensor.name: tf.TensorSpec(tensor.shape, tensor.dtype.base_dtype)
            for name in sorted(needed)
            if nodes[name].op in graphs.PLACEHOLDER_OPS and name not in setup.files
            for tensor in graph.get_operation_by_name(name).outputs
        }
        for tensor in (_element(graph, name) for name in fed):
            self.inputs[tensor.name] = tf.TensorSpec(tensor.shape, tensor.dtype.base_dtype)
        self._fetches = [_element(graph, name) for name in outputs]
        self._session = state.session(graph, setup)

    def run(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray] | tf.errors.OpError:
        own = {name: value for name, value in feeds.items() if name in self.inputs}
        try:
            return [np.asarray(value) for value in self._session.run(self._fetches, own)]
        except tf.errors.OpError as error:
            return error


def compare(
    models: tuple[Model, Model],
    outputs: Sequence[str],
    shapes: Mapping[str, Sequence[int]],
    feeds: Mapping[str, np.ndarray],
    rtol: float,
    atol: float,
) -> dict[str, Difference]:
    """Inputs in `feeds` are used as given. The others are drawn at random, in `shapes`."""
    shapes = {graphs.tensor_name(name): shape for name, shape in shapes.items()}
    feeds = {graphs.tensor_name(name): value for name, value in feeds.items()}
    first, second = (_runner(model, outputs, [*shapes, *feeds]) for model in models)
    specs = second.inputs | first.inputs
    for name in sorted((shapes.keys() | feeds.keys()) - specs.keys()):
        raise ModelError(f"neither model has an input named '{name}'")
    drawn = sorted(specs.keys() - feeds.keys())
    differences = {name: Difference() for name in outputs}
    errors = []
    trials = TRIALS if drawn else 1
    for trial in range(trials):
        values = feeds | _sample({name: specs[name] for name in drawn}, shapes, trial)
        a, b = first.run(values), second.run(values)
        if isinstance(a, list) and isinstance(b, list):
            for name, left, right in zip(outputs, a, b):
                _record(differences[name], left, right, rtol, atol)
        elif isinstance(a, list) or isinstance(b, list):
            model, error = (models[1], b) if isinstance(a, list) else (models[0], a)
            for difference in differences.values():
                difference.matches = False
                difference.remark = f"only {model.file} fails: {cause_of(error)}"
        else:
            errors.append(a)
    if len(errors) == trials:
        advice = "set them with --input or --feed"
        raise ModelError(f"neither model runs on these inputs; {advice}: {cause_of(errors[0])}")
    return differences


def cause_of(error: Any) -> str:
    """The line of an error's message that says what went wrong."""
    if not isinstance(error, tf.errors.OpError):
        return " ".join(str(error).split())
    # A session puts the Python stack of the failed op before the cause, and again after it.
    while isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    return " ".join(error.message.split())


def _make_repeatable(graph_def: graphs.GraphDef) -> None:
    for node in dialect.all_nodes(graph_def):
        op_def = internals.op_def_registry.get(node.op)
        attrs = {attr.name for attr in op_def.attr} if op_def else set()
        if "seed2" in attrs:
            node.attr["seed"].i, node.attr["seed2"].i = 1, zlib.crc32(node.name.encode())
        if "parallel_iterations" in attrs:  # Overlapping iterations draw in any order.
            node.attr["parallel_iterations"].i = 1
        if "clear_after_read" in attrs:  # Outputs meant for separate runs are fetched in one.
            node.attr["clear_after_read"].b = False


def _runner(model: Model, outputs: Sequence[str], fed: Sequence[str]) -> Runner:
    try:
        return Runner(model, outputs, fed)
    except (ValueError, tf.errors.OpError) as error:
        raise ModelError(f"{model.file}: {cause_of(error)}") from error


def _element(graph: tf.Graph, name: str) -> tf.Tensor | tf.Operation:
    op = graph.get_operation_by_name(graphs.node_name(name))
    if not op.outputs and ":" not in name:
        return op
    try:
        return graph.get_tensor_by_name(graphs.tensor_name(name))
    except KeyError as error:
        raise ModelError(f"the graph has no tensor '{name}'") from error


def _sample(
    specs: Mapping[str, tf.TensorSpec], shapes: Mapping[str, Sequence[int]], trial: int
) -> dict[str, np.ndarray]:
    random = np.random.default_rng(trial)
    values = {}
    flags = 0
    for name, spec in specs.items():
        # An input of unknown rank is most often a flag or a rate.
        sizes = [] if spec.shape.rank is None else spec.shape.as_list()
        shape = shapes.get(name, [DEFAULT_SIZE if size is None else size for size in sizes])
        if not spec.shape.is_compatible_with(shape):
            raise ModelError(f"input '{name}' has shape {spec.shape}, which excludes {list(shape)}")
        if spec.dtype.is_bool:
            # The first two flags take all four combinations, and the rest both values.
            value = (random.integers(0, 2, shape) if shape else trial >> flags % 2 & 1) == 1
            flags += 1
        elif spec.dtype.is_integer:
            # Small enough to serve as a label in one trial and as a length in the others.
            value = random.integers(min(trial, 1), max(trial, 1), shape, endpoint=True)
        elif spec.dtype.is_floating or spec.dtype.is_complex:
            value = random.uniform(-(trial % 2), 1, shape)
        else:
            raise ModelError(f"cannot make up the {spec.dtype.name} input '{name}'; use --feed")
        values[name] = np.asarray(value).astype(spec.dtype.as_numpy_dtype)
    return values


def _record(difference: Difference, a: np.ndarray, b: np.ndarray, rtol: float, atol: float) -> None:
    if a.shape != b.shape or (a.dtype != b.dtype and a.dtype.kind not in "SO"):
        difference.matches = False
        difference.remark = f"{a.dtype}{list(a.shape)} against {b.dtype}{list(b.shape)}"
        return
    if a.dtype.kind in "SUO":
        if not np.array_equal(a, b):
            difference.matches, difference.remark = False, "the strings differ"
        return
    wide_a, wide_b = a.astype(np.complex128), b.astype(np.complex128)
    same = (a == b) | (np.isnan(wide_a) & np.isnan(wide_b))
    with np.errstate(invalid="ignore"):
        gaps = np.where(same, 0.0, np.nan_to_num(abs(wide_a - wide_b), nan=np.inf, posinf=np.inf))
    close = same if a.dtype.kind in "biu" else same | np.isclose(wide_b, wide_a, rtol, atol)
    difference.largest = max(difference.largest, gaps.max(initial=0.0))
    difference.matches &= bool(close.all())
