// One function of a library, instantiated, checked and sorted.
#ifndef SLUICE_CC_RUNTIME_FUNCTION_H_
#define SLUICE_CC_RUNTIME_FUNCTION_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/node_properties.h"

namespace sluice {

struct Function {
  struct Edge {
    int node;
    int port;  // Negative for a control input.
  };

  // The arguments come first and the results last.
  std::vector<std::shared_ptr<const tensorflow::NodeProperties>> nodes;
  std::vector<std::vector<Edge>> inputs;
  std::vector<int> must_run;  // The control outputs.
  tensorflow::DataTypeVector argument_types;
  tensorflow::DataTypeVector result_types;
  // Whether only TensorFlow's executor can run it. If so, there is no `order`.
  bool needs_executor = false;
  std::vector<int> order;
};

// An error's message says what is wrong, but not which function it is wrong with.
absl::StatusOr<Function> ReadFunction(const tensorflow::FunctionDef& definition,
                                      tensorflow::AttrSlice attrs,
                                      const tensorflow::FunctionLibraryDefinition& library);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_FUNCTION_H_
