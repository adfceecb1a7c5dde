// The CPU kernel of every Sluice control-flow op: plans the op on its first call and runs the plan.
#include <memory>
#include <mutex>
#include <vector>

#include "cc/ops/op_names.h"
#include "cc/runtime/kernel.h"
#include "cc/runtime/plan.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace sluice {
namespace {

using tensorflow::OpKernelContext;

class ControlFlowKernel : public tensorflow::AsyncOpKernel {
 public:
  explicit ControlFlowKernel(tensorflow::OpKernelConstruction* construction)
      : AsyncOpKernel(construction) {
    OP_REQUIRES(construction, construction->function_library() != nullptr,
                absl::InternalError("No function library"));
    const auto* library = construction->function_library()->GetFunctionLibraryDefinition();
    const tensorflow::OpDef* signature;
    OP_REQUIRES_OK(construction, library->LookUpOpDef(type_string(), &signature));
    may_wait_ = signature->is_stateful() && !construction->HasAttr(kIndependentAttr);
  }

  // The executor learns what a synchronous kernel costs, and runs cheap ones without a hand-over.
  AsyncOpKernel* AsAsync() override { return may_wait_ ? this : nullptr; }

  void Compute(OpKernelContext* context) override {
    OP_REQUIRES_VALUE(Plan * plan, context, PlanFor(context));
    context->SetStatus(plan->Run(context));
  }

  void ComputeAsync(OpKernelContext* context, DoneCallback done) override {
    const absl::StatusOr<Plan*> plan = PlanFor(context);
    OP_REQUIRES_OK_ASYNC(context, plan.status(), done);
    auto run = [plan = *plan, context, done = std::move(done)] {
      context->SetStatus(plan->Run(context));
      done();
    };
    if (!(*plan)->may_block()) return run();
    RunOnSpareThread(std::move(run));
  }

 private:
  // A session shares a stateful kernel between runs that fetch different outputs.
  absl::StatusOr<Plan*> PlanFor(OpKernelContext* context) {
    std::lock_guard lock(mutex_);
    for (const std::unique_ptr<Plan>& plan : plans_) {
      if (plan->Suits(*context)) return plan.get();
    }
    TF_ASSIGN_OR_RETURN(std::unique_ptr<Plan> plan, Plan::Make(context, kernels_));
    return plans_.emplace_back(std::move(plan)).get();
  }

  bool may_wait_ = true;
  std::mutex mutex_;
  KernelTable kernels_;
  std::vector<std::unique_ptr<Plan>> plans_;
};

#define SLUICE_REGISTER_KERNEL(op) \
  REGISTER_KERNEL_BUILDER(Name(op).Device(tensorflow::DEVICE_CPU), ControlFlowKernel)

SLUICE_REGISTER_KERNEL("SluiceIf");
SLUICE_REGISTER_KERNEL("SluiceStatelessIf");
SLUICE_REGISTER_KERNEL("SluiceCase");
SLUICE_REGISTER_KERNEL("SluiceStatelessCase");
SLUICE_REGISTER_KERNEL("SluiceWhile");
SLUICE_REGISTER_KERNEL("SluiceStatelessWhile");

}  // namespace
}  // namespace sluice
