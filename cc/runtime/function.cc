#include "cc/runtime/function.h"

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "cc/ops/op_names.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/graph/tensor_id.h"

namespace sluice {
namespace {

using tensorflow::FunctionDef;
using tensorflow::NodeProperties;

// Dead tensors and reference edges exist only in TensorFlow's executor, and some ops have no kernel
// until the graph passes ahead of it have replaced them.
bool NeedsExecutor(const NodeProperties& node) {
  static const auto& ops = *new absl::flat_hash_set<std::string_view>{
      "Switch",        "_SwitchN",         "Merge",         "Enter",     "Exit",
      "NextIteration", "ControlTrigger",   "_Recv",         "_HostRecv", "_Send",
      "_HostSend",     "SymbolicGradient", "ParallelConcat"};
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

class SizeCounter {
 public:
  explicit SizeCounter(const tensorflow::FunctionLibraryDefinition& library) : library_(library) {}

  int64_t OfNode(const tensorflow::NodeDef& node, int depth) {
    int64_t size = 1 + OfFunction(node.op(), depth);
    for (const auto& [name, value] : node.attr()) {
      if (value.has_func()) size += OfFunction(value.func().name(), depth);
      for (const auto& callee : value.list().func()) size += OfFunction(callee.name(), depth);
    }
    return std::min(size, kMaxInlinedNodes + 1);
  }

 private:
  int64_t OfFunction(const std::string& name, int depth) {
    const FunctionDef* function = library_.Find(name);
    if (function == nullptr || depth > kMaxNesting) return 0;
    // Entering the function first ends any recursion.
    if (const auto [known, is_new] = sizes_.try_emplace(function, 0); !is_new) return known->second;
    int64_t size = 0;
    for (const auto& node : function->node_def()) size += OfNode(node, depth + 1);
    return sizes_[function] = size;
  }

  const tensorflow::FunctionLibraryDefinition& library_;
  absl::flat_hash_map<const FunctionDef*, int64_t> sizes_;
};

}  // namespace

int64_t InlinedSize(const tensorflow::NodeDef& node,
                    const tensorflow::FunctionLibraryDefinition& library) {
  return SizeCounter(library).OfNode(node, 0);
}

absl::Status CheckInlinedSize(const tensorflow::NodeDef& node,
                              const tensorflow::FunctionLibraryDefinition& library) {
  if (InlinedSize(node, library) <= kMaxInlinedNodes) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("With its calls inlined, '", node.name(),
                                                 "' has over ", kMaxInlinedNodes, " nodes"));
}

absl::Status CheckListLengths(const tensorflow::NodeDef& node, const tensorflow::OpDef& signature,
                              int64_t limit, tensorflow::AttrSlice placeholders) {
  for (const auto* args : {&signature.input_arg(), &signature.output_arg()}) {
    for (const tensorflow::OpDef::ArgDef& arg : *args) {
      if (arg.number_attr().empty()) continue;
      const tensorflow::AttrValue* length = tensorflow::AttrSlice(node).Find(arg.number_attr());
      if (length != nullptr && length->has_placeholder()) {
        length = placeholders.Find(length->placeholder());
      }
      if (length == nullptr) continue;
      if (length->i() < 0 || length->i() > std::max<int64_t>(limit, node.input_size())) {
        return absl::InvalidArgumentError(absl::StrCat("node '", node.name(),
                                                       "' declares a list of ", length->i(),
                                                       " tensors; the limit is ", limit));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CheckListLengths(const FunctionDef& definition, tensorflow::AttrSlice attrs,
                              SignatureLookup signature_of, int64_t limit) {
  const tensorflow::OpDef& own = definition.signature();
  tensorflow::NodeDef call;
  call.set_name(own.name());
  call.mutable_attr()->insert(attrs.begin(), attrs.end());
  tensorflow::AddDefaultsToNodeDef(own, &call);
  TF_RETURN_IF_ERROR(CheckListLengths(call, own, limit));
  for (const tensorflow::OpDef::ArgDef& result : own.output_arg()) {
    bool is_type_list;
    tensorflow::DataTypeVector types;
    TF_RETURN_IF_ERROR(tensorflow::ArgNumType(call, result, &is_type_list, &types));
    if (types.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("its result '", result.name(), "' is an empty list"));
    }
  }
  for (const tensorflow::NodeDef& node : definition.node_def()) {
    if (const tensorflow::OpDef* signature = signature_of(node.op())) {
      TF_RETURN_IF_ERROR(CheckListLengths(node, *signature, limit, call));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckListLengths(const FunctionDef& definition, tensorflow::AttrSlice attrs,
                              const tensorflow::FunctionLibraryDefinition& library) {
  const auto signature_of = [&](const std::string& op) {
    const tensorflow::OpDef* signature;
    return library.LookUpOpDef(op, &signature).ok() ? signature : nullptr;
  };
  return CheckListLengths(definition, attrs, signature_of, kMaxInlinedNodes);
}

absl::StatusOr<Function> ReadFunction(const FunctionDef& definition, tensorflow::AttrSlice attrs,
                                      const tensorflow::FunctionLibraryDefinition& library) {
  TF_RETURN_IF_ERROR(CheckListLengths(definition, attrs, library));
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
