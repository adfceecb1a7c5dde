// Reads NodeDefs into the working graph, and checks all that later stages rely on.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "cc/passes/functionalize/stages.h"
#include "cc/runtime/function.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/op_def_util.h"

namespace sluice::functionalize {
namespace {

using tensorflow::OpDef;

constexpr int kNoPort = -1;

// Splits "name:port". The port is kNoPort where none is given.
std::pair<absl::string_view, int> SplitTensorName(absl::string_view name) {
  const size_t colon = name.rfind(':');
  int port;
  if (colon != name.npos && absl::SimpleAtoi(name.substr(colon + 1), &port) && port >= 0) {
    return {name.substr(0, colon), port};
  }
  return {name, kNoPort};
}

State StateOfOp(const OpDef& op) {
  static const auto* const kReaders =
      new absl::flat_hash_set<absl::string_view>{"HashTable",
                                                 "HashTableV2",
                                                 "IsVariableInitialized",
                                                 "LookupTableFindV2",
                                                 "LookupTableSizeV2",
                                                 "ReadVariableOp",
                                                 "ResourceGather",
                                                 "ResourceGatherNd",
                                                 "VarHandleOp",
                                                 "VarIsInitializedOp",
                                                 "Variable",
                                                 "VariableShape",
                                                 "VariableV2",
                                                 "RefIdentity",
                                                 "_Arg",
                                                 "_Retval"};
  const bool takes_reference =
      absl::c_any_of(op.input_arg(), [](const OpDef::ArgDef& arg) { return arg.is_ref(); });
  if ((!op.is_stateful() && !takes_reference) || KindOf(op.name()) != Kind::kOp) {
    return State::kPure;
  }
  if (kReaders->contains(op.name())) return State::kReads;
  const bool scratch =
      absl::StartsWith(op.name(), "Stack") || absl::StartsWith(op.name(), "TensorArray");
  return scratch ? State::kScratch : State::kEffect;
}

void Require(const absl::Status& status) {
  if (!status.ok()) Refuse(status.message());
}

// The function's nodes for these attributes, in the form that they have in a graph.
tensorflow::InstantiationResult Instantiate(Library& library,
                                            const tensorflow::FunctionDef& function,
                                            const tensorflow::NameAttrList& call) {
  const tensorflow::AttrSlice attrs(&call.attr());
  const auto signature_of = [&](const std::string& op) { return library.FindSignature(op); };
  Require(CheckListLengths(function, attrs, signature_of, kMaxListLength));
  const auto find_signature = [&](const std::string& op, const OpDef** signature) {
    *signature = library.FindSignature(op);
    return *signature ? absl::OkStatus() : absl::NotFoundError("unknown op '" + op + "'");
  };
  tensorflow::InstantiationResult result;
  Require(tensorflow::InstantiateFunction(function, attrs, find_signature, &result));
  return result;
}

class Reader {
 public:
  explicit Reader(Library& library) : library_(library) {}

  Body Read(const Nodes& all, const std::vector<std::string>& outputs, bool prune) {
    by_name_.reserve(all.size());
    for (Node* node : all) {
      if (node->name().empty()) Refuse("a ", node->op(), " node has no name");
      if (!by_name_.try_emplace(node->name(), node).second) {
        Refuse("two nodes are named '", node->name(), "'");
      }
    }
    Body body;
    for (const std::string& name : outputs) Request(name, body);
    if (!prune) {
      for (Node* node : all) Reach(node);
    }
    for (size_t i = 0; i < reached_.size(); ++i) Connect(reached_[i]);
    for (Node* node : reached_) RetypeFrozenHandle(node);
    for (Node* node : all) {
      if (!input_types_.contains(node)) continue;
      CheckInputs(node);
      body.nodes.push_back(node);
    }
    return body;
  }

