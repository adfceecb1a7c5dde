// The ops whose XLA form means what their plain kernel means, up to rounding.
//
// Where the two differ for some inputs (XLA clamps indices, divides by zero and skips assertions),
// the lowering requires the inputs on which they agree. A run that breaks a requirement is void.
#ifndef SLUICE_CC_XLA_HOT_EXACT_OPS_H_
#define SLUICE_CC_XLA_HOT_EXACT_OPS_H_

#include "cc/xla/tracer.h"

namespace sluice::jit {

// A quick test by names alone: says if `loop` is very large or leads to an op that is never exact.
// Empty if it may be compiled.
std::string FindObstacle(const tf::NodeDef& loop, const tf::FunctionLibraryDefinition& library);

// For `Lowering::lower_op`. Fails for an op that cannot be made exact.
absl::StatusOr<Values> LowerExactly(Tracer& tracer, const tf::Node& node, const Values& inputs);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_HOT_EXACT_OPS_H_
