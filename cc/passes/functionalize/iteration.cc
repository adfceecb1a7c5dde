#include "cc/passes/functionalize/iteration.h"

namespace sluice::functionalize {

Iteration::Iteration(Graph& graph, Nodes nodes, Formula entered)
    : graph_(graph), nodes_(std::move(nodes)), entered_(entered) {
  for (const Node* node : nodes_) {
    const Formula guard = DeriveGuard(node, entered, guards_, graph.formulas());
    guards_[node] = guard;
  }
}

// Nodes that never run at all stay in, since later nodes may wait through them.
bool Iteration::IsExcluded(const Part& part, Formula guard) const {
  return guard != kFalse && graph_.formulas().Excludes(guard, part.assumed);
}

bool Iteration::IsSettled(const Part& part, const Node* control) const {
  if (!graph_.formulas().Implies(part.assumed, Guard(control))) return false;
  // TF1 keeps constants in the body by making them wait for a copy of the first variable.
  for (int copies = 0; copies < 2 && part.is_body && control->controls.empty(); ++copies) {
    if (part.finished.contains(control)) break;
    const bool decided =
        IsDecided(part, control) && part.finished.contains(control->inputs[1].node);
    if (decided || control->op() == "Identity") control = control->inputs[0].node;
  }
  return part.finished.contains(control);
}

bool Iteration::IsDecided(const Part& part, const Node* node) const {
  return node->kind == Kind::kSwitch && absl::c_any_of(node->conditions, [&](Formula condition) {
           return condition != kTrue && graph_.formulas().Implies(part.assumed, condition);
         });
}

Part Iteration::Cut(Nodes roots, Part part) const {
  const Formula assumed = part.assumed;
  if (assumed != entered_) {
    for (Node* node : nodes_) {
      if (node->state != State::kPure && !part.finished.contains(node) && Guard(node) != kFalse &&
          graph_.formulas().Implies(Guard(node), assumed)) {
        roots.push_back(node);
      }
    }
  }
  NodeSet taken;
  while (!roots.empty()) {
    Node* node = roots.back();
    roots.pop_back();
    if (IsExcluded(part, Guard(node)) || !taken.insert(node).second) continue;
    const bool decided = IsDecided(part, node);
    for (int i = 0; i < node->inputs.size(); ++i) {
      const Value input = node->inputs[i];
      if (IsExcluded(part, Guard(input)) || (decided && i == 1 && IsSettled(part, input.node))) {
        continue;
      }
      roots.push_back(input.node);
    }
    for (Node* control : node->controls) {
      if (!IsSettled(part, control)) roots.push_back(control);
    }
  }
  for (Node* node : nodes_) {
    if (taken.contains(node) && node->kind != Kind::kArgument) part.nodes.push_back(node);
  }
  return part;
}

Value Iteration::Find(const Part& part, const NodeMap<Value>& copies, Value value) const {
  const bool decided = IsDecided(part, value.node);
  if (IsExcluded(part, Guard(value)) || IsExcluded(part, Guard(value.node)) ||
      (decided && !graph_.formulas().Implies(part.assumed, value.node->conditions[value.port]))) {
    return {graph_.AddMarker(Kind::kDead, value.node->name(), value.type(), value.shape())};
  }
  const Value copy = copies.at(value.node);
  return decided || value.node->kind == Kind::kArgument ? copy : Value{copy.node, value.port};
}

Nodes Iteration::Copy(const Part& part, NodeMap<Value>& copies, Node* loop) const {
  Nodes result;
  for (const Node* node : part.nodes) {
    result.push_back(graph_.Copy(node));
    copies[node] = {result.back()};
  }
  const auto wait = [&](Node* copy, const Node* control) {
    if (IsSettled(part, control)) return;
    copy->controls.push_back(
        IsExcluded(part, Guard(control))
            ? graph_.AddMarker(Kind::kDead, control->name(), tensorflow::DT_BOOL, Shape())
            : copies.at(control).node);
  };
  for (const Node* node : part.nodes) {
    Node* copy = copies.at(node).node;
    copy->controls.clear();
    for (const Node* control : node->controls) wait(copy, control);
    const bool decided = IsDecided(part, node);
    if (decided) {
      wait(copy, node->inputs[1].node);
      BecomeIdentity(copy, {Find(part, copies, node->inputs[0])});
      copy->conditions.clear();
      copy->generated = true;
    } else {
      for (Value& input : copy->inputs) input = Find(part, copies, input);
    }
    if (!loop) continue;
    copy->def->set_name(graph_.FreshName(node->name() + "/final"));
    copy->generated = true;
    const Node* passed = decided ? copy->inputs[0].node : nullptr;
    const bool is_result = passed && passed->op() == "Identity" && passed->inputs[0].node == loop;
    if ((decided && !is_result) || node->kind == Kind::kTrigger) copy->controls.push_back(loop);
  }
  return result;
}

}  // namespace sluice::functionalize
