// Plugs the lowering into TensorFlow's compiler, whether or not XLA has run before the import.
// Graphs without Sluice ops compile exactly as they did.
#include "absl/cleanup/cleanup.h"
#include "cc/xla/tracer.h"
#include "tensorflow/compiler/jit/defs.h"
#include "tensorflow/compiler/jit/xla_kernel_creator.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"

namespace sluice::jit {
namespace {

class ControlFlowKernel : public tf::XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(tf::XlaOpKernelContext* context) override {
    Lowering lowering(context->compiler());
    OP_REQUIRES_VALUE(const std::optional<Construct> construct, context,
                      lowering.functions.ConstructOf(def(), input_types(), output_types()));
    Values inputs;
    for (int i = 0; i < num_inputs(); ++i) inputs.push_back(context->InputExpression(i));
    Tracer tracer(lowering, context->op_kernel_context());
    OP_REQUIRES_VALUE(const Values outputs, context, tracer.Lower(def(), *construct, inputs));
    for (int i = 0; i < num_outputs(); ++i) context->SetOutputExpression(i, outputs[i]);
  }
};

tf::OpKernel* NewControlFlowKernel(tf::OpKernelConstruction* construction) {
  return new ControlFlowKernel(construction);
}

// Steps in where TensorFlow's search for compile-time constants would have to look inside our ops.
class KernelCreator : public tf::XlaKernelCreator {
 public:
  using Properties = std::shared_ptr<const tf::NodeProperties>;

  bool CanCreateKernel(const tf::FunctionLibraryRuntime& runtime,
                       const Properties& node) const override {
    return XlaKernelCreator::CanCreateKernel(runtime, node) ||
           EnclosesOurs(runtime, node->node_def);
  }

  absl::Status CreateKernel(tf::FunctionLibraryRuntime* runtime, const Properties& node,
                            std::unique_ptr<tf::OpKernel>* kernel) const override {
    if (!XlaKernelCreator::CanCreateKernel(*runtime, node)) {
      tf::NodeDef ours = node->node_def;
      ours.set_op(absl::StrCat("Sluice", ours.op()));
      tf::Device* device = runtime->device();
      absl::Status status;
      *kernel =
          tf::CreateOpKernel(tf::DeviceType(device->device_type()), device,
                             device->GetAllocator({}), ours, runtime->graph_def_version(), &status);
      return status;
    }
    // The stock creator must meet the same instances, so they are released only after it.
    std::vector<tf::FunctionLibraryRuntime::Handle> handles;
    const absl::Cleanup release = [&] {
      for (auto handle : handles) runtime->ReleaseHandle(handle).IgnoreError();
    };
    if (ReachesSluiceOp(node->node_def, *runtime->GetFunctionLibraryDefinition())) {
      TF_RETURN_IF_ERROR(RecordConstantArguments(runtime, node->node_def, handles));
    }
    return XlaKernelCreator::CreateKernel(runtime, node, kernel);
  }

 private:
  // A stock If or While would hand our ops variables where they need constants.
  static bool EnclosesOurs(const tf::FunctionLibraryRuntime& runtime, const tf::NodeDef& node) {
    return ControlFlowKind(node.op()) && !absl::StartsWith(node.op(), "Sluice") &&
           tf::XlaOpRegistry::IsCompilationDevice(runtime.device()->device_type()) &&
           ReachesSluiceOp(node, *runtime.GetFunctionLibraryDefinition());
  }

  // Leaves the answer in the cache that TensorFlow consults before its own search.
  static absl::Status RecordConstantArguments(
      tf::FunctionLibraryRuntime* runtime, const tf::NodeDef& call,
      std::vector<tf::FunctionLibraryRuntime::Handle>& handles) {
    Functions functions(
        runtime->GetFunctionLibraryDefinition(),
        [&](const tf::NameAttrList& name) -> absl::StatusOr<const tf::FunctionBody*> {
          tf::FunctionLibraryRuntime::Handle handle;
          TF_RETURN_IF_ERROR(
              runtime->Instantiate(name.name(), tf::AttrSlice(&name.attr()), &handle));
          handles.push_back(handle);
          return runtime->GetFunctionBody(handle);
        });
    tf::NameAttrList name;
    TF_RETURN_IF_ERROR(tf::NameAndAttrsFromFunctionCall(call, &name));
    TF_ASSIGN_OR_RETURN(const Function* function, functions.Load(name));
    std::vector<bool> is_constant;
    for (Demand demand : functions.ArgumentDemands(*function, {}, false)) {
      is_constant.push_back(demand != Demand::kNone);
    }
    static absl::Mutex mutex(absl::kConstInit);
    const absl::MutexLock lock(mutex);
    auto& cache = function->body->graph->GetConstArgIndicesCache();
    if (cache != is_constant) cache = is_constant;
    return absl::OkStatus();
  }
};

// Auto-clustering does not look inside our ops, so it would accept bodies that cannot compile.
class KeepOutOfClusters : public tf::GraphOptimizationPass {
 public:
  absl::Status Run(const tf::GraphOptimizationPassOptions& options) override {
    if (options.graph == nullptr || options.flib_def == nullptr) return absl::OkStatus();
    for (tf::Node* node : (*options.graph)->op_nodes()) {
      const bool has_functions = ControlFlowKind(node->type_string()) || node->IsFunctionCall();
      if (has_functions && ReachesSluiceOp(node->def(), *options.flib_def)) {
        node->ClearAttr(tf::kXlaCompileAttr);
        node->AddAttr(tf::kXlaCompileAttr, false);
      }
    }
    return absl::OkStatus();
  }
};

// Clusters are marked in phase 10.
REGISTER_OPTIMIZATION(tf::OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 9, KeepOutOfClusters);

[[maybe_unused]] const bool is_registered = [] {
  for (const char* op :
       {"SluiceIf", "SluiceStatelessIf", "SluiceXlaIf", "SluiceCase", "SluiceStatelessCase",
        "SluiceWhile", "SluiceStatelessWhile", "SluiceXlaWhile"}) {
    // XLA's own registry creates kernels only once per process.
    for (const char* device : {tf::DEVICE_CPU_XLA_JIT, tf::DEVICE_GPU_XLA_JIT}) {
      tf::kernel_factory::OpKernelRegistrar(tf::KernelDefBuilder(op).Device(device).Build(),
                                            "ControlFlowKernel", NewControlFlowKernel);
    }
    // Adds no kernel. It stops the stock search for constants, where that still runs, from
    // concluding that a constant output makes every input constant.
    tf::XlaOpRegistrar(tf::XlaOpRegistrationBuilder::Name(op)
                           .Device(absl::Span<const absl::string_view>())
                           .IsMetadataOp()
                           .Build(NewControlFlowKernel));
  }
  tf::RegisterDefaultCustomKernelCreator(new KernelCreator);
  return true;
}();

}  // namespace
}  // namespace sluice::jit
