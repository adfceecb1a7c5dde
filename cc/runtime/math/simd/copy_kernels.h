// Kernels that move elements without looking at them: strided copies, transposes and gathers.

#ifndef SLUICE_CC_RUNTIME_MATH_SIMD_COPY_KERNELS_H_
#define SLUICE_CC_RUNTIME_MATH_SIMD_COPY_KERNELS_H_

#include "cc/runtime/math/simd/vector.h"

namespace sluice::math {
namespace {

// Element (row, col) is at data + row * stride + col * step.
struct Matrix {
  SLUICE_INLINE char* At(int64_t row, int64_t col) const {
    return data + row * stride + col * step;
  }
  SLUICE_INLINE Matrix From(int64_t row, int64_t col) const { return {At(row, col), stride, step}; }

  char* data;
  int64_t stride, step;
};

template <class T>
void CopyElements(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  if (cols <= 4 && rows > cols) {
    return CopyElements<T>({to.data, to.step, to.stride}, {from.data, from.step, from.stride}, cols,
                           rows);
  }
  for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 4
    for (int64_t col = 0; col < cols; ++col) Write(to.At(row, col), Read<T>(from.At(row, col)));
  }
}

// Copies a square of one vector's width from contiguous columns to contiguous rows.
template <class T>
__attribute__((flatten)) void TransposeSquare(Matrix to, Matrix from) {
  eigen::PacketBlock<Packet<T>, kLanes<T>> square;
  SLUICE_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) square.packet[i] = Values<T>::Load(from.At(0, i));
  eigen::ptranspose(square);
  SLUICE_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) Values<T>::Store(to.At(i, 0), square.packet[i]);
}

// Transposes `Count` contiguous rows into, or out of, a dense matrix with `Count` columns. Returns
// how many elements of each row it has done.
template <class T, int Count, bool Splits>
int64_t Interleave(Matrix planes, char* mixed, int64_t length) {
  int64_t done = 0;
  for (; done + kLanes<T> <= length; done += kLanes<T>, mixed += Count * kVectorBytes) {
    // The compiler turns these loops into shuffles.
    T apart[Count][kLanes<T>], together[kLanes<T> * Count];
    if (Splits) __builtin_memcpy(together, mixed, sizeof together);
    SLUICE_UNROLL
    for (int i = 0; !Splits && i < Count; ++i)
      __builtin_memcpy(apart[i], planes.At(i, done), kVectorBytes);
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      SLUICE_UNROLL
      for (int i = 0; i < Count; ++i) {
        T &one = apart[i][lane], &other = together[lane * Count + i];
        Splits ? one = other : other = one;
      }
    }
    SLUICE_UNROLL
    for (int i = 0; Splits && i < Count; ++i)
      __builtin_memcpy(planes.At(i, done), apart[i], kVectorBytes);
    if (!Splits) __builtin_memcpy(mixed, together, sizeof together);
  }
  return done;
}

template <class T, bool Splits>
int64_t Interleave(Matrix planes, char* mixed, int64_t count, int64_t length) {
  return count == 2   ? Interleave<T, 2, Splits>(planes, mixed, length)
         : count == 3 ? Interleave<T, 3, Splits>(planes, mixed, length)
         : count == 4 ? Interleave<T, 4, Splits>(planes, mixed, length)
                      : 0;
}

template <class T>
void CopyMatrix(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  constexpr int kCount = kLanes<T>;
  if (to.step == sizeof(T) && from.step == sizeof(T)) {
    for (int64_t row = 0; row < rows; ++row) {
      int64_t col = 0;
      for (; col + kCount <= cols; col += kCount) {
        Values<T>::Store(to.At(row, col), Values<T>::Load(from.At(row, col)));
      }
      if (const int rest = cols - col; rest > 0) {
        Values<T>::Store(to.At(row, col), Values<T>::Load(from.At(row, col), rest), rest);
      }
    }
    return;
  }
  if constexpr (sizeof(T) > 1) {
    if (to.step == sizeof(T) && from.stride == sizeof(T) && rows >= kCount && cols >= kCount) {
      // The last square of each direction overlaps the one before it.
      for (int64_t row = 0; row < rows; row += kCount) {
        for (int64_t col = 0; col < cols; col += kCount) {
          const int64_t top = Smaller(row, rows - kCount), left = Smaller(col, cols - kCount);
          TransposeSquare<T>(to.From(top, left), from.From(top, left));
        }
      }
      return;
    }
    if (to.step == sizeof(T) && from.stride == sizeof(T)) {
      if (rows < cols && from.step == rows * sizeof(T)) {
        const int64_t done = Interleave<T, true>(to, from.data, rows, cols);
        return CopyElements<T>(to.From(0, done), from.From(0, done), rows, cols - done);
      }
      if (to.stride == cols * sizeof(T)) {
        const int64_t done =
            Interleave<T, false>({from.data, from.step, from.stride}, to.data, cols, rows);
        return CopyElements<T>(to.From(done, 0), from.From(done, 0), rows - done, cols);
      }
    }
  }
  CopyElements<T>(to, from, rows, cols);
}

template <class T>
void StridedCopy(const Call& call) {
  CopyMatrix<T>({call.data[0], call.stride[0], call.step[0]},
                {call.data[1], call.stride[1], call.step[1]}, call.rows, call.cols);
}

Kernel FindStridedCopy(int element_bytes) {
  return element_bytes == 8   ? StridedCopy<double>
         : element_bytes == 4 ? StridedCopy<float>
                              : StridedCopy<uint8_t>;
}

// `Bytes` is the length of a row, or 0 for any length.
template <class Index, int Bytes>
void Gather(const Call& call) {
  const int64_t rows = call.rows, bytes = Bytes ? Bytes : call.cols;
  const uint64_t limit = call.depth;
  const Matrix out = {call.data[0], call.stride[0]}, indices = {call.data[1], call.stride[1]};
  const Matrix table = {call.data[2], call.step[2]};
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t index = Read<Index>(indices.At(row, 0));
    if (static_cast<uint64_t>(index) >= limit) return Fail(call);
    __builtin_memcpy(out.At(row, 0), table.At(index, 0), bytes);
  }
}

template <class Index>
Kernel FindGatherBy(int64_t bytes) {
  return bytes == 4 ? Gather<Index, 4> : bytes == 8 ? Gather<Index, 8> : Gather<Index, 0>;
}

Kernel FindGather(Type index, int64_t row_bytes) {
  return index == Type::kInt32   ? FindGatherBy<int32_t>(row_bytes)
         : index == Type::kInt64 ? FindGatherBy<int64_t>(row_bytes)
                                 : nullptr;
}

}  // namespace
}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SIMD_COPY_KERNELS_H_
