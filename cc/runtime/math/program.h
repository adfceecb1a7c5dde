// A recipe made ready to run: kernel calls with their addresses filled in.
//
// The caller supplies all the memory. Only the calls that use a buffer are touched when it moves.

#ifndef SLUICE_CC_RUNTIME_MATH_PROGRAM_H_
#define SLUICE_CC_RUNTIME_MATH_PROGRAM_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "cc/runtime/math/layout.h"
#include "cc/runtime/math/recipe.h"
#include "cc/runtime/math/schedule.h"
#include "cc/runtime/math/sharing_trial.h"
#include "cc/runtime/math/team.h"

namespace sluice::math {

class Program {
 public:
  Program() = default;
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  // For the builder of the recipe that is loaded next.
  Fixtures& fixtures() { return fixtures_; }
  void Load(const Recipe& recipe, const Schedule& schedule, const Layout& layout);

  // Roughly, the memory that the program itself takes.
  int64_t footprint() const;

  // The memory needed besides the external buffers, both aligned to 64 bytes. What is kept must
  // last from `Prepare` to the last `Run`.
  int64_t kept_bytes() const { return kept_bytes_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }

  void Bind(int external, const char* data) { Move(external + kAreas, data); }
  void BindKept(const char* data) { Move(kKept, data); }
  void BindScratch(const char* data) { Move(kScratch, data); }

  // Computes what depends only on invariant inputs. Both return false on an index out of range or
  // a division by zero.
  bool Prepare(Spawn spawn);
  bool Run(Spawn spawn);

 private:
  enum Base { kNull, kKept, kScratch, kLiterals, kAreas };

  // An address in a call that runs whole.
  struct Pointer {
    char** address;
    int64_t offset;
    int next;  // The next one into the same memory, or -1.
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
    for (int i = first_pointers_[base]; i >= 0; i = pointers_[i].next)
      *pointers_[i].address = start + pointers_[i].offset;
  }

  void RunStages(int begin, int end, bool shares, Spawn spawn);
  void PlanTrial();
  void RunPart(const Stage& stage, int part, int member) const;

  int64_t kept_bytes_ = 0, scratch_bytes_ = 0;
  int invariant_stages_ = 0;
  std::vector<Stage> stages_;
  // In the order of the schedule.
  std::vector<Call> calls_;
  std::vector<Stepper> steppers_;
  // By base: the areas, then the external buffers.
  std::vector<char*> bases_;
  std::vector<int> first_pointers_;
  std::vector<Pointer> pointers_;
  std::optional<SharingTrial> trial_;
  Fixtures fixtures_;
};

}  // namespace sluice::math

#endif  // SLUICE_CC_RUNTIME_MATH_PROGRAM_H_
