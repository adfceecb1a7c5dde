// Moves the ops around a function's planned ops into the plan.
//
// There they fuse, share its buffers and need no hand-over between threads. The result is a `Case`
// of one branch. An op that is left out takes all that it depends on with it, so no cycle can form.
// The pass runs last, and so absorbs the very ops that TensorFlow would have run.
#include <map>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "cc/ops/op_names.h"
#include "cc/passes/placement.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/framework/graph_to_functiondef.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/graph/algorithm.h"
#include "tensorflow/core/graph/node_builder.h"

namespace sluice {
namespace {

using tensorflow::Edge;
using tensorflow::Graph;
using tensorflow::Node;
using tensorflow::NodeBuilder;
using tensorflow::NodeDef;

// Larger constants stay outside, where they are not copied.
constexpr size_t kMaxConstantBytes = 4096;
// Beyond this, planning would add more to the first call than a call gains.
constexpr int kMaxNodes = 5000;

bool IsPlanned(const Node* node) { return IsPlannedOp(node->type_string()); }

// Knows which ops always finish by themselves and touch no state but variables, tables and their
// own random streams. Any order that the graph allows suits those, and so does any thread.
class Independence {
 public:
  explicit Independence(const tensorflow::FunctionLibraryDefinition& library) : library_(library) {}

  bool Holds(const NodeDef& node, int depth = 0) {
    static const auto& stateful = *new absl::flat_hash_set<std::string_view>{
        "Assert",           "AssignAddVariableOp", "AssignSubVariableOp", "AssignVariableOp",
        "CheckNumerics",    "LookupTableFindV2",   "Multinomial",         "RandomStandardNormal",
        "RandomUniform",    "RandomUniformInt",    "ReadVariableOp",      "ResourceGather",
        "ResourceGatherNd", "RngReadAndSkip",      "TruncatedNormal",     "VariableShape"};
    bool must_compile = false;
    tensorflow::TryGetNodeAttr(node, kMustCompileAttr, &must_compile);
    if (must_compile) return false;
    if (const std::vector<std::string> callees = CalleesOf(node, library_); !callees.empty()) {
      return absl::c_all_of(callees, [&](const auto& name) { return Holds(name, depth + 1); });
    }
    // Python code may wait for anything, and on the main thread it would turn Ctrl-C into an error.
    if (node.op() == "PyFuncStateless") return false;
    const tensorflow::OpDef* op;
    if (!library_.LookUpOpDef(node.op(), &op).ok() ||
        absl::c_any_of(op->attr(), [](const auto& attr) { return attr.type() == "func"; })) {
      return false;
    }
    return !op->is_stateful() || stateful.contains(node.op()) ||
           absl::c_any_of(kVariableUpdates,
                          [&](const char* prefix) { return absl::StartsWith(node.op(), prefix); });
  }

 private:
  static constexpr const char* kVariableUpdates[] = {"ResourceApply", "ResourceScatter",
                                                     "ResourceSparseApply", "ResourceStridedSlice"};

  bool Holds(const std::string& name, int depth) {
    // A function that calls itself finds the `false`.
    const auto [known, is_new] = functions_.try_emplace(name, false);
    const tensorflow::FunctionDef* function = library_.Find(name);
    // The plan around the function takes one level.
    if (!is_new || function == nullptr || depth >= kMaxNesting ||
        function->attr().contains(kMustCompileAttr)) {
      return known->second;
    }
    const bool holds = absl::c_all_of(function->node_def(), [&](const NodeDef& node) {
      return node.op() != "Switch" && node.op() != "Enter" && Holds(node, depth);
    });
    return functions_[name] = holds;
  }

