// A tensor's dimensions in 32 bytes that are copied and compared without a loop or a call.
#ifndef SLUICE_CC_RUNTIME_SHAPE_H_
#define SLUICE_CC_RUNTIME_SHAPE_H_

#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace sluice {

using Dims = absl::InlinedVector<int64_t, 6>;

class Shape {
 public:
  // The shape of a scalar.
  constexpr Shape() = default;
  // Dimensions that come from a tensor's values must pass `IsValid` first.
  explicit Shape(absl::Span<const int64_t> dims);
  Shape(std::initializer_list<int64_t> dims) : Shape(absl::Span<const int64_t>(dims)) {}

  // Whether TensorFlow admits the shape: no negative dimension, and neither too many of them nor
  // too many elements.
  static bool IsValid(absl::Span<const int64_t> dims);

  int rank() const { return rank_; }
  int64_t size() const { return size_; }
  int64_t dim(int axis) const { return dims_[0] >= 0 ? dims_[axis] : interned()[axis]; }
  Dims dims() const;

  Shape WithDim(int axis, int64_t extent) const;
  Shape WithoutAxis(int axis) const;
  Shape WithNewAxis(int axis, int64_t extent) const;

  bool operator==(const Shape& other) const { return std::memcmp(this, &other, sizeof other) == 0; }
  bool operator!=(const Shape& other) const { return !(*this == other); }

 private:
  static constexpr int kInlineRank = 5;

  // Dimensions that do not fit are interned: `dims_` then holds -1 and their address.
  const int64_t* interned() const {
    const int64_t* address;
    std::memcpy(&address, &dims_[1], sizeof address);
    return address;
  }

  int64_t size_ = 1;
  int32_t rank_ = 0;
  int32_t dims_[kInlineRank] = {};
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_SHAPE_H_
