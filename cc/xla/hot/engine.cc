// Moves hot loops from the step list to compiled code, where that measures faster.
//
// A loop that has run for a while is compiled in the background for the shapes that it spends its
// time on. Compiled code then takes stretches of iterations, between which the step list checks for
// cancellation. It never raises: after a stretch that goes wrong, the step list runs the same
// iterations from the same state and meets the real error.
#include "cc/runtime/clock.h"
#include "cc/runtime/dense_list.h"
#include "cc/runtime/loop_engine.h"
#include "cc/runtime/math/team.h"
#include "cc/runtime/statistics.h"
#include "cc/xla/hot/background.h"
#include "cc/xla/hot/compiled_loop.h"
#include "cc/xla/hot/contest.h"
#include "cc/xla/hot/control.h"
#include "cc/xla/hot/exact_ops.h"
#include "tensorflow/core/util/determinism.h"

namespace sluice::jit {
namespace {

constexpr int64_t kMillisecond = 1'000'000;
// About what a compilation costs: a loop, and then one set of shapes, must have run this long.
constexpr int64_t kHotLoopNs = 50 * kMillisecond;
constexpr int64_t kHotShapesNs = 20 * kMillisecond;
// Iterations this costly are spent in kernels, where XLA seldom gains. So are those that several
// threads share, which a compilation also slows down by taking a core. They must run for longer.
constexpr int64_t kCostlyTripNs = 20'000;
constexpr int64_t kSharedTripNs = 1'000;
constexpr int64_t kHotCostlyLoopNs = 10'000 * kMillisecond;
// A pause ends the overlap of independent iterations, so pauses are at least this far apart.
constexpr int64_t kMinTripsBetweenOffers = 256;
// How long either engine runs between decisions.
constexpr int64_t kStretchNs = 5 * kMillisecond;
constexpr int64_t kMaxStretchNs = 250 * kMillisecond;
// Converting the state may take one part in this many of the time.
constexpr int64_t kOverheadShare = 50;
// Calls that are too short to pay for a launch are not even timed, but for one in so many.
constexpr int64_t kShortCallNs = 15'000;
constexpr int kUntimedCalls = 256;
// Bounds the compilations of one loop, and the shapes that are watched for becoming hot.
constexpr int kMaxCompilations = 8;
constexpr int kMaxWatchedShapes = 64;
// Compiled code works on copies of the state. Beyond this they cost more than it can gain.
constexpr int64_t kMaxCopiedBytes = 16 << 20;
// Larger tensors need XLA's matrix libraries and threads.
constexpr int64_t kMaxOneFunctionBytes = 1 << 20;

std::atomic<bool> compiles_at_once{false};

// One set of shapes and compile-time constants.
struct Specialization {
  int64_t step_list_ns = 0, step_list_trips = 0;
  bool is_requested = false;
  // Candidate i of the contest is compiled[i - 1].
  std::vector<std::shared_ptr<CompiledLoop>> compiled;
  std::optional<Contest> contest;
};

struct HotLoop {
  tf::NodeDef node;
  std::vector<LoopRole> roles;
  std::atomic<int64_t> step_list_ns{0};
  // The state is not looked at again until the step list has run this long.
  std::atomic<int64_t> next_look_ns{kHotLoopNs};
  std::atomic<bool> is_retired{false};

