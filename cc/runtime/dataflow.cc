#include "cc/runtime/dataflow.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <queue>
#include <thread>
#include <tuple>

#include "absl/algorithm/container.h"
#include "cc/runtime/clock.h"
#include "tsl/platform/cpu_info.h"
#include "xla/tsl/platform/env.h"
#include "xla/tsl/platform/threadpool.h"

namespace sluice {
namespace {

// Tasks below this are run by whoever finds them, ahead of the others.
constexpr float kCostlyTaskNs = 4'000;
// What waking a thread and moving data to its cache must be weighed against.
constexpr float kMinBlockSavingNs = 30'000;
constexpr float kMinIterationSavingNs = 2'500;
// A fused step spreads itself over the cores, and each lane needs its own copy of its caches.
constexpr float kCostlyFusedTaskNs = 25'000;
constexpr float kMinSavedShare = 0.2;
constexpr float kTaskOverheadNs = 150;
// Threads are given up once they take longer than one thread on average. One slow run, as when a
// helper wakes late, is not enough.
constexpr float kAssumedParallelShare = 0.7;
constexpr float kNewestRunWeight = 0.25;
// How long a thread with nothing to do stays awake.
constexpr int64_t kSpinNs = 50'000;
// The most serial runs that pass before threads are tried again.
constexpr int kMaxDelay = 256;
constexpr int kMaxWaitingRequests = 64;

// Refuses while enough requests are waiting. A pool whose queue is full would run `help` on this
// thread, which holds the lock that it needs.
bool AskForHelper(std::function<void()> help) {
  static auto& pool = *new tsl::thread::ThreadPool(tsl::Env::Default(), "sluice_helper",
                                                   std::max(1, tsl::port::MaxParallelism() - 1));
  static std::atomic<int> waiting{0};
  if (waiting.load() >= kMaxWaitingRequests) return false;
  ++waiting;
  pool.Schedule([help = std::move(help)] {
    --waiting;
    help();
  });
  return true;
}

void Resize(TaskGraph& graph, int size) {
  graph.next.resize(size);
  graph.next_iteration.resize(size);
  graph.is_fused.resize(size);
  graph.waits.resize(size);
  graph.waits_on_previous.resize(size);
}

void Order(TaskGraph& graph, int earlier, int later) {
  graph.next[earlier].push_back(later);
  ++graph.waits[later];
}

void OrderAcrossIterations(TaskGraph& graph, int earlier, int later) {
  graph.next_iteration[earlier].push_back(later);
  ++graph.waits_on_previous[later];
}

// The time that one more run takes with any number of threads.
float CriticalPath(const TaskGraph& graph, const std::vector<float>& costs) {
  const int iterations = graph.test < 0 ? 1 : 4;
  std::vector<float> start(graph.size(), 0), next_start(graph.size(), 0);
  float end = 0, previous_end = 0;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    previous_end = end;
    for (int i = 0; i < graph.size(); ++i) {
      // The test is the last node but runs first.
      const int node = graph.test < 0 ? i : (i + graph.test) % graph.size();
      const float finish = start[node] + (node < costs.size() ? costs[node] : 0);
      for (int later : graph.next[node]) start[later] = std::max(start[later], finish);
      for (int later : graph.next_iteration[node]) {
        next_start[later] = std::max(next_start[later], finish);
      }
      end = std::max(end, finish);
    }
    start = next_start;
  }
  return end - previous_end;
}

}  // namespace

TaskGraph TaskGraph::ForBlock(absl::Span<const Unit> units) {
  TaskGraph graph;
  Resize(graph, graph.first_hand_on = graph.tasks = units.size());
  for (int i = 0; i < units.size(); ++i) {
    graph.is_fused[i] = units[i].fusion != nullptr;
    for (int earlier : units[i].after) Order(graph, earlier, i);
  }
  return graph;
}

