#include "cc/runtime/value.h"

#include <algorithm>
#include <array>
#include <new>
#include <typeinfo>
#include <utility>

#include "cc/runtime/blocks.h"
#include "cc/runtime/dense_list.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_handle.h"
#include "tensorflow/core/framework/tensor.h"
#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/util/util.h"

namespace sluice {
namespace {

using tensorflow::DMAHelper;
using tensorflow::Tensor;
using tensorflow::TensorBuffer;
using tensorflow::TensorShape;
using BufferPtr = tensorflow::core::RefCountPtr<TensorBuffer>;

constexpr size_t kAlignment = 64;
// A frame keeps no larger buffers to itself.
constexpr size_t kMaxPooledBytes = 256 << 10;
constexpr int64_t kMaxBytes = int64_t{1} << 56;
constexpr size_t kPoolBytes = 4 << 20;
constexpr size_t kIdlePoolBytes = 64 << 10;

// Capacities step by 64 bytes up to 512, and by an eighth of a power of two from there.
constexpr int SizeClass(size_t bytes) {
  const size_t last_line = (bytes - 1) / kAlignment;
  if (last_line < 8) return last_line;
  const int shift = 60 - __builtin_clzll(last_line);
  return 8 * shift + (last_line >> shift);
}

constexpr size_t CapacityOf(int size_class) {
  if (size_class < 8) return (size_class + 1) * kAlignment;
  return (size_t{9} + size_class % 8) * kAlignment << (size_class / 8 - 1);
}

// A buffer and its elements in one allocation. Its size can change within its capacity.
class PooledBuffer final : public TensorBuffer {
 public:
  static PooledBuffer* New(int size_class) {
    size_t space = CapacityOf(size_class) + kAlignment;
    void* memory = AllocateBlock(sizeof(PooledBuffer) + space);
    if (memory == nullptr) return nullptr;
    void* data = static_cast<char*>(memory) + sizeof(PooledBuffer);
    std::align(kAlignment, CapacityOf(size_class), data, space);
    return new (memory) PooledBuffer(data, size_class);
  }
  static void operator delete(void* memory) { FreeBlock(memory); }

  size_t size() const override { return bytes; }
  TensorBuffer* root_buffer() override { return this; }
  void FillAllocationDescription(tensorflow::AllocationDescription* description) const override {
    description->set_requested_bytes(bytes);
    description->set_allocator_name("sluice");
  }

  const int size_class;
  size_t bytes = 0;
  PooledBuffer* next_free = nullptr;

 private:
  PooledBuffer(void* data, int size_class) : TensorBuffer(data), size_class(size_class) {}
};

// Part of another buffer. TensorFlow serialises all of a tensor's buffer, so a view needs one.
class PartialBuffer final : public TensorBuffer {
 public:
  PartialBuffer(TensorBuffer* whole, void* data, size_t bytes)
      : TensorBuffer(data), root_(whole->root_buffer()), bytes_(bytes) {
    root_->Ref();
  }
  ~PartialBuffer() override { root_->Unref(); }

  size_t size() const override { return bytes_; }
  TensorBuffer* root_buffer() override { return root_; }
  bool OwnsMemory() const override { return root_->OwnsMemory(); }
  void FillAllocationDescription(tensorflow::AllocationDescription* description) const override {
    root_->FillAllocationDescription(description);
  }

