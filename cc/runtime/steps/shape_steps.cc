// Ops that read, compute or change shapes, and those that make a tensor from a shape.
#include <algorithm>
#include <limits>

#include "absl/algorithm/container.h"
#include "absl/base/casts.h"
#include "cc/runtime/steps/lambda_step.h"
#include "tensorflow/core/framework/node_def.pb.h"

namespace sluice {
namespace {

// Past this, the kernels' threads pay for themselves.
constexpr int64_t kMaxFilledBytes = 1 << 20;

// Sets `out`, of int32 or int64, to the elements `at(0)`, `at(1)`, ...
template <typename At>
bool WriteIndices(Frame& frame, Value& out, const Shape& shape, At at) {
  char* data = frame.Allocate(out, shape);
  if (data == nullptr) return false;
  for (int64_t i = 0; i < shape.size(); ++i) {
    const int64_t index = at(i);
    if (out.element_bytes() == 8) {
      reinterpret_cast<int64_t*>(data)[i] = index;
    } else if (index == static_cast<int32_t>(index)) {
      reinterpret_cast<int32_t*>(data)[i] = index;
    } else {
      return false;
    }
  }
  return true;
}

bool WriteIndices(Frame& frame, Value& out, const Dims& indices) {
  return WriteIndices(frame, out, {static_cast<int64_t>(indices.size())},
                      [&](int64_t i) { return indices[i]; });
}

Dims ReadIndices(const Value& vector) {
  Dims indices(vector.size());
  for (int i = 0; i < indices.size(); ++i) indices[i] = vector.index(i);
  return indices;
}

bool IsShapeVector(const Value& value) { return value.rank() == 1 && value.size() < 255; }

bool ForwardAs(Frame& frame, const Input& in, const Shape& shape, Value& out) {
  frame.Forward(in, out);
  Frame::Reshape(out, shape);
  return true;
}

std::unique_ptr<Step> MakeShape(const Node& node, Binder& binder) {
  std::vector<std::pair<Input, Value*>> pairs;
  for (int i = 0; i < node.inputs.size(); ++i) {
    pairs.emplace_back(InputOf(node, binder, i), OutputOf(node, binder, i));
  }
  return StepFrom([pairs](Frame& frame) {
    return absl::c_all_of(pairs, [&](const auto& pair) {
      const Value& in = *pair.first;
      return WriteIndices(frame, *pair.second, {in.rank()}, [&](int axis) { return in.dim(axis); });
    });
  });
}

std::unique_ptr<Step> MakeSizeOrRank(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), out = OutputOf(node, binder),
                   is_rank = node.op == "Rank"](Frame& frame) {
    return WriteIndices(frame, *out, Shape(),
                        [&](int) { return is_rank ? in->rank() : in->size(); });
  });
}

bool HasDims(const Shape& shape, const Value& dims) {
  if (dims.size() != shape.rank()) return false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (dims.index(axis) != shape.dim(axis)) return false;
  }
  return true;
}

std::unique_ptr<Step> MakeReshape(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), wanted = InputOf(node, binder, 1),
                   out = OutputOf(node, binder), shape = Shape()](Frame& frame) mutable {
    if (!IsShapeVector(*wanted)) return false;
    if (!HasDims(shape, *wanted)) {
      Dims dims = ReadIndices(*wanted);
      const auto unknown = absl::c_find(dims, -1);
      if (unknown != dims.end()) *unknown = 1;
      if (!Shape::IsValid(dims)) return false;
      shape = Shape(dims);
      if (unknown != dims.end()) {
        if (shape.size() == 0) return false;
        *unknown = in->size() / shape.size();
        shape = Shape(dims);
      }
    }
    return shape.size() == in->size() && ForwardAs(frame, in, shape, *out);
  });
}

std::unique_ptr<Step> MakeExpandDims(const Node& node, Binder& binder) {
  if (node.inputs[0]->dtype == tensorflow::DT_VARIANT) return nullptr;
  return StepFrom([in = InputOf(node, binder, 0), position = InputOf(node, binder, 1),
                   out = OutputOf(node, binder)](Frame& frame) {
    if (position->size() != 1 || in->rank() > 250) return false;
    const int64_t axis = position->index() + (position->index() < 0 ? in->rank() + 1 : 0);
    return axis >= 0 && axis <= in->rank() &&
           ForwardAs(frame, in, in->shape().WithNewAxis(axis, 1), *out);
  });
}

std::unique_ptr<Step> MakeSqueeze(const Node& node, Binder& binder) {
  if (node.inputs[0]->dtype == tensorflow::DT_VARIANT) return nullptr;
  return StepFrom([in = InputOf(node, binder, 0), axes = node.int_list_attr("squeeze_dims"),
                   out = OutputOf(node, binder)](Frame& frame) {
    Dims dims = in->shape().dims();
    for (int64_t axis : axes) {
      if (axis < 0) axis += in->rank();
      if (axis < 0 || axis >= in->rank() || in->dim(axis) != 1) return false;
      dims[axis] = -1;
    }
    dims.erase(std::remove(dims.begin(), dims.end(), axes.empty() ? 1 : -1), dims.end());
    return ForwardAs(frame, in, Shape(dims), *out);
  });
}

