// Also holds the kernels that the graph pass picks for list ops next to a planned op.
#include "cc/runtime/list_rows.h"

#include <cstdlib>
#include <typeinfo>

#include "cc/runtime/list_label.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace sluice {
namespace {

using tensorflow::DMAHelper;
using tensorflow::OpKernelContext;
using tensorflow::PartialTensorShape;
using tensorflow::Tensor;
using tensorflow::TensorBuffer;
using tensorflow::TensorList;
using tensorflow::TensorShape;
using tensorflow::core::RefCountPtr;

// Kernels insist that every tensor is aligned, so shorter rows are padded.
constexpr size_t kAlignment = 64;

class Rows;

class RowBuffer final : public TensorBuffer {
 public:
  RowBuffer(Rows& rows, void* data) : TensorBuffer(data), rows(rows) {}
  static void operator delete(void* buffer);

  size_t size() const override;
  TensorBuffer* root_buffer() override;
  bool OwnsMemory() const override;
  void FillAllocationDescription(tensorflow::AllocationDescription* description) const override;

  Rows& rows;
};

// Where the buffer of one row lives.
struct Cell {
  alignas(RowBuffer) char buffer[sizeof(RowBuffer)];
  Rows* owner;
};

// Lives until the last of its rows is gone.
class Rows final : public tensorflow::core::RefCounted {
 public:
  // Rows over the elements of `block`, `stride` bytes apart.
  static RefCountPtr<Rows> Over(const Tensor& block, DataType dtype, const TensorShape& shape,
                                size_t count, size_t stride) {
    void* cells = block.IsInitialized() ? std::calloc(count, sizeof(Cell)) : nullptr;
    if (cells == nullptr) return nullptr;
    return RefCountPtr<Rows>(new Rows(block, dtype, shape, stride, static_cast<Cell*>(cells)));
  }

  // Null unless `item` lies in a row.
  static Rows* Of(const Tensor& item) {
    const TensorBuffer* buffer = DMAHelper::buffer(&item);
    if (buffer == nullptr || &typeid(*buffer) != &typeid(RowBuffer)) return nullptr;
    return &static_cast<const RowBuffer*>(buffer)->rows;
  }

  ~Rows() override {
    root->Unref();
    std::free(cells_);
  }

  char* address(size_t row) const { return first + row * stride; }

  // Once for each row.
  Tensor Take(size_t row) {
    cells_[row].owner = this;
    Ref();
    return Tensor(
        dtype, tensor_shape,
        RefCountPtr<TensorBuffer>(new (cells_[row].buffer) RowBuffer(*this, address(row))));
  }

  TensorBuffer* const root;
  char* const first;
  const DataType dtype;
  const TensorShape tensor_shape;
  const size_t stride;
  const size_t row_bytes;

 private:
  Rows(const Tensor& block, DataType dtype, const TensorShape& shape, size_t stride, Cell* cells)
      : root(const_cast<TensorBuffer*>(DMAHelper::buffer(&block))->root_buffer()),
        first(static_cast<char*>(block.data())),
        dtype(dtype),
        tensor_shape(shape),
        stride(stride),
        row_bytes(shape.num_elements() * tensorflow::DataTypeSize(dtype)),
        cells_(cells) {
    root->Ref();
  }

  Cell* const cells_;
};

void RowBuffer::operator delete(void* buffer) { static_cast<Cell*>(buffer)->owner->Unref(); }
size_t RowBuffer::size() const { return rows.row_bytes; }
TensorBuffer* RowBuffer::root_buffer() { return rows.root; }
bool RowBuffer::OwnsMemory() const { return rows.root->OwnsMemory(); }
void RowBuffer::FillAllocationDescription(tensorflow::AllocationDescription* description) const {
  rows.root->FillAllocationDescription(description);
}

// The block that holds just these items, in order and without gaps, if there is one.
TensorBuffer* CommonBlock(const std::vector<Tensor>& items) {
  const Rows* rows = Rows::Of(items[0]);
  if (rows == nullptr || rows->stride != rows->row_bytes || rows->root->data() != rows->first ||
      rows->root->size() != items.size() * rows->stride) {
    return nullptr;
  }
  for (size_t i = 0; i < items.size(); ++i) {
    if (DMAHelper::base(&items[i]) != rows->address(i)) return nullptr;
  }
  return rows->root;
}

}  // namespace

bool IsPlain(DataType dtype) {
  return tensorflow::DataTypeCanUseMemcpy(dtype) && tensorflow::DataTypeSize(dtype) > 0;
}

std::optional<PartialTensorShape> ReadElementShape(const Tensor& tensor) {
  if (tensor.dims() > 1 || tensor.NumElements() > 200) return std::nullopt;
  Dims dims(tensor.NumElements());
  for (int i = 0; i < dims.size(); ++i) {
    dims[i] = tensor.dtype() == tensorflow::DT_INT32 ? tensor.unaligned_flat<int32_t>()(i)
                                                     : tensor.unaligned_flat<int64_t>()(i);
    if (dims[i] < -1) return std::nullopt;
  }
  PartialTensorShape shape;
  const bool is_valid = tensor.dims() == 0
                            ? dims[0] == -1
                            : PartialTensorShape::BuildPartialTensorShape(dims, &shape).ok();
  return is_valid ? std::optional(shape) : std::nullopt;
}