 private:
  TensorBuffer* const root_;
  const size_t bytes_;
};

int ElementBytes(DataType dtype) {
  switch (dtype) {
    case tensorflow::DT_STRING:
      return sizeof(tensorflow::tstring);
    case tensorflow::DT_VARIANT:
      return sizeof(tensorflow::Variant);
    case tensorflow::DT_RESOURCE:
      return sizeof(tensorflow::ResourceHandle);
    default:
      return tensorflow::DataTypeSize(dtype);
  }
}
static_assert(sizeof(tensorflow::ResourceHandle) <= UINT8_MAX);

TensorShape ToTensorShape(const Shape& shape) {
  return shape.rank() == 0 ? TensorShape() : TensorShape(shape.dims());
}

Shape FromTensorShape(const TensorShape& shape) {
  if (shape.dims() == 0) return Shape();
  if (shape.dims() == 1) return Shape{shape.num_elements()};
  Dims dims(shape.dims());
  for (int axis = 0; axis < shape.dims(); ++axis) dims[axis] = shape.dim_size(axis);
  return Shape(dims);
}

bool IsPooled(const TensorBuffer& buffer) { return &typeid(buffer) == &typeid(PooledBuffer); }

bool IsOnlyOwner(TensorBuffer& buffer) {
  return buffer.RefCountIsOne() && buffer.root_buffer()->RefCountIsOne() && buffer.OwnsMemory();
}

// `memcpy` of at most `Value::kInlineBytes`, without the call.
void CopyFewBytes(char* to, const char* from, size_t bytes) {
  if (bytes >= 16) {
    std::memcpy(to, from, 16);
    std::memcpy(to + bytes - 16, from + bytes - 16, 16);
  } else if (bytes >= 8) {
    std::memcpy(to, from, 8);
    std::memcpy(to + bytes - 8, from + bytes - 8, 8);
  } else if (bytes >= 4) {
    std::memcpy(to, from, 4);
    std::memcpy(to + bytes - 4, from + bytes - 4, 4);
  } else if (bytes > 0) {
    to[0] = from[0];
    to[bytes / 2] = from[bytes / 2];
    to[bytes - 1] = from[bytes - 1];
  }
}

}  // namespace

// Free buffers by size class, most recently used first.
class Frame::Pool {
 public:
  PooledBuffer* Take(size_t bytes) {
    const int size_class = SizeClass(bytes);
    PooledBuffer* buffer = size_class < kClasses ? free_[size_class] : nullptr;
    if (buffer != nullptr) {
      free_[size_class] = buffer->next_free;
      free_bytes_ -= CapacityOf(size_class);
    } else if (buffer = PooledBuffer::New(size_class); buffer == nullptr) {
      return nullptr;
    }
    buffer->bytes = bytes;
    return buffer;
  }

  // Takes over one reference.
  void Return(PooledBuffer* buffer) {
    if (!buffer->RefCountIsOne() || buffer->size_class >= kClasses) {
      buffer->Unref();
      return;
    }
    // Starting afresh also drops the sizes that a growing loop has left behind.
    if (free_bytes_ > kPoolBytes) ShrinkTo(0);
    buffer->next_free = std::exchange(free_[buffer->size_class], buffer);
    free_bytes_ += CapacityOf(buffer->size_class);
  }

  void ShrinkTo(size_t bytes) {
    for (int size_class = kClasses - 1; free_bytes_ > bytes;) {
      if (PooledBuffer* buffer = free_[size_class]) {
        free_[size_class] = buffer->next_free;
        free_bytes_ -= CapacityOf(size_class);
        buffer->Unref();
      } else {
        --size_class;
      }
    }
  }

 private:
  static constexpr int kClasses = SizeClass(kMaxPooledBytes) + 1;

