// Decides, before the placer has run, whether Sluice's CPU kernels can run a control-flow op.
#ifndef SLUICE_CC_PASSES_PLACEMENT_H_
#define SLUICE_CC_PASSES_PLACEMENT_H_

#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"

namespace sluice {

// The functions that a call or a control-flow op runs. Other ops give none.
std::vector<std::string> CalleesOf(const tensorflow::NodeDef& node,
                                   const tensorflow::FunctionLibraryDefinition& library);

// Whether the op may wait for another, or end such a wait, through a queue, lock or the like.
bool Synchronizes(std::string_view op);

class Placement {
 public:
  explicit Placement(const tensorflow::GraphOptimizationPassOptions& options);

  // Whether an op that asks for `device`, a partial name, lands on a CPU of this process.
  bool IsOnLocalCpu(const std::string& device) const { return FindLocalCpu(device) != nullptr; }

  // Why the kernels cannot run `node` on `device`, or empty if they can.
  std::string Objection(const tensorflow::NodeDef& node, const std::string& device);

 private:
  // What a function and those that it calls ask for.
  struct Needs {
    std::set<std::string> devices;
    std::string communication;  // An op that exchanges tensors with other devices.
    bool synchronizes = false;
    bool needs_concurrency = false;  // Whether an op may wait for one that nothing orders.
  };

  const tensorflow::Device* FindLocalCpu(const std::string& device) const;
  Needs NeedsOf(const std::string& function, int depth);
  // Whether each of these nodes depends on, or is depended on by, each other.
  bool AreInOrder(const std::set<std::string>& nodes,
                  const tensorflow::FunctionDef& function) const;

  const tensorflow::GraphOptimizationPassOptions& options_;
  std::set<std::string> resource_devices_;
  absl::flat_hash_map<std::string, Needs> needs_;
};

}  // namespace sluice

#endif  // SLUICE_CC_PASSES_PLACEMENT_H_
