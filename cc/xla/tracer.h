// Runs functions symbolically, adding their ops to one XLA computation.
//
// Ordinary ops go to TensorFlow's XLA kernels, and calls are inlined. Values that are known at
// compile time stay constants throughout, so shapes, axes and sizes reach the ops that need them.
#ifndef SLUICE_CC_XLA_TRACER_H_
#define SLUICE_CC_XLA_TRACER_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cc/xla/functions.h"
#include "cc/xla/values.h"
#include "tensorflow/compiler/tf2xla/xla_compiler.h"
#include "tensorflow/compiler/tf2xla/xla_context.h"

namespace sluice::jit {

class Tracer;

// Far below what spending fuel can reach.
inline constexpr int32_t kFault = -(1 << 30);

// What the tracers of nested computations share.
struct Lowering {
  explicit Lowering(tf::XlaCompiler* compiler);

  tf::XlaCompiler* compiler;
  Functions functions;
  // Stands in for `Tracer::LowerOp`, so as to refuse ops or add requirements.
  absl::StatusOr<Values> (*lower_op)(Tracer&, const tf::Node&, const Values& inputs) = nullptr;
  // Whether lists report their true length. TensorFlow's XLA kernels report the capacity.
  bool exact_list_lengths = false;
  // Whether each iteration of a nested loop spends a unit of fuel.
  bool loops_spend_fuel = false;
  // The shapes that loops settled on, by body and initial shapes. Without them, n nested loops
  // would be traced 2^n times.
  std::map<std::pair<const Function*, std::string>, std::vector<xla::Shape>> settled_shapes;
};

class Tracer {
 public:
  // Starts a new computation in `builder`.
  Tracer(Lowering& lowering, xla::XlaBuilder* builder, const tf::Graph* graph);
  // Continues the computation that a kernel is adding to.
  Tracer(Lowering& lowering, tf::OpKernelContext* kernel);

  absl::StatusOr<Values> Call(const Function& function, const Values& arguments);
  absl::StatusOr<Values> Lower(const tf::NodeDef& node, const Construct& construct,
                               const Values& inputs);
  absl::StatusOr<Values> LowerOp(const tf::Node& node, const Values& inputs);
  // Runs TensorFlow's XLA kernel for `node`.
  absl::StatusOr<Values> RunKernel(const tf::NodeDef& node, const Values& inputs);

  // A scalar of any numeric type as a predicate. `owner` is the construct that tests it.
  absl::StatusOr<xla::XlaOp> AsPredicate(const Value& value, const Construct& owner);
  xla::XlaOp AsOp(const Value& value);

  // Sets the fuel to `kFault` unless all of `condition` is true. Does nothing if there is no fuel
  // gauge.
  void Require(xla::XlaOp condition);
  // A variable that only the lowering knows of.
  tf::XlaResource* NewHiddenVariable(xla::XlaOp value);

  xla::XlaBuilder* builder() const { return context_->builder(); }
  tf::XlaContext& context() const { return *context_; }

  Lowering& lowering;
  // Orders side effects such as host transfers. Null if there are none.
  tf::XlaResource* token = nullptr;
  // An int32 gauge, or null. Loops stop once it is not positive, and the results are then void.
  tf::XlaResource* fuel = nullptr;
  // The flags of an `Alarm`, or null. Loops stop once they are set, and the results are then void.
  tf::XlaResource* alarm = nullptr;
  // Whether a write beyond the end of a list adds room to it. See growth.h.
  bool enlarges_lists = false;
  bool in_loop = false;
  // Whether this code might not run, and whether it certainly does not.
  bool is_conditional = false;
  bool is_dead = false;

 private:
  absl::StatusOr<Values> RunNodes(const Function& function, const Values& arguments);
  absl::StatusOr<xla::XlaOp> JoinTokens(const std::vector<std::string>& nodes);

  std::unique_ptr<tf::ScopedStepContainer> own_step_;
  tf::ScopedStepContainer* step_;
  tf::XlaContext* context_;
};

// The outputs of `node` where TensorFlow's kernel falls short for lists or empty tensors.
// Otherwise nothing, and `inputs` are made ready for that kernel.
absl::StatusOr<std::optional<Values>> LowerListOrIndexOp(Tracer& tracer, const tf::Node& node,
                                                         Values& inputs);

// TensorListPushBack, or TensorListSetItem.
absl::StatusOr<Values> LowerListWrite(Tracer& tracer, const tf::NodeDef& node,
                                      const Values& inputs);

absl::StatusOr<Values> LowerConditional(Tracer& tracer, const Construct& construct, Values inputs);
// Given the int32 `max_trips`, the loop also stops after so many, and one more output says how many
// were left.
absl::StatusOr<Values> LowerLoop(Tracer& tracer, const Construct& construct, Values inputs,
                                 xla::XlaOp max_trips = {});

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_TRACER_H_
