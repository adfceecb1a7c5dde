"""What is known of a tensor before its graph runs."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tf_sluice.ir.block import operations_between

_INTEGER_FOLDS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Neg": np.negative,
    "Identity": np.asarray,
}
_DEEPEST_FOLD = 6

SHAPE_OPS = frozenset(["Shape", "ShapeN", "Size", "Rank"])


def source_of(tensor: tf.Tensor) -> tf.Tensor:
    """The outermost tensor that `tensor` is a capture of, through bodies and branches."""
    while (
        tf.is_symbolic_tensor(tensor)
        and tensor.op.type == "Placeholder"
        and getattr(tensor.graph, "is_control_flow_graph", False)
    ):
        outer = next((o for o, inner in tensor.graph.captures if inner is tensor), None)
        if outer is None:
            break
        tensor = outer
    return tensor


def value_of(tensor: tf.Tensor, depth: int = _DEEPEST_FOLD) -> np.ndarray | None:
    """The value of a tensor that has the same one in every run, or None."""
    tensor = source_of(tensor)
    if not tf.is_symbolic_tensor(tensor):
        return tf.get_static_value(tensor)
    op = tensor.op
    if op.control_inputs and op.type != "Const":
        return None
    if op.type in _INTEGER_FOLDS and tensor.dtype.is_integer:
        operands = []
        for operand in op.inputs:
            operands.append(value_of(operand, depth - 1) if depth else None)
            if operands[-1] is None:
                return None
        with np.errstate(over="ignore"):
            return _INTEGER_FOLDS[op.type](*operands)
    if op.type in ("Max", "Min") and op.inputs[0].shape.rank == 0 and depth:
        return value_of(op.inputs[0], depth - 1)  # As in the bound that Keras gives its RNN loops.
    if op.type == "StridedSlice" and tensor.shape.rank == 0 and op.inputs[0].shape.rank == 1:
        return _element(op)
    return tf.get_static_value(tensor)


def _element(op: tf.Operation) -> np.ndarray | None:
    """`vector[k]`, where the vector is a constant or a shape that is known in part."""
    vector, begin = op.inputs[0], tf.get_static_value(op.inputs[1])
    known = vector.op.inputs[0].shape if vector.op.type == "Shape" else None
    values = known.as_list() if known is not None and known.rank else value_of(vector, 1)
    if values is None or begin is None or len(begin) != 1:
        return None
    value = values[begin[0]] if -len(values) <= begin[0] < len(values) else None
    return None if value is None else np.asarray(value, vector.dtype.as_numpy_dtype)


def integer_of(tensor: tf.Tensor) -> int | None:
    value = value_of(tensor) if tensor.dtype.is_integer else None
    return int(value) if value is not None and np.ndim(value) == 0 else None


class _ShapeResults:
    def __contains__(self, tensor: object) -> bool:
        return tensor.op.type in SHAPE_OPS  # type: ignore[attr-defined]


def is_fixed_at_compile_time(tensor: tf.Tensor) -> bool:
    """Whether only constants and shapes decide `tensor`, so that XLA knows its value."""
    tensor = source_of(tensor)
    if not tf.is_symbolic_tensor(tensor):
        return True
    for op in operations_between(_ShapeResults(), [tensor], has_run=lambda op: True):
        if op._is_stateful or op.type == "PlaceholderWithDefault":
            return False
        if op.type == "Placeholder":
            source = source_of(op.outputs[0])
            if source is op.outputs[0] or not is_fixed_at_compile_time(source):
                return False
    return True


def byte_size(tensor: tf.Tensor) -> int | None:
    count = tensor.shape.num_elements()
    is_plain = tensor.dtype not in (tf.variant, tf.resource, tf.string)
    return count * tensor.dtype.size if count is not None and is_plain else None


def shape_of(tensor: tf.Tensor) -> list[int] | tf.Tensor:
    return tensor.shape.as_list() if tensor.shape.is_fully_defined() else tf.shape(tensor)


def dimension(tensor: tf.Tensor, axis: int) -> int | tf.Tensor:
    size = tensor.shape[axis] if tensor.shape.rank is not None else None
    return tf.shape(tensor)[axis] if size is None else size
