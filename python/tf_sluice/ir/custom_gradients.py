"""Keeps `tf.custom_gradient` working on copies of ops.

A custom gradient is a Python closure over tensors of the graph in which it was traced. A copy of
its op gets a gradient that runs the closure aside and redirects those tensors to their copies.
"""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.ir import graphs
from tf_sluice.ir.block import is_plain
from tf_sluice.ir.effects import Effect, effect_of
from tf_sluice.ir.tensor_map import TensorMap

ATTR = "_gradient_op_type"


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A closure, run in a graph of its own that captures the tensors which it refers to."""

    graph: tf.Graph
    arguments: Sequence[tf.Tensor | None]
    results: Any
    flat_results: Sequence[tf.Tensor | None]
    effects: Sequence[tf.Operation]


def trace(
    op: tf.Operation,
    closure: Callable[..., Any],
    given: Sequence[tf.Tensor | None],
    densely: bool = False,
) -> Traced:
    """Runs `closure`, the gradient of `op`, on cotangents with the types of those `given`."""
    with op.graph.as_default():
        aside = graphs.InnerGraph(graphs.unique_fn_name("custom", "_gradient"))
    with graphs.building(aside) as effects:
        arguments = [None if t is None else graphs.placeholder(t) for t in given]
        results = closure(op, *arguments)
        flat = tf.nest.flatten(results, expand_composites=not densely)
        flat = [None if t is None else aside.capture(tf.convert_to_tensor(t)) for t in flat]
    return Traced(aside, arguments, results, flat, effects)


def register(op: tf.Operation, gradient: Callable[..., Any]) -> None:
    name = f"CustomGradient-{internals.ops.uid()}"
    tf.RegisterGradient(name)(gradient)
    op._set_attr(ATTR, internals.attr_value_pb2.AttrValue(s=name.encode()))


def redirect(old: tf.Operation, new: tf.Operation, replay: Any) -> None:
    """Gives `new`, a copy of `old` by `replay`, the gradient of `old` on the copied tensors."""
    if old.type != "IdentityN":  # Other overrides find their tensors through the op they are given.
        return
    try:
        closure = internals.ops.get_gradient_function(old)  # A rewrite may soon take it away.
    except LookupError:  # A model loaded without its gradients. It fails if one is asked for.
        return

    @tf.autograph.experimental.do_not_convert  # Saving traces it with AutoGraph on.
    def gradient(op: tf.Operation | None, *cotangents: Any) -> list[Any]:
        given = [None if t is None else tf.convert_to_tensor(t) for t in cotangents]
        traced = trace(old, closure, given)
        values = TensorMap((a, t) for a, t in zip(traced.arguments, given) if a is not None)
        captures = graphs.captures_of(traced.graph)
        values.update((i.inner, _copy_of(i.outer, new.graph, replay)) for i in captures)
        into = type(replay)(values.items(), recorded=op is not None)
        into.run([t for t in traced.flat_results if t is not None], traced.effects)
        copies = [None if t is None else into(t) for t in traced.flat_results]
        return tf.nest.pack_sequence_as(traced.results, copies, expand_composites=True)

    register(new, gradient)


def _copy_of(tensor: tf.Tensor, graph: Any, replay: Any) -> tf.Tensor:
    """What stands for `tensor` in `graph`: its copy, or itself if it was not copied."""
    if not tf.is_symbolic_tensor(tensor):
        return tensor
    while graph is not None:
        for candidate in (replay, *getattr(graph, "_sluice_replays", ())):
            if tensor in candidate.values:
                return candidate.values[tensor]
        graph = getattr(graph, "outer_graph", None)
    return tensor


def spare_operations(graph: tf.Graph, available: Container[tf.Tensor]) -> list[tf.Operation]:
    """The ops of `graph` that nothing needs, but that a closure might refer to."""
    spare: dict[tf.Operation, None] = {}
    for op in graph.get_operations():
        if op.type == "Placeholder" or not op.outputs or any(t in available for t in op.outputs):
            continue
        is_computable = all(t in available or t.op in spare for t in op.inputs)
        if is_computable and is_plain(op) and effect_of(op) <= Effect.READS:
            spare[op] = None
    return list(spare)
