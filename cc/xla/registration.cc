// Plugs the lowering into TensorFlow's compiler, whether or not XLA has run before the import.
// Graphs without Sluice ops compile exactly as they did.
#include "absl/cleanup/cleanup.h"
#include "cc/ops/op_names.h"
#include "cc/runtime/function.h"
#include "cc/xla/growth.h"
#include "cc/xla/tracer.h"
#include "tensorflow/compiler/jit/defs.h"
#include "tensorflow/compiler/jit/xla_kernel_creator.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"

namespace sluice::jit {
namespace {

const char* const kDevices[] = {tf::DEVICE_CPU_XLA_JIT, tf::DEVICE_GPU_XLA_JIT};
constexpr char kResizingLabel[] = "sluice_resizing";

Values InputsOf(tf::XlaOpKernelContext* context) {
  Values inputs;
  for (int i = 0; i < context->num_inputs(); ++i) inputs.push_back(context->InputExpression(i));
  return inputs;
}

// TensorFlow's kernel drops a write beyond the end of a TensorArray with `dynamic_size`. Before or
// after one of our loops, that would leave a hole among the rows that the loop wrote.
class ResizingWriteKernel : public tf::XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(tf::XlaOpKernelContext* context) override {
    Lowering lowering(context->compiler());
    Tracer tracer(lowering, context->op_kernel_context());
    const Values inputs = InputsOf(context);
    auto lower = [&] { return LowerListWrite(tracer, def(), inputs); };
    OP_REQUIRES_VALUE(const Values outputs, context,
                      IsBesideOurOps(context) ? LowerWithGrowth(tracer, lower)
                                              : tracer.RunKernel(Unlabelled(), inputs));
    context->SetOutputExpression(0, outputs[0]);
  }

 private:
  static bool IsBesideOurOps(tf::XlaOpKernelContext* context) {
    // An unrolled loop asks many times in a row.
    thread_local std::pair<std::string, const tf::XlaCompiler*> last_asked;
    thread_local bool answer;
    // The builder is named after the function, with its attributes in brackets.
    const std::string& name = context->builder()->name();
    const decltype(last_asked) asked(name, context->compiler());
    if (std::exchange(last_asked, asked) != asked) {
      tf::NodeDef call;
      call.set_op(name.substr(0, name.find('[')));
      answer = ReachesSluiceOp(call, *context->compiler()->options().flib_def);
    }
    return answer;
  }

  tf::NodeDef Unlabelled() const {
    tf::NodeDef node = def();
    node.mutable_attr()->erase("_kernel");
    return node;
  }
};

class ControlFlowKernel : public tf::XlaOpKernel {
 public:
  using XlaOpKernel::XlaOpKernel;

  void Compile(tf::XlaOpKernelContext* context) override {
    OP_REQUIRES_OK(context, CheckInlinedSize(def(), *context->compiler()->options().flib_def));
    Lowering lowering(context->compiler());
    OP_REQUIRES_VALUE(const std::optional<Construct> construct, context,
                      lowering.functions.ConstructOf(def(), input_types(), output_types()));
    const Values inputs = InputsOf(context);
    Tracer tracer(lowering, context->op_kernel_context());
    auto lower = [&] { return tracer.Lower(def(), *construct, inputs); };
    OP_REQUIRES_VALUE(
        const Values outputs, context,
        lowering.functions.has_resizing_writes() ? LowerWithGrowth(tracer, lower) : lower());
    for (int i = 0; i < num_outputs(); ++i) {
      context->SetOutputExpression(i, OrFiller(outputs[i], output_type(i), context->builder()));
    }
  }
};

template <typename Kernel>
tf::OpKernel* NewKernel(tf::OpKernelConstruction* construction) {
  return new Kernel(construction);
}

// Steps in where TensorFlow's search for compile-time constants would have to look inside our ops.
class KernelCreator : public tf::XlaKernelCreator {
 public:
  using Properties = std::shared_ptr<const tf::NodeProperties>;

  bool CanCreateKernel(const tf::FunctionLibraryRuntime& runtime,
                       const Properties& node) const override {
    return XlaKernelCreator::CanCreateKernel(runtime, node) || Replaces(runtime, node->node_def);
  }

  absl::Status CreateKernel(tf::FunctionLibraryRuntime* runtime, const Properties& node,
                            std::unique_ptr<tf::OpKernel>* kernel) const override {
    if (!XlaKernelCreator::CanCreateKernel(*runtime, node)) {
      tf::NodeDef ours = node->node_def;
      if (IsResizingWrite(ours)) {
        tf::AddNodeAttr("_kernel", kResizingLabel, &ours);
      } else {
        ours.set_op(absl::StrCat(kOpPrefix, ours.op()));
      }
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
  static bool Replaces(const tf::FunctionLibraryRuntime& runtime, const tf::NodeDef& node) {
    if (!absl::c_linear_search(kDevices, runtime.device()->device_type())) return false;
    // A stock If or While would hand our ops variables where they need constants.
    return IsResizingWrite(node) ||
           (ControlFlowKind(node.op()) && !IsSluiceOp(node.op()) &&
            ReachesSluiceOp(node, *runtime.GetFunctionLibraryDefinition()));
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
    for (const char* device : kDevices) {
      tf::kernel_factory::OpKernelRegistrar(tf::KernelDefBuilder(op).Device(device).Build(),
                                            "ControlFlowKernel", NewKernel<ControlFlowKernel>);
    }
    // Adds no kernel. It stops the stock search for constants, where that still runs, from
    // concluding that a constant output makes every input constant.
    tf::XlaOpRegistrar(tf::XlaOpRegistrationBuilder::Name(op)
                           .Device(absl::Span<const absl::string_view>())
                           .IsMetadataOp()
                           .Build(NewKernel<ControlFlowKernel>));
  }
  for (const char* device : kDevices) {
    tf::kernel_factory::OpKernelRegistrar(
        tf::KernelDefBuilder("TensorListSetItem").Device(device).Label(kResizingLabel).Build(),
        "ResizingWriteKernel", NewKernel<ResizingWriteKernel>);
  }
  tf::RegisterDefaultCustomKernelCreator(new KernelCreator);
  return true;
}();

}  // namespace
}  // namespace sluice::jit
