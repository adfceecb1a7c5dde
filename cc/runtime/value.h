// The slots that steps read and write, and the frame through which they get memory.
//
// A `Value` has one dtype for life. Its elements are dense and row-major, and may start at any
// address. Numbers that fit in 32 bytes are always stored in the slot itself; anything else lies
// in a reference-counted TensorFlow buffer, which is never written while it is shared.
#ifndef SLUICE_CC_RUNTIME_VALUE_H_
#define SLUICE_CC_RUNTIME_VALUE_H_

#include <atomic>
#include <cstdint>
#include <cstring>

#include "cc/runtime/shape.h"
#include "tensorflow/core/framework/types.pb.h"

namespace tensorflow {
class OpKernelContext;
class Tensor;
class TensorBuffer;
}  // namespace tensorflow

namespace sluice {

using tensorflow::DataType;

class Value {
 public:
  static constexpr int kInlineBytes = 32;

  explicit Value(DataType dtype);
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;
  ~Value();

  DataType dtype() const { return dtype_; }
  // Whether the elements can be copied as bytes: false for strings, variants and resources.
  bool is_plain() const { return is_plain_; }
  int element_bytes() const { return element_bytes_; }

  const Shape& shape() const { return shape_; }
  int rank() const { return shape_.rank(); }
  int64_t dim(int axis) const { return shape_.dim(axis); }
  int64_t size() const { return shape_.size(); }
  int64_t bytes() const { return size() * element_bytes_; }

  template <typename T = char>
  const T* data() const {
    return static_cast<const T*>(data_);
  }

  // The only element of a plain value.
  template <typename T>
  T scalar() const {
    T element;
    std::memcpy(&element, inline_, sizeof element);
    return element;
  }

  // Element `position` of an int32 or int64 value.
  int64_t index(int64_t position = 0) const {
    return element_bytes_ == 4 ? data<int32_t>()[position] : data<int64_t>()[position];
  }

  // Makes this a plain value of rank 0.
  template <typename T>
  void set_scalar(T element) {
    if (__builtin_expect(rank() != 0, false)) BecomeScalar();
    std::memcpy(inline_, &element, sizeof element);
  }

  // Whether there is anything for `Frame::Release` to do.
  bool holds_buffer() const { return buffer_ != nullptr; }

  // Whether nothing else can see the elements.
  bool is_only_owner() const;

  // While a block runs on several threads, the number of its steps, other than the last in
  // order, that have yet to finish reading this value; otherwise zero.
  std::atomic<int32_t>& pending_readers() { return pending_readers_; }

 private:
  friend class Frame;

  void BecomeScalar();

  Shape shape_;
  alignas(16) char inline_[kInlineBytes] = {};
  void* data_ = inline_;
  tensorflow::TensorBuffer* buffer_ = nullptr;
  const DataType dtype_;
  std::atomic<int32_t> pending_readers_{0};
  const uint8_t element_bytes_;
  const bool is_plain_;
  bool is_pooled_ = false;  // Whether `buffer_` came from a frame's pool.
  bool is_placed_ = false;  // Whether the elements are yet to be written where they lie.
};

// A step's read access to a value.
class Input {
 public:
  Input() = default;
  Input(Value* value, bool is_last_use) : value_(value), is_last_use_(is_last_use) {}

  const Value& operator*() const { return *value_; }
  const Value* operator->() const { return value_; }

  // Whether no other step will read the value.
  bool is_expiring() const {
    return is_last_use_ && value_->pending_readers().load(std::memory_order_acquire) == 0;
  }

 private:
  friend class Frame;

  Value* value_ = nullptr;
  bool is_last_use_ = false;
};

// One thread's means of running steps. Every method that takes `out` first drops what it held.
class Frame {
 public:
  Frame();
  Frame(const Frame&) = delete;
  Frame& operator=(const Frame&) = delete;
  ~Frame();

  // The context of the enclosing control-flow op, for its device and thread pools.
  tensorflow::OpKernelContext* context() const { return context_; }
  void set_context(tensorflow::OpKernelContext* context) { context_ = context; }

  // Gives `out` this shape and returns its elements for writing, or null when memory is short.
  // Plain elements are uninitialised and, past 32 bytes, 64-byte aligned. Recently released
  // buffers are handed out first, so a loop in its steady state calls no allocator.
  template <typename T = char>
  T* Allocate(Value& out, const Shape& shape) {
    return static_cast<T*>(AllocateBytes(out, shape));
  }

  // Hands the buffer of `in` to `out`, contents and shape intact, and returns it for writing.
  // Returns null, having done nothing, unless `in` is expiring, has the dtype of `out` and is the
  // buffer's only owner. `in` can still be read, through the same memory, until the step returns.
  template <typename T = char>
  T* TakeOver(const Input& in, Value& out) {
    return static_cast<T*>(TakeOverBytes(in, out));
  }

  // Makes `out` the `shape.size()` elements of `in` from `offset` on, without copying them.
  void View(const Value& in, int64_t offset, const Shape& shape, Value& out);
  // Like `View`, for aligned elements that nobody has seen: if `out` is next allocated with this
  // shape, it is written there.
  void Place(const Value& in, int64_t offset, const Shape& shape, Value& out) {
    View(in, offset, shape, out);
    out.is_placed_ = out.holds_buffer();
  }
  // Makes `out` equal to `in`, without copying.
  void Share(const Value& in, Value& out) { View(in, 0, in.shape(), out); }
  // Like `Share`, but `in` gives up its buffer.
  void Move(Value& in, Value& out);
  // `Move` if `in` is expiring, otherwise `Share`.
  void Forward(const Input& in, Value& out) {
    in.is_expiring() ? Move(*in.value_, out) : Share(*in, out);
  }
  // Changes the shape of a value to another of the same size.
  static void Reshape(Value& value, const Shape& shape) { value.shape_ = shape; }

  // Makes `out` the elements of `in` followed by room for more, up to `shape.size()`, and returns
  // them all for writing, or null when memory is short. Repeated on an expiring plain value, this
  // takes amortised constant time.
  char* Extend(const Input& in, const Shape& shape, Value& out);

  // Lets go of the buffer. The value must be written before it is read again.
  void Release(Value& value) {
    if (value.buffer_ != nullptr) ReleaseBuffer(value);
  }

  // `Release` if `in` is expiring.
  void Discard(const Input& in) {
    if (in->holds_buffer() && in.is_expiring()) ReleaseBuffer(*in.value_);
  }

  // Makes `out`, which has the dtype of `tensor`, equal to it.
  void Import(const tensorflow::Tensor& tensor, Value& out);
  // Makes `tensor` equal to `in`. Returns false when memory is short.
  bool Export(const Value& in, tensorflow::Tensor& tensor);
  // The same, but an expiring `in` gives up its buffer so that the tensor can be its only owner.
  bool Export(const Input& in, tensorflow::Tensor& tensor);
  // Drops `tensor`, which `Export` made, and keeps its buffer for reuse if that is possible.
  void Recycle(tensorflow::Tensor& tensor);

  // Frees all but a small reserve of the buffers kept for reuse.
  void Trim();

 private:
  class Pool;

  void* AllocateBytes(Value& out, const Shape& shape);
  void* TakeOverBytes(const Input& in, Value& out);
  void ReleaseBuffer(Value& value);

  tensorflow::OpKernelContext* context_ = nullptr;
  Pool* const pool_;
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_VALUE_H_
