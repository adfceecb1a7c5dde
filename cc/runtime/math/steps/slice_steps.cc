// Slices whose place changes from run to run. A contiguous one shares the memory of its source.

#include <memory>
#include <optional>
#include <vector>

#include "cc/runtime/math/steps/lowering.h"
#include "cc/runtime/math/steps/windows.h"

namespace sluice::math {
namespace {

// Only the width of the type matters here.
View ViewOf(const Value& value) {
  const int bytes = value.element_bytes();
  const Type type = bytes == 8 ? Type::kInt64 : bytes == 4 ? Type::kInt32 : Type::kBool;
  return View::Dense(type, value.shape().dims(), 0);
}

void CopyOut(char* to, const char* from, const View& view, int axis) {
  const int64_t bytes = BytesOf(view.type);
  if (view.rank - axis > 2) {
    int64_t inner = bytes;
    for (int next = axis + 1; next < view.rank; ++next) inner *= view.dims[next];
    for (int64_t i = 0; i < view.dims[axis]; ++i) {
      CopyOut(to + i * inner, from + i * view.strides[axis] * bytes, view, axis + 1);
    }
    return;
  }
  const int last = view.rank - 1;
  Call call = {Kernels().strided_copy(bytes), view.dims[last], axis < last ? view.dims[axis] : 1};
  call.data[0] = to;
  call.data[1] = const_cast<char*>(from);
  call.stride[0] = call.cols * bytes;
  call.stride[1] = view.strides[axis] * bytes;
  call.step[0] = bytes;
  call.step[1] = view.strides[last] * bytes;
  call.kernel(call);
}

class SliceStep : public Step {
 public:
  SliceStep(const Node& node, Binder& binder) : result_(binder.output(node.outputs[0])) {
    for (const Wire* wire : node.inputs) {
      is_fixed_ &= inputs_.empty() || wire->constant != nullptr;
      inputs_.push_back(binder.input(wire));
    }
  }

  bool Run(Frame& frame) final {
    const Value& source = *inputs_[0];
    if (source.rank() == 0 || source.rank() > kMaxRank || source.size() == 0) return false;
    if (int64_t row; IsOneRow(row)) {
      if (source.shape() != rows_shape_) {
        rows_shape_ = source.shape();
        row_shape_ = rows_shape_.WithoutAxis(0);
      }
      if (row < 0 || row >= source.dim(0)) return false;
      frame.View(source, row * row_shape_.size(), row_shape_, *result_);
      return true;
    }
    if (!is_fixed_ || source.shape() != source_shape_) FindWindow(source);
    return window_ && Extract(frame, source);
  }

 protected:
  // Whether this is the common `source[row]`.
  virtual bool IsOneRow(int64_t& row) const { return false; }
  virtual View Select(const View& source) const = 0;

  std::vector<Input> inputs_;

 private:
  // Larger copies are worth the kernel's threads.
  static constexpr int64_t kMaxCopiedBytes = 512 << 10;

  void FindWindow(const Value& source) {
    source_shape_ = source.shape();
    try {
      window_ = Select(ViewOf(source));
      window_shape_ = Shape(window_->shape());
      Collapse(absl::MakeSpan(&*window_, 1));
    } catch (const Declined&) {
      window_.reset();
    }
  }

  bool Extract(Frame& frame, const Value& source) {
    const View& window = *window_;
    if (window_shape_.size() == 0 || window.is_dense()) {
      frame.View(source, window.offset, window_shape_, *result_);
      return true;
    }
    if (!source.is_plain() || source.element_bytes() != BytesOf(window.type) ||
        window.bytes() > kMaxCopiedBytes) {
      return false;
    }
    char* data = frame.Allocate(*result_, window_shape_);
    if (data == nullptr) return false;
    CopyOut(data, source.data() + window.offset * source.element_bytes(), window, 0);
    return true;
  }

  Value* const result_;
  // Whether the window depends on nothing but the source's shape.
  bool is_fixed_ = true;
  Shape rows_shape_, row_shape_, source_shape_, window_shape_;
  std::optional<View> window_;
};

class StridedSlice final : public SliceStep {
 public:
  StridedSlice(const Node& node, Binder& binder) : SliceStep(node, binder), masks_(node) {}

 private:
  bool IsOneRow(int64_t& row) const override {
    const auto is_one_entry = [&](int i) {
      return inputs_[i]->rank() == 1 && inputs_[i]->size() == 1;
    };
    if (masks_.shrink != 1 ||
        (masks_.begin | masks_.end | masks_.ellipsis | masks_.new_axis) != 0 || !is_one_entry(1) ||
        !is_one_entry(2) || !is_one_entry(3) || inputs_[3]->index() != 1) {
      return false;
    }
    row = inputs_[1]->index();
    if (row < 0) row += inputs_[0]->dim(0);
    return true;
  }

  View Select(const View& source) const override {
    return StridedWindow(source, masks_, *inputs_[1], *inputs_[2], *inputs_[3]);
  }

  const SliceMasks masks_;
};

class Slice final : public SliceStep {
 public:
  using SliceStep::SliceStep;

 private:
  View Select(const View& source) const override {
    return Window(source, *inputs_[1], *inputs_[2]);
  }
};

class GatherOne final : public SliceStep {
 public:
  using SliceStep::SliceStep;

 private:
  bool IsOneRow(int64_t& row) const override {
    if (inputs_[1]->rank() != 0 || inputs_[2]->rank() != 0 || inputs_[2]->index() != 0)
      return false;
    row = inputs_[1]->index();
    return true;
  }

  View Select(const View& source) const override {
    return source.At(source.Axis(Integers(*inputs_[2], 0)[0]), Integers(*inputs_[1], 0)[0]);
  }
};

template <class Kind>
std::unique_ptr<Step> Make(const Node& node, Binder& binder) {
  const DataType dtype = node.inputs[0]->dtype;
  if (dtype == tensorflow::DT_VARIANT || dtype == tensorflow::DT_RESOURCE) return nullptr;
  for (size_t i = 1; i < node.inputs.size(); ++i) {
    if (!TypeOf(node.inputs[i]->dtype)) return nullptr;
  }
  return std::make_unique<Kind>(node, binder);
}

std::unique_ptr<Step> MakeGather(const Node& node, Binder& binder) {
  const bool takes_one = node.inputs[1]->rank_hint == 0 && node.int_attr("batch_dims") == 0;
  return takes_one ? Make<GatherOne>(node, binder) : nullptr;
}

const bool registered = RegisterStep({"StridedSlice"}, Make<StridedSlice>) &&
                        RegisterStep({"Slice"}, Make<Slice>) &&
                        RegisterStep({"GatherV2"}, MakeGather);

}  // namespace
}  // namespace sluice::math
