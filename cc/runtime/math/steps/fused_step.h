// One step for a whole group of math ops.
//
// The step builds a program for the shapes and parameters that it sees, and runs it for as long as
// those stay the same. Intermediate results never become tensors.

#ifndef SLUICE_CC_RUNTIME_MATH_STEPS_FUSED_STEP_H_
#define SLUICE_CC_RUNTIME_MATH_STEPS_FUSED_STEP_H_

#include <memory>

#include "cc/runtime/step.h"

namespace sluice::math {

// Every node must have a rule that covers it. Null if one of them computes another's parameter.
std::unique_ptr<Step> MakeFusedStep(absl::Span<const Node* const> nodes, Binder& binder);

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_STEPS_FUSED_STEP_H_
