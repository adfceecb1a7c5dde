// What the builder hands to the scheduler: buffers, and kernel calls that refer to them.
//
// Tasks are in dependency order. Each element of a buffer is written once, and all of a buffer is
// written before any of it is read.

#ifndef SLUICE_CC_RUNTIME_MATH_RECIPE_H_
#define SLUICE_CC_RUNTIME_MATH_RECIPE_H_

#include <cstdint>
#include <forward_list>
#include <vector>

#include "cc/runtime/math/simd/kernels.h"

namespace sluice::math {

struct Buffer {
  enum class Kind : uint8_t {
    kExternal,  // An input or an output, whose address comes with each run.
    kLiteral,   // Part of `Fixtures::literals`.
    kTemporary,
  };

  Kind kind;
  // Whether the contents are the same from run to run, so that they are computed only once.
  bool is_invariant;
  int64_t bytes;
  // The number of an external buffer, or the offset of a literal.
  int64_t position = 0;
};

struct Task {
  struct Operand {
    int buffer;
    int64_t offset;
    // How far the operand moves with each of the task's slices.
    int64_t advance;
    // Whether each element is read only for the result element at the same offset.
    bool is_in_step = false;
  };

  // Has everything but `data`.
  Call call;
  int arity;
  Operand operands[kMaxOperands];

  // The task can be cut into independent slices along this member of `call`.
  int64_t Call::* axis = &Call::rows;
  // Cuts must fall on multiples of `granule`, and pieces under `shortest` are inefficient.
  int64_t granule = 1;
  int64_t shortest = 1;
  // The size of the largest operand that moves, and a guess at the running time.
  int64_t bytes = 0;
  float nanoseconds = 0;
  // Whether this is a map that writes one whole buffer as a single row.
  bool may_pad = false;

  int64_t slices() const { return call.*axis; }
};

// What the calls point to, which must stay where it is for as long as they run.
struct Fixtures {
  std::vector<char> literals;
  std::forward_list<Call> inner_calls;
  alignas(64) Signals signals;
};

struct Recipe {
  int threads = 1;
  // The buffer that each external number stands for.
  std::vector<int> externals;
  bool may_fail = false;
  std::vector<Buffer> buffers;
  std::vector<Task> tasks;
};

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_RECIPE_H_
