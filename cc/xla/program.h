// Compiles one control-flow node for the CPU, on its own, and runs the result.
#ifndef SLUICE_CC_XLA_PROGRAM_H_
#define SLUICE_CC_XLA_PROGRAM_H_

#include <functional>
#include <memory>
#include <vector>

#include "cc/xla/host_values.h"
#include "cc/xla/tracer.h"
#include "tensorflow/compiler/jit/variable_info.h"
#include "xla/client/local_client.h"

namespace sluice::jit {

// A node with a copy of the functions it needs, so that it can outlive its graph.
class Standalone {
 public:
  static absl::StatusOr<std::shared_ptr<const Standalone>> Create(
      const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library, int threads);

  tf::NodeDef node;
  tf::DataTypeVector input_types, output_types;
  // Per input: whether it must be a compile-time constant, and whether it may be written.
  std::vector<bool> is_constant, is_written;
  // Per output: the input that it equals, or -1.
  std::vector<int> forwarded;
  bool is_loop;
  bool grows_lists;

 private:
  friend class Program;

  tf::XlaCompiler::Options options_;
  std::optional<tf::FunctionLibraryDefinition> library_;
};

tf::FunctionLibraryDefinition FunctionsOf(const tf::NodeDef& node,
                                          const tf::FunctionLibraryDefinition& library);

// The variables among a node's inputs, locked for as long as this object lives.
class LockedVariables {
 public:
  // Also sets the entries of `values` for the resource inputs.
  static absl::StatusOr<LockedVariables> Acquire(const Standalone& node,
                                                 tf::OpKernelContext* context,
                                                 absl::Span<const tf::Tensor> inputs,
                                                 std::vector<HostValue>& values);

  // Stores the variables among the results of a program.
  void Assign(absl::Span<const HostValue> results);

 private:
  std::vector<tf::VariableInfo> variables_;
};

class Program {
 public:
  using Body = std::function<absl::StatusOr<Values>(Tracer&, const Construct&, Values inputs)>;

  static absl::StatusOr<std::shared_ptr<const Program>> Compile(
      const Standalone& node, absl::Span<const HostValue> inputs, const Body& body,
      xla::ExecutableBuildOptions options = {});

  // The results of the body, then each variable that changed, with its input's index in `same_as`.
  absl::StatusOr<std::vector<HostValue>> Run(absl::Span<const HostValue> inputs,
                                             tf::OpKernelContext* context) const;

 private:
  xla::LocalClient* client_;
  std::unique_ptr<xla::LocalExecutable> executable_;
  std::vector<HostValue> results_;
};

// Any input but a resource. The last two arguments are as for `PackList`.
absl::StatusOr<HostValue> PackInput(const Standalone& node, int index, const tf::Tensor& input,
                                    const HostValue* room = nullptr,
                                    int64_t max_list_bytes = INT64_MAX);
absl::StatusOr<tf::Tensor> UnpackOutput(const Standalone& node, int index, const HostValue& value,
                                        absl::Span<const tf::Tensor> inputs);
// `inputs` without the data that compiling does not read, and with copies of the data that it does.
std::vector<HostValue> ForCompilation(const Standalone& node, std::vector<HostValue> inputs);
// Equal for two sets of inputs if the same program takes both.
std::string KeyOf(const Standalone& node, absl::Span<const HostValue> inputs);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_PROGRAM_H_
