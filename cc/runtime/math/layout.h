// Gives each temporary buffer of a scheduled recipe a place, reusing those of dead buffers.

#ifndef SLUICE_CC_RUNTIME_MATH_LAYOUT_H_
#define SLUICE_CC_RUNTIME_MATH_LAYOUT_H_

#include <cstdint>
#include <vector>

#include "cc/runtime/math/recipe.h"
#include "cc/runtime/math/schedule.h"

namespace sluice::math {

class Layout {
 public:
  enum class Area : uint8_t {
    kNone,
    kKept,     // Invariant results, which last from run to run.
    kScratch,  // Lasts for one run.
    kBlock,    // Holds one block of a pass. Each thread has such an area at the end of the scratch.
  };

  struct Place {
    Area area = Area::kNone;
    int64_t offset = 0;
    // The first and last entries of the schedule's order that use the buffer, and their stages.
    int first = -1, last = -1;
    int first_stage = -1, last_stage = -1;
    bool is_aligned = true;
  };

  void Plan(const Recipe& recipe, const Schedule& schedule);

  // Whether an output may be given the memory of an input of the same size. Both are external
  // numbers.
  bool CanOverwrite(const Recipe& recipe, const Schedule& schedule, int input, int output) const;

  // One for each buffer.
  std::vector<Place> places;
  int64_t kept_bytes = 0;
  int64_t scratch_bytes = 0;
  int64_t block_offset = 0;
  int64_t block_bytes = 0;

 private:
  struct Tenant {
    int64_t begin, end;
    int last;
  };

  // The lowest offset that is free from entry `first` to entry `last`.
  static int64_t Claim(std::vector<Tenant>& tenants, int64_t bytes, int first, int last);

  std::vector<Tenant> scratch_tenants_, block_tenants_;
};

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_LAYOUT_H_
