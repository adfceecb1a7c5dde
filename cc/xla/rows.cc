#include "cc/xla/rows.h"

#include <atomic>
#include <cstring>
#include <new>

#include "tensorflow/core/framework/allocation_description.pb.h"

namespace sluice::jit {
namespace {

namespace tf = tensorflow;

// Allocating a small tensor costs more than an iteration of a compiled loop, so small rows share
// slabs. A row keeps its whole slab alive, which is why slabs are small too.
constexpr size_t kMaxSlabRowBytes = 512;
constexpr int64_t kRowsPerSlab = 32;
constexpr size_t kAlignment = tf::Allocator::kAllocatorAlignment;

// Counts its live rows. Each follows as a `RowHeader` and then its data.
struct alignas(kAlignment) Slab {
  std::atomic<int64_t> rows;
};

class SlabRow final : public tf::TensorBuffer {
 public:
  SlabRow(void* data, size_t size) : TensorBuffer(data), size_(size) {}

  size_t size() const override { return size_; }
  TensorBuffer* root_buffer() override { return this; }
  void FillAllocationDescription(tf::AllocationDescription* description) const override {
    description->set_requested_bytes(size_);
  }

  static void operator delete(void* row);

 private:
  const size_t size_;
};

struct alignas(kAlignment) RowHeader {
  char row[sizeof(SlabRow)];
  Slab* slab;
};

void SlabRow::operator delete(void* row) {
  Slab* slab = static_cast<RowHeader*>(row)->slab;
  if (--slab->rows == 0) ::operator delete(slab, std::align_val_t(kAlignment));
}

}  // namespace

absl::Status AppendRows(const tf::Tensor& buffer, const tf::TensorShape& row, int64_t first,
                        int64_t count, std::vector<tf::Tensor>& rows) {
  const tf::DataType type = buffer.dtype();
  const size_t size = row.num_elements() * tf::DataTypeSize(type);
  const char* source = buffer.tensor_data().data() + first * size;
  if (size == 0 || size > kMaxSlabRowBytes) {
    for (; count > 0; --count, source += size) {
      if (!rows.emplace_back(type, row).IsInitialized()) {
        return absl::ResourceExhaustedError("No memory for the elements of a list");
      }
      std::copy_n(source, size, static_cast<char*>(rows.back().data()));
    }
    return absl::OkStatus();
  }
  const size_t stride = sizeof(RowHeader) + (size + kAlignment - 1) / kAlignment * kAlignment;
  for (; count > 0; count -= kRowsPerSlab) {
    const int64_t in_slab = std::min(count, kRowsPerSlab);
    void* memory =
        ::operator new(sizeof(Slab) + in_slab * stride, std::align_val_t(kAlignment), std::nothrow);
    if (memory == nullptr) return absl::ResourceExhaustedError("No memory for a list");
    Slab* slab = new (memory) Slab{in_slab};
    for (int64_t i = 0; i < in_slab; ++i, source += size) {
      auto* header = new (reinterpret_cast<char*>(slab + 1) + i * stride) RowHeader;
      header->slab = slab;
      std::memcpy(static_cast<void*>(header + 1), source, size);
      rows.emplace_back(
          type, row,
          tf::core::RefCountPtr<tf::TensorBuffer>(new (header->row) SlabRow(header + 1, size)));
    }
  }
  return absl::OkStatus();
}

}  // namespace sluice::jit
