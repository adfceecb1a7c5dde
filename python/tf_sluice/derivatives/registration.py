"""Connects the derivative rules to `tf.gradients` and to gradient tapes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import accumulators, boundary, cotangents
from tf_sluice.derivatives.cotangents import Part
from tf_sluice.derivatives.forward import forward_rule
from tf_sluice.derivatives.reverse_cond import cond_gradient
from tf_sluice.derivatives.reverse_loop import loop_gradient
from tf_sluice.derivatives.tangents import Tangents, zero_tangent
from tf_sluice.ir import graphs, rows, static
from tf_sluice.ir.constructs import CONSTRUCT_OPS, LOOP_OPS
from tf_sluice.ir.read import options_of
from tf_sluice.ir.recording import Rules


def reverse_rule(
    op: tf.Operation, given: Sequence[tf.Tensor | None], wanted: Sequence[bool]
) -> list[list[Part]]:
    rule = loop_gradient if op.type in LOOP_OPS else cond_gradient
    # The op may have been enlarged since the caller counted its inputs and outputs.
    given = [*given, *[None] * (len(op.outputs) - len(given))]
    wanted = [*wanted, *[False] * (len(op.inputs) - len(wanted))]
    wanted = [w and not rows.is_unwritten(t) for t, w in zip(op.inputs, wanted)]
    return rule(op, given, wanted, reverse_rule)


def graph_gradient(op: tf.Operation, *gradients: Any) -> list[Any]:
    """The gradient function of a construct, Sluice's or stock, as `tf.gradients` calls it."""
    wanted = [cotangents.is_differentiable(t) for t in op.inputs]
    version = tf.compat.v1.get_default_graph().version
    found = _gradients(op, gradients, wanted)
    if boundary.is_crossed(op.graph):
        if (options := options_of(op)).for_xla and not options.jit_compile:
            boundary.pass_lists_densely(op.graph)
        boundary.pass_constants_as_such(
            op.graph, version, list(filter(is_filler, gradients)), found
        )
    return found + [None] * (len(op.inputs) - len(found))


def _record(op: tf.Operation, positions: Sequence[int]) -> None:
    inputs = list(op.inputs)
    positions = [k for k in positions if cotangents.is_differentiable(op.outputs[k])]
    if not positions:
        return
    wanted = [
        cotangents.is_differentiable(t) and internals.record.should_record_backprop([t])
        for t in inputs
    ]

    def backward(*gradients: Any) -> list[Any]:
        by_position = dict(zip(positions, gradients))
        with tf.name_scope(f"gradient_tape/{op.name}"):
            return _gradients(op, [by_position.get(k) for k in range(len(op.outputs))], wanted)

    outputs = [op.outputs[k] for k in positions]
    if isinstance(op.graph, graphs.InnerGraph) and op.graph.hides_from_accumulators():
        internals.record.record_operation_backprop_only(op.type, outputs, inputs, backward)
    else:
        forward = functools.partial(_tangents, op, positions)
        internals.record.record_operation(op.type, outputs, inputs, backward, forward)


def _tangents(op: tf.Operation, positions: Sequence[int], *tangents: Any) -> list[Any]:
    """What a ForwardAccumulator calls. It supplies zeros for the inputs that it does not watch."""
    given = [
        tangent if cotangents.is_differentiable(t) and not is_filler(tangent) else None
        for t, tangent in zip(op.inputs, tangents)
    ]
    rule = functools.partial(_recorded_tangents, positions=positions)
    with tf.name_scope(f"{op.name}_tangent"):
        return accumulators.for_each_direction(rule, op, given)


def _recorded_tangents(op: tf.Operation, given: Tangents, positions: Sequence[int]) -> list[Any]:
    count = len(op.outputs)
    found = forward_rule(op, given, positions, reverse_rule)
    _record(op, range(count, len(op.outputs)))
    return [zero_tangent(op.outputs[k]) if t is None else t for k, t in zip(positions, found)]


def _gradients(op: tf.Operation, gradients: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    real = [None if is_filler(g) else g for g in gradients]
    if all(g is None for g in real):
        real = list(gradients)
    given = [
        None if g is None or not cotangents.is_differentiable(t) else tf.convert_to_tensor(g)
        for t, g in zip(op.outputs, real)
    ]
    inputs = op.inputs[: len(wanted)]
    return list(map(cotangents.as_gradient, reverse_rule(op, given, wanted), inputs))


def is_filler(gradient: Any) -> bool:
    """Whether this is the zeros that TensorFlow supplies for an output that the loss ignores."""
    if not tf.is_symbolic_tensor(gradient):
        return False
    op = gradient.op
    if op.type != "ZerosLike":
        source = op.inputs[1] if op.type == "Fill" else gradient
        if source.op.type != "Const" or np.any(static.value_of(source)):
            return False
    # Zeros that a user watches are the point at which a derivative of the gradient is taken.
    if not internals.gradients_util.PossibleTapeGradientTypes([gradient]):
        return True
    # An outer tape also watches the zeros that an inner one made from a result.
    callers = [frame.name for frame in op.traceback]
    return ("imperative_grad", "zeros_like") in itertools.pairwise(callers)


Rules.record = _record
Rules.gradient = graph_gradient
for _op_type in sorted(CONSTRUCT_OPS):
    if _op_type.startswith("Sluice"):
        tf.RegisterGradient(_op_type)(graph_gradient)
