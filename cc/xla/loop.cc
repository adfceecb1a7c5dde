// Lowers While to an XLA loop.
//
// XLA needs the state to have one shape throughout, so the body is traced until nothing changes:
// blank lists and resources get their shapes, and dimensions that turn out dynamic become so on
// entry. Invariant constants are not part of the state.
#include "cc/runtime/alarm.h"
#include "cc/xla/growth.h"
#include "cc/xla/region.h"
#include "xla/hlo/builder/lib/constants.h"

namespace sluice::jit {
namespace {

// Bounds on dynamic sizes that still grow after this many traces never settle.
constexpr int kMaxTracesPerValue = 3;

class Loop {
 public:
  Loop(Tracer& tracer, const Construct& construct, Values inputs, xla::XlaOp max_trips)
      : tracer_(tracer), construct_(construct), inputs_(std::move(inputs)), max_trips_(max_trips) {}

  absl::StatusOr<Values> Lower() {
    const Demands demands = tracer_.lowering.functions.InputDemands(construct_, {}, true);
    for (int i = 0; i < inputs_.size(); ++i) {
      state_.push_back(IsCarried(i) ? MakeValue(tracer_.AsOp(inputs_[i]), inputs_[i].dtype())
                                    : Sharpen(tracer_, inputs_[i], demands[i]));
    }
    if (max_trips_.valid()) countdown_ = Append(max_trips_, tf::DT_INT32);
    if (tracer_.alarm != nullptr) {
      ticks_ = Append(xla::Zero(tracer_.builder(), xla::S32), tf::DT_INT32);
    }
    TF_RETURN_IF_ERROR(tracer_.builder()->first_error());
    never_runs_ = absl::c_any_of(inputs_, IsEmpty) && StopsAfter(tracer_, construct_, inputs_, 0);
    if (tracer_.enlarges_lists && absl::c_any_of(state_, IsList)) {
      TF_RETURN_IF_ERROR(ReserveRoomForGrowth(tracer_, construct_, inputs_, state_));
    }

    std::vector<xla::Shape>& settled = tracer_.lowering.settled_shapes[{&body(), Signature()}];
    for (int i = 0; i < settled.size(); ++i) {
      if (IsCarried(i)) state_[i] = MakeValue(Widen(state_[i].handle(), settled[i]), Type(i));
    }
    for (int attempt = 0; attempt < kMaxTracesPerValue * (state_.size() + 2); ++attempt) {
      TF_ASSIGN_OR_RETURN(std::optional<Values> outputs, TryToBuild());
      if (!outputs) continue;
      settled.resize(inputs_.size());
      for (int i = 0; i < settled.size(); ++i) {
        if (IsCarried(i)) settled[i] = ShapeOf(state_[i].handle());
      }
      return *std::move(outputs);
    }
    return last_widening_;
  }

 private:
  const Function& condition() const { return *construct_.functions[0]; }
  const Function& body() const { return *construct_.functions[1]; }
  tf::DataType Type(int i) const { return state_[i].dtype(); }

  bool IsCarried(int i) const {
    if (i >= inputs_.size()) return true;
    return !IsResource(inputs_[i]) && !IsPlaceholder(inputs_[i]) &&
           construct_.ForwardedInput(i) != i;
  }

  static bool IsEmpty(const Value& value) {
    if (IsList(value)) return ListCapacity(ShapeOf(value.handle())) == 0;
    return value.GetShape().value_or(tf::TensorShape()).num_elements() == 0;
  }

  // Adds a value of the lowering's own to the state, and returns its index.
  int Append(xla::XlaOp op, tf::DataType type) {
    state_.push_back(MakeValue(op, type));
    return state_.size() - 1;
  }

  // Everything that the settled shapes can depend on.
  std::string Signature() const {
    std::string text;
    for (const Value& value : state_) {
      if (IsResource(value)) {
        absl::StrAppend(&text, value.resource()->shape().DebugString());
      } else if (!IsConstant(value) && !IsPlaceholder(value)) {
        absl::StrAppend(&text, ShapeOf(value.handle()).ToString());
      }
      for (const auto& known : {value.constant_value(), value.value_bound()}) {
        absl::StrAppend(&text, known ? known->DebugString(-1) : "", ";");
      }
    }
    return text;
  }

