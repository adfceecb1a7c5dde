// How native code stands in for TensorFlow's kernels inside a planned function.
//
// The planner turns a function into `Node`s joined by `Wire`s and asks the registered factories
// for a `Step` for each node, or for each fused group of nodes. A step covers the cases it is fast
// at and declines the rest, errors included: the nodes' own kernels then run in its place.
#ifndef SLUICE_CC_RUNTIME_STEP_H_
#define SLUICE_CC_RUNTIME_STEP_H_

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/types/span.h"
#include "cc/runtime/shape.h"
#include "cc/runtime/value.h"

namespace tensorflow {
class NodeDef;
}  // namespace tensorflow

namespace sluice {

struct Node;

// One tensor of a planned function.
struct Wire {
  DataType dtype = tensorflow::DT_INVALID;
  // Null for the arguments of a loop or branch.
  const Node* producer = nullptr;
  // The value, if it is the same in every call. Lives as long as the steps do.
  const Value* constant = nullptr;
  // Whether the value is expected to stay the same while the innermost enclosing loop runs. Reads
  // of variables count, so a step that caches something derived from the value must `Share` it
  // into a `Value` of its own and check `data()` and `shape()` against that on each run.
  bool is_invariant = false;
  // Guesses inferred from the first call. They choose between steps; no step may rely on them.
  int rank_hint = -1;
  std::optional<Shape> shape_hint;
};

// One op of a planned function. Its dtypes and attributes have been checked against the op's
// definition, and defaults filled in. Identities are gone and function calls are inlined.
struct Node {
  std::string op;
  std::vector<const Wire*> inputs;
  std::vector<const Wire*> outputs;
  const tensorflow::NodeDef* def = nullptr;
  // Whether a loop repeats it while its invariant inputs stay the same.
  bool is_repeated = false;

  // Each gives zero or empty for an attribute that the node lacks.
  int64_t int_attr(std::string_view name) const;
  float float_attr(std::string_view name) const;
  bool bool_attr(std::string_view name) const;
  DataType type_attr(std::string_view name) const;
  std::string string_attr(std::string_view name) const;
  std::vector<int64_t> int_list_attr(std::string_view name) const;
  std::vector<std::string> string_list_attr(std::string_view name) const;
};

// A step belongs to one call at a time (concurrent calls get steps of their own), so it may keep
// scratch space and whatever it worked out from the last shapes it saw. The executor times steps
// to find the ones worth running side by side.
class Step {
 public:
  virtual ~Step() = default;

  // Writes every needed output and returns true, or declines by returning false. A step that
  // declines must have left its inputs alone, so it checks everything before `Frame::TakeOver`.
  virtual bool Run(Frame& frame) = 0;

  // Called when the outermost op's call ends: releases any values the step has kept.
  virtual void Finish(Frame& frame) {}
};

// Gives the step that is being built its slots, which outlive it.
class Binder {
 public:
  // A wire that a lone node reads twice is never expiring.
  virtual Input input(const Wire* wire) = 0;
  virtual Value* output(const Wire* wire) = 0;
  // Whether anything outside the step reads this output. Others need not be written.
  virtual bool is_needed(const Wire* wire) const = 0;

 protected:
  ~Binder() = default;
};

// Returns null to leave the node to the next factory and, in the end, to its kernel.
using StepFactory = std::unique_ptr<Step> (*)(const Node& node, Binder& binder);

// Factories for special cases are asked before the general ones.
enum class Priority { kSpecial, kGeneral };

// Use as `const bool registered = RegisterStep({"MatMul"}, MakeProduct);`.
bool RegisterStep(std::initializer_list<std::string_view> ops, StepFactory factory,
                  Priority priority = Priority::kGeneral);

// Runs connected stateless nodes as one step. The planner forms the groups and keeps them free of
// cycles. An accepted node that joins nothing, as one from scalars to a scalar never does, goes to
// the factories for its op first and then to `build` as a group of one.
struct Fusion {
  bool (*accepts)(const Node& node);
  // Whether two accepted nodes, of which the second reads the first, belong in one group.
  bool (*joins)(const Node& producer, const Node& consumer);
  // `nodes` is in dependency order. Returns null to have them run by their kernels.
  std::unique_ptr<Step> (*build)(absl::Span<const Node* const> nodes, Binder& binder);
};

// A node belongs to the first registered fusion that accepts it.
bool RegisterFusion(const Fusion& fusion);

// For the planner.
absl::Span<const StepFactory> StepFactoriesFor(std::string_view op);
const Fusion* FusionFor(const Node& node);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_STEP_H_
