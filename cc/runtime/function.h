// One function of a library, instantiated, checked and sorted.
#ifndef SLUICE_CC_RUNTIME_FUNCTION_H_
#define SLUICE_CC_RUNTIME_FUNCTION_H_

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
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

// TensorFlow aborts on some list lengths, and runs out of memory on others. These check a node, or
// a function that is about to be instantiated, first. `signature_of` gives null for an unknown op.
using SignatureLookup = absl::FunctionRef<const tensorflow::OpDef*(const std::string& op)>;
absl::Status CheckListLengths(const tensorflow::NodeDef& node, const tensorflow::OpDef& signature,
                              int64_t limit, tensorflow::AttrSlice placeholders = {});
absl::Status CheckListLengths(const tensorflow::FunctionDef& definition,
                              tensorflow::AttrSlice attrs, SignatureLookup signature_of,
                              int64_t limit);
absl::Status CheckListLengths(const tensorflow::FunctionDef& definition,
                              tensorflow::AttrSlice attrs,
                              const tensorflow::FunctionLibraryDefinition& library);

// An error's message says what is wrong, but not which function it is wrong with.
absl::StatusOr<Function> ReadFunction(const tensorflow::FunctionDef& definition,
                                      tensorflow::AttrSlice attrs,
                                      const tensorflow::FunctionLibraryDefinition& library);

// How many nodes `node` stands for once its calls and control flow are inlined, counted without
// inlining them. Stops counting just past `kMaxInlinedNodes`.
inline constexpr int64_t kMaxInlinedNodes = 2'000'000;
int64_t InlinedSize(const tensorflow::NodeDef& node,
                    const tensorflow::FunctionLibraryDefinition& library);

// Fails for a node past that limit.
absl::Status CheckInlinedSize(const tensorflow::NodeDef& node,
                              const tensorflow::FunctionLibraryDefinition& library);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_FUNCTION_H_
