// Lets a TensorArray with `dynamic_size` grow in a compiled function, where buffers cannot.
//
// A list that grows has spare room, and a dynamic leading dimension that is its length. A loop
// reserves what one iteration adds, times a bound on its trip count. Whether that was enough is
// checked at run time.
#ifndef SLUICE_CC_XLA_GROWTH_H_
#define SLUICE_CC_XLA_GROWTH_H_

#include "cc/xla/tracer.h"

namespace sluice::jit {

// Whether the condition is certainly false after `trips` iterations from `inputs`.
bool StopsAfter(Tracer& tracer, const Construct& loop, const Values& inputs, int64_t trips);

// Widens the lists in `state` that the loop makes longer. `inputs` is the state on entry.
absl::Status ReserveRoomForGrowth(Tracer& tracer, const Construct& loop, const Values& inputs,
                                  Values& state);

// `list`, which is not blank, with room to write at `index` if the tracer may add it.
xla::XlaOp WithRoomFor(Tracer& tracer, xla::XlaOp list, const Value& index);

// Calls `lower` with growth allowed, and makes the compiled code raise if a list overflows.
absl::StatusOr<Values> LowerWithGrowth(Tracer& tracer,
                                       absl::FunctionRef<absl::StatusOr<Values>()> lower);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_GROWTH_H_
