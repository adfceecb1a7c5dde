// Handles reference variables, which TensorFlow's functions cannot pass in or out.
//
// A reference that always names one variable needs no passing: a second variable node with the
// same shared name yields it wherever it is wanted. The V1 ops that carried it then carry a
// token, which keeps their order and their deadness.
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "cc/passes/functionalize/stages.h"

namespace sluice::functionalize {
namespace {

bool ForwardsReference(const Node* node) {
  return node->kind != Kind::kOp && absl::StartsWith(node->op(), "Ref");
}

// Turns RefSwitch into Switch, and so on, for values of `type`.
void ForwardValues(Node* node, DataType type) {
  node->def->set_op(std::string(absl::StripPrefix(node->op(), "Ref")));
  node->def->clear_experimental_type();
  node->set_attr("T").set_type(type);
  node->reference_inputs.clear();
  node->state = State::kPure;
  for (DataType& output : node->types) {
    if (tensorflow::IsRefType(output)) output = type;
  }
}

// Makes an update of a frozen variable compute the value that it would have stored.
void Thaw(Graph& graph, Node* node) {
  const std::string op = node->op();
  const DataType type = node->inputs[0].type();
  // A Switch passes on its deadness by its outputs only.
  const auto wait_for = [&](Value input) {
    node->controls.push_back(graph.AddIdentity(node->name() + "/frozen", input));
  };
  if (op == "ReadVariableOp") return BecomeIdentity(node, node->inputs);
  if (absl::EndsWith(op, "VariableOp")) {
    absl::c_for_each(node->inputs, wait_for);
    return BecomeNoOp(node);
  }
  if (op == "Assign") {
    wait_for(node->inputs[0]);
    return BecomeIdentity(node, {node->inputs[1]});
  }
  if (op == "IsVariableInitialized") {
    Node* read = graph.AddIdentity(node->name() + "/frozen", node->inputs[0]);
    return BecomeIdentity(node, {{graph.AddConstant(node->name() + "/yes", true, {read})}});
  }
  if (op == "AssignAdd" || op == "AssignSub") {
    Become(node, op == "AssignAdd" ? "Add" : "Sub");
  } else if (op == "ScatterUpdate" || op == "ScatterAdd" || op == "ScatterSub") {
    const Value indices = node->inputs[1];
    Node* axis = graph.AddConstant(node->name() + "/axis", -1,
                                   {graph.AddIdentity(node->name() + "/rows", indices)});
    Node* column = graph.Add("ExpandDims", node->name() + "/indices", {indices, {axis}});
    column->set_attr("T").set_type(indices.type());
    column->set_attr("Tdim").set_type(tensorflow::DT_INT32);
    AddOutput(column, indices.type(), Shape());
    Become(node, "Tensor" + op);
    node->set_attr("Tindices").set_type(indices.type());
    node->set_attr("bad_indices_policy").set_s("");
    node->inputs[1] = {column};
  } else {
    Refuse(Describe(node), " updates ", Describe(node->inputs[node->reference_inputs[0]].node),
           ", which is not a variable; name the outputs you need to leave it out");
  }
  node->set_attr("T").set_type(type);
  node->types = {type};
}

// The first stack ops passed their handle by reference. Their successors pass a resource.
void UpgradeStacks(Graph& graph, const Nodes& nodes) {
  for (Node* node : nodes) {
    if (node->op() == "Stack") {
      node->inputs = {{graph.AddConstant(node->name() + "/max_size", -1, node->controls)}};
      node->def->set_op("StackV2");
      node->types = {tensorflow::DT_RESOURCE};
    } else if (!node->reference_inputs.empty() && !node->inputs[0].is_reference() &&
               node->inputs[0].type() == tensorflow::DT_RESOURCE) {
      if (ForwardsReference(node)) ForwardValues(node, tensorflow::DT_RESOURCE);
      if (!absl::StartsWith(node->op(), "Stack")) continue;
      node->def->set_op(node->op() + "V2");
      node->reference_inputs.clear();
    } else {
      continue;
    }
    node->def->mutable_attr()->erase("_output_shapes");
  }
}

// Sets `variable` on each node whose reference output has one source. Returns false if
// `trust_loops` proved wrong, because some loop swaps one reference for another.
bool TraceVariables(const Nodes& nodes, bool trust_loops) {
  for (Node* node : nodes) {
    node->variable = nullptr;
    if (node->types.empty() || !Value{node}.is_reference()) continue;
    if (node->inputs.empty() && node->controls.empty() &&
        node->def->attr().contains("shared_name")) {
      node->variable = node;
      node->replicable = true;
    } else if (node->kind == Kind::kMerge) {
      NodeSet sources;
      for (const Value& input : node->inputs) {
        if (input.node->loops_back && trust_loops) continue;
        node->variable = input.node->loops_back ? nullptr : input.node->variable;
        sources.insert(node->variable);
      }
      if (sources.size() != 1) node->variable = nullptr;
    } else if (!node->reference_inputs.empty() && node->reference_inputs[0] == 0) {
      node->variable = node->inputs[0].node->variable;
    }
  }
  return absl::c_all_of(nodes, [](const Node* node) {
    return node->kind != Kind::kMerge || !node->variable ||
           absl::c_all_of(node->inputs, [&](const Value& input) {
             return input.node->variable == node->variable;
           });
  });
}

}  // namespace

bool ThawAssignments(Graph& graph, Body& body) {
  bool thawed = false;
  for (Node* node : graph.Sorted(body.nodes)) {
    if (absl::c_all_of(node->reference_inputs,
                       [&](int i) { return node->inputs[i].is_reference(); })) {
      continue;
    }
    thawed = true;
    if (KindOf(node->op()) != Kind::kOp || node->op() == "RefIdentity") {
      ForwardValues(node, node->inputs[0].type());
    } else {
      Thaw(graph, node);
    }
  }
  return thawed;
}

void RemoveReferenceFlow(Graph& graph, Body& body) {
  UpgradeStacks(graph, body.nodes);
  if (!TraceVariables(body.nodes, /*trust_loops=*/true)) TraceVariables(body.nodes, false);

  const auto carries_token = [](const Node* node) {
    return ForwardsReference(node) && node->variable;
  };
  absl::flat_hash_map<Value, Node*> aliases;
  Nodes added;
  const auto alias_of = [&](Value value) {
    Node*& alias = aliases[value];
    if (alias) return alias;
    alias = graph.Replicate(value.node->variable);
    alias->controls = {graph.AddIdentity(value.node->name() + "/token", value)};
    alias->controls[0]->types = {tensorflow::DT_BOOL};
    alias->controls[0]->set_attr("T").set_type(tensorflow::DT_BOOL);
    added.push_back(alias);
    return alias;
  };
  const auto redirect = [&](Value& value) {
    if (value.is_reference() && carries_token(value.node)) value = {alias_of(value)};
  };
  for (Node* node : body.nodes) {
    for (Value& input : node->inputs) {
      if (!input.is_reference()) continue;
      if (carries_token(node)) {
        if (carries_token(input.node)) continue;
        input = {graph.AddConstant(node->name() + "/token", false, {input.node})};
        continue;
      }
      redirect(input);
      // A V1 op reads the variable when it runs, and its consumers see that value.
      if (node->kind != Kind::kOp && !input.node->loops_back) {
        input = {graph.AddIdentity(node->name() + "/read", input)};
      }
    }
  }
  absl::c_for_each(body.results, redirect);
  absl::c_for_each(body.fetches, redirect);
  for (Node* node : body.nodes) {
    if (!carries_token(node) || (node->kind != Kind::kMerge && node->kind != Kind::kExit)) continue;
    Node* alias = alias_of({node});
    alias->def->set_name(node->name());
    node->def->set_name(graph.FreshName(node->name() + "/token"));
    std::swap(alias->generated, node->generated);
    std::swap(alias->requested, node->requested);
  }
  for (Node* node : body.nodes) {
    if (!ForwardsReference(node)) continue;
    if (node->variable) node->def->mutable_attr()->erase("_output_shapes");
    ForwardValues(node, node->variable ? tensorflow::DT_BOOL : Value{node}.type());
    node->variable = nullptr;
  }
  body.nodes.insert(body.nodes.end(), added.begin(), added.end());
  body.nodes = graph.Sorted(body.nodes);
}

}  // namespace sluice::functionalize
