// What each elementwise operation computes on one vector.
//
// Arithmetic is rounded after every operation, as in TensorFlow's kernels, and the transcendental
// functions are the Eigen ones that those kernels use, or as accurate.

#ifndef SLUICE_CC_RUNTIME_MATH_SIMD_OPERATIONS_H_
#define SLUICE_CC_RUNTIME_MATH_SIMD_OPERATIONS_H_

#include "cc/runtime/math/simd/vector.h"
#include "unsupported/Eigen/SpecialFunctions"

namespace sluice::math {
namespace {

#define SLUICE_OPERATION(Name, parameters, ...)  \
  struct Name {                                  \
    template <class V>                           \
    static SLUICE_INLINE auto Apply parameters { \
      return __VA_ARGS__;                        \
    }                                            \
  }

SLUICE_OPERATION(Copy, (V a), a);
SLUICE_OPERATION(Neg, (V a), -a);
SLUICE_OPERATION(Sign, (V a), a > 0 ? V{} + 1 : a < 0 ? V{} - 1 : a == 0 ? V{} : a);
SLUICE_OPERATION(Add, (V a, V b), V(a + b));
SLUICE_OPERATION(Sub, (V a, V b), a - b);
SLUICE_OPERATION(SubFrom, (V a, V b), b - a);
SLUICE_OPERATION(Mul, (V a, V b), V(a* b));
SLUICE_OPERATION(Div, (V a, V b), a / b);
// A NaN on either side wins.
SLUICE_OPERATION(Max, (V a, V b), b != b ? b : b > a ? b : a);
SLUICE_OPERATION(Min, (V a, V b), b != b ? b : b < a ? b : a);
SLUICE_OPERATION(SquaredDifference, (V a, V b), (a - b) * (a - b));
SLUICE_OPERATION(MulNoNan, (V a, V b), b == 0 ? V{} : a * b);
SLUICE_OPERATION(DivNoNan, (V a, V b), b == 0 ? V{} : a / b);
SLUICE_OPERATION(TanhGrad, (V y, V dy), dy * (1 - y * y));
SLUICE_OPERATION(SigmoidGrad, (V y, V dy), dy*(y * (1 - y)));
SLUICE_OPERATION(ReluGrad, (V dy, V x), dy*(x > 0 ? V{} + 1 : V{}));
SLUICE_OPERATION(And, (V a, V b), a& b);
SLUICE_OPERATION(Or, (V a, V b), a | b);
SLUICE_OPERATION(Xor, (V a, V b), a ^ b);
SLUICE_OPERATION(Less, (V a, V b), a < b);
SLUICE_OPERATION(LessEqual, (V a, V b), a <= b);
SLUICE_OPERATION(Equal, (V a, V b), a == b);
SLUICE_OPERATION(NotEqual, (V a, V b), a != b);
SLUICE_OPERATION(Select, (V flag, V a, V b), flag != 0 ? a : b);
SLUICE_OPERATION(IntegerAbs, (V a), a < 0 ? -a : a);

template <class First, class Second>
SLUICE_OPERATION(Then, (V a, V b, V c), Second::Apply(First::Apply(a, b), c));

#undef SLUICE_OPERATION

template <class T, class Functor>
struct FromEigen {
  template <class... V>
  static SLUICE_INLINE Vector<T> Apply(V... operands) {
    return Functor().packetOp(Packet<T>(operands)...);
  }
};

// Keeps one copy of a long function for all the kernels that use it.
template <class Operation>
struct OutOfLine {
  template <class... V>
  static __attribute__((noinline, flatten)) auto Apply(V... operands) {
    return Operation::Apply(operands...);
  }
};

template <class T>
struct Sqrt {
  // Eigen's AVX-512 root is an approximation; TensorFlow's is exact.
  static SLUICE_INLINE Vector<T> Apply(Vector<T> a) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {
      return _mm512_sqrt_ps(a);
    } else {
      return _mm512_sqrt_pd(a);
    }
#else
    return eigen::psqrt(Packet<T>(a));
#endif
  }
};

template <class T>
struct Rsqrt {
  static SLUICE_INLINE Vector<T> Apply(Vector<T> a) { return 1 / Sqrt<T>::Apply(a); }
};

template <class T>
struct Exp : FromEigen<T, eigen::scalar_exp_op<T>> {};
template <class T>
struct Sigmoid : FromEigen<T, eigen::scalar_logistic_op<T>> {};

#if defined(__AVX512F__)
// One instruction here scales by a power of two, overflow and all, which is most of Eigen's work.
template <>
struct Exp<float> {
  static SLUICE_INLINE Vector<float> Apply(Vector<float> a) {
    const auto multiply_add = [](__m512 x, __m512 y, float z) {
      return _mm512_fmadd_ps(x, y, Splat(z));
    };
    // In this order the clamps let NaN through.
    const __m512 x = _mm512_min_ps(Splat(128.f), _mm512_max_ps(Splat(-128.f), a));
    const __m512 n = _mm512_roundscale_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT);
    // x - n log(2), with the logarithm in two parts.
    const __m512 r =
        _mm512_fnmadd_ps(n, Splat(-1.90465430e-9f), _mm512_fnmadd_ps(n, Splat(0.693147182f), x));
    __m512 series = Splat(1.f / 5040);
    SLUICE_UNROLL
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
      series = multiply_add(series, r, term);
    return _mm512_scalef_ps(series, n);
  }
};

template <>
struct Sigmoid<float> {
  static SLUICE_INLINE Vector<float> Apply(Vector<float> a) {
    return 1 / (1 + Exp<float>::Apply(-a));
  }
};
#endif

template <class T>
struct Softplus {
  static SLUICE_INLINE Vector<T> Apply(Vector<T> a) {
    // Past log(epsilon) + 2 on either side, one term is lost in rounding.
    constexpr T kLimit = sizeof(T) == 4 ? 13.942385 : 34.04365338911715;
    const Vector<T> exp = Exp<T>::Apply(a);
    const Vector<T> log = eigen::plog1p(Packet<T>(exp));
    return a > kLimit ? a : a < -kLimit ? exp : log;
  }
};

}  // namespace
}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SIMD_OPERATIONS_H_
