// In a session, an effect inside a planned op runs only for the outputs that depend on it. These
// passes make sure that waiting for an output, or for the op, counts as needing that output.
#include <vector>

#include "absl/algorithm/container.h"
#include "cc/ops/op_names.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/graph/node_builder.h"

namespace sluice {
namespace {

using tensorflow::Edge;
using tensorflow::Graph;
using tensorflow::Node;
using tensorflow::NodeBuilder;

class SessionEffectsPass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (options.graph == nullptr || *options.graph == nullptr) return absl::OkStatus();
    std::vector<Node*> planned;
    for (Node* node : (*options.graph)->op_nodes()) {
      if (node->op_def().is_stateful() && node->attrs().Find(kPrunesEffectsAttr) != nullptr &&
          node->num_outputs() > 0) {
        planned.push_back(node);
      }
    }
    for (Node* node : planned) TF_RETURN_IF_ERROR(Visit(**options.graph, *node));
    return absl::OkStatus();
  }

 protected:
  virtual absl::Status Visit(Graph& graph, Node& planned) = 0;

  static NodeBuilder Beside(const Node& planned, const std::string& name, std::string_view op) {
    NodeBuilder builder(name, op);
    builder.Device(planned.requested_device()).AssignedDevice(planned.assigned_device_name());
    return builder;
  }
};

// Grappler turns a reader that is only waited for into a wait for the op, which no longer says
// which output was meant. So each output goes through a node that it must leave alone.
class KeepReadersPass : public SessionEffectsPass {
  absl::Status Visit(Graph& graph, Node& planned) override {
    std::vector<Node*> readers(planned.num_outputs(), nullptr);
    const std::vector<const Edge*> edges(planned.out_edges().begin(), planned.out_edges().end());
    for (const Edge* edge : edges) {
      if (edge->IsControlEdge()) continue;
      Node*& reader = readers[edge->src_output()];
      if (reader == nullptr) {
        TF_RETURN_IF_ERROR(Beside(planned, graph.NewName(planned.name() + "/output"), "Identity")
                               .Input(&planned, edge->src_output())
                               .Attr("_grappler_do_not_remove", true)
                               .Finalize(&graph, &reader));
      }
      TF_RETURN_IF_ERROR(graph.UpdateEdge(reader, 0, edge->dst(), edge->dst_input()));
    }
    return absl::OkStatus();
  }
};

// An op that is waited for as a whole, or is itself the target of a run, computes every output.
class NeedAllOutputsPass : public SessionEffectsPass {
  absl::Status Visit(Graph& graph, Node& planned) override {
    const bool is_awaited = absl::c_any_of(planned.out_edges(), [](const Edge* edge) {
      return edge->IsControlEdge() && !edge->dst()->IsSink();
    });
    const bool is_read = absl::c_any_of(planned.out_edges(),
                                        [](const Edge* edge) { return !edge->IsControlEdge(); });
    if (is_read && !is_awaited) return absl::OkStatus();
    std::vector<NodeBuilder::NodeOut> outputs;
    for (int i = 0; i < planned.num_outputs(); ++i) outputs.emplace_back(&planned, i);
    Node* reader;
    TF_RETURN_IF_ERROR(Beside(planned, graph.NewName(planned.name() + "/outputs"), "IdentityN")
                           .Input(outputs)
                           .Finalize(&graph, &reader));
    graph.AddControlEdge(reader, graph.sink_node());
    return absl::OkStatus();
  }
};

}  // namespace
}  // namespace sluice

namespace tensorflow {

// After the dialects are chosen, and before dead inputs are cut.
REGISTER_OPTIMIZATION(OptimizationPassRegistry::PRE_PLACEMENT, 6, sluice::KeepReadersPass);
REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 0,
                      sluice::NeedAllOutputsPass);

}  // namespace tensorflow
