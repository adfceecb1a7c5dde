// The names of control-flow ops in both dialects, and the attributes that Sluice adds to them.
#ifndef SLUICE_CC_OPS_OP_NAMES_H_
#define SLUICE_CC_OPS_OP_NAMES_H_

#include <string_view>

namespace sluice {

inline constexpr std::string_view kOpPrefix = "Sluice";

// The user's "file:line" of the construct.
inline constexpr char kSourceAttr[] = "_sluice_source";
// False forbids compiling the construct.
inline constexpr char kCompileAttr[] = "_sluice_compile";
// True in a session's graph, where a stateful op that nothing depends on does not run.
inline constexpr char kPrunesEffectsAttr[] = "_sluice_prunes_effects";
// Marks a plan that never waits for another op, and so may run on any thread.
inline constexpr char kIndependentAttr[] = "_sluice_independent";
inline constexpr char kMustCompileAttr[] = "_XlaMustCompile";

// How deep calls and control flow may nest.
inline constexpr int kMaxNesting = 500;

// The graph pass names its copy of a function: the original's name, this, and a hash.
inline constexpr std::string_view kCopyInfix = "__sluice_copy_";

// The name under which Python knows a function.
constexpr std::string_view OriginalName(std::string_view function) {
  return function.substr(0, function.find(kCopyInfix));
}

enum class FlowKind { kNone, kIf, kCase, kWhile };

constexpr bool IsSluiceOp(std::string_view op) {
  return op.substr(0, kOpPrefix.size()) == kOpPrefix;
}

// The ops that compile themselves are of no kind: to the step list they are ordinary kernels.
constexpr FlowKind FlowKindOf(std::string_view op) {
  if (IsSluiceOp(op)) op.remove_prefix(kOpPrefix.size());
  if (op == "If" || op == "StatelessIf") return FlowKind::kIf;
  if (op == "Case" || op == "StatelessCase") return FlowKind::kCase;
  if (op == "While" || op == "StatelessWhile") return FlowKind::kWhile;
  return FlowKind::kNone;
}

constexpr bool IsPlannedOp(std::string_view op) {
  return IsSluiceOp(op) && FlowKindOf(op) != FlowKind::kNone;
}

constexpr bool IsCallOp(std::string_view op) {
  return op == "PartitionedCall" || op == "StatefulPartitionedCall";
}

}  // namespace sluice

#endif  // SLUICE_CC_OPS_OP_NAMES_H_
