// Everything that runs TensorFlow's kernels: `Kernel`, its step, and the `Worker` they run on.
#include "cc/runtime/kernel.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cc/ops/op_names.h"
#include "cc/runtime/clock.h"
#include "cc/runtime/math/team.h"
#include "cc/runtime/onednn.h"
#include "cc/runtime/program.h"
#include "cc/runtime/statistics.h"
#include "cc/runtime/worker.h"
#include "tensorflow/core/common_runtime/device.h"
#include "tensorflow/core/common_runtime/executor.h"
#include "tensorflow/core/common_runtime/function.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/node_properties.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/cpu_info.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/setround.h"
#include "tensorflow/core/platform/unbounded_work_queue.h"

namespace sluice {

using tensorflow::OpKernel;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

void RunOnSpareThread(std::function<void()> work) {
  static auto& threads =
      *new tensorflow::UnboundedWorkQueue(tensorflow::Env::Default(), "sluice_blocking");
  threads.Schedule([work = std::move(work)] {
    // As on the threads of TensorFlow's pools.
    const tensorflow::port::ScopedFlushDenormal flush;
    const tensorflow::port::ScopedSetRound round(FE_TONEAREST);
    work();
  });
}

struct Worker::KernelParams {
  OpKernelContext::Params params;
  std::vector<tensorflow::TensorValue> inputs;
  std::vector<tensorflow::AllocatorAttributes> attributes;  // All default.
};

Worker::Worker() = default;
Worker::~Worker() = default;

void Worker::Begin(OpKernelContext* context) {
  set_context(context);
  is_recording_ = IsRecording();
  has_kernel_params_ = false;
  interrupt_watch_.Reset();
}

absl::Status Worker::End() {
  Trim();
  return std::exchange(status_, absl::OkStatus());
}

bool Worker::Fail(absl::Status error) {
  status_.Update(std::move(error));
  return false;
}

bool Worker::MayContinue() {
  tensorflow::CancellationManager* manager = context()->cancellation_manager();
  if (manager != nullptr && (manager->IsCancelled() || manager->IsCancelling())) {
    return Fail(absl::CancelledError("Loop execution was cancelled."));
  }
  if (const auto deadline = context()->deadline(); deadline && absl::Now() > *deadline) {
    return Fail(absl::DeadlineExceededError("Loop execution ran past its deadline."));
  }
  return !interrupt_watch_.ShouldStop() ||
         Fail(absl::CancelledError("Loop execution was interrupted."));
}

int Worker::parallelism() const {
  static const int cores = tensorflow::port::MaxParallelism();
  if (context()->run_all_kernels_inline()) return 1;
  const tensorflow::ConfigProto* config = context()->session_config();
  if (config == nullptr) config = context()->function_library()->config_proto();
  const int threads = config == nullptr ? 0 : config->inter_op_parallelism_threads();
  return threads == 0 ? cores : std::clamp(threads, 1, cores);
}

Worker::KernelParams& Worker::kernel_params() {
  if (has_kernel_params_) return *kernel_params_;
  has_kernel_params_ = true;
  if (kernel_params_ == nullptr) kernel_params_ = std::make_unique<KernelParams>();
  OpKernelContext::Params& params = kernel_params_->params;
  params = *context()->params();
  // Clears what describes the enclosing op rather than its step.
  params.eigen_gpu_device = nullptr;
  params.track_allocations = false;
  params.forward_from_array = nullptr;
  params.outputs_required_array = nullptr;
  return *kernel_params_;
}

Kernel::Kernel(std::shared_ptr<const tensorflow::NodeProperties> properties,
               std::shared_ptr<const Origin> origin)
    : properties_(std::move(properties)), origin_(std::move(origin)) {}

Kernel::~Kernel() { delete kernel_.load(); }

absl::StatusOr<OpKernel*> Kernel::Get(OpKernelContext* context) {
  if (OpKernel* kernel = kernel_.load(std::memory_order_acquire)) return kernel;
  std::lock_guard lock(mutex_);
  if (OpKernel* kernel = kernel_.load()) return kernel;
  tensorflow::FunctionLibraryRuntime* runtime = context->function_library();
  OpKernel* kernel = nullptr;
  // This is how a call to a function with `jit_compile=True` becomes an XLA launch.
  const tensorflow::CustomKernelCreator* creator = tensorflow::GetDefaultCustomKernelCreator();
  if (creator != nullptr && creator->CanCreateKernel(*runtime, properties_)) {
    std::unique_ptr<OpKernel> created;
    TF_RETURN_IF_ERROR(creator->CreateKernel(runtime, properties_, &created));
    kernel = created.release();
  } else {
    TF_RETURN_IF_ERROR(tensorflow::CreateNonCachedKernel(
        runtime->device(), runtime, WithOneDnn(properties_, runtime->device()->name()),
        runtime->graph_def_version(), &kernel));
  }
  kernel_.store(kernel, std::memory_order_release);
  return kernel;
}

bool Kernel::MayBlock(OpKernelContext* context) {
  // Compiled code runs on the thread that launches it.
  bool must_compile = false;
  tensorflow::TryGetNodeAttr(properties_->node_def, kMustCompileAttr, &must_compile);
  if (must_compile) return false;
  const absl::StatusOr<OpKernel*> kernel = Get(context);
  return kernel.ok() && (*kernel)->AsAsync() != nullptr;
}

absl::Status Kernel::Run(Worker& worker, absl::Span<Tensor> inputs,
                         absl::Span<Value* const> outputs) {
  TF_ASSIGN_OR_RETURN(OpKernel * kernel, Get(worker.context()));
  auto& [params, values, attributes] = worker.kernel_params();
  values.clear();
  for (Tensor& input : inputs) values.emplace_back(&input);
  const size_t output_count = kernel->num_outputs();
  attributes.resize(std::max({attributes.size(), inputs.size(), output_count}));
  params.op_kernel = kernel;
  params.inputs = values;
  params.input_alloc_attrs = absl::MakeConstSpan(attributes.data(), inputs.size());
  params.output_attr_array = attributes.data();
  params.runner = worker.context()->runner();
  // Only for stateful kernels in a stateful op has the call left the inter-op pool. Any other wait
  // may be holding its last thread.
  if (kernel->AsAsync() != nullptr &&
      (!properties_->op_def->is_stateful() ||
       worker.context()->params()->op_kernel->AsAsync() == nullptr)) {
    static auto& spare_threads = *new std::function<void(std::function<void()>)>(RunOnSpareThread);
    params.runner = &spare_threads;
  }

  OpKernelContext context(&params, output_count);
  // For an asynchronous kernel, this waits.
  kernel->Compute(&context);
  TF_RETURN_IF_ERROR(context.status());
  for (int i = 0; i < outputs.size(); ++i) {
    if (outputs[i] == nullptr) continue;
    const Tensor* output = context.mutable_output(i);
    if (output == nullptr || output->dtype() != outputs[i]->dtype()) {
      return absl::InternalError(absl::StrCat("Output ", i, " is missing or is not of type ",
                                              tensorflow::DataTypeString(outputs[i]->dtype())));
    }
    worker.Import(*output, *outputs[i]);
  }
  return absl::OkStatus();
}

absl::Status Kernel::Blame(const absl::Status& error) const {
  if (origin_ == nullptr) return error;
  std::string functions;
  std::string source;
  for (const Origin* origin = origin_.get(); origin != nullptr; origin = origin->caller.get()) {
    functions = absl::StrCat("{{function_node ", origin->function, "}}", functions);
    if (source.empty()) source = origin->source;
  }
  absl::Status blamed = tensorflow::AttachDef(error, properties_->node_def);
  return tensorflow::errors::CreateWithUpdatedMessage(
      blamed, absl::StrCat(functions, blamed.message(),
                           source.empty() ? "" : "\n\t in the control flow at ", source));
}

namespace {

constexpr int64_t kLongKernelNs = 25'000;
constexpr int64_t kRunsPerTiming = 64;

class KernelStep final : public Step {
 public:
  KernelStep(const Op& op, Binder& binder)
      : op_(op), kernel_(*op.kernel), tensors_(op.inputs.size()) {
    Frame frame;
    for (int i = 0; i < op.inputs.size(); ++i) {
      const Wire* wire = op.inputs[i];
      if (wire->constant != nullptr && frame.Export(*wire->constant, tensors_[i])) {
        // A second reference keeps the kernel from writing its result over the constant.
        pinned_.push_back(tensors_[i]);
      } else {
        inputs_.emplace_back(binder.input(wire), &tensors_[i]);
      }
    }
    for (const Wire* wire : op.outputs) {
      outputs_.push_back(binder.is_needed(wire) ? binder.output(wire) : nullptr);
    }
  }

