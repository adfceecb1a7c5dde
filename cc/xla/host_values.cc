#include "cc/xla/host_values.h"

#include <cstring>

#include "cc/runtime/list_rows.h"
#include "cc/xla/values.h"
#include "tensorflow/compiler/tf2xla/shape_util.h"
#include "tensorflow/core/framework/tensor_util.h"
#include "xla/shape_util.h"

namespace sluice::jit {
namespace {

struct ListLayout {
  // From the outermost list to the innermost.
  std::vector<int64_t> capacities;
  std::optional<tf::TensorShape> element;
  tf::DataType type = tf::DT_INVALID;
};

bool IsUnset(const tf::Tensor& element) { return element.dtype() == tf::DT_INVALID; }

absl::Status Survey(const tf::TensorList& list, int level, ListLayout& layout) {
  if (layout.capacities.size() == level) layout.capacities.push_back(0);
  layout.capacities[level] = std::max<int64_t>(
      {layout.capacities[level], list.max_num_elements, int64_t(list.tensors().size())});
  if (list.element_dtype != tf::DT_VARIANT) {
    layout.type = list.element_dtype;
    if (tf::TensorShape declared; !layout.element && list.element_shape.AsTensorShape(&declared)) {
      layout.element = declared;
    }
  }
  for (const tf::Tensor& element : list.tensors()) {
    if (IsUnset(element)) continue;
    if (const tf::TensorList* inner = AsList(element)) {
      TF_RETURN_IF_ERROR(Survey(*inner, level + 1, layout));
      continue;
    }
    if (!layout.element) layout.element = element.shape();
    if (element.dtype() != layout.type || element.dtype() == tf::DT_VARIANT ||
        element.shape() != *layout.element) {
      return absl::InvalidArgumentError(absl::StrCat(
          "Under XLA all elements of a list must be tensors of one shape, but one holds both ",
          layout.element->DebugString(), " and ", element.shape().DebugString()));
    }
  }
  return absl::OkStatus();
}

// `position` counts the lists of this level in row-major order. Their lengths are in
// buffers[depth - level].
absl::Status CopyIn(const tf::TensorList& list, const ListLayout& layout, int level,
                    int64_t position, std::vector<tf::Tensor>& buffers) {
  const int depth = layout.capacities.size();
  buffers[depth - level].flat<int32_t>()(position) = list.tensors().size();
  position *= layout.capacities[level];
  for (const tf::Tensor& element : list.tensors()) {
    if (element.dtype() == tf::DT_VARIANT) {
      TF_RETURN_IF_ERROR(CopyIn(*AsList(element), layout, level + 1, position, buffers));
    } else if (!IsUnset(element)) {
      if (level + 1 != depth) return absl::InvalidArgumentError("Lists are nested unevenly");
      const absl::string_view bytes = element.tensor_data();
      absl::c_copy(bytes, static_cast<char*>(buffers[0].data()) + position * bytes.size());
    }
    ++position;
  }
  return absl::OkStatus();
}

absl::StatusOr<tf::TensorList> CopyOut(const std::vector<tf::Tensor>& buffers, int level,
                                       int64_t position) {
  const int depth = buffers.size() - 1;
  const tf::Tensor& data = buffers[0];
  const int64_t capacity = data.dim_size(level);
  const int64_t length = buffers[depth - level].flat<int32_t>()(position);
  if (length < 0 || length > capacity) {
    return absl::InvalidArgumentError(
        length < 0
            ? "Trying to pop from an empty list"
            : absl::StrCat("Tried to put ", length, " items in a list with room for ", capacity));
  }
  const bool is_innermost = level + 1 == depth;
  tf::TensorShape element = data.shape();
  element.RemoveDimRange(0, depth);
  tf::TensorList list;
  list.element_dtype = is_innermost ? data.dtype() : tf::DT_VARIANT;
  list.element_shape = is_innermost ? element : tf::TensorShape();
  if (length < capacity) list.max_num_elements = capacity;
  list.tensors().reserve(length);
  if (is_innermost) {
    if (length == 0 || element.num_elements() == 0) {
      list.tensors().resize(length, tf::Tensor(data.dtype(), element));
      return list;
    }
    element.InsertDim(0, data.NumElements() / element.num_elements());
    tf::Tensor rows;
    if (!rows.CopyFrom(data, element) ||
        !AppendRows(rows.Slice(position * capacity, position * capacity + length),
                    list.tensors())) {
      return absl::ResourceExhaustedError("No memory for the elements of a list");
    }
    return list;
  }
  for (int64_t i = position * capacity; i < position * capacity + length; ++i) {
    TF_ASSIGN_OR_RETURN(
        list.tensors().emplace_back(tf::DT_VARIANT, tf::TensorShape()).scalar<tf::Variant>()(),
        CopyOut(buffers, level + 1, i));
  }
  return list;
}

absl::Status AddZeroBuffer(tf::DataType type, absl::Span<const int64_t> sizes, HostValue& list) {
  tf::TensorShape shape;
  TF_RETURN_IF_ERROR(tf::TensorShape::BuildTensorShape(sizes, &shape));
  TF_ASSIGN_OR_RETURN(*list.shape.add_tuple_shapes(), tf::TensorShapeToXLAShape(type, shape));
  tf::Tensor& buffer = list.buffers.emplace_back(type, shape);
  if (!buffer.IsInitialized()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("No memory for a list of the shape ", shape.DebugString()));
  }
  std::fill_n(static_cast<char*>(buffer.data()), buffer.tensor_data().size(), 0);
  return absl::OkStatus();
}

}  // namespace

