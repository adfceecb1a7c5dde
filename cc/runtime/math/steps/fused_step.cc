#include "cc/runtime/math/steps/fused_step.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "cc/runtime/math/steps/group.h"
#include "cc/runtime/math/steps/thread_pool.h"

namespace sluice::math {
namespace {

// More scratch than this is handed back after each run, for other steps to use.
constexpr int64_t kMaxHeldScratchBytes = 64 << 10;
// After this many changes of shape in one call, preparing invariants no longer pays.
constexpr int kMaxChanges = 3;
// For the plans of a step whose shapes change.
constexpr int64_t kMaxCacheBytes = 4 << 20;

// An invariant input, as it was when the program was prepared.
struct Witness {
  explicit Witness(const Value& value) : value(value), copy(value.dtype()) {}

  bool IsUnchanged() const {
    if (copy.holds_buffer()) return value.data() == copy.data();
    return value.bytes() <= Value::kInlineBytes &&
           std::memcmp(value.data(), copy.data(), value.bytes()) == 0;
  }

  const Value& value;
  Value copy;
};

// Makes `memory` at least this large.
bool Reserve(Frame& frame, Value& memory, int64_t bytes) {
  if (bytes == 0 || (memory.holds_buffer() && memory.size() >= bytes)) return true;
  return frame.Allocate(memory, Shape{bytes}) != nullptr;
}

class FusedStep final : public Step {
 public:
  bool Bind(absl::Span<const Node* const> nodes, Binder& binder) {
    return group_.Bind(nodes, binder);
  }

  bool Run(Frame& frame) override;
  void Finish(Frame& frame) override;

 private:
  // Calls `visit(data, bytes)` on all that a plan depends on, until it returns false.
  template <class Visit>
  bool VisitKey(Visit visit) const {
    for (const Input& source : group_.sources()) {
      if (!visit(&source->shape(), sizeof(Shape))) return false;
    }
    for (const Input& parameter : group_.parameters()) {
      if (!visit(&parameter->shape(), sizeof(Shape)) ||
          !visit(parameter->data(), parameter->bytes()))
        return false;
    }
    return true;
  }

  bool Fits() const;
  void ChangePlan(Frame& frame);
  bool Prepare(Frame& frame, Spawn spawn);
  bool AllocateResults(Frame& frame);

  Plan* plan_ = nullptr;
  std::string key_;
  bool is_prepared_ = false;
  // Changes of shape in this call, or -1 before its first run.
  int changes_ = -1;
  std::deque<Witness> witnesses_;
  Value kept_{tensorflow::DT_UINT8}, scratch_{tensorflow::DT_UINT8};
  Group group_;

  Plan uncached_;
  absl::flat_hash_map<std::string, std::unique_ptr<Plan>> cache_;
  // Zero until a call has changed shapes, since a loop that runs once gains nothing from a cache.
  int64_t cache_budget_ = 0;
};

bool FusedStep::Fits() const {
  const char* seen = key_.data();
  return plan_ != nullptr && VisitKey([&](const void* data, size_t bytes) {
           return std::memcmp(std::exchange(seen, seen + bytes), data, bytes) == 0;
         });
}

void FusedStep::ChangePlan(Frame& frame) {
  if (changes_ >= 0 && changes_ < kMaxChanges) ++changes_;
  const bool prepares = changes_ < kMaxChanges;
  is_prepared_ = false;
  key_.clear();
  VisitKey([&](const void* data, size_t bytes) {
    key_.append(static_cast<const char*>(data), bytes);
    return true;
  });
  key_ += prepares;
  if (const auto found = cache_.find(key_); found != cache_.end()) {
    plan_ = found->second.get();
    return;
  }
  const bool is_cached = cache_budget_ > 0;
  plan_ = is_cached ? (cache_[key_] = std::make_unique<Plan>()).get() : &uncached_;
  group_.MakePlan(PoolSize(frame), prepares, *plan_);
  if (is_cached) cache_budget_ -= key_.size() + plan_->program.footprint();
}

bool FusedStep::Prepare(Frame& frame, Spawn spawn) {
  const auto holds = [](const Witness& witness) { return witness.IsUnchanged(); };
  if (is_prepared_ &&
      (plan_->prepared.empty() || std::all_of(witnesses_.begin(), witnesses_.end(), holds)))
    return true;
  is_prepared_ = false;
  if (!Reserve(frame, kept_, plan_->program.kept_bytes())) return false;
  plan_->program.BindKept(kept_.data());
  witnesses_.clear();
  for (const Value* value : plan_->prepared)
    frame.Share(*value, witnesses_.emplace_back(*value).copy);
  return is_prepared_ = plan_->program.Prepare(spawn);
}

bool FusedStep::AllocateResults(Frame& frame) {
  for (const Plan::Result& result : plan_->results) {
    if (result.twin != nullptr) continue;
    char* data = result.donor != nullptr ? frame.TakeOver(*result.donor, *result.value) : nullptr;
    if (data != nullptr) {
      Frame::Reshape(*result.value, result.shape);
    } else if (data = frame.Allocate(*result.value, result.shape); data == nullptr) {
      // Nothing has been written yet, so the inputs can have their memory back.
      for (const Plan::Result* done = plan_->results.data(); done != &result; ++done) {
        if (done->donor == nullptr || done->value->data() != (*done->donor)->data()) continue;
        Frame::Reshape(*done->value, (*done->donor)->shape());
        frame.Move(*done->value, const_cast<Value&>(**done->donor));
      }
      return false;
    }
    plan_->program.Bind(result.external, data);
  }
  return true;
}

bool FusedStep::Run(Frame& frame) {
  if (!Fits()) ChangePlan(frame);
  changes_ = std::max(changes_, 0);
  Program& program = plan_->program;
  if (plan_->is_declined || !Reserve(frame, scratch_, program.scratch_bytes())) return false;
  program.BindScratch(scratch_.data());
  int external = 0;
  for (const Input& source : group_.sources()) program.Bind(external++, source->data());

  const auto spawn = [&frame](std::function<void()> work) { RunInPool(frame, std::move(work)); };
  const bool is_done = Prepare(frame, spawn) && AllocateResults(frame) && program.Run(spawn);
  if (program.scratch_bytes() > kMaxHeldScratchBytes) frame.Release(scratch_);
  if (!is_done || !plan_->has_twins) return is_done;
  for (const Plan::Result& result : plan_->results) {
    if (result.twin != nullptr) frame.View(*result.twin, 0, result.shape, *result.value);
  }
  return true;
}

void FusedStep::Finish(Frame& frame) {
  is_prepared_ = false;
  witnesses_.clear();
  frame.Release(kept_);
  frame.Release(scratch_);
  if (changes_ > 0 && cache_.empty()) cache_budget_ = kMaxCacheBytes;
  // Every call must start with the same plan, or its rounding could differ.
  if (changes_ == kMaxChanges) plan_ = nullptr;
  changes_ = -1;
}

}  // namespace

std::unique_ptr<Step> MakeFusedStep(absl::Span<const Node* const> nodes, Binder& binder) {
  auto step = std::make_unique<FusedStep>();
  return step->Bind(nodes, binder) ? std::move(step) : nullptr;
}

}  // namespace sluice::math
