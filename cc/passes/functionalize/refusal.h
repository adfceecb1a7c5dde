// How the functionalizer gives up, and the limits past which it does.
//
// A Refusal unwinds only the functionalizer's own frames: its entry points turn it into a status.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_REFUSAL_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_REFUSAL_H_

#include <stdexcept>

#include "absl/strings/str_cat.h"

namespace sluice::functionalize {

// Levels of conds within one loop body, and levels of loops. It bounds every recursion here.
inline constexpr int kMaxNesting = 4096;
// Inputs or outputs in one list argument of a node.
inline constexpr int kMaxListLength = 1 << 16;

struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Pieces>
[[noreturn]] void Refuse(const Pieces&... pieces) {
  throw Refusal(absl::StrCat(pieces...));
}

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_REFUSAL_H_
