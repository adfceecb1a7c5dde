// The steps for conditionals and loops, which run nested sequences on the caller's own frame.
#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "cc/ops/op_names.h"
#include "cc/runtime/clock.h"
#include "cc/runtime/dataflow.h"
#include "cc/runtime/kernel.h"
#include "cc/runtime/sequence.h"
#include "cc/runtime/statistics.h"
#include "tsl/platform/tstring.h"

namespace sluice {
namespace {

// Loops check for cancellation about this often.
constexpr int64_t kPollPeriodNs = 100'000;
constexpr int64_t kMaxTripsPerPoll = 1024;
// How many iterations overlap before the choice of threads is reviewed.
constexpr int64_t kMinParallelTrips = 16;
constexpr int64_t kMaxParallelTrips = 1024;

// TensorFlow's rule: a scalar is true unless it is zero or "", anything else unless it is empty.
bool IsTrueInGeneral(const Value& value, const Op& op, Worker& worker) {
  if (value.rank() != 0) return value.size() > 0;
  switch (value.dtype()) {
    case tensorflow::DT_FLOAT:
      return value.scalar<float>() != 0;
    case tensorflow::DT_DOUBLE:
      return value.scalar<double>() != 0;
    case tensorflow::DT_HALF:
    case tensorflow::DT_BFLOAT16:
      return (value.scalar<uint16_t>() & 0x7fff) != 0;
    case tensorflow::DT_INT8:
    case tensorflow::DT_INT16:
    case tensorflow::DT_INT32:
    case tensorflow::DT_INT64:
    case tensorflow::DT_UINT8:
    case tensorflow::DT_UINT16:
    case tensorflow::DT_UINT32:
    case tensorflow::DT_UINT64:
      return std::any_of(value.data(), value.data() + value.bytes(),
                         [](char byte) { return byte != 0; });
    case tensorflow::DT_STRING:
      return !value.data<tsl::tstring>()->empty();
    default:
      return worker.Fail(op.kernel->Blame(absl::InvalidArgumentError(absl::StrCat(
          tensorflow::DataType_Name(value.dtype()), " cannot be converted to a boolean"))));
  }
}

inline bool IsTrue(const Value& value, const Op& op, Worker& worker) {
  if (__builtin_expect(value.dtype() == tensorflow::DT_BOOL && value.rank() == 0, true)) {
    return value.scalar<uint8_t>() != 0;
  }
  return IsTrueInGeneral(value, op, worker);
}

// A sequence with a scope of its own.
struct Body {
  explicit Body(const Scope* outer) : scope(outer) {}

  void Finish(Worker& worker) {
    if (sequence) sequence->Finish(worker);
    scope.ReleaseAll(worker);
  }

  Scope scope;
  std::optional<Sequence> sequence;
};

// Keeps the statistics of `Derived::Execute`.
template <typename Derived>
class FlowStep : public Step {
 public:
  explicit FlowStep(const Op& op) : op_(op) {}

  bool Run(Frame& frame) final {
    Worker& worker = Worker::Of(frame);
    ++statistics_.calls;
    if (__builtin_expect(!worker.is_recording(), true)) return self().Execute(worker);
    const int64_t start = NowNs();
    const bool has_succeeded = self().Execute(worker);
    statistics_.nanoseconds += NowNs() - start;
    return has_succeeded;
  }

  void Finish(Frame& frame) final {
    if (statistics_.calls == 0) return;
    Worker& worker = Worker::Of(frame);
    if (worker.is_recording()) Record(*op_.def, statistics_);
    statistics_ = {};
    self().FinishBlocks(worker);
  }

 protected:
  const Op& op_;
  Statistics statistics_;

 private:
  Derived& self() { return static_cast<Derived&>(*this); }
};

class BranchStep final : public FlowStep<BranchStep> {
 public:
  BranchStep(const Op& op, FlowBinder& binder)
      : FlowStep(op),
        outer_(binder.scope()),
        selector_(*binder.input(op.inputs[0])),
        is_if_(FlowKindOf(op.op) == FlowKind::kIf),
        branches_(op.blocks.size()) {
    for (const Link* capture : op.captures) {
      if (binder.is_last_use(capture)) owned_.push_back(capture);
    }
  }

  bool Execute(Worker& worker) {
    size_t index = 0;
    if (is_if_) {
      if (!IsTrue(selector_, op_, worker)) {
        if (worker.has_failed()) return false;
        index = 1;
      }
    } else if (selector_.rank() == 0) {
      // A negative index becomes a large one, and so picks the default too.
      index = std::min<size_t>(selector_.scalar<uint32_t>(), branches_.size() - 1);
    } else {
      return FailOnIndex(worker);
    }
    if (__builtin_expect(branches_[index] == nullptr, false)) MakeBranch(index);
    return branches_[index]->sequence->Run(worker);
  }

