// The parts of a tensor that StridedSlice and Slice select. Unlike other views, these may be empty.

#ifndef SLUICE_CC_RUNTIME_MATH_STEPS_WINDOWS_H_
#define SLUICE_CC_RUNTIME_MATH_STEPS_WINDOWS_H_

#include <cstdint>

#include "cc/runtime/math/view.h"
#include "cc/runtime/step.h"

namespace sluice::math {

struct SliceMasks {
  explicit SliceMasks(const Node& node);

  int64_t begin, end, ellipsis, new_axis, shrink;
};

// If `ranges` is given, it gets the same elements with all the axes of `x` and no others.
View StridedWindow(const View& x, const SliceMasks& masks, const Value& begin, const Value& end,
                   const Value& strides, View* ranges = nullptr);

View Window(const View& x, const Value& begin, const Value& size);

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_STEPS_WINDOWS_H_
