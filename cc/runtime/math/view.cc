#include "cc/runtime/math/view.h"

#include <algorithm>
#include <utility>

namespace sluice::math {
namespace {

// Far beyond any memory, and small enough that sums of byte counts cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 40;

int64_t CheckedSize(Sizes dims) {
  Require(dims.size() <= kMaxRank);
  int64_t size = 1;
  for (int64_t dim : dims) {
    Require(dim > 0 && !__builtin_mul_overflow(size, dim, &size) && size <= kMaxElements);
  }
  return size;
}

}  // namespace

View View::Dense(Type type, Sizes dims, int buffer) {
  CheckedSize(dims);
  View view{type, static_cast<int>(dims.size()), buffer};
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; stride *= dims[axis--]) {
    view.dims[axis] = dims[axis];
    view.strides[axis] = stride;
  }
  return view;
}

bool View::is_dense() const {
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; stride *= dims[axis--]) {
    if (dims[axis] != 1 && strides[axis] != stride) return false;
  }
  return true;
}

int64_t View::inner_stride() const {
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (dims[axis] != 1) return strides[axis];
  }
  return 1;
}

int View::Axis(int64_t axis) const {
  Require(-rank <= axis && axis < rank);
  return axis < 0 ? axis + rank : axis;
}

View View::Sliced(int axis, int64_t start, int64_t count, int64_t step) const {
  Require(axis < rank && 0 <= start && start < dims[axis] && 0 < count && count <= dims[axis]);
  const int64_t last = start + (count - 1) * step;
  Require(0 <= last && last < dims[axis]);
  View view = *this;
  view.offset += start * strides[axis];
  view.dims[axis] = count;
  if (count > 1) view.strides[axis] *= step;
  return view;
}

View View::At(int axis, int64_t index) const {
  View view = Sliced(axis, index, 1);
  for (--view.rank; axis < view.rank; ++axis) {
    view.dims[axis] = dims[axis + 1];
    view.strides[axis] = strides[axis + 1];
  }
  return view;
}

View View::WithNewAxis(int axis, int64_t extent) const {
  Require(rank < kMaxRank && 0 <= axis && axis <= rank);
  View view = *this;
  view.dims[axis] = extent;
  view.strides[axis] = 0;
  for (++view.rank; axis < rank; ++axis) {
    view.dims[axis + 1] = dims[axis];
    view.strides[axis + 1] = strides[axis];
  }
  if (extent != 1) CheckedSize(view.shape());
  return view;
}

View View::Swapped(int first, int second) const {
  View view = *this;
  std::swap(view.dims[first], view.dims[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

View View::BroadcastTo(Sizes shape) const {
  CheckedSize(shape);
  View view{type, static_cast<int>(shape.size()), buffer, offset};
  const int added = view.rank - rank;
  Require(added >= 0);
  for (int axis = 0; axis < view.rank; ++axis) {
    view.dims[axis] = shape[axis];
    if (axis < added || dims[axis - added] == 1) continue;
    Require(dims[axis - added] == shape[axis]);
    view.strides[axis] = strides[axis - added];
  }
  return view;
}

std::optional<View> View::Reshaped(Sizes shape) const {
  View view = Dense(type, shape, buffer);
  Require(view.size() == size());
  view.offset = offset;
  if (is_dense()) return view;
  // Each run of evenly spaced elements must be cut into whole axes.
  View runs = *this;
  Collapse(absl::MakeSpan(&runs, 1));
  int run = runs.rank - 1;
  int64_t covered = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    view.strides[axis] = runs.strides[run] * covered;
    covered *= shape[axis];
    if (covered > runs.dims[run]) return std::nullopt;
    if (covered == runs.dims[run]) {
      --run;
      covered = 1;
    }
  }
  return view;
}

bool View::operator==(const View& other) const {
  if (buffer != other.buffer || offset != other.offset || rank != other.rank) return false;
  for (int axis = 0; axis < rank; ++axis) {
    if (dims[axis] != other.dims[axis]) return false;
    if (dims[axis] != 1 && strides[axis] != other.strides[axis]) return false;
  }
  return true;
}

void BroadcastTogether(absl::Span<View> views) {
  int64_t dims[kMaxRank] = {1, 1, 1, 1, 1, 1};
  int rank = 0;
  for (const View& view : views) {
    rank = std::max(rank, view.rank);
    for (int axis = 0; axis < view.rank; ++axis) {
      int64_t& dim = dims[kMaxRank - view.rank + axis];
      dim = std::max(dim, view.dims[axis]);
    }
  }
  const Sizes shape(dims + kMaxRank - rank, rank);
  for (View& view : views) {
    if (view.shape() != shape) view = view.BroadcastTo(shape);
  }
}

void Collapse(absl::Span<View> views) {
  int rank = 0;
  for (int axis = 0; axis < views[0].rank; ++axis) {
    const int64_t dim = views[0].dims[axis];
    if (dim == 1) continue;
    bool merges = rank > 0;
    for (const View& view : views) {
      merges = merges && view.strides[rank - 1] == view.strides[axis] * dim;
    }
    if (!merges) ++rank;
    for (View& view : views) {
      view.dims[rank - 1] = merges ? view.dims[rank - 1] * dim : dim;
      view.strides[rank - 1] = view.strides[axis];
    }
  }
  for (View& view : views) view.rank = rank;
}

}  // namespace sluice::math
