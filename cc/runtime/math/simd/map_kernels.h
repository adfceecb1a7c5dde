// Elementwise kernels: every operation, for each way in which its operands may repeat.

#ifndef SLUICE_CC_RUNTIME_MATH_SIMD_MAP_KERNELS_H_
#define SLUICE_CC_RUNTIME_MATH_SIMD_MAP_KERNELS_H_

#include <utility>

#include "cc/runtime/math/simd/operations.h"
#include "cc/runtime/math/simd/vector.h"

namespace sluice::math {
namespace {

// One row of an operand.
template <class Port, bool Repeats>
struct Row {
  SLUICE_INLINE explicit Row(const char* start) : start(start) {
    if constexpr (Repeats) repeated = Port::Repeat(start);
  }

  template <class... Count>
  SLUICE_INLINE typename Port::V At(int64_t col, Count... count) const {
    if constexpr (Repeats) return repeated;
    return Port::Load(start + col * sizeof(typename Port::Element), count...);
  }

  const char* start;
  typename Port::V repeated;
};

// `Out` and `In` are each Values or Flags.
template <class Operation, class Out, class... In>
class Map {
 public:
  static Kernel Find(int splats) {
    constexpr int kAll = (1 << sizeof...(In)) - 1;
    if (splats == kSingle) return Single(Operands());
    // Only a copy, which is then a fill, is asked to repeat all its operands.
    constexpr int kWays = std::is_same_v<Operation, Copy> ? 2 : kAll;
    return Pick(splats, std::make_integer_sequence<int, kWays>());
  }

 private:
  using Operands = std::make_integer_sequence<int, sizeof...(In)>;

  template <int... Splats>
  static Kernel Pick(int splats, std::integer_sequence<int, Splats...>) {
    static constexpr Kernel kKernels[] = {Sweep<Splats>(Operands())...};
    return splats < int{sizeof...(Splats)} ? kKernels[splats] : nullptr;
  }

  template <int... I>
  static constexpr Kernel Single(std::integer_sequence<int, I...>) {
    return RunSingle<I...>;
  }

  template <int Splats, int... I>
  static constexpr Kernel Sweep(std::integer_sequence<int, I...>) {
    return RunSweep<Splats, I...>;
  }

  template <int... I>
  static __attribute__((flatten)) void RunSingle(const Call& call) {
    Out::StoreFirst(call.data[0], Operation::Apply(In::Repeat(call.data[I + 1])...));
  }

  template <int Splats, int... I>
  static __attribute__((flatten)) void RunSweep(const Call& call) {
    const int64_t cols = call.cols;
    char* out = call.data[0];
    const char* in[] = {call.data[I + 1]...};
    for (int64_t rows = call.rows;;) {
      RunRow(call, out, cols, Row<In, (Splats >> I & 1) != 0>(in[I])...);
      if (--rows == 0) return;
      out += call.stride[0];
      ((in[I] += call.stride[I + 1]), ...);
    }
  }

