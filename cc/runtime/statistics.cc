#include "cc/runtime/statistics.h"

#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

#include "cc/ops/op_names.h"
#include "tensorflow/core/framework/node_def.pb.h"

namespace sluice {
namespace {

std::atomic<bool> is_recording{false};

struct Records {
  std::mutex mutex;
  std::map<std::tuple<std::string, std::string, std::string>, Statistics> totals;
};

Records& GlobalRecords() {
  static auto& records = *new Records;
  return records;
}

std::string_view FirstFunctionOf(const tensorflow::NodeDef& node) {
  for (const auto& [name, value] : node.attr()) {
    if (name == "body" || name == "then_branch") return value.func().name();
    if (name == "branches" && value.list().func_size() > 0) return value.list().func(0).name();
  }
  return "";
}

}  // namespace

bool IsRecording() { return is_recording.load(std::memory_order_relaxed); }

void StartRecording() {
  StopRecording();
  is_recording.store(true);
}

std::vector<std::pair<Construct, Statistics>> StopRecording() {
  is_recording.store(false);
  Records& records = GlobalRecords();
  std::lock_guard lock(records.mutex);
  std::vector<std::pair<Construct, Statistics>> all;
  for (const auto& [key, total] : records.totals) {
    const auto& [name, function, source] = key;
    all.emplace_back(Construct{name, function, source}, total);
  }
  records.totals.clear();
  return all;
}

void Record(const tensorflow::NodeDef& node, const Statistics& statistics) {
  // The plan around a function's constructs is not one of them.
  if (!IsRecording() || node.attr().contains(kIndependentAttr)) return;
  const auto source = node.attr().find(kSourceAttr);
  Records& records = GlobalRecords();
  std::lock_guard lock(records.mutex);
  Statistics& total = records.totals[{node.name(), std::string(OriginalName(FirstFunctionOf(node))),
                                      source == node.attr().end() ? "" : source->second.s()}];
  for (const auto& [op, runs] : statistics.kernel_runs) total.kernel_runs[op] += runs;
  total.calls += statistics.calls;
  total.nanoseconds += statistics.nanoseconds;
  total.trips += statistics.trips;
  total.parallel_trips += statistics.parallel_trips;
  total.compiled_trips += statistics.compiled_trips;
  if (!statistics.handed_off.empty()) total.handed_off = statistics.handed_off;
  if (!statistics.not_compiled.empty()) total.not_compiled = statistics.not_compiled;
}

}  // namespace sluice
