// Fills the gaps in TensorFlow's XLA kernels for lists and indexing: lists of lists, blank lists,
// true lengths, and code that indexes an empty tensor but never runs.
#include "cc/xla/growth.h"
#include "cc/xla/tracer.h"
#include "tensorflow/compiler/tf2xla/kernels/tensor_list_utils.h"
#include "tensorflow/compiler/tf2xla/shape_util.h"
#include "tensorflow/core/framework/tensor_util.h"
#include "xla/hlo/builder/lib/constants.h"

namespace sluice::jit {
namespace {

using MaybeValues = absl::StatusOr<std::optional<Values>>;

xla::Shape ElementShape(const xla::Shape& list) {
  std::vector<xla::Shape> parts(list.tuple_shapes().begin(), list.tuple_shapes().end() - 1);
  for (xla::Shape& part : parts) part = xla::ShapeUtil::DeleteDimension(0, part);
  return parts.size() == 1 ? parts[0] : xla::ShapeUtil::MakeTupleShape(parts);
}

// The shape in the node's `element_shape` input, if that is fully known.
std::optional<xla::Shape> DeclaredElement(const tf::Node& node, const Values& inputs) {
  const auto& arguments = node.op_def().input_arg();
  const auto found = absl::c_find_if(
      arguments, [](const tf::OpDef::ArgDef& input) { return input.name() == "element_shape"; });
  if (found == arguments.end()) return std::nullopt;
  const std::optional<tf::Tensor> sizes = Resolve(inputs[found - arguments.begin()]);
  tf::DataType type;
  tf::TensorShape declared;
  xla::Shape shape;
  const bool is_known = sizes && sizes->dims() == 1 &&
                        tf::TryGetNodeAttr(node.attrs(), "element_dtype", &type) &&
                        tf::tensor::MakeShape(*sizes, &declared).ok() &&
                        tf::TensorShapeToXLAShape(type, declared, &shape).ok();
  return is_known ? std::optional(shape) : std::nullopt;
}

Value WithoutSpareRoom(const Value& value) {
  const xla::XlaOp list = value.handle();
  const xla::Shape shape = ShapeOf(list);
  const xla::XlaOp length =
      xla::Min(ListLength(list), xla::ConstantR0<int32_t>(list.builder(), ListCapacity(shape)));
  const std::optional<tf::Tensor> known = Resolve(MakeValue(length, tf::DT_INT32));
  if (!shape.IsTuple() || shape.tuple_shapes().size() != 2) return value;
  const xla::XlaOp buffer = xla::GetTupleElement(list, 0);
  const xla::XlaOp used = known ? xla::SliceInDim(buffer, 0, known->scalar<int32_t>()(), 1, 0)
                                : xla::SetDimensionSize(buffer, length, 0);
  return Value::TensorList(xla::Tuple(list.builder(), {used, length}));
}

// PopBack, or GetItem.
MaybeValues LowerRead(Tracer& tracer, const tf::Node& node, const Values& inputs) {
  const xla::XlaOp list = inputs[0].handle(), one = xla::One(tracer.builder(), xla::S32);
  const xla::Shape shape = ShapeOf(list);
  const bool pops = node.num_outputs() == 2;
  if (!shape.IsTuple()) return std::nullopt;
  bool is_nested = shape.tuple_shapes().size() > 2;
  if (!is_nested && ListCapacity(shape) > 0) return std::nullopt;
  const xla::XlaOp end = pops ? ListLength(list) : tracer.AsOp(inputs[1]) + one;
  xla::XlaOp rest, item;
  if (ListCapacity(shape) > 0) {
    TF_RETURN_IF_ERROR(
        tf::ExecuteTensorListPopBack(WithListLength(list, end), &rest, &item, &is_nested));
  } else if (tracer.is_conditional) {
    item = ZerosOf(tracer.builder(), ElementShape(shape));
  } else {
    return absl::InvalidArgumentError("Trying to read from an empty list");
  }
  const Value element = MakeValue(item, node.output_type(pops ? 1 : 0));
  if (!pops) return Values{element};
  return Values{Value::TensorList(WithListLength(list, end - one)), element};
}

// The axis from which `node` picks entries of its first input, or -1.
int64_t IndexedAxis(const tf::Node& node, const Values& inputs) {
  if (node.type_string() == "StridedSlice") {
    const auto leads = [&node](const char* mask) { return node.attrs().Find(mask)->i() & 1; };
    return leads("shrink_axis_mask") && !leads("ellipsis_mask") && !leads("new_axis_mask") ? 0 : -1;
  }
  if (node.type_string() != "GatherV2" || !IsConstant(inputs[2])) return -1;
  const tf::Tensor axis = *inputs[2].constant_value();
  if (axis.dims() != 0 || node.attrs().Find("batch_dims")->i() != 0) return -1;
  return axis.dtype() == tf::DT_INT32 ? axis.scalar<int32_t>()() : axis.scalar<int64_t>()();
}

}  // namespace

absl::StatusOr<Values> LowerListWrite(Tracer& tracer, const tf::NodeDef& node,
                                      const Values& inputs) {
  const Value& element = inputs.back();
  xla::XlaOp list = inputs[0].handle(), item = tracer.AsOp(element);
  if (!ShapeOf(list).IsTuple()) list = FillBlankList(list, ShapeOf(item));
  TF_RETURN_IF_ERROR(tracer.builder()->first_error());
  const xla::Shape shape = ShapeOf(list);
  if (IsList(element) && !ShapeOf(item).IsTuple()) item = Widen(item, ElementShape(shape));
  if (!xla::ShapeUtil::Compatible(ElementShape(shape), ShapeOf(item))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Under XLA all elements of a list must have one shape, but ",
        Describe(ShapeOf(item), IsList(element)), " is written to ", Describe(shape, true)));
  }

  const bool pushes = inputs.size() == 2, resizes = IsResizingWrite(node);
  if (resizes) list = WithRoomFor(tracer, list, inputs[1]);
  const xla::XlaOp length = ListLength(list), index = pushes ? length : tracer.AsOp(inputs[1]);
  const xla::XlaOp end = index + xla::One(tracer.builder(), xla::S32);
  const int64_t capacity = ListCapacity(ShapeOf(list));
  const xla::XlaOp room = xla::ConstantR0<int32_t>(tracer.builder(), capacity);
  if (pushes || resizes) tracer.Require(xla::Le(end, room));
  if (resizes && ShapeOf(list).tuple_shapes(0).is_dynamic_dimension(0)) {
    const xla::XlaOp rows = xla::GetDimensionSize(xla::GetTupleElement(list, 0), 0);
    list = MapListParts(list, [&](xla::XlaOp part) {
      return xla::SetDimensionSize(part, xla::Min(xla::Max(rows, end), room), 0);
    });
  }
  if (capacity > 0) {
    TF_RETURN_IF_ERROR(
        tf::ExecuteTensorListPushBack(WithListLength(list, index), item, IsList(element), &list));
  } else if (resizes && !tracer.is_dead && !tracer.lowering.exact_list_lengths) {
    return absl::InvalidArgumentError(
        "Under XLA a TensorArray cannot grow without a bound. Give it a `size`, or give the loop "
        "a constant `maximum_iterations`.");
  }
  return Values{Value::TensorList(
      WithListLength(list, pushes ? end : (resizes ? xla::Max(length, end) : length)))};
}

