// Steps that need no program: joining values of any size, and scattering in place.

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "cc/runtime/math/steps/lowering.h"

namespace sluice::math {
namespace {

// Larger copies are worth several threads.
constexpr int64_t kMaxCopiedBytes = 512 << 10;

// ConcatV2 and Pack.
class Join final : public Step {
 public:
  Join(const Node& node, Binder& binder)
      : result_(binder.output(node.outputs[0])),
        packs_(node.op == "Pack"),
        pack_axis_(node.int_attr("axis")) {
    for (const Wire* wire : node.inputs) pieces_.push_back(binder.input(wire));
    if (!packs_) {
      axis_ = pieces_.back();
      pieces_.pop_back();
    }
  }

  bool Run(Frame& frame) override {
    const Value& first = *pieces_[0];
    const int rank = first.rank() + packs_;
    if (!packs_ && axis_->rank() != 0) return false;
    int64_t axis = packs_ ? pack_axis_ : axis_->index();
    if (axis < -rank || axis >= rank || rank > kMaxRank) return false;
    if (axis < 0) axis += rank;

    int64_t length = 0, outer = 1;
    for (const Input& piece : pieces_) {
      if (piece->rank() != first.rank()) return false;
      for (int i = 0; i < first.rank(); ++i) {
        if ((packs_ || i != axis) && piece->dim(i) != first.dim(i)) return false;
      }
      length += packs_ ? 1 : piece->dim(axis);
    }
    for (int i = 0; i < axis; ++i) outer *= first.dim(i);
    if (rank != 1 || shape_.rank() != 1 || shape_.size() != length) {
      shape_ =
          packs_ ? first.shape().WithNewAxis(axis, length) : first.shape().WithDim(axis, length);
    }
    if (shape_.size() == 0) return false;

    const bool extends = !packs_ && outer == 1 && first.size() > 0 && pieces_[0].is_expiring();
    if ((shape_.size() - (extends ? first.size() : 0)) * first.element_bytes() > kMaxCopiedBytes)
      return false;
    const int64_t first_bytes = first.bytes();
    char* to =
        extends ? frame.Extend(pieces_[0], shape_, *result_) : frame.Allocate(*result_, shape_);
    if (to == nullptr) return false;
    const int64_t stride = outer == 1 ? 0 : result_->bytes() / outer;
    if (extends) to += first_bytes;
    for (size_t i = extends; i < pieces_.size(); ++i) {
      const int64_t bytes = outer == 1 ? pieces_[i]->bytes() : pieces_[i]->bytes() / outer;
      for (int64_t row = 0; row < outer; ++row)
        Copy(to + row * stride, pieces_[i]->data() + row * bytes, bytes);
      to += bytes;
    }
    return true;
  }

 private:
  static void Copy(char* to, const char* from, int64_t bytes) {
    bytes == 4 ? std::memcpy(to, from, 4) : std::memcpy(to, from, bytes);
  }

  std::vector<Input> pieces_;
  Input axis_;
  Value* const result_;
  const bool packs_;
  const int64_t pack_axis_;
  Shape shape_;
};

std::unique_ptr<Step> MakeJoin(const Node& node, Binder& binder) {
  const Wire& result = *node.outputs[0];
  const Value sample(result.dtype);
  const bool is_large = result.shape_hint && result.shape_hint->size() > kMaxCopiedBytes / 8;
  return sample.is_plain() && !is_large ? std::make_unique<Join>(node, binder) : nullptr;
}

// TensorScatterUpdate and its relatives.
class Scatter final : public Step {
 public:
  Scatter(const Node& node, Binder& binder, Kernel combine)
      : base_(binder.input(node.inputs[0])),
        indices_(binder.input(node.inputs[1])),
        updates_(binder.input(node.inputs[2])),
        result_(binder.output(node.outputs[0])),
        combine_(combine) {}

  bool Run(Frame& frame) override {
    if (!FindPlaces()) return false;
    const int64_t element = base_->element_bytes(), bytes = slice_ * element;
    char* data = frame.TakeOver(base_, *result_);
    if (data == nullptr) {
      if (data = frame.Allocate(*result_, base_->shape()); data == nullptr) return false;
      std::memcpy(data, base_->data(), base_->bytes());
    }
    Call call = {combine_, slice_, 1};
    for (size_t i = 0; i < places_.size(); ++i) {
      call.data[0] = call.data[1] = data + places_[i] * bytes;
      call.data[2] = const_cast<char*>(updates_->data()) + i * bytes;
      if (combine_ == nullptr) {
        std::memcpy(call.data[0], call.data[2], bytes);
      } else {
        combine_(call);
      }
    }
    return true;
  }

 private:
  // Checks the shapes and the indices, and numbers the slices that they name.
  bool FindPlaces() {
    const int outer = indices_->rank() - 1;
    if (outer < 1 || base_->size() == 0 || indices_->size() == 0) return false;
    const int64_t depth = indices_->dim(outer);
    if (depth > std::min(base_->rank(), kMaxRank) ||
        updates_->rank() != outer + base_->rank() - depth)
      return false;
    int64_t count = 1;
    slice_ = 1;
    for (int axis = 0; axis < updates_->rank(); ++axis) {
      const int64_t dim = axis < outer ? indices_->dim(axis) : base_->dim(axis - outer + depth);
      if (updates_->dim(axis) != dim) return false;
      (axis < outer ? count : slice_) *= dim;
    }
    places_.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      places_[i] = 0;
      for (int axis = 0; axis < depth; ++axis) {
        const int64_t index = indices_->index(i * depth + axis);
        if (index < 0 || index >= base_->dim(axis)) return false;
        places_[i] = places_[i] * base_->dim(axis) + index;
      }
    }
    return true;
  }

  const Input base_, indices_, updates_;
  Value* const result_;
  const Kernel combine_;
  int64_t slice_ = 0;
  std::vector<int64_t> places_;
};

std::unique_ptr<Step> MakeScatter(const Node& node, Binder& binder) {
  const std::optional<Type> type = TypeOf(node.inputs[0]->dtype);
  if (!type || !TypeOf(node.inputs[1]->dtype)) return nullptr;
  if (node.op == "TensorScatterUpdate") return std::make_unique<Scatter>(node, binder, nullptr);
  const Kernel combine =
      Kernels().map(node.op == "TensorScatterAdd" ? Op::kAdd : Op::kSub, *type, 0);
  return combine != nullptr ? std::make_unique<Scatter>(node, binder, combine) : nullptr;
}

const bool registered =
    RegisterStep({"ConcatV2", "Pack"}, MakeJoin) &&
    RegisterStep({"TensorScatterUpdate", "TensorScatterAdd", "TensorScatterSub"}, MakeScatter);

}  // namespace
}  // namespace sluice::math
