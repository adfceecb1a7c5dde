#include "cc/runtime/alarm.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_set.h"

namespace sluice {
namespace {

constexpr std::chrono::milliseconds kWatchPeriod(20);
// The thread ends after this many periods without a new alarm, so short calls seldom start one.
constexpr int kMaxIdlePeriods = 50;

struct Alarms {
  std::mutex mutex;
  absl::flat_hash_set<Alarm*> armed;
  bool is_watched = false;
  int idle_periods = 0;
};

Alarms& AllAlarms() {
  static auto& alarms = *new Alarms;
  return alarms;
}

}  // namespace

Alarm::Alarm(tensorflow::OpKernelContext* context) : flags_(tensorflow::DT_BOOL, {kFlags}) {
  std::fill_n(static_cast<bool*>(flags_.data()), kFlags, false);
  worker_.Begin(context);
  Alarms& alarms = AllAlarms();
  const std::lock_guard lock(alarms.mutex);
  alarms.armed.insert(this);
  alarms.idle_periods = 0;
  if (!std::exchange(alarms.is_watched, true)) std::thread(Watch).detach();
}

Alarm::~Alarm() {
  const std::lock_guard lock(AllAlarms().mutex);
  AllAlarms().armed.erase(this);
}

absl::Status Alarm::status() const {
  const std::lock_guard lock(AllAlarms().mutex);
  return status_;
}

void Alarm::Watch() {
  Alarms& alarms = AllAlarms();
  while (true) {
    std::this_thread::sleep_for(kWatchPeriod);
    const std::lock_guard lock(alarms.mutex);
    if (alarms.armed.empty() && ++alarms.idle_periods > kMaxIdlePeriods) {
      alarms.is_watched = false;
      return;
    }
    for (Alarm* alarm : alarms.armed) {
      if (!alarm->status_.ok() || alarm->worker_.MayContinue()) continue;
      alarm->status_ = alarm->worker_.End();
      std::fill_n(static_cast<volatile bool*>(alarm->flags_.data()), kFlags, true);
    }
  }
}

}  // namespace sluice
