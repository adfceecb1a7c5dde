#include "cc/runtime/math/program.h"

#include <algorithm>
#include <utility>

namespace sluice::math {

void Program::Load(const Recipe& recipe, const Schedule& schedule, const Layout& layout) {
  kept_bytes_ = layout.kept_bytes;
  scratch_bytes_ = layout.scratch_bytes;
  invariant_stages_ = schedule.invariant_stages;
  stages_ = schedule.stages;
  bases_.assign(kAreas + recipe.externals.size(), nullptr);
  first_pointers_.assign(bases_.size(), -1);
  pointers_.clear();
  calls_.resize(schedule.order.size());
  for (const Stage& stage : schedule.stages) {
    if (stage.is_pass()) steppers_.resize(calls_.size());
    for (int entry = stage.begin; entry < stage.end; ++entry) {
      const Task& task = recipe.tasks[schedule.order[entry]];
      calls_[entry] = task.call;
      if (stage.is_pass()) steppers_[entry] = {task.axis, task.slices() / stage.units};
      for (int i = 0; i < task.arity; ++i) {
        const Task::Operand& operand = task.operands[i];
        const Buffer& buffer = recipe.buffers[operand.buffer];
        const Layout::Place& place = layout.places[operand.buffer];
        int base = place.area == Layout::Area::kKept ? kKept : kScratch;
        int64_t offset = operand.offset + place.offset;
        if (buffer.kind == Buffer::Kind::kExternal) {
          base = kAreas + buffer.position;
        } else if (buffer.kind == Buffer::Kind::kLiteral) {
          base = kLiterals;
          offset += buffer.position;
        }
        if (!stage.is_pass()) {
          if (i == 0 && task.may_pad) calls_[entry].depth = place.area != Layout::Area::kNone;
          const int next = std::exchange(first_pointers_[base], pointers_.size());
          pointers_.push_back({&calls_[entry].data[i], offset, next});
        } else if (Stepper& stepper = steppers_[entry]; place.area == Layout::Area::kBlock) {
          stepper.operands[i] = {base, offset + layout.block_offset, 0, layout.block_bytes};
        } else {
          stepper.operands[i] = {base, offset, operand.advance * stepper.slices_per_unit, 0};
        }
      }
    }
  }
  Move(kLiterals, fixtures_.literals.data());
  PlanTrial();
}

void Program::PlanTrial() {
  // Longer passes gain from a team on any machine.
  constexpr float kMaxPassNanoseconds = 12'000;
  float work = 0, longest = 0;
  for (size_t index = invariant_stages_; index < stages_.size(); ++index) {
    if (stages_[index].members == 1) continue;
    work += stages_[index].nanoseconds;
    longest = std::max(longest, stages_[index].nanoseconds);
  }
  trial_.reset();
  if (work > 0 && longest < kMaxPassNanoseconds) trial_.emplace(work);
}

int64_t Program::footprint() const {
  const int64_t per_call = 2 * sizeof(Call) + sizeof(Stage) + kMaxOperands * sizeof(Pointer);
  return sizeof(Program) + calls_.size() * per_call + fixtures_.literals.size();
}

void Program::RunPart(const Stage& stage, int part, int member) const {
  const int64_t end = std::min((part + 1) * stage.part, stage.units);
  for (int64_t start = part * stage.part; start < end; start += stage.block) {
    const int64_t units = std::min(stage.block, end - start);
    for (int entry = stage.begin; entry < stage.end; ++entry) {
      const Stepper& stepper = steppers_[entry];
      Call call = calls_[entry];
      call.*stepper.axis = units * stepper.slices_per_unit;
#pragma GCC unroll 4
      for (int i = 0; i < kMaxOperands; ++i) {
        const auto& operand = stepper.operands[i];
        call.data[i] = bases_[operand.base] + operand.offset + start * operand.per_unit +
                       member * operand.per_member;
      }
      call.kernel(call);
    }
  }
}

inline void Program::RunStages(int begin, int end, bool shares, Spawn spawn) {
  for (int index = begin; index < end; ++index) {
    const Stage& stage = stages_[index];
    if (!stage.is_pass()) {
      const Call* const last = calls_.data() + stage.end;
      for (const Call* call = calls_.data() + stage.begin; call != last; ++call)
        call->kernel(*call);
    } else if (stage.members == 1 || !shares || (stage.is_brief && !IsTeamWaiting()) ||
               IsDwarfedByKernel(stage.nanoseconds)) {
      for (int part = 0; part < stage.members * stage.parts_each; ++part) RunPart(stage, part, 0);
    } else {
      const auto work = [this, &stage](int part, int member) { RunPart(stage, part, member); };
      RunAsTeam(stage.members, stage.parts_each, work, spawn);
    }
  }
}

bool Program::Prepare(Spawn spawn) {
  RunStages(0, invariant_stages_, true, spawn);
  return !std::exchange(fixtures_.signals.failed, false);
}

bool Program::Run(Spawn spawn) {
  fixtures_.signals.backwards = !fixtures_.signals.backwards;
  const auto run = [&](bool shares) {
    RunStages(invariant_stages_, stages_.size(), shares, spawn);
  };
  trial_ ? trial_->Run(run) : run(true);
  return !std::exchange(fixtures_.signals.failed, false);
}

}  // namespace sluice::math
