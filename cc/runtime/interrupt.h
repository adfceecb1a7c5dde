// Lets Ctrl-C stop a loop that keeps the program's main thread from acting on it.
//
// Signal handlers run as they always did. A handler of ours only counts SIGINT and passes it on,
// and is put in front of the current one while control flow runs.
#ifndef SLUICE_CC_RUNTIME_INTERRUPT_H_
#define SLUICE_CC_RUNTIME_INTERRUPT_H_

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
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_INTERRUPT_H_
