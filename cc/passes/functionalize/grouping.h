// Divides the placed nodes among If and Case ops.
//
// One branching can need several ops: a gradient's branches read the forward ones, yet wait for
// the loss. Connected nodes share an op, except where that would make a cycle, or would make a
// fetch run an effect or need a placeholder that it did not before.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_GROUPING_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_GROUPING_H_

#include <deque>
#include <vector>

#include "cc/passes/functionalize/regions.h"

namespace sluice::functionalize {

struct Conditional;

// The outermost body, or one branch function.
struct Scope : TreeNode<Scope> {
  int id = 0;
  Conditional* owner = nullptr;
};

// One If or Case op.
struct Conditional {
  int id;
  Branching* branching;
  Scope* parent = nullptr;
  std::vector<Scope*> sides;
};

struct Grouping {
  std::deque<Scope> scopes;              // The outermost first.
  std::deque<Conditional> conditionals;  // Inner before outer.
  // By Node::index, which counts the placement's nodes. A phi is in its op's first side.
  std::vector<Scope*> members;

  // Where the node's outputs can be read.
  Scope* Home(const Node* node) const {
    Scope* scope = members[node->index];
    return node->kind == Kind::kPhi ? scope->parent : scope;
  }
  Conditional* OwnerOfPhi(const Node* phi) const { return members[phi->index]->owner; }
};

Grouping Group(const Placement& placement, Usage usage);

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_GROUPING_H_
