// TensorFlow's own kernel for one node of a program, made when it is first needed.
#ifndef SLUICE_CC_RUNTIME_KERNEL_H_
#define SLUICE_CC_RUNTIME_KERNEL_H_

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "cc/runtime/step.h"

namespace tensorflow {
class OpKernel;
struct NodeProperties;
}  // namespace tensorflow

namespace sluice {

struct Op;
class Worker;

// Where a node was written.
struct Origin {
  std::string function;
  std::string source;  // The "file:line" of the construct that calls `function`, if known.
  std::shared_ptr<const Origin> caller;
};

class Kernel {
 public:
  Kernel(std::shared_ptr<const tensorflow::NodeProperties> properties,
         std::shared_ptr<const Origin> origin);
  ~Kernel();

  const tensorflow::NodeProperties& properties() const { return *properties_; }

  absl::StatusOr<tensorflow::OpKernel*> Get(tensorflow::OpKernelContext* context);

  // Whether the kernel may wait for work that needs an inter-op thread.
  bool MayBlock(tensorflow::OpKernelContext* context);

  // Runs the kernel to its end on this thread. Outputs that it does not set are left alone.
  absl::Status Run(Worker& worker, absl::Span<tensorflow::Tensor> inputs,
                   absl::Span<Value* const> outputs);

  // Adds the node and its functions to an error, in the form that Python turns into a traceback.
  absl::Status Blame(const absl::Status& error) const;

 private:
  const std::shared_ptr<const tensorflow::NodeProperties> properties_;
  const std::shared_ptr<const Origin> origin_;
  std::mutex mutex_;
  std::atomic<tensorflow::OpKernel*> kernel_{nullptr};
};

// The stateful kernels of one control-flow op by call path. Its plans for different sets of
// outputs share them, and so share their random streams.
class KernelTable : public absl::flat_hash_map<std::string, std::shared_ptr<Kernel>> {};

// For work that may wait, or that a waiting thread needs. There is always a thread for it.
void RunOnSpareThread(std::function<void()> work);

// A step that runs the op's kernel. It never declines.
std::unique_ptr<Step> MakeKernelStep(const Op& op, Binder& binder);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_KERNEL_H_
