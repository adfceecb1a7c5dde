#include "cc/runtime/math/steps/windows.h"

#include <algorithm>
#include <cstdlib>

#include "cc/runtime/math/steps/lowering.h"

namespace sluice::math {

namespace {

View Range(View x, int axis, int64_t first, int64_t count, int64_t step) {
  if (count > 0) return x.Sliced(axis, first, count, step);
  x.dims[axis] = 0;
  return x;
}

}  // namespace

SliceMasks::SliceMasks(const Node& node)
    : begin(node.int_attr("begin_mask")),
      end(node.int_attr("end_mask")),
      ellipsis(node.int_attr("ellipsis_mask")),
      new_axis(node.int_attr("new_axis_mask")),
      shrink(node.int_attr("shrink_axis_mask")) {}

View StridedWindow(const View& x, const SliceMasks& masks, const Value& begin, const Value& end,
                   const Value& strides, View* ranges) {
  const Dims firsts = Integers(begin, 1), lasts = Integers(end, 1), steps = Integers(strides, 1);
  const int specs = steps.size();
  Require(firsts.size() == specs && lasts.size() == specs && specs <= 2 * kMaxRank);
  // Each entry must be of one kind, with no stray bits past the last.
  const uint64_t kinds = masks.ellipsis | masks.new_axis | masks.shrink;
  Require(kinds >> specs == 0 && kinds == masks.ellipsis + masks.new_axis + masks.shrink &&
          (masks.ellipsis & (masks.ellipsis - 1)) == 0 &&
          (masks.shrink & (masks.begin | masks.end)) == 0);
  const int named = specs - __builtin_popcountll(masks.ellipsis | masks.new_axis);
  Require(named <= x.rank);

  View window = x, sliced = x;
  int axis = 0, result_axis = 0;
  for (int i = 0; i < specs; ++i) {
    if (masks.ellipsis >> i & 1) {
      axis += x.rank - named;
      result_axis += x.rank - named;
      continue;
    }
    if (masks.new_axis >> i & 1) {
      window = window.WithNewAxis(result_axis++);
      continue;
    }
    const int64_t dim = x.dims[axis], step = steps[i];
    Require(step != 0 && -INT32_MAX <= step && step <= INT32_MAX);
    const auto from_start = [&](int64_t index) { return index < 0 ? index + dim : index; };
    int64_t first = from_start(firsts[i]), count = 1;
    if (masks.shrink >> i & 1) {
      Require(step == 1);
      window = window.At(result_axis, first);
    } else {
      const int64_t low = step > 0 ? 0 : -1, high = low + dim;
      first = masks.begin >> i & 1 ? (step > 0 ? low : high) : std::clamp(first, low, high);
      const int64_t last = masks.end >> i & 1 ? (step > 0 ? high : low)
                                              : std::clamp(from_start(lasts[i]), low, high);
      count = step == 1 ? last - first : (last - first + step + (step > 0 ? -1 : 1)) / step;
      window = Range(window, result_axis++, first, count, step);
    }
    if (ranges != nullptr) sliced = sliced.Sliced(axis, first, count, step);
    ++axis;
  }
  if (ranges != nullptr) *ranges = sliced;
  return window;
}

View Window(const View& x, const Value& begin, const Value& size) {
  const Dims firsts = Integers(begin, 1), counts = Integers(size, 1);
  Require(firsts.size() == x.rank && counts.size() == x.rank);
  View window = x;
  for (int axis = 0; axis < x.rank; ++axis) {
    Require(0 <= firsts[axis] && firsts[axis] <= x.dims[axis] && counts[axis] >= -1);
    window = Range(window, axis, firsts[axis],
                   counts[axis] == -1 ? x.dims[axis] - firsts[axis] : counts[axis], 1);
  }
  return window;
}

}  // namespace sluice::math
