// Ops that rearrange elements. Most are only views; the rest copy views into a new buffer.

#include <algorithm>
#include <vector>

#include "cc/runtime/math/steps/lowering.h"
#include "cc/runtime/math/steps/windows.h"

namespace sluice::math {
namespace {

using N = const Operands&;

// Fills all of `whole` except the box that `inner`, a view with the same axes, covers.
void FillAround(N n, View whole, View inner, const View& filler) {
  if (!whole.is_dense()) {
    whole = whole.Transposed();
    inner = inner.Transposed();
  }
  View rest = whole;
  int64_t offset = inner.offset;
  for (int axis = 0; axis < whole.rank; ++axis) {
    const int64_t start = offset / whole.strides[axis], end = start + inner.dims[axis];
    offset %= whole.strides[axis];
    if (start > 0) n.builder.Copy(rest.Sliced(axis, 0, start), filler);
    if (end < whole.dims[axis])
      n.builder.Copy(rest.Sliced(axis, end, whole.dims[axis] - end), filler);
    rest = rest.Sliced(axis, start, inner.dims[axis]);
  }
}

// Joins `count` views that `piece` gives along an axis.
template <class Piece>
View Joined(N n, int count, int axis, Piece piece) {
  View shape = piece(0);
  if (count == 1) return shape;
  for (int i = 1; i < count; ++i) {
    View next = piece(i);
    shape.dims[axis] = next.dims[axis] += shape.dims[axis];
    Require(next.shape() == shape.shape());
  }
  const View result = axis == shape.rank - 1 ? n.builder.AllocateForSpeed(shape.type, shape.shape())
                                             : n.builder.Allocate(shape.type, shape.shape());
  for (int64_t i = 0, start = 0; i < count; ++i) {
    const View next = piece(i);
    n.builder.Copy(result.Sliced(axis, start, next.dims[axis]), next);
    start += next.dims[axis];
  }
  return result;
}

void Concat(N n) {
  const int count = n.input_count() - 1;
  n.out() = Joined(n, count, n.in(0).Axis(n.number(count)), [&](int i) { return n.in(i); });
}

Lowering Pack(const Node& node) {
  return [wanted = node.int_attr("axis")](N n) {
    const int axis = n.in(0).WithNewAxis(0).Axis(wanted);
    n.out() = Joined(n, n.input_count(), axis, [&](int i) { return n.in(i).WithNewAxis(axis); });
  };
}

Lowering Unpack(const Node& node) {
  return [wanted = node.int_attr("axis")](N n) {
    const int axis = n.in(0).Axis(wanted);
    Require(n.in(0).dims[axis] == n.output_count());
    for (int i = 0; i < n.output_count(); ++i) n.out(i) = n.in(0).At(axis, i);
  };
}

void Split(N n) {
  const View& x = n.in(1);
  const int axis = x.Axis(n.number(0));
  const int64_t length = x.dims[axis] / n.output_count();
  Require(length * n.output_count() == x.dims[axis]);
  for (int i = 0; i < n.output_count(); ++i) n.out(i) = x.Sliced(axis, i * length, length);
}

void SplitUnevenly(N n) {
  const View& x = n.in(0);
  const int axis = x.Axis(n.number(2));
  const Dims lengths = n.list(1);
  Require(lengths.size() == n.output_count() &&
          std::count(lengths.begin(), lengths.end(), -1) <= 1);
  int64_t rest = x.dims[axis], start = 0;
  for (int64_t length : lengths) {
    Require(-1 <= length && length <= rest);
    rest -= std::max<int64_t>(length, 0);
  }
  for (int i = 0; i < n.output_count(); start += n.out(i++).dims[axis]) {
    n.out(i) = x.Sliced(axis, start, lengths[i] == -1 ? rest : lengths[i]);
  }
  Require(start == x.dims[axis]);
}

void Reshape(N n) {
  Dims dims = n.list(1);
  if (const auto free = std::find(dims.begin(), dims.end(), -1); free != dims.end()) {
    *free = 1;
    *free = n.in(0).size() / View::Dense(n.in(0).type, dims, 0).size();
  }
  n.out() = n.builder.Reshape(n.in(0), dims);
}

void ExpandDims(N n) {
  const Value& axis = n.parameter(1);
  Require(axis.size() == 1);
  n.out() = n.in(0).WithNewAxis(n.in(0).WithNewAxis(0).Axis(axis.index()));
}

Lowering Squeeze(const Node& node) {
  return [wanted = node.int_list_attr("squeeze_dims")](N n) {
    View x = n.in(0);
    unsigned axes = 0;
    for (int64_t axis : wanted) {
      Require(x.dims[x.Axis(axis)] == 1);
      axes |= 1u << x.Axis(axis);
    }
    for (int axis = x.rank - 1; axis >= 0; --axis) {
      if (wanted.empty() ? x.dims[axis] == 1 : axes >> axis & 1) x = x.At(axis, 0);
    }
    n.out() = x;
  };
}

void Transpose(N n) {
  const View& x = n.in(0);
  const Dims order = n.list(1);
  Require(order.size() == x.rank);
  View result = x;
  for (int axis = 0; axis < x.rank; ++axis) {
    Require(order[axis] == x.Axis(order[axis]) &&
            std::count(order.begin(), order.end(), order[axis]) == 1);
    result.dims[axis] = x.dims[order[axis]];
    result.strides[axis] = x.strides[order[axis]];
  }
  n.out() = result;
}

void Reverse(N n) {
  View x = n.in(0);
  unsigned seen = 0;
  for (int64_t wanted : n.list(1)) {
    const int axis = x.Axis(wanted);
    Require((seen >> axis & 1) == 0);
    seen |= 1u << axis;
    x = x.Sliced(axis, x.dims[axis] - 1, x.dims[axis], -1);
  }
  n.out() = x;
}

void Tile(N n) {
  View x = n.in(0);
  const Dims multiples = n.list(1);
  Require(multiples.size() == x.rank);
  for (int axis = x.rank - 1; axis >= 0; --axis) {
    if (multiples[axis] == 1) continue;
    const View repeated = x.WithNewAxis(axis, multiples[axis]);
    x.dims[axis] *= multiples[axis];
    x = n.builder.Reshape(repeated, x.shape());
  }
  n.out() = x;
}

void Roll(N n) {
  const int rank = n.parameter(1).rank() > 0;
  const Dims shifts = Integers(n.parameter(1), rank), axes = Integers(n.parameter(2), rank);
  View x = n.in(0);
  Require(shifts.size() == axes.size() && x.rank > 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = x.Axis(axes[i]);
    const int64_t dim = x.dims[axis], shift = (shifts[i] % dim + dim) % dim;
    if (shift == 0) continue;
    const View pieces[] = {x.Sliced(axis, dim - shift, shift), x.Sliced(axis, 0, dim - shift)};
    x = Joined(n, 2, axis, [&](int piece) { return pieces[piece]; });
  }
  n.out() = x;
}

void Pad(N n) {
  const View& x = n.in(0);
  const Dims margins = Integers(n.parameter(1), 2);
  const View filler = n.input_count() == 3 ? n.in(2) : n.Like(0);
  Require(n.parameter(1).dim(0) == x.rank && n.parameter(1).dim(1) == 2 && filler.rank == 0);
  n.out() = Padded(n, x, margins, filler);
}

void Slice(N n) {
  n.out() = Window(n.in(0), n.parameter(1), n.parameter(2));
  Require(n.out().size() > 0);
}

Lowering StridedSlice(const Node& node) {
  return [masks = SliceMasks(node)](N n) {
    n.out() = StridedWindow(n.in(0), masks, n.parameter(1), n.parameter(2), n.parameter(3));
    Require(n.out().size() > 0);
  };
}

// The gradients of a stencil's slices put one tensor at several places in zeros. All of them are
// windows on one copy with a wider border. Gives nothing unless that border is thin.
std::optional<View> WindowOnBordered(N n, const View& whole, const View& box, const View& inner) {
  Dims margins, dims;
  for (int axis = 0; axis < whole.rank; ++axis) {
    const int64_t margin = whole.dims[axis] - box.dims[axis];
    if (8 * margin > whole.dims[axis]) return std::nullopt;
    margins.insert(margins.end(), 2, margin);
    dims.push_back(whole.dims[axis] + margin);
  }
  if (whole.rank < 2 || box.size() == whole.size() || whole.dims[whole.rank - 1] < 16)
    return std::nullopt;
  const View source = n.builder.Reshape(inner, box.shape());
  View window = n.builder.Once(
      source, dims, [&] { return Padded(n, source, margins, n.builder.Scalar(inner.type, 0)); });
  for (int axis = 0; axis < whole.rank; ++axis) {
    const int64_t start = box.offset / whole.strides[axis] % whole.dims[axis];
    window = window.Sliced(axis, margins[2 * axis] - start, whole.dims[axis]);
  }
  return window;
}

Lowering StridedSliceGradient(const Node& node) {
  // Gaps between the selected elements cannot be filled as a box.
  const Value* steps = node.inputs[3]->constant;
  if (steps == nullptr) return nullptr;
  for (int64_t i = 0; i < steps->size(); ++i) {
    if (steps->index(i) != 1) return nullptr;
  }
  return [masks = SliceMasks(node)](N n) {
    const View& gradient = n.in(4);
    View box;
    const auto window_on = [&](const View& whole) {
      return StridedWindow(whole, masks, n.parameter(1), n.parameter(2), n.parameter(3), &box);
    };
    const View outline = View::Dense(gradient.type, n.list(0), -1);
    Require(window_on(outline).shape() == gradient.shape());
    if (const std::optional<View> window = WindowOnBordered(n, outline, box, gradient)) {
      n.out() = *window;
      return;
    }
    n.out() = n.builder.AllocateForSpeed(gradient.type, outline.shape());
    n.builder.Copy(window_on(n.out()), gradient);
    FillAround(n, n.out(), box, n.builder.Scalar(gradient.type, 0));
  };
}

// Covers the axis that follows the batch axes, as in `take_along_axis`.
void GatherInBatches(N n, int batch_rank) {
  const View &table = n.in(0), &indices = n.in(1);
  Require(batch_rank <= indices.rank && table.Axis(n.number(2)) == batch_rank &&
          table.size() <= INT32_MAX &&
          table.shape().first(batch_rank) == indices.shape().first(batch_rank));
  const int64_t batches = View::Dense(table.type, table.shape().first(batch_rank), -1).size();
  const int64_t length = table.dims[batch_rank];
  // Looking the indices up checks their range.
  const View within = n.builder.Gather(n.builder.Iota(Type::kInt32, length), indices, 0);
  const View starts = n.Map(
      Op::kMul, {n.builder.Iota(Type::kInt32, batches), n.builder.Scalar(Type::kInt32, length)});
  const View places =
      n.Map(Op::kAdd,
            {n.builder.Reshape(within, {batches, within.size() / batches}), starts.WithNewAxis(1)});
  Dims rows(table.dims + batch_rank, table.dims + table.rank);
  rows[0] *= batches;
  n.out() = n.builder.Gather(n.builder.Reshape(table, rows),
                             n.builder.Reshape(places, indices.shape()), 0);
}

Lowering Gather(const Node& node) {
  if (const int64_t batch_rank = node.int_attr("batch_dims"); batch_rank != 0) {
    const Value* axis = node.inputs[2]->constant;
    if (batch_rank < 0 || axis == nullptr || axis->rank() != 0 ||
        axis->index() + (axis->index() < 0 ? node.inputs[0]->rank_hint : 0) != batch_rank) {
      return nullptr;
    }
    return [batch_rank](N n) { GatherInBatches(n, batch_rank); };
  }
  return [](N n) { n.out() = n.builder.Gather(n.in(0), n.in(1), n.in(0).Axis(n.number(2))); };
}

Lowering OneHot(const Node& node) {
  return [wanted = node.int_attr("axis")](N n) {
    const View& indices = n.in(0);
    Require(n.in(2).rank == 0 && n.in(3).rank == 0 && -1 <= wanted && wanted <= indices.rank);
    const int axis = wanted == -1 ? indices.rank : wanted;
    View classes = n.builder.Iota(indices.type, n.number(1));
    while (classes.rank <= indices.rank - axis) classes = classes.WithNewAxis(1);
    const View is_hot = n.Map(Op::kEqual, {indices.WithNewAxis(axis), classes});
    n.out() = n.Map(Op::kSelect, {is_hot, n.in(2), n.in(3)});
  };
}

// For each element of a matrix, how far right of the diagonal it lies.
View DiagonalNumbers(N n, int64_t rows, int64_t cols) {
  return n.Map(Op::kSub, {n.builder.Iota(Type::kInt32, cols),
                          n.builder.Iota(Type::kInt32, rows).WithNewAxis(1)});
}

// Puts `diagonal`, which has an element for each row of `rest`, on the main diagonal.
View WithDiagonal(N n, const View& diagonal, const View& rest) {
  const int64_t side = diagonal.dims[diagonal.Axis(-1)];
  const View numbers = n.builder.Iota(Type::kInt32, side);
  const View is_diagonal = n.Map(Op::kEqual, {numbers, numbers.WithNewAxis(1)});
  return n.Map(Op::kSelect, {is_diagonal, diagonal.WithNewAxis(diagonal.rank), rest});
}

// Covers the main diagonal, which input `offset` must name.
Rule OnMainDiagonal(Lowering lowering, int offset, unsigned parameters) {
  const auto prepare = [=](const Node& node) {
    const Value* named = node.inputs[offset]->constant;
    return named != nullptr && named->rank() == 0 && named->index() == 0 ? lowering : nullptr;
  };
  return {Types::kNumber, prepare, parameters};
}

void DiagonalOf(N n) {
  const View& x = n.in(0);
  const int rows = x.Axis(-2), cols = x.Axis(-1);
  Require(n.in(2).rank == 0);
  n.out() = x.At(cols, 0);
  n.out().dims[rows] = std::min(x.dims[rows], x.dims[cols]);
  n.out().strides[rows] += x.strides[cols];
  // Later steps take a view's strides to describe a box.
  n.out() = n.builder.Dense(n.out());
}

void DiagonalMatrix(N n) {
  const int64_t side = n.in(0).dims[n.in(0).Axis(-1)];
  for (int i : {2, 3}) Require(n.number(i) == -1 || n.number(i) == side);
  Require(n.in(4).rank == 0);
  n.out() = WithDiagonal(n, n.in(0), n.in(4));
}

void SetDiagonal(N n) {
  const View &x = n.in(0), &diagonal = n.in(1);
  Require(diagonal.WithNewAxis(diagonal.rank, diagonal.dims[diagonal.Axis(-1)]).shape() ==
          x.shape());
  n.out() = WithDiagonal(n, diagonal, x);
}

void Band(N n) {
  const View& x = n.in(0);
  const int64_t rows = x.dims[x.Axis(-2)], cols = x.dims[x.Axis(-1)];
  const int64_t below = n.number(1), above = n.number(2);
  Require(below <= rows && above <= cols);
  const View numbers = DiagonalNumbers(n, rows, cols);
  const auto limit = [&](int64_t value) { return n.builder.Scalar(Type::kInt32, value); };
  const View is_inside =
      n.Map(Op::kAnd, {n.Map(Op::kLessEqual, {limit(below < 0 ? -rows : -below), numbers}),
                       n.Map(Op::kLessEqual, {numbers, limit(above < 0 ? cols : above)})});
  n.out() = n.Map(Op::kSelect, {is_inside, x, n.Like(0)});
}

void Fill(N n) {
  Require(n.in(1).rank == 0);
  n.out() = n.in(1).BroadcastTo(n.list(0));
}

}  // namespace

View Padded(N n, const View& x, Sizes margins, const View& filler) {
  Dims dims(x.dims, x.dims + x.rank);
  for (size_t i = 0; i < margins.size(); ++i) {
    Require(0 <= margins[i] && margins[i] <= INT32_MAX);
    dims[i / 2] += margins[i];
  }
  const View whole = n.builder.Allocate(x.type, dims);
  View inner = whole;
  for (int axis = 0; axis < x.rank; ++axis)
    inner = inner.Sliced(axis, margins[2 * axis], x.dims[axis]);
  FillAround(n, whole, inner, filler);
  n.builder.Copy(inner, x);
  return whole;
}

void AddMovementRules(Rules& rules) {
  constexpr Types kAny = Types::kAny;
  rules.AddPlain({"ConcatV2"}, kAny, Concat, kLastInput);
  rules.Add({"Pack"}, {kAny, Pack});
  rules.Add({"Unpack"}, {kAny, Unpack});
  rules.AddPlain({"Split"}, kAny, Split, 0b1);
  rules.AddPlain({"SplitV"}, kAny, SplitUnevenly, 0b110);
  rules.AddPlain({"Reshape"}, kAny, Reshape, 0b10);
  rules.AddPlain({"ExpandDims"}, kAny, ExpandDims, 0b10);
  rules.Add({"Squeeze"}, {kAny, Squeeze});
  rules.AddPlain({"Transpose"}, kAny, Transpose, 0b10);
  rules.AddPlain({"ReverseV2"}, kAny, Reverse, 0b10);
  rules.AddPlain({"Tile"}, kAny, Tile, 0b10);
  rules.AddPlain({"Roll"}, kAny, Roll, 0b110);
  rules.AddPlain({"Pad", "PadV2"}, kAny, Pad, 0b10);
  rules.Add({"StridedSlice"}, {kAny, StridedSlice, 0b1110});
  rules.Add({"StridedSliceGrad"}, {kAny, StridedSliceGradient, 0b1111});
  rules.Add({"GatherV2"}, {kAny, Gather, 0b100});
  rules.Add({"OneHot"}, {Types::kInteger, OneHot, 0b10});
  rules.Add({"MatrixDiagPartV3"}, OnMainDiagonal(DiagonalOf, 1, 0b10));
  rules.Add({"MatrixDiagV3"}, OnMainDiagonal(DiagonalMatrix, 1, 0b1110));
  rules.Add({"MatrixSetDiagV3"}, OnMainDiagonal(SetDiagonal, 2, 0b100));
  rules.AddPlain({"MatrixBandPart"}, Types::kNumber, Band, 0b110);
  rules.AddPlain({"Fill"}, kAny, Fill, 0b1);
  rules.AddPlain({"Slice"}, kAny, Slice, 0b110);
  rules.AddPlain(
      {"BroadcastTo"}, kAny, [](N n) { n.out() = n.in(0).BroadcastTo(n.list(1)); }, 0b10);
  rules.AddPlain({"ZerosLike"}, kAny,
                 [](N n) { n.out() = n.Like(0).BroadcastTo(n.in(0).shape()); });
  rules.AddPlain({"OnesLike"}, kAny, [](N n) { n.out() = n.Like(1).BroadcastTo(n.in(0).shape()); });
}

}  // namespace sluice::math
