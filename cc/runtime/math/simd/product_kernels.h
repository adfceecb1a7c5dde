// Matrix products, built for loops: no set-up cost, and B may come already cut into panels.
//
// A tile of C stays in registers while one panel of B streams past it. Eigen's own product packs
// both operands on every call, which for a skinny A costs more than the arithmetic.

#ifndef SLUICE_CC_RUNTIME_MATH_SIMD_PRODUCT_KERNELS_H_
#define SLUICE_CC_RUNTIME_MATH_SIMD_PRODUCT_KERNELS_H_

#include <utility>

#include "cc/runtime/math/simd/copy_kernels.h"
#include "cc/runtime/math/simd/operations.h"
#include "cc/runtime/math/simd/vector.h"

namespace sluice::math {
namespace {

// A tile fills three quarters of the vector registers.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int kPanelBytes = kPanelVectors * kVectorBytes;

// The blocks that are copied to the workspace. Rows of A lie `kProductPitch` elements apart there,
// which spreads them over the sets of the cache.
constexpr int64_t kProductDepth = 256;
constexpr int64_t kProductRows = 192;
constexpr int64_t kProductPitch = kProductDepth + 16;
static_assert(kProductDepth * kPanelBytes + kProductRows * kProductPitch * sizeof(double) <=
              kWorkspaceBytes);

template <class T>
SLUICE_INLINE Vector<T> MultiplyAdd(Vector<T> a, Vector<T> b, Vector<T> c) {
  return eigen::pmadd(Packet<T>(a), Packet<T>(b), Packet<T>(c));
}

// `Ragged` says that the last vector of each row is partial.
template <class T, int Rows, int Vectors, bool Ragged>
class Tile {
 public:
  static __attribute__((flatten)) void Run(const Call& call) {
    // Small tiles keep several sums, so that each need not wait for the last multiplication.
    constexpr int kWays = Rows * Vectors <= 2 ? 4 : Rows * Vectors <= 4 ? 2 : 1;
    const int last = call.cols - (Vectors - 1) * kLanes<T>;
    const int64_t a_stride = call.stride[1], a_step = call.step[1], b_stride = call.stride[2];
    const char *a = call.data[1], *b = call.data[2];
    Vector<T> sums[kWays][Rows][Vectors] = {};
    const auto advance = [&](Vector<T>(&tile)[Rows][Vectors]) {
      Vector<T> panel[Vectors];
      SLUICE_UNROLL
      for (int v = 0; v < Vectors; ++v) panel[v] = Load(b, v, last);
      SLUICE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Vector<T> factor = Values<T>::Repeat(a + row * a_stride);
        SLUICE_UNROLL
        for (int v = 0; v < Vectors; ++v)
          tile[row][v] = MultiplyAdd<T>(factor, panel[v], tile[row][v]);
      }
      a += a_step;
      b += b_stride;
    };
    int64_t depth = call.depth;
    if constexpr (kWays > 1) {
      for (; depth >= kWays; depth -= kWays) {
        SLUICE_UNROLL
        for (int way = 0; way < kWays; ++way) advance(sums[way]);
      }
    }
    for (; depth > 0; --depth) advance(sums[0]);

    char* c = call.data[0];
    const int64_t c_stride = call.stride[0];
    const char* const addend = call.data[3];
    const int64_t addend_stride = call.stride[3];
    SLUICE_UNROLL
    for (int row = 0; row < Rows; ++row, c += c_stride) {
      SLUICE_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Vector<T> sum = sums[0][row][v];
        SLUICE_UNROLL
        for (int way = 1; way < kWays; ++way) sum += sums[way][row][v];
        if (addend != nullptr) sum += Load(addend + row * addend_stride, v, last);
        if (Ragged && v == Vectors - 1) {
          Values<T>::Store(c + v * kVectorBytes, sum, last);
        } else {
          Values<T>::Store(c + v * kVectorBytes, sum);
        }
      }
    }
  }

 private:
  static SLUICE_INLINE Vector<T> Load(const char* row, int v, int last) {
    const char* from = row + v * kVectorBytes;
    return Ragged && v == Vectors - 1 ? Values<T>::Load(from, last) : Values<T>::Load(from);
  }
};

template <class T, int... I>
SLUICE_INLINE Kernel TileAt(int index, std::integer_sequence<int, I...>) {
  static constexpr Kernel kTiles[] = {
      Tile<T, I % kTileRows + 1, I / kTileRows / 2 + 1, I / kTileRows % 2 != 0>::Run...};
  return kTiles[index];
}

