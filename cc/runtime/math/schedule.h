// Orders a recipe's tasks, and gathers large ones into passes.
//
// A pass cuts all its tasks into the same number of units and takes a block of units through all of
// them before it starts on the next. So intermediate results never leave the first-level cache, and
// threads can work on different blocks without meeting.

#ifndef SLUICE_CC_RUNTIME_MATH_SCHEDULE_H_
#define SLUICE_CC_RUNTIME_MATH_SCHEDULE_H_

#include <cstdint>
#include <vector>

#include "cc/runtime/math/recipe.h"

namespace sluice::math {

// The tasks from `begin` to `end` in `Schedule::order`.
struct Stage {
  bool is_pass() const { return units > 0; }

  int begin, end;
  // 0 for tasks that run whole, one after another.
  int64_t units = 0;
  int64_t block = 0;
  // Each of `members` threads is offered `parts_each` parts of `part` units.
  int64_t part = 0;
  int members = 1;
  int parts_each = 1;
  // Too short to wake a thread for, but worth sharing with one that is waiting.
  bool is_brief = false;
  float nanoseconds = 0;
};

// Whether each slice of the task keeps to its own equal share of the operand's buffer.
inline bool IsAligned(const Recipe& recipe, const Task& task, const Task::Operand& operand) {
  return operand.advance * task.slices() == recipe.buffers[operand.buffer].bytes;
}

class Schedule {
 public:
  void Plan(const Recipe& recipe);

  std::vector<int> order;
  std::vector<Stage> stages;
  // The leading stages, which compute the invariant buffers.
  int invariant_stages = 0;

 private:
  // A pass and the small tasks after it. Levels are numbered from the end of the program.
  struct Level {
    int64_t units = 0;
    int64_t bytes = 0;
    bool is_exclusive = false;
  };
  // Where the earliest reader of a buffer has been put.
  struct Deadline {
    int position = 0;
    bool is_aligned = true;
  };

  void PlanPhase(const Recipe& recipe, bool is_invariant);
  int Place(const Recipe& recipe, const Task& task);
  bool Join(const Task& task, Level& level);
  void AddStage(const Recipe& recipe, int begin, int end, const Level* level);

  std::vector<Level> levels_;
  std::vector<Deadline> deadlines_;
  std::vector<int> positions_;
};

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SCHEDULE_H_