  absl::StatusOr<xla::XlaOp> Test(Tracer& tracer, const Values& state) {
    TF_ASSIGN_OR_RETURN(const Values results, tracer.Call(condition(), state));
    return tracer.AsPredicate(results[0], construct_);
  }

  // Nothing if the state had to change, so that another attempt is needed.
  absl::StatusOr<std::optional<Values>> TryToBuild() {
    const Boundary boundary(tracer_, state_);
    Region step(boundary, body());
    step.tracer.in_loop = true;
    step.tracer.enlarges_lists = false;
    step.tracer.is_dead |= never_runs_;
    TF_ASSIGN_OR_RETURN(const Values next, TraceStep(step));
    TF_ASSIGN_OR_RETURN(const bool published, step.PublishNewResources());
    if (published) return std::nullopt;
    TF_ASSIGN_OR_RETURN(const bool widened, WidenState(boundary, step, next));
    if (widened) return std::nullopt;

    Region test(boundary, condition());
    test.tracer.in_loop = true;
    TF_ASSIGN_OR_RETURN(xla::XlaOp goes_on, verdict_ < 0 ? Test(test.tracer, test.arguments)
                                                         : test.arguments[verdict_].handle());
    if (absl::c_any_of(boundary.resources, [&](auto* outer) { return test.Modifies(outer); })) {
      // An XLA condition cannot write. Test before the loop and at the end of each step instead.
      TF_ASSIGN_OR_RETURN(const xla::XlaOp first, Test(tracer_, state_));
      verdict_ = Append(first, tf::DT_BOOL);
      return std::nullopt;
    }
    const xla::XlaOp zero = xla::Zero(test.tracer.builder(), xla::S32);
    if (countdown_ >= 0) goes_on = goes_on & xla::Gt(test.arguments[countdown_].handle(), zero);
    if (test.tracer.fuel != nullptr) goes_on = goes_on & xla::Gt(test.tracer.fuel->value(), zero);
    if (ticks_ >= 0) goes_on = goes_on & xla::Not(IsAlarmSet(test));
    TF_ASSIGN_OR_RETURN(const xla::XlaComputationId condition, test.Finish(goes_on));
    return Build(boundary, condition, step, next);
  }

  xla::XlaOp IsAlarmSet(const Region& test) const {
    const xla::XlaOp ticks = test.arguments[ticks_].handle();
    const xla::XlaOp flag = ticks & xla::ScalarLike(ticks, Alarm::kFlags - 1);
    return xla::Reshape(xla::DynamicSlice(test.tracer.alarm->value(), {flag}, {1}), {});
  }

  absl::StatusOr<Values> TraceStep(Region& step) {
    Tracer& tracer = step.tracer;
    TF_ASSIGN_OR_RETURN(Values next, tracer.Call(body(), step.arguments));
    for (int i = 0; i < next.size(); ++i) {
      if (IsPlaceholder(next[i])) next[i] = step.arguments[i];
      if (IsResource(state_[i]) && next[i].resource() != step.arguments[i].resource()) {
        return absl::InvalidArgumentError(absl::StrCat("Under XLA the ", construct_.label,
                                                       " must return resource ", i, " unchanged"));
      }
    }
    const xla::XlaOp one = xla::One(tracer.builder(), xla::S32);
    if (countdown_ >= 0) {
      next.push_back(MakeValue(step.arguments[countdown_].handle() - one, tf::DT_INT32));
    } else if (tracer.lowering.loops_spend_fuel) {
      TF_RETURN_IF_ERROR(tracer.fuel->SetValue(tracer.fuel->value() - one));
    }
    if (ticks_ >= 0) next.push_back(MakeValue(step.arguments[ticks_].handle() + one, tf::DT_INT32));
    if (verdict_ >= 0) {
      TF_ASSIGN_OR_RETURN(const xla::XlaOp verdict, Test(tracer, next));
      next.push_back(MakeValue(verdict, tf::DT_BOOL));
    }
    return next;
  }

