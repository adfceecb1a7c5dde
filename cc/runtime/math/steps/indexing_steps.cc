// Steps that gather, scatter and accumulate by index or in order, and so need no program.

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#include "cc/runtime/math/steps/lowering.h"
#include "cc/runtime/steps/lambda_step.h"

namespace sluice::math {
namespace {

// Larger ones are worth the threads of TensorFlow's kernels.
constexpr int64_t kMaxBytes = 8 << 20;

// Slices of a tensor, as the last axis of an index tensor names them.
struct Places {
  // Returns false if a shape or an index is wrong.
  bool Find(const Shape& whole, const Value& indices) {
    const int outer = indices.rank() - 1;
    if (outer < 0 || whole.size() == 0 || indices.size() == 0) return false;
    const int64_t depth = indices.dim(outer);
    if (depth > std::min(whole.rank(), kMaxRank)) return false;
    if (whole != whole_ || indices.shape() != indices_) {
      Dims dims = indices.shape().dims();
      dims.pop_back();
      for (int axis = depth; axis < whole.rank(); ++axis) dims.push_back(whole.dim(axis));
      if (!Shape::IsValid(dims)) return false;
      shape = Shape(dims);
      whole_ = whole;
      indices_ = indices.shape();
    }
    numbers.resize(indices.size() / depth);
    slice = shape.size() / numbers.size();
    for (size_t i = 0; i < numbers.size(); ++i) {
      numbers[i] = 0;
      for (int axis = 0; axis < depth; ++axis) {
        const int64_t index = indices.index(i * depth + axis);
        if (index < 0 || index >= whole.dim(axis)) return false;
        numbers[i] = numbers[i] * whole.dim(axis) + index;
      }
    }
    return true;
  }

  std::vector<int64_t> numbers;
  int64_t slice = 0;  // Elements in each.
  Shape shape;        // Of all of them together.
  Shape whole_, indices_;
};

// Combines slice i of `updates` into slice `places[i]` of `data`, unless that is negative. A null
// kernel copies.
void Scatter(char* data, const Value& updates, absl::Span<const int64_t> places, Kernel combine) {
  const int64_t bytes = updates.bytes() / places.size();
  Call call = {combine, bytes / updates.element_bytes(), 1};
  for (size_t i = 0; i < places.size(); ++i) {
    if (places[i] < 0) continue;
    call.data[0] = call.data[1] = data + places[i] * bytes;
    call.data[2] = const_cast<char*>(updates.data()) + i * bytes;
    if (combine == nullptr) {
      std::memcpy(call.data[0], call.data[2], bytes);
    } else {
      combine(call);
    }
  }
}

// Picks a kernel that combines slices. A single element is much quicker without a mask.
class Combiner {
 public:
  Combiner(Op op, DataType dtype) {
    if (const std::optional<Type> type = TypeOf(dtype)) {
      single_ = Kernels().map(op, *type, kSingle);
      sweep_ = Kernels().map(op, *type, 0);
    }
  }

  bool exists() const { return sweep_ != nullptr; }
  Kernel For(int64_t slice) const { return slice == 1 ? single_ : sweep_; }

