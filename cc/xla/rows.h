// Splits a buffer into the separate, aligned tensors that a TensorList holds.
#ifndef SLUICE_CC_XLA_ROWS_H_
#define SLUICE_CC_XLA_ROWS_H_

#include <vector>

#include "tensorflow/core/framework/tensor.h"

namespace sluice::jit {

// Sees `buffer` as a sequence of tensors of the shape `row`, and appends copies of `count` of them
// from `first` on.
absl::Status AppendRows(const tensorflow::Tensor& buffer, const tensorflow::TensorShape& row,
                        int64_t first, int64_t count, std::vector<tensorflow::Tensor>& rows);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_ROWS_H_
