// Arithmetic on numbers of rank 0, done in their slots.
//
// Each function below returns its result, or an empty optional where the kernel would raise an
// error or the C++ result is undefined. Integers wrap, as they do in the kernels.
#include <cmath>
#include <limits>
#include <optional>
#include <tuple>
#include <type_traits>

#include "absl/algorithm/container.h"
#include "cc/runtime/steps/lambda_step.h"

namespace sluice {
namespace {

using namespace tensorflow;  // For the dtype constants.

template <typename T>
constexpr DataType kDtype = std::is_same_v<T, float>      ? DT_FLOAT
                            : std::is_same_v<T, double>   ? DT_DOUBLE
                            : std::is_same_v<T, int32_t>  ? DT_INT32
                            : std::is_same_v<T, int64_t>  ? DT_INT64
                            : std::is_same_v<T, uint8_t>  ? DT_UINT8
                            : std::is_same_v<T, uint32_t> ? DT_UINT32
                            : std::is_same_v<T, uint64_t> ? DT_UINT64
                                                          : DT_BOOL;

template <typename... Ts>
struct Types {
  // Calls `make` with a value of the type for `dtype`.
  template <typename Make>
  static std::unique_ptr<Step> With(DataType dtype, Make make) {
    std::unique_ptr<Step> step;
    ((dtype == kDtype<Ts> && (step = make(Ts{}), true)) || ...);
    return step;
  }
};

using Bools = Types<bool>;
using Floats = Types<float, double>;
using Signed = Types<float, double, int32_t, int64_t>;
using Integers = Types<int32_t, int64_t, uint8_t, uint32_t, uint64_t>;
using Numbers = Types<float, double, int32_t, int64_t, uint8_t, uint32_t, uint64_t>;
using All = Types<float, double, int32_t, int64_t, uint8_t, uint32_t, uint64_t, bool>;

bool IsOnScalars(const Node& node) {
  return absl::c_all_of(node.inputs, [](const Wire* wire) { return wire->rank_hint == 0; });
}

template <typename T>
bool Store(Value& out, T result) {
  out.set_scalar(result);
  return true;
}

template <typename T>
bool Store(Value& out, std::optional<T> result) {
  return result && Store(out, *result);
}

template <typename T, typename Function>
std::unique_ptr<Step> MakeElementwise(const Node& node, Binder& binder, Function function) {
  const Value* x = &*InputOf(node, binder, 0);
  Value* out = OutputOf(node, binder);
  if constexpr (std::is_invocable_v<Function, T>) {
    return StepFrom(
        [=](Frame&) { return x->rank() == 0 && Store(*out, function(x->scalar<T>())); });
  } else {
    const Value* y = &*InputOf(node, binder, 1);
    return StepFrom([=](Frame&) {
      return (x->rank() | y->rank()) == 0 && Store(*out, function(x->scalar<T>(), y->scalar<T>()));
    });
  }
}

template <typename Accepted, typename Function>
void Register(std::initializer_list<std::string_view> ops, Function function) {
  [[maybe_unused]] static const Function registered = function;
  const StepFactory factory = [](const Node& node, Binder& binder) -> std::unique_ptr<Step> {
    if (!IsOnScalars(node)) return nullptr;
    return Accepted::With(node.inputs[0]->dtype, [&](auto type) {
      return MakeElementwise<decltype(type)>(node, binder, registered);
    });
  };
  RegisterStep(ops, factory, Priority::kSpecial);
}

// The type in which arithmetic on `T` wraps.
template <typename T>
auto Wrapping(T x) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<T>>(x);
  } else {
    return x;
  }
}

template <typename T>
bool CanDivide(T x, T y) {
  if constexpr (std::is_signed_v<T>) {
    if (y == -1 && x == std::numeric_limits<T>::min()) return false;
  }
  return y != 0;
}

template <typename T>
std::optional<T> FloorDiv(T x, T y) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::floor(x / y);
  } else {
    if (!CanDivide(x, y)) return std::nullopt;
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
  }
}