template <class T>
SLUICE_INLINE Kernel FindTile(int rows, unsigned cols) {
  const int shape = (cols - 1) / kLanes<T> * 2 + (cols % kLanes<T> != 0);
  return TileAt<T>(shape * kTileRows + rows - 1,
                   std::make_integer_sequence<int, kTileRows * kPanelVectors * 2>());
}

// Runs `tile`, whose pointers are at its first row, down `rows` rows.
template <class T>
SLUICE_INLINE void RunTiles(Call& tile, int64_t rows) {
  while (rows > 0) {
    // Two tiles of middling height beat a full one and a thin one.
    const int height = rows <= kTileRows ? rows : rows < 2 * kTileRows ? (rows + 1) / 2 : kTileRows;
    // The processor does not foresee short runs that are far apart.
    if (tile.stride[0] >= 4 * kPanelBytes && height > 3) {
      for (int row = 0; row < height; ++row) {
        SLUICE_UNROLL
        for (int line = 0; line < kPanelBytes; line += 64) {
          __builtin_prefetch(tile.data[0] + row * tile.stride[0] + line, 1);
          if (tile.data[3] != nullptr)
            __builtin_prefetch(tile.data[3] + row * tile.stride[3] + line);
        }
      }
    }
    FindTile<T>(height, tile.cols)(tile);
    tile.data[3] += height * tile.stride[3];
    tile.data[0] += height * tile.stride[0];
    tile.data[1] += height * tile.stride[1];
    rows -= height;
  }
}

// Reads both operands where they are. B's rows are contiguous within a panel.
template <class T>
void ProductInPlace(const Call& call) {
  constexpr int64_t kWidth = kPanelBytes / sizeof(T);
  const int64_t panels = (call.cols + kWidth - 1) / kWidth;
  const bool backwards = call.signals->backwards;
  Call tile = call;
  for (int64_t i = 0; i < panels; ++i) {
    const int64_t panel = backwards ? panels - 1 - i : i;
    tile.cols = Smaller(kWidth, call.cols - panel * kWidth);
    tile.data[0] = call.data[0] + panel * kPanelBytes;
    tile.data[1] = call.data[1];
    tile.data[3] = call.data[3] == nullptr ? nullptr : call.data[3] + panel * kPanelBytes;
    tile.data[2] = call.data[2] + panel * call.step[0];
    RunTiles<T>(tile, call.rows);
  }
}

// Takes any strides and sizes, by copying one block of each operand at a time to the workspace: a
// panel of B, then kProductRows rows of A if those are not contiguous.
template <class T>
void ProductByBlocks(const Call& call) {
  constexpr int64_t kWidth = kPanelBytes / sizeof(T);
  const Matrix c = {call.data[0], call.stride[0], sizeof(T)};
  const Matrix a = {call.data[1], call.stride[1], call.step[1]};
  const Matrix b = {call.data[2], call.stride[2], call.step[2]};
  const Matrix b_block = {Workspace(), kPanelBytes, sizeof(T)};
  const Matrix a_block = {b_block.At(kProductDepth, 0), kProductPitch * sizeof(T), sizeof(T)};
  const bool copy_a = a.step != sizeof(T) && call.cols > kWidth;
  const int64_t band = copy_a ? kProductRows : 4 * kProductRows;
  Call tile = call;
  tile.stride[2] = kPanelBytes;
  tile.data[2] = b_block.data;
  for (int64_t top = 0; top < call.rows; top += band) {
    const int64_t rows = Smaller(band, call.rows - top);
    for (int64_t k = 0; k < call.depth; k += kProductDepth) {
      tile.depth = Smaller(kProductDepth, call.depth - k);
      const Matrix addend = k > 0 ? c : Matrix{call.data[3], call.stride[3], sizeof(T)};
      tile.stride[3] = addend.stride;
      if (copy_a) CopyMatrix<T>(a_block, a.From(top, k), rows, tile.depth);
      const Matrix left = copy_a ? a_block : a.From(top, k);
      tile.stride[1] = left.stride;
      tile.step[1] = left.step;
      for (int64_t col = 0; col < call.cols; col += kWidth) {
        tile.cols = Smaller(kWidth, call.cols - col);
        CopyMatrix<T>(b_block, b.From(k, col), tile.depth, tile.cols);
        tile.data[0] = c.At(top, col);
        tile.data[1] = left.data;
        tile.data[3] = addend.data == nullptr ? nullptr : addend.At(top, col);
        RunTiles<T>(tile, rows);
      }
    }
  }
}

template <class T>
Kernel FindProductOf(int64_t rows, int64_t cols, bool by_blocks) {
  if (by_blocks) return ProductByBlocks<T>;
  const bool one_tile = rows <= kTileRows && cols * sizeof(T) <= kPanelBytes;
  return one_tile ? FindTile<T>(rows, cols) : ProductInPlace<T>;
}

