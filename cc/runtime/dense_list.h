// A TensorList of known length whose items are the rows of one value.
//
// Filling, reading, stacking and unstacking such a list make no tensor for each item. It exists
// only between steps: `Frame::Export` gives everyone else an ordinary TensorList.
#ifndef SLUICE_CC_RUNTIME_DENSE_LIST_H_
#define SLUICE_CC_RUNTIME_DENSE_LIST_H_

#include <memory>
#include <mutex>
#include <optional>

#include "cc/runtime/value.h"
#include "tensorflow/core/framework/tensor.h"

namespace sluice {

class DenseList {
 public:
  DenseList(DataType dtype, tensorflow::PartialTensorShape element_shape, int64_t length)
      : element_shape_(std::move(element_shape)), length_(length), rows_(dtype) {}

  // Null unless `value` holds one. Only its last reader may change it.
  static DenseList* In(const Value& value);
  // Makes `out` a list with no item set. Null if `dtype` is not plain or memory is short.
  static DenseList* Make(DataType dtype, tensorflow::PartialTensorShape element_shape,
                         int64_t length, Frame& frame, Value& out);
  // Makes `out` the list of the rows of `rows`, which is plain and not empty.
  static bool Unstack(const Value& rows, tensorflow::PartialTensorShape element_shape, Frame& frame,
                      Value& out);

  DataType dtype() const { return rows_.dtype(); }
  const tensorflow::PartialTensorShape& element_shape() const { return element_shape_; }
  int64_t length() const { return length_; }
  bool is_blank() const { return begin_ == end_; }
  // Null unless every item is set.
  const Value* stacked() const {
    return !is_blank() && end_ - begin_ == length_ ? &rows_ : nullptr;
  }

  // Returns false if the item is not set.
  bool Get(int64_t position, Frame& frame, Value& out) const {
    if (position < begin_ || position >= end_) return false;
    frame.View(rows_, position * row_shape_.size(), row_shape_, out);
    return true;
  }

  // Whether a list that is filled from `position` with items like this one is better kept dense.
  static bool Suits(int64_t length, int64_t position, const Value& item);
  // Whether `Set` may be called: items have one shape, and those that are set adjoin.
  bool CanSet(int64_t position, const Value& item) const;
  // Returns false when memory is short.
  bool Set(int64_t position, const Value& item, Frame& frame);

  // Has the next value of `item` computed straight into the row that it is about to be set to.
  void Place(int64_t position, Frame& frame, Value& item) const;

  // All rows, with zeros for the items that are not set. Nothing if their shape is not known, or
  // they would take more than `max_bytes`.
  std::optional<tensorflow::Tensor> ToPadded(int64_t max_bytes, Frame& frame) const;
  // The same list as TensorFlow's kernels know it. Nothing when memory is short.
  std::optional<tensorflow::Tensor> ToTensorList(Frame& frame);

 private:
  // Whether this row adjoins those that are set. Nobody has seen such a row.
  bool IsNext(int64_t position) const {
    return !converted_ && 0 <= position && position < length_ &&
           (position == end_ || position == begin_ - 1);
  }

  const tensorflow::PartialTensorShape element_shape_;
  const int64_t length_;
  // The items that are set.
  int64_t begin_ = 0, end_ = 0;
  Shape row_shape_;
  Value rows_;

  // Once converted, the list takes no more items, or a loop could convert it in every iteration.
  std::once_flag converts_;
  std::optional<tensorflow::Tensor> converted_;
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_DENSE_LIST_H_
