#include "cc/xla/hot/compiled_loop.h"

#include "cc/runtime/clock.h"
#include "cc/xla/hot/exact_ops.h"
#include "xla/debug_options_flags.h"

namespace sluice::jit {
namespace {

constexpr int64_t kMaxCount = 1 << 29;
// Fuel is raised by this factor, but not once a stretch takes this long.
constexpr int64_t kFuelFactor = 4;
constexpr int64_t kLongStretchNs = 50'000'000;

HostValue Count(int64_t count) {
  return *PackTensor(tf::Tensor(static_cast<int32_t>(count)), HostValue::kTensor);
}

// Takes the state, the most iterations to run and the fuel. Returns the state and what is left of
// those two.
absl::StatusOr<Values> LowerStretch(Tracer& tracer, const Construct& loop, Values inputs) {
  tracer.lowering.lower_op = LowerExactly;
  tracer.lowering.loops_spend_fuel = true;
  tracer.lowering.exact_list_lengths = true;
  tracer.fuel = tracer.NewHiddenVariable(inputs.back().handle());
  inputs.pop_back();
  const xla::XlaOp max_trips = inputs.back().handle();
  inputs.pop_back();
  TF_ASSIGN_OR_RETURN(Values outputs, LowerLoop(tracer, loop, std::move(inputs), max_trips));
  outputs.push_back(MakeValue(tracer.fuel->value(), tf::DT_INT32));
  return outputs;
}

}  // namespace

absl::StatusOr<std::shared_ptr<CompiledLoop>> CompiledLoop::Compile(const Standalone& loop,
                                                                    std::vector<HostValue> state,
                                                                    Style style) {
  auto result = std::make_shared<CompiledLoop>();
  result->state_size_ = state.size();
  state.insert(state.end(), {Count(0), Count(0)});
  xla::ExecutableBuildOptions options;
  xla::DebugOptions& flags = *options.mutable_debug_options();
  // Whatever XLA_FLAGS says.
  flags.set_xla_cpu_enable_fast_math(false);
  flags.set_xla_cpu_enable_fast_min_max(false);
  flags.set_xla_cpu_parallel_codegen_split_count(1);
  if (style == kOneFunction) {
    (*flags.mutable_xla_backend_extra_options())["xla_cpu_small_while_loop_byte_threshold"] =
        absl::StrCat(int64_t{1} << 40);
  }
  TF_ASSIGN_OR_RETURN(result->program_, Program::Compile(loop, state, LowerStretch, options));
  return result;
}

CompiledLoop::Stretch CompiledLoop::Run(std::vector<HostValue> state, int64_t budget_ns,
                                        int64_t max_trips, tf::OpKernelContext* context) {
  Stretch stretch;
  stretch.attempted =
      std::clamp<double>(budget_ns / ns_per_trip_, 1, std::min(max_trips, kMaxCount));
  state.insert(state.end(), {Count(stretch.attempted), HostValue()});
  while (true) {
    const int64_t fuel = fuel_, start_ns = NowNs();
    state.back() = Count(fuel);
    absl::StatusOr<std::vector<HostValue>> results = program_->Run(state, context);
    if (!results.ok()) return stretch;
    const int64_t elapsed_ns = NowNs() - start_ns;
    auto left = [&](int i) { return (*results)[state_size_ + i].buffers[0].scalar<int32_t>()(); };
    const int64_t trips = stretch.attempted - left(0), fuel_left = left(1);
    if (fuel_left < kFault / 2) return stretch;
    if (trips > 0) ns_per_trip_ = 1.0 * elapsed_ns / trips;
    const bool refuels = fuel_left < fuel / 2 && elapsed_ns < kLongStretchNs && fuel < kMaxCount;
    if (refuels) fuel_ = std::min(fuel * kFuelFactor, kMaxCount);
    if (fuel_left > 0) return {stretch.attempted, trips, *std::move(results)};
    if (!refuels) return stretch;
  }
}

}  // namespace sluice::jit
