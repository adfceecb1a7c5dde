// Shares work that lasts a few microseconds between threads.
//
// Waking a pool thread takes longer than such work does. So a helper, once started in the pool,
// waits a short while for the next job before it gives its thread back. The caller never waits for
// a helper to arrive: it takes over whatever parts nobody has begun.

#ifndef SLUICE_CC_RUNTIME_MATH_TEAM_H_
#define SLUICE_CC_RUNTIME_MATH_TEAM_H_

#include <functional>

#include "absl/functional/function_ref.h"

namespace sluice::math {

inline constexpr int kMaxTeamSize = 64;

// Starts a function on another thread.
using Spawn = absl::FunctionRef<void(std::function<void()>)>;

// Calls `work(part, member)` for every part below `members * parts_each`, and returns when all are
// done. Calls that overlap have different members, numbered below `members`. A member is offered
// the same parts every time, so their data stays in its core's cache.
void RunAsTeam(int members, int parts_each, absl::FunctionRef<void(int, int)> work, Spawn spawn);

// Whether a helper of the calling thread is ready for work.
bool IsTeamWaiting();

// A helper that has just left a pool thread slows TensorFlow's next kernel to the speed of one
// core. So work that is short beside the kernels around it is better done alone.
void NoteLongKernel(float nanoseconds);
// Whether work of this length is still such, counting what has been done since the kernel.
bool IsDwarfedByKernel(float nanoseconds);

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_TEAM_H_
