// The seam through which another engine takes over iterations of a loop from the step list.
#ifndef SLUICE_CC_RUNTIME_LOOP_ENGINE_H_
#define SLUICE_CC_RUNTIME_LOOP_ENGINE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "cc/runtime/step.h"

namespace sluice {

// What has become of one of a loop op's inputs.
enum class LoopRole {
  kCarry,
  kInvariant,
  kDead,  // No needed output and no side effect depends on it, and it has no value.
};

// Serves one call at a time.
class LoopRunner {
 public:
  struct Progress {
    // Whole iterations (the condition, found true, and then the body) that the runner has run.
    int64_t trips = 0;
    // Iterations that the step list is to run before the next offer.
    int64_t pause = INT64_MAX;
  };

  virtual ~LoopRunner() = default;

  // Called as the loop starts and after each pause, just before the condition is evaluated.
  // `state` has one entry per input of the op, null for the dead ones. The runner may run any
  // number of iterations and store the new carries. The step list then checks for cancellation
  // and goes on from there, so it is the one to see the loop end or to raise an error.
  virtual Progress Offer(Frame& frame, absl::Span<Value* const> state, int64_t trips_so_far) = 0;

  // Called when the loop has ended without an error.
  virtual void End(int64_t trips) = 0;
};

// One per loop in a plan, nested loops included. Concurrent calls share it.
class LoopEngine {
 public:
  virtual ~LoopEngine() = default;
  virtual std::unique_ptr<LoopRunner> NewRunner() = 0;
};

// `loop` is a Sluice or stock loop op whose functions are in `context->function_library()`.
// Returns null to leave the loop alone. This is on the first call's path, so it must be quick.
using LoopEngineFactory = std::unique_ptr<LoopEngine> (*)(const tensorflow::NodeDef& loop,
                                                          absl::Span<const LoopRole> roles,
                                                          tensorflow::OpKernelContext* context);

// Assign to this while the library loads. It is not asked about a loop that has, or is nested in
// an op that has, `_sluice_compile` set to false.
inline LoopEngineFactory loop_engine_factory = nullptr;

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_LOOP_ENGINE_H_
