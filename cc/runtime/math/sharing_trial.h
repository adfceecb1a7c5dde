// Finds out by timing whether a short program is faster on a team or on one thread.
//
// What it costs to pass data between cores differs tenfold between machines, and changes when the
// system moves threads. Both ways run the same parts, so the choice never affects a result.

#ifndef SLUICE_CC_RUNTIME_MATH_SHARING_TRIAL_H_
#define SLUICE_CC_RUNTIME_MATH_SHARING_TRIAL_H_

#include <algorithm>
#include <chrono>

namespace sluice::math {

class SharingTrial {
 public:
  // `nanoseconds` is a guess at the work in one run.
  explicit SharingTrial(float nanoseconds = 0)
      : warm_up_(2 + kWarmUpNanoseconds / std::max(nanoseconds, 1000.f)), run_(-4 * warm_up_) {}

  // Calls `work(shares)`. Now and then it times a few runs of each kind, and keeps the faster.
  template <class Work>
  void Run(Work work) {
    const int run = run_++, rival_start = kTimedRuns, end = rival_start + warm_up_ + kTimedRuns;
    const bool shares = shares_ != (run >= rival_start);
    if (run < 0 || (run >= rival_start && run < end - kTimedRuns)) return work(shares);

    const Clock::time_point start = Clock::now();
    work(shares);
    best_[shares] = std::min(best_[shares], Clock::now() - start);
    if (run_ < end) return;
    shares_ = best_[true] < best_[false];
    best_[false] = best_[true] = Clock::duration::max();
    run_ = -kRunsPerTrialRun * end;
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Long enough for a helper to wake, and for the data to settle in the caches.
  static constexpr float kWarmUpNanoseconds = 60'000;
  static constexpr int kTimedRuns = 3;
  static constexpr int kRunsPerTrialRun = 50;

  int warm_up_;
  int run_;  // Negative between trials.
  bool shares_ = true;
  Clock::duration best_[2] = {Clock::duration::max(), Clock::duration::max()};
};

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SHARING_TRIAL_H_
