// A control-flow op planned for one set of needed outputs, ready for any number of calls at once.
#ifndef SLUICE_CC_RUNTIME_PLAN_H_
#define SLUICE_CC_RUNTIME_PLAN_H_

#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "cc/runtime/program.h"

namespace sluice {

class Plan {
 public:
  // Plans the op that `context` is about to run, taking its inputs as typical.
  static absl::StatusOr<std::unique_ptr<Plan>> Make(tensorflow::OpKernelContext* context,
                                                    KernelTable& kernels);
  ~Plan();

  // Whether it computes just the outputs that `context` needs.
  bool Suits(const tensorflow::OpKernelContext& context) const;

  // Whether a call may wait for other ops, and so must not hold an inter-op thread.
  bool may_block() const { return may_block_; }

  // Reads the inputs of `context` and sets its outputs.
  absl::Status Run(tensorflow::OpKernelContext* context);

 private:
  class Instance;

  Plan();
  void Prepare(Block& block, bool may_compile, tensorflow::OpKernelContext* context);

  Program program_;
  bool may_block_ = false;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Instance>> idle_;
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_PLAN_H_