absl::StatusOr<std::optional<Values>> LowerListOrIndexOp(Tracer& tracer, const tf::Node& node,
                                                         Values& inputs) {
  const std::string& op = node.type_string();
  if (op == "TensorListReserve") {
    TF_ASSIGN_OR_RETURN(const Values outputs, tracer.RunKernel(node.def(), inputs));
    const xla::XlaOp list = outputs[0].handle();
    if (ShapeOf(list).IsTuple()) return outputs;
    return Values{Value::TensorList(xla::ConvertElementType(list, kReservedBlank))};
  }
  if (inputs.empty()) return std::nullopt;
  if (!IsList(inputs[0])) {
    // A loop over zero rows never reads one, but its body still decides the results' shapes.
    const int64_t axis = tracer.is_conditional ? IndexedAxis(node, inputs) : -1;
    if (axis < 0) return std::nullopt;
    TF_ASSIGN_OR_RETURN(xla::Shape shape, inputs[0].GetXlaShape());
    if (axis < shape.dimensions().size() && shape.dimensions(axis) == 0) {
      shape.set_dimensions(axis, 1, false);
      inputs[0] = MakeValue(ZerosOf(tracer.builder(), shape), inputs[0].dtype());
    }
    return std::nullopt;
  }
  if (op == "TensorListSetItem" || op == "TensorListPushBack") {
    return LowerListWrite(tracer, node.def(), inputs);
  }
  if (op == "TensorListLength" && tracer.lowering.exact_list_lengths && !SizesAnotherList(node)) {
    return Values{MakeValue(ListLength(inputs[0].handle()), tf::DT_INT32)};
  }
  if (!ShapeOf(inputs[0].handle()).IsTuple()) {
    if (std::optional<xla::Shape> element = DeclaredElement(node, inputs)) {
      inputs[0] = Value::TensorList(FillBlankList(inputs[0].handle(), *element));
    }
  }
  if ((op == "TensorListStack" || op == "TensorListConcatV2") &&
      tracer.lowering.exact_list_lengths) {
    inputs[0] = WithoutSpareRoom(inputs[0]);
  }
  if (op == "TensorListGetItem" || op == "TensorListPopBack") {
    return LowerRead(tracer, node, inputs);
  }
  return std::nullopt;
}

}  // namespace sluice::jit