  template <class... Rows>
  static SLUICE_INLINE void RunRow(const Call& call, char* out, int64_t cols, Rows... in) {
    constexpr int kBytes = sizeof(typename Out::Element);
    int64_t col = 0;
    for (; col + Out::kCount <= cols; col += Out::kCount) {
      Out::Store(out + col * kBytes, Operation::Apply(in.At(col)...));
    }
    if (const int rest = cols - col; rest > 0) {
      const auto last = Operation::Apply(in.At(col, rest)...);
      // A load that follows a partial store has to wait for it to reach the cache.
      call.depth != 0 ? Out::Store(out + col * kBytes, last)
                      : Out::Store(out + col * kBytes, last, rest);
    }
  }
};

template <class Operation, class T>
constexpr auto kUnary = Map<Operation, Values<T>, Values<T>>::Find;
template <class Operation, class T>
constexpr auto kBinary = Map<Operation, Values<T>, Values<T>, Values<T>>::Find;
template <class First, class Second, class T>
constexpr auto kChain = Map<Then<First, Second>, Values<T>, Values<T>, Values<T>, Values<T>>::Find;
template <class Operation, class T>
constexpr auto kComparison = Map<Operation, Flags<T>, Values<T>, Values<T>>::Find;
template <class Functor, class T>
constexpr auto kEigen = kUnary<FromEigen<T, Functor>, T>;
template <class Functor, class T>
constexpr auto kLongEigen = kUnary<OutOfLine<FromEigen<T, Functor>>, T>;

// Rounds towards minus infinity. Processors have no vector instruction for this.
template <class T, bool Remainder, int Splats>
void DivideIntegers(const Call& call) {
  for (int64_t row = 0; row < call.rows; ++row) {
    T* out = reinterpret_cast<T*>(call.data[0] + row * call.stride[0]);
    const T* left = reinterpret_cast<const T*>(call.data[1] + row * call.stride[1]);
    const T* right = reinterpret_cast<const T*>(call.data[2] + row * call.stride[2]);
    int64_t col = 0;
    if constexpr (sizeof(T) == 4 && Splats == 2) {
      // A quotient of doubles is exact enough for these, and much quicker.
      using Narrow = Vector<T, kVectorBytes / 2>;
      for (const T b = *right; b > 0 && col + kLanes<double> <= call.cols; col += kLanes<double>) {
        const Narrow a = Read<Narrow>(left + col);
        const Packet<double> ratio = __builtin_convertvector(a, Vector<double>) / double(b);
        const Narrow quotient =
            __builtin_convertvector(Vector<double>(eigen::pfloor(ratio)), Narrow);
        Write(out + col, Remainder ? a - quotient * b : quotient);
      }
    }
    for (; col < call.cols; ++col) {
      const T a = left[Splats & 1 ? 0 : col], b = right[Splats & 2 ? 0 : col];
      if (b == 0) return Fail(call);
      const T quotient = b == -1 ? -a : a / b, remainder = a - quotient * b;
      const bool adjust = remainder != 0 && (remainder < 0) != (b < 0);
      out[col] = Remainder ? remainder + (adjust ? b : 0) : quotient - adjust;
    }
  }
}

template <class T, bool Remainder>
Kernel FindDivision(int splats) {
  return splats == 1   ? DivideIntegers<T, Remainder, 1>
         : splats == 2 ? DivideIntegers<T, Remainder, 2>
                       : DivideIntegers<T, Remainder, 0>;
}

// clang-format off
template <class T>
Kernel FindRealMap(Op op, int splats) {
  switch (op) {
    case Op::kAbs: return kEigen<eigen::scalar_abs_op<T>, T>(splats);
    case Op::kSqrt: return kUnary<Sqrt<T>, T>(splats);
    case Op::kRsqrt: return kUnary<Rsqrt<T>, T>(splats);
    case Op::kFloor: return kEigen<eigen::scalar_floor_op<T>, T>(splats);
    case Op::kCeil: return kEigen<eigen::scalar_ceil_op<T>, T>(splats);
    case Op::kRint: return kEigen<eigen::scalar_rint_op<T>, T>(splats);
    case Op::kExp: return kUnary<Exp<T>, T>(splats);
    case Op::kLog: return kEigen<eigen::scalar_log_op<T>, T>(splats);
    case Op::kTanh: return kEigen<eigen::scalar_tanh_op<T>, T>(splats);
    case Op::kSigmoid: return kUnary<Sigmoid<T>, T>(splats);
    case Op::kExpm1: return kLongEigen<eigen::scalar_expm1_op<T>, T>(splats);
    case Op::kLog1p: return kLongEigen<eigen::scalar_log1p_op<T>, T>(splats);
    case Op::kSin: return kLongEigen<eigen::scalar_sin_op<T>, T>(splats);
    case Op::kCos: return kLongEigen<eigen::scalar_cos_op<T>, T>(splats);
    case Op::kTan: return kLongEigen<eigen::scalar_tan_op<T>, T>(splats);
    case Op::kAtan: return kLongEigen<eigen::scalar_atan_op<T>, T>(splats);
    case Op::kErfc: return kLongEigen<eigen::scalar_erfc_op<T>, T>(splats);
    case Op::kErf: return kLongEigen<eigen::scalar_erf_op<T>, T>(splats);
    case Op::kSoftplus: return kUnary<OutOfLine<Softplus<T>>, T>(splats);
    case Op::kPow: return kBinary<OutOfLine<FromEigen<T, eigen::scalar_pow_op<T, T>>>, T>(splats);
    case Op::kDiv: return kBinary<Div, T>(splats);
    case Op::kSquaredDifference: return kBinary<SquaredDifference, T>(splats);
    case Op::kMulNoNan: return kBinary<MulNoNan, T>(splats);
    case Op::kDivNoNan: return kBinary<DivNoNan, T>(splats);
    case Op::kTanhGrad: return kBinary<TanhGrad, T>(splats);
    case Op::kSigmoidGrad: return kBinary<SigmoidGrad, T>(splats);
    case Op::kReluGrad: return kBinary<ReluGrad, T>(splats);
    case Op::kAddAdd: return kChain<Add, Add, T>(splats);
    case Op::kAddSub: return kChain<Add, Sub, T>(splats);
    case Op::kAddSubFrom: return kChain<Add, SubFrom, T>(splats);
    case Op::kAddMul: return kChain<Add, Mul, T>(splats);
    case Op::kSubAdd: return kChain<Sub, Add, T>(splats);
    case Op::kSubSub: return kChain<Sub, Sub, T>(splats);
    case Op::kSubSubFrom: return kChain<Sub, SubFrom, T>(splats);
    case Op::kSubMul: return kChain<Sub, Mul, T>(splats);
    case Op::kMulAdd: return kChain<Mul, Add, T>(splats);
    case Op::kMulSub: return kChain<Mul, Sub, T>(splats);
    case Op::kMulSubFrom: return kChain<Mul, SubFrom, T>(splats);
    case Op::kMulMul: return kChain<Mul, Mul, T>(splats);
    default: return nullptr;
  }
}

template <class T>
Kernel FindNumberMap(Op op, int splats) {
  using B = Bits<T>;
  switch (op) {
    case Op::kSelect: return Map<Select, Values<B>, Flags<B>, Values<B>, Values<B>>::Find(splats);
    case Op::kNeg: return kUnary<Neg, T>(splats);
    case Op::kSign: return kUnary<Sign, T>(splats);
    case Op::kAdd: return kBinary<Add, T>(splats);
    case Op::kSub: return kBinary<Sub, T>(splats);
    case Op::kMul: return kBinary<Mul, T>(splats);
    case Op::kMax: return kBinary<Max, T>(splats);
    case Op::kMin: return kBinary<Min, T>(splats);
    case Op::kLess: return kComparison<Less, T>(splats);
    case Op::kLessEqual: return kComparison<LessEqual, T>(splats);
    case Op::kEqual: return kComparison<Equal, T>(splats);
    case Op::kNotEqual: return kComparison<NotEqual, T>(splats);
    default: break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    return FindRealMap<T>(op, splats);
  } else {
    switch (op) {
      case Op::kAbs: return kUnary<IntegerAbs, T>(splats);
      case Op::kFloorDiv: return FindDivision<T, false>(splats);
      case Op::kFloorMod: return FindDivision<T, true>(splats);
      default: return nullptr;
    }
  }
}

template <class T>
Kernel FindMapOf(Op op, int splats) {
  if (op == Op::kCopy) return kUnary<Copy, Bits<T>>(splats);
  if constexpr (std::is_integral_v<T>) {
    if (op == Op::kAnd) return kBinary<And, T>(splats);
    if (op == Op::kOr) return kBinary<Or, T>(splats);
    if (op == Op::kXor) return kBinary<Xor, T>(splats);
  }
  if constexpr (sizeof(T) == 1) {
    using V = Values<T>;
    return op == Op::kSelect ? Map<Select, V, V, V, V>::Find(splats) : nullptr;
  } else {
    return FindNumberMap<T>(op, splats);
  }
}
// clang-format on

Kernel FindMap(Op op, Type type, int splats) {
  return WithType(type, [&](auto value) { return FindMapOf<decltype(value)>(op, splats); });
}

template <class From, class To>
struct Convert {
  // One vector of the wider type.
  static constexpr int kCount =
      kVectorBytes / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));

