// Lowers `x[i, 1:-1]` and its gradient, where single indices vary at run time and ranges do not.
// TensorFlow's kernel treats every entry as unknown if one is, and can then read the wrong range.
#ifndef SLUICE_CC_XLA_INDEXING_H_
#define SLUICE_CC_XLA_INDEXING_H_

#include "cc/xla/tracer.h"

namespace sluice::jit {

// A StridedSlice or StridedSliceGrad as a constant slice of the part that its indices pick.
struct Indexing {
  // Nothing if a range varies, or the shape is dynamic.
  static std::optional<Indexing> Of(const tf::Node& node, const Values& inputs);

  // Of the whole tensor, and of the part.
  std::vector<int64_t> sizes, part_sizes;
  // By axis: the index, as a scalar that may be negative.
  std::map<int, xla::XlaOp> indices;
  // Constants in which each varying index is 0.
  Value begin, end;
};

absl::StatusOr<Values> LowerIndexing(Tracer& tracer, const tf::Node& node, const Indexing& indexing,
                                     Values inputs);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_INDEXING_H_