 private:
  Kernel single_ = nullptr, sweep_ = nullptr;
};

char* AllocateZeros(Frame& frame, Value& out, const Shape& shape) {
  char* data =
      shape.size() <= kMaxBytes / out.element_bytes() ? frame.Allocate(out, shape) : nullptr;
  if (data != nullptr) std::memset(data, 0, out.bytes());
  return data;
}

std::unique_ptr<Step> MakeTensorScatter(const Node& node, Binder& binder) {
  const bool copies = node.op == "TensorScatterUpdate";
  const Combiner combiner(copies                          ? Op::kCopy
                          : node.op == "TensorScatterAdd" ? Op::kAdd
                                                          : Op::kSub,
                          node.inputs[0]->dtype);
  if (!combiner.exists() || !IsIndexType(node.inputs[1]->dtype)) return nullptr;
  return StepFrom([=, base = InputOf(node, binder, 0), indices = InputOf(node, binder, 1),
                   updates = InputOf(node, binder, 2), out = OutputOf(node, binder),
                   places = Places()](Frame& frame) mutable {
    if (indices->rank() < 2 || !places.Find(base->shape(), *indices) ||
        updates->shape() != places.shape) {
      return false;
    }
    char* data = frame.TakeOver(base, *out);
    if (data == nullptr) {
      if (data = frame.Allocate(*out, base->shape()); data == nullptr) return false;
      std::memcpy(data, base->data(), base->bytes());
    }
    Scatter(data, *updates, places.numbers, copies ? nullptr : combiner.For(places.slice));
    return true;
  });
}

std::unique_ptr<Step> MakeScatterNd(const Node& node, Binder& binder) {
  const Combiner adder(Op::kAdd, node.inputs[1]->dtype);
  if (!adder.exists() || !IsIndexType(node.inputs[0]->dtype)) return nullptr;
  return StepFrom([=, indices = InputOf(node, binder, 0), updates = InputOf(node, binder, 1),
                   sizes = InputOf(node, binder, 2), out = OutputOf(node, binder),
                   places = Places()](Frame& frame) mutable {
    if (indices->rank() < 2 || sizes->rank() != 1 || updates->bytes() > kMaxBytes) return false;
    const Dims dims = Integers(*sizes, 1);
    if (!Shape::IsValid(dims) || !places.Find(Shape(dims), *indices) ||
        updates->shape() != places.shape) {
      return false;
    }
    char* data = AllocateZeros(frame, *out, Shape(dims));
    if (data != nullptr) Scatter(data, *updates, places.numbers, adder.For(places.slice));
    return data != nullptr;
  });
}

std::unique_ptr<Step> MakeGatherNd(const Node& node, Binder& binder) {
  if (!TypeOf(node.inputs[0]->dtype) || !IsIndexType(node.inputs[1]->dtype)) return nullptr;
  return StepFrom([table = InputOf(node, binder, 0), indices = InputOf(node, binder, 1),
                   out = OutputOf(node, binder), places = Places()](Frame& frame) mutable {
    // The kernel shares many short slices between threads.
    if (indices->size() > 1 << 14 || !places.Find(table->shape(), *indices) ||
        places.shape.size() > kMaxBytes / 8 / table->element_bytes()) {
      return false;
    }
    char* data = frame.Allocate(*out, places.shape);
    if (data == nullptr) return false;
    const int64_t bytes = places.slice * table->element_bytes();
    for (int64_t place : places.numbers) {
      std::memcpy(std::exchange(data, data + bytes), table->data() + place * bytes, bytes);
    }
    return true;
  });
}

std::unique_ptr<Step> MakeSegmentSum(const Node& node, Binder& binder) {
  const Combiner adder(Op::kAdd, node.inputs[0]->dtype);
  if (!adder.exists() || !IsIndexType(node.inputs[1]->dtype)) return nullptr;
  return StepFrom([=, terms = InputOf(node, binder, 0), segments = InputOf(node, binder, 1),
                   count = InputOf(node, binder, 2), out = OutputOf(node, binder),
                   places = std::vector<int64_t>()](Frame& frame) mutable {
    Dims dims = terms->shape().dims();
    const int outer = segments->rank();
    if (count->rank() != 0 || terms->size() == 0 || terms->bytes() > kMaxBytes ||
        outer > terms->rank() || Sizes(dims).first(outer) != Sizes(segments->shape().dims())) {
      return false;
    }
    dims.erase(dims.begin(), dims.begin() + outer);
    dims.insert(dims.begin(), count->index());
    if (dims[0] <= 0 || !Shape::IsValid(dims)) return false;
    places.resize(segments->size());
    for (size_t i = 0; i < places.size(); ++i) {
      if (places[i] = segments->index(i); places[i] >= dims[0]) return false;
    }
    char* data = AllocateZeros(frame, *out, Shape(dims));
    if (data != nullptr) Scatter(data, *terms, places, adder.For(terms->size() / places.size()));
    return data != nullptr;
  });
}

// Running sums or products along the middle axis of three. Several rows advance together, since
// each has to wait for its own last result.
template <typename T, typename Combine>
void Accumulate(const T* in, T* out, int64_t outer, int64_t length, int64_t inner, T start,
                bool is_exclusive, bool is_reversed) {
  constexpr int kWays = 8;
  const int64_t step = is_reversed ? -inner : inner, first = is_reversed ? (length - 1) * inner : 0;
  const auto run = [&](auto ways, int64_t line) {
    int64_t at[ways];
    T totals[ways];
    for (int i = 0; i < ways; ++i, ++line) {
      at[i] = line / inner * length * inner + line % inner + first;
      totals[i] = start;
    }
    for (int64_t offset = 0; offset != length * step; offset += step) {
#pragma GCC unroll 8
      for (int i = 0; i < ways; ++i) {
        const T before = std::exchange(totals[i], Combine()(totals[i], in[at[i] + offset]));
        out[at[i] + offset] = is_exclusive ? before : totals[i];
      }
    }
  };
  int64_t line = 0;
  for (; line + kWays <= outer * inner; line += kWays) {
    run(std::integral_constant<int, kWays>(), line);
  }
  for (; line < outer * inner; ++line) run(std::integral_constant<int, 1>(), line);
}

template <typename T>
std::unique_ptr<Step> MakeAccumulationOf(const Node& node, Binder& binder) {
  const bool adds = node.op == "Cumsum";
  const auto accumulate = adds ? Accumulate<T, std::plus<T>> : Accumulate<T, std::multiplies<T>>;
  return StepFrom([=, in = InputOf(node, binder, 0), wanted = InputOf(node, binder, 1),
                   out = OutputOf(node, binder), is_exclusive = node.bool_attr("exclusive"),
                   is_reversed = node.bool_attr("reverse")](Frame& frame) {
    if (wanted->rank() != 0 || in->size() == 0 || in->size() > 1 << 15) return false;
    const int64_t axis = wanted->index() + (wanted->index() < 0 ? in->rank() : 0);
    if (axis < 0 || axis >= in->rank()) return false;
    int64_t outer = 1;
    for (int i = 0; i < axis; ++i) outer *= in->dim(i);
    T* data = frame.Allocate<T>(*out, in->shape());
    if (data == nullptr) return false;
    accumulate(in->data<T>(), data, outer, in->dim(axis), in->size() / outer / in->dim(axis),
               adds ? 0 : 1, is_exclusive, is_reversed);
    return true;
  });
}

std::unique_ptr<Step> MakeAccumulation(const Node& node, Binder& binder) {
  return WithArithmeticType(node.inputs[0]->dtype, [&](auto number) {
    return MakeAccumulationOf<decltype(number)>(node, binder);
  });
}

const bool registered =
    RegisterStep({"TensorScatterUpdate", "TensorScatterAdd", "TensorScatterSub"},
                 MakeTensorScatter) &&
    RegisterStep({"ScatterNd"}, MakeScatterNd) && RegisterStep({"GatherNd"}, MakeGatherNd) &&
    RegisterStep({"UnsortedSegmentSum"}, MakeSegmentSum) &&
    RegisterStep({"Cumsum", "Cumprod"}, MakeAccumulation);

}  // namespace
}  // namespace sluice::math