  void FinishBlocks(Worker& worker) {
    for (const std::unique_ptr<Body>& branch : branches_) {
      if (branch != nullptr) branch->Finish(worker);
    }
  }

 private:
  __attribute__((noinline)) bool FailOnIndex(Worker& worker) {
    return worker.Fail(
        op_.kernel->Blame(absl::InvalidArgumentError("branch_index must be scalar")));
  }

  __attribute__((noinline)) void MakeBranch(int index) {
    const Block& block = *op_.blocks[index];
    Body& branch = *(branches_[index] = std::make_unique<Body>(&outer_));
    for (int i = 0; i < block.results.size(); ++i) {
      branch.scope.Bind(block.results[i], outer_.Find(op_.outputs[i]));
    }
    branch.sequence.emplace(
        Sequence::Layout{block.units, owned_, {block.results.begin(), block.results.end()}},
        branch.scope);
  }

  const Scope& outer_;
  const Value& selector_;
  const bool is_if_;
  std::vector<const Link*> owned_;
  std::vector<std::unique_ptr<Body>> branches_;
};

// A loop's carries with a test and a body that read them.
struct Iteration {
  Iteration(const Op& loop, const Scope* outer) : test(outer), body(&test.scope) {
    for (const Link* carry : loop.carries) carries.push_back(test.scope.Define(carry));
    const Block& block = *loop.blocks[Op::kTest];
    test.sequence.emplace(Sequence::Layout{block.units, {}, {block.results[0]}}, test.scope);
    verdict = test.scope.Find(block.results[0]);
  }

  void MakeBody(const Op& loop, const Iteration& next) {
    const Block& block = *loop.blocks[Op::kBody];
    Sequence::Layout layout{block.units, {loop.carries.begin(), loop.carries.end()}};
    for (int i = 0; i < carries.size(); ++i) {
      layout.handed_on.emplace_back(block.results[i], next.carries[i]);
    }
    layout.is_loop_body = true;
    layout.is_serial = &next == this;
    body.sequence.emplace(layout, body.scope);
  }

  // Also false if the worker has failed.
  bool Test(const Op& loop, Worker& worker) {
    return test.sequence->Run(worker) && IsTrue(*verdict, loop, worker);
  }

  void MoveCarriesTo(Iteration& other, Worker& worker) {
    for (int i = 0; i < carries.size(); ++i) worker.Move(*carries[i], *other.carries[i]);
  }

  void Finish(Worker& worker) {
    body.Finish(worker);
    test.Finish(worker);
  }

  Body test;
  Body body;
  std::vector<Value*> carries;
  const Value* verdict;
};

class LoopStep final : public FlowStep<LoopStep> {
 public:
  LoopStep(const Op& op, FlowBinder& binder)
      : FlowStep(op), prologue_(&binder.scope()), serial_(op, &prologue_.scope) {
    for (int i = 0; i < op.carries.size(); ++i) {
      inputs_.push_back(binder.input(op.inputs[i]));
      outputs_.push_back(binder.output(op.outputs[i]));
    }
    if (op.engine == nullptr) return;
    runner_ = op.engine->NewRunner();
    for (const Link* link : op.state) {
      state_.push_back(link == nullptr ? nullptr : serial_.test.scope.Find(link));
    }
  }

  bool Execute(Worker& worker) {
    for (int i = 0; i < inputs_.size(); ++i) worker.Forward(inputs_[i], *serial_.carries[i]);
    trips_ = 0;
    has_run_prologue_ = false;
    for (bool goes_on = true; goes_on;) {
      int64_t pause = INT64_MAX;
      if (runner_ != nullptr) {
        const LoopRunner::Progress progress = runner_->Offer(worker, state_, trips_);
        trips_ += progress.trips;
        statistics_.compiled_trips += progress.trips;
        pause = std::max<int64_t>(progress.pause, progress.trips == 0);
        if (progress.trips > 0 && !worker.MayContinue()) return false;
      }
      goes_on = Advance(trips_ + std::min(pause, INT64_MAX - trips_), worker);
    }
    statistics_.trips += trips_;
    if (worker.has_failed()) return false;
    if (runner_ != nullptr) runner_->End(trips_);
    for (int i = 0; i < outputs_.size(); ++i) worker.Move(*serial_.carries[i], *outputs_[i]);
    if (has_run_prologue_) prologue_.scope.ReleaseAll(worker);
    return true;
  }

