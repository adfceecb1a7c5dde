// Runs a block's tasks on several threads as their inputs become ready, and overlaps the
// iterations of a loop.
//
// The calling thread takes part and never waits for a helper to start, so progress does not
// depend on any pool having a free thread.
#ifndef SLUICE_CC_RUNTIME_DATAFLOW_H_
#define SLUICE_CC_RUNTIME_DATAFLOW_H_

#include <functional>
#include <vector>

#include "cc/runtime/sequence.h"

namespace sluice {

// The order among the tasks of a sequence. A loop's graph has two more nodes after the tasks: a
// barrier for its effects, and its test.
struct TaskGraph {
  static TaskGraph ForBlock(absl::Span<const Unit> units);
  static TaskGraph ForLoop(const Op& loop);

  int size() const { return next.size(); }

  std::vector<std::vector<int>> next;            // Who waits for each node in the same iteration.
  std::vector<std::vector<int>> next_iteration;  // Who waits for it in the one after.
  std::vector<int> waits;
  std::vector<int> waits_on_previous;
  // The tasks from here on hand carries to the next iteration.
  int first_hand_on = 0;
  int tasks = 0;
  int test = -1;
};

// The state of one iteration that is under way.
struct Lane {
  // Evaluates the loop's condition, unless the worker fails.
  std::function<bool(Worker&)> test;
  Sequence* body;
};

class Dataflow {
 public:
  // A cheap bound that spares most blocks the making of a graph.
  static bool IsWorthChecking(float work_ns, int64_t timings);
  static bool IsWorthwhile(const TaskGraph& graph, const std::vector<float>& costs, int threads);

  // Both update `costs`, and return false once the worker has failed.
  static bool RunBlock(const TaskGraph& graph, Sequence& block, std::vector<float>& costs,
                       Worker& worker);

  struct LoopResult {
    int64_t trips = 0;  // The carries are in lane `trips % lanes.size()`.
    bool has_ended = false;
  };
  // Starts in lane 0, with the test already passed. Each lane hands its carries to the next.
  // Pauses after `max_trips`, or sooner if threads stop paying.
  static bool RunLoop(const TaskGraph& graph, std::vector<Lane> lanes, int64_t max_trips,
                      std::vector<float>& costs, Worker& worker, LoopResult& result);

 private:
  class Run;
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_DATAFLOW_H_
