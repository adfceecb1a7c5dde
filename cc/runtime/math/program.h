// A recipe made ready to run: kernel calls with their addresses filled in.
//
// The caller supplies all the memory. Only the calls that use a buffer are touched when it moves.

#ifndef SLUICE_CC_RUNTIME_MATH_PROGRAM_H_
#define SLUICE_CC_RUNTIME_MATH_PROGRAM_H_

#include <cstdint>
#include <vector>

#include "cc/runtime/math/layout.h"
#include "cc/runtime/math/recipe.h"
#include "cc/runtime/math/schedule.h"
#include "cc/runtime/math/team.h"

namespace sluice::math {

class Program {
 public:
  // `recipe` must stay as it is until the next call.
  void Load(Recipe& recipe);

  // The memory needed besides the external buffers, both aligned to 64 bytes. What is kept must
  // last from `Prepare` to the last `Run`.
  int64_t kept_bytes() const { return layout_.kept_bytes; }
  int64_t scratch_bytes() const { return layout_.scratch_bytes; }

  // Whether `Prepare` reads an input.
  bool IsPrepared(int external) const;
  bool CanOverwrite(int input, int output) const;

  void Bind(int external, const char* data) { Move(external + kAreas, data); }
  void BindKept(char* data) { Move(kKept, data); }
  void BindScratch(char* data) { Move(kScratch, data); }

  // Computes what depends only on invariant inputs. Both return false on an index out of range or
  // a division by zero.
  bool Prepare(Spawn spawn) { return RunStages(0, schedule_.invariant_stages, spawn); }
  bool Run(Spawn spawn) {
    return RunStages(schedule_.invariant_stages, schedule_.stages.size(), spawn);
  }

 private:
  enum Base { kKept, kScratch, kLiterals, kAreas };

  // An address in a call that runs whole.
  struct Pointer {
    char** address;
    int64_t offset;
  };
  // How a call of a pass finds the addresses for a block. Passes are never written to while they
  // run, so other cores keep their copies of them.
  struct Stepper {
    int64_t Call::* axis;
    int64_t slices_per_unit;
    struct {
      int base;
      int64_t offset, per_unit, per_member;
    } operands[kMaxOperands];
  };

  void Move(int base, const char* data) {
    if (bases_[base] == data) return;
    char* const start = bases_[base] = const_cast<char*>(data);
    for (const Pointer& pointer : pointers_[base]) *pointer.address = start + pointer.offset;
  }

  bool RunStages(int begin, int end, Spawn spawn);
  void RunPart(const Stage& stage, int part, int member) const;

  Recipe* recipe_ = nullptr;
  Schedule schedule_;
  Layout layout_;
  // In the order of the schedule.
  std::vector<Call> calls_;
  std::vector<Stepper> steppers_;
  // By base: the areas, then the external buffers.
  std::vector<char*> bases_;
  std::vector<std::vector<Pointer>> pointers_;
  std::vector<int> external_buffers_;
};

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_PROGRAM_H_
