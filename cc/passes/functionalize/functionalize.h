// Replaces TF1's Switch, Merge, Enter, Exit and NextIteration by If, Case and While.
//
// The result holds stock ops only, is deterministic, and keeps the names of the nodes outside the
// constructs. A graph with no structured meaning gives InvalidArgument, with the nodes and reason.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_FUNCTIONALIZE_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_FUNCTIONALIZE_H_

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace tensorflow {
class GraphDef;
}

namespace sluice {

struct FunctionalizeOptions {
  // Keeps only what these ops or tensors need. "^name" is an op that is run but not fetched.
  std::optional<std::vector<std::string>> outputs;
  // The V1 nodes that a filter turned down, as (function, node). The graph's own have no function.
  std::set<std::pair<std::string, std::string>> rejected;
  bool include_functions = true;
  // The graph is about to run as a whole, and nothing will differentiate it.
  bool for_execution = false;
};

// Converts a graph that lives on an arena. After an error it is fit only to be thrown away.
absl::Status Functionalize(const FunctionalizeOptions& options, tensorflow::GraphDef* graph);

// The same, from one serialized GraphDef to another.
absl::StatusOr<std::string> FunctionalizeSerialized(const FunctionalizeOptions& options,
                                                    std::string_view graph);

bool IsV1ControlFlow(std::string_view op);

}  // namespace sluice

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_FUNCTIONALIZE_H_
