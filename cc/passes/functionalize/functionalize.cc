// Runs the stages on a graph and on each function that it reaches.
#include "cc/passes/functionalize/functionalize.h"

#include <algorithm>
#include <deque>

#include "cc/passes/functionalize/signatures.h"
#include "cc/passes/functionalize/stages.h"
#include "tensorflow/core/lib/strings/proto_serialization.h"
#include "tensorflow/core/platform/errors.h"

namespace sluice {
namespace functionalize {
namespace {

using tensorflow::FunctionDef;
using tensorflow::GraphDef;
using tensorflow::NameAttrList;
using Attrs = google::protobuf::Map<std::string, AttrValue>;
using NodeDefs = google::protobuf::RepeatedPtrField<NodeDef>;
using Names = absl::flat_hash_set<std::string>;

// A function that calls itself with ever new attributes has no end of versions.
constexpr int kMostVersionsOfFunction = 1024;

class Converter {
 public:
  Converter(const FunctionalizeOptions& options, GraphDef* graph_def)
      : options_(options), graph_def_(graph_def), library_(graph_def->mutable_library()) {
    for (const auto& entry : graph_def->library().gradient()) {
      gradients_.try_emplace(entry.function_name(), entry.gradient_func());
    }
  }

  void Run() {
    auto& functions = *graph_def_->mutable_library()->mutable_function();
    const int originals = functions.size();
    std::vector<std::string> spare;
    if (options_.include_functions) {
      FindFunctionsToConvert();
      const Names reached = Reachable(Callees(graph_def_->node()));
      for (const FunctionDef& function : functions) {
        const std::string& name = function.signature().name();
        if (!options_.outputs && !reached.contains(name) && !to_convert_.contains(name)) {
          spare.push_back(name);
        }
      }
    }
    ConvertGraph();
    if (!options_.include_functions) return;
    RedirectCalls(graph_def_->mutable_node());
    for (int next = originals; next < functions.size() || !pending_.empty();) {
      if (next < functions.size()) {
        RenameListItems(ListCalls(functions[next]), &functions[next]);
        RedirectCalls(functions[next++].mutable_node_def());
      } else {
        ConvertFunction(pending_.front().first, pending_.front().second);
        pending_.pop_front();
      }
    }
    for (std::string& name : Callees(graph_def_->node())) spare.push_back(std::move(name));
    KeepOnly(Reachable(std::move(spare)));
  }

 private:
  std::vector<std::string> Callees(const NodeDefs& nodes) const {
    std::vector<std::string> names;
    const auto add = [&](const std::string& name) {
      if (library_.FindFunction(name)) names.push_back(name);
    };
    for (const NodeDef& node : nodes) {
      add(node.op());
      ForEachFunctionAttr(node, [&](const NameAttrList& function) { add(function.name()); });
    }
    return names;
  }

  std::vector<std::string> Callees(const FunctionDef& function) const {
    std::vector<std::string> names = Callees(function.node_def());
    const auto gradient = gradients_.find(function.signature().name());
    if (gradient != gradients_.end() && library_.FindFunction(gradient->second)) {
      names.push_back(gradient->second);
    }
    return names;
  }

  template <typename Neighbours>
  static Names Closure(std::vector<std::string> pending, Neighbours neighbours) {
    Names seen;
    while (!pending.empty()) {
      const std::string name = std::move(pending.back());
      pending.pop_back();
      if (!seen.insert(name).second) continue;
      for (const std::string& next : neighbours(name)) pending.push_back(next);
    }
    return seen;
  }

  Names Reachable(std::vector<std::string> roots) const {
    return Closure(std::move(roots),
                   [&](const std::string& name) { return Callees(*library_.FindFunction(name)); });
  }

  bool IsRejected(const std::string& function, const std::string& node) const {
    return !options_.rejected.empty() && options_.rejected.count({function, node});
  }

  bool HasWork(const FunctionDef& function) const {
    return absl::c_any_of(function.node_def(), [&](const NodeDef& node) {
      return IsV1ControlFlow(node.op()) && !IsRejected(function.signature().name(), node.name());
    });
  }

