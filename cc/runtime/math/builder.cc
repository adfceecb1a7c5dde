// Buffers, elementwise steps and copies. Reductions and products have files of their own.

#include "cc/runtime/math/builder.h"

#include <algorithm>
#include <cstring>
#include <optional>

namespace sluice::math {
namespace {

constexpr int64_t kFirstCacheBytes = 32 << 10;

// Runs `inner` once for each row.
void Repeat(const Call& call) {
  Call inner = *call.inner;
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int i = 0; i < kMaxOperands; ++i) inner.data[i] = call.data[i] + row * call.stride[i];
    inner.kernel(inner);
  }
}

bool IsComparison(Op op) { return Op::kLess <= op && op <= Op::kNotEqual; }

// Beyond the time that loads and stores take.
float NanosecondsPerVector(Op op) {
  if (op == Op::kPow || op == Op::kFloorDiv || op == Op::kFloorMod) return 20;
  if (op == Op::kExp || op == Op::kTanh || op == Op::kSigmoid) return 1.5;
  if (Op::kExp <= op && op <= Op::kErf) return 7;
  return op == Op::kDiv || op == Op::kSqrt || op == Op::kRsqrt ? 1 : 0;
}

// Such as a list of points in space.
bool IsNarrow(Sizes shape) {
  return shape.size() >= 2 && shape.back() > 1 && shape.back() <= 4 &&
         shape[shape.size() - 2] >= 24;
}

// Whether a map over operands of one shape is better run, and its result stored, column by column.
bool PrefersTranspose(absl::Span<const View> operands) {
  const int rank = operands[0].rank;
  if (rank < 2 || operands[0].dims[rank - 1] == 1 || operands[0].dims[rank - 2] == 1) return false;
  bool suits_rows = true, suits_cols = true, has_gaps = false;
  for (const View& operand : operands) {
    const int64_t stride = operand.strides[rank - 2], step = operand.strides[rank - 1];
    suits_rows &= step == 0 || step == 1;
    suits_cols &= stride == 0 || stride == 1;
    has_gaps |= stride != step * operand.dims[rank - 1];
  }
  if (IsNarrow(operands[0].shape())) return has_gaps;
  // As for the differences between all pairs of points, where turning the operands costs little.
  const auto is_repeated = [](const View& operand) {
    int64_t repeats = 1;
    for (int axis = 0; axis < operand.rank; ++axis) {
      if (operand.strides[axis] == 0) repeats *= operand.dims[axis];
    }
    return repeats >= 8;
  };
  const int64_t rows = operands[0].dims[rank - 2], cols = operands[0].dims[rank - 1];
  if (rank > 2 && cols <= 12 && rows >= 2 * cols && rows >= 16 &&
      std::all_of(operands.begin(), operands.end(), is_repeated)) {
    return true;
  }
  return suits_cols && !suits_rows && operands[0].dims[rank - 2] > 4;
}

// The operation that does `first` and then `second`, of which that result is operand `side`.
std::optional<Op> Chain(Op first, Op second, int side) {
  const auto is_basic = [](Op op) { return Op::kAdd <= op && op <= Op::kMul; };
  if (!is_basic(first) || !is_basic(second)) return std::nullopt;
  const int row = static_cast<int>(first) - static_cast<int>(Op::kAdd);
  const int col = second == Op::kAdd ? 0 : second == Op::kSub ? side : 3;
  return static_cast<Op>(static_cast<int>(Op::kAddAdd) + 4 * row + col);
}

}  // namespace

void Builder::Reset(int threads, Fixtures& fixtures) {
  fixtures_ = &fixtures;
  recipe_.threads = threads;
  recipe_.externals.clear();
  recipe_.may_fail = false;
  recipe_.buffers.clear();
  recipe_.tasks.clear();
  fixtures_->literals.clear();
  fixtures_->inner_calls.clear();
  usage_.clear();
  steps_.clear();
  step_tasks_.clear();
  compacted_.clear();
  packed_.clear();
  made_.clear();
}

