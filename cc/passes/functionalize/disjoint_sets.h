// Union-find over the integers below a bound. A set is named by its smallest member.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_DISJOINT_SETS_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_DISJOINT_SETS_H_

#include <algorithm>
#include <numeric>
#include <vector>

namespace sluice::functionalize {

class DisjointSets {
 public:
  explicit DisjointSets(int size) : parents_(size) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  int Find(int member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  void Join(int a, int b) {
    a = Find(a);
    b = Find(b);
    parents_[std::max(a, b)] = std::min(a, b);
  }

 private:
  std::vector<int> parents_;
};

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_DISJOINT_SETS_H_
