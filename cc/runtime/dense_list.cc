#include "cc/runtime/dense_list.h"

#include <algorithm>
#include <cstring>

#include "cc/runtime/list_rows.h"
#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/framework/variant_encode_decode.h"
#include "tensorflow/core/kernels/tensor_list.h"

namespace sluice {
namespace {

using tensorflow::PartialTensorShape;
using tensorflow::Tensor;
using tensorflow::TensorShape;
using tensorflow::Variant;

// Larger items cost more to copy than to keep as they are.
constexpr int64_t kMaxRowBytes = 256 << 10;
// A loop may end long before it has filled its list.
constexpr int64_t kMaxBytes = int64_t{1} << 30;

// What a variant asks of its contents. Steps neither copy nor encode one.
struct Holder {
  std::string TypeName() const { return "sluice::DenseList"; }
  void Encode(tensorflow::VariantTensorData*) const {}
  bool Decode(tensorflow::VariantTensorData) { return false; }

  std::shared_ptr<DenseList> list;
};

}  // namespace

DenseList* DenseList::In(const Value& value) {
  if (value.dtype() != tensorflow::DT_VARIANT || !value.holds_buffer() || value.size() != 1) {
    return nullptr;
  }
  const Holder* holder = value.data<Variant>()->get<Holder>();
  return holder == nullptr ? nullptr : holder->list.get();
}

DenseList* DenseList::Make(DataType dtype, PartialTensorShape element_shape, int64_t length,
                           Frame& frame, Value& out) {
  if (!IsPlain(dtype)) return nullptr;
  Variant* variant = frame.Allocate<Variant>(out, Shape());
  if (variant == nullptr) return nullptr;
  *variant = Holder{std::make_shared<DenseList>(dtype, std::move(element_shape), length)};
  return In(out);
}

bool DenseList::Unstack(const Value& rows, PartialTensorShape element_shape, Frame& frame,
                        Value& out) {
  DenseList* list = Make(rows.dtype(), std::move(element_shape), rows.dim(0), frame, out);
  if (list == nullptr) return false;
  list->end_ = list->length_;
  list->row_shape_ = rows.shape().WithoutAxis(0);
  frame.Share(rows, list->rows_);
  return true;
}

bool DenseList::Suits(int64_t length, int64_t position, const Value& item) {
  return length > 0 && (position == 0 || position == length - 1) && item.is_plain() &&
         item.size() > 0 && item.rank() < 200 &&
         item.bytes() <= std::min(kMaxRowBytes, kMaxBytes / length);
}

bool DenseList::CanSet(int64_t position, const Value& item) const {
  const bool is_set = begin_ <= position && position < end_;
  return item.shape() == row_shape_ &&
         (is_set ? !converted_ && rows_.is_only_owner() : IsNext(position));
}

void DenseList::Place(int64_t position, Frame& frame, Value& item) const {
  const int64_t row_bytes = row_shape_.size() * rows_.element_bytes();
  if (!is_blank() && IsNext(position) && item.dtype() == dtype() && row_bytes % 64 == 0 &&
      reinterpret_cast<uintptr_t>(rows_.data()) % 64 == 0) {
    frame.Place(rows_, position * row_shape_.size(), row_shape_, item);
  }
}

bool DenseList::Set(int64_t position, const Value& item, Frame& frame) {
  if (is_blank()) {
    if (frame.Allocate(rows_, item.shape().WithNewAxis(0, length_)) == nullptr) return false;
    row_shape_ = item.shape();
    begin_ = end_ = position;
  }
  char* row = const_cast<char*>(rows_.data()) + position * item.bytes();
  if (row != item.data()) std::memcpy(row, item.data(), item.bytes());
  begin_ = std::min(begin_, position);
  end_ = std::max(end_, position + 1);
  return true;
}

std::optional<Tensor> DenseList::ToPadded(int64_t max_bytes, Frame& frame) const {
  TensorShape declared;
  if (is_blank() && !element_shape_.AsTensorShape(&declared)) return std::nullopt;
  const Shape row = is_blank() ? Shape(declared.dim_sizes()) : row_shape_;
  if (length_ == 0 || row.size() == 0 || row.rank() >= 200 ||
      row.size() > max_bytes / length_ / rows_.element_bytes()) {
    return std::nullopt;
  }
  Value padded(dtype());
  if (stacked() == nullptr) {
    char* data = frame.Allocate(padded, row.WithNewAxis(0, length_));
    if (data == nullptr) return std::nullopt;
    const int64_t row_bytes = padded.bytes() / length_;
    std::memset(data, 0, padded.bytes());
    std::memcpy(data + begin_ * row_bytes, rows_.data() + begin_ * row_bytes,
                (end_ - begin_) * row_bytes);
  }
  Tensor tensor;
  if (!frame.Export(stacked() != nullptr ? rows_ : padded, tensor)) return std::nullopt;
  return tensor;
}

std::optional<Tensor> DenseList::ToTensorList(Frame& frame) {
  std::call_once(converts_, [&] {
    tensorflow::TensorList list;
    list.element_dtype = dtype();
    list.element_shape = element_shape_;
    list.tensors().reserve(length_);
    list.tensors().resize(begin_, Tensor(tensorflow::DT_INVALID));
    if (!is_blank()) {
      Value set(dtype());
      frame.View(rows_, begin_ * row_shape_.size(), row_shape_.WithNewAxis(0, end_ - begin_), set);
      Tensor rows;
      if (!frame.Export(set, rows) || !AppendRows(rows, list.tensors())) return;
    }
    list.tensors().resize(length_, Tensor(tensorflow::DT_INVALID));
    converted_.emplace(tensorflow::DT_VARIANT, TensorShape()).scalar<Variant>()() = std::move(list);
  });
  return converted_;
}

}  // namespace sluice