View Builder::NewBuffer(Buffer buffer, Type type, Sizes shape) {
  const View view = View::Dense(type, shape, recipe_.buffers.size());
  buffer.bytes = view.bytes();
  recipe_.buffers.push_back(buffer);
  usage_.emplace_back();
  return view;
}

View Builder::Allocate(Type type, Sizes shape) {
  return NewBuffer({Buffer::Kind::kTemporary, true}, type, shape);
}

void Builder::MakeExternal(int buffer) {
  recipe_.buffers[buffer].kind = Buffer::Kind::kExternal;
  recipe_.buffers[buffer].position = recipe_.externals.size();
  recipe_.externals.push_back(buffer);
}

View Builder::Input(Type type, Sizes shape, bool is_invariant) {
  const View view = NewBuffer({Buffer::Kind::kTemporary, is_invariant}, type, shape);
  MakeExternal(view.buffer);
  return view;
}

int Builder::Output(const View& value) {
  Buffer& buffer = recipe_.buffers[value.buffer];
  if (value.is_dense() && value.bytes() == buffer.bytes) {
    if (buffer.kind == Buffer::Kind::kTemporary && !buffer.is_invariant) MakeExternal(value.buffer);
    if (buffer.kind == Buffer::Kind::kExternal) return buffer.position;
  }
  Copy(Input(value.type, value.shape(), false), value);
  return recipe_.externals.size() - 1;
}

View Builder::Literal(Type type, Sizes shape, char*& data) {
  const int64_t position = fixtures_->literals.size();
  const View view = NewBuffer({Buffer::Kind::kLiteral, true, 0, position}, type, shape);
  fixtures_->literals.resize(position + (view.bytes() + 7) / 8 * 8);
  data = &fixtures_->literals[position];
  return view;
}

View Builder::Scalar(Type type, double value) {
  char* data;
  const View view = Literal(type, {}, data);
  const auto write = [&](auto element) { std::memcpy(data, &element, sizeof element); };
  if (type == Type::kFloat) {
    write(static_cast<float>(value));
  } else if (type == Type::kDouble) {
    write(value);
  } else {
    write(static_cast<int64_t>(value));  // Its first bytes serve the narrower types.
  }
  return view;
}

View Builder::Iota(Type type, int64_t count) {
  Require(count <= 1 << 22);
  char* data;
  const View view = Literal(type, {count}, data);
  for (int64_t i = 0; i < count; ++i) std::memcpy(data + i * BytesOf(type), &i, BytesOf(type));
  return view;
}

View Builder::Indices(absl::Span<const int32_t> indices) {
  char* data;
  const View view = Literal(Type::kInt32, {static_cast<int64_t>(indices.size())}, data);
  std::memcpy(data, indices.data(), view.bytes());
  return view;
}

void Builder::Note(const View& result, absl::Span<const View> sources) {
  for (const View& source : sources) {
    ++usage_[source.buffer].reads;
    recipe_.buffers[result.buffer].is_invariant &= IsInvariant(source);
  }
}

View Builder::AllocateForSpeed(Type type, Sizes shape) {
  if (!IsNarrow(shape)) return Allocate(type, shape);
  return Allocate(type, View::Dense(type, shape, 0).Transposed().shape()).Transposed();
}

void Builder::Copy(View to, View from) {
  from = from.BroadcastTo(to.shape());
  if (to.is_transposed()) {
    to = to.Transposed();
    from = from.Transposed();
  }
  steps_.push_back({Op::kCopy, 2, {to, from}});
  step_tasks_.push_back(recipe_.tasks.size());
  recipe_.tasks.emplace_back();
  Note(to, {from});
}

View Builder::Compact(const View& value) {
  for (const auto& [source, copy] : compacted_) {
    if (source == value) return copy;
  }
  const View copy = Allocate(value.type, value.shape());
  Copy(copy, value);
  compacted_.emplace_back(value, copy);
  return copy;
}

