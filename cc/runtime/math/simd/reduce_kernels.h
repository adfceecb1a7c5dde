// Kernels that fold a matrix along its rows or its columns, or find where its extremes are.
//
// The order of folding depends on the sizes alone, so results are the same on every run.

#ifndef SLUICE_CC_RUNTIME_MATH_SIMD_REDUCE_KERNELS_H_
#define SLUICE_CC_RUNTIME_MATH_SIMD_REDUCE_KERNELS_H_

#include <limits>

#include "cc/runtime/math/simd/operations.h"
#include "cc/runtime/math/simd/vector.h"

namespace sluice::math {
namespace {

template <class Combine, class T>
constexpr T Identity() {
  using Limits = std::numeric_limits<T>;
  if (std::is_same_v<Combine, Add>) return 0;
  if (std::is_same_v<Combine, Mul>) return 1;
  if (std::is_same_v<Combine, Min>)
    return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
}

template <class Combine, class T>
SLUICE_INLINE T FoldRow(const char* in, int64_t cols, T start) {
  constexpr int kCount = kLanes<T>;
  if (cols <= 4) {
    for (int col = 0; col < cols; ++col)
      start = Combine::Apply(start, Read<T>(in + col * sizeof(T)));
    return start;
  }
  const Vector<T> identity = Splat(start);
  Vector<T> total = identity;
  if (cols >= 4 * kCount) {
    Vector<T> totals[] = {identity, identity, identity, identity};
    for (; cols >= 4 * kCount; cols -= 4 * kCount, in += 4 * kVectorBytes) {
      SLUICE_UNROLL
      for (int i = 0; i < 4; ++i) {
        totals[i] = Combine::Apply(totals[i], Values<T>::Load(in + i * kVectorBytes));
      }
    }
    total =
        Combine::Apply(Combine::Apply(totals[0], totals[1]), Combine::Apply(totals[2], totals[3]));
  }
  for (; cols >= kCount; cols -= kCount, in += kVectorBytes) {
    total = Combine::Apply(total, Values<T>::Load(in));
  }
  if (cols > 0) {
    const Vector<T> rest = Values<T>::Load(in, cols);
    total = Combine::Apply(total, LaneNumbers<T>() < Bits<T>(cols) ? rest : identity);
  }
  return FoldLanes<Combine, T>(total);
}

template <class Combine, class T>
struct ReduceRows {
  static void Run(const Call& call) {
    constexpr T kStart = Identity<Combine, T>();
    for (int64_t row = 0; row < call.rows; ++row) {
      Write(call.data[0] + row * call.stride[0],
            FoldRow<Combine>(call.data[1] + row * call.stride[1], call.cols, kStart));
    }
  }
};

// Wide strips hide the latency of each step down a column.
template <class Fold, class T>
SLUICE_INLINE void ByStrips(const Call& call) {
  constexpr int kCount = kLanes<T>;
  int64_t col = 0;
  for (; col + 4 * kCount <= call.cols; col += 4 * kCount) Fold::template Strip<4>(call, col);
  if (col + 2 * kCount <= call.cols) {
    Fold::template Strip<2>(call, col);
    col += 2 * kCount;
  }
  if (col + kCount <= call.cols) {
    Fold::template Strip<1>(call, col);
    col += kCount;
  }
  if (col < call.cols) Fold::template Strip<1>(call, col, static_cast<int>(call.cols - col));
}

template <class Combine, class T>
struct ReduceCols {
  static void Run(const Call& call) {
    // Long rows are taken a few at a time, so that each is read front to back. `depth` counts the
    // rows that are already in the result.
    const int64_t height = call.cols * sizeof(T) > 8 * kVectorBytes ? 8 : call.rows;
    if (height >= call.rows) return ByStrips<ReduceCols, T>(call);
    for (Call band = call; band.depth < call.rows; band.depth += height) {
      band.rows = Smaller(height, call.rows - band.depth);
      band.data[1] = call.data[1] + band.depth * call.stride[1];
      ByStrips<ReduceCols, T>(band);
    }
  }

  template <int Vectors, class... Count>
  static SLUICE_INLINE void Strip(const Call& call, int64_t col, Count... count) {
    constexpr T kStart = Identity<Combine, T>();
    Vector<T> totals[Vectors];
    char* out = call.data[0] + col * sizeof(T);
    SLUICE_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      totals[i] =
          call.depth == 0 ? Splat(kStart) : Values<T>::Load(out + i * kVectorBytes, count...);
    }
    const char* in = call.data[1] + col * sizeof(T);
    for (int64_t row = 0; row < call.rows; ++row, in += call.stride[1]) {
      SLUICE_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        totals[i] = Combine::Apply(totals[i], Values<T>::Load(in + i * kVectorBytes, count...));
      }
    }
    SLUICE_UNROLL
    for (int i = 0; i < Vectors; ++i) Values<T>::Store(out + i * kVectorBytes, totals[i], count...);
  }
};

