#include "cc/runtime/interrupt.h"

#include <signal.h>

#include <atomic>
#include <future>
#include <mutex>
#include <utility>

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

// The program may set a handler at any time, which displaces ours.
void KeepCounterInstalled() {
  static std::atomic<int64_t> next_check_ns{0};
  const int64_t now = NowNs();
  if (now < next_check_ns.load(std::memory_order_relaxed)) return;
  next_check_ns.store(now + kCheckPeriodNs, std::memory_order_relaxed);
  if (policy.load() != nullptr) InstallCounter();
}

}  // namespace

void SetInterruptPolicy(InterruptPolicy new_policy) { policy.store(new_policy); }

void InterruptWatch::Reset() {
  KeepCounterInstalled();
  signals_seen_ = signal_count.load(std::memory_order_relaxed);
}

bool InterruptWatch::ShouldStop() {
  KeepCounterInstalled();
  const int count = signal_count.load(std::memory_order_relaxed);
  if (std::exchange(signals_seen_, count) == count) return false;
  const InterruptPolicy should_stop = policy.load();
  // This may be the main thread, where any Python code would itself act on the signal.
  return should_stop != nullptr && std::async(std::launch::async, should_stop).get();
}

}  // namespace sluice