void HostValue::AppendKey(std::string& key) const {
  absl::StrAppend(&key, ";", kind, ",", type, ",", same_as);
  for (const tf::Tensor& buffer : buffers) {
    key += '[';
    for (int64_t size : buffer.shape().dim_sizes()) absl::StrAppend(&key, size, ",");
  }
  if (kind == kList && buffers.empty()) key += shape.ToString();
  if (kind != kConstant) return;
  if (type != tf::DT_STRING) {
    absl::StrAppend(&key, "]", buffers[0].tensor_data());
    return;
  }
  for (int64_t i = 0; i < buffers[0].NumElements(); ++i) {
    const absl::string_view text = buffers[0].flat<tf::tstring>()(i);
    absl::StrAppend(&key, "]", text.size(), ":", text);
  }
}

absl::StatusOr<HostValue> PackTensor(const tf::Tensor& tensor, HostValue::Kind kind) {
  HostValue value{
      kind, tensor.dtype(), {tensor.IsAligned() ? tensor : tf::tensor::DeepCopy(tensor)}};
  if (kind != HostValue::kConstant) {
    TF_ASSIGN_OR_RETURN(value.shape, tf::TensorShapeToXLAShape(tensor.dtype(), tensor.shape()));
  }
  return value;
}

const tf::TensorList* AsList(const tf::Tensor& tensor) {
  const bool is_variant = tensor.dtype() == tf::DT_VARIANT && tensor.dims() == 0;
  return is_variant ? tensor.scalar<tf::Variant>()().get<tf::TensorList>() : nullptr;
}

absl::StatusOr<HostValue> PackList(const tf::TensorList& list, const HostValue* room,
                                   int64_t max_bytes) {
  ListLayout layout;
  TF_RETURN_IF_ERROR(Survey(list, 0, layout));
  if (room != nullptr) {
    layout.capacities[0] = std::max(layout.capacities[0], ListCapacity(room->shape));
    if (!layout.element && room->shape.IsTuple() && room->shape.tuple_shapes().size() == 2) {
      layout.element = tf::TensorShape(room->shape.tuple_shapes(0).dimensions().subspan(1));
    }
  }
  HostValue value{HostValue::kList, layout.type};
  if (!layout.element) {
    value.type = list.element_dtype;
    value.shape = xla::ShapeUtil::MakeShape(list.tensors().empty() ? xla::S32 : kReservedBlank,
                                            {layout.capacities[0]});
    return value;
  }
  value.shape = xla::ShapeUtil::MakeNil();
  std::vector<int64_t> sizes = layout.capacities;
  absl::c_copy(layout.element->dim_sizes(), std::back_inserter(sizes));
  if (absl::c_accumulate(sizes, 1.0 * tf::DataTypeSize(layout.type), std::multiplies()) >
      max_bytes) {
    return absl::ResourceExhaustedError("The list is too large");
  }
  TF_RETURN_IF_ERROR(AddZeroBuffer(layout.type, sizes, value));
  for (int rank = layout.capacities.size() - 1; rank >= 0; --rank) {
    TF_RETURN_IF_ERROR(AddZeroBuffer(tf::DT_INT32, absl::MakeSpan(sizes).first(rank), value));
  }
  TF_RETURN_IF_ERROR(CopyIn(list, layout, 0, 0, value.buffers));
  return value;
}

absl::StatusOr<HostValue> PackRows(const tf::Tensor& rows) {
  HostValue list{HostValue::kList, rows.dtype(), {rows, tf::Tensor(int32_t(rows.dim_size(0)))}};
  list.shape = xla::ShapeUtil::MakeNil();
  for (const tf::Tensor& buffer : list.buffers) {
    TF_ASSIGN_OR_RETURN(*list.shape.add_tuple_shapes(),
                        tf::TensorShapeToXLAShape(buffer.dtype(), buffer.shape()));
  }
  return list;
}

const tf::Tensor* FullRows(const HostValue& list) {
  const bool is_full = list.kind == HostValue::kList && list.buffers.size() == 2 &&
                       list.buffers[0].NumElements() > 0 &&
                       PackedLength(list) == list.buffers[0].dim_size(0);
  return is_full ? &list.buffers[0] : nullptr;
}

absl::StatusOr<tf::Tensor> UnpackList(const HostValue& value, const tf::TensorList* original) {
  tf::TensorList list;
  if (value.buffers.empty()) {
    list.element_dtype = original != nullptr ? original->element_dtype : value.type;
    list.tensors().resize(PackedLength(value), tf::Tensor(tf::DT_INVALID));
  } else {
    TF_ASSIGN_OR_RETURN(list, CopyOut(value.buffers, 0, 0));
  }
  if (original != nullptr) {
    // An empty list has no element from which to learn the shape.
    if (!list.tensors().empty()) list.element_shape = original->element_shape;
    list.max_num_elements = original->max_num_elements;
  }
  tf::Tensor tensor(tf::DT_VARIANT, {});
  tensor.scalar<tf::Variant>()() = std::move(list);
  return tensor;
}

int64_t PackedLength(const HostValue& list) {
  if (!list.buffers.empty()) return list.buffers.back().scalar<int32_t>()();
  return list.shape.element_type() == kReservedBlank ? ListCapacity(list.shape) : 0;
}

HostValue WithCapacity(HostValue list, int64_t capacity) {
  list.buffers.clear();
  (list.shape.IsTuple() ? *list.shape.mutable_tuple_shapes(0) : list.shape)
      .set_dimensions(0, capacity);
  return list;
}

}  // namespace sluice::jit
