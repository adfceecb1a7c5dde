// Tidies the nodes around planned ops, once devices and the outputs to fetch are known.
#include <vector>

#include "absl/algorithm/container.h"
#include "cc/ops/op_names.h"
#include "cc/runtime/list_label.h"
#include "cc/runtime/live_inputs.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/graph/algorithm.h"
#include "tensorflow/core/public/session_options.h"

namespace sluice {
namespace {

using tensorflow::Edge;
using tensorflow::Graph;
using tensorflow::Node;

bool IsPlanned(const Node* node) { return IsPlannedOp(node->type_string()); }

bool HasReaders(const Node& node) {
  return absl::c_any_of(node.out_edges(), [](const Edge* edge) { return !edge->dst()->IsSink(); });
}

absl::StatusOr<Node*> AddEmptyConstant(Graph& graph, tensorflow::DataType dtype, const Node& user) {
  tensorflow::NodeDef def;
  def.set_name(graph.NewName(user.name() + "/unused"));
  def.set_op("Const");
  tensorflow::AddNodeAttr("dtype", dtype, &def);
  tensorflow::TensorProto& value = *(*def.mutable_attr())["value"].mutable_tensor();
  value.set_dtype(dtype);
  value.mutable_tensor_shape()->add_dim()->set_size(0);
  TF_ASSIGN_OR_RETURN(Node * constant, graph.AddNode(std::move(def)));
  constant->set_assigned_device_name(user.assigned_device_name());
  return constant;
}

// Cuts off the inputs that a planned op will not read, and removes what only served them.
//
// Stock ops get this from being lowered before the graph is pruned: a placeholder that feeds only
// an unfetched output need not be fed, and a loop does not save residuals for an unused gradient.
class DeadInputPass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (options.graph == nullptr || *options.graph == nullptr || options.flib_def == nullptr) {
      return absl::OkStatus();
    }
    Graph& graph = **options.graph;
    // Among Switch and Merge nodes, an input that is never read may still say whether the op runs.
    if (absl::c_none_of(graph.op_nodes(), IsPlanned) ||
        absl::c_any_of(graph.op_nodes(), [](const Node* node) { return node->IsControlFlow(); })) {
      return absl::OkStatus();
    }
    // A session shares kernels between fetches, so its executor has to say which outputs are
    // needed, and only the default one does.
    if (!options.is_function_graph && options.session_options != nullptr &&
        !options.session_options->config.experimental().executor_type().empty()) {
      return absl::OkStatus();
    }
    std::vector<Node*> readers_first;
    tensorflow::GetPostOrder(graph, &readers_first);
    std::vector<bool> has_lost_reader(graph.num_node_ids(), false);
    for (Node* node : readers_first) {
      if (has_lost_reader[node->id()] && node->IsOp() && !node->op_def().is_stateful() &&
          !HasReaders(*node)) {
        for (const Node* input : node->in_nodes()) Mark(*input, has_lost_reader);
        graph.RemoveNode(node);
      } else if (IsPlanned(node)) {
        TF_RETURN_IF_ERROR(CutDeadInputs(options, *node, has_lost_reader));
      }
    }
    tensorflow::FixupSourceAndSinkEdges(&graph);
    return absl::OkStatus();
  }

 private:
  static void Mark(const Node& node, std::vector<bool>& marks) { marks[node.id()] = true; }

  static absl::Status CutDeadInputs(const tensorflow::GraphOptimizationPassOptions& options,
                                    Node& node, std::vector<bool>& has_lost_reader) {
    Graph& graph = **options.graph;
    std::vector<bool> is_needed(node.num_outputs(), false);
    for (const Edge* edge : node.out_edges()) {
      if (!edge->IsControlEdge()) is_needed[edge->src_output()] = true;
    }
    const absl::StatusOr<std::vector<bool>> is_live =
        FindLiveInputs(node.def(), is_needed, *options.flib_def);
    // The kernel reports a faulty function, if the op is ever run.
    if (!is_live.ok()) return absl::OkStatus();
    if (options.is_function_graph) {
      std::vector<int> unused;
      for (int i = 0; i < is_needed.size(); ++i) {
        if (!is_needed[i]) unused.push_back(i);
      }
      node.AddAttr(kUnusedOutputsAttr, unused);
    }
    const std::vector<const Edge*> edges(node.in_edges().begin(), node.in_edges().end());
    for (const Edge* edge : edges) {
      if (edge->IsControlEdge() || (*is_live)[edge->dst_input()]) continue;
      Node* source = edge->src();
      const int input = edge->dst_input();
      if (source->IsArg() || source->IsConstant()) continue;
      TF_ASSIGN_OR_RETURN(Node * empty, AddEmptyConstant(graph, node.input_type(input), node));
      TF_RETURN_IF_ERROR(graph.UpdateEdge(empty, 0, &node, input));
      Mark(*source, has_lost_reader);
    }
    return absl::OkStatus();
  }
};

// Picks the kernels that stack and unstack a planned op's lists without copying them.
class ListKernelPass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (options.graph == nullptr || *options.graph == nullptr) return absl::OkStatus();
    for (Node* node : (*options.graph)->op_nodes()) {
      if (!IsPlanned(node)) continue;
      std::vector<Node*> readers(node->out_nodes().begin(), node->out_nodes().end());
      while (!readers.empty()) {
        Node* reader = readers.back();
        readers.pop_back();
        Label(*reader, "TensorListStack", *node);
        if (!reader->IsIdentity()) continue;
        for (const Edge* edge : reader->out_edges()) {
          if (!edge->IsControlEdge()) readers.push_back(edge->dst());
        }
      }
      for (Node* source : node->in_nodes()) Label(*source, "TensorListFromTensor", *node);
    }
    return absl::OkStatus();
  }

 private:
  static void Label(Node& node, std::string_view op, const Node& planned) {
    if (node.type_string() == op && node.assigned_device_name() == planned.assigned_device_name() &&
        node.attrs().Find(kKernelLabelAttr) == nullptr) {
      node.AddAttr(kKernelLabelAttr, kListKernelLabel);
    }
  }
};

}  // namespace
}  // namespace sluice

namespace tensorflow {

REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 1, sluice::DeadInputPass);
REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 1, sluice::ListKernelPass);

}  // namespace tensorflow
