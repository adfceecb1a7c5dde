// Tasks are placed last first, each as late as its readers allow, which puts a producer in the pass
// of its consumer. Position 2n + 1 is the pass of level n, and 2n holds the small tasks after it.

#include "cc/runtime/math/schedule.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cc/runtime/math/team.h"

namespace sluice::math {
namespace {

// A smaller task gains nothing from starting a pass.
constexpr int64_t kLargeBytes = 8 << 10;
constexpr float kLargeNanoseconds = 800;
// How much of its widest operand a block covers, ideally and at most.
constexpr int64_t kBlockBytes = 6 << 10;
constexpr int64_t kMaxUnitBytes = 16 << 10;
// What one more thread adds to the time of a pass. The best number is the root of work over this.
constexpr float kMemberNanoseconds = 600;
// The least work that pays for a helper who is already waiting, and for one more part.
constexpr float kBriefNanoseconds = 700;
constexpr float kPartNanoseconds = 100'000;
constexpr int kMaxPartsEach = 8;

bool IsLarge(const Task& task) {
  return task.bytes >= kLargeBytes || task.nanoseconds >= kLargeNanoseconds;
}

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t RoundUp(int64_t a, int64_t b) { return DivideUp(a, b) * b; }

}  // namespace

bool Schedule::Join(const Task& task, Level& level) {
  const bool is_exclusive = task.granule > 1;
  if (level.units == 0) {
    level = {task.slices(), task.bytes, is_exclusive};
    return true;
  }
  if (is_exclusive || level.is_exclusive) return false;
  const int64_t units = std::gcd(level.units, task.slices());
  const int64_t bytes = std::max(level.bytes, task.bytes);
  // Wide units are tolerated only if one of the two sides had them already.
  const int64_t widest =
      std::max({kMaxUnitBytes, level.bytes / level.units, task.bytes / task.slices()});
  if (bytes / units > widest || (units == 1 && level.units != task.slices())) return false;
  level = {units, bytes};
  return true;
}

int Schedule::Place(const Recipe& recipe, const Task& task) {
  const Deadline deadline = deadlines_[task.operands[0].buffer];
  int position = deadline.position;
  if (position % 2 == 1) {
    const bool fits = deadline.is_aligned && IsAligned(recipe, task, task.operands[0]);
    if (fits && Join(task, levels_[position / 2])) return position;
    ++position;
  }
  if (!IsLarge(task)) return position;
  for (++position;; position += 2) {
    if (levels_.size() <= position / 2) levels_.resize(position / 2 + 1);
    if (Join(task, levels_[position / 2])) return position;
  }
}

void Schedule::AddStage(const Recipe& recipe, int begin, int end, const Level* level) {
  Stage stage{begin, end};
  if (level != nullptr) {
    const int64_t units = level->units;
    float nanoseconds = 0;
    int64_t granule = 1, shortest = 1;
    for (int i = begin; i < end; ++i) {
      const Task& task = recipe.tasks[order[i]];
      nanoseconds += task.nanoseconds;
      granule = std::max(granule, task.granule);
      shortest = std::max(shortest, DivideUp(task.shortest, task.slices() / units));
    }
    // Narrow units go in bundles, so that blocks start on whole vectors.
    const int64_t unit_bytes = std::max<int64_t>(level->bytes / units, 1);
    if (granule == 1 && unit_bytes < 256) granule = unit_bytes < 32 ? 64 : 16;
    const int64_t granules = DivideUp(units, granule);
    stage.nanoseconds = nanoseconds;
    stage.is_brief = nanoseconds < 4 * kMemberNanoseconds;
    const bool is_shared = nanoseconds >= kBriefNanoseconds && level->bytes > kLargeBytes;
    stage.members = std::clamp<float>(
        std::max<float>(std::sqrt(nanoseconds / kMemberNanoseconds), 1 + is_shared), 1,
        std::min<int64_t>({recipe.threads, kMaxTeamSize, granules}));
    const float most_parts =
        std::clamp<int64_t>(units / stage.members / shortest, 1, kMaxPartsEach);
    stage.parts_each =
        std::clamp<float>(nanoseconds / stage.members / kPartNanoseconds, 1, most_parts);
    stage.part = DivideUp(granules, stage.members * stage.parts_each) * granule;
    const int64_t block =
        end - begin == 1 && shortest == 1 ? units : std::max(shortest, kBlockBytes / unit_bytes);
    stage.block = RoundUp(DivideUp(stage.part, std::max<int64_t>(stage.part / block, 1)), granule);
    if (stage.members > 1 || stage.block < units) stage.units = units;
  }
  const bool extends =
      !stage.is_pass() && stages.size() > invariant_stages && !stages.back().is_pass();
  if (extends) {
    stages.back().end = end;
  } else {
    stages.push_back(stage);
  }
}

void Schedule::PlanPhase(const Recipe& recipe, bool is_invariant) {
  const int first = order.size();
  for (int i = 0; i < recipe.tasks.size(); ++i) {
    const Buffer& result = recipe.buffers[recipe.tasks[i].operands[0].buffer];
    if (result.is_invariant == is_invariant) order.push_back(i);
  }
  levels_.clear();
  deadlines_.assign(recipe.buffers.size(), {});
  for (int i = order.size() - 1; i >= first; --i) {
    const Task& task = recipe.tasks[order[i]];
    const int position = positions_[order[i]] = Place(recipe, task);
    for (int j = 1; j < task.arity; ++j) {
      Deadline& deadline = deadlines_[task.operands[j].buffer];
      if (position > deadline.position) deadline = {position};
      if (position == deadline.position)
        deadline.is_aligned &= IsAligned(recipe, task, task.operands[j]);
    }
  }
  if (!levels_.empty()) {
    std::sort(order.begin() + first, order.end(), [&](int a, int b) {
      return positions_[a] != positions_[b] ? positions_[a] > positions_[b] : a < b;
    });
  }
  for (int begin = first, end = first; begin < order.size(); begin = end) {
    const int position = positions_[order[begin]];
    while (end < order.size() && positions_[order[end]] == position) ++end;
    AddStage(recipe, begin, end, position % 2 == 1 ? &levels_[position / 2] : nullptr);
  }
}

void Schedule::Plan(const Recipe& recipe) {
  order.clear();
  stages.clear();
  positions_.resize(recipe.tasks.size());
  invariant_stages = 0;
  PlanPhase(recipe, true);
  invariant_stages = stages.size();
  PlanPhase(recipe, false);
}

}  // namespace sluice::math
