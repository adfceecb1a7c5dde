#include "cc/runtime/blocks.h"

#include <malloc.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>

namespace sluice {
namespace {

constexpr size_t kMinSpareBytes = 16 << 10;
// As much as glibc itself may keep at the top of its heap.
constexpr size_t kMaxSpareBytes = 64 << 20;
constexpr uintptr_t kHugePageBytes = 2 << 20;

class Spares {
 public:
  // Without one that fits, as much is freed as the caller is about to allocate. So keeping blocks
  // never raises the peak that buffers reach.
  void* Take(size_t bytes) {
    std::lock_guard lock(mutex_);
    const auto fit = blocks_.lower_bound(bytes);
    if (fit != blocks_.end() && fit->first <= bytes + bytes / 4) return Remove(fit);
    for (const size_t before = bytes_; !blocks_.empty() && before - bytes_ < bytes;) {
      const auto larger = blocks_.lower_bound(bytes - (before - bytes_));
      std::free(Remove(larger == blocks_.end() ? std::prev(larger) : larger));
    }
    return nullptr;
  }

  bool Keep(void* block, size_t bytes) {
    std::lock_guard lock(mutex_);
    if (bytes_ + bytes > kMaxSpareBytes) return false;
    // Ahead of its equals, since it is the likeliest to be in a cache.
    blocks_.emplace_hint(blocks_.lower_bound(bytes), bytes, block);
    bytes_ += bytes;
    return true;
  }

  void Clear() {
    std::lock_guard lock(mutex_);
    while (!blocks_.empty()) std::free(Remove(blocks_.begin()));
  }

 private:
  using Blocks = std::multimap<size_t, void*>;

  void* Remove(Blocks::iterator entry) {
    bytes_ -= entry->first;
    return blocks_.extract(entry).mapped();
  }

  std::mutex mutex_;
  Blocks blocks_;
  size_t bytes_ = 0;
};

Spares& GlobalSpares() {
  static auto& spares = *new Spares;
  return spares;
}

void AskForHugePages(void* block, size_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(block);
  const uintptr_t first = (start + kHugePageBytes - 1) & -kHugePageBytes;
  const uintptr_t end = (start + bytes) & -kHugePageBytes;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

}  // namespace

void* AllocateBlock(size_t bytes) {
  if (bytes < kMinSpareBytes) return std::malloc(bytes);
  if (void* spare = GlobalSpares().Take(bytes)) return spare;
  void* block = std::malloc(bytes);
  if (block != nullptr) AskForHugePages(block, bytes);
  return block;
}

void FreeBlock(void* block) {
  const size_t bytes = malloc_usable_size(block);
  if (bytes < kMinSpareBytes || !GlobalSpares().Keep(block, bytes)) std::free(block);
}

void ReleaseSpareBlocks() { GlobalSpares().Clear(); }

}  // namespace sluice