template <typename T>
std::optional<T> FloorMod(T x, T y) {
  T rest;
  if constexpr (std::is_floating_point_v<T>) {
    rest = std::fmod(x, y);
  } else {
    if (!CanDivide(x, y)) return std::nullopt;
    rest = x % y;
  }
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

template <typename T>
std::optional<T> Power(T base, T exponent) {
  if constexpr (std::is_floating_point_v<T>) {
    return exponent == 2 ? base * base : std::pow(base, exponent);
  } else {
    if (exponent < 0) return std::nullopt;
    auto result = Wrapping(T{1});
    for (auto factor = Wrapping(base); exponent > 0; exponent /= 2, factor *= factor) {
      if (exponent % 2 == 1) result *= factor;
    }
    return result;
  }
}

template <typename T>
T ShiftCount(T count) {
  return std::clamp<T>(count, 0, 8 * sizeof(T) - 1);
}

// Both give NaN if either side is.
template <typename T>
T Larger(T x, T y) {
  return y != y || x < y ? y : x;
}
template <typename T>
T Smaller(T x, T y) {
  return y != y || y < x ? y : x;
}

#define UNARY(expression) [](auto x) -> decltype(x) { return expression; }
#define BINARY(expression) [](auto x, auto y) -> decltype(x) { return expression; }

const bool registered_arithmetic = [] {
  Register<Numbers>({"Add", "AddV2"}, BINARY(Wrapping(x) + Wrapping(y)));
  Register<Numbers>({"Sub"}, BINARY(Wrapping(x) - Wrapping(y)));
  Register<Numbers>({"Mul"}, BINARY(Wrapping(x) * Wrapping(y)));
  Register<Floats>({"Div", "RealDiv"}, BINARY(x / y));
  Register<Floats>({"DivNoNan"}, BINARY(y == 0 ? 0 : x / y));
  Register<Floats>({"MulNoNan"}, BINARY(y == 0 ? 0 : x * y));
  Register<Numbers>({"FloorDiv"}, [](auto x, auto y) { return FloorDiv(x, y); });
  Register<Numbers>({"FloorMod"}, [](auto x, auto y) { return FloorMod(x, y); });
  Register<Integers>({"Div", "TruncateDiv"}, [](auto x, auto y) {
    return CanDivide(x, y) ? std::optional<decltype(x)>(x / y) : std::nullopt;
  });
  Register<Signed>({"Pow"}, [](auto x, auto y) { return Power(x, y); });
  Register<Numbers>({"Maximum"}, BINARY(Larger(x, y)));
  Register<Numbers>({"Minimum"}, BINARY(Smaller(x, y)));
  Register<Floats>({"SquaredDifference"}, BINARY((x - y) * (x - y)));
  Register<Floats>({"Atan2"}, BINARY(std::atan2(x, y)));
  Register<Floats>({"TanhGrad"}, BINARY(y * (1 - x * x)));
  Register<Floats>({"SigmoidGrad"}, BINARY(y * x * (1 - x)));

  Register<Signed>({"Neg"}, UNARY(-Wrapping(x)));
  Register<Signed>({"Abs"}, UNARY(std::signbit(x) ? -Wrapping(x) : Wrapping(x)));
  Register<Signed>({"Sign"}, UNARY(x != x ? x : (x > 0) - (x < 0)));
  Register<Signed>({"Square"}, UNARY(Wrapping(x) * Wrapping(x)));
  Register<Floats>({"Relu"}, UNARY(x < 0 ? 0 : x));
  Register<Floats>({"Reciprocal"}, UNARY(1 / x));
  Register<Floats>({"Sqrt"}, UNARY(std::sqrt(x)));
  Register<Floats>({"Rsqrt"}, UNARY(1 / std::sqrt(x)));
  Register<Floats>({"Exp"}, UNARY(std::exp(x)));
  Register<Floats>({"Expm1"}, UNARY(std::expm1(x)));
  Register<Floats>({"Log"}, UNARY(std::log(x)));
  Register<Floats>({"Log1p"}, UNARY(std::log1p(x)));
  Register<Floats>({"Sin"}, UNARY(std::sin(x)));
  Register<Floats>({"Cos"}, UNARY(std::cos(x)));
  Register<Floats>({"Tan"}, UNARY(std::tan(x)));
  Register<Floats>({"Atan"}, UNARY(std::atan(x)));
  Register<Floats>({"Tanh"}, UNARY(std::tanh(x)));
  Register<Floats>({"Sigmoid"}, UNARY(1 / (1 + std::exp(-x))));
  Register<Floats>({"Floor"}, UNARY(std::floor(x)));
  Register<Floats>({"Ceil"}, UNARY(std::ceil(x)));
  Register<Floats>({"Rint", "Round"}, UNARY(std::nearbyint(x)));

  Register<Integers>({"BitwiseAnd"}, BINARY(x & y));
  Register<Integers>({"BitwiseOr"}, BINARY(x | y));
  Register<Integers>({"BitwiseXor"}, BINARY(x ^ y));
  Register<Integers>({"Invert"}, UNARY(~x));
  Register<Integers>({"LeftShift"}, BINARY(Wrapping(x) << ShiftCount(y)));
  Register<Integers>({"RightShift"}, BINARY(x >> ShiftCount(y)));

  Register<Bools>({"LogicalAnd"}, BINARY(x & y));
  Register<Bools>({"LogicalOr"}, BINARY(x | y));
  Register<Bools>({"LogicalNot"}, UNARY(!x));
  Register<All>({"Equal"}, [](auto x, auto y) { return x == y; });
  Register<All>({"NotEqual"}, [](auto x, auto y) { return x != y; });
  Register<Numbers>({"Less"}, [](auto x, auto y) { return x < y; });
  Register<Numbers>({"LessEqual"}, [](auto x, auto y) { return x <= y; });
  Register<Numbers>({"Greater"}, [](auto x, auto y) { return x > y; });
  Register<Numbers>({"GreaterEqual"}, [](auto x, auto y) { return x >= y; });
  Register<Floats>({"IsNan"}, [](auto x) { return std::isnan(x); });
  Register<Floats>({"IsInf"}, [](auto x) { return std::isinf(x); });
  Register<Floats>({"IsFinite"}, [](auto x) { return std::isfinite(x); });
  return true;
}();

template <typename To, typename From>
std::optional<To> Convert(From x) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                !std::is_same_v<To, bool>) {
    if (!(x >= static_cast<From>(std::numeric_limits<To>::min()) &&
          x < static_cast<From>(std::numeric_limits<To>::max()))) {
      return std::nullopt;
    }
  }
  return static_cast<To>(x);
}

