// `Schedule`: fuses ops into units and orders the units, in time linear in the block's size.
//
// Each op gets a level that no edge lowers and that every edge which cannot fuse raises. Fusing
// only within a level then cannot make a cycle.
#include <algorithm>
#include <numeric>
#include <queue>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "cc/runtime/program.h"

namespace sluice {
namespace {

struct Edge {
  int from;
  int to;
  bool may_fuse;
};

bool IsScalarArithmetic(const Op& op) {
  const auto is_scalar = [](const Wire* wire) { return wire->rank_hint == 0; };
  return absl::c_all_of(op.inputs, is_scalar) && absl::c_all_of(op.outputs, is_scalar);
}

// Ordered by `to`. Clears the fusion of scalar arithmetic that follows no fused op.
std::vector<Edge> FindEdges(const Block& block, std::vector<const Fusion*>& fusions) {
  absl::flat_hash_map<const Node*, int> index;
  std::vector<Edge> edges;
  for (int to = 0; to < block.ops.size(); ++to) {
    const Op& op = *block.ops[to];
    index[&op] = to;
    bool follows_fused = false;
    // Gradients are full of control edges between pure ops, which mean nothing within one step.
    for (const Op* earlier : op.after) {
      const int from = index.at(earlier);
      edges.push_back({from, to,
                       fusions[to] != nullptr && fusions[to] == fusions[from] &&
                           !IsScalarArithmetic(op) && fusions[to]->joins(*earlier, op)});
    }
    ForEachRead(op, [&](const Link* link) {
      if (link->producer == nullptr || link->block != &block) return;
      const int from = index.at(link->producer);
      const Op& producer = *block.ops[from];
      const bool may_fuse = fusions[to] != nullptr && fusions[to] == fusions[from] &&
                            fusions[to]->joins(producer, op);
      edges.push_back({from, to, may_fuse});
      follows_fused |= may_fuse;
    });
    if (!follows_fused && IsScalarArithmetic(op)) fusions[to] = nullptr;
  }
  return edges;
}

// Pairs of ops that gain from reading a value together.
std::vector<Edge> FindSiblings(const Block& block, const std::vector<const Fusion*>& fusions) {
  absl::flat_hash_map<const Wire*, int> last_reader;
  std::vector<Edge> pairs;
  for (int to = 0; to < block.ops.size(); ++to) {
    if (fusions[to] == nullptr) continue;
    const Op& op = *block.ops[to];
    if (!fusions[to]->joins(op, op)) continue;
    for (const Wire* input : op.inputs) {
      if (input->constant != nullptr || input->is_invariant || input->rank_hint == 0) continue;
      const int from = std::exchange(last_reader.try_emplace(input, to).first->second, to);
      pairs.push_back({from, to, fusions[from] == fusions[to]});
    }
  }
  return pairs;
}

// For each op, the last op of its group.
std::vector<int> FindGroups(int count, const std::vector<Edge>& edges, std::vector<Edge> pairs) {
  std::vector<int> level(count, 0);
  std::vector<std::vector<const Edge*>> readers(count);
  for (const Edge& edge : edges) {
    level[edge.to] = std::max(level[edge.to], level[edge.from] + !edge.may_fuse);
    readers[edge.from].push_back(&edge);
  }
  pairs.insert(pairs.end(), edges.begin(), edges.end());
  std::vector<bool> can_fuse(count, false);
  int top = 0;
  for (const Edge& pair : pairs) {
    if (!pair.may_fuse) continue;
    can_fuse[pair.from] = can_fuse[pair.to] = true;
    top = std::max({top, level[pair.from], level[pair.to]});
  }
  // Delays each op to just before its first reader, with which it can then fuse, but no further
  // than the last level at which anything fuses.
  for (int op = count - 1; op >= 0; --op) {
    level[op] = can_fuse[op] ? top : INT32_MAX;
    for (const Edge* edge : readers[op]) {
      level[op] = std::min(level[op], level[edge->to] - !edge->may_fuse);
    }
  }
  std::vector<int> group(count);
  std::iota(group.begin(), group.end(), 0);
  const auto find = [&](int op) {
    while (group[op] != op) op = group[op] = group[group[op]];
    return op;
  };
  for (const Edge& edge : pairs) {
    if (!edge.may_fuse || level[edge.from] != level[edge.to]) continue;
    const int a = find(edge.from), b = find(edge.to);
    group[std::min(a, b)] = std::max(a, b);
  }
  for (int op = count - 1; op >= 0; --op) group[op] = group[group[op]];
  return group;
}

void ScheduleBlock(Block& block) {
  const int count = block.ops.size();
  std::vector<const Fusion*> fusions;
  for (const Op* op : block.ops) {
    const bool is_candidate = op->kind == Op::kKernel && op->effects == 0 && op->def != nullptr;
    fusions.push_back(is_candidate ? FusionFor(*op) : nullptr);
  }
  std::vector<const Fusion*> joining = fusions;
  const std::vector<Edge> edges = FindEdges(block, joining);
  const std::vector<int> group = FindGroups(count, edges, FindSiblings(block, joining));

  std::vector<std::vector<const Op*>> members(count);
  for (int op = 0; op < count; ++op) members[group[op]].push_back(block.ops[op]);
  std::vector<std::vector<int>> successors(count), predecessors(count);
  std::vector<int> waits(count, 0);
  for (const Edge& edge : edges) {
    if (group[edge.from] == group[edge.to]) continue;
    successors[group[edge.from]].push_back(group[edge.to]);
    ++waits[group[edge.to]];
  }

  // The order in which the ops were written tends to keep few values alive.
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int op = 0; op < count; ++op) {
    if (group[op] == op && waits[op] == 0) ready.push(op);
  }
  while (!ready.empty()) {
    const int next = ready.top();
    ready.pop();
    const int position = block.units.size();
    block.units.push_back(Unit::Of(std::move(members[next]), fusions[next]));
    block.units.back().after = std::move(predecessors[next]);
    for (int successor : successors[next]) {
      std::vector<int>& after = predecessors[successor];
      if (after.empty() || after.back() != position) after.push_back(position);
      if (--waits[successor] == 0) ready.push(successor);
    }
  }
}

}  // namespace

Unit Unit::Of(std::vector<const Op*> ops, const Fusion* fusion) {
  Unit unit{std::move(ops), fusion};
  absl::flat_hash_set<const Wire*> seen;
  for (const Op* op : unit.ops) {
    ForEachRead(*op, [&](const Link* link) {
      if (link->constant == nullptr && seen.insert(link).second) unit.reads.push_back(link);
    });
    seen.insert(op->outputs.begin(), op->outputs.end());
    unit.effects |= op->effects;
  }
  return unit;
}

void Schedule(Program& program) {
  for (Block& block : program.blocks) {
    if (block.parent == nullptr || block.parent->is_live) ScheduleBlock(block);
  }
}

}  // namespace sluice
