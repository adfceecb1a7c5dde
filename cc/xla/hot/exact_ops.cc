#include "cc/xla/hot/exact_ops.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_split.h"
#include "cc/ops/op_names.h"
#include "cc/runtime/function.h"
#include "cc/xla/indexing.h"
#include "xla/hlo/builder/lib/constants.h"
#include "xla/hlo/builder/lib/math.h"

namespace sluice::jit {
namespace {

// Keeps a compilation, which an exiting process waits for, to a few seconds.
constexpr int kMaxExactNodes = 2000;

struct Site {
  xla::XlaOp op(int input) const { return tracer.AsOp(inputs[input]); }
  xla::XlaOp index(int input) const { return xla::ConvertElementType(op(input), xla::S64); }
  tf::TensorShape shape(int input) const {
    if (IsResource(inputs[input])) return inputs[input].resource()->shape();
    return inputs[input].GetShape().value_or(tf::TensorShape());
  }
  int64_t attr(const char* name) const { return node.attrs().Find(name)->i(); }
  bool is_floating() const { return tf::DataTypeIsFloating(inputs[0].dtype()); }

  // Requires low <= value < end.
  void RequireWithin(xla::XlaOp value, int64_t low, int64_t end) const {
    tracer.Require(xla::Ge(value, xla::ScalarLike(value, low)) &
                   xla::Lt(value, xla::ScalarLike(value, end)));
  }