  absl::Mutex mutex;
  bool is_requested = false;
  std::shared_ptr<const Standalone> standalone;
  std::map<std::string, std::shared_ptr<Specialization>> specializations;
  int compilations = 0;
  // By input: the capacity given to a list that grows.
  std::map<int, int64_t> capacities;
  // The latest reason that was found not to compile the loop.
  std::optional<std::string> obstacle;
};

void NoteObstacle(HotLoop& loop, const absl::Status& status) {
  if (status.ok()) return;
  const absl::MutexLock lock(loop.mutex);
  loop.obstacle = status.message().substr(0, status.message().find('\n'));
}

// For `explain`: why the loop is on the step list, if it is.
std::string WhyNotCompiled(HotLoop& loop, const tf::FunctionLibraryDefinition& library) {
  if (tf::OpDeterminismRequired()) return "op determinism is enabled";
  const absl::MutexLock lock(loop.mutex);
  if (!loop.obstacle) loop.obstacle = FindObstacle(loop.node, library);
  if (!loop.obstacle->empty()) return *loop.obstacle;
  if (loop.compilations >= kMaxCompilations) return "its shapes keep changing";
  for (const auto& [key, specialization] : loop.specializations) {
    if (specialization->contest) return "compiled code has not measured faster";
  }
  return loop.compilations > 0 ? "it is being compiled"
                               : "it has not run long enough to repay that";
}

// The job does not keep the loop alive, so it is skipped if the function has been dropped.
void Schedule(const std::shared_ptr<HotLoop>& loop, std::function<void(HotLoop&)> job) {
  if (compiles_at_once) return job(*loop);
  RunInBackground([weak = std::weak_ptr(loop), job = std::move(job)] {
    if (const std::shared_ptr<HotLoop> loop = weak.lock()) job(*loop);
  });
}

int64_t BytesOf(const HostValue& value) {
  const xla::Shape& data = value.shape.IsTuple() ? value.shape.tuple_shapes(0) : value.shape;
  return data.IsArray() ? xla::ShapeUtil::ByteSizeOf(data) : 0;
}

const DenseList* DenseListIn(const sluice::Value& value) {
  return value.rank() == 0 ? DenseList::In(value) : nullptr;
}

void Specialize(HotLoop& loop, const Standalone& standalone, Specialization& specialization,
                const std::vector<HostValue>& state) {
  for (auto style : {CompiledLoop::kOneFunction, CompiledLoop::kKernels}) {
    const bool is_large = absl::c_any_of(state, [](const HostValue& value) {
      return value.kind != HostValue::kList && BytesOf(value) > kMaxOneFunctionBytes;
    });
    if (style == CompiledLoop::kOneFunction && is_large) continue;
    const auto result = CompiledLoop::Compile(standalone, state, style);
    VLOG(1) << "Compiling the hot loop " << loop.node.name() << ": " << result.status();
    NoteObstacle(loop, result.status());
    if (!result.ok()) continue;
    const absl::MutexLock lock(loop.mutex);
    (*result)->set_ns_per_trip((specialization.step_list_ns + 1.0) /
                               (specialization.step_list_trips + 1));
    specialization.compiled.push_back(*result);
    specialization.contest.emplace(specialization.compiled.size() + 1);
    if (compiles_at_once) return;
  }
}

class Runner : public LoopRunner {
 public:
  explicit Runner(std::shared_ptr<HotLoop> loop) : loop_(std::move(loop)) {}

  Progress Offer(Frame& frame, absl::Span<sluice::Value* const> state, int64_t trips) override {
    if (trips == 0 && IsRecording()) {
      Statistics statistics;
      statistics.not_compiled = WhyNotCompiled(
          *loop_, *frame.context()->function_library()->GetFunctionLibraryDefinition());
      Record(loop_->node, statistics);
    }
    if (loop_->is_retired.load(std::memory_order_relaxed)) return {};
    if (trips == 0) {
      // The last call may have ended in an error.
      since_ns_ = 0;
      if (untimed_calls_ > 0) {
        --untimed_calls_;
        return {0, Pause()};
      }
      call_start_ns_ = NowNs();
      has_run_compiled_ = false;
    }
    Account(trips);
    Progress progress{0, Pause()};
    if (IsTimeToLook()) Look(frame, state, trips, progress);
    has_run_compiled_ |= progress.trips > 0;
    since_ns_ = NowNs();
    since_trips_ = trips + progress.trips;
    return progress;
  }

  void End(int64_t trips) override {
    if (since_ns_ == 0) return;
    Account(trips);
    // A call that compiled code has made short is no reason to stop offering it the next ones.
    if (NowNs() - call_start_ns_ < kShortCallNs && !has_run_compiled_ && !compiles_at_once) {
      untimed_calls_ = kUntimedCalls;
    }
  }