std::unique_ptr<Step> MakeEnsureShape(const Node& node, Binder& binder) {
  return StepFrom([in = InputOf(node, binder, 0), &expected = node.def->attr().at("shape").shape(),
                   out = OutputOf(node, binder)](Frame& frame) {
    if (!expected.unknown_rank() && expected.dim_size() != in->rank()) return false;
    for (int axis = 0; axis < std::min(expected.dim_size(), in->rank()); ++axis) {
      const int64_t extent = expected.dim(axis).size();
      if (extent != -1 && extent != in->dim(axis)) return false;
    }
    frame.Forward(in, *out);
    return true;
  });
}

template <typename Bits>
bool FillWith(Frame& frame, Value& out, const Shape& shape, Bits bits) {
  if (shape.size() > kMaxFilledBytes / sizeof bits) return false;
  Bits* data = frame.Allocate<Bits>(out, shape);
  if (data == nullptr) return false;
  if (bits == 0) {
    std::memset(data, 0, out.bytes());
  } else {
    std::fill_n(data, shape.size(), bits);
  }
  return true;
}

// `bits` holds one element in its low bytes.
bool Fill(Frame& frame, Value& out, const Shape& shape, uint64_t bits) {
  switch (out.is_plain() ? out.element_bytes() : 0) {
    case 1:
      return FillWith<uint8_t>(frame, out, shape, bits);
    case 2:
      return FillWith<uint16_t>(frame, out, shape, bits);
    case 4:
      return FillWith<uint32_t>(frame, out, shape, bits);
    case 8:
      return FillWith<uint64_t>(frame, out, shape, bits);
    default:
      return false;
  }
}

std::unique_ptr<Step> MakeFill(const Node& node, Binder& binder) {
  return StepFrom([wanted = InputOf(node, binder, 0), element = InputOf(node, binder, 1),
                   out = OutputOf(node, binder)](Frame& frame) {
    if (!IsShapeVector(*wanted) || element->rank() != 0) return false;
    const Dims dims = ReadIndices(*wanted);
    return Shape::IsValid(dims) && Fill(frame, *out, Shape(dims), element->scalar<uint64_t>());
  });
}

std::unique_ptr<Step> MakeFillLike(const Node& node, Binder& binder) {
  uint64_t bits = 0;
  if (node.op == "OnesLike") {
    const DataType dtype = node.outputs[0]->dtype;
    bits = dtype == tensorflow::DT_FLOAT    ? absl::bit_cast<uint32_t>(1.0f)
           : dtype == tensorflow::DT_DOUBLE ? absl::bit_cast<uint64_t>(1.0)
                                            : IsIndexType(dtype);
    if (bits == 0) return nullptr;
  }
  return StepFrom([bits, in = InputOf(node, binder, 0), out = OutputOf(node, binder)](
                      Frame& frame) { return Fill(frame, *out, in->shape(), bits); });
}

std::unique_ptr<Step> MakeRange(const Node& node, Binder& binder) {
  if (node.outputs[0]->dtype != tensorflow::DT_INT32) return nullptr;
  return StepFrom([start = InputOf(node, binder, 0), limit = InputOf(node, binder, 1),
                   delta = InputOf(node, binder, 2), out = OutputOf(node, binder)](Frame& frame) {
    if ((start->rank() | limit->rank() | delta->rank()) != 0) return false;
    const int64_t first = start->index(), span = limit->index() - first, step = delta->index();
    if (step <= 0 || span < 0 || span > kMaxFilledBytes) return false;
    return WriteIndices(frame, *out, {(span + step - 1) / step},
                        [&](int64_t i) { return first + i * step; });
  });
}

std::unique_ptr<Step> MakeBroadcastGradientArgs(const Node& node, Binder& binder) {
  return StepFrom([x = InputOf(node, binder, 0), y = InputOf(node, binder, 1),
                   x_out = OutputOf(node, binder, 0),
                   y_out = OutputOf(node, binder, 1)](Frame& frame) {
    if (!IsShapeVector(*x) || !IsShapeVector(*y)) return false;
    const int rank = std::max(x->size(), y->size());
    const auto extent = [&](const Value& dims, int axis) {
      axis -= rank - dims.size();
      return axis < 0 ? 1 : dims.index(axis);
    };
    Dims x_axes, y_axes;
    bool are_equal = true;
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t a = extent(*x, axis), b = extent(*y, axis);
      if (a < 0 || b < 0 || (a != b && a != 1 && b != 1)) return false;
      are_equal &= a == b;
      if (a == 1) x_axes.push_back(axis);
      if (b == 1) y_axes.push_back(axis);
    }
    if (are_equal && x->size() == y->size()) x_axes = y_axes = {};
    return WriteIndices(frame, *x_out, x_axes) && WriteIndices(frame, *y_out, y_axes);
  });
}

