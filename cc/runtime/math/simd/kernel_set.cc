// Compiled once for each instruction set. The table is constant data, so loading the library runs
// no instruction that the processor might lack.

#include "cc/runtime/math/simd/copy_kernels.h"
#include "cc/runtime/math/simd/kernels.h"
#include "cc/runtime/math/simd/map_kernels.h"
#include "cc/runtime/math/simd/product_kernels.h"
#include "cc/runtime/math/simd/reduce_kernels.h"

#define SLUICE_QUOTE(name) #name
#define SLUICE_NAME_OF(name) SLUICE_QUOTE(name)

namespace sluice::math {

extern const KernelSet SLUICE_INSTRUCTION_SET;
constexpr KernelSet SLUICE_INSTRUCTION_SET = {
    SLUICE_NAME_OF(SLUICE_INSTRUCTION_SET),
    kVectorBytes,
    kPanelBytes,
    FindMap,
    FindCast,
    FindStridedCopy,
    FindGather,
    FindReduction<ReduceRows>,
    FindReduction<ReduceCols>,
    FindLocator<LocateInRows>,
    FindLocator<LocateInCols>,
    FindProduct,
    FindDotRows,
    FindAddRows,
};

}  // namespace sluice::math
