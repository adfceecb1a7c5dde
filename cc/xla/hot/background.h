// One thread for compilations, which exists only while there is work.
#ifndef SLUICE_CC_XLA_HOT_BACKGROUND_H_
#define SLUICE_CC_XLA_HOT_BACKGROUND_H_

#include <functional>

namespace sluice::jit {

void RunInBackground(std::function<void()> job);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_HOT_BACKGROUND_H_
