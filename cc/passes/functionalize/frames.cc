#include "cc/passes/functionalize/frames.h"

namespace sluice::functionalize {
namespace {

[[noreturn]] void RefuseClash(const Node* node, const Node* source, const Frame* first,
                              const Frame* second) {
  const auto place = [](const Frame* frame) {
    return frame->parent ? absl::StrCat("in loop '", frame->name, "'") : "outside all loops";
  };
  Refuse(Describe(node), " is ", place(first), " but depends on ", Describe(source), ", which is ",
         place(second));
}

}  // namespace

Frames::Frames(const Nodes& nodes) {
  Frame* root = &frames_.emplace_back();
  absl::flat_hash_map<std::pair<Frame*, std::string>, Frame*> children;
  frame_of_.reserve(nodes.size());
  for (Node* node : nodes) {
    Frame* frame = nullptr;
    node->ForEachSource([&](const Node* source) {
      if (source->loops_back) return;
      if (frame && frame != OfOutputs(source)) RefuseClash(node, source, frame, OfOutputs(source));
      frame = OfOutputs(source);
    });
    if (!frame) frame = root;
    if (node->kind == Kind::kEnter) {
      const std::string& name = node->attr("frame_name").s();
      if (frame->depth == kMaxNesting) {
        Refuse("loops are nested more than ", kMaxNesting, " deep at ", Describe(node));
      }
      Frame*& child = children[{frame, name}];
      if (!child) child = &frames_.emplace_back(Frame{name, frame, frame->depth + 1});
      frame = child;
    } else if (frame == root && (node->kind == Kind::kExit || node->kind == Kind::kNextIteration)) {
      Refuse(Describe(node), " is not inside a loop");
    }
    frame->nodes.push_back(node);
    frame_of_[node] = frame;
  }
  for (const Node* node : nodes) {
    for (const Value& input : node->inputs) {
      if (input.node->loops_back && Of(input.node) != Of(node)) {
        RefuseClash(node, input.node, Of(node), Of(input.node));
      }
    }
  }
}

}  // namespace sluice::functionalize