  // A converted function takes a new name, so its callers change too.
  void FindFunctionsToConvert() {
    absl::flat_hash_map<std::string, std::vector<std::string>> callers;
    std::vector<std::string> with_work;
    for (const FunctionDef& function : graph_def_->library().function()) {
      const std::string& name = function.signature().name();
      for (const std::string& callee : Callees(function)) callers[callee].push_back(name);
      if (HasWork(function)) with_work.push_back(name);
    }
    to_convert_ = Closure(with_work, [&](const std::string& name) { return callers[name]; });
  }

  // The nodes that call a function whose converted form returns each item of a list on its own.
  ListSignatures ListCalls(const FunctionDef& function) const {
    ListSignatures calls;
    for (const NodeDef& node : function.node_def()) {
      if (!to_convert_.contains(node.op())) continue;
      const tensorflow::OpDef& callee = library_.FindFunction(node.op())->signature();
      if (absl::c_any_of(callee.output_arg(), IsList)) calls[node.name()] = &callee;
    }
    return calls;
  }

  void RedirectCalls(NodeDefs* nodes) {
    if (to_convert_.empty()) return;
    for (NodeDef& node : *nodes) {
      ForEachFunctionAttr(&node, [&](NameAttrList* function) {
        Redirect(function->mutable_name(), function->mutable_attr());
      });
      Redirect(node.mutable_op(), node.mutable_attr());
    }
  }

  void Redirect(std::string* callee, Attrs* attrs) {
    if (!to_convert_.contains(*callee)) return;
    const FunctionDef& original = *library_.FindFunction(*callee);
    *callee = ConvertedName(*callee, *attrs);
    for (const auto& declared : original.signature().attr()) attrs->erase(declared.name());
  }

  // Names the version of a function for these attributes, and queues it if it is new.
  std::string ConvertedName(const std::string& name, const Attrs& attrs) {
    if (!to_convert_.contains(name)) return name;
    const FunctionDef& original = *library_.FindFunction(name);
    auto [hashed, is_first] = hashed_names_.try_emplace(name);
    if (is_first) hashed->second = NameByContent(name, original);
    NameAttrList call;
    call.set_name(name);
    for (const auto& declared : original.signature().attr()) {
      const auto given = attrs.find(declared.name());
      if (given != attrs.end()) {
        call.mutable_attr()->insert(*given);
      } else if (declared.has_default_value()) {
        call.mutable_attr()->insert({declared.name(), declared.default_value()});
      }
    }
    const std::string version =
        call.attr().empty() ? hashed->second : NameByContent(hashed->second, call);
    Names& versions = versions_[name];
    if (versions.insert(version).second) pending_.push_back({version, std::move(call)});
    if (versions.size() > kMostVersionsOfFunction) {
      Refuse("function '", name, "' is called with more than ", kMostVersionsOfFunction,
             " sets of attributes");
    }
    return version;
  }

  // Returns whether any node changed.
  bool ConvertBody(Graph& graph, Body& body, const std::string& function) {
    NodeSet rejected;
    for (const Node* node : body.nodes) {
      if (node->kind != Kind::kOp && IsRejected(function, node->name())) rejected.insert(node);
    }
    const bool thawed = ThawAssignments(graph, body);
    const Nodes in_file_order = std::exchange(body.nodes, graph.Sorted(body.nodes));
    LeaveRejectedConstructs(body.nodes, rejected);
    if (absl::c_all_of(body.nodes, [&](const Node* node) {
          return node->kind == Kind::kOp || node->kind == Kind::kArgument ||
                 (node->kind == Kind::kTrigger && !rejected.empty());
        })) {
      if (!thawed) body.nodes = in_file_order;
      return thawed;
    }
    RemoveReferenceFlow(graph, body);
    InferShapes(graph, library_, body.nodes, graph_def_->versions().producer());
    AssignConditions(graph, body.nodes);
    SliceLoops(graph, body);
    StructureLoops(graph, library_, body, /*counted=*/!options_.for_execution);
    StructureConds(graph, library_, body);
    return true;
  }