View Builder::Once(const View& source, Sizes shape, absl::FunctionRef<View()> make) {
  for (const auto& [earlier, result] : made_) {
    if (earlier == source && result.shape() == shape) return result;
  }
  const View result = make();
  made_.emplace_back(source, result);
  return result;
}

// Like `Compact`, but the columns of a narrow matrix share one transposition of it.
View Builder::Unstrided(const View& value) {
  View column = value;
  Collapse(absl::MakeSpan(&column, 1));
  const int64_t shape[] = {column.dims[0], column.strides[0]};
  if (column.rank != 1 || !IsNarrow(shape) ||
      shape[0] * shape[1] * BytesOf(value.type) != recipe_.buffers[value.buffer].bytes) {
    return Compact(value);
  }
  const View columns = Compact(View::Dense(value.type, shape, value.buffer).Transposed());
  return *columns.At(0, value.offset).Reshaped(value.shape());
}

View Builder::WithUnitStride(const View& value) {
  return value.inner_stride() == 1 ? value : Compact(value);
}

View Builder::Reshape(const View& value, Sizes shape) {
  if (const std::optional<View> view = value.Reshaped(shape)) return *view;
  return *Compact(value).Reshaped(shape);
}

View Builder::Apply(Op op, Type type, absl::Span<View> operands) {
  BroadcastTogether(operands);
  if (!PrefersTranspose(operands)) return ApplyByRows(op, type, operands);
  for (View& operand : operands) operand = operand.Transposed();
  return ApplyByRows(op, type, operands).Transposed();
}

View Builder::ApplyByRows(Op op, Type type, absl::Span<View> operands) {
  const View whole = operands[0];
  // Along an axis where every operand repeats, so does the result.
  for (int axis = 0; axis < whole.rank; ++axis) {
    const auto repeats = [&](const View& operand) { return operand.strides[axis] == 0; };
    if (std::all_of(operands.begin(), operands.end(), repeats)) {
      for (View& operand : operands) operand.dims[axis] = 1;
    }
  }
  Elementwise step{op, static_cast<int>(operands.size()) + 1};
  for (int i = 1; i < step.arity; ++i) {
    View operand = operands[i - 1];
    if (const int64_t stride = operand.inner_stride(); stride != 0 && stride != 1) {
      for (int axis = 0; axis < operand.rank; ++axis) {
        if (operand.strides[axis] == 0) operand.dims[axis] = 1;
      }
      operand = Unstrided(operand).BroadcastTo(operands[0].shape());
    }
    step.operands[i] = operand;
  }
  const View& result = step.operands[0] = Allocate(type, operands[0].shape());
  Note(result, absl::MakeSpan(step.operands + 1, operands.size()));
  usage_[result.buffer].writer = steps_.size();
  steps_.push_back(step);
  step_tasks_.push_back(recipe_.tasks.size());
  recipe_.tasks.emplace_back();
  return result.shape() == whole.shape() ? result : result.BroadcastTo(whole.shape());
}

View Builder::Map(Op op, std::initializer_list<View> operands) {
  View views[kMaxOperands - 1];
  const Type type = (std::copy(operands.begin(), operands.end(), views) - 1)->type;
  recipe_.may_fail |= op == Op::kFloorDiv || op == Op::kFloorMod;
  return Apply(op, IsComparison(op) ? Type::kBool : type, absl::MakeSpan(views, operands.size()));
}

View Builder::Cast(const View& value, Type type) {
  if (value.type == type) return value;
  View operand = value;
  return Apply(Op::kCopy, type, absl::MakeSpan(&operand, 1));
}

Task& Builder::Emit(const Call& call, absl::Span<View> operands, int outer, float nanoseconds) {
  Require(call.kernel != nullptr);
  Note(operands[0], operands.subspan(1));
  Task& task = recipe_.tasks.emplace_back();
  task.call = call;
  task.nanoseconds = nanoseconds;
  Lay(task, operands, outer);
  return task;
}

