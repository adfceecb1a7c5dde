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

// Whether the elements can be copied as bytes.
bool IsPlain(DataType dtype);

// Reads a list op's `element_shape`, in which a scalar -1 stands for any rank.
std::optional<tensorflow::PartialTensorShape> ReadElementShape(const tensorflow::Tensor& tensor);

// Appends the rows of a plain tensor that is not empty. Returns false when memory is short.
bool AppendRows(const tensorflow::Tensor& tensor, std::vector<tensorflow::Tensor>& items);

// What `TensorListStack` gives for a list that is full of plain items of one shape.
std::optional<tensorflow::Tensor> StackList(const tensorflow::Tensor& list,
                                            const tensorflow::Tensor& element_shape, DataType dtype,
                                            int64_t count, tensorflow::OpKernelContext* context);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_LIST_ROWS_H_