 private:
  void Request(absl::string_view name, Body& body) {
    const bool as_target = absl::ConsumePrefix(&name, "^");
    const auto [node_name, port] = SplitTensorName(name);
    const auto found = by_name_.find(node_name);
    if (found == by_name_.end()) Refuse("the graph has no node named '", node_name, "'");
    Node* node = found->second;
    Reach(node);
    node->requested = true;
    if (port >= static_cast<int>(node->types.size())) {
      Refuse("the graph has no tensor '", name, "': ", Describe(node), " has ", node->types.size(),
             " outputs");
    }
    if (as_target || node->types.empty()) return body.targets.push_back(node);
    body.fetches.push_back({node, std::max(port, 0)});
  }

  void Reach(Node* node) {
    const auto [entry, added] = input_types_.try_emplace(node);
    if (!added) return;
    reached_.push_back(node);
    const OpDef* op = library_.FindSignature(node->op());
    if (!op) Refuse("unknown op '", node->op(), "' in node '", node->name(), "'");
    CompleteAttrs(node, *op);
    Require(CheckListLengths(*node->def, *op, kMaxListLength));
    const absl::Status typed =
        tensorflow::InOutTypesForNode(*node->def, *op, &entry->second, &node->types);
    if (!typed.ok()) Refuse(Describe(node), " is malformed: ", typed.message());
    node->shapes.resize(node->types.size());
    node->kind = KindOf(node->op());
    node->loops_back = node->kind == Kind::kNextIteration;
    node->state = StateOfOp(*op);
    ForEachFunctionAttr(*node->def, [&](const tensorflow::NameAttrList& function) {
      const OpDef* callee = library_.FindSignature(function.name());
      if (callee && callee->is_stateful()) node->state = State::kEffect;
      if (callee || function.name().empty()) return;
      Refuse(Describe(node), " calls '", function.name(), "', which is not in the library");
    });
  }

  void CompleteAttrs(Node* node, const OpDef& op) {
    for (const OpDef::AttrDef& attr : op.attr()) {
      const auto given = node->def->attr().find(attr.name());
      if (given != node->def->attr().end()) {
        const absl::Status valid = tensorflow::ValidateAttrValue(given->second, attr);
        if (valid.ok()) continue;
        Refuse(Describe(node), " has a bad attribute '", attr.name(), "': ", valid.message());
      }
      if (!attr.has_default_value()) {
        Refuse(Describe(node), " lacks the attribute '", attr.name(), "'");
      }
      node->set_attr(attr.name()) = attr.default_value();
      node->defaults.push_back(&attr.name());
    }
  }

  void Connect(Node* node) {
    for (absl::string_view input : node->def->input()) {
      const bool is_control = absl::ConsumePrefix(&input, "^");
      const auto [name, port] = SplitTensorName(input);
      const auto found = by_name_.find(name);
      if (found == by_name_.end()) {
        Refuse(Describe(node), " reads '", input, "', which is not in the graph");
      }
      Node* source = found->second;
      Reach(source);
      if (source->loops_back && (is_control || node->kind != Kind::kMerge)) {
        Refuse(Describe(source), " feeds ", Describe(node), " rather than a Merge's data input");
      }
      if (is_control) {
        node->controls.push_back(source);
      } else if (std::max(port, 0) < source->types.size()) {
        node->inputs.push_back({source, std::max(port, 0)});
      } else {
        Refuse(Describe(node), " reads '", input, "', but ", Describe(source), " has ",
               source->types.size(), " outputs");
      }
    }
  }