  Tracer& tracer;
  const tf::Node& node;
  const Values& inputs;
};

// Adds the requirements of an op, or returns false to refuse it.
using Guard = bool (*)(const Site&);

bool Always(const Site&) { return true; }
bool FloatingOnly(const Site& site) { return site.is_floating(); }
bool TensorsOnly(const Site& site) { return absl::c_none_of(site.inputs, IsList); }
bool ConstantsOnly(const Site& site) { return absl::c_all_of(site.inputs, IsConstant); }
bool NoBroadcast(const Site& site) { return site.shape(0) == site.shape(1); }
bool NotEmpty(const Site& site) { return site.shape(0).num_elements() > 0; }

bool GuardDivision(const Site& site) {
  if (site.is_floating()) return true;
  const xla::XlaOp divisor = site.op(1);
  // Dividing the most negative integer by -1 overflows, and -1 is too rare to single that out.
  site.tracer.Require(xla::Ne(divisor, xla::ScalarLike(divisor, 0)) &
                      xla::Ne(divisor, xla::ScalarLike(divisor, -1)));
  return true;
}

bool GuardFinite(const Site& site) {
  if (site.is_floating()) site.tracer.Require(xla::IsFinite(site.op(0)));
  return true;
}

bool GuardFlooredDivision(const Site& site) {
  if (site.is_floating()) {
    site.tracer.Require(xla::IsFinite(site.op(1)));
    site.tracer.Require(xla::Ne(site.op(1), xla::ZerosLike(site.op(1))));
  }
  return GuardFinite(site) && GuardDivision(site);
}

bool GuardNotNan(const Site& site) {
  if (site.is_floating()) site.tracer.Require(xla::Eq(site.op(0), site.op(0)));
  return NotEmpty(site);
}

bool GuardCast(const Site& site) {
  const tf::DataType to = site.node.output_type(0);
  if (site.is_floating() && tf::DataTypeIsInteger(to)) {
    const double limit = std::ldexp(1.0, 8 * tf::DataTypeSize(to) - 1);
    site.tracer.Require(xla::Lt(xla::Abs(site.op(0)), xla::ScalarLike(site.op(0), limit)));
  }
  return !site.node.attrs().Find("Truncate")->b();
}

bool GuardShift(const Site& site) {
  site.RequireWithin(site.op(1), 0, 8 * tf::DataTypeSize(site.inputs[1].dtype()));
  return true;
}

bool GuardAssert(const Site& site) {
  site.tracer.Require(site.op(0));
  return site.shape(0).dims() == 0;
}

bool GuardGather(const Site& site) {
  const tf::TensorShape shape = site.shape(0);
  const auto axes =
      site.inputs.size() > 2 ? KnownIntegers(site.inputs[2]) : std::vector{site.attr("batch_dims")};
  if (!axes || axes->size() != 1) return false;
  const int64_t axis = (*axes)[0] + ((*axes)[0] < 0 ? shape.dims() : 0);
  if (axis < 0 || axis >= shape.dims()) return false;
  site.RequireWithin(site.index(1), 0, shape.dim_size(axis));
  return true;
}

// Input 1 holds coordinates in input 0 along its last axis.
bool GuardCoordinates(const Site& site) {
  const tf::TensorShape shape = site.shape(0), indices = site.shape(1);
  const int last = indices.dims() - 1;
  if (last < 0 || indices.dim_size(last) > shape.dims()) return false;
  for (int axis = 0; axis < indices.dim_size(last); ++axis) {
    site.RequireWithin(xla::SliceInDim(site.index(1), axis, axis + 1, 1, last), 0,
                       shape.dim_size(axis));
  }
  return true;
}

bool GuardSegments(const Site& site) {
  const auto count = KnownIntegers(site.inputs[2]);
  if (!count || count->size() != 1) return false;
  site.RequireWithin(site.index(1), 0, (*count)[0]);
  return true;
}

// XLA does not say which of two writes to one place wins.
bool GuardSingleUpdate(const Site& site) {
  const tf::TensorShape indices = site.shape(1);
  return GuardCoordinates(site) && indices.num_elements() == indices.dim_size(indices.dims() - 1);
}

bool GuardSlice(const Site& site) {
  const tf::TensorShape shape = site.shape(0);
  const auto sizes = KnownIntegers(site.inputs[2]);
  if (!sizes || sizes->size() != shape.dims()) return false;
  for (int axis = 0; axis < shape.dims(); ++axis) {
    site.RequireWithin(xla::SliceInDim(site.index(1), axis, axis + 1, 1, 0), 0,
                       shape.dim_size(axis) - std::max<int64_t>((*sizes)[axis], 0) + 1);
  }
  return true;
}

// Only single indices may vary at run time. Ranges would give dynamic shapes.
bool GuardIndexing(const Site& site) {
  const std::optional<Indexing> indexing = Indexing::Of(site.node, site.inputs);
  if (!indexing) return false;
  for (const auto& [axis, index] : indexing->indices) {
    site.RequireWithin(index, -indexing->sizes[axis], indexing->sizes[axis]);
  }
  return true;
}

// The plain kernels of these gradients multiply in another order, which matters only at the edges.
bool GuardSigmoidGrad(const Site& site) {
  site.RequireWithin(site.op(0), 0, 2);
  return true;
}

bool GuardSqrtGrad(const Site& site) {
  site.tracer.Require(xla::IsFinite(site.op(0) * site.op(1)) &
                      xla::Ne(site.op(0), xla::ZerosLike(site.op(0))));
  return true;
}

bool GuardListIndex(const Site& site) {
  const xla::XlaOp index = site.op(1), length = ListLength(site.inputs[0].handle());
  // A write that grows the list may append, but must leave no gap.
  site.tracer.Require(
      xla::Ge(index, xla::ZerosLike(index)) &
      (GrowsList(site.node.def()) ? xla::Le(index, length) : xla::Lt(index, length)));
  return true;
}

bool GuardPop(const Site& site) {
  site.RequireWithin(ListLength(site.inputs[0].handle()), 1, INT32_MAX);
  return true;
}

// The lowering gives the capacity where the length is to size another list.
bool GuardLength(const Site& site) {
  const xla::XlaOp list = site.inputs[0].handle();
  const int64_t capacity = ListCapacity(ShapeOf(list));
  if (SizesAnotherList(site.node)) site.RequireWithin(ListLength(list), capacity, capacity + 1);
  return true;
}

// The tracer lowers these itself.
bool IsStructural(const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library) {
  const absl::string_view op = node.op();
  // A construct that compiles itself asked for XLA's meaning, which the guards would change.
  return (ControlFlowKind(op) && !absl::StartsWith(op, "SluiceXla")) || op == "Identity" ||
         op == "IdentityN" || op == "FakeParam" || IsCall(node, library);
}

const absl::flat_hash_map<std::string, Guard>& Guards() {
  static const auto* const guards = [] {
    const std::pair<const char*, Guard> groups[] = {
        {"Abs Add AddV2 All Any Atan Atan2 BatchMatMulV2 BiasAdd BiasAddGrad BitwiseAnd BitwiseOr "
         "BitwiseXor BroadcastArgs BroadcastGradientArgs BroadcastTo Ceil ConcatOffset ConcatV2 "
         "Const Cos Cumsum DivNoNan Equal Exp ExpandDims Expm1 Fill Floor Greater GreaterEqual "
         "Invert IsFinite IsInf IsNan Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr "
         "MatMul Maximum Minimum Mul MulNoNan Neg NoOp NotEqual OneHot OnesLike Pack Pad Prod "
         "Range Rank Reciprocal Relu Reshape ReverseV2 Roll Round Rsqrt Select SelectV2 "
         "Shape ShapeN Sigmoid Sign Sin Size Snapshot Softplus Split SplitV Sqrt "
         "Square SquaredDifference Squeeze StopGradient Sub Sum Tanh TanhGrad Tile "
         "Transpose Unpack",
         Always},
        {"AssignVariableOp ReadVariableOp VariableShape", Always},
        {"AssignAddVariableOp AssignSubVariableOp", NoBroadcast},
        {"TensorListFromTensor TensorListPushBack TensorListReserve TensorListStack", Always},
        {"BatchMatMul Cosh Cumprod Einsum Elu EnsureShape LeakyRelu MatrixBandPart "
         "MatrixDiagPartV3 "
         "MatrixDiagV3 MatrixSetDiagV3 MirrorPad PadV2 Relu6 Rint Sinh Softsign Tan",
         Always},
        {"DynamicStitch InvertPermutation", ConstantsOnly},
        {"UnsortedSegmentSum", GuardSegments},
        {"AddN ZerosLike", TensorsOnly},
        {"Mean Pow", FloatingOnly},
        {"Div RealDiv TruncateDiv", GuardDivision},
        {"FloorDiv FloorMod", GuardFlooredDivision},
        {"CheckNumerics Erf LogSoftmax ReluGrad Softmax", GuardFinite},
        {"ArgMax ArgMin Max Min", GuardNotNan},
        {"Cast", GuardCast},
        {"LeftShift RightShift", GuardShift},
        {"Assert", GuardAssert},
        {"GatherV2 ResourceGather", GuardGather},
        {"GatherNd TensorScatterAdd", GuardCoordinates},
        {"TensorScatterUpdate", GuardSingleUpdate},
        {"Slice", GuardSlice},
        {"StridedSlice StridedSliceGrad", GuardIndexing},
        {"SigmoidGrad", GuardSigmoidGrad},
        {"SqrtGrad", GuardSqrtGrad},
        {"TensorListGetItem TensorListSetItem", GuardListIndex},
        {"TensorListPopBack", GuardPop},
        {"TensorListLength", GuardLength},
    };
    auto* guards = new absl::flat_hash_map<std::string, Guard>;
    for (const auto& [names, guard] : groups) {
      for (absl::string_view name : absl::StrSplit(names, ' ')) guards->emplace(name, guard);
    }
    return guards;
  }();
  return *guards;
}

// Narrower floats round at other points in XLA, and complex functions differ along their cuts.
bool IsExactType(tf::DataType type) {
  constexpr tf::DataType kTypes[] = {tf::DT_FLOAT, tf::DT_DOUBLE,  tf::DT_INT32,  tf::DT_INT64,
                                     tf::DT_BOOL,  tf::DT_VARIANT, tf::DT_STRING, tf::DT_RESOURCE};
  return absl::c_linear_search(kTypes, type);
}

// XLA's algebra turns log(exp(x)) into x and (x + a) + b into x + (a + b), which hides overflow
// and cancellation. It cannot see through this op, which costs nothing at run time.
Value Opaque(const Value& value) {
  if (value.kind() != Value::Kind::kXlaOp || !tf::DataTypeIsFloating(value.dtype())) return value;
  const bool is_single = value.dtype() == tf::DT_FLOAT;
  return MakeValue(xla::ReducePrecision(value.handle(), is_single ? 8 : 11, is_single ? 23 : 52),
                   value.dtype());
}

bool InvitesAlgebra(absl::string_view op) {
  constexpr absl::string_view kOps[] = {"Add",   "AddV2",  "Cast", "Div",     "Exp",
                                        "Mul",   "Pow",    "Sqrt", "RealDiv", "Reciprocal",
                                        "Rsqrt", "Square", "Sub"};
  return absl::c_linear_search(kOps, op);
}

}  // namespace

std::string FindObstacle(const tf::NodeDef& loop, const tf::FunctionLibraryDefinition& library) {
  if (InlinedSize(loop, library) > kMaxExactNodes) {
    return absl::StrCat("it has more than ", kMaxExactNodes, " ops");
  }
  std::string obstacle;
  AnyReachableNode(loop, library, [&](const tf::NodeDef& node) {
    bool may_compile = true, compiles_itself = false;
    tf::TryGetNodeAttr(node, kCompileAttr, &may_compile);
    tf::TryGetNodeAttr(node, kMustCompileAttr, &compiles_itself);
    if (!may_compile || compiles_itself) {
      obstacle = absl::StrCat(node.name(), " sets jit_compile itself");
    } else if (!Guards().contains(node.op()) && !IsStructural(node, library)) {
      obstacle = absl::StrCat("XLA has no exact form of ", node.op(), " (", node.name(), ")");
    }
    return !obstacle.empty();
  });
  return obstacle;
}

absl::StatusOr<Values> LowerExactly(Tracer& tracer, const tf::Node& node, const Values& inputs) {
  const auto guard = Guards().find(node.type_string());
  if (guard == Guards().end() || !absl::c_all_of(node.input_types(), IsExactType) ||
      !absl::c_all_of(node.output_types(), IsExactType) || !guard->second({tracer, node, inputs})) {
    return absl::UnimplementedError("XLA could change the meaning of this op");
  }
  TF_ASSIGN_OR_RETURN(Values outputs, tracer.LowerOp(node, inputs));
  for (Value& output : outputs) {
    if (!IsConstant(output) && !IsResource(output) && ShapeOf(output.handle()).is_dynamic()) {
      return absl::UnimplementedError("The shape of the result varies");
    }
    if (InvitesAlgebra(node.type_string())) output = Opaque(output);
  }
  return outputs;
}

}  // namespace sluice::jit
