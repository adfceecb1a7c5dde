// Makes a step of a callable, for the many steps that keep nothing between runs.
#ifndef SLUICE_CC_RUNTIME_STEPS_LAMBDA_STEP_H_
#define SLUICE_CC_RUNTIME_STEPS_LAMBDA_STEP_H_

#include <memory>
#include <utility>

#include "cc/runtime/step.h"

namespace sluice {

template <typename Function>
std::unique_ptr<Step> StepFrom(Function function) {
  class LambdaStep final : public Step {
   public:
    explicit LambdaStep(Function function) : function_(std::move(function)) {}
    bool Run(Frame& frame) override { return function_(frame); }

   private:
    Function function_;
  };
  return std::make_unique<LambdaStep>(std::move(function));
}

inline Input InputOf(const Node& node, Binder& binder, int index) {
  return binder.input(node.inputs[index]);
}

inline Value* OutputOf(const Node& node, Binder& binder, int index = 0) {
  return binder.output(node.outputs[index]);
}

// Calls `make` with a number of the type for `dtype`, or gives null. Integers come unsigned, so
// that they wrap as the kernels' do.
template <typename Make>
std::unique_ptr<Step> WithArithmeticType(DataType dtype, Make make) {
  switch (dtype) {
    case tensorflow::DT_FLOAT:
      return make(float{});
    case tensorflow::DT_DOUBLE:
      return make(double{});
    case tensorflow::DT_INT32:
      return make(uint32_t{});
    case tensorflow::DT_INT64:
      return make(uint64_t{});
    default:
      return nullptr;
  }
}

inline bool IsIndexType(DataType dtype) {
  return dtype == tensorflow::DT_INT32 || dtype == tensorflow::DT_INT64;
}

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_STEPS_LAMBDA_STEP_H_
