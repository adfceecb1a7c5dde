// The builder's matrix products: which kernel, which layout for B, and which way to share the work.

#include <algorithm>
#include <cstdint>

#include "cc/runtime/math/builder.h"

namespace sluice::math {
namespace {

constexpr int64_t kKilobyte = 1024;
// An operand up to this size stays in the first-level cache however it is laid out.
constexpr int64_t kTinyBytes = 24 * kKilobyte;
// Every core can keep its own copy of a matrix up to this size.
constexpr int64_t kCoreBytes = 320 * kKilobyte;
// The most memory that a repacked copy of B may take, if it is made for one product or for a loop.
constexpr int64_t kMaxPackedBytes = 1024 * kKilobyte;
constexpr int64_t kMaxInvariantPackedBytes = 16 * kMaxPackedBytes;
// Deeper panels outgrow the second-level cache, unless each is used by a single tile.
constexpr int64_t kMaxPanelDepth = 1536;
constexpr int64_t kTileRows = 6;

// The shape and strides of the last two axes.
struct Matrix {
  explicit Matrix(const View& view)
      : rows(view.dims[view.rank - 2]),
        cols(view.dims[view.rank - 1]),
        stride(view.strides[view.rank - 2]),
        step(cols == 1 ? 1 : view.strides[view.rank - 1]),
        bytes(rows * cols * BytesOf(view.type)) {}

  bool has_dense_rows() const { return step == 1; }
  bool has_dense_cols() const { return rows == 1 || stride == 1; }

