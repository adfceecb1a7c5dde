// One pass through a loop's frame, seen as an acyclic graph, and the parts that can be cut from it.
//
// Some nodes run only when the loop goes on, some only when it ends, and the rest every time.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_ITERATION_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_ITERATION_H_

#include "cc/passes/functionalize/graph.h"

namespace sluice::functionalize {

// The nodes that matter while `assumed` holds, once those in `finished` have run.
struct Part {
  Formula assumed = kTrue;
  NodeSet finished;
  bool is_body = false;
  Nodes nodes;
};

class Iteration {
 public:
  // `nodes` has inputs first, and an argument in place of each Enter. `entered` holds whenever the
  // loop runs.
  Iteration(Graph& graph, Nodes nodes, Formula entered);

  const Nodes& nodes() const { return nodes_; }
  Formula Guard(const Node* node) const { return guards_.at(node); }
  Formula Guard(Value value) const { return GuardOf(value, guards_, graph_.formulas()); }

  // Fills in `part`: `roots`, the stateful nodes that run only under its assumption, and what those
  // need.
  Part Cut(Nodes roots, Part part) const;

  // Copies a part. `copies` maps each argument to its stand-in, and receives the other nodes.
  // With `loop`, the copies go after that op, beside the nodes around it.
  Nodes Copy(const Part& part, NodeMap<Value>& copies, Node* loop = nullptr) const;
  // The copy of a value that is live in the part.
  Value Find(const Part& part, const NodeMap<Value>& copies, Value value) const;

 private:
  bool IsExcluded(const Part& part, Formula guard) const;
  bool IsSettled(const Part& part, const Node* control) const;
  bool IsDecided(const Part& part, const Node* node) const;

  Graph& graph_;
  Nodes nodes_;
  Formula entered_;
  NodeMap<Formula> guards_;
};

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_ITERATION_H_
