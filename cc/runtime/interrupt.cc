#include "cc/runtime/interrupt.h"

#include <signal.h>

#include <atomic>
#include <mutex>

#include "cc/runtime/clock.h"

namespace sluice {
namespace {

constexpr int64_t kCheckPeriodNs = 5'000'000;

std::atomic<InterruptPolicy> policy{nullptr};
std::atomic<int> signal_count{0};
std::atomic<void (*)(int)> next_handler{nullptr};

void CountSignal(int number) {
  signal_count.fetch_add(1);
  next_handler.load()(number);
}

void InstallCounter() {
  static auto& mutex = *new std::mutex;
  std::lock_guard lock(mutex);
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == CountSignal ||
      action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    return;
  }
  // A handler that came later may pass signals on to ours, which must not pass them back.
  if (next_handler.load() != nullptr && next_handler.load() != action.sa_handler) return;
  next_handler.store(action.sa_handler);
  action.sa_handler = CountSignal;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace

void SetInterruptPolicy(InterruptPolicy new_policy) { policy.store(new_policy); }

void InterruptWatch::Reset() {
  signals_seen_ = signal_count.load(std::memory_order_relaxed);
  next_check_ns_ = 0;
}

bool InterruptWatch::ShouldStop() {
  const InterruptPolicy should_stop = policy.load(std::memory_order_relaxed);
  if (should_stop == nullptr) return false;
  const int64_t now = NowNs();
  if (next_check_ns_ == 0) next_check_ns_ = now + kCheckPeriodNs;
  if (now < next_check_ns_) return false;
  next_check_ns_ = now + kCheckPeriodNs;
  InstallCounter();
  const int count = signal_count.load();
  if (count == signals_seen_) return false;
  signals_seen_ = count;
  return should_stop();
}

}  // namespace sluice
