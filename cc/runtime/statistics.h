// Opt-in counts of how each control-flow construct ran.
#ifndef SLUICE_CC_RUNTIME_STATISTICS_H_
#define SLUICE_CC_RUNTIME_STATISTICS_H_

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tensorflow {
class NodeDef;
}  // namespace tensorflow

namespace sluice {

struct Construct {
  std::string name;      // Of the node.
  std::string function;  // Its body or first branch.
  std::string source;    // The node's `_sluice_source`, if any.
};

struct Statistics {
  int64_t calls = 0;
  int64_t nanoseconds = 0;  // Includes nested constructs.
  int64_t trips = 0;
  int64_t parallel_trips = 0;  // Of `trips`, those that ran on several threads.
  int64_t compiled_trips = 0;  // Of `trips`, those that a loop engine ran.
  std::string handed_off;      // Why the graph pass gave the op to TensorFlow's kernels, if it did.
  std::string not_compiled;    // Why a loop engine would leave the loop to the step list.
  // By op type, how often the construct's own blocks ran one of TensorFlow's kernels.
  std::map<std::string, int64_t> kernel_runs;
};

bool IsRecording();
void StartRecording();
// Returns what has been recorded since `StartRecording`, summed per construct.
std::vector<std::pair<Construct, Statistics>> StopRecording();

void Record(const tensorflow::NodeDef& node, const Statistics& statistics);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_STATISTICS_H_
