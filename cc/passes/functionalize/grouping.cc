#include "cc/passes/functionalize/grouping.h"

#include <algorithm>

#include "cc/passes/functionalize/disjoint_sets.h"
#include "cc/passes/functionalize/needs.h"

namespace sluice::functionalize {
namespace {

// Joins its ends in one op at each depth down to `tie`. Splitting an op lowers ties.
struct Edge {
  Node* from;
  Node* to;
  int side;  // That a phi reads this input on.
  int tie;
};

// An edge as its innermost scope sees it. An item is a node or, numbered after those, an op.
struct Lifted {
  int from;
  int to;
  const Scope* scope;
};

Region* RegionOfReader(const Node* node, int side) {
  return node->kind == Kind::kPhi ? node->branching->sides[side] : node->region;
}

class Grouper {
 public:
  explicit Grouper(const Placement& placement) : nodes_(placement.nodes()) {
    for (int i = 0; i < nodes_.size(); ++i) nodes_[i]->index = i;
    for (Node* node : nodes_) {
      const auto add = [&](Node* from, int side) {
        if (!from || from->loops_back) return;
        const int tie = CommonAncestor(from->region, RegionOfReader(node, side))->depth;
        edges_.push_back({from, node, side, tie});
      };
      for (int i = 0; i < node->inputs.size(); ++i) add(node->inputs[i].node, i);
      for (Node* control : node->controls) add(control, 0);
      add(HeaderOf(node), 0);
      deepest_ = std::max(deepest_, RegionOfReader(node, 0)->depth);
    }
    for (const auto& [first, second, depth] : placement.siblings()) {
      if (ShareBranching(first, second, depth)) siblings_.push_back({first, second, 0, depth});
    }
  }

  // A node may share an op with those that every fetch of it could afford to run.
  void SeparateByNeeds(Usage usage) {
    NeedSets sets(nodes_.size());
    std::vector<NeedSet> needs(nodes_.size(), kNoNeeds);
    for (const Node* node : nodes_) {
      if (node->state == State::kEffect || IsPlaceholder(node))
        needs[node->index] = sets.NewMember();
    }
    for (const Edge& edge : edges_) {
      needs[edge.to->index] = sets.Union(needs[edge.to->index], needs[edge.from->index]);
    }
    constexpr NeedSet kUnset = -1;
    std::vector<NeedSet> affordable(nodes_.size(), kUnset);
    for (const Node* node : nodes_) {
      const bool outermost = node->region->depth == 0 && node->kind == Kind::kOp;
      if (node->requested || (outermost && usage == Usage::kAnyNode)) {
        affordable[node->index] = needs[node->index];
      }
    }
    for (auto edge = edges_.rbegin(); edge != edges_.rend(); ++edge) {
      NeedSet& before = affordable[edge->from->index];
      const NeedSet after = affordable[edge->to->index];
      if (after != kUnset) before = before == kUnset ? after : sets.Intersection(before, after);
    }
    ForEachTie([&](Edge& edge) {
      if (affordable[edge.from->index] != affordable[edge.to->index]) edge.tie = 0;
    });
  }

  Grouping Run() {
    while (true) {
      Grouping grouping = Connect();
      if (!SplitCycles(grouping)) return grouping;
    }
  }

 private:
  static bool ShareBranching(const Node* a, const Node* b, int depth) {
    const Region* first = AncestorAt(RegionOfReader(a, 0), depth);
    const Region* second = AncestorAt(RegionOfReader(b, 0), depth);
    return first->depth == depth && first->branching == second->branching;
  }

  template <typename Visitor>
  void ForEachTie(Visitor visitor) {
    absl::c_for_each(edges_, visitor);
    absl::c_for_each(siblings_, visitor);
  }

  // Makes an op of each connected component, from the deepest level outwards.
  Grouping Connect() {
    struct Member {
      const Node* node;
      Region* region;
      Conditional* inner;  // Null if the member is the node itself.
    };
    std::vector<std::vector<Member>> members(deepest_ + 1);
    std::vector<std::vector<const Edge*>> ties(deepest_ + 1);
    for (const Node* node : nodes_) {
      Region* region = RegionOfReader(node, 0);
      members[region->depth].push_back({node, region, nullptr});
    }
    ForEachTie([&](const Edge& edge) { ties[edge.tie].push_back(&edge); });

    Grouping grouping;
    grouping.members.resize(nodes_.size());
    const auto assign = [&](const Member& member, Scope* scope) {
      (member.inner ? member.inner->parent : grouping.members[member.node->index]) = scope;
    };
    Scope* outermost = &grouping.scopes.emplace_back();
    DisjointSets components(nodes_.size());
    for (int depth = deepest_; depth > 0; --depth) {
      for (const Edge* edge : ties[depth]) components.Join(edge->from->index, edge->to->index);
      absl::flat_hash_map<int, Conditional*> ops;
      for (const Member& member : members[depth]) {
        Conditional*& op = ops[components.Find(member.node->index)];
        if (!op) {
          op = AddConditional(grouping, member.region->branching);
          members[depth - 1].push_back({member.node, member.region->parent, op});
        }
        assign(member, op->sides[member.region->side]);
      }
    }
    for (const Member& member : members[0]) assign(member, outermost);
    for (auto op = grouping.conditionals.rbegin(); op != grouping.conditionals.rend(); ++op) {
      for (Scope* side : op->sides) side->AttachTo(op->parent);
    }
    return grouping;
  }

