"""Families of TensorFlow ops, as residual selection and the rewrites need to tell them apart."""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Elementwise ops, which broadcast if they have several inputs.
ARITHMETIC = names(
    """Abs Add AddV2 Cast Ceil Div DivNoNan Equal Floor FloorDiv FloorMod Greater GreaterEqual
    Identity IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike RealDiv Reciprocal Relu Relu6
    Relu6Grad ReluGrad Round SelectV2 SigmoidGrad Sign Snapshot Square SquaredDifference
    StopGradient Sub TanhGrad ZerosLike Conj Real Imag Complex"""
)
TRANSCENDENTAL = names(
    """Atan Cos Cosh Elu Erf Exp Expm1 Log Log1p Pow Rsqrt Selu Sigmoid Sin Sinh Softplus Softsign
    Sqrt Tan Tanh"""
)
ELEMENTWISE = ARITHMETIC | TRANSCENDENTAL
MOVES = names(
    """BroadcastTo ConcatV2 Const ExpandDims Fill Pack Range Reshape Slice Split SplitV Squeeze
    StridedSlice Transpose Unpack"""
)
PRODUCTS = names("BatchMatMulV2 Einsum MatMul")
REDUCTIONS = names("All Any Max Mean Min Prod Sum")

CHEAP = ARITHMETIC | MOVES | names("AddN BiasAdd BroadcastGradientArgs EnsureShape Select")
CHEAP_OR_TRANSCENDENTAL = CHEAP | TRANSCENDENTAL

# Ops whose output size depends on the values of their inputs from this position on.
SIZED_BY_VALUES = {"Range": 0, "Slice": 2, "StridedSlice": 1, "Unique": 0, "Where": 0}
