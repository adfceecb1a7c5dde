// Lowers If and Case to one XLA conditional, or to just the branch that a constant selects.
//
// The conditional returns only what differs between branches: outputs that are the same constant
// or the same input in every branch, and resources that none writes, bypass it.
#include <deque>

#include "cc/xla/region.h"

namespace sluice::jit {
namespace {

struct Branch {
  Branch(const Boundary& boundary, const Function& function) : region(boundary, function) {}

  Region region;
  Values results;
  // The elements of the tuple that the branch returns.
  std::vector<xla::XlaOp> returned;
};

class Conditional {
 public:
  Conditional(Tracer& tracer, const Construct& construct, Values inputs)
      : tracer_(tracer), construct_(construct), inputs_(std::move(inputs)) {
    const Demands demands = tracer.lowering.functions.InputDemands(construct, {}, tracer.in_loop);
    for (int i = 1; i < inputs_.size(); ++i) {
      arguments_.push_back(Sharpen(tracer, inputs_[i], demands[i]));
    }
  }

  absl::StatusOr<Values> Lower() {
    TF_ASSIGN_OR_RETURN(const xla::XlaOp selector, Selector());
    const bool is_if = construct_.kind == Construct::kIf;
    const Value known =
        Sharpen(tracer_, MakeValue(selector, is_if ? tf::DT_BOOL : tf::DT_INT32), Demand::kNone);
    if (!IsConstant(known)) return LowerAll(selector);
    const tf::Tensor value = *known.constant_value();
    const uint32_t index = is_if ? !value.scalar<bool>()() : value.scalar<int32_t>()();
    return LowerOne(
        *construct_.functions[std::min<size_t>(index, construct_.functions.size() - 1)]);
  }

 private:
  const tf::DataTypeVector& output_types() const {
    return construct_.functions[0]->body->ret_types;
  }

  absl::StatusOr<xla::XlaOp> Selector() {
    if (construct_.kind == Construct::kIf) return tracer_.AsPredicate(inputs_[0], construct_);
    TF_ASSIGN_OR_RETURN(const tf::TensorShape shape, inputs_[0].GetShape());
    if (shape.dims() == 0) return tracer_.AsOp(inputs_[0]);
    return absl::InvalidArgumentError(absl::StrCat("The branch index of the ", construct_.label,
                                                   " must be a scalar, but it has the shape ",
                                                   shape.DebugString()));
  }

  absl::StatusOr<Values> LowerOne(const Function& taken) {
    // The other branches only lend shapes to placeholders, so they need not compile.
    Values lent(output_types().size());
    for (const Function* other : construct_.functions) {
      if (other == &taken || !absl::c_linear_search(taken.is_placeholder, true)) continue;
      const Boundary boundary(tracer_, arguments_);
      Region region(boundary, *other);
      region.tracer.is_dead = true;
      const Values results = region.tracer.Call(*other, region.arguments).value_or(Values());
      for (int i = 0; i < results.size(); ++i) {
        if (!taken.is_placeholder[i] || IsPlaceholder(results[i]) || IsResource(results[i]))
          continue;
        lent[i] = IsConstant(results[i])
                      ? results[i]
                      : MakeValue(ZerosOf(tracer_.builder(), ShapeOf(results[i].handle())),
                                  output_types()[i]);
      }
    }
    TF_ASSIGN_OR_RETURN(Values outputs, tracer_.Call(taken, {inputs_.begin() + 1, inputs_.end()}));
    for (int i = 0; i < outputs.size(); ++i) {
      if (const int input = construct_.ForwardedInput(i); input >= 0) outputs[i] = inputs_[input];
      if (IsPlaceholder(outputs[i])) outputs[i] = lent[i];
    }
    return outputs;
  }

