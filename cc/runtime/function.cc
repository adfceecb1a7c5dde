#include "cc/runtime/function.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/graph/tensor_id.h"

namespace sluice {
namespace {

using tensorflow::FunctionDef;
using tensorflow::NodeProperties;

// Dead tensors and reference edges exist only in TensorFlow's executor.
bool NeedsExecutor(const NodeProperties& node) {
  static const auto& ops = *new absl::flat_hash_set<std::string_view>{
      "Switch",         "_SwitchN", "Merge",     "Enter", "Exit",      "NextIteration",
      "ControlTrigger", "_Recv",    "_HostRecv", "_Send", "_HostSend", "SymbolicGradient"};
  return ops.contains(node.node_def.op()) ||
         absl::c_any_of(node.input_types, tensorflow::IsRefType) ||
         absl::c_any_of(node.output_types, tensorflow::IsRefType);
}

// Keeps the nodes in their written order as far as their inputs allow.
absl::Status SortNodes(Function& function) {
  enum Mark { kNew, kOpen, kDone };
  std::vector<Mark> marks(function.nodes.size(), kNew);
  std::vector<std::pair<int, int>> stack;
  for (int start = 0; start < marks.size(); ++start) {
    if (marks[start] == kNew) stack.emplace_back(start, 0);
    while (!stack.empty()) {
      const auto [node, next] = stack.back();
      marks[node] = kOpen;
      if (next == function.inputs[node].size()) {
        marks[node] = kDone;
        function.order.push_back(node);
        stack.pop_back();
        continue;
      }
      ++stack.back().second;
      const int input = function.inputs[node][next].node;
      if (marks[input] == kOpen) {
        return absl::InvalidArgumentError(
            absl::StrCat("node '", function.nodes[input]->node_def.name(), "' depends on itself"));
      }
      if (marks[input] == kNew) stack.emplace_back(input, 0);
    }
  }
  return absl::OkStatus();
}

absl::Status ConnectNodes(const FunctionDef& definition, Function& function) {
  absl::flat_hash_map<std::string_view, int> by_name;
  for (int i = 0; i < function.nodes.size(); ++i) {
    by_name.emplace(function.nodes[i]->node_def.name(), i);
  }
  for (const auto& node : function.nodes) {
    std::vector<Function::Edge>& edges = function.inputs.emplace_back();
    for (const std::string& input : node->node_def.input()) {
      const tensorflow::TensorId id = tensorflow::ParseTensorName(input);
      const auto found = by_name.find(id.node());
      if (found == by_name.end() ||
          id.index() >= static_cast<int>(function.nodes[found->second]->output_types.size())) {
        return absl::InvalidArgumentError(absl::StrCat("node '", node->node_def.name(), "' reads '",
                                                       input, "', which is missing"));
      }
      edges.push_back({found->second, id.index()});
    }
  }
  for (const auto& [output, name] : definition.control_ret()) {
    const auto found = by_name.find(name);
    if (found == by_name.end())
      return absl::InvalidArgumentError(absl::StrCat("its control output '", name, "' is missing"));
    function.must_run.push_back(found->second);
  }
  absl::c_sort(function.must_run);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Function> ReadFunction(const FunctionDef& definition, tensorflow::AttrSlice attrs,
                                      const tensorflow::FunctionLibraryDefinition& library) {
  tensorflow::InstantiationResult instance;
  TF_RETURN_IF_ERROR(tensorflow::InstantiateFunction(
      definition, attrs,
      [&](const std::string& op, const tensorflow::OpDef** signature) {
        return library.LookUpOpDef(op, signature);
      },
      &instance));
  Function function;
  function.argument_types = instance.arg_types;
  function.result_types = instance.ret_types;
  for (tensorflow::NodeDef& def : instance.nodes) {
    const tensorflow::OpDef* signature;
    TF_RETURN_IF_ERROR(library.LookUpOpDef(def.op(), &signature));
    tensorflow::AddDefaultsToNodeDef(*signature, &def);
    // A call may carry attributes that its function does not declare.
    if (!library.Contains(def.op())) {
      TF_RETURN_IF_ERROR(tensorflow::ValidateNodeDef(def, *signature));
    }
    auto& node = function.nodes.emplace_back();
    TF_RETURN_IF_ERROR(NodeProperties::CreateFromNodeDef(std::move(def), &library, &node));
    function.needs_executor |= NeedsExecutor(*node);
  }
  TF_RETURN_IF_ERROR(ConnectNodes(definition, function));
  if (!function.needs_executor) TF_RETURN_IF_ERROR(SortNodes(function));
  return function;
}

}  // namespace sluice