  bool Run(Frame& frame) override {
    Worker& worker = Worker::Of(frame);
    const bool is_timed = runs_++ % kRunsPerTiming == 0 || was_long_;
    const int64_t start_ns = is_timed ? NowNs() : 0;
    bool has_inputs = true;
    for (const auto& [input, tensor] : inputs_) has_inputs &= frame.Export(input, *tensor);
    const absl::Status status = has_inputs
                                    ? kernel_.Run(worker, absl::MakeSpan(tensors_), outputs_)
                                    : absl::ResourceExhaustedError("Out of memory for an input");
    for (const auto& [input, tensor] : inputs_) frame.Recycle(*tensor);
    const int64_t elapsed_ns = is_timed ? NowNs() - start_ns : 0;
    // A kernel's first run includes making it.
    if (std::exchange(was_long_, elapsed_ns > kLongKernelNs) && was_long_) {
      math::NoteLongKernel(elapsed_ns);
    }
    return status.ok() || worker.Fail(kernel_.Blame(status));
  }

  void Finish(Frame& frame) override {
    const int64_t runs = std::exchange(runs_, 0);
    if (runs == 0 || !Worker::Of(frame).is_recording() || op_.block->parent == nullptr) return;
    Statistics statistics;
    statistics.kernel_runs[op_.op] = runs;
    Record(*op_.block->parent->def, statistics);
  }

 private:
  const Op& op_;
  Kernel& kernel_;
  int64_t runs_ = 0;
  bool was_long_ = false;
  std::vector<Tensor> tensors_;
  std::vector<Tensor> pinned_;
  std::vector<std::pair<Input, Tensor*>> inputs_;
  std::vector<Value*> outputs_;
};

}  // namespace

std::unique_ptr<Step> MakeKernelStep(const Op& op, Binder& binder) {
  return std::make_unique<KernelStep>(op, binder);
}

}  // namespace sluice
