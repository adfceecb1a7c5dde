#include "cc/xla/growth.h"

#include "cc/xla/region.h"
#include "xla/ffi/api/ffi.h"
#include "xla/ffi/ffi_api.h"
#include "xla/hlo/builder/lib/constants.h"

namespace sluice::jit {
namespace {

namespace ffi = xla::ffi;

constexpr int64_t kMaxTripBound = 1 << 26;
constexpr char kCheckRoomTarget[] = "sluice_check_room";

ffi::Error CheckRoom(ffi::BufferR0<ffi::S32> fuel) {
  if (*fuel.typed_data() > 0) return ffi::Error::Success();
  return ffi::Error::InvalidArgument(
      "A TensorArray grew beyond the room that XLA reserved for it. Give it a larger `size`, or "
      "give the loop a constant `maximum_iterations` and write consecutive indices.");
}

XLA_FFI_DEFINE_HANDLER(kCheckRoom, CheckRoom, ffi::Ffi::Bind().Arg<ffi::BufferR0<ffi::S32>>());
XLA_FFI_REGISTER_HANDLER(ffi::GetXlaFfiApi(), kCheckRoomTarget, "Host", kCheckRoom);

std::optional<int64_t> KnownScalar(Tracer& tracer, const Value& value) {
  if (value.dtype() != tf::DT_INT32 && value.dtype() != tf::DT_INT64) return std::nullopt;
  const Value known = Sharpen(tracer, value, Demand::kNone);
  if (!IsConstant(known) || known.constant_value()->dims() != 0) return std::nullopt;
  return (*KnownIntegers(known))[0];
}

std::optional<int64_t> TripBound(Tracer& tracer, const Construct& loop, const Values& inputs) {
  int64_t low = 0, high = 1;
  for (; !StopsAfter(tracer, loop, inputs, high); low = high, high *= 2) {
    if (high >= kMaxTripBound) return std::nullopt;
  }
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (StopsAfter(tracer, loop, inputs, middle) ? high : low) = middle;
  }
  return high;
}

// The highest index from which a loop is likely to start writing a list of `capacity` elements.
int64_t FirstIndex(Tracer& tracer, const Construct& loop, const Values& inputs, int64_t capacity) {
  const Function& body = *loop.functions[1];
  const auto is_length = [](const tf::Node* node) {
    return node->type_string() == "TensorListLength";
  };
  int64_t first = absl::c_any_of(body.nodes, is_length) ? capacity : 0;
  for (int i = 0; i < inputs.size(); ++i) {
    if (body.increments[i] > 0) first = std::max(first, KnownScalar(tracer, inputs[i]).value_or(0));
  }
  // A counter that starts far beyond the list is not its index.
  return std::min(first, capacity + 1);
}

xla::Shape Resized(xla::Shape list, int64_t capacity, bool is_dynamic) {
  for (int part = 0; part + 1 < list.tuple_shapes().size(); ++part) {
    list.mutable_tuple_shapes(part)->set_dimensions(0, capacity, is_dynamic);
  }
  return list;
}

}  // namespace

bool StopsAfter(Tracer& tracer, const Construct& loop, const Values& inputs, int64_t trips) {
  Values state;
  for (int i = 0; i < inputs.size(); ++i) {
    const int64_t increment = loop.functions[1]->increments[i];
    const std::optional<int64_t> start =
        increment == 0 ? std::nullopt : KnownScalar(tracer, inputs[i]);
    if (trips == 0 || loop.ForwardedInput(i) == i) {
      state.push_back(IsResource(inputs[i]) && trips > 0
                          ? Value::Resource(inputs[i].resource())
                          : Sharpen(tracer, inputs[i], Demand::kNone));
    } else if (start) {
      const int64_t count = uint64_t(*start) + uint64_t(trips) * increment;
      state.push_back(Value::Constant(inputs[i].dtype() == tf::DT_INT32 ? tf::Tensor(int32_t(count))
                                                                        : tf::Tensor(count)));
    } else {
      state.emplace_back(IsResource(inputs[i]) || IsPlaceholder(inputs[i])
                             ? inputs[i]
                             : MakeValue(tracer.AsOp(inputs[i]), inputs[i].dtype()));
    }
  }
  const Boundary boundary(tracer, state);
  Region region(boundary, *loop.functions[0]);
  const absl::StatusOr<Values> runs = region.tracer.Call(*loop.functions[0], region.arguments);
  return runs.ok() && SameConstant((*runs)[0], Value::Constant(tf::Tensor(false)));
}