  // Freezing puts a constant in place of a resource variable, but can miss the ops that took it.
  void RetypeFrozenHandle(Node* node) {
    const auto forwards = [](const Node* each) {
      return each->kind == Kind::kSwitch || each->kind == Kind::kEnter || each->op() == "Identity";
    };
    tensorflow::DataTypeVector& expected = input_types_.at(node);
    if (expected.empty() || expected[0] != tensorflow::DT_RESOURCE) return;
    const bool is_access = absl::EndsWith(node->op(), "VariableOp");
    if (!is_access && !forwards(node)) return;
    const Node* source = node;
    for (int steps = 0; steps < kMaxNesting && !source->inputs.empty(); ++steps) {
      source = source->inputs[0].node;
      if (!forwards(source)) break;
    }
    if (source->op() != "Const") return;
    const DataType type = tensorflow::BaseType(source->types[0]);
    expected[0] = is_access ? tensorflow::MakeRefType(type) : type;
    if (is_access) return;
    node->set_attr("T").set_type(type);
    node->def->mutable_attr()->erase("_output_shapes");
    absl::c_fill(node->types, type);
  }

  // A value where a reference belongs passes: freezing leaves those, and they are repaired later.
  void CheckInputs(Node* node) {
    const tensorflow::DataTypeVector& expected = input_types_.at(node);
    if (expected.size() != node->inputs.size()) {
      Refuse(Describe(node), " has ", node->inputs.size(), " inputs but takes ", expected.size());
    }
    for (int i = 0; i < expected.size(); ++i) {
      if (tensorflow::IsRefType(expected[i])) node->reference_inputs.push_back(i);
      if (tensorflow::BaseType(expected[i]) == node->inputs[i].type()) continue;
      Refuse("input ", i, " of ", Describe(node), " must be ",
             tensorflow::DataTypeString(expected[i]), ", but ", Describe(node->inputs[i].node),
             " gives ", tensorflow::DataTypeString(node->inputs[i].type()));
    }
  }

  Library& library_;
  absl::flat_hash_map<absl::string_view, Node*> by_name_;
  NodeMap<tensorflow::DataTypeVector> input_types_;  // Of the nodes reached so far.
  Nodes reached_;
};

}  // namespace

Kind KindOf(absl::string_view op) {
  if (op == "_SwitchN") return Kind::kSwitch;
  if (op == "LoopCond") return Kind::kLoopCond;
  if (op == "ControlTrigger") return Kind::kTrigger;
  absl::ConsumePrefix(&op, "Ref");
  if (op == "Switch") return Kind::kSwitch;
  if (op == "Merge") return Kind::kMerge;
  if (op == "Enter") return Kind::kEnter;
  if (op == "Exit") return Kind::kExit;
  return op == "NextIteration" ? Kind::kNextIteration : Kind::kOp;
}

Body ReadGraph(Graph& graph, Library& library, tensorflow::GraphDef* graph_def,
               const std::vector<std::string>& outputs, bool prune) {
  Nodes all;
  for (NodeDef& def : *graph_def->mutable_node()) all.push_back(graph.Adopt(&def));
  return Reader(library).Read(all, outputs, prune);
}

Body ReadFunction(Graph& graph, Library& library, const tensorflow::FunctionDef& function,
                  const tensorflow::NameAttrList& call) {
  tensorflow::InstantiationResult instance = Instantiate(library, function, call);
  Nodes all;
  for (NodeDef& def : instance.nodes) {
    all.push_back(graph.Adopt(&(*graph.NewDef() = std::move(def))));
  }
  std::vector<std::string> targets;
  for (const auto& [name, node] : function.control_ret()) targets.push_back("^" + node);
  absl::c_sort(targets);
  Body body = Reader(library).Read(all, targets, /*prune=*/false);

  // Instantiation puts the arguments first and the returns last.
  const int results = instance.ret_types.size();
  for (int i = 0; i < instance.arg_types.size(); ++i) {
    body.arguments.push_back(body.nodes[i]);
    body.nodes[i]->state = State::kPure;
    body.nodes[i]->kind = Kind::kArgument;
  }
  for (auto node = body.nodes.end() - results; node != body.nodes.end(); ++node) {
    body.results.push_back((*node)->inputs[0]);
  }
  body.nodes.resize(body.nodes.size() - results);
  return body;
}

}  // namespace sluice::functionalize