void Builder::Lay(Task& task, absl::Span<View> operands, int outer) {
  task.call.signals = &fixtures_->signals;
  task.arity = operands.size();
  for (int axis = outer - 1; axis >= 0; --axis) {
    if (operands[0].dims[axis] == 1) continue;
    const Call* inner = &fixtures_->inner_calls.emplace_front(task.call);
    task.call = {Repeat, 0, operands[0].dims[axis]};
    task.call.inner = inner;
    for (int i = 0; i < task.arity; ++i) {
      task.call.stride[i] = operands[i].strides[axis] * BytesOf(operands[i].type);
    }
  }
  for (int i = 0; i < task.arity; ++i) {
    const View& view = operands[i];
    task.operands[i] = {view.buffer, view.offset * BytesOf(view.type), task.call.stride[i]};
    if (task.call.stride[i] != 0) task.bytes = std::max(task.bytes, view.bytes());
  }
}

bool Builder::IsPrivate(const View& value, const View& result) const {
  const Buffer& buffer = recipe_.buffers[value.buffer];
  return usage_[value.buffer].reads == 1 && buffer.kind == Buffer::Kind::kTemporary &&
         value.is_dense() && value.bytes() == buffer.bytes &&
         IsInvariant(value) == IsInvariant(result);
}

void Builder::MergeSteps() {
  for (size_t i = 0; i < steps_.size(); ++i) {
    Elementwise& step = steps_[i];
    const View& result = step.operands[0];
    Task& task = recipe_.tasks[step_tasks_[i]];
    // A product has taken its place.
    if (step.op == Op::kMul && usage_[result.buffer].reads == 0 &&
        recipe_.buffers[result.buffer].kind == Buffer::Kind::kTemporary) {
      step.arity = 0;
    }
    if (step.op == Op::kAdd && (AddInProduct(step, 2, task) || AddInProduct(step, 1, task)))
      step.arity = 0;
    for (int side = 1; step.arity <= 3 && side < step.arity; ++side) {
      const int writer = usage_[step.operands[side].buffer].writer;
      if (writer < 0 || !IsPrivate(step.operands[side], result)) continue;
      Elementwise* producer = &steps_[writer];
      View& produced = producer->operands[0];
      if (step.op == Op::kCopy && produced.type == result.type) {
        // Compute straight into the copy's destination.
        const std::optional<View> target = result.Reshaped(produced.shape());
        if (!target || target->inner_stride() != 1) continue;
        produced = *target;
        step.arity = 0;
      } else if (const std::optional<Op> chain = Chain(producer->op, step.op, side);
                 chain && IsReal(result.type) && produced.shape() == result.shape()) {
        step.operands[3] = step.operands[3 - side];
        step.operands[1] = producer->operands[1];
        step.operands[2] = producer->operands[2];
        step.op = *chain;
        step.arity = 4;
        producer->arity = 0;
      }
    }
  }
}

