// The clock by which steps and loops are timed.
#ifndef SLUICE_CC_RUNTIME_CLOCK_H_
#define SLUICE_CC_RUNTIME_CLOCK_H_

#include <chrono>
#include <cstdint>

namespace sluice {

inline int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_CLOCK_H_