absl::Status ReserveRoomForGrowth(Tracer& tracer, const Construct& loop, const Values& inputs,
                                  Values& state) {
  const Function& body = *loop.functions[1];
  const Boundary boundary(tracer, state);
  Region probe(boundary, body);
  probe.tracer.in_loop = true;
  // If the body cannot be compiled, the attempt that counts will say why.
  const Values next = probe.tracer.Call(body, probe.arguments).value_or(Values());
  std::optional<std::optional<int64_t>> bound;
  for (int i = 0; i < next.size(); ++i) {
    if (!IsList(state[i]) || !IsList(next[i])) continue;
    const xla::Shape before = ShapeOf(state[i].handle()), after = ShapeOf(next[i].handle());
    const int64_t capacity = ListCapacity(before), growth = ListCapacity(after) - capacity;
    if (growth <= 0 || !after.IsTuple()) continue;
    if (!bound) bound = TripBound(tracer, loop, inputs);
    if (!*bound) continue;
    const int64_t needed = FirstIndex(tracer, loop, inputs, capacity) + **bound * growth;
    // A list that was made large enough keeps its static shape.
    if (needed <= capacity) continue;
    const xla::Shape wider = Resized(after, std::max(needed, capacity + **bound * growth), true);
    if (!Join(before, wider, true)) continue;
    state[i] = Value::TensorList(Widen(state[i].handle(), wider));
  }
  return tracer.builder()->first_error();
}

xla::XlaOp WithRoomFor(Tracer& tracer, xla::XlaOp list, const Value& index) {
  const xla::Shape shape = ShapeOf(list);
  const int64_t capacity = ListCapacity(shape);
  const std::optional<int64_t> known = KnownScalar(tracer, index);
  if (!tracer.enlarges_lists || (known && *known < capacity)) return list;
  if (!known || shape.tuple_shapes(0).is_dynamic_dimension(0)) {
    return Widen(list, Resized(shape, known.value_or(capacity) + 1, true));
  }
  // Branches must be able to differ in length. Elsewhere the new length is certain.
  list = Widen(list, Resized(shape, *known + 1, true));
  if (tracer.is_conditional) return list;
  return MapListParts(list, [](xla::XlaOp part) { return xla::RemoveDynamicDimension(part, 0); });
}

absl::StatusOr<Values> LowerWithGrowth(Tracer& tracer,
                                       absl::FunctionRef<absl::StatusOr<Values>()> lower) {
  // Only the CPU can raise from compiled code.
  if (tracer.lowering.compiler->options().device_type != tf::DeviceType(tf::DEVICE_CPU_XLA_JIT)) {
    return lower();
  }
  tracer.enlarges_lists = true;
  tracer.fuel = tracer.NewHiddenVariable(xla::One(tracer.builder(), xla::S32));
  TF_ASSIGN_OR_RETURN(Values outputs, lower());
  if (!tracer.fuel->value().IsIdenticalTo(tracer.fuel->initial_value())) {
    xla::CustomCall(tracer.builder(), kCheckRoomTarget, {tracer.fuel->value()},
                    xla::ShapeUtil::MakeNil(), "", /*has_side_effect=*/true, {}, nullptr,
                    xla::SCHEDULE_NONE, xla::API_VERSION_TYPED_FFI);
  }
  return outputs;
}

}  // namespace sluice::jit
