// Strided windows on the buffers of a program. Slicing, transposing, broadcasting and most
// reshaping only make another view, so they cost nothing when the program runs.

#ifndef SLUICE_CC_RUNTIME_MATH_VIEW_H_
#define SLUICE_CC_RUNTIME_MATH_VIEW_H_

#include <cstdint>
#include <optional>

#include "absl/types/span.h"
#include "cc/runtime/math/simd/kernels.h"

namespace sluice::math {

// Thrown while a program is being built, when its ops are better left to TensorFlow's kernels. That
// covers every invalid input, so errors are always TensorFlow's own.
struct Declined {};

inline void Require(bool condition) {
  if (!condition) throw Declined();
}

inline constexpr int kMaxRank = 6;
using Sizes = absl::Span<const int64_t>;

constexpr int BytesOf(Type type) {
  return type == Type::kBool ? 1 : type == Type::kFloat || type == Type::kInt32 ? 4 : 8;
}
constexpr bool IsReal(Type type) { return type == Type::kFloat || type == Type::kDouble; }

// Never empty. Offsets and strides count elements.
struct View {
  static View Dense(Type type, Sizes dims, int buffer);

  Sizes shape() const { return Sizes(dims, rank); }
  int64_t size() const {
    int64_t size = 1;
    for (int axis = 0; axis < rank; ++axis) size *= dims[axis];
    return size;
  }
  int64_t bytes() const { return size() * BytesOf(type); }
  bool is_dense() const;
  // The stride of the last axis that is longer than 1, or 1 if there is none.
  int64_t inner_stride() const;
  // Checks an axis that may count from the end.
  int Axis(int64_t axis) const;

  View Sliced(int axis, int64_t start, int64_t count, int64_t step = 1) const;
  View At(int axis, int64_t index) const;
  // The new axis repeats the view `extent` times.
  View WithNewAxis(int axis, int64_t extent = 1) const;
  View Swapped(int first, int second) const;
  // With the last two axes swapped.
  View Transposed() const { return Swapped(rank - 2, rank - 1); }
  // Whether it is the transpose whose rows are contiguous.
  bool is_transposed() const {
    return rank >= 2 && inner_stride() > 1 && Transposed().inner_stride() == 1;
  }
  View BroadcastTo(Sizes shape) const;
  // Empty if the elements would have to move.
  std::optional<View> Reshaped(Sizes shape) const;

  bool operator==(const View& other) const;

  Type type = Type::kFloat;
  int rank = 0;
  int buffer = -1;
  int64_t offset = 0;
  int64_t dims[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};
};

// Gives all the views one shape, by NumPy's rule.
void BroadcastTogether(absl::Span<View> views);

// Drops axes of length 1 from views of one shape, and merges those that are adjacent in all of
// them.
void Collapse(absl::Span<View> views);

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_VIEW_H_
