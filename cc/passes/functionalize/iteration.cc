#include "cc/passes/functionalize/iteration.h"

namespace sluice::functionalize {

Iteration::Iteration(Graph& graph, Nodes nodes) : graph_(graph), nodes_(std::move(nodes)) {
  Formulas& formulas = graph.formulas();
  for (const Node* node : nodes_) {
    Formula guard = kTrue;
    if (node->kind == Kind::kMerge) {
      guard = kFalse;
      for (const Value& input : node->inputs) guard = formulas.Or(guard, Guard(input));
    } else if (node->kind == Kind::kDead) {
      guard = kFalse;
    } else if (node->kind != Kind::kTrigger && node->kind != Kind::kFallback) {
      for (const Value& input : node->inputs) {
        if (!input.node->loops_back) guard = formulas.And(guard, Guard(input));
      }
      for (const Node* control : node->controls) guard = formulas.And(guard, Guard(control));
    }
    guards_[node] = guard;
  }
}

Formula Iteration::Guard(Value value) const {
  const Formula guard = Guard(value.node);
  if (value.node->kind != Kind::kSwitch) return guard;
  return graph_.formulas().And(guard, value.node->conditions[value.port]);
}

// Nodes that never run at all stay in, since later nodes may wait through them.
bool Iteration::IsExcluded(const Part& part, Formula guard) const {
  return guard != kFalse && graph_.formulas().Excludes(guard, part.assumed);
}

bool Iteration::IsSettled(const Part& part, const Node* control) const {
  return part.finished.contains(control) && graph_.formulas().Implies(part.assumed, Guard(control));
}

bool Iteration::IsDecided(const Part& part, const Node* node) const {
  return node->kind == Kind::kSwitch && absl::c_any_of(node->conditions, [&](Formula condition) {
           return condition != kTrue && graph_.formulas().Implies(part.assumed, condition);
         });
}

Part Iteration::Cut(Nodes roots, Formula assumed, NodeSet finished) const {
  Part part{assumed, std::move(finished)};
  if (assumed != kTrue) {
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
  if (IsExcluded(part, Guard(value)) ||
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
    if (decided || node->kind == Kind::kTrigger) copy->controls.push_back(loop);
  }
  return result;
}

}  // namespace sluice::functionalize
