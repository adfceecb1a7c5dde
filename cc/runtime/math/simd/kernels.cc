// Picks the kernels for this processor.

#include "cc/runtime/math/simd/kernels.h"

#include <cstdlib>
#include <memory>
#include <string_view>

namespace sluice::math {

extern const KernelSet baseline, avx2, avx512;

namespace {

const KernelSet& Widest() {
  const char* setting = std::getenv("SLUICE_MAX_ISA");
  const std::string_view limit = setting == nullptr ? "" : setting;
  if (limit == baseline.name || !__builtin_cpu_supports("avx2") ||
      !__builtin_cpu_supports("bmi2") || !__builtin_cpu_supports("fma")) {
    return baseline;
  }
  if (limit == avx2.name || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return avx2;
  }
  return avx512;
}

}  // namespace

char* Workspace() {
  struct alignas(64) Memory {
    char bytes[kWorkspaceBytes];
  };
  // Left uninitialised, so that only the pages in use take up memory.
  thread_local const std::unique_ptr<Memory> memory(new Memory);
  return memory->bytes;
}

const KernelSet& Kernels() {
  static const KernelSet& kernels = Widest();
  return kernels;
}

}  // namespace sluice::math
