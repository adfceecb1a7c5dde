// The vector kernels, as plain function pointers over raw memory.
//
// Every kernel takes a `Call`, so a program is an array of them. Kernels check no shapes, allocate
// nothing, and touch no byte outside their operands. This header must define no function: it is
// compiled with several instruction sets.

#ifndef SLUICE_CC_RUNTIME_MATH_SIMD_KERNELS_H_
#define SLUICE_CC_RUNTIME_MATH_SIMD_KERNELS_H_

#include <cstdint>

namespace sluice::math {

enum class Type : uint8_t { kFloat, kDouble, kInt32, kInt64, kBool };

// clang-format off
enum class Op : uint8_t {
  // One operand.
  kCopy, kNeg, kAbs, kSign, kSqrt, kRsqrt, kFloor, kCeil, kRint, kExp, kExpm1, kLog, kLog1p, kTanh,
  kSigmoid, kSoftplus, kSin, kCos, kTan, kAtan, kErfc, kErf,
  // Two operands.
  kAdd, kSub, kMul, kDiv, kMax, kMin, kPow, kSquaredDifference, kMulNoNan, kDivNoNan, kTanhGrad,
  kSigmoidGrad, kReluGrad, kAnd, kOr, kXor, kFloorDiv, kFloorMod,
  // Two operands, boolean result.
  kLess, kLessEqual, kEqual, kNotEqual,
  // Condition, then, else.
  kSelect,
  // Two operations in one pass, each rounded: kMulSub is a * b - c and kMulSubFrom is c - a * b.
  kAddAdd, kAddSub, kAddSubFrom, kAddMul, kSubAdd, kSubSub, kSubSubFrom, kSubMul,
  kMulAdd, kMulSub, kMulSubFrom, kMulMul,
};
// clang-format on

// What the kernels of one running program share.
struct Signals {
  // Set on an index out of range or an integer division by zero.
  bool failed = false;
  // Flips on every run. Products walk their matrix in alternate directions, so each run starts on
  // the part that the last one left in cache.
  bool backwards = false;
};

struct Call;
using Kernel = void (*)(const Call&);
inline constexpr int kMaxOperands = 4;

// One sweep over `rows` by `cols` elements. Operand 0 is the result. All distances are in bytes.
struct alignas(64) Call {
  Kernel kernel;
  int64_t cols;
  int64_t rows;
  char* data[kMaxOperands];
  int64_t depth;                 // The inner size of a product, or the limit of an index.
  int64_t stride[kMaxOperands];  // From one row to the next.
  int64_t step[3];               // Other distances, which each kernel describes.
  union {
    Signals* signals;
    const Call* inner;  // What a loop over leading axes repeats.
  };
};

// `splats` has bit i set if operand i + 1 repeats one element along each row. kSingle asks for a
// kernel that handles exactly one element.
inline constexpr int kSingle = 8;

// Memory of the calling thread, aligned to 64 bytes, into which products copy blocks.
inline constexpr int64_t kWorkspaceBytes = 512 << 10;
char* Workspace();

// Each look-up gives null where there is no kernel for the operation and type.
struct KernelSet {
  const char* name;
  int vector_bytes;
  int panel_bytes;  // How much of a row of B one pass of a product covers.

  // `type` is that of the last operand. If `depth` is set, the result may be padded to 64 bytes.
  Kernel (*map)(Op op, Type type, int splats);
  Kernel (*cast)(Type from, Type to);
  // Copies with columns step[0] apart in the result and step[1] apart in the source.
  Kernel (*strided_copy)(int element_bytes);
  // Row r of the result is row data[1][r] of data[2], whose rows are step[2] apart. `cols` counts
  // bytes.
  Kernel (*gather)(Type index, int64_t row_bytes);

  // Fold each row, or each column, with kAdd, kMul, kMax or kMin.
  Kernel (*reduce_rows)(Op op, Type type);
  Kernel (*reduce_cols)(Op op, Type type);
  // The first position of the kMax or kMin of each row, or each column, as int32.
  Kernel (*locate_in_rows)(Op op, Type type);
  Kernel (*locate_in_cols)(Op op, Type type);

  // C = A B, plus operand 3 unless that is null. A's columns are step[1] apart, B's are step[2]
  // apart, and B's panels step[0] apart. Unless `by_blocks`, the rows of a panel are contiguous.
  Kernel (*product)(Type type, int64_t rows, int64_t cols, bool by_blocks);
  // C = A B, where the rows of A and the columns of B are contiguous.
  Kernel (*dot_rows)(Type type);
  // C = A B, where A is one row and the rows of B are contiguous.
  Kernel (*add_rows)(Type type);
};

// The widest set that this processor runs and the variable SLUICE_MAX_ISA allows.
const KernelSet& Kernels();

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_SIMD_KERNELS_H_