  const tensorflow::FunctionLibraryDefinition& library_;
  absl::flat_hash_map<std::string, bool> functions_;
};

bool IsSmallConstant(const Node& node) {
  return node.IsConstant() && node.def().ByteSizeLong() <= kMaxConstantBytes;
}

// A later pass joins these with their neighbours or their gradients, or has them cache their
// constant weights.
bool AwaitsOneDnn(const Node& node) {
  const std::string& op = node.type_string();
  constexpr std::string_view kFamilies[] = {"BatchNorm", "Conv", "LRN", "Pool", "uantize"};
  return absl::c_any_of(kFamilies, [&](auto family) { return absl::StrContains(op, family); }) ||
         (absl::StartsWith(op, "_") &&
          absl::c_any_of(node.in_nodes(), [](const Node* input) { return input->IsConstant(); }));
}

// In dependency order. Empty if no planned op would be among them.
std::vector<Node*> ChooseNodes(const Graph& graph,
                               const tensorflow::FunctionLibraryDefinition& library) {
  if (graph.num_op_nodes() > kMaxNodes || absl::c_none_of(graph.op_nodes(), IsPlanned)) return {};
  const std::string& device = graph.op_nodes().begin()->assigned_device_name();
  for (const Node* node : graph.op_nodes()) {
    if (node->IsControlFlow() || absl::c_any_of(node->output_types(), tensorflow::IsRefType) ||
        node->assigned_device_name() != device) {
      return {};
    }
  }
  Independence independence(library);
  std::vector<Node*> readers_first, chosen;
  tensorflow::GetPostOrder(graph, &readers_first, tensorflow::NodeComparatorID());
  std::vector<bool> stays(graph.num_node_ids(), false);
  for (Node* node : readers_first) {
    if (!node->IsOp() || node->IsRetval()) continue;
    if (stays[node->id()] || node->IsArg() || (node->IsConstant() && !IsSmallConstant(*node)) ||
        AwaitsOneDnn(*node) || (!IsPlanned(node) && !CalleesOf(node->def(), library).empty()) ||
        !independence.Holds(node->def())) {
      for (const Node* input : node->in_nodes()) stays[input->id()] = true;
    } else {
      chosen.push_back(node);
    }
  }
  if (absl::c_none_of(chosen, IsPlanned)) return {};
  absl::c_reverse(chosen);
  return chosen;
}

// Copies nodes into a function's graph, and notes the edges that cross into and out of it.
class Outline {
 public:
  explicit Outline(const tensorflow::FunctionLibraryDefinition& library) : body_(&library) {}

