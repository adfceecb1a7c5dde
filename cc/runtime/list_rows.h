// TensorList items that are rows of one block of memory.
//
// Such items are ordinary tensors to everyone else, but they cost no allocation each, and
// stacking or unstacking them need not copy.
#ifndef SLUICE_CC_RUNTIME_LIST_ROWS_H_
#define SLUICE_CC_RUNTIME_LIST_ROWS_H_

#include <optional>
#include <vector>

#include "cc/runtime/value.h"
#include "tensorflow/core/kernels/tensor_list.h"

namespace sluice {

// Copies `item` into the row meant for `items[position]`. Gives nothing unless the list is being
// filled in order from one end, with items of one shape.
std::optional<tensorflow::Tensor> CopyToRow(const std::vector<tensorflow::Tensor>& items,
                                            size_t position, const Value& item, Frame& frame);

// What `TensorListStack` gives for a list that is full of plain items of one shape.
std::optional<tensorflow::Tensor> StackList(const tensorflow::Tensor& list,
                                            const tensorflow::Tensor& element_shape, DataType dtype,
                                            int64_t count, tensorflow::OpKernelContext* context);

// What `TensorListFromTensor` gives for a plain tensor that is not empty.
std::optional<tensorflow::Tensor> UnstackTensor(const tensorflow::Tensor& tensor,
                                                const tensorflow::Tensor& element_shape,
                                                tensorflow::OpKernelContext* context);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_LIST_ROWS_H_
