// What the Python module may tell the engine that compiles hot loops.
#ifndef SLUICE_CC_XLA_HOT_CONTROL_H_
#define SLUICE_CC_XLA_HOT_CONTROL_H_

namespace sluice::jit {

bool IsCompilingInBackground();

// Drops the compilations that have not begun and waits for the one that has, so that the process
// can exit. No more are started.
void StopBackgroundCompilation();

// For tests: loops are compiled as they start, and compiled code runs whether or not it is faster.
void SetCompileAtOnce(bool at_once);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_HOT_CONTROL_H_