TaskGraph TaskGraph::ForLoop(const Op& loop) {
  const Block& test = *loop.blocks[Op::kTest];
  const Block& body = *loop.blocks[Op::kBody];
  TaskGraph graph = ForBlock(body.units);
  graph.tasks += loop.carries.size();
  const int barrier = graph.tasks;
  graph.test = barrier + 1;
  Resize(graph, graph.test + 1);
  for (int node = 0; node < graph.test; ++node) Order(graph, graph.test, node);
  OrderAcrossIterations(graph, graph.test, graph.test);

  absl::flat_hash_map<const Wire*, int> by_carry, by_result;
  for (int i = 0; i < loop.carries.size(); ++i) {
    by_carry[loop.carries[i]] = by_result[body.results[i]] = graph.first_hand_on + i;
  }
  const auto read = [&](const Wire* wire, int node) {
    const auto found = by_carry.find(wire);
    if (found != by_carry.end()) OrderAcrossIterations(graph, found->second, node);
  };
  const bool overlaps = loop.int_attr("parallel_iterations") != 1;
  const auto add = [&](const Unit& unit, int node) {
    for (const Link* link : unit.reads) read(link, node);
    if ((unit.effects & kDraws) != 0) OrderAcrossIterations(graph, node, node);
    if (!overlaps || ((loop.effects & kWrites) != 0 && (unit.effects & ~kDraws) != 0)) {
      Order(graph, node, barrier);
      OrderAcrossIterations(graph, barrier, node);
    }
  };
  for (const Unit& unit : test.units) add(unit, graph.test);
  read(test.results[0], graph.test);
  for (int node = 0; node < body.units.size(); ++node) {
    add(body.units[node], node);
    for (const Op* op : body.units[node].ops) {
      for (const Wire* output : op->outputs) {
        const auto found = by_result.find(output);
        if (found != by_result.end()) Order(graph, node, found->second);
      }
    }
  }
  return graph;
}

bool ThreadChoice::PromisesGain(Worker& worker) {
  if (absl::c_all_of(costs_, [](float cost) { return cost < kCostlyTaskNs; })) return false;
  if (!graph_) graph_ = make_graph_();
  float work = 0, shareable = 0;
  for (int i = 0; i < costs_.size(); ++i) {
    work += costs_[i];
    if (costs_[i] >= (graph_->is_fused[i] ? kCostlyFusedTaskNs : kCostlyTaskNs))
      shareable += costs_[i];
  }
  if (shareable == 0) return false;
  const float best =
      std::max(CriticalPath(*graph_, costs_), work - shareable + shareable / worker.parallelism());
  const float saving = work - best - graph_->size() * kTaskOverheadNs;
  return saving > kMinSavedShare * work &&
         saving > (graph_->test < 0 ? kMinBlockSavingNs : kMinIterationSavingNs);
}

void ThreadChoice::AfterSerialRun(const std::vector<float>& costs, Worker& worker) {
  if (serial_runs_due_ > 0 && --serial_runs_due_ > 0) return;
  costs_ = costs;
  serial_ns_ = absl::c_accumulate(costs, 0.0f);
  parallel_ns_ = kAssumedParallelShare * serial_ns_;
  is_parallel_ = PromisesGain(worker);
}

void ThreadChoice::AfterParallelRuns(float nanoseconds_each, Worker& worker) {
  parallel_ns_ += kNewestRunWeight * (std::min(nanoseconds_each, 1.5f * serial_ns_) - parallel_ns_);
  if (parallel_ns_ < serial_ns_) {
    is_parallel_ = PromisesGain(worker);
    if (nanoseconds_each < kAssumedParallelShare * serial_ns_) next_delay_ = 0;
    return;
  }
  is_parallel_ = false;
  serial_runs_due_ = next_delay_;
  next_delay_ = std::min(4 * next_delay_ + 4, kMaxDelay);
}

