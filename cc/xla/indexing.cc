#include "cc/xla/indexing.h"

#include "xla/hlo/builder/lib/constants.h"
#include "xla/hlo/builder/value_inference.h"

namespace sluice::jit {
namespace {

// The masks of a strided slice have this many bits.
constexpr int kMaxSliceEntries = 32;

// The entries of an integer vector that are known at compile time.
std::vector<std::optional<int64_t>> KnownEntries(const Value& vector, int count) {
  std::vector<std::optional<int64_t>> entries(count);
  if (IsConstant(vector)) {
    absl::c_copy(*KnownIntegers(vector), entries.begin());
    return entries;
  }
  const auto known = xla::ValueInference(vector.handle().builder())
                         .AnalyzeConstant(vector.handle(), xla::ValueInferenceMode::kValue);
  for (int i = 0; known.ok() && i < count; ++i) {
    entries[i] = vector.dtype() == tf::DT_INT64 ? known->Get<int64_t>({i})
                                                : std::optional<int64_t>(known->Get<int32_t>({i}));
  }
  return entries;
}

Value IntegerVector(absl::Span<const int64_t> entries, tf::DataType type) {
  tf::Tensor tensor(type, {int64_t(entries.size())});
  if (type == tf::DT_INT64) {
    absl::c_copy(entries, tensor.flat<int64_t>().data());
  } else {
    absl::c_copy(entries, tensor.flat<int32_t>().data());
  }
  return Value::Constant(tensor);
}

bool IsGradient(const tf::Node& node) { return node.type_string() == "StridedSliceGrad"; }

std::optional<std::vector<int64_t>> WholeSizes(const tf::Node& node, const Values& inputs) {
  if (IsGradient(node)) return KnownIntegers(inputs[0]);
  const absl::StatusOr<xla::Shape> shape = inputs[0].GetXlaShape();
  if (!shape.ok() || shape->is_dynamic()) return std::nullopt;
  return std::vector<int64_t>(shape->dimensions().begin(), shape->dimensions().end());
}

}  // namespace

std::optional<Indexing> Indexing::Of(const tf::Node& node, const Values& inputs) {
  if (node.type_string() != "StridedSlice" && !IsGradient(node)) return std::nullopt;
  const tf::TensorShape shape = inputs[1].GetShape().value_or(tf::TensorShape());
  const tf::DataType type = inputs[1].dtype();
  if (shape.dims() != 1 || shape.dim_size(0) > kMaxSliceEntries || type == tf::DT_INT16 ||
      shape != inputs[2].GetShape().value_or(tf::TensorShape())) {
    return std::nullopt;
  }
  const std::optional<std::vector<int64_t>> sizes = WholeSizes(node, inputs);
  if (!sizes) return std::nullopt;
  Indexing result{*sizes, *sizes};
  const int count = shape.dim_size(0);
  const auto first = KnownEntries(inputs[1], count), last = KnownEntries(inputs[2], count);
  std::vector<int64_t> begin(count), end(count);
  auto has = [&](const char* mask, int i) -> bool { return node.attrs().Find(mask)->i() >> i & 1; };
  for (int i = 0, axis = 0; i < count; ++i) {
    if (has("ellipsis_mask", i)) {
      axis = sizes->size();
      for (int later = i + 1; later < count; ++later) axis -= !has("new_axis_mask", later);
      continue;
    }
    if (has("new_axis_mask", i)) continue;
    if (axis < 0 || axis >= sizes->size()) return std::nullopt;
    begin[i] = first[i].value_or(0);
    if (!has("shrink_axis_mask", i)) {
      if (!(first[i] || has("begin_mask", i)) || !(last[i] || has("end_mask", i)))
        return std::nullopt;
      end[i] = last[i].value_or(0);
    } else {
      end[i] = begin[i] + 1;
      if (!first[i]) {
        result.part_sizes[axis] = 1;
        result.indices[axis] =
            xla::Reshape(xla::SliceInDim(inputs[1].handle(), i, i + 1, 1, 0), {});
      }
    }
    ++axis;
  }
  result.begin = IntegerVector(begin, type);
  result.end = IntegerVector(end, type);
  return result;
}

absl::StatusOr<Values> LowerIndexing(Tracer& tracer, const tf::Node& node, const Indexing& indexing,
                                     Values inputs) {
  inputs[1] = indexing.begin;
  inputs[2] = indexing.end;
  if (indexing.indices.empty()) return tracer.RunKernel(node.def(), inputs);
  const xla::XlaOp zero = xla::ZerosLike(indexing.indices.begin()->second);
  std::vector<xla::XlaOp> start(indexing.sizes.size(), zero);
  bool is_empty = false;
  for (const auto& [axis, index] : indexing.indices) {
    start[axis] = xla::Select(xla::Lt(index, zero),
                              index + xla::ScalarLike(index, indexing.sizes[axis]), index);
    is_empty |= indexing.sizes[axis] == 0;
  }
  if (!IsGradient(node)) {
    if (is_empty) return absl::InvalidArgumentError("The index is out of bounds of an empty axis");
    inputs[0] = MakeValue(xla::DynamicSlice(tracer.AsOp(inputs[0]), start, indexing.part_sizes),
                          inputs[0].dtype());
    return tracer.RunKernel(node.def(), inputs);
  }
  inputs[0] = IntegerVector(indexing.part_sizes, inputs[0].dtype());
  TF_ASSIGN_OR_RETURN(const Values outputs, tracer.RunKernel(node.def(), inputs));
  const xla::XlaOp part = tracer.AsOp(outputs[0]);
  const xla::XlaOp zeros = xla::Broadcast(xla::ScalarLike(part, 0), indexing.sizes);
  return Values{MakeValue(is_empty ? zeros : xla::DynamicUpdateSlice(zeros, part, start),
                          outputs[0].dtype())};
}

}  // namespace sluice::jit
