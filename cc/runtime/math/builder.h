// Turns array operations on known shapes into a recipe of kernel calls.
//
// Methods throw `Declined` for shapes that do not fit and types that have no kernel. A builder
// keeps its memory from one recipe to the next, since some loops need a new one in every iteration.

#ifndef SLUICE_CC_RUNTIME_MATH_BUILDER_H_
#define SLUICE_CC_RUNTIME_MATH_BUILDER_H_

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "cc/runtime/math/recipe.h"
#include "cc/runtime/math/view.h"

namespace sluice::math {

class Builder {
 public:
  // Starts a recipe for at most `threads` threads.
  void Reset(int threads, Fixtures& fixtures);

  // Inputs and outputs are numbered together, in the order of these calls.
  View Input(Type type, Sizes shape, bool is_invariant);
  // Has `value` written densely to a new external buffer and returns its number. If `value` already
  // is all of an external buffer, returns that buffer's number instead.
  int Output(const View& value);

  View Scalar(Type type, double value);
  // The numbers from 0 up to `count`, as an integer type.
  View Iota(Type type, int64_t count);
  View Indices(absl::Span<const int32_t> indices);

  // Operands are broadcast together.
  View Map(Op op, std::initializer_list<View> operands);
  View Cast(const View& value, Type type);
  View Reshape(const View& value, Sizes shape);
  // `value`, copied if its elements are not in row-major order without gaps.
  View Dense(const View& value) { return value.is_dense() ? value : Compact(value); }

  // A buffer to be filled by copies that do not overlap.
  View Allocate(Type type, Sizes shape);
  // The same, but stored as its transpose if its rows are too short to fill a vector.
  View AllocateForSpeed(Type type, Sizes shape);
  void Copy(View to, View from);

  // What `make` gives, or gave the last time that it was asked to turn `source` into this shape.
  View Once(const View& source, Sizes shape, absl::FunctionRef<View()> make);

  // Folds the axes whose bits are set, leaving them with length 1.
  View Reduce(Op op, const View& value, unsigned axes);
  // The int32 position of the first kMax or kMin along an axis, which is dropped.
  View Locate(Op op, const View& value, int axis);
  // Replaces an axis of `table` with the axes of `indices`.
  View Gather(const View& table, const View& indices, int axis);
  // Multiplies the last two axes as matrices, and broadcasts the others.
  View Product(View a, View b);

  const Recipe& Finish();

 private:
  // An elementwise step, kept in this form until its neighbours are known.
  struct Elementwise {
    Op op;
    int arity;  // With the result, and 0 once merged into another step.
    View operands[kMaxOperands];
  };
  struct Usage {
    int reads = 0;
    // The elementwise step that fills the whole buffer, or the task if a product that can take an
    // addend does.
    int writer = -1, product = -1;
  };

  View NewBuffer(Buffer buffer, Type type, Sizes shape);
  void MakeExternal(int buffer);
  View Literal(Type type, Sizes shape, char*& data);
  bool IsInvariant(const View& view) const { return recipe_.buffers[view.buffer].is_invariant; }
  View Compact(const View& value);
  View Unstrided(const View& value);
  View WithUnitStride(const View& value);
  View Apply(Op op, Type type, absl::Span<View> operands);
  View ApplyByRows(Op op, Type type, absl::Span<View> operands);
  void Note(const View& result, absl::Span<const View> sources);

  // Adds a task over views whose first `outer` axes, which they share, are looped over.
  Task& Emit(const Call& call, absl::Span<View> operands, int outer, float nanoseconds);
  void Lay(Task& task, absl::Span<View> operands, int outer);

  // Folds the middle axis of a view of rank 3.
  View Fold(Kernel of_rows, Kernel of_cols, Type type, const View& value);
  // The same for a sum, if `value` is a matrix times a vector that repeats across it.
  std::optional<View> SumAsProduct(const View& value);
  View FoldInTwoSteps(Op op, const View& value, int64_t natural_chunk);

  View PackPanels(const View& b);
  View OrientedProduct(View a, View b);

  void MergeSteps();
  // Whether `value` is a whole buffer that is computed for no purpose but to go into `result`.
  bool IsPrivate(const View& value, const View& result) const;
  // Has the product that computes one side of a sum do the whole sum, as the task `place`.
  bool AddInProduct(const Elementwise& sum, int side, Task& place);
  void Lower(Elementwise& step, Task& task);

  Recipe recipe_;
  Fixtures* fixtures_ = nullptr;
  std::vector<Usage> usage_;
  std::vector<Elementwise> steps_;
  // For each step, the task that it will become.
  std::vector<int> step_tasks_;
  // Views that have been copied, each with its copy.
  std::vector<std::pair<View, View>> compacted_, packed_, made_;
};

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_BUILDER_H_