  absl::StatusOr<Values> LowerAll(xla::XlaOp selector) {
    TF_RETURN_IF_ERROR(TraceBranches());
    const xla::XlaOp operand = boundary_->Operand();
    Values outputs(output_types().size());
    std::vector<int> computed;
    for (int i = 0; i < outputs.size(); ++i) {
      if (const int input = construct_.ForwardedInput(i); input >= 0) {
        outputs[i] = inputs_[input];
        continue;
      }
      if (absl::c_all_of(branches_, [i](const Branch& b) { return IsPlaceholder(b.results[i]); })) {
        continue;
      }
      TF_ASSIGN_OR_RETURN(outputs[i], CommonValue(i));
      if (!IsPlaceholder(outputs[i])) continue;
      computed.push_back(i);
      TF_RETURN_IF_ERROR(Return(
          absl::StrCat("output ", i), output_types()[i] == tf::DT_VARIANT, [i](Branch& branch) {
            const Value& result = branch.results[i];
            return IsPlaceholder(result) ? xla::XlaOp() : branch.region.tracer.AsOp(result);
          }));
    }
    std::vector<tf::XlaResource*> written;
    for (tf::XlaResource* resource : boundary_->resources) {
      if (absl::c_none_of(branches_,
                          [&](const Branch& b) { return b.region.Modifies(resource); })) {
        continue;
      }
      written.push_back(resource);
      TF_RETURN_IF_ERROR(Return(absl::StrCat("'", resource->name(), "'"), false,
                                [&](Branch& b) { return b.region.Inner(resource)->value(); }));
    }

    std::vector<xla::XlaComputationId> computations;
    for (Branch& branch : branches_) {
      const xla::XlaOp root = xla::Tuple(branch.region.tracer.builder(), branch.returned);
      TF_ASSIGN_OR_RETURN(computations.emplace_back(), branch.region.Finish(root));
    }
    const xla::XlaOp result =
        construct_.kind == Construct::kIf
            ? xla::Conditional(selector, operand, computations[0], operand, computations[1])
            : xla::Conditional(selector, computations,
                               std::vector<xla::XlaOp>(computations.size(), operand));
    int position = 0;
    for (int i : computed) {
      outputs[i] = MakeValue(xla::GetTupleElement(result, position++), output_types()[i]);
    }
    for (tf::XlaResource* resource : written) {
      TF_RETURN_IF_ERROR(resource->SetValue(xla::GetTupleElement(result, position++)));
    }
    return outputs;
  }

  absl::Status TraceBranches() {
    for (bool again = true; again;) {
      branches_.clear();
      boundary_.emplace(tracer_, arguments_);
      for (const Function* function : construct_.functions) {
        Branch& branch = branches_.emplace_back(*boundary_, *function);
        TF_ASSIGN_OR_RETURN(branch.results,
                            branch.region.tracer.Call(*function, branch.region.arguments));
      }
      for (tf::XlaResource* resource : boundary_->resources) {
        const auto initialised = absl::c_count_if(branches_, [&](const Branch& branch) {
          return branch.region.Inner(resource)->initialized();
        });
        if (resource->kind() == tf::XlaResource::kVariable && initialised % branches_.size() != 0) {
          return absl::FailedPreconditionError(
              absl::StrCat("The variable '", resource->name(),
                           "' is uninitialized, and only some branches of the ", construct_.label,
                           " assign it. Under XLA, initialize it first."));
        }
      }
      again = false;
      for (Branch& branch : branches_) {
        TF_ASSIGN_OR_RETURN(const bool published, branch.region.PublishNewResources());
        again |= published;
      }
    }
    return absl::OkStatus();
  }

  // The value of an output that does not depend on the branch, or else a placeholder.
  absl::StatusOr<Value> CommonValue(int output) {
    std::optional<Value> common;
    for (Branch& branch : branches_) {
      Value result = branch.results[output];
      if (IsPlaceholder(result)) continue;
      if (IsResource(result)) {
        tf::XlaResource* outer = branch.region.Outer(result.resource());
        if (outer == nullptr || (common && common->resource() != outer)) {
          return absl::InvalidArgumentError(
              absl::StrCat("Under XLA all branches of the ", construct_.label,
                           " must return the same existing resource as output ", output));
        }
        result = Value::Resource(outer);
      } else if (!SameConstant(result, common.value_or(result))) {
        return Value();
      }
      common = result;
    }
    return *common;
  }

  // Adds a value to each branch's tuple, all of one shape. An invalid op becomes zeros.
  absl::Status Return(const std::string& what, bool is_list,
                      const std::function<xla::XlaOp(Branch&)>& get) {
    std::optional<xla::Shape> common;
    for (Branch& branch : branches_) {
      const xla::XlaOp op = branch.returned.emplace_back(get(branch));
      TF_RETURN_IF_ERROR(branch.region.tracer.builder()->first_error());
      if (!op.valid()) continue;
      const xla::Shape shape = ShapeOf(op), earlier = common.value_or(shape);
      common = Join(earlier, shape, is_list);
      if (!common) {
        return absl::InvalidArgumentError(absl::StrCat(
            "Under XLA the branches of the ", construct_.label, " must agree in shape, but ", what,
            " is ", Describe(earlier, is_list), " in one and ", Describe(shape, is_list),
            " in another. Pad them to a common shape, or run without jit_compile."));
      }
    }
    for (Branch& branch : branches_) {
      xla::XlaOp& op = branch.returned.back();
      op = op.valid() ? Widen(op, *common) : ZerosOf(branch.region.tracer.builder(), *common);
    }
    return absl::OkStatus();
  }

  Tracer& tracer_;
  const Construct& construct_;
  const Values inputs_;
  Values arguments_;
  std::optional<Boundary> boundary_;
  std::deque<Branch> branches_;
};

}  // namespace

absl::StatusOr<Values> LowerConditional(Tracer& tracer, const Construct& construct, Values inputs) {
  return Conditional(tracer, construct, std::move(inputs)).Lower();
}

}  // namespace sluice::jit
