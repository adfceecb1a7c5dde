// Converts between TensorFlow's tensors and lists and the flat buffers of compiled CPU code.
#ifndef SLUICE_CC_XLA_HOST_VALUES_H_
#define SLUICE_CC_XLA_HOST_VALUES_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensorflow/core/framework/tensor.h"
#include "tensorflow/core/kernels/tensor_list.h"
#include "xla/shape.h"

namespace sluice::jit {

namespace tf = tensorflow;

struct HostValue {
  enum Kind {
    kTensor,
    // Compiled into the program.
    kConstant,
    // Laid out as in values.h.
    kList,
    // Has no buffer while uninitialised.
    kVariable,
    // Stands for the input `same_as`.
    kAlias,
    // Nothing needs it.
    kAbsent,
  };

  Kind kind = kTensor;
  // Of the tensor, the variable's contents or the innermost list's elements.
  tf::DataType type = tf::DT_INVALID;
  // One per array in `shape`. A blank list has none.
  std::vector<tf::Tensor> buffers;
  xla::Shape shape;
  int same_as = -1;

  // Equal for two values if the same compiled code takes both.
  void AppendKey(std::string& key) const;
};

absl::StatusOr<HostValue> PackTensor(const tf::Tensor& tensor, HostValue::Kind kind);

// Null unless `tensor` holds a list.
const tf::TensorList* AsList(const tf::Tensor& tensor);

// Leaves room for the list's maximum length. `room` is an earlier result for the same list: its
// capacity is kept, and so is its element shape if the list does not tell one.
// Refuses a list that would take more than `max_bytes`.
absl::StatusOr<HostValue> PackList(const tf::TensorList& list, const HostValue* room = nullptr,
                                   int64_t max_bytes = INT64_MAX);

// The list of the rows of an aligned tensor, and back. `FullRows` is null if there is room for
// more.
absl::StatusOr<HostValue> PackRows(const tf::Tensor& rows);
const tf::Tensor* FullRows(const HostValue& list);

// The result takes its declared shape and maximum length from `original`, if given. Slots that were
// never written hold zeros.
absl::StatusOr<tf::Tensor> UnpackList(const HostValue& value, const tf::TensorList* original);

// May exceed the capacity, after a run that needed more room.
int64_t PackedLength(const HostValue& list);
// `list`, emptied, with room for `capacity` elements.
HostValue WithCapacity(HostValue list, int64_t capacity);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_HOST_VALUES_H_
