#include "cc/runtime/sequence.h"

#include <algorithm>
#include <numeric>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cc/runtime/clock.h"
#include "cc/runtime/dataflow.h"
#include "cc/runtime/dense_list.h"
#include "cc/runtime/kernel.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tsl/profiler/lib/traceme.h"

namespace sluice {
namespace {

using tsl::profiler::TraceMe;

// TensorFlow's executor reports costly kernels at this level.
constexpr int kTraceLevel = 2;

// Timing a task costs about this fraction of the work done between two timings.
constexpr float kReviewShare = 0.002;
constexpr float kClockNs = 30;
// Cold caches or a first run's set-up can explain one timing below this, so it takes two.
constexpr float kBeyondDoubtNs = 2'000'000;

// Shorter rows take less time to copy than to place.
constexpr int64_t kMinPlacedElements = 256;

// Stands in for a fused step that has declined: runs its ops one by one.
class UnfusedStep final : public Step {
 public:
  UnfusedStep(const Unit& unit, FlowBinder& binder) : scope_(&binder.scope()) {
    Sequence::Layout layout;
    for (const Op* op : unit.ops) {
      const int position = units_.size();
      units_.push_back(Unit::Of({op}));
      position_[op] = position;
      for (const Link* link : units_.back().reads) {
        const auto found = position_.find(link->producer);
        if (found != position_.end()) units_.back().after.push_back(found->second);
      }
      for (const Wire* output : op->outputs) {
        if (binder.is_needed(output)) layout.kept.push_back(AsLink(output));
      }
    }
    for (const Link* link : unit.reads) {
      if (binder.is_last_use(link)) layout.owned.push_back(link);
    }
    layout.units = units_;
    sequence_ = std::make_unique<Sequence>(layout, scope_);
  }

  bool Run(Frame& frame) override { return sequence_->Run(Worker::Of(frame)); }

  void Finish(Frame& frame) override {
    sequence_->Finish(Worker::Of(frame));
    scope_.ReleaseAll(frame);
  }

 private:
  Scope scope_;
  std::vector<Unit> units_;
  absl::flat_hash_map<const Node*, int> position_;
  std::unique_ptr<Sequence> sequence_;
};

class CopyStep final : public Step {
 public:
  CopyStep(Input from, Value* to) : from_(from), to_(to) {}

  bool Run(Frame& frame) override {
    frame.Forward(from_, *to_);
    return true;
  }

 private:
  const Input from_;
  Value* const to_;
};

// Runs a step after pointing one of its outputs at the row of the list that it will be set to.
class PlacingStep final : public Step {
 public:
  PlacingStep(std::unique_ptr<Step> step, const Value& list, const Value& index, Value& item)
      : step_(std::move(step)), list_(list), index_(index), item_(item) {}

  bool Run(Frame& frame) override {
    const DenseList* dense = DenseList::In(list_);
    if (dense != nullptr && index_.rank() == 0 && list_.is_only_owner()) {
      dense->Place(index_.index(), frame, item_);
    }
    return step_->Run(frame);
  }

  void Finish(Frame& frame) override { step_->Finish(frame); }

 private:
  const std::unique_ptr<Step> step_;
  const Value& list_;
  const Value& index_;
  Value& item_;
};

// Reading no more bytes than were written lets the processor forward the store.
template <typename Bits>
class ScalarCopyStep final : public Step {
 public:
  ScalarCopyStep(Input from, Value* to) : from_(*from), to_(*to) {}

  bool Run(Frame& frame) override {
    if (__builtin_expect(from_.rank() == 0, true)) {
      to_.set_scalar(from_.scalar<Bits>());
    } else {
      frame.Share(from_, to_);
    }
    return true;
  }

