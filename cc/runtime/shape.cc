#include "cc/runtime/shape.h"

#include <limits>
#include <mutex>
#include <set>
#include <vector>

namespace sluice {
namespace {

constexpr size_t kMaxRank = 254;

const int64_t* Intern(absl::Span<const int64_t> dims) {
  static auto& mutex = *new std::mutex;
  static auto& known = *new std::set<std::vector<int64_t>>;
  std::lock_guard lock(mutex);
  return known.emplace(dims.begin(), dims.end()).first->data();
}

}  // namespace

Shape::Shape(absl::Span<const int64_t> dims) : rank_(dims.size()) {
  bool fits = rank_ <= kInlineRank;
  for (int64_t extent : dims) {
    __builtin_mul_overflow(size_, extent, &size_);
    fits &= extent <= std::numeric_limits<int32_t>::max();
  }
  if (fits) {
    for (int axis = 0; axis < rank_; ++axis) dims_[axis] = dims[axis];
    return;
  }
  const int64_t* address = Intern(dims);
  dims_[0] = -1;
  std::memcpy(&dims_[1], &address, sizeof address);
}

bool Shape::IsValid(absl::Span<const int64_t> dims) {
  int64_t size = 1;
  for (int64_t extent : dims) {
    if (extent < 0 || __builtin_mul_overflow(size, extent, &size)) return false;
  }
  return dims.size() <= kMaxRank;
}

Dims Shape::dims() const {
  Dims dims(rank_);
  for (int axis = 0; axis < rank_; ++axis) dims[axis] = dim(axis);
  return dims;
}

Shape Shape::WithDim(int axis, int64_t extent) const {
  Dims changed = dims();
  changed[axis] = extent;
  return Shape(changed);
}

Shape Shape::WithoutAxis(int axis) const {
  Dims changed = dims();
  changed.erase(changed.begin() + axis);
  return Shape(changed);
}

Shape Shape::WithNewAxis(int axis, int64_t extent) const {
  Dims changed = dims();
  changed.insert(changed.begin() + axis, extent);
  return Shape(changed);
}

}  // namespace sluice
