// A group of math nodes with their slots, and the plans that run it for particular shapes.

#ifndef SLUICE_CC_RUNTIME_MATH_STEPS_GROUP_H_
#define SLUICE_CC_RUNTIME_MATH_STEPS_GROUP_H_

#include <vector>

#include "cc/runtime/math/program.h"
#include "cc/runtime/math/steps/lowering.h"

namespace sluice::math {

// A program, and how its external buffers meet the slots.
struct Plan {
  struct Result {
    Shape shape;
    Value* value;
    int external;
    // The input or earlier result that has the same elements.
    const Value* twin = nullptr;
    // An input whose memory this result may take.
    const Input* donor = nullptr;
  };

  bool is_declined = true;
  bool has_twins = false;
  std::vector<Result> results;
  // The inputs that `Program::Prepare` reads.
  std::vector<const Value*> prepared;
  Program program;
};

class Group {
 public:
  // Returns false if a parameter is computed within the group.
  bool Bind(absl::Span<const Node* const> nodes, Binder& binder);

  // The inputs that are not constant. Source i is external buffer i of every plan.
  const std::vector<Input>& sources() const { return sources_; }
  const std::vector<Input>& parameters() const { return parameters_; }

  // Plans for the inputs as they are now. Unless `prepares`, none of them counts as invariant.
  void MakePlan(int threads, bool prepares, Plan& plan);

 private:
  struct Member {
    Lowering lowering;
    std::vector<int> inputs, outputs;
  };
  struct External {
    const Value* value;
    int wire;
    bool is_invariant;
  };
  struct Output {
    Value* value;
    int wire;
  };

  void Lower(int threads, bool prepares, Plan& plan);
  void ShareMemory(const Recipe& recipe, Plan& plan);

  std::vector<Member> members_;
  std::vector<Input> sources_, parameters_;
  // The sources, then the constants.
  std::vector<External> externals_;
  std::vector<Output> outputs_;
  // By wire.
  std::vector<View> views_;
  std::vector<const Value*> values_;

  // Kept only for their memory.
  Builder builder_;
  Schedule schedule_;
  Layout layout_;
  std::vector<const Value*> holders_;
  std::vector<char> is_spoken_for_;
};

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_STEPS_GROUP_H_
