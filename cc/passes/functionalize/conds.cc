// Builds the If and Case ops that a grouping describes.
//
// A value read outside the function that computes it travels as a result up to the common scope,
// then as an argument down. The other branches fill that result with a FakeParam, never read.
#include <algorithm>
#include <numeric>

#include "cc/passes/functionalize/grouping.h"

namespace sluice::functionalize {
namespace {

class Builder {
 public:
  Builder(Graph& graph, Library& library, const Grouping& grouping)
      : graph_(graph),
        library_(library),
        grouping_(grouping),
        bodies_(grouping.scopes.size()),
        ops_(grouping.conditionals.size()) {}

  Nodes Build(const Nodes& nodes, Body& outermost) {
    for (Node* node : nodes) {
      if (node->kind == Kind::kPhi) {
        AddPhi(node);
      } else if (node->kind != Kind::kHeader) {
        AddNode(node);
      }
    }
    for (Value& result : outermost.results) result = Read(result, grouping_.Home(result.node));
    Values predicates(ops_.size());
    for (const Conditional& op : grouping_.conditionals) {
      if (ops_[op.id]) predicates[op.id] = Read(op.branching->predicate(), op.parent);
    }
    for (const Conditional& op : grouping_.conditionals) {
      if (ops_[op.id]) Finish(op, predicates[op.id]);
    }
    return std::move(bodies_[0].nodes);
  }

 private:
  Node* OpOf(const Conditional* conditional, const Node* named_after = nullptr) {
    for (const Conditional* op = conditional; op && !ops_[op->id]; op = op->parent->owner) {
      ops_[op->id] = graph_.Adopt(graph_.NewDef());
      ops_[op->id]->generated = true;
      bodies_[op->parent->id].nodes.push_back(ops_[op->id]);
    }
    Node* op = ops_[conditional->id];
    if (named_after && op->name().empty()) {
      op->def->set_name(named_after->name());
      InheritPlacement(named_after, op);
    }
    return op;
  }

  void Append(Node* node, const Scope* scope) {
    if (scope->owner) OpOf(scope->owner);
    bodies_[scope->id].nodes.push_back(node);
  }

  void AddNode(Node* node) {
    Scope* scope = grouping_.Home(node);
    Append(node, scope);
    const Nodes controls = node->controls;
    node->controls.clear();
    for (Node* control : controls) Order(control, node, scope);
    for (int i = 0; i < node->inputs.size(); ++i) {
      Value& input = node->inputs[i];
      const bool elsewhere = grouping_.Home(input.node) != scope;
      if (elsewhere && input.node->loops_back) {
        Refuse("the loop of ", Describe(node), " stays, but lies across two converted conds");
      }
      if (elsewhere && input.node->variable && absl::c_linear_search(node->reference_inputs, i)) {
        input = {Replica(input.node->variable, input.node, scope)};
      } else {
        input = Read(input, scope);
      }
    }
  }

  void AddPhi(Node* phi) {
    const Conditional* op = grouping_.OwnerOfPhi(phi);
    OpOf(op, phi);
    Values results;
    for (int i = 0; i < op->sides.size(); ++i)
      results.push_back(Read(phi->inputs[i], op->sides[i]));
    known_[{op->parent, {phi}}] = AddResult(op, results, {phi});
    for (Node* control : phi->controls) Order(control, OpOf(op), op->parent);
  }

  Value AddResult(const Conditional* op, const Values& results, Value like) {
    for (int i = 0; i < results.size(); ++i) {
      bodies_[op->sides[i]->id].results.push_back(results[i]);
    }
    Node* node = OpOf(op);
    AddOutput(node, like.type(), like.shape());
    return {node, static_cast<int>(node->types.size()) - 1};
  }

  Node* Replica(Node* original, Node* after, Scope* scope) {
    Node* replica = graph_.Replicate(original);
    Append(replica, scope);
    if (!after->inputs.empty() || ordered_.contains(after)) Order(after, replica, scope);
    return replica;
  }

  // The tensor in `scope` that holds a placed node's output.
  Value Read(Value value, Scope* scope) {
    Scope* home = grouping_.Home(value.node);
    if (home == scope && value.node->kind != Kind::kPhi) return value;
    if (const auto found = known_.find({scope, value}); found != known_.end()) return found->second;
    Value local;
    if (value.node->replicable) {
      local = {Replica(value.node, value.node, scope)};
    } else if (Encloses(scope, home)) {
      local = Export(value, AncestorAt(home, scope->depth + 1));
    } else {
      local = Capture(Read(value, scope->parent), scope);
    }
    return known_[{scope, value}] = local;
  }

