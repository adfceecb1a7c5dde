// Writes the working graph back as a GraphDef or as functions. Each node is written once.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "cc/passes/functionalize/stages.h"
#include "tensorflow/core/framework/node_def_util.h"

namespace sluice::functionalize {
namespace {

using tensorflow::FunctionDef;

// The end of `name`, in the alphabet that signatures allow.
std::string Identifier(absl::string_view name) {
  constexpr size_t kLongest = 48;
  std::string result(name.substr(name.size() - std::min(name.size(), kLongest)));
  for (char& c : result) c = absl::ascii_isalnum(c) ? absl::ascii_tolower(c) : '_';
  return !result.empty() && absl::ascii_isalpha(result[0]) ? result : "v" + result;
}

// Bypasses the Identity nodes that conversion left, and drops waits for nodes that are ready from
// the start. Returns the nodes that the body still needs.
Nodes Simplify(Graph& graph, Body& body, Nodes roots, bool in_function) {
  const auto needed = [&] {
    Nodes all = roots;
    all.insert(all.end(), body.targets.begin(), body.targets.end());
    for (const Value& result : body.results) all.push_back(result.node);
    return graph.Sorted(all);
  };
  NodeSet bypassed, ready;
  const auto resolve = [&](Value& value) {
    if (bypassed.contains(value.node)) value = value.node->inputs[0];
  };
  // Waits stay on their own nodes. Once TensorFlow inlines a function, waiting for an argument or
  // for one result of a call is not the same as waiting for the call.
  const auto tidy = [&](Nodes& waits) {
    if (waits.empty()) return;
    NodeSet seen;
    const auto idle = [&](Node* node) { return ready.contains(node) || !seen.insert(node).second; };
    waits.erase(std::remove_if(waits.begin(), waits.end(), idle), waits.end());
  };
  // V1 ops that stay need every edge: those carry deadness and put nodes in frames.
  const Nodes nodes = needed();
  const bool structured =
      absl::c_none_of(nodes, [](Node* node) { return KindOf(node->op()) != Kind::kOp; });
  for (Node* node : nodes) {
    absl::c_for_each(node->inputs, resolve);
    tidy(node->controls);
    if (!node->controls.empty() || node->requested || !structured) continue;
    if (node->op() == "Identity") {
      const Value input = node->inputs[0];
      if ((node->generated || input.node->kind == Kind::kArgument) && !input.is_reference() &&
          !node->def->attr().contains("_XlaSharding")) {
        bypassed.insert(node);
      }
      if (ready.contains(input.node)) ready.insert(node);
    } else if ((in_function || node->generated) &&
               (node->op() == "Const" || node->op() == "NoOp")) {
      ready.insert(node);
    }
  }
  absl::c_for_each(body.results, resolve);
  tidy(body.targets);
  return needed();
}

// Drops what the reader filled in, and colocations with nodes that are no longer beside these.
void Finish(const Nodes& nodes) {
  absl::flat_hash_set<absl::string_view> names;
  for (Node* node : nodes) {
    auto& attrs = *node->def->mutable_attr();
    for (const std::string* name : node->defaults) attrs.erase(*name);
    const auto colocation = attrs.find("_class");
    if (colocation == attrs.end()) continue;
    if (names.empty()) {
      for (const Node* each : nodes) names.insert(each->name());
    }
    auto& groups = *colocation->second.mutable_list()->mutable_s();
    const auto stale = [&](absl::string_view group) {
      return absl::ConsumePrefix(&group, "loc:@") && !names.contains(group);
    };
    groups.erase(std::remove_if(groups.begin(), groups.end(), stale), groups.end());
    if (groups.empty()) attrs.erase(colocation);
  }
}

template <typename Namer>
void SpellInputs(Node* node, Namer name_of) {
  for (int i : node->reference_inputs) {
    if (node->inputs[i].is_reference()) continue;
    Refuse(Describe(node), " changes a reference that crosses the edge of a cond or loop and does ",
           "not always come from one variable");
  }
  node->def->clear_input();
  for (const Value& input : node->inputs) node->def->add_input(name_of(input));
  for (const Node* control : node->controls) node->def->add_input("^" + control->name());
}

// "node:output:index", as functions name their tensors.
std::string NameInFunction(Library& library, Value value) {
  const Node* node = value.node;
  if (node->kind == Kind::kArgument) return node->name();
  const tensorflow::OpDef& op = *library.FindSignature(node->op());
  int index = value.port;
  for (const auto& output : op.output_arg()) {
    int length = 1;
    if (!output.number_attr().empty()) length = node->attr(output.number_attr()).i();
    if (!output.type_list_attr().empty()) {
      length = node->attr(output.type_list_attr()).list().type_size();
    }
    if (index < length) return absl::StrCat(node->name(), ":", output.name(), ":", index);
    index -= length;
  }
  Refuse(Describe(node), " has no output ", value.port);
}

}  // namespace

State WriteFunctionBody(Graph& graph, Library& library, Body& body, FunctionDef* out) {
  for (Node* node : body.nodes) {
    if (node->state >= State::kScratch) body.targets.push_back(node);
  }
  Nodes nodes = Simplify(graph, body, {}, /*in_function=*/true);
  nodes.erase(std::remove_if(nodes.begin(), nodes.end(),
                             [](Node* node) { return node->kind == Kind::kArgument; }),
              nodes.end());
  const auto name_of = [&](Value value) { return NameInFunction(library, value); };
  tensorflow::OpDef& signature = *out->mutable_signature();
  for (int i = 0; i < body.results.size(); ++i) {
    // TensorFlow's gradients take a returned argument for a loop invariant, and want each other
    // result to be a tensor of its own.
    Value result = body.results[i];
    if (i >= body.arguments.size() || result.node != body.arguments[i]) {
      nodes.push_back(graph.AddIdentity("Identity", result));
      InheritPlacement(result.node, nodes.back());
      result = {nodes.back(), 0};
    }
    (*out->mutable_ret())[signature.output_arg(i).name()] = name_of(result);
  }
  signature.clear_control_output();
  for (const Node* target : body.targets) {
    signature.add_control_output(target->name());
    (*out->mutable_control_ret())[target->name()] = target->name();
  }
  State state = State::kPure;
  for (Node* node : nodes) {
    SpellInputs(node, name_of);
    state = std::max(state, node->state);
    out->mutable_node_def()->AddAllocated(node->def);
  }
  Finish(nodes);
  if (state != State::kPure) signature.set_is_stateful(true);
  return state;
}

Function WriteFunction(Graph& graph, Library& library, Body& body, absl::string_view stem) {
  FunctionDef* function = library.NewFunction();
  tensorflow::OpDef& signature = *function->mutable_signature();
  for (int i = 0; i < body.arguments.size(); ++i) {
    Node* argument = body.arguments[i];
    argument->def->set_name(graph.FreshName(Identifier(argument->name())));
    auto& input = *signature.add_input_arg();
    input.set_name(argument->name());
    input.set_type(argument->types[0]);
    auto& attrs = *(*function->mutable_arg_attr())[i].mutable_attr();
    argument->shapes[0].AsProto(attrs["_output_shapes"].mutable_list()->add_shape());
    const AttrValue& sharding = argument->attr("_XlaSharding");
    if (sharding.has_s()) attrs["_XlaSharding"] = sharding;
  }
  for (const Value& result : body.results) {
    auto& output = *signature.add_output_arg();
    output.set_name(graph.FreshName("result"));
    output.set_type(result.type());
  }
  const State state = WriteFunctionBody(graph, library, body, function);
  signature.set_name(NameByContent(Identifier(stem), *function));
  library.Add(function);
  return {signature.name(), state};
}

void WriteGraph(Graph& graph, Body& body, bool rewired, tensorflow::GraphDef* out) {
  Nodes nodes = body.nodes;
  if (rewired) {
    Nodes roots;
    for (Node* node : nodes) {
      const bool always_runs = body.usage == Usage::kWhole && node->state != State::kPure;
      if (always_runs || IsNamed(node, body.usage)) roots.push_back(node);
    }
    nodes = Simplify(graph, body, std::move(roots), /*in_function=*/false);
    for (Node* node : nodes) {
      SpellInputs(node, [](Value value) {
        return value.port ? absl::StrCat(value.node->name(), ":", value.port) : value.node->name();
      });
    }
  }
  Finish(nodes);
  // The arena owns the old nodes, some of which now sit in functions.
  auto& defs = *out->mutable_node();
  defs.UnsafeArenaExtractSubrange(0, defs.size(), nullptr);
  for (Node* node : nodes) defs.AddAllocated(node->def);
}

bool IsNamed(const Node* node, Usage usage) {
  return usage == Usage::kRequested ? node->requested || IsPlaceholder(node)
                                    : !node->generated || node->requested;
}

void SetOutputShapes(Node* node) {
  auto& list = *node->set_attr("output_shapes").mutable_list();
  for (const Shape& shape : node->shapes) shape.AsProto(list.add_shape());
}

void AllowLowering(Node* node) { node->set_attr("_lower_using_switch_merge").set_b(true); }

void SetTypes(Node* node, absl::string_view key, absl::Span<const Value> values) {
  auto& list = *node->set_attr(key).mutable_list();
  for (const Value& value : values) list.add_type(value.type());
}

}  // namespace sluice::functionalize
