#include "cc/runtime/math/steps/group.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"

namespace sluice::math {

bool Group::Bind(absl::Span<const Node* const> nodes, Binder& binder) {
  absl::flat_hash_map<const Wire*, int> numbers;
  std::vector<const Wire*> wires;
  std::vector<char> is_data, is_parameter;
  const auto number = [&](const Wire* wire) {
    const auto [found, is_new] = numbers.emplace(wire, wires.size());
    if (is_new) wires.push_back(wire);
    return found->second;
  };
  for (const Node* node : nodes) {
    for (const Wire* wire : node->outputs) number(wire);
  }
  const int computed = wires.size();
  for (const Node* node : nodes) {
    const Rule& rule = *RuleFor(*node);
    Member& member = members_.emplace_back(Member{rule.prepare(*node)});
    for (const Wire* wire : node->outputs) member.outputs.push_back(number(wire));
    for (int i = 0; i < node->inputs.size(); ++i) {
      const int wire = member.inputs.emplace_back(number(node->inputs[i]));
      if (rule.IsParameter(*node, i) && wire < computed) return false;
      is_data.resize(wires.size());
      is_parameter.resize(wires.size());
      (rule.IsParameter(*node, i) ? is_parameter : is_data)[wire] = true;
    }
  }
  views_.resize(wires.size());
  values_.resize(wires.size());
  std::vector<External> constants;
  for (int i = 0; i < wires.size(); ++i) {
    const Wire* wire = wires[i];
    if (i < computed) {
      if (binder.is_needed(wire)) outputs_.push_back({binder.output(wire), i});
      continue;
    }
    const Input input = binder.input(wire);
    values_[i] = &*input;
    if (wire->constant != nullptr) {
      if (is_data[i]) constants.push_back({&*input, i, nodes[0]->is_repeated});
      continue;
    }
    if (is_parameter[i]) parameters_.push_back(input);
    if (!is_data[i]) continue;
    sources_.push_back(input);
    externals_.push_back({&*input, i, wire->is_invariant && nodes[0]->is_repeated});
  }
  externals_.insert(externals_.end(), constants.begin(), constants.end());
  return true;
}

void Group::MakePlan(int threads, bool prepares, Plan& plan) {
  // Common enough to be worth sparing the exception.
  const auto is_empty = [](const Input& source) { return source->size() == 0; };
  plan.is_declined = std::any_of(sources_.begin(), sources_.end(), is_empty);
  try {
    if (!plan.is_declined) Lower(threads, prepares, plan);
  } catch (const Declined&) {
    plan.is_declined = true;
  }
}

void Group::Lower(int threads, bool prepares, Plan& plan) {
  builder_.Reset(threads, plan.program.fixtures());
  for (const auto& [value, wire, is_invariant] : externals_) {
    views_[wire] =
        builder_.Input(*TypeOf(value->dtype()), value->shape().dims(), prepares && is_invariant);
  }
  for (const Member& member : members_) {
    member.lowering({builder_, views_.data(), values_.data(), member.inputs, member.outputs});
  }
  plan.results.clear();
  for (const auto& [value, wire] : outputs_) {
    plan.results.push_back({Shape(views_[wire].shape()), value, builder_.Output(views_[wire])});
  }
  const Recipe& recipe = builder_.Finish();
  schedule_.Plan(recipe);
  layout_.Plan(recipe, schedule_);
  plan.program.Load(recipe, schedule_, layout_);

  plan.prepared.clear();
  for (int i = 0; i < externals_.size(); ++i) {
    const int stage = layout_.places[recipe.externals[i]].first_stage;
    if (i >= sources_.size()) {
      plan.program.Bind(i, externals_[i].value->data());
    } else if (0 <= stage && stage < schedule_.invariant_stages) {
      plan.prepared.push_back(externals_[i].value);
    }
  }
  ShareMemory(recipe, plan);
}

void Group::ShareMemory(const Recipe& recipe, Plan& plan) {
  holders_.assign(recipe.externals.size(), nullptr);
  is_spoken_for_.assign(recipe.externals.size(), false);
  for (int i = 0; i < externals_.size(); ++i) holders_[i] = externals_[i].value;
  plan.has_twins = false;
  for (Plan::Result& result : plan.results) {
    result.twin = holders_[result.external];
    plan.has_twins |= result.twin != nullptr;
    if (result.twin == nullptr) holders_[result.external] = result.value;
    is_spoken_for_[result.external] = true;
  }
  for (Plan::Result& result : plan.results) {
    const int64_t bytes = result.shape.size() * result.value->element_bytes();
    if (result.twin != nullptr || bytes <= Value::kInlineBytes) continue;
    for (int i = 0; i < sources_.size(); ++i) {
      const Input& source = sources_[i];
      if (is_spoken_for_[i] || externals_[i].is_invariant || !source.is_expiring() ||
          source->dtype() != result.value->dtype() || source->bytes() != bytes ||
          !layout_.CanOverwrite(recipe, schedule_, i, result.external)) {
        continue;
      }
      result.donor = &source;
      is_spoken_for_[i] = true;
      break;
    }
  }
}

}  // namespace sluice::math