  Value Export(Value value, Scope* from) {
    Values results;
    for (Scope* side : from->owner->sides) {
      if (side == from) {
        results.push_back(Read(value, side));
        continue;
      }
      results.push_back({graph_.AddFiller(value.node->name(), value.type(), value.shape())});
      Append(results.back().node, side);
    }
    return AddResult(from->owner, results, value);
  }

  Value Capture(Value outer, const Scope* scope) {
    Node* op = OpOf(scope->owner);
    const auto [entry, added] = positions_.try_emplace({op, outer}, op->inputs.size());
    if (added) {
      op->inputs.push_back(outer);
      for (const Scope* side : scope->owner->sides) {
        bodies_[side->id].arguments.push_back(
            graph_.AddMarker(Kind::kArgument, outer.node->name(), outer.type(), outer.shape()));
      }
    }
    return {bodies_[scope->id].arguments[entry->second]};
  }

  // Makes `after`, which is in `scope`, wait for the placed node `before`.
  void Order(Node* before, Node* after, Scope* scope) {
    ordered_.insert(after);
    Scope* home = grouping_.Home(before);
    if (before->kind == Kind::kPhi) before = OpOf(grouping_.OwnerOfPhi(before));
    const Scope* common = CommonAncestor(home, scope);
    if (scope != common) after = OpOf(AncestorAt(scope, common->depth + 1)->owner);
    for (; home != common; home = home->parent) {
      bodies_[home->id].targets.push_back(before);
      before = OpOf(home->owner);
    }
    after->controls.push_back(before);
  }

  void Finish(const Conditional& conditional, Value predicate) {
    Node* op = ops_[conditional.id];
    const Node* origin = conditional.branching->origin;
    const bool is_case = predicate.type() != tensorflow::DT_BOOL;
    const std::string stem = ScopeOf(op->name().empty() ? origin->name() : op->name(), "cond");
    op->def->set_name(graph_.FreshName(stem + (is_case ? "/Case" : "/If")));
    InheritPlacement(origin, op);
    const std::string device = op->def->device();
    InheritPlacement(conditional.branching->predicate().node, op);
    op->def->set_device(device);

    std::vector<int> order(op->inputs.size());
    std::iota(order.begin(), order.end(), 0);
    absl::c_stable_partition(
        order, [&](int i) { return op->inputs[i].type() != tensorflow::DT_RESOURCE; });
    const auto reorder = [&](auto& items) {
      const auto before = items;
      for (int i = 0; i < order.size(); ++i) items[i] = before[order[i]];
    };
    reorder(op->inputs);
    for (int i = 0; i < conditional.sides.size(); ++i) {
      Body& body = bodies_[conditional.sides[i]->id];
      reorder(body.arguments);
      const std::string role = is_case ? absl::StrCat("branch", i) : i ? "true" : "false";
      const Function branch = WriteFunction(graph_, library_, body, stem + "_" + role);
      op->state = std::max(op->state, branch.state);
      (is_case ? op->set_attr("branches").mutable_list()->add_func()
               : op->set_attr(i ? "then_branch" : "else_branch").mutable_func())
          ->set_name(branch.name);
    }
    op->def->set_op(
        absl::StrCat(op->state == State::kPure ? "Stateless" : "", is_case ? "Case" : "If"));
    SetTypes(op, "Tin", op->inputs);
    SetTypes(op, "Tout", bodies_[conditional.sides[0]->id].results);
    SetOutputShapes(op);
    AllowLowering(op);
    if (!is_case) op->set_attr("Tcond").set_type(tensorflow::DT_BOOL);
    op->inputs.insert(op->inputs.begin(), predicate);
  }

  Graph& graph_;
  Library& library_;
  const Grouping& grouping_;
  std::vector<Body> bodies_;  // By Scope::id.
  Nodes ops_;                 // By Conditional::id. Null while an op has nothing in it.
  absl::flat_hash_map<std::pair<const Scope*, Value>, Value> known_;
  absl::flat_hash_map<std::pair<const Node*, Value>, int> positions_;
  NodeSet ordered_;  // Nodes that wait for another, here or through an op around them.
};

}  // namespace

void StructureConds(Graph& graph, Library& library, Body& body) {
  const Placement placement(graph, body);
  const Grouping grouping = Group(placement, body.usage);
  body.nodes = Builder(graph, library, grouping).Build(placement.nodes(), body);
}

}  // namespace sluice::functionalize
