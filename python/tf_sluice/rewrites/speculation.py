"""Which ops may run although the program as written might not run them."""

import numpy as np
import tensorflow as tf

from tf_sluice.ir import op_kinds, static

# These raise for some integers, or have an infinite derivative that turns a zero cotangent to NaN.
_DIVISIONS = frozenset(["Div", "DivNoNan", "FloorDiv", "FloorMod", "RealDiv"])
_SINGULAR = op_kinds.names("Cosh Exp Expm1 Log Log1p Pow Reciprocal Rsqrt Sinh Sqrt Tan")
_CHECK_SHAPES_ONLY = (
    op_kinds.ELEMENTWISE | op_kinds.PRODUCTS | frozenset(["AddN", "BiasAdd", "Pack", "Unpack"])
)
# Their inputs other than the data at this position are axes, sizes or bounds.
_DATA_POSITIONS = {
    **dict.fromkeys(["ExpandDims", "Reshape", "Squeeze", "StridedSlice", "Transpose"], 0),
    **dict.fromkeys(op_kinds.REDUCTIONS, 0),
    "Split": 1,
    "SplitV": 0,
}


def is_harmless(op: tf.Operation) -> bool:
    """Whether a pure op never raises, and adds nothing to a gradient when its result is unused."""
    if op.type == "Const" or op.type in static.SHAPE_OPS:
        return True
    if op.type in _SINGULAR or (op.type in _DIVISIONS and not _is_safe_divisor(op.inputs[1])):
        return False
    if op.type in op_kinds.ELEMENTWISE and sum(t.shape.rank != 0 for t in op.inputs) <= 1:
        return True
    # Shape inference has made every check that the kernel would.
    if not all(t.shape.is_fully_defined() for t in (*op.inputs, *op.outputs)):
        return False
    if op.type in _DATA_POSITIONS:
        others = [t for k, t in enumerate(op.inputs) if k != _DATA_POSITIONS[op.type]]
        return all(static.value_of(t) is not None for t in others)
    return op.type in _CHECK_SHAPES_ONLY or op.type == "ConcatV2"


def _is_safe_divisor(tensor: tf.Tensor) -> bool:
    value = static.value_of(tensor) if tensor.op.type == "Const" else None
    return value is not None and bool(np.all(np.isfinite(value) & (np.real(value) > 0)))
