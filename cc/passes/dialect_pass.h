// The pass that chooses whose kernels run each control-flow op, for passes that add ops after it.
#ifndef SLUICE_CC_PASSES_DIALECT_PASS_H_
#define SLUICE_CC_PASSES_DIALECT_PASS_H_

#include "tensorflow/core/common_runtime/optimization_registry.h"

namespace sluice {

absl::Status ChooseDialects(const tensorflow::GraphOptimizationPassOptions& options);

}  // namespace sluice

#endif  // SLUICE_CC_PASSES_DIALECT_PASS_H_
