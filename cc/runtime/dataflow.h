// Runs a block's tasks on several threads as their inputs become ready, and overlaps the
// iterations of a loop.
//
// The calling thread takes part and never waits for a helper to start, so progress does not
// depend on any pool having a free thread.
#ifndef SLUICE_CC_RUNTIME_DATAFLOW_H_
#define SLUICE_CC_RUNTIME_DATAFLOW_H_

#include <functional>
#include <optional>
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
  std::vector<bool> is_fused;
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

// Chooses between one thread and several: tries several when the tasks' costs promise a gain, and
// keeps to them while the clock bears that out. Steps that use all cores by themselves, or a busy
// machine, leave nothing to gain.
class ThreadChoice {
 public:
  explicit ThreadChoice(std::function<TaskGraph()> make_graph)
      : make_graph_(std::move(make_graph)) {}

  bool is_parallel() const { return is_parallel_; }
  // Both are valid while `is_parallel`. A parallel run updates the costs.
  const TaskGraph& graph() const { return *graph_; }
  std::vector<float>& costs() { return costs_; }

  void AfterSerialRun(const std::vector<float>& costs, Worker& worker);
  void AfterParallelRuns(float nanoseconds_each, Worker& worker);

 private:
  bool PromisesGain(Worker& worker);

  bool is_parallel_ = false;
  std::function<TaskGraph()> make_graph_;
  std::optional<TaskGraph> graph_;
  std::vector<float> costs_;
  float serial_ns_ = 0;
  float parallel_ns_ = 0;  // A moving average.
  int serial_runs_due_ = 0;
  int next_delay_ = 0;
};

class Dataflow {
 public:
  // Both update `costs`, and return false once the worker has failed.
  static bool RunBlock(const TaskGraph& graph, Sequence& block, std::vector<float>& costs,
                       Worker& worker);

  struct LoopResult {
    int64_t trips = 0;  // The carries are in lane `trips % lanes.size()`.
    bool has_ended = false;
  };
  // Starts in lane 0, with the test already passed. Each lane hands its carries to the next.
  // Pauses after `max_trips`.
  static bool RunLoop(const TaskGraph& graph, std::vector<Lane> lanes, int64_t max_trips,
                      std::vector<float>& costs, Worker& worker, LoopResult& result);

 private:
  class Run;
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_DATAFLOW_H_