std::unique_ptr<Step> MakeConcatOffset(const Node& node, Binder& binder) {
  std::vector<std::pair<Input, Value*>> parts;
  for (int i = 0; i < node.outputs.size(); ++i) {
    parts.emplace_back(InputOf(node, binder, i + 1), OutputOf(node, binder, i));
  }
  return StepFrom([position = InputOf(node, binder, 0), parts](Frame& frame) {
    const Value& first = *parts[0].first;
    if (position->rank() != 0 || !IsShapeVector(first)) return false;
    const int64_t axis = position->index() + (position->index() < 0 ? first.size() : 0);
    if (axis < 0 || axis >= first.size()) return false;
    Dims offsets(first.size(), 0);
    for (const auto& [dims, out] : parts) {
      if (dims->shape() != first.shape()) return false;
      for (int i = 0; i < first.size(); ++i) {
        if (i != axis && dims->index(i) != first.index(i)) return false;
      }
      if (!WriteIndices(frame, *out, offsets) ||
          __builtin_add_overflow(offsets[axis], dims->index(axis), &offsets[axis])) {
        return false;
      }
    }
    return true;
  });
}

// The positions of the true elements of a vector, as `boolean_mask` needs them.
std::unique_ptr<Step> MakeWhere(const Node& node, Binder& binder) {
  if (node.inputs[0]->dtype != tensorflow::DT_BOOL) return nullptr;
  return StepFrom([in = InputOf(node, binder, 0), out = OutputOf(node, binder)](Frame& frame) {
    if (in->rank() != 1) return false;
    const char* mask = in->data();
    const int64_t count = in->size() - std::count(mask, mask + in->size(), 0);
    int64_t* positions = frame.Allocate<int64_t>(*out, {count, 1});
    if (positions == nullptr) return false;
    // Writes every candidate and advances past the true ones, which spares a branch.
    for (int64_t i = 0, found = 0; found < count; ++i) {
      positions[found] = i;
      found += mask[i] != 0;
    }
    return true;
  });
}

// Stands for a value that is never read, but may be stored where its shape is checked.
class FakeParamStep final : public Step {
 public:
  FakeParamStep(const Shape& shape, Value* out) : shape_(shape), out_(out), zeros_(out->dtype()) {}

  bool Run(Frame& frame) override {
    if (!has_zeros_ && !Fill(frame, zeros_, shape_, 0)) return false;
    has_zeros_ = true;
    frame.Share(zeros_, *out_);
    return true;
  }

  void Finish(Frame& frame) override {
    frame.Release(zeros_);
    has_zeros_ = false;
  }

 private:
  const Shape shape_;
  Value* const out_;
  Value zeros_;
  bool has_zeros_ = false;
};

std::unique_ptr<Step> MakeFakeParam(const Node& node, Binder& binder) {
  Dims dims;
  for (const auto& dim : node.def->attr().at("shape").shape().dim()) {
    dims.push_back(std::max<int64_t>(dim.size(), 0));
  }
  if (!Shape::IsValid(dims)) return nullptr;
  return std::make_unique<FakeParamStep>(Shape(dims), OutputOf(node, binder));
}

std::unique_ptr<Step> MakeAssert(const Node& node, Binder& binder) {
  return StepFrom([condition = InputOf(node, binder, 0)](Frame&) {
    return condition->rank() == 0 && condition->scalar<uint8_t>() != 0;
  });
}

const bool registered =
    RegisterStep({"Shape", "ShapeN"}, MakeShape) &&
    RegisterStep({"Size", "Rank"}, MakeSizeOrRank) && RegisterStep({"Reshape"}, MakeReshape) &&
    RegisterStep({"ExpandDims"}, MakeExpandDims) && RegisterStep({"Squeeze"}, MakeSqueeze) &&
    RegisterStep({"EnsureShape"}, MakeEnsureShape) && RegisterStep({"Fill"}, MakeFill) &&
    RegisterStep({"ZerosLike", "OnesLike"}, MakeFillLike) && RegisterStep({"Range"}, MakeRange) &&
    RegisterStep({"BroadcastGradientArgs"}, MakeBroadcastGradientArgs) &&
    RegisterStep({"ConcatOffset"}, MakeConcatOffset) && RegisterStep({"Where"}, MakeWhere) &&
    RegisterStep({"FakeParam"}, MakeFakeParam) && RegisterStep({"Assert"}, MakeAssert);

}  // namespace
}  // namespace sluice
