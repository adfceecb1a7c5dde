#include "cc/xla/region.h"

#include "tensorflow/compiler/tf2xla/literal_util.h"
#include "xla/literal_util.h"

namespace sluice::jit {
namespace {

// Larger constants are passed in, so that each nested computation need not hold a copy.
constexpr int64_t kMaxEmbeddedElements = 1024;
// Room for any shape, permutation or padding.
constexpr int64_t kMaxShapeElements = 64;

bool LooksLikeShape(const Value& value) {
  const absl::StatusOr<tf::TensorShape> shape = value.GetShape();
  return (tf::DataTypeIsInteger(value.dtype()) || value.dtype() == tf::DT_BOOL) && shape.ok() &&
         shape->num_elements() <= kMaxShapeElements &&
         value.handle().builder()->IsConstant(value.handle()).value_or(false);
}

// Tells XLA's value inference, which stops at parameters, what is known of `outer`.
xla::XlaOp WithBoundOf(const Value& outer, xla::XlaOp parameter) {
  if (!outer.value_bound() || !outer.value_dynamism()) return parameter;
  absl::StatusOr<xla::Literal> bound = tf::HostTensorToLiteral(*outer.value_bound());
  absl::StatusOr<xla::Literal> dynamism = tf::HostTensorToLiteral(*outer.value_dynamism());
  if (!bound.ok() || !dynamism.ok()) return parameter;
  const xla::Literal facts =
      xla::LiteralUtil::MakeTupleOwned(*std::move(bound), *std::move(dynamism));
  return xla::CustomCall(parameter.builder(), "SetBound", {parameter}, ShapeOf(parameter), "",
                         false, {}, &facts);
}

}  // namespace

Value Sharpen(Tracer& tracer, const Value& value, Demand demand) {
  if (IsConstant(value) && demand == Demand::kNone && value.dtype() != tf::DT_STRING &&
      value.constant_value()->NumElements() > kMaxEmbeddedElements) {
    return MakeValue(tracer.AsOp(value), value.dtype());
  }
  if (value.kind() != Value::Kind::kXlaOp) return value;
  Value result = MakeValue(value.handle(), value.dtype());
  if (demand == Demand::kNone && !LooksLikeShape(value)) return result;
  if (std::optional<tf::Tensor> known = Resolve(value)) return Value::Constant(*known);
  if (demand == Demand::kNone) return result;
  const std::optional<tf::Tensor> bound = Resolve(value, xla::ValueInferenceMode::kUpperBound);
  if (!bound) return result;
  if (const absl::StatusOr<tf::Tensor> dynamism = value.ResolveDynamism(); dynamism.ok()) {
    result.set_value_bound(*bound);
    result.set_value_dynamism(*dynamism);
  }
  return result;
}

Boundary::Boundary(Tracer& outer, Values values) : outer(outer), inputs(std::move(values)) {
  auto add = [this](tf::XlaResource* resource) {
    if (resource != nullptr && !absl::c_linear_search(resources, resource)) {
      resources.push_back(resource);
    }
  };
  for (int i = 0; i < inputs.size(); ++i) {
    if (IsResource(inputs[i])) {
      add(inputs[i].resource());
      for (const auto& [source, gradient] : inputs[i].resource()->tensor_array_gradients()) {
        add(gradient.get());
      }
    } else if (!IsConstant(inputs[i]) && !IsPlaceholder(inputs[i])) {
      passed.push_back(i);
    }
  }
  add(outer.token);
  add(outer.fuel);
  add(outer.alarm);
}

xla::XlaOp Boundary::Operand() const {
  std::vector<xla::XlaOp> elements;
  for (int i : passed) elements.push_back(inputs[i].handle());
  for (const tf::XlaResource* resource : resources) {
    if (resource->initialized()) elements.push_back(resource->value());
  }
  return xla::Tuple(outer.builder(), elements);
}

Region::Region(const Boundary& boundary, const Function& function)
    : boundary_(boundary),
      builder_(boundary.outer.builder()->CreateSubBuilder(
          function.body->record->fdef().signature().name())),
      tracer(boundary.outer.lowering, builder_.get(), function.body->graph),
      arguments(boundary.inputs) {
  const Tracer& outer = boundary.outer;
  const xla::XlaOp operand =
      xla::Parameter(builder_.get(), 0, ShapeOf(boundary.Operand()), "operand");
  auto next_parameter = [&] {
    return parameters.emplace_back(xla::GetTupleElement(operand, parameters.size()));
  };
  for (int i : boundary.passed) {
    arguments[i] = MakeValue(WithBoundOf(arguments[i], next_parameter()), arguments[i].dtype());
  }
  for (tf::XlaResource* resource : boundary.resources) {
    const xla::XlaOp value = resource->initialized() ? next_parameter() : xla::XlaOp();
    std::set<std::string> sources;
    for (const auto& [source, gradient] : resource->tensor_array_gradients())
      sources.insert(source);
    on_entry_[resource] = value;
    inner_[resource] = tracer.context().AddResource(std::make_unique<tf::XlaResource>(
        resource->kind(), -1, resource->name(), resource->type(), resource->shape(), value,
        resource->max_array_size(), sources, resource->tensor_array_multiple_writes_aggregate()));
  }
  // A TensorArray owns its gradients, even those that are also inputs in their own right.
  for (tf::XlaResource* resource : boundary.resources) {
    for (const auto& [source, gradient] : resource->tensor_array_gradients()) {
      tf::XlaResource* owned = inner_[resource]->tensor_array_gradients().at(source).get();
      owned->SetValue(on_entry_[gradient.get()]).IgnoreError();
      inner_[gradient.get()] = owned;
    }
  }
  for (Value& argument : arguments) {
    if (!IsResource(argument)) continue;
    const std::optional<tf::Tensor> known = argument.constant_value();
    tf::XlaResource* resource = Inner(argument.resource());
    argument = known ? Value::ConstantResource(*known, resource) : Value::Resource(resource);
  }
  if (outer.token != nullptr) tracer.token = Inner(outer.token);
  if (outer.fuel != nullptr) tracer.fuel = Inner(outer.fuel);
  if (outer.alarm != nullptr) tracer.alarm = Inner(outer.alarm);
  tracer.enlarges_lists = outer.enlarges_lists;
  tracer.in_loop = outer.in_loop;
  tracer.is_conditional = true;
  tracer.is_dead = outer.is_dead;
}

absl::StatusOr<bool> Region::PublishNewResources() {
  bool any = false;
  xla::XlaBuilder* builder = boundary_.outer.builder();
  for (tf::XlaResource* outer : boundary_.resources) {
    const tf::XlaResource& inner = *Inner(outer);
    if (inner.initialized() && !outer->initialized()) {
      TF_RETURN_IF_ERROR(outer->SetTypeAndShape(inner.type(), inner.shape()));
      TF_RETURN_IF_ERROR(outer->SetZeroValue(builder));
      any = true;
    }
    for (const auto& [source, unused] : inner.tensor_array_gradients()) {
      if (outer->tensor_array_gradients().count(source) > 0) continue;
      tf::XlaResource* gradient;
      TF_RETURN_IF_ERROR(outer->GetOrCreateTensorArrayGradient(source, builder, &gradient));
      any = true;
    }
  }
  return any;
}

tf::XlaResource* Region::Outer(const tf::XlaResource* inner) const {
  const auto found = absl::c_find_if(inner_, [inner](auto entry) { return entry.second == inner; });
  return found == inner_.end() ? nullptr : found->first;
}

bool Region::Modifies(tf::XlaResource* outer) const {
  return !Inner(outer)->value().IsIdenticalTo(on_entry_.at(outer));
}

absl::StatusOr<xla::XlaComputationId> Region::Finish(xla::XlaOp root) {
  if (const auto& collective = tracer.context().GetCollectiveInfo()) {
    tf::XlaCompilationResult nested;
    nested.collective_info = collective;
    TF_RETURN_IF_ERROR(
        boundary_.outer.context().RecordCollectiveInfoFromNestedCompilationResult(nested));
  }
  TF_RETURN_IF_ERROR(builder_->first_error());
  return builder_->BuildSubComputation(root);
}

}  // namespace sluice::jit
