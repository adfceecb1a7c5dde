// The step that joins values of any size, which needs no program.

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

const bool registered = RegisterStep({"ConcatV2", "Pack"}, MakeJoin);

}  // namespace
}  // namespace sluice::math