 private:
  int64_t Pause() const {
    return std::max<int64_t>(kMinTripsBetweenOffers, kStretchNs / ns_per_trip_);
  }

  bool IsTimeToLook() const {
    const int64_t ns = loop_->step_list_ns;
    const bool is_costly = ns_per_trip_ >= kCostlyTripNs || has_used_team_;
    return compiles_at_once ||
           (ns >= loop_->next_look_ns && (!is_costly || ns >= kHotCostlyLoopNs));
  }

  // Books the step list's work since the last offer.
  void Account(int64_t trips_so_far) {
    const std::shared_ptr<Specialization> running = std::move(running_);
    const int64_t since_ns = std::exchange(since_ns_, 0), trips = trips_so_far - since_trips_;
    if (since_ns == 0 || trips == 0) return;
    const int64_t ns = NowNs() - since_ns;
    ns_per_trip_ = std::max(1.0, 1.0 * ns / trips);
    // A cheap loop may find the helper of a step that came before it.
    has_used_team_ |= ns_per_trip_ >= kSharedTripNs && math::IsTeamWaiting();
    loop_->step_list_ns += ns;
    if (running == nullptr) return;
    const absl::MutexLock lock(loop_->mutex);
    running->step_list_ns += ns;
    running->step_list_trips += trips;
    if (running->contest) running->contest->Report(Contest::kStepList, ns, trips);
  }

  void Look(Frame& frame, absl::Span<sluice::Value* const> state, int64_t trips,
            Progress& progress) {
    // Which engine runs depends on timing, and they round differently.
    if (tf::OpDeterminismRequired()) return;
    const std::shared_ptr<const Standalone> standalone = GetStandalone(frame.context());
    if (standalone == nullptr) return;
    const int64_t start_ns = NowNs();
    const absl::StatusOr<bool> is_wanted = TryCompiled(standalone, frame, state, trips, progress);
    NoteObstacle(*loop_, is_wanted.status());
    if (is_wanted.value_or(false)) return;
    loop_->next_look_ns = loop_->step_list_ns + (NowNs() - start_ns) * kOverheadShare;
  }

  std::shared_ptr<const Standalone> GetStandalone(tf::OpKernelContext* context) {
    {
      const absl::MutexLock lock(loop_->mutex);
      if (std::exchange(loop_->is_requested, true)) return loop_->standalone;
    }
    const tf::FunctionLibraryDefinition& library =
        *context->function_library()->GetFunctionLibraryDefinition();
    loop_->is_retired = !FindObstacle(loop_->node, library).empty();
    if (loop_->is_retired) return nullptr;
    const int threads = context->device()->tensorflow_cpu_worker_threads()->num_threads;
    Schedule(loop_, [functions = FunctionsOf(loop_->node, library), threads](HotLoop& loop) {
      const auto standalone = Standalone::Create(loop.node, functions, threads);
      NoteObstacle(loop, standalone.status());
      const absl::MutexLock lock(loop.mutex);
      loop.standalone = standalone.value_or(nullptr);
      loop.is_retired = !standalone.ok();
    });
    const absl::MutexLock lock(loop_->mutex);
    return loop_->standalone;
  }