  // Whether the state had to change to hold what one step makes of it.
  absl::StatusOr<bool> WidenState(const Boundary& boundary, Region& step, const Values& next) {
    bool changed = false;
    auto widen = [&](xla::XlaOp before, xla::XlaOp after, bool is_list,
                     const std::string& what) -> absl::StatusOr<xla::XlaOp> {
      TF_RETURN_IF_ERROR(step.tracer.builder()->first_error());
      const xla::Shape entry = ShapeOf(before), exit = ShapeOf(after);
      const std::optional<xla::Shape> joined = Join(entry, exit, is_list);
      if (joined && SameShape(*joined, entry)) return before;
      last_widening_ = absl::InvalidArgumentError(absl::StrCat(
          "Under XLA the ", construct_.label, " must keep the shape of its state, but ", what,
          " is ", Describe(entry, is_list), " on entry and ", Describe(exit, is_list),
          " after an iteration. Use a buffer of fixed size, or run without jit_compile."));
      if (!joined) return last_widening_;
      changed = true;
      return Widen(before, *joined);
    };
    for (int i = 0; i < state_.size(); ++i) {
      if (IsCarried(i)) {
        TF_ASSIGN_OR_RETURN(const xla::XlaOp wider,
                            widen(state_[i].handle(), step.tracer.AsOp(next[i]), IsList(state_[i]),
                                  absl::StrCat("loop variable ", i)));
        state_[i] = MakeValue(wider, Type(i));
      } else if (IsResource(state_[i]) && state_[i].constant_value() &&
                 step.Modifies(state_[i].resource())) {
        state_[i] = Value::Resource(state_[i].resource());
        changed = true;
      }
    }
    for (tf::XlaResource* resource : boundary.resources) {
      if (!step.Modifies(resource)) continue;
      TF_ASSIGN_OR_RETURN(const xla::XlaOp wider,
                          widen(resource->value(), step.Inner(resource)->value(), false,
                                absl::StrCat("'", resource->name(), "'")));
      if (!wider.IsIdenticalTo(resource->value())) TF_RETURN_IF_ERROR(resource->SetValue(wider));
    }
    return changed;
  }

  absl::StatusOr<Values> Build(const Boundary& boundary, xla::XlaComputationId condition,
                               Region& step, const Values& next) {
    std::vector<xla::XlaOp> returned = step.parameters;
    auto replace = [&](int position, xla::XlaOp op) {
      returned[position] = Widen(op, ShapeOf(returned[position]));
    };
    std::map<int, int> carried;
    std::map<int, tf::XlaResource*> written;
    int position = 0;
    for (int i : boundary.passed) {
      if (IsCarried(i)) {
        replace(position, step.tracer.AsOp(next[i]));
        carried[position] = i;
      }
      ++position;
    }
    for (tf::XlaResource* resource : boundary.resources) {
      if (step.Modifies(resource)) {
        replace(position, step.Inner(resource)->value());
        written[position] = resource;
      }
      position += resource->initialized();
    }
    TF_ASSIGN_OR_RETURN(const xla::XlaComputationId body,
                        step.Finish(xla::Tuple(step.tracer.builder(), returned)));
    const xla::XlaOp result = xla::While(condition, body, boundary.Operand());

    Values outputs = inputs_;
    outputs.resize(state_.size());
    for (auto [from, i] : carried)
      outputs[i] = MakeValue(xla::GetTupleElement(result, from), Type(i));
    for (auto [from, resource] : written) {
      TF_RETURN_IF_ERROR(resource->SetValue(xla::GetTupleElement(result, from)));
    }
    outputs.resize(inputs_.size() + (countdown_ >= 0));
    return outputs;
  }

  Tracer& tracer_;
  const Construct& construct_;
  const Values inputs_;
  const xla::XlaOp max_trips_;
  // The inputs, then where in use: the trips left, those done, and the condition's latest verdict.
  Values state_;
  int countdown_ = -1;
  int ticks_ = -1;
  int verdict_ = -1;
  bool never_runs_ = false;
  absl::Status last_widening_ = absl::InternalError("The loop's resources did not settle");
};

}  // namespace

absl::StatusOr<Values> LowerLoop(Tracer& tracer, const Construct& construct, Values inputs,
                                 xla::XlaOp max_trips) {
  return Loop(tracer, construct, std::move(inputs), max_trips).Lower();
}

}  // namespace sluice::jit
