// Vectors of the widest kind that this translation unit is compiled for, and their loads and
// stores.
//
// Everything in this folder's kernel headers has internal linkage and avoids the standard library's
// inline functions, so no code for one instruction set can be linked into another.

#ifndef SLUICE_CC_RUNTIME_MATH_SIMD_VECTOR_H_
#define SLUICE_CC_RUNTIME_MATH_SIMD_VECTOR_H_

#include <immintrin.h>

#include <cstdint>
#include <type_traits>

#include "Eigen/Core"
#include "cc/runtime/math/simd/kernels.h"

#define SLUICE_INLINE inline __attribute__((always_inline))
#define SLUICE_UNROLL _Pragma("GCC unroll 16")

namespace sluice::math {
namespace {

namespace eigen = Eigen::internal;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::type;
template <class T>
using Packet = typename eigen::packet_traits<T>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
// The integer as wide as T, which comparisons of vectors yield.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, int64_t,
                                std::conditional_t<sizeof(T) == 4, int32_t, int8_t>>;

SLUICE_INLINE int64_t Smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class T>
SLUICE_INLINE T Read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
SLUICE_INLINE void Write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

template <class T>
SLUICE_INLINE Vector<T> Splat(T value) {
  return value - Vector<T>{};  // Unlike adding zero, this keeps the sign of -0.
}

template <class T>
SLUICE_INLINE Vector<Bits<T>> LaneNumbers() {
  Vector<Bits<T>> numbers;
#pragma GCC unroll 64
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Moves elements of type T between memory and vectors. The partial forms take a count of at most
// one vector, and load zeros past it.
template <class T>
struct Values {
  using Element = T;
  using V = Vector<T>;
  static constexpr int kCount = kLanes<T>;

  static SLUICE_INLINE V Load(const char* from) { return Read<V>(from); }
  static SLUICE_INLINE V Repeat(const char* from) { return Splat(Read<T>(from)); }
  static SLUICE_INLINE void Store(char* to, V value) { Write(to, value); }
  static SLUICE_INLINE void StoreFirst(char* to, V value) { Write<T>(to, value[0]); }

  static SLUICE_INLINE V Load(const char* from, int count) {
#if defined(__AVX512F__)
    const uint64_t mask = _bzhi_u64(-1, count);
    if constexpr (sizeof(T) == 8) return (V)_mm512_maskz_loadu_epi64(mask, from);
    if constexpr (sizeof(T) == 4) return (V)_mm512_maskz_loadu_epi32(mask, from);
    return (V)_mm512_maskz_loadu_epi8(mask, from);
#else
#if defined(__AVX2__)
    if constexpr (sizeof(T) >= 4) {
      return (V)_mm256_maskload_ps(reinterpret_cast<const float*>(from),
                                   (__m256i)(LaneNumbers<T>() < Bits<T>(count)));
    }
#endif
    return LoadEach(from, count);
#endif
  }

  static SLUICE_INLINE void Store(char* to, V value, int count) {
#if defined(__AVX512F__)
    // A wide store that straddles two cache lines is slow, however little of it is in use.
    if (count * sizeof(T) <= 16) {
      return _mm_mask_storeu_epi8(to, _bzhi_u32(-1, count * sizeof(T)),
                                  _mm512_castsi512_si128((__m512i)value));
    }
    const uint64_t mask = _bzhi_u64(-1, count);
    if constexpr (sizeof(T) == 8) return _mm512_mask_storeu_epi64(to, mask, (__m512i)value);
    if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_epi32(to, mask, (__m512i)value);
    _mm512_mask_storeu_epi8(to, mask, (__m512i)value);
#else
    StoreEach(to, value, count);  // AVX2's masked store is slower than this on AMD.
#endif
  }

 private:
  static __attribute__((noinline)) V LoadEach(const char* from, int count) {
    V value = {};
    SLUICE_UNROLL
    for (int lane = 0; lane < kCount; ++lane) {
      if (lane < count) value[lane] = Read<T>(from + lane * sizeof(T));
    }
    return value;
  }

  static __attribute__((noinline)) void StoreEach(char* to, V value, int count) {
    SLUICE_UNROLL
    for (int lane = 0; lane < kCount; ++lane) {
      if (lane < count) Write<T>(to + lane * sizeof(T), value[lane]);
    }
  }
};

// Moves one-byte booleans between memory and vectors with the lanes of T. Non-zero is true.
template <class T>
struct Flags {
  using Element = uint8_t;
  using V = Vector<Bits<T>>;
  static constexpr int kCount = kLanes<T>;

  static SLUICE_INLINE V Repeat(const char* from) { return Splat<Bits<T>>(*from); }
  static SLUICE_INLINE void StoreFirst(char* to, V value) { *to = value[0] & 1; }

#if defined(__AVX512F__)
  static SLUICE_INLINE V Load(const char* from, int count = kCount) {
    const __m128i bytes = _mm_maskz_loadu_epi8(_bzhi_u32(-1, count), from);
    return (V)(sizeof(T) == 8 ? _mm512_cvtepu8_epi64(bytes) : _mm512_cvtepu8_epi32(bytes));
  }

  static SLUICE_INLINE void Store(char* to, V value, int count = kCount) {
    const __m512i bits = (__m512i)(value & 1);
    _mm_mask_storeu_epi8(to, _bzhi_u32(-1, count),
                         sizeof(T) == 8 ? _mm512_cvtepi64_epi8(bits) : _mm512_cvtepi32_epi8(bits));
  }
#else
  static SLUICE_INLINE V Load(const char* from, int count = kCount) {
    uint64_t bytes = 0;
    __builtin_memcpy(&bytes, from, count);
#if defined(__AVX2__)
    const __m128i narrow = _mm_cvtsi64_si128(bytes);
    return (V)(sizeof(T) == 8 ? _mm256_cvtepu8_epi64(narrow) : _mm256_cvtepu8_epi32(narrow));
#else
    V value;
    SLUICE_UNROLL
    for (int lane = 0; lane < kCount; ++lane) value[lane] = bytes >> 8 * lane & 1;
    return value;
#endif
  }

  static SLUICE_INLINE void Store(char* to, V value, int count = kCount) {
#if defined(__AVX2__)
    const uint64_t signs =
        sizeof(T) == 8 ? _mm256_movemask_pd((__m256d)value) : _mm256_movemask_ps((__m256)value);
#else
    const uint64_t signs =
        sizeof(T) == 8 ? _mm_movemask_pd((__m128d)value) : _mm_movemask_ps((__m128)value);
#endif
    // Puts bit i in byte i, then turns each non-zero byte into 1.
    constexpr uint64_t kOnes = 0x0101010101010101;
    const uint64_t bytes = ((signs * kOnes & 0x8040201008040201) + 0x7f * kOnes) >> 7 & kOnes;
    __builtin_memcpy(to, &bytes, count);
  }
#endif
};

// Combines the lanes of a vector by halves.
template <class Combine, class T, int Bytes = kVectorBytes>
SLUICE_INLINE T FoldLanes(Vector<T, Bytes> value) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return Combine::Apply(T{value[0]}, T{value[1]});
  } else {
    const union {
      Vector<T, Bytes> whole;
      Vector<T, Bytes / 2> halves[2];
    } parts = {value};
    return FoldLanes<Combine, T, Bytes / 2>(Combine::Apply(parts.halves[0], parts.halves[1]));
  }
}

// Calls `visit` with a value of the C++ type that `type` stands for.
template <class Visit>
SLUICE_INLINE Kernel WithType(Type type, Visit visit) {
  switch (type) {
    case Type::kFloat:
      return visit(float{});
    case Type::kDouble:
      return visit(double{});
    case Type::kInt32:
      return visit(int32_t{});
    case Type::kInt64:
      return visit(int64_t{});
    case Type::kBool:
      return visit(uint8_t{});
  }
  return nullptr;
}

SLUICE_INLINE void Fail(const Call& call) {
  __atomic_store_n(&call.signals->failed, true, __ATOMIC_RELAXED);
}

}  // namespace
}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SIMD_VECTOR_H_