  std::array<PooledBuffer*, kClasses> free_ = {};
  size_t free_bytes_ = 0;
};

Value::Value(DataType dtype)
    : dtype_(dtype),
      element_bytes_(ElementBytes(dtype)),
      is_plain_(dtype != tensorflow::DT_STRING && dtype != tensorflow::DT_VARIANT &&
                dtype != tensorflow::DT_RESOURCE) {
  if (!is_plain_) shape_ = Shape{0};
}

Value::~Value() {
  if (buffer_ != nullptr) buffer_->Unref();
}

bool Value::is_only_owner() const {
  return buffer_ == nullptr || (is_pooled_ ? buffer_->RefCountIsOne() : IsOnlyOwner(*buffer_));
}

void Value::BecomeScalar() {
  is_placed_ = false;
  if (buffer_ != nullptr) std::exchange(buffer_, nullptr)->Unref();
  shape_ = Shape();
  data_ = inline_;
}

Frame::Frame() : pool_(new Pool) {}

Frame::~Frame() {
  pool_->ShrinkTo(0);
  delete pool_;
}

void Frame::Trim() { pool_->ShrinkTo(kIdlePoolBytes); }

void Frame::ReleaseBuffer(Value& value) {
  TensorBuffer* buffer = std::exchange(value.buffer_, nullptr);
  value.is_placed_ = false;
  if (value.is_pooled_) {
    pool_->Return(static_cast<PooledBuffer*>(buffer));
  } else {
    buffer->Unref();
  }
}

void* Frame::AllocateBytes(Value& out, const Shape& shape) {
  if (std::exchange(out.is_placed_, false) && out.shape_ == shape) return out.data_;
  Release(out);
  int64_t bytes;
  if (__builtin_mul_overflow(shape.size(), int64_t{out.element_bytes_}, &bytes) ||
      bytes > kMaxBytes) {
    return nullptr;
  }
  if (bytes <= (out.is_plain_ ? Value::kInlineBytes : 0)) {
    out.shape_ = shape;
    return out.data_ = out.inline_;
  }
  // With oneDNN comes an allocator that keeps large blocks itself, for all of TensorFlow to reuse.
  static const bool allocator_keeps_blocks = tensorflow::IsMKLEnabled();
  out.is_pooled_ = out.is_plain_ && (bytes <= kMaxPooledBytes || !allocator_keeps_blocks);
  if (out.is_pooled_) {
    out.buffer_ = pool_->Take(bytes);
    if (out.buffer_ == nullptr) return nullptr;
  } else {
    tensorflow::Allocator* allocator =
        context_ != nullptr ? context_->device()->GetAllocator({}) : tensorflow::cpu_allocator();
    Tensor tensor(allocator, out.dtype_, ToTensorShape(shape));
    if (!tensor.IsInitialized()) return nullptr;
    out.buffer_ = DMAHelper::buffer(&tensor);
    out.buffer_->Ref();
  }
  out.shape_ = shape;
  return out.data_ = out.buffer_->data();
}

void* Frame::TakeOverBytes(const Input& in, Value& out) {
  Value& value = *in.value_;
  if (!in.is_expiring() || value.buffer_ == nullptr || value.dtype_ != out.dtype_ ||
      out.is_placed_ || !value.is_only_owner()) {
    return nullptr;
  }
  Move(value, out);
  return out.data_;
}

void Frame::View(const Value& in, int64_t offset, const Shape& shape, Value& out) {
  Release(out);
  char* data = static_cast<char*>(in.data_) + offset * in.element_bytes_;
  const int64_t bytes = shape.size() * in.element_bytes_;
  out.shape_ = shape;
  if (bytes <= (in.is_plain_ ? Value::kInlineBytes : 0) || in.buffer_ == nullptr) {
    // Without a buffer and yet large, `in` is a slot that is passed along but never read.
    if (in.is_plain_ && bytes <= Value::kInlineBytes) CopyFewBytes(out.inline_, data, bytes);
    out.data_ = out.inline_;
    return;
  }
  in.buffer_->Ref();
  out.buffer_ = in.buffer_;
  out.is_pooled_ = in.is_pooled_;
  out.data_ = data;
}

void Frame::Move(Value& in, Value& out) {
  if (in.buffer_ == nullptr) return Share(in, out);
  Release(out);
  out.shape_ = in.shape_;
  out.buffer_ = std::exchange(in.buffer_, nullptr);
  out.is_pooled_ = in.is_pooled_;
  out.data_ = in.data_;
}

char* Frame::Extend(const Input& in, const Shape& shape, Value& out) {
  Value& value = *in.value_;
  const size_t bytes = shape.size() * value.element_bytes_;
  if (!in.is_expiring() || bytes <= Value::kInlineBytes) {
    char* data = Allocate(out, shape);
    if (data != nullptr) std::memcpy(data, value.data_, value.bytes());
    return data;
  }
  auto* buffer = value.is_pooled_ ? static_cast<PooledBuffer*>(value.buffer_) : nullptr;
  if (buffer != nullptr && buffer->RefCountIsOne() && buffer->data() == value.data_ &&
      bytes <= CapacityOf(buffer->size_class)) {
    Move(value, out);
  } else {
    // Capacities grow geometrically, which is what amortises this copy.
    if (buffer = pool_->Take(bytes); buffer == nullptr) return nullptr;
    std::memcpy(buffer->data(), value.data_, value.bytes());
    Release(out);
    out.buffer_ = buffer;
    out.is_pooled_ = true;
    out.data_ = buffer->data();
  }
  buffer->bytes = bytes;
  out.shape_ = shape;
  return static_cast<char*>(out.data_);
}

void Frame::Import(const Tensor& tensor, Value& out) {
  Release(out);
  out.shape_ = FromTensorShape(tensor.shape());
  out.data_ = out.inline_;
  auto* buffer = const_cast<TensorBuffer*>(DMAHelper::buffer(&tensor));
  if (buffer == nullptr || buffer->data() == nullptr) {
    // An uninitialised tensor has a shape but no elements to go with it.
    if (out.size() != 0) out.shape_ = Shape{0};
  } else if (out.is_plain_ && out.bytes() <= Value::kInlineBytes) {
    CopyFewBytes(out.inline_, buffer->base<char>(), out.bytes());
  } else {
    buffer->Ref();
    out.buffer_ = buffer;
    out.is_pooled_ = IsPooled(*buffer);
    out.data_ = buffer->data();
  }
}

bool Frame::Export(const Value& in, Tensor& tensor) {
  if (DenseList* dense = DenseList::In(in)) {
    const std::optional<Tensor> list = dense->ToTensorList(*this);
    return list && tensor.CopyFrom(*list, ToTensorShape(in.shape_));
  }
  const size_t bytes = in.bytes();
  TensorBuffer* buffer = in.buffer_;
  if (bytes == 0) {
    buffer = nullptr;
  } else if (buffer != nullptr && buffer->data() == in.data_ && buffer->size() == bytes) {
    buffer->Ref();
  } else if (buffer != nullptr && (in.dtype_ == tensorflow::DT_STRING ||
                                   reinterpret_cast<uintptr_t>(in.data_) % kAlignment == 0)) {
    buffer = new PartialBuffer(buffer, in.data_, bytes);
  } else if (in.is_plain_) {
    // Kernels insist on aligned elements.
    if (buffer = pool_->Take(bytes); buffer == nullptr) return false;
    std::memcpy(buffer->data(), in.data_, bytes);
  } else {
    tensor = Tensor(in.dtype_, ToTensorShape(in.shape_));
    if (!tensor.IsInitialized()) return false;
    if (in.dtype_ == tensorflow::DT_VARIANT) {
      std::copy_n(in.data<tensorflow::Variant>(), in.size(),
                  static_cast<tensorflow::Variant*>(tensor.data()));
    } else {
      std::copy_n(in.data<tensorflow::ResourceHandle>(), in.size(),
                  static_cast<tensorflow::ResourceHandle*>(tensor.data()));
    }
    return true;
  }
  tensor = Tensor(in.dtype_, ToTensorShape(in.shape_), BufferPtr(buffer));
  return true;
}

bool Frame::Export(const Input& in, Tensor& tensor) {
  if (!Export(*in, tensor)) return false;
  if (in.is_expiring()) Release(*in.value_);
  return true;
}

void Frame::Recycle(Tensor& tensor) {
  TensorBuffer* buffer = DMAHelper::buffer(&tensor);
  if (buffer == nullptr) return;
  const bool is_reusable = IsPooled(*buffer) && buffer->RefCountIsOne();
  if (is_reusable) buffer->Ref();
  {
    const Tensor dropped = std::move(tensor);
  }
  if (is_reusable) pool_->Return(static_cast<PooledBuffer*>(buffer));
}

}  // namespace sluice
