// The tree of loop frames that Enter and Exit nodes describe.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_FRAMES_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_FRAMES_H_

#include <deque>
#include <string>

#include "cc/passes/functionalize/graph.h"

namespace sluice::functionalize {

struct Frame {
  std::string name;
  Frame* parent = nullptr;
  int depth = 0;
  Nodes nodes;  // With its Enter and Exit nodes, and without those of inner frames.
};

class Frames {
 public:
  // Refuses a node that reads from two frames. `nodes` has inputs first.
  explicit Frames(const Nodes& nodes);

  // The root first, and outer before inner.
  std::deque<Frame>& all() { return frames_; }
  Frame* Of(const Node* node) const { return frame_of_.at(node); }
  Frame* OfOutputs(const Node* node) const {
    return node->kind == Kind::kExit ? Of(node)->parent : Of(node);
  }

 private:
  std::deque<Frame> frames_;
  NodeMap<Frame*> frame_of_;
};

inline bool IsLoopMerge(const Node* node) {
  return node->kind == Kind::kMerge &&
         absl::c_any_of(node->inputs, [](const Value& input) { return input.node->loops_back; });
}

inline bool HasFrames(const Nodes& nodes) {
  return absl::c_any_of(nodes, [](const Node* node) {
    return node->kind == Kind::kEnter || node->kind == Kind::kExit ||
           node->kind == Kind::kNextIteration;
  });
}

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_FRAMES_H_
