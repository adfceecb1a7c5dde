// The frame that the executor passes to steps: one thread's share of one call.
#ifndef SLUICE_CC_RUNTIME_WORKER_H_
#define SLUICE_CC_RUNTIME_WORKER_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "cc/runtime/interrupt.h"
#include "cc/runtime/value.h"

namespace sluice {

class Worker : public Frame {
 public:
  Worker();
  ~Worker();

  static Worker& Of(Frame& frame) { return static_cast<Worker&>(frame); }

  void Begin(tensorflow::OpKernelContext* context);
  // Returns the first failure since `Begin`.
  absl::Status End();

  // Unlike declining, failing ends the call. Returns false, for the step to return in turn.
  bool Fail(absl::Status error);
  bool has_failed() const { return !status_.ok(); }

  // Fails, and returns false, if the call has been cancelled, timed out or interrupted.
  bool MayContinue();

  // Whether control-flow steps are to keep statistics during this call.
  bool is_recording() const { return is_recording_; }

  // How many threads a block may use.
  int parallelism() const;

 private:
  friend class Kernel;
  struct KernelParams;

  // Copied from the enclosing op's when the call runs its first kernel.
  KernelParams& kernel_params();

  absl::Status status_;
  bool is_recording_ = false;
  bool has_kernel_params_ = false;
  InterruptWatch interrupt_watch_;
  std::unique_ptr<KernelParams> kernel_params_;
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_WORKER_H_