  void FinishBlocks(Worker& worker) {
    serial_.Finish(worker);
    for (Iteration& lane : lanes_) lane.Finish(worker);
    prologue_.Finish(worker);
    // The next call's iterations may take far longer.
    trips_per_poll_ = trips_until_poll_ = 1;
    last_poll_ns_ = 0;
  }

 private:
  // Runs iterations up to `limit`. Returns false if the loop has ended or failed first.
  bool Advance(int64_t limit, Worker& worker) {
    while (trips_ < limit) {
      if (!serial_.Test(op_, worker)) return false;
      if (__builtin_expect(!has_run_prologue_, false) && !RunPrologue(worker)) return false;
      if (__builtin_expect(threads_.is_parallel(), false)) {
        if (!AdvanceInParallel(limit, worker)) return false;
        continue;
      }
      if (!serial_.body.sequence->Run(worker)) return false;
      ++trips_;
      if (__builtin_expect(--trips_until_poll_ == 0, false) && !Poll(worker)) return false;
    }
    return true;
  }

  __attribute__((noinline)) bool RunPrologue(Worker& worker) {
    if (!prologue_.sequence) {
      const Block& block = *op_.blocks[Op::kPrologue];
      prologue_.sequence.emplace(
          Sequence::Layout{block.units, {}, {block.results.begin(), block.results.end()}},
          prologue_.scope);
      serial_.MakeBody(op_, serial_);
    }
    has_run_prologue_ = true;
    return prologue_.sequence->Run(worker);
  }

  __attribute__((noinline)) bool Poll(Worker& worker) {
    const int64_t now = NowNs();
    const bool is_early = now - std::exchange(last_poll_ns_, now) < kPollPeriodNs;
    trips_until_poll_ = trips_per_poll_ = is_early ? std::min(4 * trips_per_poll_, kMaxTripsPerPoll)
                                                   : std::max<int64_t>(trips_per_poll_ / 4, 1);
    const Sequence& body = *serial_.body.sequence;
    if (std::exchange(timings_seen_, body.timings()) != body.timings()) {
      threads_.AfterSerialRun(body.costs(), worker);
      parallel_trips_ = kMinParallelTrips;
    }
    return worker.MayContinue();
  }

  __attribute__((noinline)) bool AdvanceInParallel(int64_t limit, Worker& worker) {
    if (lanes_.empty()) {
      const int64_t count = std::max<int64_t>(
          2, std::min<int64_t>(op_.int_attr("parallel_iterations"), worker.parallelism() + 1));
      for (int i = 0; i < count; ++i) lanes_.emplace_back(op_, &prologue_.scope);
      for (int i = 0; i < count; ++i) lanes_[i].MakeBody(op_, lanes_[(i + 1) % count]);
    }
    std::vector<Lane> lanes;
    for (Iteration& lane : lanes_) {
      lanes.push_back(
          {[this, &lane](Worker& tester) { return lane.Test(op_, tester); }, &*lane.body.sequence});
    }
    serial_.MoveCarriesTo(lanes_[0], worker);
    Dataflow::LoopResult result;
    const int64_t start = NowNs();
    if (!Dataflow::RunLoop(threads_.graph(), std::move(lanes),
                           std::min(limit - trips_, parallel_trips_), threads_.costs(), worker,
                           result)) {
      return false;
    }
    lanes_[result.trips % lanes_.size()].MoveCarriesTo(serial_, worker);
    trips_ += result.trips;
    statistics_.parallel_trips += result.trips;
    threads_.AfterParallelRuns(static_cast<float>(NowNs() - start) / result.trips, worker);
    parallel_trips_ = std::min(4 * parallel_trips_, kMaxParallelTrips);
    return !result.has_ended;
  }

  Body prologue_;
  Iteration serial_;
  std::vector<Input> inputs_;
  std::vector<Value*> outputs_;

  ThreadChoice threads_{[this] { return TaskGraph::ForLoop(op_); }};
  int64_t trips_ = 0;
  bool has_run_prologue_ = false;

  int64_t trips_until_poll_ = 1;
  int64_t trips_per_poll_ = 1;
  int64_t last_poll_ns_ = 0;

  int64_t timings_seen_ = 0;
  int64_t parallel_trips_ = kMinParallelTrips;
  std::deque<Iteration> lanes_;

  std::unique_ptr<LoopRunner> runner_;
  std::vector<Value*> state_;
};

}  // namespace

std::unique_ptr<Step> MakeBranchStep(const Op& op, FlowBinder& binder) {
  return std::make_unique<BranchStep>(op, binder);
}

std::unique_ptr<Step> MakeLoopStep(const Op& op, FlowBinder& binder) {
  return std::make_unique<LoopStep>(op, binder);
}

}  // namespace sluice
