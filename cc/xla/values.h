// Symbolic values, and the shape algebra that makes branches and iterations agree.
//
// TensorFlow's kernels hold a list as the tuple (buffer, lengths of nested lists..., length). Until
// its element shape is known it is "blank": a plain vector with one entry per slot.
#ifndef SLUICE_CC_XLA_VALUES_H_
#define SLUICE_CC_XLA_VALUES_H_

#include <optional>
#include <string>
#include <vector>

#include "tensorflow/compiler/tf2xla/xla_expression.h"
#include "xla/hlo/builder/xla_builder.h"

namespace sluice::jit {

namespace tf = tensorflow;

// An invalid value is a placeholder: nothing that matters depends on it. What is computed from a
// placeholder is another.
using Value = tf::XlaExpression;
using Values = std::vector<Value>;

// Marks a blank list whose length is its capacity. Other blank lists are empty.
inline constexpr xla::PrimitiveType kReservedBlank = xla::U32;

inline bool IsConstant(const Value& value) { return value.kind() == Value::Kind::kConstant; }
inline bool IsList(const Value& value) { return value.kind() == Value::Kind::kTensorList; }
inline bool IsResource(const Value& value) { return value.kind() == Value::Kind::kResource; }
inline bool IsPlaceholder(const Value& value) { return value.kind() == Value::Kind::kInvalid; }

// A tensor, or a list if `type` is DT_VARIANT.
Value MakeValue(xla::XlaOp op, tf::DataType type);
// `value`, or for a placeholder something of that type for code outside the lowering to hold.
Value OrFiller(const Value& value, tf::DataType type, xla::XlaBuilder* builder);
bool SameConstant(const Value& a, const Value& b);

// The compile-time value of `value`, or an upper bound on it, where there is one.
std::optional<tf::Tensor> Resolve(const Value& value,
                                  xla::ValueInferenceMode mode = xla::ValueInferenceMode::kValue);

// `value` must be int32 or int64.
std::optional<std::vector<int64_t>> KnownIntegers(const Value& value);

// An invalid shape if building `op` failed; its builder then reports why.
xla::Shape ShapeOf(xla::XlaOp op);
std::string Describe(const xla::Shape& shape, bool is_list);

// The smallest shape that holds both. Sizes may differ only along dimensions that are dynamic.
std::optional<xla::Shape> Join(const xla::Shape& a, const xla::Shape& b, bool is_list);
// `op` as a value of `shape`, which must result from joining its own shape with another.
xla::XlaOp Widen(xla::XlaOp op, const xla::Shape& shape);
xla::XlaOp ZerosOf(xla::XlaBuilder* builder, const xla::Shape& shape);
bool SameShape(const xla::Shape& a, const xla::Shape& b);

int64_t ListCapacity(const xla::Shape& list);
xla::XlaOp ListLength(xla::XlaOp list);
xla::XlaOp WithListLength(xla::XlaOp list, xla::XlaOp length);
// Applies `change` to the arrays that have one row per element, and sets `length` if given.
xla::XlaOp MapListParts(xla::XlaOp list, absl::FunctionRef<xla::XlaOp(xla::XlaOp)> change,
                        xla::XlaOp length = {});
// Fills a blank list with zeros of the shape `element`, which is a tuple for nested lists.
xla::XlaOp FillBlankList(xla::XlaOp list, const xla::Shape& element);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_VALUES_H_