  // Whether the next offer should be looked at too.
  absl::StatusOr<bool> TryCompiled(const std::shared_ptr<const Standalone>& standalone,
                                   Frame& frame, absl::Span<sluice::Value* const> state,
                                   int64_t trips, Progress& progress) {
    const int64_t start_ns = NowNs();
    std::vector<tf::Tensor> inputs(state.size());
    std::vector<HostValue> packed(state.size(), {HostValue::kAbsent});
    for (int i = 0; i < state.size(); ++i) {
      if (state[i] == nullptr) continue;
      if (const DenseList* list = standalone->grows_lists ? nullptr : DenseListIn(*state[i])) {
        const std::optional<tf::Tensor> rows = list->ToPadded(kMaxCopiedBytes, frame);
        if (rows) {
          TF_ASSIGN_OR_RETURN(packed[i], PackRows(*rows));
          continue;
        }
        if (!list->is_blank()) return absl::ResourceExhaustedError("The state is too large");
      }
      if (!frame.Export(*state[i], inputs[i])) return false;
    }
    TF_ASSIGN_OR_RETURN(const int64_t room, Pack(*standalone, inputs, packed));
    if (trips == 0 && absl::c_any_of(packed, [](const HostValue& value) {
          return value.kind == HostValue::kList && value.buffers.empty();
        })) {
      // One iteration will tell the shapes of the lists' elements.
      progress.pause = 1;
      return true;
    }
    TF_ASSIGN_OR_RETURN(LockedVariables variables,
                        LockedVariables::Acquire(*standalone, frame.context(), inputs, packed));
    const std::shared_ptr<Specialization> specialization = Find(standalone, packed);
    if (specialization == nullptr) return false;

    int candidate = Contest::kStepList;
    std::shared_ptr<CompiledLoop> compiled;
    {
      const absl::MutexLock lock(loop_->mutex);
      std::optional<Contest>& contest = specialization->contest;
      if (contest) candidate = compiles_at_once ? 1 : contest->Next(start_ns);
      if (candidate == Contest::kStepList) {
        running_ = specialization;
        return contest ? !contest->is_decided()
                       : !specialization->is_requested && IsCheap(start_ns);
      }
      compiled = specialization->compiled[candidate - 1];
    }
    const int64_t budget_ns = std::clamp(overhead_ns_ * kOverheadShare, kStretchNs, kMaxStretchNs);
    const int64_t run_start_ns = NowNs();
    const CompiledLoop::Stretch stretch =
        compiled->Run(std::move(packed), budget_ns, room, frame.context());
    const int64_t run_ns = NowNs() - run_start_ns;
    if (stretch.trips > 0) {
      TF_RETURN_IF_ERROR(Store(*standalone, stretch.results, inputs, frame, state));
      variables.Assign(stretch.results);
    }
    // The step list sees the loop end, or replays what went wrong.
    progress = {stretch.trips, stretch.trips == stretch.attempted ? 0
                               : stretch.results.empty()          ? stretch.attempted
                                                                  : 1};
    const int64_t total_ns = NowNs() - start_ns;
    overhead_ns_ = total_ns - run_ns;
    if (stretch.trips > 0 || stretch.results.empty()) {
      const absl::MutexLock lock(loop_->mutex);
      specialization->contest->Report(candidate, total_ns, stretch.trips);
    }
    return true;
  }

  static bool IsCheap(int64_t start_ns) {
    return (NowNs() - start_ns) * kOverheadShare < kStretchNs;
  }

  // Packs the rest but for the variables. Returns how many iterations the growing lists have room
  // for.
  absl::StatusOr<int64_t> Pack(const Standalone& standalone, absl::Span<const tf::Tensor> inputs,
                               std::vector<HostValue>& packed) {
    int64_t room = INT64_MAX, bytes_left = kMaxCopiedBytes;
    for (int i = 0; i < inputs.size(); ++i) {
      if (loop_->roles[i] == LoopRole::kDead || inputs[i].dtype() == tf::DT_RESOURCE) continue;
      const bool is_carry = loop_->roles[i] == LoopRole::kCarry;
      const tf::TensorList* list = AsList(inputs[i]);
      HostValue spare;
      const bool grows =
          list != nullptr && is_carry && standalone.grows_lists && list->max_num_elements < 0;
      if (grows) {
        const int64_t length = list->tensors().size();
        const absl::MutexLock lock(loop_->mutex);
        int64_t& capacity = loop_->capacities[i];
        if (capacity <= length)
          capacity = absl::bit_ceil<uint64_t>(std::max<int64_t>(64, length + length / 2));
        spare.shape = xla::ShapeUtil::MakeShape(xla::S32, {capacity});
        room = std::min(room, capacity - length);
      }
      if (packed[i].kind == HostValue::kAbsent) {
        TF_ASSIGN_OR_RETURN(
            packed[i], PackInput(standalone, i, inputs[i], grows ? &spare : nullptr, bytes_left));
      }
      if (is_carry || list != nullptr) bytes_left -= BytesOf(packed[i]);
      if (bytes_left < 0) return absl::ResourceExhaustedError("The state is too large");
    }
    return room;
  }

