// What TensorFlow's ops mean, in terms of the builder.
//
// A lowering must accept nothing that the op's kernel would reject: it throws `Declined` instead.

#ifndef SLUICE_CC_RUNTIME_MATH_STEPS_LOWERING_H_
#define SLUICE_CC_RUNTIME_MATH_STEPS_LOWERING_H_

#include <functional>
#include <initializer_list>
#include <optional>
#include <string_view>

#include "cc/runtime/math/builder.h"
#include "cc/runtime/step.h"

namespace sluice::math {

std::optional<Type> TypeOf(DataType dtype);

// The elements of an int32 or int64 value of this rank.
Dims Integers(const Value& value, int rank);

// A node's inputs and outputs while a program is being built.
struct Operands {
  const View& in(int i) const { return views[inputs[i]]; }
  View& out(int i = 0) const { return views[outputs[i]]; }
  int input_count() const { return inputs.size(); }
  int output_count() const { return outputs.size(); }

  // Parameters, whose values are known.
  const Value& parameter(int i) const { return *values[inputs[i]]; }
  Dims list(int i) const { return Integers(parameter(i), 1); }
  int64_t number(int i) const { return Integers(parameter(i), 0)[0]; }

  View Map(Op op, std::initializer_list<View> operands) const { return builder.Map(op, operands); }
  // A scalar with the type of the first input.
  View Like(double value) const { return builder.Scalar(in(0).type, value); }

  Builder& builder;
  View* views;
  const Value* const* values;
  absl::Span<const int> inputs, outputs;
};

using Lowering = std::function<void(const Operands&)>;

// Which element types an op's first input may have.
enum class Types { kAny, kNumber, kReal, kInteger };

// For `Rule::parameters`.
inline constexpr unsigned kLastInput = 1u << 31;

struct Rule {
  bool IsParameter(const Node& node, int input) const {
    if (parameters == kLastInput) return input + 1 == node.inputs.size();
    return input < 31 && (parameters >> input & 1) != 0;
  }

  Types types;
  // Reads the node's attributes. Returns null for those that it does not cover.
  std::function<Lowering(const Node&)> prepare;
  // Bit i is set if the value of input i decides the shape of a result.
  unsigned parameters = 0;
};

class Rules {
 public:
  using Names = std::initializer_list<std::string_view>;

  virtual void Add(Names ops, Rule rule) = 0;
  // For ops that have no attributes to read.
  void AddPlain(Names ops, Types types, Lowering lowering, unsigned parameters = 0) {
    Add(ops, {types, [lowering](const Node&) { return lowering; }, parameters});
  }

 protected:
  ~Rules() = default;
};

// `margins` has two entries for each axis of `x`.
View Padded(const Operands& n, const View& x, Sizes margins, const View& filler);

void AddConvolutionRules(Rules& rules);
void AddElementwiseRules(Rules& rules);
void AddMovementRules(Rules& rules);
void AddProductRules(Rules& rules);
void AddReductionRules(Rules& rules);

// Null if there is none.
const Rule* RuleFor(const Node& node);

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_STEPS_LOWERING_H_