 private:
  const Value& from_;
  Value& to_;
};

bool IsScalarUnit(const Unit& unit) {
  const auto is_scalar = [](const Wire* wire) { return AsLink(wire)->is_scalar_number(); };
  return absl::c_all_of(unit.ops, [&](const Op* op) {
    return op->kind == Op::kBarrier ||
           (op->kind == Op::kKernel && op->effects == 0 && absl::c_all_of(op->inputs, is_scalar) &&
            absl::c_all_of(op->outputs, is_scalar));
  });
}

// In the profiler's "name:type" form. A fused unit goes by its last op's name.
std::string TraceName(const Unit& unit) {
  return absl::StrCat(
      unit.ops.back()->def->name(), ":",
      absl::StrJoin(unit.ops, "_", [](std::string* out, const Op* op) { *out += op->op; }));
}

}  // namespace

std::unique_ptr<Step> MakeCopyStep(const Link& link, Input from, Value* to) {
  switch (link.is_scalar_number() ? to->element_bytes() : 0) {
    case 1:
      return std::make_unique<ScalarCopyStep<uint8_t>>(from, to);
    case 4:
      return std::make_unique<ScalarCopyStep<uint32_t>>(from, to);
    case 8:
      return std::make_unique<ScalarCopyStep<uint64_t>>(from, to);
    default:
      return std::make_unique<CopyStep>(from, to);
  }
}

Value* Scope::Find(const Wire* wire) const {
  // Constants are never written: no step has the last use of one.
  if (wire->constant != nullptr) return const_cast<Value*>(wire->constant);
  for (const Scope* scope = this; scope != nullptr; scope = scope->outer_) {
    const auto found = scope->by_wire_.find(wire);
    if (found != scope->by_wire_.end()) return found->second;
  }
  return nullptr;
}

Value* Scope::Define(const Wire* wire) {
  return by_wire_[wire] = &values_.emplace_back(wire->dtype);
}

void Scope::ReleaseAll(Frame& frame) {
  for (Value& value : values_) {
    frame.Release(value);
    value.pending_readers().store(0, std::memory_order_relaxed);
  }
}

class Sequence::UnitBinder final : public FlowBinder {
 public:
  UnitBinder(const Sequence& sequence, int task) : sequence_(sequence), task_(task) {
    const Unit& unit = *sequence.tasks_[task].unit;
    if (unit.ops.size() > 1) return;
    absl::flat_hash_set<const Wire*> seen;
    ForEachRead(*unit.ops[0], [&](const Link* link) {
      if (!seen.insert(link).second) repeated_.insert(link);
    });
  }

  Input input(const Wire* wire) override { return {scope().Find(wire), is_last_use(wire)}; }
  Value* output(const Wire* wire) override { return scope().Find(wire); }
  bool is_needed(const Wire* wire) const override { return sequence_.needed_.contains(wire); }
  const Scope& scope() const override { return sequence_.scope_; }
  bool is_last_use(const Wire* wire) const override {
    return sequence_.IsLastUse(task_, wire) && !repeated_.contains(wire);
  }

 private:
  const Sequence& sequence_;
  const int task_;
  absl::flat_hash_set<const Wire*> repeated_;
};

Sequence::Sequence(const Layout& layout, Scope& scope)
    : scope_(scope),
      units_(layout.units),

