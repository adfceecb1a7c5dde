#include "cc/runtime/math/team.h"

#include <immintrin.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <thread>

namespace sluice::math {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::microseconds kPatience(60);
// Between looks at the clock, and offers of the core to other threads.
constexpr int kSpins = 256;
// On a busy machine, a caller that offers its core may not get it back for milliseconds.
constexpr int kCallerSpins = 8192;

struct Job {
  absl::FunctionRef<void(int, int)> work;
  int parts_each;
  unsigned rounding;  // The caller's floating-point mode, which decides whether denormals flush.
};

// One member's parts of the current job. `job` may be read only while holding one of them.
struct alignas(128) Lane {
  // Returns false if all are taken.
  bool RunPart(int lane, int member) {
    int left = unclaimed.load(std::memory_order_relaxed);
    do {
      if (left == 0) return false;
    } while (!unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire));
    if (_mm_getcsr() != job->rounding && member != 0) _mm_setcsr(job->rounding);
    job->work((lane + 1) * job->parts_each - left, member);
    unfinished.fetch_sub(1, std::memory_order_release);
    return true;
  }

  std::atomic<int> unclaimed{0};
  std::atomic<int> unfinished{0};
  std::atomic<bool> is_staffed{false};
  std::optional<Job> job;
};

struct Team {
  Lane lanes[kMaxTeamSize];
  Clock::time_point next_offer;
};

thread_local std::shared_ptr<Team> team;
thread_local float lone_nanoseconds = 0;

// Linux often queues a woken thread behind its waker, which it expects to sleep, and takes
// milliseconds to move it to an idle core. So the caller offers its core for a moment, and a helper
// that finds itself there moves away.
void OfferCore() {
  const Clock::time_point start = Clock::now();
  if (start < team->next_offer) return;
  std::this_thread::yield();
  // If other work took the core, the machine is busy and offers must be rare.
  const Clock::duration absence = Clock::now() - start;
  if (absence > 5 * kPatience) team->next_offer = start + 50 * absence;
}

void LeaveCore(int core) {
  cpu_set_t allowed;
  if (sched_getcpu() != core || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

// Helpers run only their own parts: the caller is the one who takes up the slack.
void Help(Lane& lane, int member) {
  const unsigned rounding = _mm_getcsr();
  auto deadline = Clock::time_point::max();
  for (int spins = 1;; ++spins) {
    if (lane.RunPart(member, member)) {
      deadline = deadline.max();
      spins = 0;
    } else if (spins < kSpins) {
      _mm_pause();
    } else {
      const auto now = Clock::now();
      if (now > deadline) break;
      if (deadline == deadline.max()) deadline = now + kPatience;
      std::this_thread::yield();
      spins = 0;
    }
  }
  _mm_setcsr(rounding);
  lane.is_staffed.store(false, std::memory_order_release);
}

}  // namespace

bool IsTeamWaiting() {
  return team != nullptr && team->lanes[1].is_staffed.load(std::memory_order_relaxed);
}

void NoteLongKernel(float nanoseconds) { lone_nanoseconds = nanoseconds / 4; }

bool IsDwarfedByKernel(float nanoseconds) {
  lone_nanoseconds = std::max(lone_nanoseconds - nanoseconds, 0.f);
  return lone_nanoseconds > 0;
}

void RunAsTeam(int members, int parts_each, absl::FunctionRef<void(int, int)> work, Spawn spawn) {
  if (team == nullptr) team = std::make_shared<Team>();
  Lane* const lanes = team->lanes;
  bool has_spawned = false;
  for (int member = 1; member < members; ++member) {
    Lane& lane = lanes[member];
    lane.job.emplace(Job{work, parts_each, _mm_getcsr()});
    lane.unfinished.store(parts_each, std::memory_order_relaxed);
    lane.unclaimed.store(parts_each, std::memory_order_release);
    if (!lane.is_staffed.load(std::memory_order_acquire)) {
      lane.is_staffed.store(true, std::memory_order_relaxed);
      spawn([kept = team, &lane, member, core = sched_getcpu()] {
        LeaveCore(core);
        Help(lane, member);
      });
      has_spawned = true;
    }
  }
  if (has_spawned) OfferCore();
  for (int part = 0; part < parts_each; ++part) work(part, 0);
  for (int member = 1; member < members; ++member) {
    while (lanes[member].RunPart(member, 0)) {
    }
  }
  for (int member = 1; member < members; ++member) {
    for (int spins = 1; lanes[member].unfinished.load(std::memory_order_acquire) != 0; ++spins) {
      spins % kCallerSpins == 0 ? std::this_thread::yield() : _mm_pause();
    }
  }
}

}  // namespace sluice::math
