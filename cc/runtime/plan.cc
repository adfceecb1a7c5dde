#include "cc/runtime/plan.h"

#include "cc/ops/op_names.h"
#include "cc/runtime/blocks.h"
#include "cc/runtime/kernel.h"
#include "cc/runtime/list_rows.h"
#include "cc/runtime/live_inputs.h"
#include "cc/runtime/sequence.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/tensor_util.h"

namespace sluice {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;

// The values and steps that one call works with.
class Plan::Instance {
 public:
  explicit Instance(const Program& program) : scope_(nullptr) {
    Sequence::Layout layout{program.root->units};
    const absl::flat_hash_set<const Link*> returned(program.root->results.begin(),
                                                    program.root->results.end());
    for (const Link* argument : program.arguments) {
      arguments_.push_back(argument->is_live ? scope_.Define(argument) : nullptr);
      if (!returned.contains(argument)) layout.owned.push_back(argument);
    }
    for (const Link* result : program.root->results) {
      if (result != nullptr) layout.kept.push_back(result);
    }
    sequence_.emplace(layout, scope_);
    for (const Link* result : program.root->results) {
      results_.push_back(result == nullptr ? nullptr : scope_.Find(result));
    }
  }

  absl::Status Run(OpKernelContext* context) {
    worker_.Begin(context);
    for (int i = 0; i < arguments_.size(); ++i) TakeInput(context, i);
    if (sequence_->Run(worker_)) {
      for (int i = 0; i < results_.size(); ++i) SetOutput(context, i);
    }
    sequence_->Finish(worker_);
    scope_.ReleaseAll(worker_);
    return worker_.End();
  }

 private:
  void TakeInput(OpKernelContext* context, int index) {
    if (arguments_[index] == nullptr) return;
    const Tensor& input = context->input(index);
    // An input that may be overwritten may also be dropped. That leaves the steps as its only
    // owner, so they can update it in place and free it early.
    const std::unique_ptr<Tensor> forwarded =
        input.dims() == 0 && input.dtype() != tensorflow::DT_VARIANT
            ? nullptr
            : context->forward_input(index, OpKernelContext::Params::kNoReservation, input.dtype(),
                                     input.shape(), tensorflow::DEVICE_MEMORY, {});
    worker_.Import(input, *arguments_[index]);
    if (forwarded != nullptr) *context->params()->inputs[index].tensor = Tensor(input.dtype());
  }

  void SetOutput(OpKernelContext* context, int index) {
    Tensor output(context->expected_output_dtype(index));
    if (results_[index] != nullptr && !worker_.Export(*results_[index], output)) {
      worker_.Fail(absl::ResourceExhaustedError("Out of memory for an output"));
    }
    // A small result must not keep a whole list's rows alive for as long as the caller holds it.
    tensorflow::TensorBuffer* buffer = tensorflow::DMAHelper::buffer(&output);
    if (buffer != nullptr && IsPlain(output.dtype()) &&
        buffer->root_buffer()->size() / 4 > buffer->size()) {
      output = tensorflow::tensor::DeepCopy(output);
    }
    context->set_output(index, std::move(output));
  }

  Worker worker_;
  Scope scope_;
  std::optional<Sequence> sequence_;
  std::vector<Value*> arguments_;
  std::vector<const Value*> results_;
};

Plan::Plan() = default;

Plan::~Plan() {
  idle_.clear();
  ReleaseSpareBlocks();
}

absl::StatusOr<std::unique_ptr<Plan>> Plan::Make(OpKernelContext* context, KernelTable& kernels) {
  std::unique_ptr<Plan> plan(new Plan);
  Program& program = plan->program_;
  TF_RETURN_IF_ERROR(Build(context, kernels, program));
  Simplify(context, program);
  Prune(program);
  Schedule(program);
  plan->Prepare(*program.root, loop_engine_factory != nullptr, context);
  return plan;
}

void Plan::Prepare(Block& block, bool may_compile, OpKernelContext* context) {
  for (Op* op : block.ops) {
    if (op->kind == Op::kKernel && op->effects != 0 && StepFactoriesFor(op->op).empty()) {
      may_block_ |= op->kernel->MayBlock(context);
    }
    if (op->blocks.empty()) continue;
    bool is_allowed = true;
    tensorflow::TryGetNodeAttr(*op->def, kCompileAttr, &is_allowed);
    for (Block* inner : op->blocks) Prepare(*inner, may_compile && is_allowed, context);
    if (op->kind != Op::kLoop || !may_compile || !is_allowed) continue;
    std::vector<LoopRole> roles;
    for (const Link* link : op->state) {
      roles.push_back(link == nullptr      ? LoopRole::kDead
                      : link->source == op ? LoopRole::kCarry
                                           : LoopRole::kInvariant);
    }
    op->engine = loop_engine_factory(*op->def, roles, context);
  }
}

bool Plan::Suits(const OpKernelContext& context) const {
  if (context.op_kernel().def().attr().contains(kUnusedOutputsAttr)) return true;
  const std::vector<Link*>& results = program_.root->results;
  for (int i = 0; i < results.size(); ++i) {
    if (context.output_required(i) != (results[i] != nullptr)) return false;
  }
  return true;
}

absl::Status Plan::Run(OpKernelContext* context) {
  std::unique_ptr<Instance> instance;
  {
    std::lock_guard lock(mutex_);
    if (!idle_.empty()) {
      instance = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (instance == nullptr) instance = std::make_unique<Instance>(program_);
  const absl::Status status = instance->Run(context);
  std::lock_guard lock(mutex_);
  idle_.push_back(std::move(instance));
  return status;
}

}  // namespace sluice
