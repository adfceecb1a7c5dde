#include "cc/xla/tracer.h"

#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "cc/xla/indexing.h"
#include "tensorflow/compiler/tf2xla/side_effect_util.h"
#include "tensorflow/core/common_runtime/executor.h"
#include "tensorflow/core/common_runtime/single_threaded_cpu_device.h"
#include "xla/hlo/builder/lib/arithmetic.h"
#include "xla/hlo/builder/lib/constants.h"

namespace sluice::jit {
namespace {

// Larger constants are better left as the ops that make them, which XLA can fuse.
constexpr int64_t kMaxFoldedElements = 1024;

absl::StatusOr<std::vector<tf::Tensor>> Compute(tf::Device* device, tf::OpKernel* kernel,
                                                tf::OpKernelContext::Params params,
                                                std::vector<tf::Tensor> inputs) {
  std::vector<tf::TensorValue> input_pointers;
  for (tf::Tensor& input : inputs) input_pointers.emplace_back(&input);
  std::vector<tf::AllocatorAttributes> attributes(kernel->num_outputs());
  params.device = device;
  params.op_kernel = kernel;
  params.resource_manager = device->resource_manager();
  params.inputs = input_pointers;
  params.output_attr_array = attributes.data();
  tf::OpKernelContext context(&params, kernel->num_outputs());
  device->Compute(kernel, &context);
  TF_RETURN_IF_ERROR(context.status());
  std::vector<tf::Tensor> outputs;
  for (int i = 0; i < kernel->num_outputs(); ++i) {
    if (context.mutable_output(i) == nullptr) {
      return absl::InternalError(absl::StrCat("The kernel did not set output ", i));
    }
    outputs.push_back(*context.mutable_output(i));
  }
  return outputs;
}

bool IsFoldable(const tf::Node& node, const Values& inputs) {
  return !node.op_def().is_stateful() && node.num_outputs() > 0 &&
         absl::c_all_of(inputs, IsConstant) &&
         absl::c_none_of(node.output_types(), [](tf::DataType type) {
           return type == tf::DT_VARIANT || type == tf::DT_RESOURCE;
         });
}

// One constant operand can decide a predicate, such as a loop's `i < limit and not converged`.
std::optional<Value> ShortCircuit(const tf::Node& node, const Values& inputs) {
  const bool is_or = node.type_string() == "LogicalOr";
  if (!is_or && node.type_string() != "LogicalAnd") return std::nullopt;
  const Value decisive = Value::Constant(tf::Tensor(is_or));
  for (int i : {0, 1}) {
    const absl::StatusOr<tf::TensorShape> other = inputs[1 - i].GetShape();
    if (SameConstant(inputs[i], decisive) && other.ok() && other->dims() == 0) return decisive;
  }
  return std::nullopt;
}

bool IsSmall(const Value& value) {
  const absl::StatusOr<tf::TensorShape> shape = value.GetShape();
  return shape.ok() && shape->num_elements() <= kMaxFoldedElements;
}

absl::StatusOr<Values> FoldOnHost(const tf::Node& node, const Values& inputs) {
  static tf::Device* const device = tf::NewSingleThreadedCpuDevice(tf::Env::Default());
  absl::Status status;
  const std::unique_ptr<tf::OpKernel> kernel =
      tf::CreateOpKernel(tf::DEVICE_CPU, device, device->GetAllocator({}), node.properties(),
                         TF_GRAPH_DEF_VERSION, &status);
  TF_RETURN_IF_ERROR(status);
  if (kernel->AsAsync() != nullptr) return absl::UnimplementedError("The kernel is asynchronous");
  std::vector<tf::Tensor> tensors;
  for (const Value& input : inputs) tensors.push_back(*input.constant_value());
  TF_ASSIGN_OR_RETURN(tensors, Compute(device, kernel.get(), {}, std::move(tensors)));
  Values outputs;
  for (const tf::Tensor& tensor : tensors) outputs.push_back(Value::Constant(tensor));
  return outputs;
}

// XLA kernels exchange tensors whose storage holds the symbolic value. Types that cannot be
// stored that way go as a scalar uint8.
absl::StatusOr<tf::Tensor> Disguise(const Value& value, tf::Device* device) {
  tf::Allocator* allocator = device->GetAllocator({});
  TF_ASSIGN_OR_RETURN(const tf::TensorShape shape, value.GetShape());
  tf::Tensor tensor = tf::DataTypeCanUseMemcpy(value.dtype())
                          ? tf::Tensor(allocator, value.dtype(), shape)
                          : tf::Tensor(allocator, tf::DT_UINT8, {});
  Value::AssignExpressionToTensor(value, &tensor);
  return tensor;
}

// The side effects that must come before this node's, if it has any.
std::vector<std::string> EarlierEffects(const tf::NodeDef& node) {
  std::vector<std::string> names;
  tf::TryGetNodeAttr(node, tf::kXlaTokenInputNodesAttrName, &names);
  return names;
}

std::string EffectName(const tf::NodeDef& node) {
  std::string name = node.name();
  tf::TryGetNodeAttr(node, tf::kXlaOriginalOutsideCompilationNodeName, &name);
  return name;
}

absl::Status AtNode(absl::Status status, const tf::Node& node) {
  const std::shared_ptr<tf::AbstractStackTrace>& trace = node.GetStackTrace();
  const tf::StackFrame frame = trace == nullptr ? tf::StackFrame() : trace->LastUserFrame();
  tf::errors::AppendToMessage(
      &status, "in ", node.type_string(), " '", node.name(), "'",
      frame.file_name.empty() ? ""
                              : absl::StrCat(" (", frame.file_name, ":", frame.line_number, ")"));
  return status;
}

}  // namespace

Lowering::Lowering(tf::XlaCompiler* compiler)
    : compiler(compiler),
      functions(
          compiler->options().flib_def,
          [compiler](const tf::NameAttrList& name) -> absl::StatusOr<const tf::FunctionBody*> {
            const tf::FunctionBody* body;
            TF_RETURN_IF_ERROR(compiler->FindFunctionBody(name, &body));
            return body;
          }) {}

Tracer::Tracer(Lowering& lowering, xla::XlaBuilder* builder, const tf::Graph* graph)
    : lowering(lowering), context_(new tf::XlaContext(lowering.compiler, builder, graph)) {
  static std::atomic<int64_t> next_step_id{0};
  // Kernels find their context in the step's container, which owns it.
  tf::ResourceMgr* resources = lowering.compiler->flib_runtime()->device()->resource_manager();
  own_step_ = std::make_unique<tf::ScopedStepContainer>(
      next_step_id++,
      [resources](const std::string& name) { resources->Cleanup(name).IgnoreError(); }, "sluice");
  step_ = own_step_.get();
  step_->Create(resources, tf::XlaContext::kXlaContextResourceName, context_).IgnoreError();
}

Tracer::Tracer(Lowering& lowering, tf::OpKernelContext* kernel)
    : lowering(lowering), step_(kernel->step_container()), context_(&tf::XlaContext::Get(kernel)) {}

absl::StatusOr<Values> Tracer::Call(const Function& function, const Values& arguments) {
  std::vector<std::string> effects;
  for (const tf::Node* node : function.nodes) {
    if (!EarlierEffects(node->def()).empty()) effects.push_back(EffectName(node->def()));
  }
  if (effects.empty()) return RunNodes(function, arguments);
  if (token == nullptr) token = NewHiddenVariable(xla::CreateToken(builder()));
  tf::XlaResource* const outer_token = token;
  lowering.compiler->PushNodeTokenMapping();
  const absl::Cleanup pop = [this] { lowering.compiler->PopNodeTokenMapping().IgnoreError(); };
  TF_RETURN_IF_ERROR(lowering.compiler->SetNodeToken(tf::kXlaTokenArgNodeName, token->value()));
  TF_ASSIGN_OR_RETURN(Values results, RunNodes(function, arguments));
  TF_ASSIGN_OR_RETURN(const xla::XlaOp joined, JoinTokens(effects));
  TF_RETURN_IF_ERROR(outer_token->SetValue(joined));
  token = outer_token;
  return results;
}

absl::StatusOr<Values> Tracer::RunNodes(const Function& function, const Values& arguments) {
  std::vector<Values> outputs(function.body->graph->num_node_ids());
  Values results(function.body->ret_nodes.size());
  for (const tf::Node* node : function.nodes) {
    Values inputs(node->num_inputs());
    for (const tf::Edge* edge : node->in_edges()) {
      if (edge->IsControlEdge()) continue;
      inputs[edge->dst_input()] = outputs[edge->src()->id()][edge->src_output()];
    }
    if (node->IsArg()) {
      outputs[node->id()] = {arguments[node->attrs().Find("index")->i()]};
    } else if (node->IsRetval()) {
      results[node->attrs().Find("index")->i()] = inputs[0];
    } else if (node->IsIdentity() || node->type_string() == "IdentityN") {
      outputs[node->id()] = std::move(inputs);
    } else if (auto it = function.constructs.find(node); it != function.constructs.end()) {
      TF_ASSIGN_OR_RETURN(outputs[node->id()], Lower(node->def(), it->second, std::move(inputs)));
    } else if (absl::c_any_of(inputs, IsPlaceholder)) {
      outputs[node->id()].resize(node->num_outputs());
    } else {
      absl::StatusOr<Values> lowered =
          lowering.lower_op ? lowering.lower_op(*this, *node, inputs) : LowerOp(*node, inputs);
      const absl::Status status = lowered.ok() ? builder()->first_error() : lowered.status();
      if (!status.ok()) return AtNode(status, *node);
      outputs[node->id()] = *std::move(lowered);
    }
  }
  return results;
}

absl::StatusOr<Values> Tracer::Lower(const tf::NodeDef& node, const Construct& construct,
                                     const Values& inputs) {
  if (construct.selectors() > 0 && IsPlaceholder(inputs[0])) {
    return Values(construct.functions[0]->body->ret_types.size());
  }
  const std::vector<std::string> earlier_effects = EarlierEffects(node);
  if (!earlier_effects.empty()) {
    TF_ASSIGN_OR_RETURN(const xla::XlaOp joined, JoinTokens(earlier_effects));
    token = NewHiddenVariable(joined);
  }
  TF_ASSIGN_OR_RETURN(Values outputs, construct.kind == Construct::kCall
                                          ? Call(*construct.functions[0], inputs)
                                      : construct.kind == Construct::kWhile
                                          ? LowerLoop(*this, construct, inputs)
                                          : LowerConditional(*this, construct, inputs));
  // A length that has been through a loop or a conditional would no longer be known.
  for (int i = 0; i < outputs.size(); ++i) {
    const int source = IsList(outputs[i]) ? construct.ForwardedInput(i, kSameLength) : -1;
    if (lowering.exact_list_lengths && source >= 0 && IsList(inputs[source]) &&
        ShapeOf(outputs[i].handle()).IsTuple()) {
      outputs[i] = Value::TensorList(
          WithListLength(outputs[i].handle(), ListLength(inputs[source].handle())));
    }
  }
  if (!earlier_effects.empty()) {
    TF_RETURN_IF_ERROR(lowering.compiler->SetNodeToken(EffectName(node), token->value()));
  }
  TF_RETURN_IF_ERROR(builder()->first_error());
  return outputs;
}

absl::StatusOr<Values> Tracer::LowerOp(const tf::Node& node, const Values& inputs) {
  if (std::optional<Value> decided = ShortCircuit(node, inputs)) return Values{*decided};
  const bool is_foldable = IsFoldable(node, inputs);
  const tf::DeviceType& device = lowering.compiler->options().device_type;
  if (!tf::KernelDefAvailable(device, node.def())) {
    if (is_foldable) return FoldOnHost(node, inputs);
    return absl::InvalidArgumentError(absl::StrCat(
        "Detected unsupported operations: ", device.type_string(), " has no ", node.type_string(),
        " kernel for (", tf::DataTypeSliceString(node.input_types()), ")"));
  }
  Values ready = inputs;
  TF_ASSIGN_OR_RETURN(std::optional<Values> special, LowerListOrIndexOp(*this, node, ready));
  if (special) return *std::move(special);
  const std::optional<Indexing> indexing = Indexing::Of(node, ready);
  TF_ASSIGN_OR_RETURN(Values outputs, indexing ? LowerIndexing(*this, node, *indexing, ready)
                                               : RunKernel(node.def(), ready));
  if (absl::c_all_of(outputs, IsConstant)) return outputs;
  if (is_foldable && absl::c_all_of(outputs, IsSmall)) {
    return FoldOnHost(node, inputs).value_or(outputs);
  }
  if (tf::XlaOpRegistry::IsMetadataOp(node.type_string())) {
    for (Value& output : outputs) {
      if (std::optional<tf::Tensor> known = Resolve(output)) output = Value::Constant(*known);
    }
  }
  return outputs;
}

absl::StatusOr<Values> Tracer::RunKernel(const tf::NodeDef& node, const Values& inputs) {
  tf::FunctionLibraryRuntime* runtime = lowering.compiler->flib_runtime();
  std::shared_ptr<const tf::NodeProperties> properties;
  TF_RETURN_IF_ERROR(
      tf::NodeProperties::CreateFromNodeDef(node, tf::OpRegistry::Global(), &properties));
  tf::OpKernel* created;
  TF_RETURN_IF_ERROR(tf::CreateNonCachedKernel(runtime->device(), runtime, properties,
                                               runtime->graph_def_version(), &created));
  const std::unique_ptr<tf::OpKernel> kernel(created);
  std::vector<tf::Tensor> tensors;
  for (const Value& input : inputs) {
    TF_ASSIGN_OR_RETURN(tensors.emplace_back(), Disguise(input, runtime->device()));
  }
  tf::OpKernelContext::Params params;
  params.step_container = step_;
  params.function_library = runtime;
  TF_ASSIGN_OR_RETURN(tensors,
                      Compute(runtime->device(), kernel.get(), params, std::move(tensors)));
  Values outputs;
  for (const tf::Tensor& tensor : tensors) {
    outputs.push_back(*Value::CastExpressionFromTensor(tensor));
  }
  return outputs;
}

absl::StatusOr<xla::XlaOp> Tracer::AsPredicate(const Value& value, const Construct& owner) {
  const absl::StatusOr<tf::TensorShape> shape = value.GetShape();
  if (IsList(value) || IsResource(value) || !shape.ok() || shape->dims() != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "Under XLA the predicate of the ", owner.label, " must be a scalar, but it is ",
        tf::DataTypeString(value.dtype()), shape.ok() ? shape->DebugString() : "",
        ". Reduce it, for example with tf.reduce_any."));
  }
  if (IsConstant(value) && value.dtype() == tf::DT_STRING) {
    return xla::ConstantR0(builder(), !value.constant_value()->scalar<tf::tstring>()().empty());
  }
  const xla::XlaOp op = AsOp(value);
  return value.dtype() == tf::DT_BOOL ? op : xla::Ne(op, xla::ZerosLike(op));
}

xla::XlaOp Tracer::AsOp(const Value& value) { return value.AsXlaOp(builder()); }

void Tracer::Require(xla::XlaOp condition) {
  if (fuel == nullptr) return;
  const xla::XlaOp fails = xla::Any(xla::Not(condition));
  fuel->SetValue(xla::Select(fails, xla::ConstantR0(builder(), kFault), fuel->value()))
      .IgnoreError();
}

tf::XlaResource* Tracer::NewHiddenVariable(xla::XlaOp value) {
  return context_->AddResource(std::make_unique<tf::XlaResource>(
      tf::XlaResource::kVariable, -1, "hidden", tf::DT_INT32, tf::TensorShape(), value, -1,
      std::set<std::string>(), false));
}

absl::StatusOr<xla::XlaOp> Tracer::JoinTokens(const std::vector<std::string>& nodes) {
  std::vector<xla::XlaOp> tokens;
  for (const std::string& node : nodes) {
    TF_ASSIGN_OR_RETURN(tokens.emplace_back(), lowering.compiler->GetNodeToken(node));
  }
  return xla::AfterAll(builder(), tokens);
}

}  // namespace sluice::jit