template <template <class, class> class Reduce>
Kernel FindReduction(Op op, Type type) {
  return WithType(type, [&](auto value) -> Kernel {
    using T = decltype(value);
    if constexpr (sizeof(T) > 1) {
      if (op == Op::kAdd) return Reduce<Add, T>::Run;
      if (op == Op::kMul) return Reduce<Mul, T>::Run;
    }
    return op == Op::kMax ? Reduce<Max, T>::Run : op == Op::kMin ? Reduce<Min, T>::Run : nullptr;
  });
}

// As in TensorFlow, the search starts at position 0 with the worst finite value, and NaN never
// wins.
template <bool Largest, class T>
struct Search {
  static constexpr T kWorst =
      Largest ? std::numeric_limits<T>::lowest() : std::numeric_limits<T>::max();

  template <class V>
  static SLUICE_INLINE auto Beats(V challenger, V best) {
    return Largest ? challenger > best : challenger < best;
  }

  template <class V>
  static SLUICE_INLINE V Apply(V best, V challenger) {
    return Beats(challenger, best) ? challenger : best;
  }
};

template <bool Largest, class T>
struct LocateInRows {
  using S = Search<Largest, T>;

  static void Run(const Call& call) {
    for (int64_t row = 0; row < call.rows; ++row) {
      const char* in = call.data[1] + row * call.stride[1];
      const T best = FoldRow<S>(in, call.cols, S::kWorst);
      Write<int32_t>(call.data[0] + row * call.stride[0],
                     best == S::kWorst ? 0 : Find(in, call.cols, best));
    }
  }

  static SLUICE_INLINE int32_t Find(const char* in, int64_t cols, T wanted) {
    const Vector<Bits<T>> none = Splat<Bits<T>>(cols);
    Vector<Bits<T>> first = none, positions = LaneNumbers<T>();
    for (int64_t col = 0; col < cols; col += kLanes<T>, positions += kLanes<T>) {
      const Vector<T> values =
          Values<T>::Load(in + col * sizeof(T), Smaller(cols - col, kLanes<T>));
      first = Min::Apply(first, values == wanted ? positions : none);
    }
    return FoldLanes<Min, Bits<T>>(first);
  }
};

template <bool Largest, class T>
struct LocateInCols {
  using S = Search<Largest, T>;

  static void Run(const Call& call) { ByStrips<LocateInCols, T>(call); }

  template <int Vectors>
  static SLUICE_INLINE void Strip(const Call& call, int64_t col, int count = kLanes<T>) {
    Vector<T> best[Vectors];
    Vector<Bits<T>> where[Vectors] = {}, here = {};
    SLUICE_UNROLL
    for (int i = 0; i < Vectors; ++i) best[i] = Splat(S::kWorst);
    const char* in = call.data[1] + col * sizeof(T);
    for (int64_t row = 0; row < call.rows; ++row, in += call.stride[1], here += 1) {
      SLUICE_UNROLL
      for (int i = 0; i < Vectors; ++i) {
        const char* from = in + i * kVectorBytes;
        const Vector<T> values =
            count == kLanes<T> ? Values<T>::Load(from) : Values<T>::Load(from, count);
        where[i] = S::Beats(values, best[i]) ? here : where[i];
        best[i] = S::Apply(best[i], values);
      }
    }
    SLUICE_UNROLL
    for (int i = 0; i < Vectors; ++i, col += kLanes<T>) {
      Vector<int32_t> narrow = {};
      Write(&narrow,
            __builtin_convertvector(where[i], Vector<int32_t, kLanes<T> * sizeof(int32_t)>));
      Values<int32_t>::Store(call.data[0] + col * sizeof(int32_t), narrow, count);
    }
  }
};

template <template <bool, class> class Locate>
Kernel FindLocator(Op op, Type type) {
  return WithType(type, [&](auto value) -> Kernel {
    using T = decltype(value);
    if constexpr (sizeof(T) > 1)
      return op == Op::kMax ? Locate<true, T>::Run : Locate<false, T>::Run;
    return nullptr;
  });
}

}  // namespace
}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SIMD_REDUCE_KERNELS_H_