bool AppendRows(const Tensor& tensor, std::vector<Tensor>& items) {
  TensorShape shape = tensor.shape();
  shape.RemoveDim(0);
  const size_t count = tensor.dim_size(0), row_bytes = tensor.TotalBytes() / count;
  const size_t stride = (row_bytes + kAlignment - 1) / kAlignment * kAlignment;
  const bool is_aligned = stride == row_bytes && tensor.IsAligned();
  const Tensor block =
      is_aligned ? tensor : Tensor(tensorflow::DT_UINT8, {static_cast<int64_t>(count * stride)});
  const RefCountPtr<Rows> rows = Rows::Over(block, tensor.dtype(), shape, count, stride);
  if (rows == nullptr) return false;
  for (size_t i = 0; i < count; ++i) {
    if (!is_aligned) {
      std::memcpy(rows->address(i), tensor.tensor_data().data() + i * row_bytes, row_bytes);
    }
    items.push_back(rows->Take(i));
  }
  return true;
}

std::optional<Tensor> StackList(const Tensor& handle, const Tensor& element_shape, DataType dtype,
                                int64_t count, OpKernelContext* context) {
  const TensorList* list =
      handle.dims() == 0 ? handle.scalar<tensorflow::Variant>()().get<TensorList>() : nullptr;
  if (list == nullptr || list->element_dtype != dtype || !IsPlain(dtype)) return std::nullopt;
  const std::vector<Tensor>& items = list->tensors();
  if (items.empty() || (count != -1 && count != items.size())) return std::nullopt;
  TensorShape shape = items[0].shape();
  for (const Tensor& item : items) {
    if (item.dtype() != dtype || item.shape() != shape) return std::nullopt;
  }
  const std::optional<PartialTensorShape> declared = ReadElementShape(element_shape);
  const size_t row_bytes = items[0].TotalBytes();
  if (!declared || !declared->IsCompatibleWith(shape) || row_bytes == 0 ||
      !list->element_shape.IsCompatibleWith(shape) ||
      !shape.InsertDimWithStatus(0, items.size()).ok()) {
    return std::nullopt;
  }
  if (TensorBuffer* block = CommonBlock(items)) return Tensor(dtype, shape, block);
  // The kernel copies long rows on several threads.
  if (row_bytes > 1024) return std::nullopt;
  Tensor stacked(context->device()->GetAllocator({}), dtype, shape);
  if (!stacked.IsInitialized()) return std::nullopt;
  char* to = static_cast<char*>(stacked.data());
  for (const Tensor& item : items) {
    std::memcpy(std::exchange(to, to + row_bytes), DMAHelper::base(&item), row_bytes);
  }
  return stacked;
}

namespace {

// What `TensorListFromTensor` gives for a plain tensor that is not empty.
std::optional<Tensor> UnstackTensor(const Tensor& tensor, const Tensor& element_shape) {
  if (!IsPlain(tensor.dtype()) || tensor.dims() == 0 || tensor.NumElements() == 0) {
    return std::nullopt;
  }
  TensorShape shape = tensor.shape();
  shape.RemoveDim(0);
  const std::optional<PartialTensorShape> declared = ReadElementShape(element_shape);
  if (!declared || !declared->IsCompatibleWith(shape)) return std::nullopt;
  TensorList list;
  list.element_dtype = tensor.dtype();
  list.element_shape = *declared;
  list.tensors().reserve(tensor.dim_size(0));
  if (!AppendRows(tensor, list.tensors())) return std::nullopt;
  Tensor handle(tensorflow::DT_VARIANT, {});
  handle.scalar<tensorflow::Variant>()() = std::move(list);
  return handle;
}

// Leaves what the functions above decline to TensorFlow's kernel for the same node.
class ListKernel : public tensorflow::OpKernel {
 public:
  explicit ListKernel(tensorflow::OpKernelConstruction* construction)
      : OpKernel(construction), stacks_(type_string() == "TensorListStack") {
    if (stacks_) OP_REQUIRES_OK(construction, construction->GetAttr("num_elements", &count_));
    tensorflow::NodeDef unlabelled = def();
    unlabelled.mutable_attr()->erase(kKernelLabelAttr);
    absl::Status status;
    stock_ = tensorflow::CreateOpKernel(construction->device_type(), construction->device(),
                                        construction->device()->GetAllocator({}), unlabelled,
                                        construction->graph_def_version(), &status);
    OP_REQUIRES_OK(construction, status);
  }

  void Compute(OpKernelContext* context) override {
    std::optional<Tensor> result =
        stacks_ ? StackList(context->input(0), context->input(1), output_type(0), count_, context)
                : UnstackTensor(context->input(0), context->input(1));
    result ? context->set_output(0, *std::move(result)) : stock_->Compute(context);
  }

 private:
  const bool stacks_;
  int64_t count_ = -1;
  std::unique_ptr<OpKernel> stock_;
};

REGISTER_KERNEL_BUILDER(Name("TensorListStack").Device("CPU").Label(kListKernelLabel), ListKernel);
REGISTER_KERNEL_BUILDER(Name("TensorListFromTensor").Device("CPU").Label(kListKernelLabel),
                        ListKernel);

}  // namespace
}  // namespace sluice
