// TensorFlow's pass sees only the graphs of its executors, so it is run here on a single node.
#include "cc/runtime/onednn.h"

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/framework/node_def_util.h"

namespace sluice {
namespace {

using tensorflow::NodeDef;
using tensorflow::NodeProperties;
using tensorflow::OptimizationPassRegistry;

// Null in a build of TensorFlow without oneDNN.
tensorflow::GraphOptimizationPass* FindPass() {
  for (const auto& [grouping, phases] : OptimizationPassRegistry::Global()->groups()) {
    for (const auto& [phase, passes] : phases) {
      for (const auto& pass : passes) {
        if (absl::EndsWith(pass->name(), "MklLayoutRewritePass")) return pass.get();
      }
    }
  }
  return nullptr;
}

bool HasCounterpart(const std::string& name) {
  // Grappler's fused ops begin with an underscore, and some of their forms have no other kernel.
  const std::string op(absl::StripPrefix(name, "_"));
  const tensorflow::OpRegistry& registry = *tensorflow::OpRegistry::Global();
  return registry.LookUp("_Mkl" + op) != nullptr || registry.LookUp("_MklNative" + op) != nullptr;
}

absl::Status AddWithInputs(const NodeProperties& properties, const std::string& device,
                           tensorflow::Graph& graph) {
  NodeDef def = properties.node_def;
  def.clear_input();
  TF_ASSIGN_OR_RETURN(tensorflow::Node * node, graph.AddNode(std::move(def)));
  node->set_assigned_device_name(device);
  for (int i = 0; i < node->num_inputs(); ++i) {
    NodeDef input_def;
    input_def.set_name(absl::StrCat(node->name(), "/input_", i));
    input_def.set_op("Placeholder");
    tensorflow::AddNodeAttr("dtype", node->input_type(i), &input_def);
    TF_ASSIGN_OR_RETURN(tensorflow::Node * input, graph.AddNode(std::move(input_def)));
    graph.AddControlEdge(graph.source_node(), input);
    graph.AddEdge(input, 0, node, i);
  }
  graph.AddControlEdge(node, graph.sink_node());
  return absl::OkStatus();
}

}  // namespace

std::shared_ptr<const NodeProperties> WithOneDnn(std::shared_ptr<const NodeProperties> node,
                                                 const std::string& device) {
  static tensorflow::GraphOptimizationPass* const pass = FindPass();
  if (pass == nullptr || !HasCounterpart(node->node_def.op())) return node;
  std::unordered_map<std::string, std::unique_ptr<tensorflow::Graph>> partitions;
  auto& graph = partitions[device] =
      std::make_unique<tensorflow::Graph>(tensorflow::OpRegistry::Global());
  tensorflow::GraphOptimizationPassOptions options;
  options.partition_graphs = &partitions;
  if (!AddWithInputs(*node, device, *graph).ok() || !pass->Run(options).ok()) return node;
  for (const tensorflow::Node* rewritten : graph->op_nodes()) {
    if (rewritten->name() == node->node_def.name() &&
        rewritten->type_string() != node->node_def.op() &&
        rewritten->input_types() == node->input_types &&
        rewritten->num_outputs() >= node->output_types.size()) {
      return rewritten->properties();
    }
  }
  return node;
}

}  // namespace sluice
