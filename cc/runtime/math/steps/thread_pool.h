// The device's pool for work within one op. Apart from the rest, because its header is slow to
// compile.

#ifndef SLUICE_CC_RUNTIME_MATH_STEPS_THREAD_POOL_H_
#define SLUICE_CC_RUNTIME_MATH_STEPS_THREAD_POOL_H_

#include <functional>

#include "cc/runtime/value.h"

namespace sluice::math {

int PoolSize(const Frame& frame);
void RunInPool(const Frame& frame, std::function<void()> work);

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_STEPS_THREAD_POOL_H_
