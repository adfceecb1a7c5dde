#include "cc/runtime/math/layout.h"

#include <algorithm>

namespace sluice::math {
namespace {

int64_t WholeLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

int64_t Layout::Claim(std::vector<Tenant>& tenants, int64_t bytes, int first, int last) {
  const auto has_left = [&](const Tenant& tenant) { return tenant.last < first; };
  tenants.erase(std::remove_if(tenants.begin(), tenants.end(), has_left), tenants.end());
  int64_t offset = 0;
  auto next = tenants.begin();
  for (; next != tenants.end() && next->begin < offset + bytes; ++next) offset = next->end;
  tenants.insert(next, {offset, offset + bytes, last});
  return offset;
}

void Layout::Plan(const Recipe& recipe, const Schedule& schedule) {
  places.assign(recipe.buffers.size(), {});
  const auto visit_operands = [&](auto visit) {
    for (int index = 0; index < schedule.stages.size(); ++index) {
      for (int entry = schedule.stages[index].begin; entry < schedule.stages[index].end; ++entry) {
        const Task& task = recipe.tasks[schedule.order[entry]];
        for (int i = 0; i < task.arity; ++i) visit(index, entry, task, task.operands[i]);
      }
    }
  };
  visit_operands([&](int stage, int entry, const Task& task, const Task::Operand& operand) {
    Place& place = places[operand.buffer];
    if (place.first < 0) place = {Area::kNone, 0, entry, entry, stage};
    place.last = entry;
    place.last_stage = stage;
    place.is_aligned &= IsAligned(recipe, task, operand);
  });

  kept_bytes = scratch_bytes = block_bytes = 0;
  scratch_tenants_.clear();
  block_tenants_.clear();
  int members = 1;
  visit_operands([&](int index, int, const Task&, const Task::Operand& operand) {
    const Buffer& buffer = recipe.buffers[operand.buffer];
    Place& place = places[operand.buffer];
    if (place.area != Area::kNone || buffer.kind != Buffer::Kind::kTemporary) return;
    const Stage &stage = schedule.stages[index], &last_stage = schedule.stages[place.last_stage];
    int64_t bytes = WholeLines(buffer.bytes);
    if (index < schedule.invariant_stages && place.last_stage >= schedule.invariant_stages) {
      place.area = Area::kKept;
      place.offset = kept_bytes;
      kept_bytes += bytes;
    } else if (stage.is_pass() && place.last_stage == index && place.is_aligned) {
      bytes = WholeLines(buffer.bytes / stage.units * std::min(stage.block, stage.units));
      place.area = Area::kBlock;
      place.offset = Claim(block_tenants_, bytes, place.first, place.last);
      block_bytes = std::max(block_bytes, place.offset + bytes);
      members = std::max(members, stage.members);
    } else {
      // All the tasks of a pass are under way at once.
      place.area = Area::kScratch;
      place.offset = Claim(scratch_tenants_, bytes, stage.is_pass() ? stage.begin : place.first,
                           last_stage.is_pass() ? last_stage.end - 1 : place.last);
      scratch_bytes = std::max(scratch_bytes, place.offset + bytes);
    }
  });
  block_offset = scratch_bytes;
  // A gap keeps one core's prefetcher out of the next core's lines.
  if (members > 1) block_bytes += 4096;
  scratch_bytes += members * block_bytes;
}

bool Layout::CanOverwrite(const Recipe& recipe, const Schedule& schedule, int input,
                          int output) const {
  const Place &read = places[recipe.externals[input]], &written = places[recipe.externals[output]];
  if (recipe.may_fail || read.first < 0) return false;
  if (read.last_stage != written.first_stage) return read.last_stage < written.first_stage;
  const Stage& stage = schedule.stages[read.last_stage];
  const bool is_interleaved = stage.is_pass() && stage.end - stage.begin > 1;
  if (is_interleaved && !(read.is_aligned && written.is_aligned)) return false;
  if (read.last != written.first) return read.last < written.first;
  // One task does both, so it must write each element just after reading it.
  const Task& task = recipe.tasks[schedule.order[read.last]];
  for (int i = 1; i < task.arity; ++i) {
    if (task.operands[i].buffer == recipe.externals[input] && !task.operands[i].is_in_step)
      return false;
  }
  return true;
}

}  // namespace sluice::math