  static SLUICE_INLINE To One(From value) { return sizeof(To) == 1 ? value != 0 : To(value); }

  static void Run(const Call& call) {
    const int64_t cols = call.cols;
    for (int64_t row = 0; row < call.rows; ++row) {
      To* out = reinterpret_cast<To*>(call.data[0] + row * call.stride[0]);
      const From* in = reinterpret_cast<const From*>(call.data[1] + row * call.stride[1]);
      int64_t col = 0;
      for (; col + kCount <= cols; col += kCount) Several(out + col, in + col);
      for (; col < cols; ++col) out[col] = One(in[col]);
    }
  }

  static SLUICE_INLINE void Several(To* out, const From* in) {
    const char* from = reinterpret_cast<const char*>(in);
    if constexpr (sizeof(From) == 1 && sizeof(To) > 1) {
      Write(out, Flags<To>::Load(from) != 0 ? Splat<To>(1) : Vector<To>{});
    } else if constexpr (sizeof(To) == 1 && sizeof(From) > 1) {
      Flags<From>::Store(reinterpret_cast<char*>(out), Values<From>::Load(from) != 0);
    } else {
      using Source = Vector<From, kCount * sizeof(From)>;
      using Result = Vector<To, kCount * sizeof(To)>;
      Write(out, __builtin_convertvector(Read<Source>(from), Result));
    }
  }
};

Kernel FindCast(Type from, Type to) {
  return WithType(from, [&](auto source) {
    return WithType(to,
                    [](auto result) { return Convert<decltype(source), decltype(result)>::Run; });
  });
}

}  // namespace
}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SIMD_MAP_KERNELS_H_
