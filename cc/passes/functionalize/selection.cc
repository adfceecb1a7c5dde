// Extends a filter's verdicts on single nodes to whole constructs.
//
// A Switch or constant Enter that only carries a value in is named after its first reader, which
// may be in an inner construct. So a loop stays if any other of its V1 nodes is rejected, and a
// cond if one of its Merge nodes is, or all of its Switch nodes are.
#include <deque>

#include "cc/passes/functionalize/disjoint_sets.h"
#include "cc/passes/functionalize/frames.h"
#include "cc/passes/functionalize/stages.h"

namespace sluice::functionalize {
namespace {

// The conds that a node is in, innermost first.
struct Nest {
  int cond;  // The index of one of its nodes.
  const Nest* outer;
  int depth;
};

bool BelongsToLoop(const Node* node) {
  if (node->kind == Kind::kSwitch) return node->inputs[1].node->kind == Kind::kLoopCond;
  return node->kind == Kind::kMerge ? IsLoopMerge(node)
                                    : node->kind != Kind::kOp && node->kind != Kind::kTrigger;
}

// Joins the Switch and Merge nodes of each cond.
DisjointSets FindConds(const Nodes& nodes) {
  DisjointSets conds(nodes.size());
  std::deque<Nest> storage = {{0, nullptr, 0}};
  std::vector<const Nest*> nests;
  absl::flat_hash_map<Value, int> by_predicate;
  for (Node* node : nodes) {
    node->index = nests.size();
    const Nest* nest = &storage.front();
    int shallowest = kMaxNesting;
    const auto visit = [&](const Node* source) {
      if (source->loops_back) return;
      const Nest* other = nests[source->index];
      if (other->depth == nest->depth && nest->outer) conds.Join(other->cond, nest->cond);
      if (other->depth > nest->depth) nest = other;
      shallowest = std::min(shallowest, other->depth);
    };
    if (node->kind == Kind::kMerge) {
      for (const Value& input : node->inputs) visit(input.node);
    } else if (node->kind != Kind::kTrigger) {
      node->ForEachSource(visit);
    }
    if (node->kind == Kind::kSwitch && !BelongsToLoop(node)) {
      if (!(node->inputs[0] == node->inputs[1])) {
        conds.Join(node->index,
                   by_predicate.try_emplace(node->inputs[1], node->index).first->second);
      }
      if (!nest->outer || conds.Find(nest->cond) != conds.Find(node->index)) {
        nest = &storage.emplace_back(Nest{node->index, nest, nest->depth + 1});
      }
    } else if (node->kind == Kind::kMerge && !BelongsToLoop(node) && node->inputs.size() > 1) {
      for (; nest->outer && nest->depth >= shallowest; nest = nest->outer) {
        conds.Join(node->index, nest->cond);
      }
    }
    nests.push_back(nest);
  }
  return conds;
}

}  // namespace

void LeaveRejectedConstructs(const Nodes& nodes, const NodeSet& rejected) {
  if (rejected.empty()) return;
  const Frames frames(nodes);
  DisjointSets conds = FindConds(nodes);
  absl::flat_hash_set<const Frame*> rejected_loops;
  absl::flat_hash_set<int> rejected_conds, with_switch, with_accepted_switch;
  for (const Node* node : nodes) {
    const bool is_rejected = rejected.contains(node);
    if (BelongsToLoop(node)) {
      if (is_rejected && !node->attr("is_constant").b()) rejected_loops.insert(frames.Of(node));
    } else if (node->kind == Kind::kSwitch) {
      with_switch.insert(conds.Find(node->index));
      if (!is_rejected) with_accepted_switch.insert(conds.Find(node->index));
    } else if (is_rejected) {
      rejected_conds.insert(conds.Find(node->index));
    }
  }
  Nodes staying;
  for (Node* node : nodes) {
    if (node->kind == Kind::kOp || node->kind == Kind::kTrigger) continue;
    const int cond = conds.Find(node->index);
    if (BelongsToLoop(node)
            ? rejected_loops.contains(frames.Of(node))
            : rejected_conds.contains(cond) ||
                  (with_switch.contains(cond) && !with_accepted_switch.contains(cond))) {
      staying.push_back(node);
    }
  }
  for (Node* node : staying) node->kind = Kind::kOp;
}

}  // namespace sluice::functionalize
