#include "cc/runtime/math/steps/thread_pool.h"

#include <algorithm>
#include <utility>

#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tensorflow/core/util/work_sharder.h"

namespace sluice::math {

int PoolSize(const Frame& frame) {
  // tf.data sets the second, as it runs many elements at once.
  return std::clamp(tensorflow::GetPerThreadMaxParallelism(), 1,
                    frame.context()->device()->tensorflow_cpu_worker_threads()->num_threads);
}

void RunInPool(const Frame& frame, std::function<void()> work) {
  frame.context()->device()->tensorflow_cpu_worker_threads()->workers->Schedule(std::move(work));
}

}  // namespace sluice::math
