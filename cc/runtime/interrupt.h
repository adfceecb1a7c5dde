// Lets Ctrl-C stop a loop that keeps the program's main thread from acting on it.
//
// Signal handlers run as they always did. A handler of ours only counts SIGINT and passes it on,
// and is put in front of the current one when a loop has run for a while.
#ifndef SLUICE_CC_RUNTIME_INTERRUPT_H_
#define SLUICE_CC_RUNTIME_INTERRUPT_H_

#include <cstdint>

namespace sluice {

// Asked after a SIGINT, on a thread that runs a loop: whether the loop should stop. Until the
// host language has set one, no handler is installed.
using InterruptPolicy = bool (*)();
void SetInterruptPolicy(InterruptPolicy policy);

// Watches for the length of one call.
class InterruptWatch {
 public:
  void Reset();
  bool ShouldStop();

 private:
  int signals_seen_ = 0;
  int64_t next_check_ns_ = 0;
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_INTERRUPT_H_
