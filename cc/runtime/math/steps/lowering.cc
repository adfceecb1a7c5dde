#include "cc/runtime/math/steps/lowering.h"

#include <utility>

#include "absl/container/flat_hash_map.h"

namespace sluice::math {
namespace {

struct Table final : Rules {
  Table() {
    AddConvolutionRules(*this);
    AddElementwiseRules(*this);
    AddMovementRules(*this);
    AddProductRules(*this);
    AddReductionRules(*this);
  }

  void Add(Names ops, Rule rule) override {
    for (std::string_view op : ops) rules[op] = rule;
  }

  absl::flat_hash_map<std::string_view, Rule> rules;
};

}  // namespace

std::optional<Type> TypeOf(DataType dtype) {
  switch (dtype) {
    case tensorflow::DT_FLOAT:
      return Type::kFloat;
    case tensorflow::DT_DOUBLE:
      return Type::kDouble;
    case tensorflow::DT_INT32:
      return Type::kInt32;
    case tensorflow::DT_INT64:
      return Type::kInt64;
    case tensorflow::DT_BOOL:
      return Type::kBool;
    default:
      return std::nullopt;
  }
}

Dims Integers(const Value& value, int rank) {
  Require(value.rank() == rank &&
          (value.dtype() == tensorflow::DT_INT32 || value.dtype() == tensorflow::DT_INT64));
  Dims integers(value.size());
  for (int64_t i = 0; i < value.size(); ++i) integers[i] = value.index(i);
  return integers;
}

const Rule* RuleFor(const Node& node) {
  static const Table& table = *new Table;
  const auto found = table.rules.find(node.op);
  return found == table.rules.end() ? nullptr : &found->second;
}

}  // namespace sluice::math
