// Passes values and resources into a nested XLA computation: a branch, a condition or a body.
#ifndef SLUICE_CC_XLA_REGION_H_
#define SLUICE_CC_XLA_REGION_H_

#include <map>
#include <memory>
#include <vector>

#include "cc/xla/tracer.h"

namespace sluice::jit {

// Turns `value` into a constant, or attaches its upper bound, where XLA can tell. The search is
// thorough only if there is a demand.
Value Sharpen(Tracer& tracer, const Value& value, Demand demand);

// The operand of a nested computation: a tuple of the inputs that are not constant, then the
// contents of each initialised resource, once however many inputs name it.
class Boundary {
 public:
  Boundary(Tracer& outer, Values inputs);

  xla::XlaOp Operand() const;

  Tracer& outer;
  const Values inputs;
  // The indices of the inputs that are in the operand.
  std::vector<int> passed;
  // Those among the inputs, the gradients of TensorArrays among them, and the hidden variables.
  std::vector<tf::XlaResource*> resources;
};

class Region {
 public:
  Region(const Boundary& boundary, const Function& function);

  // Initialises the outer resources, and creates the TensorArray gradients, that first appeared in
  // here. If there were any, the operand has changed and the function must be traced again.
  absl::StatusOr<bool> PublishNewResources();

  tf::XlaResource* Inner(tf::XlaResource* outer) const { return inner_.at(outer); }
  // Null for a resource that was created in here.
  tf::XlaResource* Outer(const tf::XlaResource* inner) const;
  bool Modifies(tf::XlaResource* outer) const;

  absl::StatusOr<xla::XlaComputationId> Finish(xla::XlaOp root);

 private:
  const Boundary& boundary_;
  std::unique_ptr<xla::XlaBuilder> builder_;
  std::map<tf::XlaResource*, tf::XlaResource*> inner_;
  std::map<tf::XlaResource*, xla::XlaOp> on_entry_;

 public:
  Tracer tracer;
  // One per input of the boundary.
  Values arguments;
  // The elements of the operand, as seen from inside.
  std::vector<xla::XlaOp> parameters;
};

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_REGION_H_