  // Takes the nodes in dependency order.
  absl::Status Add(const Node& node) {
    Node* copy = body_.CopyNode(&node);
    copy->set_requested_device("");
    copy->set_assigned_device_name("");
    copies_[&node] = copy;
    is_stateful_ |= node.op_def().is_stateful();
    for (const Edge* edge : node.in_edges()) {
      Node* source = edge->src();
      const bool is_free_constant =
          IsSmallConstant(*source) &&
          absl::c_all_of(source->in_nodes(), [](const Node* input) { return input->IsSource(); });
      if (is_free_constant && !copies_.contains(source)) TF_RETURN_IF_ERROR(Add(*source));
      if (copies_.contains(source)) {
        body_.AddEdge(copies_[source], edge->src_output(), copy, edge->dst_input());
      } else if (!edge->IsControlEdge()) {
        TF_ASSIGN_OR_RETURN(Node * argument, ArgumentFor(source, edge->src_output()));
        body_.AddEdge(argument, 0, copy, edge->dst_input());
      } else if (source->IsOp()) {
        awaited_.push_back(source);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Replace(const std::vector<Node*>& nodes,
                       const tensorflow::GraphOptimizationPassOptions& options) {
    Graph& graph = **options.graph;
    absl::flat_hash_set<std::string_view> must_run;
    for (const auto& [output, name] : options.function_def->control_ret()) must_run.insert(name);
    std::vector<const Edge*> exits;
    tensorflow::DataTypeVector result_types;
    std::vector<Node*> followers;
    for (const Node* node : nodes) {
      for (const Edge* edge : node->out_edges()) {
        if (!edge->dst()->IsRetval()) continue;
        if (edge->IsControlEdge()) {
          must_run.insert(node->name());
          followers.push_back(edge->dst());
          continue;
        }
        TF_RETURN_IF_ERROR(NodeBuilder(body_.NewName("result"), "_Retval")
                               .Input(copies_[node], edge->src_output())
                               .Attr("index", static_cast<int>(exits.size()))
                               .Finalize(&body_, nullptr));
        exits.push_back(edge);
        result_types.push_back(node->output_type(edge->src_output()));
      }
      is_stateful_ |= must_run.contains(node->name());
    }
    TF_ASSIGN_OR_RETURN(const tensorflow::NameAttrList function, AddFunction(must_run, options));

    const std::string device = nodes[0]->assigned_device_name();
    Node *index, *plan;
    TF_RETURN_IF_ERROR(NodeBuilder(graph.NewName("sluice_plan/index"), "Const")
                           .Attr("dtype", tensorflow::DT_INT32)
                           .Attr("value", tensorflow::Tensor(0))
                           .AssignedDevice(device)
                           .Finalize(&graph, &index));
    TF_RETURN_IF_ERROR(NodeBuilder(graph.NewName("sluice_plan"),
                                   is_stateful_ ? "SluiceCase" : "SluiceStatelessCase")
                           .Input(index)
                           .Input(inputs_)
                           .ControlInputs(awaited_)
                           .Attr("Tout", result_types)
                           .Attr("branches", std::vector{function})
                           .Attr(kIndependentAttr, true)
                           .AssignedDevice(device)
                           .Finalize(&graph, &plan));
    for (int i = 0; i < exits.size(); ++i) {
      TF_RETURN_IF_ERROR(graph.UpdateEdge(plan, i, exits[i]->dst(), 0));
    }
    for (Node* follower : followers) graph.AddControlEdge(plan, follower);
    for (Node* node : nodes) graph.RemoveNode(node);
    tensorflow::FixupSourceAndSinkEdges(&graph);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Node*> ArgumentFor(Node* source, int port) {
    Node*& argument = arguments_[{source, port}];
    if (argument != nullptr) return argument;
    TF_RETURN_IF_ERROR(NodeBuilder(body_.NewName("argument"), "_Arg")
                           .Attr("T", source->output_type(port))
                           .Attr("index", static_cast<int>(inputs_.size()))
                           .Finalize(&body_, &argument));
    inputs_.emplace_back(source, port);
    return argument;
  }

  absl::StatusOr<tensorflow::NameAttrList> AddFunction(
      const absl::flat_hash_set<std::string_view>& must_run,
      const tensorflow::GraphOptimizationPassOptions& options) {
    tensorflow::FunctionDef function;
    const auto control_output = [&](const Node* node) -> std::optional<std::string> {
      if (!must_run.contains(node->name())) return std::nullopt;
      return node->name();
    };
    TF_RETURN_IF_ERROR(tensorflow::GraphToFunctionDef(body_, "plan", control_output, &function));
    // Errors then name the function as Python knows it.
    tensorflow::NameAttrList reference;
    reference.set_name(absl::StrCat(options.function_def->signature().name(), kCopyInfix,
                                    absl::Hex(tensorflow::FunctionDefHash(function))));
    function.mutable_signature()->set_name(reference.name());
    TF_RETURN_IF_ERROR(options.flib_def->AddFunctionDef(std::move(function)));
    return reference;
  }

  Graph body_;
  absl::flat_hash_map<const Node*, Node*> copies_;
  std::map<std::pair<const Node*, int>, Node*> arguments_;
  std::vector<NodeBuilder::NodeOut> inputs_;
  std::vector<Node*> awaited_;
  bool is_stateful_ = false;
};

class AbsorbPass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    // A session shares each stateful kernel between the graphs of different fetches.
    if (!options.is_function_graph || options.function_def == nullptr || options.graph == nullptr ||
        *options.graph == nullptr || options.flib_def == nullptr) {
      return absl::OkStatus();
    }
    const std::vector<Node*> nodes = ChooseNodes(**options.graph, *options.flib_def);
    if (nodes.empty()) return absl::OkStatus();
    Outline outline(*options.flib_def);
    for (const Node* node : nodes) TF_RETURN_IF_ERROR(outline.Add(*node));
    return outline.Replace(nodes, options);
  }
};

}  // namespace
}  // namespace sluice

namespace tensorflow {

REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 100, sluice::AbsorbPass);

}  // namespace tensorflow