std::unique_ptr<Step> MakeCast(const Node& node, Binder& binder) {
  if (!IsOnScalars(node) || node.bool_attr("Truncate")) return nullptr;
  return All::With(node.inputs[0]->dtype, [&](auto from) {
    return All::With(node.outputs[0]->dtype, [&](auto to) {
      return MakeElementwise<decltype(from)>(node, binder,
                                             [](auto x) { return Convert<decltype(to)>(x); });
    });
  });
}

std::unique_ptr<Step> MakeSelect(const Node& node, Binder& binder) {
  if (node.inputs[0]->rank_hint != 0 || node.inputs[1]->shape_hint != node.inputs[2]->shape_hint ||
      !node.inputs[1]->shape_hint) {
    return nullptr;
  }
  const Value* condition = &*InputOf(node, binder, 0);
  const Value* x = &*InputOf(node, binder, 1);
  const Value* y = &*InputOf(node, binder, 2);
  Value* out = OutputOf(node, binder);
  const auto are_scalars = [=] { return (condition->rank() | x->rank() | y->rank()) == 0; };
  const auto chosen = [=] { return condition->scalar<uint8_t>() != 0 ? x : y; };
  if (!out->is_plain() || !IsOnScalars(node)) {
    return StepFrom([=](Frame& frame) {
      const bool is_whole = condition->rank() == 0 && x->shape() == y->shape();
      if (is_whole) frame.Share(*chosen(), *out);
      return is_whole;
    });
  }
  return All::With(out->dtype(), [&](auto type) {
    return StepFrom(
        [=](Frame&) { return are_scalars() && Store(*out, chosen()->scalar<decltype(type)>()); });
  });
}

std::unique_ptr<Step> MakeSum(const Node& node, Binder& binder) {
  if (!IsOnScalars(node)) return nullptr;
  std::vector<const Value*> terms;
  for (const Wire* wire : node.inputs) terms.push_back(&*binder.input(wire));
  Value* out = OutputOf(node, binder);
  return Floats::With(out->dtype(), [&](auto type) {
    return StepFrom([=](Frame&) {
      decltype(type) sum = -0.0;
      for (const Value* term : terms) {
        if (term->rank() != 0) return false;
        sum += term->scalar<decltype(type)>();
      }
      return Store(*out, sum);
    });
  });
}

// Gradients reduce scalars over no axes all the time.
std::unique_ptr<Step> MakeEmptyReduction(const Node& node, Binder& binder) {
  if (node.inputs[0]->rank_hint != 0) return nullptr;
  return StepFrom([x = InputOf(node, binder, 0), axes = InputOf(node, binder, 1),
                   out = OutputOf(node, binder)](Frame& frame) {
    return x->rank() == 0 && axes->size() == 0 && (frame.Forward(x, *out), true);
  });
}

const bool registered_others =
    RegisterStep({"Cast"}, MakeCast, Priority::kSpecial) &&
    RegisterStep({"Select", "SelectV2"}, MakeSelect, Priority::kSpecial) &&
    RegisterStep({"AddN"}, MakeSum, Priority::kSpecial) &&
    RegisterStep({"Sum", "Prod", "Max", "Min", "Mean", "All", "Any"}, MakeEmptyReduction,
                 Priority::kSpecial);

}  // namespace
}  // namespace sluice
