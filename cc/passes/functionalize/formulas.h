// Boolean functions of a graph's predicates, as reduced ordered decision diagrams.
//
// Equal functions are equal integers. The newest variable is tested first, so that narrowing a
// guard by a new predicate takes constant time however deep the nest.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_FORMULAS_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_FORMULAS_H_

#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace sluice::functionalize {

// Twice the index of a decision, plus one if negated.
using Formula = int32_t;
inline constexpr Formula kTrue = 0;
inline constexpr Formula kFalse = 1;

inline Formula Not(Formula formula) { return formula ^ 1; }
inline bool IsConstant(Formula formula) { return formula <= kFalse; }

class Formulas {
 public:
  Formula NewVariable() { return Decide(++variables_, kFalse, kTrue); }
  Formula And(Formula a, Formula b);
  Formula Or(Formula a, Formula b) { return Not(And(Not(a), Not(b))); }
  bool Excludes(Formula a, Formula b) { return And(a, b) == kFalse; }
  bool Implies(Formula a, Formula b) { return Excludes(a, Not(b)); }
  // The most variables that one evaluation reads.
  int Height(Formula formula) const { return decisions_[formula / 2].height; }

 private:
  struct Decision {
    int variable;
    Formula if_false;
    Formula if_true;  // Never negated, which makes the form unique.
    int height;
  };

  Formula Decide(int variable, Formula if_false, Formula if_true);
  Formula Given(Formula formula, int variable, bool value) const;

  int variables_ = 0;
  std::vector<Decision> decisions_ = {{0, kTrue, kTrue, 0}};
  absl::flat_hash_map<std::tuple<int, Formula, Formula>, Formula> unique_;
  absl::flat_hash_map<std::pair<Formula, Formula>, Formula> conjunctions_;
};

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_FORMULAS_H_