  void ConvertGraph() {
    Graph graph(graph_def_->GetArena());
    const auto& outputs = options_.outputs;
    Body body = ReadGraph(graph, library_, graph_def_, outputs.value_or(std::vector<std::string>()),
                          /*prune=*/outputs && !options_.for_execution);
    body.usage = options_.for_execution ? Usage::kWhole
                 : outputs              ? Usage::kRequested
                                        : Usage::kAnyNode;
    const bool rewired = ConvertBody(graph, body, "");
    WriteGraph(graph, body, rewired, graph_def_);
  }

  void ConvertFunction(const std::string& new_name, const NameAttrList& call) {
    const FunctionDef& original = *library_.FindFunction(call.name());
    FunctionDef* function = library_.NewFunction();
    *function = original;
    function->mutable_signature()->set_name(new_name);
    if (HasWork(original) || original.signature().attr_size() > 0 || !ListCalls(original).empty()) {
      function->clear_node_def();
      function->clear_ret();
      function->clear_control_ret();
      try {
        Graph graph(graph_def_->GetArena());
        Body body = ReadFunction(graph, library_, original, call);
        Specialize(body, call, function);
        ConvertBody(graph, body, call.name());
        WriteFunctionBody(graph, library_, body, function);
      } catch (const Refusal& refusal) {
        Refuse("in function '", call.name(), "': ", refusal.what());
      }
    }
    library_.Add(function);
    const auto gradient = gradients_.find(call.name());
    if (gradient == gradients_.end() || gradients_.contains(new_name)) return;
    auto& entry = *graph_def_->mutable_library()->add_gradient();
    entry.set_function_name(new_name);
    entry.set_gradient_func(ConvertedName(gradient->second, call.attr()));
    gradients_[new_name] = entry.gradient_func();
  }

  void KeepOnly(const Names& kept) {
    const auto keep = [&](auto& entries, auto name_of) {
      const auto end =
          std::stable_partition(entries.pointer_begin(), entries.pointer_end(),
                                [&](const auto* entry) { return kept.contains(name_of(*entry)); });
      const int count = end - entries.pointer_begin();
      entries.DeleteSubrange(count, entries.size() - count);
    };
    auto& library = *graph_def_->mutable_library();
    keep(*library.mutable_function(), [](auto& entry) { return entry.signature().name(); });
    keep(*library.mutable_gradient(), [](auto& entry) { return entry.function_name(); });
    keep(*library.mutable_registered_gradients(),
         [](auto& entry) { return entry.gradient_func(); });
  }

  const FunctionalizeOptions& options_;
  GraphDef* graph_def_;
  Library library_;
  absl::flat_hash_map<std::string, std::string> gradients_, hashed_names_;
  Names to_convert_;
  absl::flat_hash_map<std::string, Names> versions_;
  std::deque<std::pair<std::string, NameAttrList>> pending_;
};

}  // namespace
}  // namespace functionalize

absl::Status Functionalize(const FunctionalizeOptions& options, tensorflow::GraphDef* graph) {
  const bool had_library = graph->has_library();
  try {
    functionalize::Converter(options, graph).Run();
  } catch (const functionalize::Refusal& refusal) {
    return absl::InvalidArgumentError(refusal.what());
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat("the conversion failed: ", error.what()));
  }
  if (!had_library && graph->library().function_size() == 0) graph->clear_library();
  return absl::OkStatus();
}

absl::StatusOr<std::string> FunctionalizeSerialized(const FunctionalizeOptions& options,
                                                    std::string_view graph) {
  google::protobuf::ArenaOptions blocks;
  blocks.max_block_size = 1 << 22;
  google::protobuf::Arena arena(blocks);
  auto* graph_def = google::protobuf::Arena::Create<tensorflow::GraphDef>(&arena);
  if (!graph_def->ParseFromString(graph)) return absl::InvalidArgumentError("not a GraphDef");
  TF_RETURN_IF_ERROR(Functionalize(options, graph_def));
  std::string bytes;
  if (!tensorflow::SerializeToStringDeterministic(*graph_def, &bytes)) {
    return absl::InvalidArgumentError("the converted graph is larger than 2 GiB");
  }
  return bytes;
}

bool IsV1ControlFlow(std::string_view op) {
  return functionalize::KindOf(op) != functionalize::Kind::kOp;
}

}  // namespace sluice
