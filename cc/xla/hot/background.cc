#include "cc/xla/hot/background.h"

#include <pthread.h>

#include <deque>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "cc/xla/hot/control.h"

namespace sluice::jit {
namespace {

struct JobQueue {
  absl::Mutex mutex;
  std::deque<std::function<void()>> jobs;
  bool is_idle = true;
  bool is_stopped = false;
};

JobQueue*& TheJobQueue() {
  static JobQueue* queue = [] {
    // A forked child has no such thread, and must not wait for it.
    pthread_atfork(nullptr, nullptr, [] { TheJobQueue() = new JobQueue; });
    return new JobQueue;
  }();
  return queue;
}

void DrainJobs(JobQueue* queue) {
  while (true) {
    std::function<void()> job;
    {
      const absl::MutexLock lock(queue->mutex);
      queue->is_idle = queue->jobs.empty() || queue->is_stopped;
      if (queue->is_idle) return;
      job = std::move(queue->jobs.front());
      queue->jobs.pop_front();
    }
    job();
  }
}

}  // namespace

void RunInBackground(std::function<void()> job) {
  JobQueue* queue = TheJobQueue();
  const absl::MutexLock lock(queue->mutex);
  if (queue->is_stopped) return;
  queue->jobs.push_back(std::move(job));
  if (std::exchange(queue->is_idle, false)) std::thread(DrainJobs, queue).detach();
}

bool IsCompilingInBackground() {
  JobQueue* queue = TheJobQueue();
  const absl::MutexLock lock(queue->mutex);
  return !queue->is_idle;
}

void StopBackgroundCompilation() {
  JobQueue* queue = TheJobQueue();
  const absl::MutexLock lock(queue->mutex);
  queue->is_stopped = true;
  queue->mutex.Await(absl::Condition(&queue->is_idle));
}

}  // namespace sluice::jit