      tasks_(layout.units.size() + layout.handed_on.size()),
      costs_(tasks_.size(), 0),
      samples_(costs_) {
  FindLifetimes(layout);
  for (int i = 0; i < units_.size(); ++i) {
    tasks_[i].unit = &units_[i];
    tasks_[i].step = MakeStep(i);
  }
  for (int i = units_.size(); i < tasks_.size(); ++i) {
    const auto [link, to] = layout.handed_on[i - units_.size()];
    tasks_[i].step = MakeCopyStep(*link, Input(scope.Find(link), IsLastUse(i, link)), to);
  }
  if (layout.is_serial) PlaceListItems();
  for (Task& task : tasks_) {
    if (task.step != nullptr) active_.push_back(&task);
  }
  const int tensor_units = units_.size() - absl::c_count_if(units_, IsScalarUnit);
  may_be_costly_ = tensor_units >= (layout.is_loop_body ? 1 : 2);
  if (may_be_costly_ && !layout.is_loop_body) {
    threads_ = std::make_unique<ThreadChoice>([this] { return TaskGraph::ForBlock(units_); });
  }
}

Sequence::~Sequence() = default;

void Sequence::FindLifetimes(const Layout& layout) {
  needed_.insert(layout.kept.begin(), layout.kept.end());
  absl::flat_hash_set<const Wire*> owned(layout.owned.begin(), layout.owned.end());
  for (const Unit& unit : units_) {
    for (const Op* op : unit.ops) {
      for (const Wire* output : op->outputs) {
        if (scope_.Find(output) == nullptr) scope_.Define(output);
        if (!needed_.contains(output)) owned.insert(output);
      }
    }
  }
  for (const Unit& unit : units_) needed_.insert(unit.reads.begin(), unit.reads.end());
  for (const auto& [link, to] : layout.handed_on) needed_.insert(link);

  const auto use = [&](int task, const Link* link) {
    if (link->is_scalar_number() || !owned.contains(link)) return;
    const auto [found, is_new] = lifetime_of_.try_emplace(link, lifetimes_.size());
    if (is_new) lifetimes_.push_back({scope_.Find(link)});
    Lifetime& lifetime = lifetimes_[found->second];
    lifetime.last_user = task;
    ++lifetime.users;
    tasks_[task].uses.push_back(found->second);
  };
  for (int i = 0; i < units_.size(); ++i) {
    for (const Link* link : units_[i].reads) use(i, link);
    // A step may write an output that nothing reads, which then dies at once.
    if (units_[i].ops.size() > 1) continue;
    for (const Wire* output : units_[i].ops[0]->outputs) {
      if (!needed_.contains(output)) use(i, AsLink(output));
    }
  }
  for (int i = 0; i < layout.handed_on.size(); ++i) {
    use(units_.size() + i, layout.handed_on[i].first);
  }
  for (const Lifetime& lifetime : lifetimes_) {
    if (lifetime.last_user >= units_.size()) continue;
    tasks_[lifetime.last_user].dying.emplace_back(lifetime.value, true);
  }
}

bool Sequence::IsLastUse(int task, const Wire* wire) const {
  const auto found = lifetime_of_.find(wire);
  return found != lifetime_of_.end() && lifetimes_[found->second].last_user == task;
}

std::unique_ptr<Step> Sequence::MakeStep(int index) {
  const Unit& unit = units_[index];
  const Op& op = *unit.ops[0];
  if (op.kind == Op::kBarrier) return nullptr;
  UnitBinder binder(*this, index);
  if (op.kind == Op::kBranch) return MakeBranchStep(op, binder);
  if (op.kind == Op::kLoop) return MakeLoopStep(op, binder);
  if (op.kernel == nullptr) {
    return MakeCopyStep(*AsLink(op.inputs[0]), binder.input(op.inputs[0]),
                        binder.output(op.outputs[0]));
  }
  if (unit.ops.size() == 1) {
    for (StepFactory factory : StepFactoriesFor(op.op)) {
      if (std::unique_ptr<Step> step = factory(op, binder)) return step;
    }
  }
  if (unit.fusion != nullptr) {
    const std::vector<const Node*> nodes(unit.ops.begin(), unit.ops.end());
    if (std::unique_ptr<Step> step = unit.fusion->build(nodes, binder)) return step;
  }
  if (unit.ops.size() > 1) return std::make_unique<UnfusedStep>(unit, binder);
  return MakeKernelStep(op, binder);
}

void Sequence::PlaceListItems() {
  absl::flat_hash_map<const Node*, int> unit_of;
  absl::flat_hash_set<const Wire*> placed;
  for (int i = 0; i < units_.size(); ++i) {
    for (const Op* op : units_[i].ops) unit_of[op] = i;
    const Op& op = *units_[i].ops[0];
    if (op.op != "TensorListSetItem" || op.kind != Op::kKernel) continue;
    const Wire *list = op.inputs[0], *index = op.inputs[1], *item = op.inputs[2];
    const auto unit = [&](const Wire* wire) {
      const auto found = unit_of.find(wire->producer);
      return found == unit_of.end() ? -1 : found->second;
    };
    // Nothing but this op may touch the list once the row has been promised.
    const int producer = unit(item);
    if (producer < 0 || units_[producer].fusion == nullptr || unit(list) >= producer ||
        unit(index) >= producer || !IsLastUse(i, list) ||
        lifetimes_[lifetime_of_[list]].users != 1 || !item->shape_hint ||
        item->shape_hint->size() < kMinPlacedElements || !placed.insert(item).second) {
      continue;
    }
    std::unique_ptr<Step>& step = tasks_[producer].step;
    step = std::make_unique<PlacingStep>(std::move(step), *scope_.Find(list), *scope_.Find(index),
                                         *scope_.Find(item));
  }
}

bool Sequence::Recover(Task& task, Worker& worker) {
  if (worker.has_failed()) return false;
  if (task.fallback == nullptr) {
    UnitBinder binder(*this, &task - tasks_.data());
    task.fallback = task.unit->ops.size() > 1 ? std::make_unique<UnfusedStep>(*task.unit, binder)
                                              : MakeKernelStep(*task.unit->ops[0], binder);
  }
  return task.fallback->Run(worker);
}

bool Sequence::RunTraced(Task& task, Worker& worker) {
  if (task.step == nullptr) return true;
  if (!TraceMe::Active(kTraceLevel) || task.unit == nullptr || task.unit->ops[0]->def == nullptr) {
    return RunStep(task, worker);
  }
  const TraceMe trace([&] { return TraceName(*task.unit); }, kTraceLevel);
  return RunStep(task, worker);
}

bool Sequence::RunAndReview(Worker& worker) {
  has_run_ = true;
  runs_until_review_ = 0;
  const bool is_traced = TraceMe::Active(kTraceLevel);
  if (!is_traced && !may_be_costly_) {
    // Comes back now and then in case the profiler has started.
    runs_until_review_ = 1 << 16;
    return Run(worker);
  }
  if (threads_ != nullptr && threads_->is_parallel()) {
    const int64_t start = NowNs();
    if (!Dataflow::RunBlock(threads_->graph(), *this, threads_->costs(), worker)) return false;
    threads_->AfterParallelRuns(NowNs() - start, worker);
    return true;
  }
  const float previous_work = absl::c_accumulate(samples_, 0.0f);
  if (!RunTimed(worker)) return false;
  const float work = absl::c_accumulate(samples_, 1.0f);
  if (threads_ != nullptr) threads_->AfterSerialRun(costs_, worker);
  const bool is_steady = work < 2 * previous_work && previous_work < 2 * work;
  if (is_steady && !is_traced && (threads_ == nullptr || !threads_->is_parallel())) {
    runs_until_review_ = active_.size() * kClockNs / (kReviewShare * work);
  }
  return true;
}

bool Sequence::RunTimed(Worker& worker) {
  int64_t start = NowNs();
  for (Task* task : active_) {
    if (!RunTraced(*task, worker)) return false;
    for (const Input& input : task->dying) worker.Discard(input);
    const int64_t end = NowNs();
    const float sample = end - std::exchange(start, end);
    const int index = task - tasks_.data();
    const float previous = std::exchange(samples_[index], sample);
    costs_[index] = sample > kBeyondDoubtNs ? sample : std::min(sample, previous);
  }
  ++timings_;
  return true;
}

void Sequence::Finish(Worker& worker) {
  if (!std::exchange(has_run_, false)) return;
  for (Task* task : active_) {
    task->step->Finish(worker);
    if (task->fallback != nullptr) task->fallback->Finish(worker);
  }
  // The next call may have other shapes.
  runs_until_review_ = 0;
}

}  // namespace sluice