  // Has the specialization compiled if it is hot. Null if no more can be.
  std::shared_ptr<Specialization> Find(const std::shared_ptr<const Standalone>& standalone,
                                       const std::vector<HostValue>& packed) {
    const std::string key = KeyOf(*standalone, packed);
    absl::ReleasableMutexLock lock(loop_->mutex);
    auto& all = loop_->specializations;
    const bool may_compile = loop_->compilations < kMaxCompilations;
    if (all.count(key) == 0) {
      if (!may_compile) return nullptr;
      for (auto it = all.begin(); all.size() >= kMaxWatchedShapes && it != all.end();) {
        it = it->second->is_requested ? std::next(it) : all.erase(it);
      }
      all[key] = std::make_shared<Specialization>();
    }
    const std::shared_ptr<Specialization> found = all[key];
    const bool is_hot = found->step_list_ns >= kHotShapesNs || compiles_at_once;
    if (found->is_requested || !is_hot || !may_compile) return found;
    found->is_requested = true;
    ++loop_->compilations;
    lock.Release();
    Schedule(loop_, [standalone, found, state = ForCompilation(*standalone, packed)](
                        HotLoop& loop) { Specialize(loop, *standalone, *found, state); });
    return found;
  }

  absl::Status Store(const Standalone& standalone, absl::Span<const HostValue> results,
                     std::vector<tf::Tensor>& inputs, Frame& frame,
                     absl::Span<sluice::Value* const> state) {
    std::deque<sluice::Value> carries;
    for (int i = 0; i < state.size(); ++i) {
      if (loop_->roles[i] != LoopRole::kCarry) continue;
      sluice::Value& carry = carries.emplace_back(state[i]->dtype());
      const DenseList* dense = DenseListIn(*state[i]);
      if (const tf::Tensor* rows = dense != nullptr ? FullRows(results[i]) : nullptr) {
        sluice::Value stacked(rows->dtype());
        frame.Import(*rows, stacked);
        if (DenseList::Unstack(stacked, dense->element_shape(), frame, carry)) continue;
      }
      if (dense != nullptr && !frame.Export(*state[i], inputs[i])) {
        return absl::ResourceExhaustedError("No memory for a list");
      }
      TF_ASSIGN_OR_RETURN(const tf::Tensor tensor, UnpackOutput(standalone, i, results[i], inputs));
      frame.Import(tensor, carry);
    }
    for (int i = 0; i < state.size(); ++i) {
      if (loop_->roles[i] != LoopRole::kCarry) continue;
      frame.Move(carries.front(), *state[i]);
      carries.pop_front();
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<HotLoop> loop_;
  // When, and after how many iterations, the step list last took over. Zero if it is not timed.
  int64_t since_ns_ = 0, since_trips_ = 0;
  int64_t call_start_ns_ = 0;
  int untimed_calls_ = 0;
  double ns_per_trip_ = kCostlyTripNs;
  bool has_run_compiled_ = false;  // In this call.
  bool has_used_team_ = false;
  int64_t overhead_ns_ = 0;
  // What the step list is running, if that is known.
  std::shared_ptr<Specialization> running_;
};

class Engine : public LoopEngine {
 public:
  Engine(const tf::NodeDef& node, absl::Span<const LoopRole> roles) {
    loop_->node = node;
    loop_->roles.assign(roles.begin(), roles.end());
  }

  std::unique_ptr<LoopRunner> NewRunner() override { return std::make_unique<Runner>(loop_); }

 private:
  const std::shared_ptr<HotLoop> loop_ = std::make_shared<HotLoop>();
};

[[maybe_unused]] const LoopEngineFactory registered_factory =
    loop_engine_factory = [](const tf::NodeDef& loop, absl::Span<const LoopRole> roles,
                             tf::OpKernelContext*) -> std::unique_ptr<LoopEngine> {
  return std::make_unique<Engine>(loop, roles);
};

}  // namespace

void SetCompileAtOnce(bool at_once) { compiles_at_once = at_once; }

}  // namespace sluice::jit