// Helpers share ownership because one may start after the run is over. It then touches nothing
// but `mutex_` and `is_over_`.
class Dataflow::Run : public std::enable_shared_from_this<Run> {
 public:
  Run(const TaskGraph& graph, std::vector<Lane> lanes, int64_t max_trips, std::vector<float>& costs,
      Worker& caller)
      : graph_(graph),
        lanes_(std::move(lanes)),
        costs_(costs),
        context_(caller.context()),
        threads_(caller.parallelism()),
        max_trips_(max_trips),
        iterations_(lanes_.size() + 1) {}

  bool RunToEnd(Worker& caller, LoopResult& result) {
    std::unique_lock lock(mutex_);
    Open(0);
    Start(0);
    if (graph_.test >= 0) {
      Complete(0, graph_.test);
    } else {
      for (int node = 0; node < graph_.size(); ++node) {
        if (graph_.waits[node] == 0) MakeReady(0, node);
      }
    }
    Work(caller, lock);
    result = result_;
    return error_.ok() || caller.Fail(error_);
  }

 private:
  struct Iteration {
    std::vector<int> waits;
    std::vector<int> users;  // For each lifetime of the body, those that have not finished.
    int unfinished = 0;
  };

  // Cheap tasks come first since they may uncover costly ones; then the oldest.
  using Ready = std::tuple<bool /*is_costly*/, int64_t /*iteration*/, int /*node*/>;

  Iteration& At(int64_t iteration) { return iterations_[iteration % iterations_.size()]; }
  Lane& LaneOf(int64_t iteration) { return lanes_[iteration % lanes_.size()]; }

  void Open(int64_t iteration) {
    Iteration& state = At(iteration);
    state.waits = graph_.waits;
    state.unfinished = graph_.size();
    newest_ = iteration;
    if (iteration == 0) return;
    for (int node = 0; node < graph_.size(); ++node) {
      state.waits[node] += graph_.waits_on_previous[node];
    }
    // Nothing may enter the lane until its last occupant has left.
    const int64_t occupant = iteration - lanes_.size();
    if (occupant >= 0 && At(occupant).unfinished > 0) {
      ForEachEntrant(iteration, [&](int64_t owner, int node) { ++At(owner).waits[node]; });
    }
  }

  template <typename Visit>
  void ForEachEntrant(int64_t iteration, Visit visit) {
    for (int node = graph_.first_hand_on; node < graph_.tasks; ++node) visit(iteration - 1, node);
    visit(iteration, graph_.test);
  }

  // Commits to running the iteration's body.
  void Start(int64_t iteration) {
    Sequence& body = *LaneOf(iteration).body;
    body.has_run_ = true;
    std::vector<int>& users = At(iteration).users;
    users.clear();
    for (const Sequence::Lifetime& lifetime : body.lifetimes_) {
      users.push_back(lifetime.users);
      if (lifetime.users > 1) lifetime.value->pending_readers().fetch_add(lifetime.users - 1);
    }
    if (graph_.test < 0) return;
    Open(iteration + 1);
    result_.trips = iteration + 1;
  }

  void MakeReady(int64_t iteration, int node) {
    if (node == graph_.test && iteration >= max_trips_) return;
    ready_.emplace(node < graph_.tasks && costs_[node] >= kCostlyTaskNs, iteration, node);
  }

  void Notify(int64_t iteration, int node) {
    if (--At(iteration).waits[node] == 0) MakeReady(iteration, node);
  }

  void Complete(int64_t iteration, int node) {
    for (int later : graph_.next[node]) Notify(iteration, later);
    for (int later : graph_.next_iteration[node]) Notify(iteration + 1, later);
    const int64_t successor = iteration + lanes_.size();
    if (--At(iteration).unfinished == 0 && successor <= newest_) {
      ForEachEntrant(successor, [&](int64_t owner, int entrant) { Notify(owner, entrant); });
    }
  }

  void ReleaseInputs(int64_t iteration, int node, Worker& worker) {
    Sequence& body = *LaneOf(iteration).body;
    for (int index : body.tasks_[node].uses) {
      const Sequence::Lifetime& lifetime = body.lifetimes_[index];
      if (lifetime.last_user != node) lifetime.value->pending_readers().fetch_sub(1);
      if (--At(iteration).users[index] == 0) worker.Discard(Input(lifetime.value, true));
    }
  }

