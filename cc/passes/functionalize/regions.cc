#include "cc/passes/functionalize/regions.h"

#include <algorithm>
#include <optional>

#include "absl/strings/match.h"

namespace sluice::functionalize {
namespace {

// A dead node hands its consumers the live nodes it waited for. More than this become a NoOp.
constexpr int kMostWaits = 8;

// Whether waiting for `node` can never delay or order anything.
bool IsInert(const Node* node) {
  if (node->op() == "Identity" && node->controls.empty()) node = node->inputs[0].node;
  return node->op() == "Const" && node->controls.empty();
}

// Whether a predicate waits for nothing but its operands, so that an equal one can stand in for it.
bool IsPlain(const Node* node, int depth = 0) {
  constexpr int kDeepest = 6;
  if (node->kind == Kind::kPhi) return depth > 0;
  const bool is_logic = node->op() == "Identity" || node->types[0] == tensorflow::DT_BOOL;
  if (!is_logic || node->state != State::kPure || node->inputs.size() > 2) return true;
  return node->controls.empty() && depth < kDeepest &&
         absl::c_all_of(
             node->inputs, [&](const Value& input) { return IsPlain(input.node, depth + 1); });
}

}  // namespace

Placement::Placement(Graph& graph, Body& body)
    : graph_(graph), body_(body), formulas_(graph.formulas()) {
  regions_.emplace_back().guard = body.assumed;
  const auto note_index = [&](const Value& value) {
    if (value.port == 1 && value.node->kind == Kind::kMerge) indexed_merges_.insert(value.node);
  };
  absl::c_for_each(body.results, note_index);
  absl::c_for_each(body.fetches, note_index);
  for (const Node* node : body.nodes) {
    absl::c_for_each(node->inputs, note_index);
    keeps_v1_ops_ |= node->kind == Kind::kOp && KindOf(node->op()) == Kind::kSwitch;
  }
  for (Node* node : body.nodes) Place(node);
  ExposeNames();
}

void Placement::Place(Node* node) {
  for (Value& input : node->inputs) input = AfterSwitch(input);
  if (node->kind == Kind::kDead) return Kill(node);
  if (node->kind == Kind::kMerge) return PlaceMerge(node);
  if (node->kind == Kind::kFallback) return PlaceFallback(node);
  if (node->kind == Kind::kTrigger) {
    if (!keeps_v1_ops_) BecomeNoOp(node);
    node->kind = Kind::kOp;
    Put(node, root());
    return;
  }
  if (node->kind == Kind::kLoopCond) BecomeIdentity(node, node->inputs);

  Region* region = root();
  node->ForEachSource([&](Node* source) {
    if (region && !source->loops_back) region = Narrow(region, source->region);
  });
  if (node->kind == Kind::kSwitch) return PlaceSwitch(node, region);
  if (!region) return Kill(node);
  if (node->op() == "Identity" && node->controls.empty() && !node->requested) {
    const auto gate = gates_.find(node->inputs[0].node);
    if (gate != gates_.end() && gate->second.is_pivot) {
      node->kind = Kind::kGate;
      node->region = region;
      node->inputs = gate->first->inputs;
      gates_.emplace(node, Gate(gate->second));
      return;
    }
  }
  if (IsPlaceholder(node) && region != root()) HoistPlaceholder(node);
  Put(node, region);
}

// The Switch becomes an Identity that does its waiting, and each output a gate.
void Placement::PlaceSwitch(Node* node, Region* region) {
  Values outputs;
  Node* dead = nullptr;
  const Value data = node->inputs[0];
  const Value predicate = node->inputs[1];
  const auto dead_output = [&] {
    if (dead) return Value{dead};
    dead = graph_.AddMarker(Kind::kDead, node->name(), data.type(), data.shape());
    dead->controls = {node};
    Kill(dead);
    return Value{dead};
  };
  node->generated = true;
  if (!region) {
    Kill(node);
    switch_outputs_[node] = Values(node->types.size(), dead_output());
    return;
  }
  const bool is_pivot = data == predicate;
  const bool has_own_predicate = !is_pivot && predicate.node->op() == "Identity";
  BecomeIdentity(node, {data});
  Nodes waits;
  Value decider = Ungated(predicate, region, node, waits);
  // Under control dependencies, tf.cond's copy of the predicate waits just as its Switch nodes do.
  if (has_own_predicate && !decider.node->controls.empty() && !decider.node->requested &&
      !decider.node->inputs[0].is_reference()) {
    waits.insert(waits.end(), decider.node->controls.begin(), decider.node->controls.end());
    decider = decider.node->inputs[0];
  }
  node->controls.insert(node->controls.end(), waits.begin(), waits.end());
  Put(node, region);
  const Value passed = node->controls.empty() ? node->inputs[0] : Value{node};
  node->controls.push_back(decider.node);

  for (Formula condition : node->conditions) {
    Region* side = Descend(region, decider, node->conditions, condition, node);
    if (!side || side == region) {
      outputs.push_back(side ? Value{node} : dead_output());
      continue;
    }
    side->branching->from_tf_cond |= absl::EndsWith(predicate.node->name(), "/pred_id");
    Node* gate = graph_.AddMarker(Kind::kGate, "", data.type(), data.shape());
    gate->inputs = {passed};
    gate->region = side;
    gates_[gate] = {is_pivot ? node : has_own_predicate ? predicate.node : nullptr, is_pivot};
    outputs.push_back({gate});
  }
  switch_outputs_[node] = std::move(outputs);
}

void Placement::PlaceMerge(Node* node) {
  Values live;
  std::vector<int> positions;
  Formula guard = kFalse;
  Region* common = nullptr;
  for (int i = 0; i < node->inputs.size(); ++i) {
    const Value input = node->inputs[i];
    Region* region = input.node->region;
    if (!region) {
      node->controls.push_back(input.node);
      continue;
    }
    if (!formulas_.Excludes(guard, region->guard)) {
      const int other = *absl::c_find_if(positions, [&](int earlier) {
        return !formulas_.Excludes(node->inputs[earlier].node->region->guard, region->guard);
      });
      Refuse("inputs ", other, " and ", i, " of ", Describe(node), " ('",
             node->def->input_size() > i ? node->def->input(other) : "", "' and '",
             node->def->input_size() > i ? node->def->input(i) : "",
             "') can be live together, so its value depends on timing");
    }
    guard = formulas_.Or(guard, region->guard);
    common = common ? CommonAncestor(common, region) : region;
    live.push_back(input);
    positions.push_back(i);
  }
  if (live.empty()) return Kill(node);

  Values outputs = {Select(common, live, {}, node)};
  Region* region = common;
  if (guard != common->guard) {
    // The inputs leave a case out, in which the Merge is dead too.
    region = Descend(common, IsLive(common, live, node), {Not(guard), guard}, guard, node);
  }
  if (indexed_merges_.contains(node) ||
      (body_.usage == Usage::kAnyNode && region == root() && !node->generated)) {
    outputs.push_back(PlaceIndex(node, live, positions, common));
  }
  const Shape shape = node->shapes[0];
  BecomeIdentity(node, outputs);
  node->shapes[0] = shape;
  Put(node, region);
}

Value Placement::PlaceIndex(Node* merge, const Values& live, const std::vector<int>& positions,
                            Region* at) {
  const std::string name = merge->name() + "/index";
  const Region* last = live.back().node->region;
  if (merge->inputs.size() == 2 && live.size() == 2 && last->parent == at &&
      live[0].node->region->branching == last->branching &&
      last->branching->predicate().type() == tensorflow::DT_BOOL) {
    Node*& cast = casts_[{last->branching, last->side}];
    if (cast) return {cast};
    Value second_is_live = last->branching->predicate();
    if (last->side == 0) {
      second_is_live = {Beside(graph_.Add("LogicalNot", name, {second_is_live}), at, merge)};
      AddOutput(second_is_live.node, tensorflow::DT_BOOL, Shape({}));
    }
    cast = Beside(graph_.Add("Cast", name, {second_is_live}), at, merge);
    cast->set_attr("SrcT").set_type(tensorflow::DT_BOOL);
    cast->set_attr("DstT").set_type(tensorflow::DT_INT32);
    AddOutput(cast, tensorflow::DT_INT32, Shape({}));
    return {cast};
  }
  Values indices;
  for (int i = 0; i < live.size(); ++i) {
    Node* index = graph_.AddConstant(name, positions[i], {live[i].node});
    indices.push_back({Beside(index, live[i].node->region, merge)});
  }
  return Select(at, indices, {}, merge);
}

void Placement::PlaceFallback(Node* node) {
  const Value preferred = node->inputs[0];
  const Value otherwise = node->inputs[1];
  BecomeIdentity(
      node, {preferred.node->region ? Select(root(), {preferred}, otherwise, node) : otherwise});
  Put(node, root());
}

// What a dead node waited for still runs, and still precedes a Merge or ControlTrigger after it.
void Placement::Kill(Node* node) {
  Nodes waits;
  Region* deepest = root();
  NodeSet seen;
  const auto wait_for = [&](Node* live) {
    if (IsInert(live) || !seen.insert(live).second) return;
    waits.push_back(live);
    if (live->region->depth > deepest->depth) deepest = live->region;
  };
  node->ForEachSource([&](Node* source) {
    if (source->loops_back) Refuse(Describe(node), " is in a loop that stays but never runs");
    source->region ? wait_for(source) : void(absl::c_for_each(source->controls, wait_for));
  });
  if (waits.size() > kMostWaits) {
    waits = {Beside(graph_.Add("NoOp", node->name() + "/skipped", {}, waits), deepest, node)};
  }
  node->region = nullptr;
  node->inputs.clear();
  node->controls = std::move(waits);
}

// Appends a node, with its edges from gates and dead nodes led back to the nodes behind those.
Node* Placement::Put(Node* node, Region* region) {
  node->region = region;
  Nodes waits;
  for (int i = 0; i < node->inputs.size(); ++i) {
    Region* reader = node->kind == Kind::kPhi ? node->branching->sides[i] : region;
    node->inputs[i] = Ungated(node->inputs[i], reader, node, waits);
  }
  const auto wait_for = [&](Node* live) {
    Node* source = Ungated({live}, region, node, waits).node;
    // The op waits for its predicate anyway, though not for what a pivot's Switch waits for.
    const Gate gate = live->kind == Kind::kGate ? gates_.at(live) : Gate{};
    if (!gate.is_pivot || gate.family == source) waits.push_back(source);
  };
  for (Node* control : node->controls) {
    control->region ? wait_for(control) : void(absl::c_for_each(control->controls, wait_for));
  }
  node->controls = std::move(waits);
  nodes_.push_back(node);
  return node;
}

Node* Placement::Beside(Node* helper, Region* region, const Node* owner) {
  InheritPlacement(owner, helper);
  return Put(helper, region);
}

// A reader outside the gate's region must wait for the predicates that it no longer sits under.
Value Placement::Ungated(Value value, Region* region, Node* user, Nodes& waits) {
  const Node* gate = value.node;
  if (gate->kind != Kind::kGate) return value;
  const Region* common = CommonAncestor(gate->region, region);
  for (const Region* left = gate->region; left != common; left = left->parent) {
    waits.push_back(left->branching->predicate().node);
  }
  const Node* family = gates_.at(gate).family;
  if (family && common == gate->region) {
    Node* first = first_users_.try_emplace(family, user).first->second;
    if (first != user) siblings_.push_back({first, user, common->depth});
  }
  return gate->inputs[0];
}

Value Placement::AfterSwitch(Value value) const {
  if (value.node->conditions.empty()) return value;
  const auto found = switch_outputs_.find(value.node);
  return found == switch_outputs_.end() ? value : found->second[value.port];
}

// The region in which both hold, or null if they never do.
Region* Placement::Narrow(Region* region, Region* other) {
  if (!other) return nullptr;
  Region* common = CommonAncestor(region, other);
  if (common == other) return region;
  if (common == region) return other;
  if (formulas_.Implies(region->guard, other->guard)) return region;
  if (formulas_.Implies(other->guard, region->guard)) return other;
  std::vector<const Region*> path;
  for (const Region* step = other; step != common; step = step->parent) path.push_back(step);
  for (auto step = path.rbegin(); region && step != path.rend(); ++step) {
    const Branching& branching = *(*step)->branching;
    region = Descend(region, branching.predicate(), branching.conditions,
                     branching.conditions[(*step)->side], branching.origin);
  }
  return region;
}

// The part of `region` in which `taken` holds: all of it, a side of a branching, or null.
Region* Placement::Descend(Region* region, Value predicate, const std::vector<Formula>& conditions,
                           Formula taken, Node* origin) {
  const Formula guard = formulas_.And(region->guard, taken);
  if (guard == kFalse) return nullptr;
  if (guard == region->guard) return region;
  if (region->depth == kMaxNesting) {
    Refuse("conds are nested more than ", kMaxNesting, " deep at node '", origin->name(), "'");
  }
  const Value own = IsPlain(predicate.node) ? Value{} : predicate;
  Branching*& branching = branching_of_[{region, own, conditions[0] | 1, conditions.size()}];
  if (!branching) {
    Node* header = graph_.AddMarker(Kind::kHeader, "", predicate.type(), Shape());
    header->inputs = {predicate};
    branching =
        &branchings_.emplace_back(Branching{region, Put(header, region), origin, conditions});
    for (Formula condition : conditions) {
      Region& side = regions_.emplace_back();
      side.AttachTo(region);
      side.branching = branching;
      side.side = branching->sides.size();
      side.guard = formulas_.And(region->guard, condition);
      branching->sides.push_back(&side);
    }
  }
  return branching
      ->sides[absl::c_find(branching->conditions, taken) - branching->conditions.begin()];
}

// A value in `at` that equals whichever of `choices` is live. They exclude each other. Where none
// is, it equals `otherwise`, or anything at all if that is null.
Value Placement::Select(Region* at, const Values& choices, Value otherwise, Node* merge) {
  if (choices[0].node->region == at) return choices[0];
  std::vector<Branching*> branchings;
  absl::flat_hash_map<const Region*, Values> by_side;
  absl::flat_hash_set<const Branching*> seen;
  for (const Value& choice : choices) {
    const Region* side = AncestorAt(choice.node->region, at->depth + 1);
    if (seen.insert(side->branching).second) branchings.push_back(side->branching);
    by_side[side].push_back(choice);
  }
  const DataType type = choices[0].type();
  for (Branching* branching : branchings) {
    Values inputs;
    std::optional<Shape> shape;
    for (Region* side : branching->sides) {
      const auto found = by_side.find(side);
      inputs.push_back(found == by_side.end() ? otherwise
                                              : Select(side, found->second, otherwise, merge));
      if (!inputs.back().node) continue;
      shape = shape ? CommonShape(*shape, inputs.back().shape()) : inputs.back().shape();
    }
    Node* phi = graph_.AddMarker(Kind::kPhi, merge->name(), type, *shape);
    for (int i = 0; i < inputs.size(); ++i) {
      if (inputs[i].node) continue;
      inputs[i] = {
          Beside(graph_.AddFiller(merge->name(), type, *shape), branching->sides[i], merge)};
    }
    phi->inputs = std::move(inputs);
    phi->branching = branching;
    branching->merged = true;
    otherwise = {Beside(phi, at, merge)};
  }
  return otherwise;
}

// A Boolean in `at` that tells whether one of `choices` is live.
Value Placement::IsLive(Region* at, const Values& choices, Node* owner) {
  const std::string name = owner->name() + "/is_live";
  Values answers;
  for (const Value& choice : choices) {
    Node* yes = graph_.AddConstant(name, true, {choice.node});
    answers.push_back({Beside(yes, choice.node->region, owner)});
  }
  Node* no = graph_.AddConstant(name, false);
  no->replicable = true;
  return Select(at, answers, {Beside(no, at, owner)}, owner);
}

}  // namespace sluice::functionalize
