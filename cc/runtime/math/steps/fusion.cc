// Which nodes run as fused steps, and which of them together.

#include <algorithm>

#include "cc/runtime/math/steps/fused_step.h"
#include "cc/runtime/math/steps/lowering.h"

namespace sluice::math {
namespace {

bool Admits(Types types, Type type) {
  if (types == Types::kAny) return true;
  return IsReal(type) ? types != Types::kInteger : type != Type::kBool && types != Types::kReal;
}

bool Accepts(const Node& node) {
  const Rule* rule = RuleFor(node);
  if (rule == nullptr || node.inputs.empty()) return false;
  const auto fits = [](const Wire* wire) {
    return TypeOf(wire->dtype) && wire->rank_hint <= kMaxRank;
  };
  return std::all_of(node.inputs.begin(), node.inputs.end(), fits) &&
         std::all_of(node.outputs.begin(), node.outputs.end(), fits) &&
         Admits(rule->types, *TypeOf(node.inputs[0]->dtype)) && rule->prepare(node) != nullptr;
}

// Whether a wire looks like a shape, an index or a list of axes.
bool IsBookkeeping(const Wire* wire) {
  if (wire->dtype != tensorflow::DT_INT32 && wire->dtype != tensorflow::DT_INT64) return false;
  if (wire->shape_hint) return wire->shape_hint->size() <= 2 * kMaxRank;
  return wire->producer != nullptr &&
         (wire->producer->op == "Shape" || wire->producer->op == "ShapeN");
}

// Nodes that have a step of their own, which needs no new program when an index or a size changes.
bool RunsAlone(const Node& node) {
  const auto is_constant = [](const Wire* wire) { return wire->constant != nullptr; };
  const auto& inputs = node.inputs;
  if (std::all_of(inputs.begin(), inputs.end(), IsBookkeeping) &&
      std::all_of(node.outputs.begin(), node.outputs.end(), IsBookkeeping)) {
    return true;
  }
  const auto is_empty = [](const Wire* wire) {
    return wire->shape_hint && wire->shape_hint->size() == 0;
  };
  // An empty result would send its whole group to the kernels.
  if (std::any_of(node.outputs.begin(), node.outputs.end(), is_empty)) return true;
  if (node.op == "StridedSlice" || node.op == "Slice") {
    return !std::all_of(inputs.begin() + 1, inputs.end(), is_constant);
  }
  if (node.op == "StridedSliceGrad") return !is_constant(inputs[1]) || !is_constant(inputs[2]);
  // Choosing between two values that exist anyway needs no copy.
  if (node.op == "SelectV2" && inputs[0]->rank_hint == 0) {
    const auto exists = [](const Wire* wire) {
      return wire->is_invariant || wire->producer == nullptr || !RuleFor(*wire->producer) ||
             wire->producer->op == "GatherV2";
    };
    return inputs[1]->shape_hint && inputs[1]->shape_hint == inputs[2]->shape_hint &&
           exists(inputs[1]) && exists(inputs[2]);
  }
  if (node.op == "GatherV2") return inputs[1]->rank_hint == 0;
  // A carry that grows is extended where it lies.
  return node.op == "ConcatV2" && inputs[0]->producer == nullptr && !inputs[0]->shape_hint;
}

bool Joins(const Node& producer, const Node& consumer) {
  if (RunsAlone(producer) || RunsAlone(consumer)) return false;
  const Rule& rule = *RuleFor(consumer);
  for (int i = 0; i < consumer.inputs.size(); ++i) {
    if (consumer.inputs[i]->producer == &producer && rule.IsParameter(consumer, i)) return false;
  }
  return true;
}

const bool registered = RegisterFusion({Accepts, Joins, MakeFusedStep});

}  // namespace
}  // namespace sluice::math
