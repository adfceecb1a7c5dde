// A tree that grows at its leaves and finds ancestors in logarithmic time.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_TREE_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_TREE_H_

#include <algorithm>

namespace sluice::functionalize {

template <typename T>
struct TreeNode {
  T* parent = nullptr;
  T* jump = nullptr;  // An ancestor, at distances that follow the skew binary numbers.
  int depth = 0;

  void AttachTo(T* above) {
    parent = jump = above;
    depth = above->depth + 1;
    T* far = above->jump;
    if (far && far->jump && above->depth - far->depth == far->depth - far->jump->depth) {
      jump = far->jump;
    }
  }
};

// Returns `node` itself if it is no deeper than `depth`.
template <typename T>
T* AncestorAt(T* node, int depth) {
  while (node->depth > depth) node = node->jump->depth >= depth ? node->jump : node->parent;
  return node;
}

template <typename T>
bool Encloses(T* outer, T* inner) {
  return AncestorAt(inner, outer->depth) == outer;
}

template <typename T>
T* CommonAncestor(T* a, T* b) {
  a = AncestorAt(a, b->depth);
  b = AncestorAt(b, a->depth);
  while (a != b) {
    const bool leap = a->jump != b->jump;
    a = leap ? a->jump : a->parent;
    b = leap ? b->jump : b->parent;
  }
  return a;
}

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_TREE_H_
