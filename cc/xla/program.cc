#include "cc/xla/program.h"

#include "cc/runtime/function.h"
#include "tensorflow/compiler/jit/variable_info_util.h"
#include "tensorflow/compiler/tf2xla/shape_util.h"
#include "tensorflow/compiler/tf2xla/tf2xla_util.h"
#include "tensorflow/compiler/tf2xla/type_util.h"
#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/framework/tensor_util.h"
#include "xla/client/client_library.h"
#include "xla/service/platform_util.h"
#include "xla/stream_executor/integrations/tf_allocator_adapter.h"

namespace sluice::jit {
namespace {

namespace se = stream_executor;

// Takes over memory that compiled code got from TensorFlow's CPU allocator.
class ResultBuffer : public tf::TensorBuffer {
 public:
  ResultBuffer(void* data, size_t size) : TensorBuffer(data), size_(size) {}
  ~ResultBuffer() override { tf::cpu_allocator()->DeallocateRaw(data()); }

  size_t size() const override { return size_; }
  TensorBuffer* root_buffer() override { return this; }
  void FillAllocationDescription(tf::AllocationDescription* description) const override {
    description->set_requested_bytes(size_);
  }

 private:
  const size_t size_;
};

// The arrays that hold a value at run time.
absl::Span<const xla::Shape> Arrays(const HostValue& value) {
  if (value.shape.IsTuple()) return value.shape.tuple_shapes();
  const bool has_one = value.kind != HostValue::kList && value.shape.IsArray();
  return absl::MakeSpan(&value.shape, has_one ? 1 : 0);
}

bool IsConstantVariable(const Standalone& node, int index, const HostValue& input) {
  return input.kind == HostValue::kVariable && node.is_constant[index] && !input.buffers.empty();
}

absl::StatusOr<Values> DeclareInputs(Tracer& tracer, absl::Span<const HostValue> inputs,
                                     std::vector<const xla::Shape*>& parameters) {
  xla::XlaBuilder* builder = tracer.builder();
  Values values;
  for (const HostValue& input : inputs) {
    std::vector<xla::XlaOp> arrays;
    for (const xla::Shape& shape : Arrays(input)) {
      arrays.push_back(xla::Parameter(builder, parameters.size(), shape, "input"));
      parameters.push_back(&shape);
    }
    switch (input.kind) {
      case HostValue::kTensor:
        values.push_back(MakeValue(arrays[0], input.type));
        break;
      case HostValue::kConstant:
        values.push_back(Value::Constant(input.buffers[0]));
        break;
      case HostValue::kList:
        values.push_back(Value::TensorList(arrays.empty() ? ZerosOf(builder, input.shape)
                                                          : xla::Tuple(builder, arrays)));
        break;
      case HostValue::kAbsent:
        values.emplace_back();
        break;
      case HostValue::kAlias:
        values.push_back(Value(values[input.same_as]));
        break;
      case HostValue::kVariable:
        values.push_back(
            Value::Resource(tracer.context().AddResource(std::make_unique<tf::XlaResource>(
                tf::XlaResource::kVariable, values.size(), absl::StrCat("input ", values.size()),
                input.type,
                arrays.empty() ? tf::TensorShape() : tf::TensorShape(input.shape.dimensions()),
                arrays.empty() ? xla::XlaOp() : arrays[0], -1, std::set<std::string>(), false))));
        break;
    }
  }
  return values;
}

absl::StatusOr<HostValue> DeclareResult(const Value& value, std::vector<xla::XlaOp>& arrays) {
  if (IsPlaceholder(value)) return HostValue{HostValue::kAbsent};
  if (IsConstant(value)) return PackTensor(*value.constant_value(), HostValue::kConstant);
  if (IsResource(value)) {
    const int input = value.resource()->arg_num();
    if (input < 0) return absl::InvalidArgumentError("A resource made under XLA cannot leave it");
    return HostValue{HostValue::kAlias, tf::DT_RESOURCE, {}, {}, input};
  }
  HostValue result{IsList(value) ? HostValue::kList : HostValue::kTensor, value.dtype()};
  result.shape = ShapeOf(value.handle());
  if (result.shape.IsTuple()) {
    TF_ASSIGN_OR_RETURN(result.type,
                        tf::EncodePrimitiveTypeAsDataType(Arrays(result)[0].element_type()));
  }
  for (int i = 0; i < Arrays(result).size(); ++i) {
    arrays.push_back(IsList(value) ? xla::GetTupleElement(value.handle(), i) : value.handle());
  }
  return result;
}

tf::Tensor TakeTensor(xla::ScopedShapedBuffer& results, int index, tf::DataType type) {
  const xla::Shape& bounds = results.on_device_shape().tuple_shapes(index);
  void* data = results.buffer({index}).opaque();
  tf::TensorShape shape(bounds.dimensions());
  if (bounds.is_dynamic() && shape.num_elements() > 0) {
    // The true sizes follow the space for the largest possible array.
    const char* sizes = static_cast<char*>(data) + shape.num_elements() * tf::DataTypeSize(type);
    for (int axis = 0; axis < shape.dims(); ++axis) {
      int32_t size;
      std::memcpy(&size, sizes + axis * sizeof size, sizeof size);
      shape.set_dim(axis, std::clamp<int64_t>(size, 0, bounds.dimensions(axis)));
    }
  }
  if (shape.num_elements() == 0) return tf::Tensor(type, shape);
  results.set_buffer(se::ScopedDeviceAddress<uint8_t>(), {index});
  return tf::Tensor(type, shape,
                    tf::core::RefCountPtr<tf::TensorBuffer>(
                        new ResultBuffer(data, shape.num_elements() * tf::DataTypeSize(type))));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Standalone>> Standalone::Create(
    const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library, int threads) {
  TF_RETURN_IF_ERROR(CheckInlinedSize(node, library));
  auto result = std::make_shared<Standalone>();
  result->node = node;
  const tf::OpDef* op;
  TF_RETURN_IF_ERROR(library.LookUpOpDef(node.op(), &op));
  TF_RETURN_IF_ERROR(tf::InOutTypesForNode(node, *op, &result->input_types, &result->output_types));
  result->library_.emplace(FunctionsOf(node, library));

  tf::XlaOpRegistry::RegisterCompilationKernels();
  TF_ASSIGN_OR_RETURN(se::Platform * host, xla::PlatformUtil::GetPlatform("cpu"));
  TF_ASSIGN_OR_RETURN(result->options_.client, xla::ClientLibrary::GetOrCreateLocalClient(
                                                   xla::LocalClientOptions(host, 1, threads)));
  result->options_.device_type = tf::DeviceType(tf::DEVICE_CPU_XLA_JIT);
  result->options_.flib_def = &*result->library_;
  result->options_.allow_cpu_custom_calls = true;

  tf::XlaCompiler compiler(result->options_);
  Lowering lowering(&compiler);
  TF_ASSIGN_OR_RETURN(
      const std::optional<Construct> construct,
      lowering.functions.ConstructOf(node, result->input_types, result->output_types));
  const Demands demands = lowering.functions.InputDemands(*construct, {}, false);
  std::vector<int> read_only;
  tf::TryGetNodeAttr(node, "_read_only_resource_inputs", &read_only);
  for (int i = 0; i < demands.size(); ++i) {
    result->is_constant.push_back(demands[i] != Demand::kNone ||
                                  result->input_types[i] == tf::DT_STRING);
    result->is_written.push_back(!absl::c_linear_search(read_only, i));
  }
  for (int i = 0; i < result->output_types.size(); ++i) {
    result->forwarded.push_back(construct->ForwardedInput(i));
  }
  result->is_loop = construct->kind == Construct::kWhile;
  result->grows_lists = AnyReachableNode(node, library, GrowsList);
  return result;
}

tf::FunctionLibraryDefinition FunctionsOf(const tf::NodeDef& node,
                                          const tf::FunctionLibraryDefinition& library) {
  tf::GraphDef graph;
  *graph.add_node() = node;
  return library.ReachableDefinitions(graph);
}

absl::StatusOr<LockedVariables> LockedVariables::Acquire(const Standalone& node,
                                                         tf::OpKernelContext* context,
                                                         absl::Span<const tf::Tensor> inputs,
                                                         std::vector<HostValue>& values) {
  LockedVariables locked;
  std::vector<const tf::Tensor*> pointers;
  std::vector<int> indices;
  std::set<int> written;
  std::map<std::pair<std::string, std::string>, int> first_with_name;
  for (int i = 0; i < inputs.size(); ++i) {
    pointers.push_back(&inputs[i]);
    if (inputs[i].dtype() != tf::DT_RESOURCE) continue;
    const auto* handle = static_cast<const tf::ResourceHandle*>(inputs[i].data());
    if (inputs[i].NumElements() != 1 || !handle->ValidateType<tf::Var>().ok()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "The only resources that XLA takes are variables, but input ", i, " is not one"));
    }
    const auto [first, is_new] =
        first_with_name.try_emplace({handle->container(), handle->name()}, i);
    if (is_new) indices.push_back(i);
    if (node.is_written[i]) written.insert(first->second);
    values[i] = {HostValue::kAlias, tf::DT_RESOURCE, {}, {}, first->second};
  }
  if (indices.empty()) return locked;
  TF_RETURN_IF_ERROR(tf::GetVariableInfosFromInputs(context->resource_manager(), context->device(),
                                                    pointers, indices, &written,
                                                    &locked.variables_));
  TF_RETURN_IF_ERROR(tf::LockVariables(absl::MakeSpan(locked.variables_)));
  for (const tf::VariableInfo& variable : locked.variables_) {
    values[variable.index()] = {HostValue::kVariable};
    if (!variable.var()->is_initialized) continue;
    TF_ASSIGN_OR_RETURN(values[variable.index()],
                        PackTensor(*variable.var()->tensor(), HostValue::kVariable));
  }
  return locked;
}

void LockedVariables::Assign(absl::Span<const HostValue> results) {
  for (const HostValue& result : results) {
    if (result.kind != HostValue::kVariable) continue;
    for (const tf::VariableInfo& variable : variables_) {
      if (variable.index() != result.same_as) continue;
      *variable.var()->tensor() = result.buffers[0];
      variable.var()->is_initialized = true;
    }
  }
}

absl::StatusOr<std::shared_ptr<const Program>> Program::Compile(
    const Standalone& node, absl::Span<const HostValue> inputs, const Body& body,
    xla::ExecutableBuildOptions options) {
  tf::XlaCompiler compiler(node.options_);
  Lowering lowering(&compiler);
  TF_ASSIGN_OR_RETURN(
      const std::optional<Construct> construct,
      lowering.functions.ConstructOf(node.node, node.input_types, node.output_types));
  xla::XlaBuilder builder("sluice");
  Tracer tracer(lowering, &builder, nullptr);
  std::vector<const xla::Shape*> parameters;
  TF_ASSIGN_OR_RETURN(Values arguments, DeclareInputs(tracer, inputs, parameters));
  for (int i = 0; i < inputs.size(); ++i) {
    if (IsConstantVariable(node, i, inputs[i])) {
      arguments[i] = Value::ConstantResource(inputs[i].buffers[0], arguments[i].resource());
    }
  }
  TF_ASSIGN_OR_RETURN(const Values outputs, body(tracer, *construct, arguments));
  TF_RETURN_IF_ERROR(builder.first_error());

  auto program = std::make_shared<Program>();
  std::vector<xla::XlaOp> arrays;
  for (int i = 0; i < outputs.size(); ++i) {
    HostValue& result = program->results_.emplace_back();
    if (i < node.forwarded.size() && node.forwarded[i] >= 0) {
      result = {HostValue::kAlias, node.output_types[i], {}, {}, node.forwarded[i]};
    } else {
      TF_ASSIGN_OR_RETURN(result, DeclareResult(outputs[i], arrays));
    }
  }
  for (int i = 0; i < inputs.size(); ++i) {
    if (inputs[i].kind != HostValue::kVariable) continue;
    const tf::XlaResource& variable = *arguments[i].resource();
    if (variable.value().IsIdenticalTo(variable.initial_value())) continue;
    arrays.push_back(variable.value());
    program->results_.push_back(
        {HostValue::kVariable, variable.type(), {}, ShapeOf(variable.value()), i});
  }
  const xla::XlaOp root = xla::Tuple(&builder, arrays);
  options.set_result_layout(xla::LayoutUtil::GetWithDefaultLayout(ShapeOf(root)));
  TF_ASSIGN_OR_RETURN(const xla::XlaComputation computation, builder.Build(root));
  program->client_ = static_cast<xla::LocalClient*>(node.options_.client);
  TF_ASSIGN_OR_RETURN(auto executables,
                      program->client_->Compile(computation, parameters, options));
  program->executable_ = std::move(executables[0]);
  return program;
}

absl::StatusOr<std::vector<HostValue>> Program::Run(absl::Span<const HostValue> inputs,
                                                    tf::OpKernelContext* context) const {
  std::vector<xla::ExecutionInput> arguments;
  for (const HostValue& input : inputs) {
    const absl::Span<const xla::Shape> arrays = Arrays(input);
    for (int i = 0; i < arrays.size(); ++i) {
      const tf::Tensor& buffer = input.buffers[i];
      arguments.emplace_back(&arrays[i])
          .SetBuffer({}, xla::MaybeOwningDeviceAddress(
                             se::DeviceAddressBase(buffer.data(), buffer.tensor_data().size())));
    }
  }
  se::TfAllocatorAdapter allocator(tf::cpu_allocator(), client_->platform());
  xla::ExecutableRunOptions options;
  options.set_allocator(&allocator);
  options.set_intra_op_thread_pool(&context->eigen_cpu_device());
  options.set_rng_seed(tf::GetXLARandomSeed());
  TF_ASSIGN_OR_RETURN(xla::ExecutionOutput output, executable_->Run(std::move(arguments), options));
  xla::ScopedShapedBuffer buffers = output.ConsumeResult();
  std::vector<HostValue> results = results_;
  int index = 0;
  for (HostValue& result : results) {
    for (int i = 0; i < Arrays(result).size(); ++i) {
      result.buffers.push_back(TakeTensor(buffers, index++, i == 0 ? result.type : tf::DT_INT32));
    }
  }
  return results;
}

absl::StatusOr<HostValue> PackInput(const Standalone& node, int index, const tf::Tensor& input,
                                    const HostValue* room, int64_t max_list_bytes) {
  if (const tf::TensorList* list = AsList(input)) return PackList(*list, room, max_list_bytes);
  if (input.dtype() == tf::DT_VARIANT) {
    return absl::InvalidArgumentError(
        absl::StrCat("The only variants that XLA takes are lists, but input ", index, " is ",
                     input.DebugString()));
  }
  return PackTensor(input, node.is_constant[index] ? HostValue::kConstant : HostValue::kTensor);
}

absl::StatusOr<tf::Tensor> UnpackOutput(const Standalone& node, int index, const HostValue& value,
                                        absl::Span<const tf::Tensor> inputs) {
  if (value.kind == HostValue::kAlias) return inputs[value.same_as];
  if (value.kind != HostValue::kList) return value.buffers[0];
  return UnpackList(value, node.is_loop ? AsList(inputs[index]) : nullptr);
}

std::vector<HostValue> ForCompilation(const Standalone& node, std::vector<HostValue> inputs) {
  for (int i = 0; i < inputs.size(); ++i) {
    if (inputs[i].kind == HostValue::kConstant || IsConstantVariable(node, i, inputs[i])) {
      inputs[i].buffers[0] = tf::tensor::DeepCopy(inputs[i].buffers[0]);
    } else {
      inputs[i].buffers.clear();
    }
  }
  return inputs;
}

std::string KeyOf(const Standalone& node, absl::Span<const HostValue> inputs) {
  std::string key;
  for (int i = 0; i < inputs.size(); ++i) {
    inputs[i].AppendKey(key);
    if (IsConstantVariable(node, i, inputs[i])) {
      absl::StrAppend(&key, inputs[i].buffers[0].tensor_data());
    }
  }
  return key;
}

}  // namespace sluice::jit
