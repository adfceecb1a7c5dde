// The part of Placement that keeps names usable from outside.
//
// A tensor behind a Switch with no Merge can be fetched while it is live. Its name moves to a
// node in the outermost region, which raises an error when the original would have been dead.
#include <algorithm>

#include "cc/passes/functionalize/regions.h"

namespace sluice::functionalize {
namespace {

// Nodes through which the runtime moves tensors in and out of a graph.
bool IsBoundary(const Node* node) {
  constexpr absl::string_view kOps[] = {"_Arg",  "_DeviceArg", "_Retval",   "_DeviceRetval",
                                        "_Send", "_Recv",      "_HostSend", "_HostRecv"};
  return node->op()[0] == '_' && absl::c_linear_search(kOps, node->op());
}

void TakeName(Node* from, Node* to, Graph& graph) {
  to->def->set_name(from->name());
  to->generated = false;
  to->requested = std::exchange(from->requested, false);
  from->def->set_name(graph.FreshName(from->name() + "/live"));
  from->generated = true;
}

}  // namespace

// Only a node in the outermost region can be fed.
void Placement::HoistPlaceholder(Node* node) {
  Node* placeholder = graph_.Copy(node);
  placeholder->controls.clear();
  TakeName(node, Put(placeholder, root()), graph_);
  BecomeIdentity(node, {{placeholder}});
  absl::c_replace(body_.fetches, Value{node}, Value{placeholder});
}

void Placement::ExposeNames() {
  for (Node* node : body_.nodes) {
    if (IsBoundary(node) && node->region != root()) {
      Refuse(Describe(node), " depends on a Switch that has no Merge");
    }
    for (const Value& input : node->inputs) {
      if (!input.node->loops_back) continue;
      if (input.node->region != node->region) {
        Refuse("the loop of ", Describe(node),
               " lies partly inside a cond that is to be converted");
      }
      siblings_.push_back({node, input.node, node->region->depth});
    }
  }
  for (int i = 0; i < body_.results.size(); ++i) {
    Value& result = body_.results[i] = AfterSwitch(body_.results[i]);
    if (result.node->region == root()) continue;
    Refuse("result ", i, " comes from behind a Switch that has no Merge, and may be dead");
  }

  NodeMap<Value> checked;
  NodeMap<Node*> exposed;
  for (Value& fetch : body_.fetches) {
    Node* node = fetch.node;
    if (node->region == root() && !switch_outputs_.contains(node)) continue;
    const Value value = AfterSwitch(fetch);
    if (checked.try_emplace(node, value).first->second.node->region != value.node->region) {
      Refuse("several outputs of Switch '", node->name(),
             "' are requested, but one is always dead");
    }
    if (!exposed.contains(node)) exposed[node] = ExposeTensors(node, value);
    fetch.node = exposed[node];
  }
  for (Node*& target : body_.targets) {
    if (target->region == root() && !target->generated) continue;
    if (!exposed.contains(target)) exposed[target] = ExposeTarget(target);
    target = exposed[target];
  }

  NodeSet needed = Needed();
  if (body_.usage == Usage::kAnyNode) {
    // Leftovers inside a whole tf.cond are not worth a name, unless they have effects.
    NodeSet affected;
    Nodes open;
    for (Node* node : nodes_) {
      if (needed.contains(node)) continue;
      bool has_effect = node->state == State::kEffect;
      node->ForEachSource([&](Node* source) { has_effect |= affected.contains(source); });
      if (has_effect) affected.insert(node);
      if (node->generated) continue;
      const Branching& around = *node->region->branching;
      if (has_effect || !around.merged || !around.from_tf_cond) open.push_back(node);
    }
    for (Node* node : open) node->types.empty() ? ExposeTarget(node) : ExposeTensors(node, {node});
    if (!open.empty()) needed = Needed();
  }
  const auto unneeded = [&](const Node* node) { return !needed.contains(node); };
  nodes_.erase(std::remove_if(nodes_.begin(), nodes_.end(), unneeded), nodes_.end());
  siblings_.erase(std::remove_if(siblings_.begin(), siblings_.end(),
                                 [&](const Siblings& pair) {
                                   return unneeded(pair.first) || unneeded(pair.second);
                                 }),
                  siblings_.end());
}

Node* Placement::ExposeTensors(Node* node, Value checked) {
  Node* outer = graph_.Add("Identity", node->name());
  const bool is_dead = !checked.node->region;
  if (checked.node->region != root()) {
    const Value is_live = is_dead
                              ? Value{Beside(graph_.AddConstant(node->name(), false), root(), node)}
                              : IsLive(root(), {checked}, node);
    Node* message = graph_.Add("Const", node->name() + "/message");
    AddOutput(message, tensorflow::DT_STRING, Shape({}));
    message->set_attr("dtype").set_type(tensorflow::DT_STRING);
    tensorflow::TensorProto& text = *message->set_attr("value").mutable_tensor();
    text.set_dtype(tensorflow::DT_STRING);
    text.add_string_val(absl::StrCat(node->name(), " has no value: its branch was not taken"));
    Node* check =
        graph_.Add("Assert", node->name() + "/Assert", {is_live, {Beside(message, root(), node)}});
    SetTypes(check, "T", {{message}});
    check->state = State::kReads;
    outer->controls = {Beside(check, root(), node)};
  }
  const bool was_switch = switch_outputs_.contains(node);
  Values outputs;
  for (int port = 0; port < (was_switch ? node->conditions.size() : node->types.size()); ++port) {
    Value output = was_switch ? checked : Value{node, port};
    if (is_dead) {
      output = {Beside(graph_.AddFiller(node->name(), output.type(), Shape()), root(), node)};
    }
    outputs.push_back(output);
  }
  BecomeIdentity(outer, outputs);
  TakeName(node, Beside(outer, root(), node), graph_);
  return outer;
}

Node* Placement::ExposeTarget(Node* node) {
  Node* outer = Beside(graph_.Add("NoOp", node->name(), {}, {node}), root(), node);
  TakeName(node, outer, graph_);
  return outer;
}

NodeSet Placement::Needed() const {
  NodeSet needed;
  Nodes pending;
  const auto need = [&](Node* node) {
    if (node && needed.insert(node).second) pending.push_back(node);
  };
  for (const Value& result : body_.results) need(result.node);
  for (Node* node : nodes_) {
    const bool outermost = node->region->depth == 0;
    const bool always_runs = body_.usage == Usage::kWhole && node->state >= State::kScratch;
    if (always_runs || (outermost && IsNamed(node, body_.usage))) need(node);
  }
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    node->ForEachSource(need);
    need(HeaderOf(node));
  }
  return needed;
}

}  // namespace sluice::functionalize
