// Finds which inputs of a control-flow op matter, without running or fully planning it.
#ifndef SLUICE_CC_RUNTIME_LIVE_INPUTS_H_
#define SLUICE_CC_RUNTIME_LIVE_INPUTS_H_

#include <vector>

#include "absl/status/statusor.h"

namespace tensorflow {
class FunctionLibraryDefinition;
class NodeDef;
}  // namespace tensorflow

namespace sluice {

class KernelTable;
struct Program;

// Lists the outputs that a node must not compute, as the inputs for them have been cut off.
inline constexpr char kUnusedOutputsAttr[] = "_sluice_unused_outputs";

// `Build`, for a node that is not running.
absl::Status Build(const tensorflow::NodeDef& node, const std::vector<bool>& is_output_needed,
                   const tensorflow::FunctionLibraryDefinition& library, KernelTable& kernels,
                   Program& program);

// For each input, whether a needed output or a side effect depends on it. A plan for the same
// outputs reads no other input.
absl::StatusOr<std::vector<bool>> FindLiveInputs(
    const tensorflow::NodeDef& node, const std::vector<bool>& is_output_needed,
    const tensorflow::FunctionLibraryDefinition& library);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_LIVE_INPUTS_H_
