#include "cc/xla/hot/contest.h"

#include <algorithm>
#include <limits>

namespace sluice::jit {
namespace {

constexpr size_t kTurns = 5;
// After this many turns, a candidate that far behind the leader is out.
constexpr size_t kTurnsBeforeDropping = 2;
constexpr double kFarBehind = 2;
// Compiled code must win clearly.
constexpr double kStepListAdvantage = 0.9;
// The first verdict stands this many times as long as it took, and each later one twice as long.
constexpr int64_t kVerdictLife = 100;
constexpr int kMaxDoublings = 8;

}  // namespace

int Contest::Next(int64_t now_ns) {
  if (is_decided() && now_ns < expiry_ns_) return winner_;
  winner_ = -1;
  int next = -1;
  for (int candidate = costs_.size() - 1; candidate >= 0; --candidate) {
    if (IsContending(candidate) && (next < 0 || costs_[candidate].size() < costs_[next].size())) {
      next = candidate;
    }
  }
  if (costs_[next].size() < kTurns) return next;
  winner_ = Leader();
  expiry_ns_ = now_ns + (spent_ns_ * kVerdictLife << std::min(verdicts_++, kMaxDoublings));
  spent_ns_ = 0;
  for (std::vector<double>& costs : costs_) costs.clear();
  return winner_;
}

void Contest::Report(int candidate, int64_t ns, int64_t trips) {
  // A winner that has stopped making progress is judged again.
  if (is_decided() && trips == 0) expiry_ns_ = 0;
  if (is_decided()) return;
  spent_ns_ += ns;
  const double cost = trips > 0 ? 1.0 * ns / trips : std::numeric_limits<double>::infinity();
  std::vector<double>& costs = costs_[candidate];
  costs.insert(std::lower_bound(costs.begin(), costs.end(), cost), cost);
}

double Contest::Median(int candidate) const {
  const std::vector<double>& costs = costs_[candidate];
  if (costs.empty()) return std::numeric_limits<double>::infinity();
  return costs[(costs.size() - 1) / 2] * (candidate == kStepList ? kStepListAdvantage : 1);
}

int Contest::Leader() const {
  int leader = kStepList;
  for (int candidate = 1; candidate < costs_.size(); ++candidate) {
    if (Median(candidate) < Median(leader)) leader = candidate;
  }
  return leader;
}

bool Contest::IsContending(int candidate) const {
  return costs_[candidate].size() < kTurnsBeforeDropping ||
         Median(candidate) <= kFarBehind * Median(Leader());
}

}  // namespace sluice::jit