  const int64_t rows, cols, stride, step, bytes;
};

int64_t PanelWidth(Type type) { return Kernels().panel_bytes / BytesOf(type); }

}  // namespace

// Copies a matrix into [panel, row, column] order, so that a tile reads it front to back.
View Builder::PackPanels(const View& b) {
  const int64_t depth = b.dims[0], width = PanelWidth(b.type);
  const int64_t whole = b.dims[1] / width, rest = b.dims[1] % width;
  for (const auto& [source, copy] : packed_) {
    if (source == b) return copy;
  }
  const View panels = Allocate(b.type, {whole + (rest > 0), depth, width});
  Copy(panels.Sliced(0, 0, whole),
       b.Sliced(1, 0, whole * width).Reshaped({depth, whole, width})->Swapped(0, 1));
  if (rest > 0) Copy(panels.At(0, whole).Sliced(1, 0, rest), b.Sliced(1, whole * width, rest));
  packed_.emplace_back(b, panels);
  return panels;
}

View Builder::OrientedProduct(View a, View b) {
  const Type type = a.type;
  const int batch_rank = a.rank - 2;
  const int64_t element = BytesOf(type), width = PanelWidth(type);
  const Matrix right(b);
  const int64_t m = Matrix(a).rows, k = right.rows, n = right.cols;
  const bool is_kept = IsInvariant(b);
  const bool by_rows = m == 1 && n > width && right.has_dense_rows() &&
                       (right.bytes > (is_kept ? kCoreBytes : 4 * kTinyBytes) || batch_rank > 0);
  if (const int parts = std::min<int64_t>(recipe_.threads, right.bytes / (kCoreBytes / 2));
      by_rows && batch_rank == 0 && parts > 1 && k % parts == 0) {
    // Each core gets whole rows of B, the same ones as in a product with B's transpose.
    const View partial =
        OrientedProduct(*a.Reshaped({parts, 1, k / parts}), *b.Reshaped({parts, k / parts, n}));
    return Reduce(Op::kAdd, partial, 0b1).At(0, 0);
  }
  View result = a;
  result.dims[batch_rank + 1] = n;
  result = Allocate(type, result.shape());

  const bool by_dots = right.has_dense_cols() && k * element >= Kernels().vector_bytes &&
                       (n == 1 || (!right.has_dense_rows() &&
                                   (is_kept ? m == 1 && right.bytes > kCoreBytes && k >= 256
                                            : m <= 2 || (m <= 4 && k >= 256))));
  const bool has_one_tile = m <= kTileRows;
  const bool can_pack = right.bytes <= (is_kept ? kMaxInvariantPackedBytes : kMaxPackedBytes);
  const bool needs_packing = !right.has_dense_rows() || (n > width && right.bytes > kTinyBytes &&
                                                         (is_kept || m > 2 * kTileRows));
  const bool a_is_slow = !Matrix(a).has_dense_rows() && Matrix(a).bytes > 2 * kTinyBytes;
  const bool by_blocks =
      !by_dots && !by_rows &&
      ((needs_packing && !can_pack && !(has_one_tile && right.has_dense_rows())) ||
       (!has_one_tile && (k > kMaxPanelDepth || a_is_slow)));

  Call call = {nullptr, n, m};
  call.depth = k;
  call.step[0] = width * element;
  int64_t column_advance = right.step * element;
  if (by_dots) {
    if (!Matrix(a).has_dense_rows()) a = Compact(a);
    call.kernel = Kernels().dot_rows(type);
  } else if (by_rows) {
    call.kernel = Kernels().add_rows(type);
  } else {
    if (!by_blocks && needs_packing && can_pack) {
      if (batch_rank == 0 && n > width) {
        const View panels = PackPanels(b);
        b = panels.At(0, 0);
        call.step[0] = panels.strides[0] * element;
        column_advance = k * element;
      } else if (!right.has_dense_rows()) {
        b = Compact(b);
        column_advance = element;
      }
    }
    call.kernel = Kernels().product(type, m, n, by_blocks);
  }
  call.stride[0] = n * element;
  call.stride[1] = Matrix(a).stride * element;
  call.step[1] = Matrix(a).step * element;
  call.step[2] = Matrix(b).step * element;
  call.stride[2] = Matrix(b).stride * element;

  View operands[] = {result, a, b};
  // A tile does two multiplications a cycle, and waits for B if it has few rows.
  const float vectors =
      static_cast<float>(result.size() / m) * k * element / Kernels().vector_bytes;
  Task& task =
      Emit(call, absl::MakeSpan(operands), batch_rank, 0.14f * vectors * std::max<int64_t>(m, 3));
  if (result.size() > m * n) return result;
  if (!by_dots && !by_rows) usage_[result.buffer].product = recipe_.tasks.size() - 1;

  // Sharing by rows lets the product join the elementwise work around it. Sharing by columns leaves
  // each core with only its part of B to keep in cache.
  const int64_t granule = by_dots ? 16 : width;
  const bool has_many_rows = by_blocks
                                 ? m > n
                                 : m >= kTileRows * recipe_.threads &&
                                       (right.bytes <= kCoreBytes || m >= 16 * recipe_.threads);
  if (has_many_rows || n <= granule) {
    task.shortest = by_blocks ? 128 * kTileRows : 8 * kTileRows;
    task.operands[2].advance = 0;
    task.bytes = std::max(result.bytes(), a.bytes());
    // A kernel for exactly one tile cannot be cut.
    if (has_one_tile) task.granule = m;
  } else {
    task.axis = &Call::cols;
    task.granule = granule;
    task.shortest = n;
    task.operands[0].advance = element;
    task.operands[1].advance = 0;
    task.operands[2].advance = column_advance;
  }
  return result;
}

bool Builder::AddInProduct(const Elementwise& sum, int side, Task& place) {
  const View &result = sum.operands[0], &value = sum.operands[side];
  const int index = usage_[value.buffer].product;
  if (index < 0 || !IsPrivate(value, result)) return false;
  Task& product = recipe_.tasks[index];
  const std::optional<View> addend =
      sum.operands[3 - side].Reshaped({product.call.rows, product.call.cols});
  if (!addend || addend->strides[1] != 1) return false;

  // The product moves to where the sum was, since the addend may not be ready before then.
  place = product;
  product.arity = 0;
  const int64_t element = BytesOf(result.type);
  place.arity = 4;
  place.call.stride[3] = addend->strides[0] * element;
  place.operands[0].buffer = result.buffer;
  place.operands[3] = {addend->buffer, addend->offset * element,
                       place.axis == &Call::rows ? place.call.stride[3] : element,
                       addend->is_dense() && addend->offset == 0};
  usage_[result.buffer].writer = -1;
  return true;
}

View Builder::Product(View a, View b) {
  Require(IsReal(a.type) && a.type == b.type && a.rank >= 2 && b.rank >= 2);
  const int64_t m = Matrix(a).rows, k = Matrix(a).cols, n = Matrix(b).cols;
  Require(Matrix(b).rows == k);

  View batches[] = {a, b};
  for (View& batch : batches) batch.rank -= 2;
  const bool shares_b = batches[1].size() == 1;
  BroadcastTogether(absl::MakeSpan(batches));
  const View shape = batches[0].WithNewAxis(batches[0].rank, m).WithNewAxis(batches[0].rank + 1, n);
  if (shares_b) {
    a = Reshape(a, {a.size() / k, k});
    b = Reshape(b, {k, n});
  } else {
    const auto extend = [&](View& matrices) {
      View wanted = shape;
      std::copy_n(matrices.dims + matrices.rank - 2, 2, wanted.dims + wanted.rank - 2);
      matrices = matrices.BroadcastTo(wanted.shape());
    };
    extend(a);
    extend(b);
  }
  // A narrow result would leave most of each vector idle, so compute its transpose.
  const Matrix left(a);
  const int64_t lanes = Kernels().vector_bytes / BytesOf(a.type);
  const bool is_direct = IsInvariant(a) || left.has_dense_cols() || k >= 2 * lanes;
  const bool turns =
      is_direct && left.rows > n && (n == 1 || (4 * n <= lanes && left.rows >= 2 * lanes));
  const View result =
      turns ? OrientedProduct(b.Transposed(), a.Transposed()).Transposed() : OrientedProduct(a, b);
  return Reshape(result, shape.shape());
}

}  // namespace sluice::math
