// The builder's reductions. Each is made of folds over the middle axis of three.

#include <algorithm>
#include <cstdint>
#include <limits>

#include "cc/runtime/math/builder.h"

namespace sluice::math {
namespace {

// A long fold is cut into chunks of about this many elements, which can share a pass with the steps
// that produce them, run on several threads, and lose less to rounding.
constexpr int64_t kChunkElements = 1024;
constexpr int64_t kFewestChunks = 8;

int64_t SizeOf(const View& view, int first_axis, int end_axis) {
  int64_t size = 1;
  for (int axis = first_axis; axis < end_axis; ++axis) size *= view.dims[axis];
  return size;
}

int64_t ChunkLength(int64_t inner) { return std::max<int64_t>(kChunkElements / inner, 32); }

}  // namespace

View Builder::Fold(Kernel of_rows, Kernel of_cols, Type type, const View& value) {
  const View result = Allocate(type, {value.dims[0], 1, value.dims[2]});
  const int64_t element = BytesOf(value.type);
  float nanoseconds = 0.7f * value.bytes() / Kernels().vector_bytes;
  View operands[] = {result, value};
  // A transposed matrix is folded the other way instead of being copied.
  if (value.dims[2] == 1 && value.dims[0] > 1 && value.strides[0] == 1 && value.strides[1] != 1) {
    for (View& operand : operands) operand = operand.Swapped(0, 2);
  }
  const View& source = operands[1] = WithUnitStride(operands[1]);
  const int64_t outer = source.dims[0], length = source.dims[1], inner = source.dims[2];
  if (inner == 1) {
    Call call = {of_rows, length, outer};
    call.stride[0] = BytesOf(type);
    call.stride[1] = source.strides[0] * element;
    Emit(call, absl::MakeSpan(operands), 0, nanoseconds + 1.5f * outer);
    return result;
  }
  Call call = {of_cols, inner, length};
  call.stride[1] = source.strides[1] * element;
  Task& task = Emit(call, absl::MakeSpan(operands), 1, nanoseconds);
  if (outer == 1) {
    task.axis = &Call::cols;
    task.shortest = 16 * Kernels().vector_bytes / element;
    task.operands[0].advance = BytesOf(type);
    task.operands[1].advance = element;
  }
  return result;
}

View Builder::FoldInTwoSteps(Op op, const View& value, int64_t natural_chunk) {
  const Kernel of_rows = Kernels().reduce_rows(op, value.type);
  const Kernel of_cols = Kernels().reduce_cols(op, value.type);
  const auto fold = [&](const View& part) { return Fold(of_rows, of_cols, value.type, part); };
  const int64_t length = value.dims[1], inner = value.dims[2], ideal = ChunkLength(inner);
  if (value.dims[0] > 1 || length < kFewestChunks * ideal) return fold(value);

  // Only chunks that leave no remainder line up with the producer's slices.
  int64_t chunk = ideal;
  for (int64_t candidate : {natural_chunk, ideal, ideal * 1000 / 1024, ideal / 2, ideal / 4}) {
    if (ideal / 8 <= candidate && candidate <= 4 * ideal && length % candidate == 0) {
      chunk = candidate;
      break;
    }
  }
  const int64_t chunks = length / chunk, rest = length % chunk;
  const View partial = fold(Reshape(value.Sliced(1, 0, length - rest), {chunks, chunk, inner}));
  const View total = FoldInTwoSteps(op, partial.Swapped(0, 1), 0);
  if (rest == 0) return total;
  const Op combine = value.type != Type::kBool ? op : op == Op::kMax ? Op::kOr : Op::kAnd;
  return Map(combine, {total, fold(value.Sliced(1, length - rest, rest))});
}

std::optional<View> Builder::SumAsProduct(const View& value) {
  const int writer = usage_[value.buffer].writer;
  const int64_t outer = value.dims[0], length = value.dims[1], inner = value.dims[2];
  // Longer sums would lose more to rounding in a product.
  if (writer < 0 || steps_[writer].op != Op::kMul || !IsReal(value.type) || !value.is_dense() ||
      value.bytes() != recipe_.buffers[value.buffer].bytes || length > 4 * kChunkElements ||
      (inner == 1 ? length < 32 || outer < 16 : length < 8 || inner < 16)) {
    return std::nullopt;
  }
  for (int side : {1, 2}) {
    std::optional<View> matrix = steps_[writer].operands[side].Reshaped(value.shape());
    const std::optional<View> vector = steps_[writer].operands[3 - side].Reshaped(value.shape());
    if (!matrix || !vector || matrix->inner_stride() != 1) continue;
    if (inner == 1 && vector->strides[0] == 0 && vector->strides[1] == 1) {
      return Product(matrix->At(2, 0), vector->At(0, 0)).WithNewAxis(2);
    }
    if (inner > 1 && vector->strides[2] == 0 && vector->strides[1] != 0) {
      if (matrix->strides[0] == 0) matrix = matrix->Sliced(0, 0, 1);
      return Product(vector->Sliced(2, 0, 1).Transposed(), *matrix);
    }
  }
  return std::nullopt;
}

View Builder::Reduce(Op op, const View& value, unsigned axes) {
  if (value.is_transposed()) {
    const int row_axis = value.rank - 2;
    const unsigned differ = (axes >> row_axis ^ axes >> (row_axis + 1)) & 1;
    return Reduce(op, value.Transposed(), axes ^ (differ * 0b11 << row_axis)).Transposed();
  }
  View result = value;
  const auto folds = [&](int axis) { return (axes >> axis & 1) != 0; };
  for (int end = value.rank; end > 0; --end) {
    if (!folds(end - 1) || result.dims[end - 1] == 1) continue;
    int first = end - 1;
    while (first > 0 && (folds(first - 1) || result.dims[first - 1] == 1)) --first;
    const View parts = Reshape(result, {SizeOf(result, 0, first), SizeOf(result, first, end),
                                        SizeOf(result, end, result.rank)});
    const std::optional<View> product = op == Op::kAdd ? SumAsProduct(parts) : std::nullopt;
    const View folded = product ? *product : FoldInTwoSteps(op, parts, result.dims[end - 1]);
    std::fill(result.dims + first, result.dims + end, 1);
    result = Reshape(folded, result.shape());
  }
  return result;
}

View Builder::Locate(Op op, const View& value, int axis) {
  Require(value.dims[axis] <= std::numeric_limits<int32_t>::max() / 2);
  const View shape = value.At(axis, 0);
  if (value.dims[axis] == 1) return Scalar(Type::kInt32, 0).BroadcastTo(shape.shape());
  const View parts = Reshape(
      value, {SizeOf(value, 0, axis), value.dims[axis], SizeOf(value, axis + 1, value.rank)});
  const View positions = Fold(Kernels().locate_in_rows(op, value.type),
                              Kernels().locate_in_cols(op, value.type), Type::kInt32, parts);
  return Reshape(positions, shape.shape());
}

}  // namespace sluice::math
