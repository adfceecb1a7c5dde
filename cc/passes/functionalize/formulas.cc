#include "cc/passes/functionalize/formulas.h"

#include <algorithm>

#include "cc/passes/functionalize/refusal.h"

namespace sluice::functionalize {
namespace {

// Diagrams can grow exponentially. Real graphs take a few steps for each variable.
constexpr int64_t kFreeSteps = 1 << 20;
constexpr int64_t kStepsPerVariable = 64;
constexpr int kMaxHeight = 4 * kMaxNesting;

}  // namespace

Formula Formulas::And(Formula a, Formula b) {
  if (a > b) std::swap(a, b);
  if (a == kTrue || a == b) return b;
  if (a == kFalse || a == Not(b)) return kFalse;
  if (auto known = conjunctions_.find({a, b}); known != conjunctions_.end()) return known->second;
  if (conjunctions_.size() > kFreeSteps + kStepsPerVariable * variables_) {
    Refuse("the graph's predicates are combined in too many ways to analyse");
  }
  const int variable = std::max(decisions_[a / 2].variable, decisions_[b / 2].variable);
  const Formula if_false = And(Given(a, variable, false), Given(b, variable, false));
  const Formula if_true = And(Given(a, variable, true), Given(b, variable, true));
  const Formula result = Decide(variable, if_false, if_true);
  conjunctions_[{a, b}] = result;
  return result;
}

Formula Formulas::Decide(int variable, Formula if_false, Formula if_true) {
  if (if_false == if_true) return if_true;
  if (if_true & 1) return Not(Decide(variable, Not(if_false), Not(if_true)));
  const auto [entry, added] =
      unique_.try_emplace({variable, if_false, if_true}, 2 * decisions_.size());
  if (added) {
    const int height = 1 + std::max(Height(if_false), Height(if_true));
    if (height > kMaxHeight) Refuse("a node depends on more than ", kMaxHeight, " predicates");
    decisions_.push_back({variable, if_false, if_true, height});
  }
  return entry->second;
}

Formula Formulas::Given(Formula formula, int variable, bool value) const {
  const Decision& decision = decisions_[formula / 2];
  if (decision.variable != variable) return formula;
  return (value ? decision.if_true : decision.if_false) ^ (formula & 1);
}

}  // namespace sluice::functionalize
