// Stops code that cannot ask whether it may continue, but can read memory: compiled loops.
//
// While an alarm exists, another thread asks on its behalf and sets its flags at the first no.
#ifndef SLUICE_CC_RUNTIME_ALARM_H_
#define SLUICE_CC_RUNTIME_ALARM_H_

#include "absl/status/status.h"
#include "cc/runtime/worker.h"
#include "tensorflow/core/framework/tensor.h"

namespace sluice {

class Alarm {
 public:
  // A loop reads another flag in each iteration, so that no compiler can read them just once.
  static constexpr int kFlags = 64;

  explicit Alarm(tensorflow::OpKernelContext* context);
  ~Alarm();

  // Booleans that all turn true on cancellation, a timeout or Ctrl-C.
  const tensorflow::Tensor& flags() const { return flags_; }
  // The reason, if any flag may have been set.
  absl::Status status() const;

 private:
  static void Watch();

  Worker worker_;
  tensorflow::Tensor flags_;
  absl::Status status_;
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_ALARM_H_
