"""The forward derivative of one plain op. A tangent of None is zero.

Common ops have a rule. For the rest, the gradient function is linear in its cotangent, so the
gradient of that function is the forward derivative.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sluice import tf_internals as internals
from tf_sluice.derivatives import activity, cotangents, residuals
from tf_sluice.derivatives.backpropagation import Parts, Rule, backpropagate
from tf_sluice.ir import rows, static
from tf_sluice.ir.block import has_custom_gradient, operations_between
from tf_sluice.ir.op_kinds import names
from tf_sluice.ir.replay import copy_op
from tf_sluice.ir.tensor_map import TensorMap, TensorSet

Tangents = Sequence[tf.Tensor | None]

# Linear in all their differentiable inputs together.
_LINEAR = names(
    """AddN BiasAdd BiasAddGrad BroadcastTo Cast ConcatV2 Cumsum EnsureShape ExpandDims Fill
    GatherNd GatherV2 Identity IdentityN Mean Neg OptionalFromValue OptionalGetValue Pack Pad
    PlaceholderWithDefault Reshape ReverseV2 ScatterNd Select SelectV2 Slice Split SplitV Squeeze
    StridedSlice StridedSliceGrad Sum TensorScatterAdd TensorScatterSub TensorScatterUpdate Tile
    Transpose Unpack UnsortedSegmentSum
    TensorListConcat TensorListConcatV2 TensorListFromTensor TensorListGather TensorListGetItem
    TensorListPopBack TensorListPushBack TensorListResize TensorListScatter TensorListScatterV2
    TensorListScatterIntoExistingList TensorListSetItem TensorListSplit TensorListStack"""
)
# Linear in each input, with the others fixed.
_PRODUCTS = names("BatchMatMulV2 Conv2D Einsum MatMul Mul")
# On real numbers, the Jacobian of these is diagonal, so it is its own transpose.
_POINTWISE = names(
    """Abs Atan Cos Cosh Elu Erf Exp Expm1 LeakyRelu Log Log1p Reciprocal Relu Relu6 Rsqrt Selu
    Sigmoid Sin Sinh Softplus Softsign Sqrt Square Tan Tanh"""
)


def output_tangents(op: tf.Operation, given: Tangents, construct_rule: Rule) -> Tangents:
    """The tangents of the outputs of `op`, from those of its inputs."""
    rule = None if has_custom_gradient(op) else _rule_for(op)
    return rule(op, given) if rule else _transposed(op, given, construct_rule)


def zero_tangent(primal: tf.Tensor) -> tf.Tensor:
    """A list that was never written serves as its own, and so needs no shape for its items."""
    return primal if rows.is_unwritten(primal) else cotangents.zeros_for(primal)


def is_linear(op: tf.Operation) -> bool:
    return op.type in _LINEAR and not has_custom_gradient(op)


def _rule_for(op: tf.Operation) -> Callable[[tf.Operation, Tangents], Tangents] | None:
    if is_linear(op):
        return _linear
    if op.type in _PRODUCTS:
        return _product
    if op.type in _POINTWISE and op.inputs[0].dtype.is_floating:
        return lambda op, given: [internals.ops.get_gradient_function(op)(op, given[0])]
    if op.type in ("Add", "AddV2", "Sub"):
        return _sum
    return (lambda op, given: given) if op.type == "ReadVariableOp" else None


def applied(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The outputs of an op like `op` on other inputs of the same types."""
    with op.graph.name_scope(None):  # Copies keep the names by which row reads are known.
        outputs = copy_op(op, inputs, op.control_inputs).outputs
    for primal, tangent in zip(op.outputs, outputs):
        tangent.set_shape(primal.shape)
        internals.handle_data_util.copy_handle_data(primal, tangent)
    return list(outputs)


def _linear(op: tf.Operation, given: Tangents) -> Tangents:
    if op.inputs[0].dtype == tf.resource:
        return given
    inputs = [
        tangent
        if tangent is not None
        else zero_tangent(t)
        if cotangents.is_differentiable(t)
        else t
        for t, tangent in zip(op.inputs, given)
    ]
    return applied(op, inputs)


def _product(op: tf.Operation, given: Tangents) -> Tangents:
    terms = [
        applied(op, [*op.inputs[:k], tangent, *op.inputs[k + 1 :]])[0]
        for k, tangent in enumerate(given)
        if tangent is not None
    ]
    return [cotangents.total(terms, op.outputs[0])]


def _sum(op: tf.Operation, given: Tangents) -> Tangents:
    first, second = given
    if first is not None and second is not None:
        return applied(op, [first, second])
    term = first if second is None else -second if op.type == "Sub" else second
    shape = op.outputs[0].shape
    if shape.is_fully_defined() and shape == term.shape:  # type: ignore[union-attr]
        return [term]
    spread = tf.broadcast_to(term, static.shape_of(op.outputs[0]))
    spread.set_shape(shape)
    return [spread]


def _transposed(op: tf.Operation, given: Tangents, construct_rule: Rule) -> Tangents:
    version = residuals.last_id(op.graph)
    # The values of these cotangents do not matter.
    probes = TensorMap(
        (t, cotangents.zeros_for(t)) for t in op.outputs if cotangents.is_differentiable(t)
    )
    tangents = TensorMap(
        (t, tangent) for t, tangent in zip(op.inputs, given) if tangent is not None
    )
    parts: Parts = TensorMap((t, [probe]) for t, probe in probes.items())
    backpropagate([op], parts, tangents, [], construct_rule)
    seeds: Parts = TensorMap()
    for primal, tangent in tangents.items():
        if primal in parts:
            seeds.setdefault(cotangents.total(parts[primal], primal), []).append(tangent)
    known = TensorSet(probe for _, probe in probes.items())
    is_old = lambda op: op._id <= version
    added = operations_between(_Before(version), seeds, has_run=is_old)
    backpropagate(added, seeds, activity.varying(added, known), [], construct_rule)
    return [
        cotangents.total(seeds[probes[t]], t) if t in probes and probes[t] in seeds else None
        for t in op.outputs
    ]


class _Before:
    """The tensors that a graph had at some version."""

    def __init__(self, version: int) -> None:
        self._version = version

    def __contains__(self, tensor: object) -> bool:
        return tensor.op._id <= self._version  # type: ignore[attr-defined]