  static Conditional* AddConditional(Grouping& grouping, Branching* branching) {
    const int id = grouping.conditionals.size();
    Conditional* op = &grouping.conditionals.emplace_back(Conditional{id, branching});
    for (int i = 0; i < branching->sides.size(); ++i) {
      Scope& side = grouping.scopes.emplace_back();
      side.id = grouping.scopes.size() - 1;
      side.owner = op;
      op->sides.push_back(&side);
    }
    return op;
  }

  int ItemOf(const Conditional* op) const { return nodes_.size() + op->id; }

  Lifted Lift(const Grouping& grouping, const Edge& edge) const {
    Scope* writer = grouping.members[edge.from->index];
    Scope* reader = grouping.members[edge.to->index];
    if (edge.to->kind == Kind::kPhi) reader = reader->owner->sides[edge.side];
    const Scope* scope = CommonAncestor(grouping.Home(edge.from), reader);
    const auto item = [&](const Node* node, Scope* inside) {
      return inside == scope ? node->index : ItemOf(AncestorAt(inside, scope->depth + 1)->owner);
    };
    return {item(edge.from, writer), item(edge.to, reader), scope};
  }

  // Marks the items that lie on or between cycles, by peeling the others off both ends.
  static std::vector<bool> FindCyclic(int items, const std::vector<Lifted>& edges) {
    std::vector<bool> cyclic(items, true);
    for (const bool forwards : {true, false}) {
      std::vector<int> blockers(items), first(items, -1), next(edges.size()), ready;
      for (int i = 0; i < edges.size(); ++i) {
        const int from = forwards ? edges[i].from : edges[i].to;
        if (!cyclic[from]) continue;
        ++blockers[forwards ? edges[i].to : edges[i].from];
        next[i] = std::exchange(first[from], i);
      }
      for (int item = 0; item < items; ++item) {
        if (blockers[item] == 0) ready.push_back(item);
      }
      while (!ready.empty()) {
        const int item = ready.back();
        ready.pop_back();
        cyclic[item] = false;
        for (int i = first[item]; i >= 0; i = next[i]) {
          const int to = forwards ? edges[i].to : edges[i].from;
          if (--blockers[to] == 0) ready.push_back(to);
        }
      }
    }
    return cyclic;
  }

  // Cuts the outermost ops on cycles into stages, and tells whether there were any. A node's stage
  // is the most times that a path from it leaves an op, so no stage can depend on itself.
  bool SplitCycles(const Grouping& grouping) {
    std::vector<Lifted> lifted;
    for (const Edge& edge : edges_) lifted.push_back(Lift(grouping, edge));
    const std::vector<bool> cyclic =
        FindCyclic(nodes_.size() + grouping.conditionals.size(), lifted);
    if (absl::c_none_of(cyclic, [](bool is) { return is; })) return false;

    std::vector<const Conditional*> outermost_cyclic(grouping.scopes.size());
    for (auto op = grouping.conditionals.rbegin(); op != grouping.conditionals.rend(); ++op) {
      const Conditional* top = outermost_cyclic[op->parent->id];
      if (!top && cyclic[ItemOf(&*op)]) top = &*op;
      for (const Scope* side : op->sides) outermost_cyclic[side->id] = top;
    }
    const auto op_around = [&](const Node* node) {
      return outermost_cyclic[grouping.members[node->index]->id];
    };
    const auto cyclic_scope = [&](const Node* node) -> const Scope* {
      if (const Conditional* op = op_around(node)) return op->parent;
      return cyclic[node->index] ? grouping.members[node->index] : nullptr;
    };
    std::vector<int> stages(nodes_.size());
    for (int i = edges_.size() - 1; i >= 0; --i) {
      const Edge& edge = edges_[i];
      const Scope* scope = cyclic_scope(edge.from);
      if (!scope || scope != cyclic_scope(edge.to)) continue;
      const bool leaves = op_around(edge.from) && lifted[i].scope == scope;
      stages[edge.from->index] =
          std::max(stages[edge.from->index], stages[edge.to->index] + leaves);
    }
    bool cut = false;
    ForEachTie([&](Edge& edge) {
      const Conditional* op = op_around(edge.from);
      if (!op || edge.tie <= op->parent->depth) return;
      if (stages[edge.from->index] == stages[edge.to->index]) return;
      edge.tie = op->parent->depth;
      cut = true;
    });
    if (!cut) Refuse("the graph's conds depend on each other in a cycle");
    return true;
  }

  const Nodes& nodes_;
  std::vector<Edge> edges_;  // In the order of the nodes that they lead to.
  std::vector<Edge> siblings_;
  int deepest_ = 0;
};

}  // namespace

Grouping Group(const Placement& placement, Usage usage) {
  Grouper grouper(placement);
  // A V1 loop that stays must not be pulled apart.
  const bool has_frames =
      absl::c_any_of(placement.nodes(), [](Node* node) { return node->loops_back; });
  if (usage != Usage::kWhole && !has_frames) grouper.SeparateByNeeds(usage);
  return grouper.Run();
}

}  // namespace sluice::functionalize