void Builder::Lower(Elementwise& step, Task& task) {
  const absl::Span<View> views = absl::MakeSpan(step.operands, step.arity);
  Collapse(views);
  const int rank = views[0].rank, last = std::max(rank - 1, 0);
  const Type type = views.back().type;
  Call& call = task.call;
  int splats = 0;
  bool is_strided = false;
  for (int i = 0; rank > 0 && i < step.arity; ++i) {
    const int64_t stride = views[i].strides[last];
    if (i > 0 && stride == 0) splats |= 1 << (i - 1);
    is_strided |= stride != 0 && stride != 1;
    if (i < 2) call.step[i] = stride * BytesOf(views[i].type);
  }
  const float access = views.back().bytes() > kFirstCacheBytes ? 0.4 : 0.2;
  task.nanoseconds =
      NanosecondsPerVector(step.op) + access * (step.arity - __builtin_popcount(splats));
  if (is_strided) {
    call.kernel = Kernels().strided_copy(BytesOf(type));
    task.nanoseconds *= 4;
    // With the source's contiguous axis as the rows, the kernel can transpose whole squares.
    for (int axis = 0; axis < rank - 2; ++axis) {
      if (views[1].strides[axis] != 1) continue;
      for (View& view : views) view = view.Swapped(axis, rank - 2);
    }
    if (rank == 2) task.shortest = Kernels().vector_bytes;
    // A narrow transposition is quick only in one piece.
    if (rank == 2 && views[0].dims[0] <= 4) task.granule = views[0].dims[0];
  } else if (step.op == Op::kCopy && views[0].type != type) {
    call.kernel = Kernels().cast(type, views[0].type);
  } else {
    call.kernel = Kernels().map(step.op, type, rank == 0 ? kSingle : splats);
  }
  Require(call.kernel != nullptr);
  call.cols = rank > 0 ? views[0].dims[last] : 1;
  call.rows = rank > 1 ? views[0].dims[rank - 2] : 1;
  for (int i = 0; rank > 0 && i < step.arity; ++i) {
    call.stride[i] = views[i].strides[std::max(rank - 2, 0)] * BytesOf(views[i].type);
  }
  if (rank <= 1) task.axis = &Call::cols;
  task.may_pad = rank == 1 && views[0].bytes() == recipe_.buffers[views[0].buffer].bytes;
  task.nanoseconds *= static_cast<float>(views.back().bytes()) / Kernels().vector_bytes;
  if (rank > 1) task.nanoseconds += 0.5f * views[0].size() / call.cols;
  Lay(task, views, rank - 2);
  for (int i = 1; i < step.arity; ++i) {
    task.operands[i].is_in_step = views[0].is_dense() && views[i].is_dense() &&
                                  views[i].offset == views[0].offset &&
                                  views[i].type == views[0].type;
  }
}

const Recipe& Builder::Finish() {
  MergeSteps();
  for (size_t i = 0; i < steps_.size(); ++i) {
    if (steps_[i].arity > 0) Lower(steps_[i], recipe_.tasks[step_tasks_[i]]);
  }
  const auto is_merged = [](const Task& task) { return task.arity == 0; };
  auto& tasks = recipe_.tasks;
  tasks.erase(std::remove_if(tasks.begin(), tasks.end(), is_merged), tasks.end());
  return recipe_;
}

View Builder::Gather(const View& table, const View& indices, int axis) {
  Require(table.rank - 1 + indices.rank <= kMaxRank);
  int64_t dims[kMaxRank], outer = 1, inner = 1;
  int64_t* end = std::copy_n(table.dims, axis, dims);
  end = std::copy_n(indices.dims, indices.rank, end);
  end = std::copy(table.dims + axis + 1, table.dims + table.rank, end);
  for (int i = 0; i < table.rank; ++i) (i < axis ? outer : inner) *= i == axis ? 1 : table.dims[i];

  View rows = Reshape(table, {outer, table.dims[axis], inner});
  if (inner > 1) rows = WithUnitStride(rows);
  const int64_t count = indices.size(), element = BytesOf(table.type);
  const View result = Allocate(table.type, {outer, count, inner});
  View operands[] = {result, Reshape(indices, {count}).WithNewAxis(0, outer), rows};
  Call call = {Kernels().gather(indices.type, inner * element), inner * element, count};
  call.depth = rows.dims[1];
  call.stride[0] = call.cols;
  call.stride[1] = operands[1].strides[1] * BytesOf(indices.type);
  call.step[2] = rows.strides[1] * element;
  Emit(call, absl::MakeSpan(operands), 1, outer * count + result.bytes() / 32.0f);
  recipe_.may_fail = true;
  return *result.Reshaped(Sizes(dims, end - dims));
}

}  // namespace sluice::math
