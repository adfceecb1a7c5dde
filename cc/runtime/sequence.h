// A block made runnable for one call at a time: its values, and its steps in order.
#ifndef SLUICE_CC_RUNTIME_SEQUENCE_H_
#define SLUICE_CC_RUNTIME_SEQUENCE_H_

#include <deque>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "cc/runtime/program.h"
#include "cc/runtime/worker.h"

namespace sluice {

class ThreadChoice;

// The values of some wires. Those of other wires are in the scopes around it.
class Scope {
 public:
  explicit Scope(const Scope* outer) : outer_(outer) {}

  // Null if the wire has no value yet.
  Value* Find(const Wire* wire) const;
  Value* Define(const Wire* wire);
  void Bind(const Wire* wire, Value* value) { by_wire_[wire] = value; }
  void ReleaseAll(Frame& frame);

 private:
  const Scope* const outer_;
  absl::flat_hash_map<const Wire*, Value*> by_wire_;
  std::deque<Value> values_;
};

// A binder for control-flow steps, which pass on what they know to the blocks inside them.
class FlowBinder : public Binder {
 public:
  virtual const Scope& scope() const = 0;
  // Whether the wire's value is the step's to use up.
  virtual bool is_last_use(const Wire* wire) const = 0;

 protected:
  ~FlowBinder() = default;
};

std::unique_ptr<Step> MakeBranchStep(const Op& op, FlowBinder& binder);
std::unique_ptr<Step> MakeLoopStep(const Op& op, FlowBinder& binder);
std::unique_ptr<Step> MakeCopyStep(const Link& link, Input from, Value* to);

class Sequence {
 public:
  struct Layout {
    absl::Span<const Unit> units;
    // Wires from outside that the units may use up.
    std::vector<const Link*> owned;
    // Outputs that must outlive a run.
    std::vector<const Link*> kept;
    // Outputs to move to other values, by tasks that follow those of the units.
    std::vector<std::pair<const Link*, Value*>> handed_on;
    // Whether someone else decides on running in parallel, from `costs`.
    bool is_loop_body = false;
    // Whether the units always run one after another.
    bool is_serial = false;
  };

  // `scope` outlives the sequence, and gets values for the outputs that have none.
  Sequence(const Layout& layout, Scope& scope);
  ~Sequence();

  // Returns false once the worker has failed.
  bool Run(Worker& worker) {
    if (__builtin_expect(--runs_until_review_ < 0, false)) return RunAndReview(worker);
    for (Task* task : active_) {
      if (!RunStep(*task, worker)) return false;
      for (const Input& input : task->dying) worker.Discard(input);
    }
    return true;
  }

  // Ends a call: the steps let go of what they hold.
  void Finish(Worker& worker);

  // Nanoseconds per task when last timed, and how many times they have been.
  const std::vector<float>& costs() const { return costs_; }
  int64_t timings() const { return timings_; }

 private:
  friend class Dataflow;
  class UnitBinder;

  struct Task {
    std::unique_ptr<Step> step;  // Null for a barrier.
    std::vector<Input> dying;
    const Unit* unit = nullptr;      // Null when it hands on an output.
    std::unique_ptr<Step> fallback;  // Made when `step` first declines.
    std::vector<int> uses;           // Indices into `lifetimes_`.
  };

  // A value that is released in the course of a run.
  struct Lifetime {
    Value* value;
    int last_user;
    int users = 0;
  };

  bool RunStep(Task& task, Worker& worker) {
    return task.step->Run(worker) || Recover(task, worker);
  }
  bool Recover(Task& task, Worker& worker);
  // Runs one task under the profiler, without releasing anything.
  bool RunTraced(Task& task, Worker& worker);
  bool RunAndReview(Worker& worker);
  bool RunTimed(Worker& worker);
  void FindLifetimes(const Layout& layout);
  std::unique_ptr<Step> MakeStep(int index);
  void PlaceListItems();
  bool IsLastUse(int task, const Wire* wire) const;

  std::vector<Task*> active_;  // Those with a step.
  int64_t runs_until_review_ = 0;

  Scope& scope_;
  const absl::Span<const Unit> units_;

  std::vector<Task> tasks_;
  std::vector<Lifetime> lifetimes_;
  absl::flat_hash_map<const Wire*, int> lifetime_of_;
  absl::flat_hash_set<const Wire*> needed_;

  bool has_run_ = false;  // In this call.
  bool may_be_costly_ = false;

  std::vector<float> costs_;
  std::vector<float> samples_;  // The last timing as it was taken.
  int64_t timings_ = 0;
  std::unique_ptr<ThreadChoice> threads_;  // Null if someone else decides, or nothing is costly.
};

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_SEQUENCE_H_
