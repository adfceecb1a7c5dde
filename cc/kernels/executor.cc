// An executor that runs a function on the thread that calls it, if the function is one plan.
//
// The plan finds its own threads. Any other graph gets TensorFlow's usual executor.
#include "tensorflow/core/common_runtime/executor.h"

#include <memory>

#include "cc/ops/op_names.h"
#include "cc/ops/settings.h"
#include "tensorflow/core/common_runtime/executor_factory.h"
#include "tensorflow/core/graph/graph.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/setround.h"

namespace sluice {
namespace {

using tensorflow::Executor;

class CallersExecutor final : public Executor {
 public:
  explicit CallersExecutor(std::unique_ptr<Executor> in_order) : in_order_(std::move(in_order)) {}

  absl::Status Run(const Args& args) override {
    // As on the threads of TensorFlow's pools.
    const tensorflow::port::ScopedFlushDenormal flush;
    const tensorflow::port::ScopedSetRound round(FE_TONEAREST);
    return in_order_->Run(args);
  }

 private:
  void RunAsyncInternal(const Args& args, DoneCallback done) override { done(Run(args)); }

  const std::unique_ptr<Executor> in_order_;
};

bool IsOnePlan(const tensorflow::Graph& graph) {
  int plans = 0;
  for (const tensorflow::Node* node : graph.op_nodes()) {
    if (node->IsArg() || node->IsRetval() || node->IsConstant() || node->IsIdentity()) continue;
    if (node->attrs().Find(kIndependentAttr) == nullptr) return false;
    ++plans;
  }
  return plans == 1;
}

class Factory final : public tensorflow::ExecutorFactory {
 public:
  absl::Status NewExecutor(const tensorflow::LocalExecutorParams& params,
                           const tensorflow::Graph& graph,
                           std::unique_ptr<Executor>* executor) override {
    if (!IsOnePlan(graph)) return tensorflow::NewExecutor("", params, graph, executor);
    TF_RETURN_IF_ERROR(
        tensorflow::NewExecutor("SINGLE_THREADED_EXECUTOR", params, graph, executor));
    *executor = std::make_unique<CallersExecutor>(std::move(*executor));
    return absl::OkStatus();
  }
};

const bool registered = (tensorflow::ExecutorFactory::Register(kExecutorName, new Factory), true);

}  // namespace
}  // namespace sluice
