// Decides under which conditions each node of an acyclic body runs.
//
// A node runs in a Region: one side of a Branching in an enclosing region. A Switch descends and
// a Merge ascends. A node may read a value from any region that its own implies, not only from
// the enclosing ones, so every body whose Merge nodes have one live input has a placement.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_REGIONS_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_REGIONS_H_

#include <deque>
#include <tuple>
#include <vector>

#include "cc/passes/functionalize/stages.h"
#include "cc/passes/functionalize/tree.h"

namespace sluice::functionalize {

struct Region : TreeNode<Region> {
  Branching* branching = nullptr;
  int side = 0;
  Formula guard = kTrue;
};

struct Branching {
  Region* parent;
  Node* header;  // Its one input is the predicate or branch index.
  Node* origin;  // The node whose device and annotations the new op takes.
  std::vector<Formula> conditions;
  std::vector<Region*> sides;
  bool merged = false;
  bool from_tf_cond = false;

  Value predicate() const { return header->inputs[0]; }
};

// Two nodes that belong in one op down to `depth`, although no edge joins them.
struct Siblings {
  Node* first;
  Node* second;
  int depth;
};

// The header that a placed node waits for besides its inputs, or null.
inline Node* HeaderOf(const Node* node) {
  const Branching* around = node->kind == Kind::kPhi ? node->branching : node->region->branching;
  return around ? around->header : nullptr;
}

// Sets `region` on each node, null where it never runs. Switch, Merge and ControlTrigger become
// plain ops and phis, after which a control edge only orders its ends.
class Placement {
 public:
  Placement(Graph& graph, Body& body);

  // Inputs first, and only what the body needs.
  const Nodes& nodes() const { return nodes_; }
  const std::vector<Siblings>& siblings() const { return siblings_; }

 private:
  struct Gate {
    Node* family = nullptr;  // Shared by the gates that one call to tf.cond made.
    bool is_pivot = false;   // Passes on the predicate itself.
  };

  // regions.cc
  void Place(Node* node);
  void PlaceSwitch(Node* node, Region* region);
  void PlaceMerge(Node* node);
  void PlaceFallback(Node* node);
  Value PlaceIndex(Node* merge, const Values& live, const std::vector<int>& positions, Region* at);
  void Kill(Node* node);
  Node* Put(Node* node, Region* region);
  Value Ungated(Value value, Region* region, Node* user, Nodes& waits);
  Value AfterSwitch(Value value) const;
  Region* Narrow(Region* region, Region* other);
  Region* Descend(Region* region, Value predicate, const std::vector<Formula>& conditions,
                  Formula taken, Node* origin);
  Value Select(Region* at, const Values& choices, Value otherwise, Node* merge);
  Value IsLive(Region* at, const Values& choices, Node* owner);
  Node* Beside(Node* helper, Region* region, const Node* owner);

  // exposure.cc
  void HoistPlaceholder(Node* node);
  void ExposeNames();
  Node* ExposeTensors(Node* node, Value checked);
  Node* ExposeTarget(Node* node);
  NodeSet Needed() const;

  Region* root() { return &regions_.front(); }

  Graph& graph_;
  Body& body_;
  Formulas& formulas_;
  std::deque<Region> regions_;
  std::deque<Branching> branchings_;
  absl::flat_hash_map<std::tuple<Region*, Value, Formula, int>, Branching*> branching_of_;
  absl::flat_hash_map<std::pair<Branching*, bool>, Node*> casts_;
  NodeMap<Values> switch_outputs_;
  NodeMap<Gate> gates_;
  NodeMap<Node*> first_users_;  // Of each family of gates.
  NodeSet indexed_merges_;
  bool keeps_v1_ops_ = false;
  Nodes nodes_;
  std::vector<Siblings> siblings_;
};

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_REGIONS_H_
