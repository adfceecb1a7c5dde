#include "cc/xla/values.h"

#include <algorithm>

#include "xla/hlo/builder/lib/constants.h"
#include "xla/shape_util.h"

namespace sluice::jit {
namespace {

int Rank(const xla::Shape& shape) { return shape.dimensions().size(); }

// The shape of a filled list, with the leading dimension of `blank`.
xla::Shape WithCapacityOf(const xla::Shape& blank, xla::Shape filled) {
  for (int part = 0; part + 1 < filled.tuple_shapes().size(); ++part) {
    filled.mutable_tuple_shapes(part)->set_dimensions(0, blank.dimensions(0),
                                                      blank.is_dynamic_dimension(0));
  }
  return filled;
}

xla::XlaOp FillBlankListAs(xla::XlaOp blank, const xla::Shape& filled) {
  xla::XlaBuilder* builder = blank.builder();
  const xla::XlaOp capacity = xla::GetDimensionSize(blank, 0);
  std::vector<xla::XlaOp> parts;
  for (const xla::Shape& part : filled.tuple_shapes()) {
    parts.push_back(ZerosOf(builder, part));
    if (Rank(part) > 0 && part.is_dynamic_dimension(0)) {
      parts.back() = xla::SetDimensionSize(parts.back(), capacity, 0);
    }
  }
  if (ShapeOf(blank).element_type() == kReservedBlank) parts.back() = capacity;
  return xla::Tuple(builder, parts);
}

}  // namespace

Value MakeValue(xla::XlaOp op, tf::DataType type) {
  return type == tf::DT_VARIANT ? Value::TensorList(op) : Value::XlaOp(op, type);
}

Value OrFiller(const Value& value, tf::DataType type, xla::XlaBuilder* builder) {
  if (!IsPlaceholder(value)) return value;
  if (type == tf::DT_VARIANT) {
    return Value::TensorList(xla::Broadcast(xla::Zero(builder, xla::S32), {0}));
  }
  tf::Tensor zero(type, {});
  if (tf::DataTypeCanUseMemcpy(type)) std::memset(zero.data(), 0, zero.TotalBytes());
  return Value::Constant(zero);
}

bool SameConstant(const Value& a, const Value& b) {
  if (!IsConstant(a) || !IsConstant(b)) return false;
  const tf::Tensor x = *a.constant_value(), y = *b.constant_value();
  if (x.dtype() != y.dtype() || x.shape() != y.shape()) return false;
  if (x.dtype() != tf::DT_STRING) return x.tensor_data() == y.tensor_data();
  const tf::tstring* strings = x.flat<tf::tstring>().data();
  return std::equal(strings, strings + x.NumElements(), y.flat<tf::tstring>().data());
}

std::optional<tf::Tensor> Resolve(const Value& value, xla::ValueInferenceMode mode) {
  if (IsList(value) || IsResource(value) || IsPlaceholder(value)) return std::nullopt;
  return value.ResolveConstant(nullptr, false, mode).value_or(std::nullopt);
}

std::optional<std::vector<int64_t>> KnownIntegers(const Value& value) {
  const std::optional<tf::Tensor> known = Resolve(value);
  if (!known) return std::nullopt;
  std::vector<int64_t> integers;
  for (int64_t i = 0; i < known->NumElements(); ++i) {
    integers.push_back(known->dtype() == tf::DT_INT32 ? known->flat<int32_t>()(i)
                                                      : known->flat<int64_t>()(i));
  }
  return integers;
}

xla::Shape ShapeOf(xla::XlaOp op) { return op.builder()->GetShape(op).value_or(xla::Shape()); }

std::string Describe(const xla::Shape& shape, bool is_list) {
  if (!is_list) return xla::ShapeUtil::HumanString(shape);
  std::string text = absl::StrCat("a list of ", ListCapacity(shape));
  if (shape.IsTuple()) {
    const xla::Shape element = xla::ShapeUtil::DeleteDimension(0, shape.tuple_shapes(0));
    absl::StrAppend(&text, " times ", xla::ShapeUtil::HumanString(element));
  }
  return text;
}

bool SameShape(const xla::Shape& a, const xla::Shape& b) {
  return xla::Shape::Equal().IgnoreLayout()(a, b);
}

std::optional<xla::Shape> Join(const xla::Shape& a, const xla::Shape& b, bool is_list) {
  if (SameShape(a, b)) return a;
  if (is_list && a.IsArray()) {
    return b.IsArray() ? Join(a, xla::ShapeUtil::ChangeElementType(b, a.element_type()), false)
                       : Join(WithCapacityOf(a, b), b, false);
  }
  if (is_list && b.IsArray()) return Join(b, a, true);
  if (a.element_type() != b.element_type()) return std::nullopt;
  xla::Shape joined = a;
  if (a.IsTuple()) {
    if (a.tuple_shapes().size() != b.tuple_shapes().size()) return std::nullopt;
    for (int i = 0; i < a.tuple_shapes().size(); ++i) {
      std::optional<xla::Shape> part = Join(a.tuple_shapes(i), b.tuple_shapes(i), false);
      if (!part) return std::nullopt;
      *joined.mutable_tuple_shapes(i) = *part;
    }
    return joined;
  }
  if (Rank(a) != Rank(b)) return std::nullopt;
  for (int axis = 0; axis < Rank(a); ++axis) {
    const bool is_dynamic = a.is_dynamic_dimension(axis) || b.is_dynamic_dimension(axis);
    if (!is_dynamic && a.dimensions(axis) != b.dimensions(axis)) return std::nullopt;
    joined.set_dimensions(axis, std::max(a.dimensions(axis), b.dimensions(axis)), is_dynamic);
  }
  return joined;
}

xla::XlaOp Widen(xla::XlaOp op, const xla::Shape& shape) {
  const xla::Shape current = ShapeOf(op);
  if (SameShape(current, shape)) return op;
  if (shape.IsTuple()) {
    if (!current.IsTuple()) return FillBlankListAs(op, shape);
    std::vector<xla::XlaOp> parts;
    for (int i = 0; i < shape.tuple_shapes().size(); ++i) {
      parts.push_back(Widen(xla::GetTupleElement(op, i), shape.tuple_shapes(i)));
    }
    return xla::Tuple(op.builder(), parts);
  }
  if (!current.IsArray()) return op;
  xla::XlaOp result = xla::ConvertElementType(op, shape.element_type());
  for (int axis = 0; axis < Rank(shape); ++axis) {
    const int64_t padding = shape.dimensions(axis) - current.dimensions(axis);
    if (padding == 0 && shape.is_dynamic_dimension(axis) == current.is_dynamic_dimension(axis)) {
      continue;
    }
    if (padding > 0) {
      result = xla::PadInDim(xla::RemoveDynamicDimension(result, axis),
                             xla::Zero(op.builder(), shape.element_type()), axis, 0, padding);
    }
    result = xla::SetDimensionSize(result, xla::GetDimensionSize(op, axis), axis);
  }
  return result;
}

xla::XlaOp ZerosOf(xla::XlaBuilder* builder, const xla::Shape& shape) {
  if (!shape.IsTuple()) {
    return Widen(xla::Broadcast(xla::Zero(builder, shape.element_type()), shape.dimensions()),
                 shape);
  }
  std::vector<xla::XlaOp> parts;
  for (const xla::Shape& part : shape.tuple_shapes()) parts.push_back(ZerosOf(builder, part));
  return xla::Tuple(builder, parts);
}

int64_t ListCapacity(const xla::Shape& list) {
  return (list.IsTuple() ? list.tuple_shapes(0) : list).dimensions(0);
}

xla::XlaOp ListLength(xla::XlaOp list) {
  const xla::Shape shape = ShapeOf(list);
  if (shape.IsTuple()) return xla::GetTupleElement(list, shape.tuple_shapes().size() - 1);
  return shape.element_type() == kReservedBlank ? xla::GetDimensionSize(list, 0)
                                                : xla::Zero(list.builder(), xla::S32);
}

xla::XlaOp WithListLength(xla::XlaOp list, xla::XlaOp length) {
  return MapListParts(list, [](xla::XlaOp part) { return part; }, length);
}

xla::XlaOp MapListParts(xla::XlaOp list, absl::FunctionRef<xla::XlaOp(xla::XlaOp)> change,
                        xla::XlaOp length) {
  const xla::Shape shape = ShapeOf(list);
  std::vector<xla::XlaOp> parts;
  for (int i = 0; shape.IsTuple() && i + 1 < shape.tuple_shapes().size(); ++i) {
    parts.push_back(change(xla::GetTupleElement(list, i)));
  }
  parts.push_back(length.valid() ? length : ListLength(list));
  return xla::Tuple(list.builder(), parts);
}

xla::XlaOp FillBlankList(xla::XlaOp list, const xla::Shape& element) {
  const xla::Shape blank = ShapeOf(list);
  std::vector<xla::Shape> parts = element.IsTuple() ? element.tuple_shapes() : std::vector{element};
  for (xla::Shape& part : parts) {
    part = xla::ShapeUtil::PrependMajorDimension(1, xla::ShapeUtil::MakeStaticShape(part));
  }
  parts.push_back(xla::ShapeUtil::MakeScalarShape(xla::S32));
  return FillBlankListAs(list, WithCapacityOf(blank, xla::ShapeUtil::MakeTupleShape(parts)));
}

}  // namespace sluice::jit
