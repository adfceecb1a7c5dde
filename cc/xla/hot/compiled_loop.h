// A loop compiled to run a limited stretch of iterations, exactly as the plain kernels would.
#ifndef SLUICE_CC_XLA_HOT_COMPILED_LOOP_H_
#define SLUICE_CC_XLA_HOT_COMPILED_LOOP_H_

#include <atomic>

#include "cc/xla/program.h"

namespace sluice::jit {

class CompiledLoop {
 public:
  enum Style {
    // One native function. Best where tensors are so small that calling kernels dominates.
    kOneFunction,
    // XLA's usual sequence of kernels, with its matrix libraries and threads.
    kKernels,
  };

  struct Stretch {
    // The iterations that were attempted, and those that were run. If something went wrong, none
    // count as run and there are no results.
    int64_t attempted = 0, trips = 0;
    std::vector<HostValue> results;
  };

  static absl::StatusOr<std::shared_ptr<CompiledLoop>> Compile(const Standalone& loop,
                                                               std::vector<HostValue> state,
                                                               Style style);

  // Runs for about `budget_ns`, or less, and at most `max_trips`. Changes nothing, not even
  // variables. Calls may overlap.
  Stretch Run(std::vector<HostValue> state, int64_t budget_ns, int64_t max_trips,
              tf::OpKernelContext* context);

  // The first stretch assumes this cost, and later ones what they measure.
  void set_ns_per_trip(double ns) { ns_per_trip_ = ns; }

 private:
  std::shared_ptr<const Program> program_;
  int state_size_ = 0;
  std::atomic<double> ns_per_trip_{1};
  // The iterations that nested loops may take in one stretch. Keeps an endless one cancellable.
  std::atomic<int64_t> fuel_{1 << 14};
};

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_HOT_COMPILED_LOOP_H_