  void FindHelp() {
    if (idle_ > 0) {
      ++news_;
      has_news_.notify_one();
    } else if (helpers_ + 1 < threads_) {
      helpers_ += AskForHelper([run = shared_from_this()] { run->Help(); });
    }
  }

  void Help() {
    Worker worker;
    std::unique_lock lock(mutex_);
    if (is_over_) return;
    worker.Begin(context_);
    Work(worker, lock);
  }

  void Work(Worker& worker, std::unique_lock<std::mutex>& lock) {
    while (!is_over_) {
      if (!ready_.empty() && error_.ok()) {
        RunNext(worker, lock);
      } else if (running_ > 0) {
        AwaitNews(lock);
      } else {
        is_over_ = true;
        ++news_;
        has_news_.notify_all();
      }
    }
  }

  void AwaitNews(std::unique_lock<std::mutex>& lock) {
    ++idle_;
    const int seen = news_;
    lock.unlock();
    for (const int64_t end = NowNs() + kSpinNs; news_ == seen && NowNs() < end;)
      std::this_thread::yield();
    Relock(lock);
    has_news_.wait(lock, [&] { return news_ != seen; });
    --idle_;
  }

  // The lock is held for far less time than going to sleep on it would take.
  static void Relock(std::unique_lock<std::mutex>& lock) {
    for (int attempt = 0; attempt < 1000; ++attempt) {
      if (lock.try_lock()) return;
    }
    lock.lock();
  }

  void RunNext(Worker& worker, std::unique_lock<std::mutex>& lock) {
    const auto [is_costly, iteration, node] = ready_.top();
    ready_.pop();
    if (is_costly && !ready_.empty()) FindHelp();
    Lane& lane = LaneOf(iteration);
    ++running_;
    lock.unlock();
    const int64_t start = NowNs();
    bool goes_on = true;
    if (node == graph_.test) {
      goes_on = worker.MayContinue() && lane.test(worker);
    } else if (node < graph_.tasks) {
      goes_on = lane.body->RunTraced(lane.body->tasks_[node], worker);
    }
    const int64_t cost = NowNs() - start;
    Relock(lock);
    --running_;
    if (worker.has_failed()) {
      error_.Update(worker.End());
    } else if (!goes_on) {
      result_.has_ended = true;
    } else {
      if (node == graph_.test) Start(iteration);
      if (node < graph_.tasks) {
        costs_[node] = cost;
        ReleaseInputs(iteration, node, worker);
      }
      Complete(iteration, node);
    }
  }

  const TaskGraph& graph_;
  std::vector<Lane> lanes_;
  std::vector<float>& costs_;
  tensorflow::OpKernelContext* const context_;
  const int threads_;
  const int64_t max_trips_;

  std::mutex mutex_;
  std::condition_variable has_news_;
  std::atomic<int> news_{0};

  std::vector<Iteration> iterations_;  // A ring.
  int64_t newest_ = 0;
  std::priority_queue<Ready, std::vector<Ready>, std::greater<>> ready_;
  int running_ = 0;
  int idle_ = 0;
  int helpers_ = 0;
  bool is_over_ = false;
  absl::Status error_;
  LoopResult result_;
};

bool Dataflow::RunBlock(const TaskGraph& graph, Sequence& block, std::vector<float>& costs,
                        Worker& worker) {
  LoopResult unused;
  return RunLoop(graph, {{nullptr, &block}}, 1, costs, worker, unused);
}

bool Dataflow::RunLoop(const TaskGraph& graph, std::vector<Lane> lanes, int64_t max_trips,
                       std::vector<float>& costs, Worker& worker, LoopResult& result) {
  return std::make_shared<Run>(graph, std::move(lanes), max_trips, costs, worker)
      ->RunToEnd(worker, result);
}

}  // namespace sluice