Kernel FindProduct(Type type, int64_t rows, int64_t cols, bool by_blocks) {
  return type == Type::kFloat    ? FindProductOf<float>(rows, cols, by_blocks)
         : type == Type::kDouble ? FindProductOf<double>(rows, cols, by_blocks)
                                 : nullptr;
}

// The products of one row of A with `Count` rows of B.
template <class T, int Count>
SLUICE_INLINE void Dots(char* out, const char* a, const char* b, int64_t b_stride, int64_t depth) {
  constexpr int kWays = Count == 1 ? 4 : 2;
  Vector<T> sums[kWays][Count] = {};
  const auto advance = [&](Vector<T>(&row)[Count], auto... count) {
    const Vector<T> left = Values<T>::Load(a, count...);
    SLUICE_UNROLL
    for (int i = 0; i < Count; ++i) {
      row[i] = MultiplyAdd<T>(left, Values<T>::Load(b + i * b_stride, count...), row[i]);
    }
    a += kVectorBytes;
    b += kVectorBytes;
  };
  for (; depth >= kWays * kLanes<T>; depth -= kWays * kLanes<T>) {
    SLUICE_UNROLL
    for (int way = 0; way < kWays; ++way) advance(sums[way]);
  }
  SLUICE_UNROLL
  for (int i = Count; i < kWays * Count; ++i) sums[0][i % Count] += sums[i / Count][i % Count];
  for (; depth >= kLanes<T>; depth -= kLanes<T>) advance(sums[0]);
  if (depth > 0) advance(sums[0], static_cast<int>(depth));
  SLUICE_UNROLL
  for (int i = 0; i < Count; ++i) Write(out + i * sizeof(T), FoldLanes<Add, T>(sums[0][i]));
}

template <class T>
__attribute__((flatten)) void DotRows(const Call& call) {
  constexpr int kGroup = 4;
  const int64_t groups = call.cols / kGroup, b_stride = call.step[2];
  const bool backwards = call.signals->backwards;
  const auto run = [&](auto count, int64_t col) {
    for (int64_t row = 0; row < call.rows; ++row) {
      Dots<T, decltype(count)::value>(call.data[0] + row * call.stride[0] + col * sizeof(T),
                                      call.data[1] + row * call.stride[1],
                                      call.data[2] + col * b_stride, b_stride, call.depth);
    }
  };
  for (int64_t i = 0; i < groups; ++i) {
    run(std::integral_constant<int, kGroup>(), (backwards ? groups - 1 - i : i) * kGroup);
  }
  for (int64_t col = groups * kGroup; col < call.cols; ++col)
    run(std::integral_constant<int, 1>(), col);
}

Kernel FindDotRows(Type type) {
  return type == Type::kFloat ? DotRows<float> : type == Type::kDouble ? DotRows<double> : nullptr;
}

// Adds `Count` rows of B, each times its element of A, to C.
template <class T, int Count>
SLUICE_INLINE void AddScaled(const Call& call, int64_t first) {
  Vector<T> factors[Count];
  SLUICE_UNROLL
  for (int i = 0; i < Count; ++i)
    factors[i] = Values<T>::Repeat(call.data[1] + (first + i) * call.step[1]);
  const int64_t b_stride = call.stride[2];
  const char* b = call.data[2] + first * b_stride;
  char* c = call.data[0];
  const auto advance = [&](auto... count) {
    Vector<T> sum = first == 0 ? Vector<T>{} : Values<T>::Load(c, count...);
    SLUICE_UNROLL
    for (int i = 0; i < Count; ++i)
      sum = MultiplyAdd<T>(factors[i], Values<T>::Load(b + i * b_stride, count...), sum);
    Values<T>::Store(c, sum, count...);
    b += kVectorBytes;
    c += kVectorBytes;
  };
  int64_t cols = call.cols;
  for (; cols >= kLanes<T>; cols -= kLanes<T>) advance();
  if (cols > 0) advance(static_cast<int>(cols));
}

template <class T>
__attribute__((flatten)) void AddRows(const Call& call) {
  constexpr int kGroup = 4;
  int64_t row = 0;
  for (; row + kGroup <= call.depth; row += kGroup) AddScaled<T, kGroup>(call, row);
  for (; row < call.depth; ++row) AddScaled<T, 1>(call, row);
}

Kernel FindAddRows(Type type) {
  return type == Type::kFloat ? AddRows<float> : type == Type::kDouble ? AddRows<double> : nullptr;
}

}  // namespace
}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SIMD_PRODUCT_KERNELS_H_
