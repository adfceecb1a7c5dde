// Elementwise ops. Those without a kernel of their own follow TensorFlow's formulas, so that NaN
// and infinity come out where they do there.

#include <cmath>
#include <cstdlib>
#include <limits>

#include "cc/runtime/math/steps/lowering.h"

namespace sluice::math {
namespace {

using N = const Operands&;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kSeluScale = 1.0507009873554804934;
constexpr double kSeluScaleAlpha = 1.7580993408473768599;

View Add(N n, const View& a, const View& b) { return n.Map(Op::kAdd, {a, b}); }
View Mul(N n, const View& a, const View& b) { return n.Map(Op::kMul, {a, b}); }
View Div(N n, const View& a, const View& b) { return n.Map(Op::kDiv, {a, b}); }
View Square(N n, const View& a) { return Mul(n, a, a); }
View Less(N n, const View& a, const View& b) { return n.Map(Op::kLess, {a, b}); }
View Select(N n, const View& flag, const View& a, const View& b) {
  return n.Map(Op::kSelect, {flag, a, b});
}
View Relu(N n) { return n.Map(Op::kMax, {n.in(0), n.Like(0)}); }
View IsNegative(N n) { return Less(n, n.in(0), n.Like(0)); }
View ExpMinusOne(N n) { return n.Map(Op::kSub, {n.Map(Op::kExp, {n.in(0)}), n.Like(1)}); }
View OnePlusAbs(N n, const View& x) { return Add(n, n.Map(Op::kAbs, {x}), n.Like(1)); }

View UnlessZero(N n, const View& x, const View& value) {
  return Select(n, n.Map(Op::kEqual, {x, n.Like(0)}), x, value);
}

View Leak(N n, const View& x, const View& value, float alpha) {
  return Select(n, Less(n, n.Like(0), x), value, Mul(n, value, n.Like(alpha)));
}

void RequireOneShape(N n) {
  for (int i = 1; i < n.input_count(); ++i) Require(n.in(i).shape() == n.in(0).shape());
}

View WholePower(N n, const View& x, int exponent) {
  if (exponent == 1) return x;
  const View even = Square(n, WholePower(n, x, exponent / 2));
  return exponent % 2 == 0 ? even : Mul(n, even, x);
}

// Inverting first keeps every partial product between 1 and the result.
View PowerByHalves(N n, int halves) {
  View x = n.in(0);
  const bool has_root = halves % 2 != 0;
  if (has_root) {
    // Pow takes -0 and minus infinity for positive, which a square root does not.
    x = Select(n, n.Map(Op::kEqual, {x, n.Like(-kInfinity)}), n.Like(kInfinity),
               Add(n, x, n.Like(0)));
  }
  const int whole = std::abs(halves) / 2;
  const auto root = [&] { return n.Map(halves < 0 ? Op::kRsqrt : Op::kSqrt, {x}); };
  if (whole == 0) return root();
  const View power = WholePower(n, halves < 0 ? Div(n, n.Like(1), x) : x, whole);
  return has_root ? Mul(n, power, root()) : power;
}

Lowering Power(const Node& node) {
  const Value* exponent = node.inputs[1]->constant;
  if (exponent != nullptr && exponent->rank() == 0) {
    const double halves = 2 * (exponent->element_bytes() == 4 ? exponent->scalar<float>()
                                                              : exponent->scalar<double>());
    if (halves != 0 && std::abs(halves) <= 16 && halves == std::floor(halves)) {
      return [halves](N n) { n.out() = PowerByHalves(n, halves); };
    }
  }
  return [](N n) { n.out() = n.Map(Op::kPow, {n.in(0), n.in(1)}); };
}

// The first version of Select, whose condition is a scalar, a flag for each row, or of full shape.
void SelectRows(N n) {
  View flags = n.in(0);
  const View& chosen = n.in(1);
  Require(chosen.shape() == n.in(2).shape());
  if (flags.rank == 1 && chosen.rank > 1) {
    Require(flags.dims[0] == chosen.dims[0]);
    while (flags.rank < chosen.rank) flags = flags.WithNewAxis(1);
  } else {
    Require(flags.rank == 0 || flags.shape() == chosen.shape());
  }
  n.out() = Select(n, flags, chosen, n.in(2));
}

void AddDirect(Rules& rules) {
  struct Direct {
    std::string_view name;
    Types types;
    Op op;
  };
  constexpr Types kReal = Types::kReal, kNumber = Types::kNumber, kInteger = Types::kInteger;
  // clang-format off
  constexpr Direct kUnary[] = {
      {"Neg", kNumber, Op::kNeg}, {"Abs", kNumber, Op::kAbs}, {"Sign", kNumber, Op::kSign},
      {"Sqrt", kReal, Op::kSqrt}, {"Rsqrt", kReal, Op::kRsqrt}, {"Floor", kReal, Op::kFloor},
      {"Ceil", kReal, Op::kCeil}, {"Rint", kReal, Op::kRint}, {"Round", kReal, Op::kRint},
      {"Exp", kReal, Op::kExp}, {"Expm1", kReal, Op::kExpm1}, {"Log", kReal, Op::kLog},
      {"Log1p", kReal, Op::kLog1p}, {"Softplus", kReal, Op::kSoftplus}, {"Sin", kReal, Op::kSin},
      {"Cos", kReal, Op::kCos}, {"Tan", kReal, Op::kTan}, {"Atan", kReal, Op::kAtan},
      {"Erf", kReal, Op::kErf}, {"Erfc", kReal, Op::kErfc}, {"Tanh", kReal, Op::kTanh},
      {"Sigmoid", kReal, Op::kSigmoid}};
  constexpr Direct kBinary[] = {
      {"Add", kNumber, Op::kAdd}, {"AddV2", kNumber, Op::kAdd}, {"Sub", kNumber, Op::kSub},
      {"Mul", kNumber, Op::kMul}, {"Div", kReal, Op::kDiv}, {"RealDiv", kReal, Op::kDiv},
      {"Maximum", kNumber, Op::kMax}, {"Minimum", kNumber, Op::kMin},
      {"SquaredDifference", kReal, Op::kSquaredDifference}, {"MulNoNan", kReal, Op::kMulNoNan},
      {"DivNoNan", kReal, Op::kDivNoNan}, {"FloorMod", kInteger, Op::kFloorMod},
      {"BitwiseAnd", kInteger, Op::kAnd}, {"BitwiseOr", kInteger, Op::kOr},
      {"BitwiseXor", kInteger, Op::kXor}, {"LogicalAnd", Types::kAny, Op::kAnd},
      {"LogicalOr", Types::kAny, Op::kOr}, {"Less", kNumber, Op::kLess},
      {"LessEqual", kNumber, Op::kLessEqual}, {"Equal", kNumber, Op::kEqual},
      {"NotEqual", kNumber, Op::kNotEqual}};
  // clang-format on
  for (const Direct& rule : kUnary) {
    rules.AddPlain({rule.name}, rule.types,
                   [op = rule.op](N n) { n.out() = n.Map(op, {n.in(0)}); });
  }
  for (const Direct& rule : kBinary) {
    rules.AddPlain({rule.name}, rule.types,
                   [op = rule.op](N n) { n.out() = n.Map(op, {n.in(0), n.in(1)}); });
  }
}

void AddGradients(Rules& rules) {
  using Formula = View (*)(N, const View&, const View&);
  const auto add = [&](Rules::Names ops, Formula formula) {
    rules.AddPlain(ops, Types::kReal, [formula](N n) {
      RequireOneShape(n);
      n.out() = formula(n, n.in(0), n.in(1));
    });
  };
  using V = const View&;
  add({"TanhGrad"}, [](N n, V y, V dy) { return n.Map(Op::kTanhGrad, {y, dy}); });
  add({"SigmoidGrad"}, [](N n, V y, V dy) { return n.Map(Op::kSigmoidGrad, {y, dy}); });
  add({"ReciprocalGrad", "InvGrad"},
      [](N n, V y, V dy) { return n.Map(Op::kMulNoNan, {n.Map(Op::kNeg, {Square(n, y)}), dy}); });
  add({"SqrtGrad"},
      [](N n, V y, V dy) { return n.Map(Op::kMulNoNan, {Div(n, n.Like(0.5), y), dy}); });
  add({"RsqrtGrad"}, [](N n, V y, V dy) {
    return n.Map(Op::kMulNoNan,
                 {Mul(n, n.Like(-0.5), Square(n, y)), n.Map(Op::kMulNoNan, {y, dy})});
  });
  add({"ReluGrad"}, [](N n, V dy, V x) { return n.Map(Op::kReluGrad, {dy, x}); });
  add({"Relu6Grad"}, [](N n, V dy, V x) {
    return n.Map(Op::kReluGrad, {n.Map(Op::kReluGrad, {dy, x}), n.Map(Op::kSub, {n.Like(6), x})});
  });
  add({"EluGrad"}, [](N n, V dy, V y) {
    return Select(n, Less(n, y, n.Like(0)), Mul(n, Add(n, y, n.Like(1)), dy), dy);
  });
  add({"SoftplusGrad"}, [](N n, V dy, V x) {
    return Div(n, dy, Add(n, n.Map(Op::kExp, {n.Map(Op::kNeg, {x})}), n.Like(1)));
  });
  add({"SoftsignGrad"}, [](N n, V dy, V x) { return Div(n, dy, Square(n, OnePlusAbs(n, x))); });
  rules.Add({"LeakyReluGrad"}, {Types::kReal, [](const Node& node) {
                                  return [alpha = node.float_attr("alpha")](N n) {
                                    RequireOneShape(n);
                                    n.out() = Leak(n, n.in(1), n.in(0), alpha);
                                  };
                                }});
}

void AddComposites(Rules& rules) {
  using Formula = View (*)(N);
  const auto add = [&](Rules::Names ops, Types types, Formula formula) {
    rules.AddPlain(ops, types, [formula](N n) { n.out() = formula(n); });
  };
  constexpr Types kReal = Types::kReal, kNumber = Types::kNumber;
  add({"Square"}, kNumber, [](N n) { return Square(n, n.in(0)); });
  add({"Reciprocal", "Inv"}, kReal, [](N n) { return Div(n, n.Like(1), n.in(0)); });
  add({"Softsign"}, kReal, [](N n) { return Div(n, n.in(0), OnePlusAbs(n, n.in(0))); });
  add({"Relu"}, kReal, Relu);
  add({"Relu6"}, kReal, [](N n) { return n.Map(Op::kMin, {Relu(n), n.Like(6)}); });
  add({"Elu"}, kReal, [](N n) { return Select(n, IsNegative(n), ExpMinusOne(n), n.in(0)); });
  add({"Selu"}, kReal, [](N n) {
    return Select(n, IsNegative(n), Mul(n, n.Like(kSeluScaleAlpha), ExpMinusOne(n)),
                  Mul(n, n.Like(kSeluScale), n.in(0)));
  });
  add({"Greater"}, kNumber, [](N n) { return Less(n, n.in(1), n.in(0)); });
  add({"GreaterEqual"}, kNumber, [](N n) { return n.Map(Op::kLessEqual, {n.in(1), n.in(0)}); });
  add({"LogicalNot"}, Types::kAny, [](N n) { return n.Map(Op::kXor, {n.in(0), n.Like(1)}); });
  add({"IsNan"}, kReal, [](N n) { return n.Map(Op::kNotEqual, {n.in(0), n.in(0)}); });
  add({"IsInf"}, kReal,
      [](N n) { return n.Map(Op::kEqual, {n.Map(Op::kAbs, {n.in(0)}), n.Like(kInfinity)}); });
  add({"IsFinite"}, kReal,
      [](N n) { return Less(n, n.Map(Op::kAbs, {n.in(0)}), n.Like(kInfinity)); });
  add({"Xlogy"}, kReal,
      [](N n) { return UnlessZero(n, n.in(0), Mul(n, n.in(0), n.Map(Op::kLog, {n.in(1)}))); });
  add({"Xdivy"}, kReal, [](N n) { return UnlessZero(n, n.in(0), Div(n, n.in(0), n.in(1))); });
  add({"SelectV2"}, Types::kAny, [](N n) { return Select(n, n.in(0), n.in(1), n.in(2)); });
  add({"FloorDiv"}, kNumber, [](N n) {
    return IsReal(n.in(0).type) ? n.Map(Op::kFloor, {Div(n, n.in(0), n.in(1))})
                                : n.Map(Op::kFloorDiv, {n.in(0), n.in(1)});
  });
  add({"AddN"}, kNumber, [](N n) {
    RequireOneShape(n);
    View sum = n.in(0);
    for (int i = 1; i < n.input_count(); ++i) sum = Add(n, sum, n.in(i));
    return sum;
  });
}

Lowering BiasAdd(const Node& node) {
  if (node.string_attr("data_format") != "NHWC") return nullptr;
  return [](N n) {
    Require(n.in(0).rank >= 2 && n.in(1).shape() == n.in(0).shape().last(1));
    n.out() = Add(n, n.in(0), n.in(1));
  };
}

Lowering Cast(const Node& node) {
  if (node.bool_attr("Truncate")) return nullptr;
  return [type = *TypeOf(node.outputs[0]->dtype)](N n) { n.out() = n.builder.Cast(n.in(0), type); };
}

Lowering LeakyRelu(const Node& node) {
  return [alpha = node.float_attr("alpha")](N n) { n.out() = Leak(n, n.in(0), n.in(0), alpha); };
}

}  // namespace

void AddElementwiseRules(Rules& rules) {
  AddDirect(rules);
  AddGradients(rules);
  AddComposites(rules);
  rules.AddPlain({"Select"}, Types::kAny, SelectRows);
  rules.Add({"Pow"}, {Types::kReal, Power});
  rules.Add({"LeakyRelu"}, {Types::kReal, LeakyRelu});
  rules.Add({"BiasAdd"}, {Types::kNumber, BiasAdd});
  rules.Add({"Cast"}, {Types::kAny, Cast});
}

}  // namespace sluice::math
