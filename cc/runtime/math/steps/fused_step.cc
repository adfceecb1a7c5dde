#include "cc/runtime/math/steps/fused_step.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "cc/runtime/math/program.h"
#include "cc/runtime/math/steps/lowering.h"
#include "cc/runtime/math/steps/thread_pool.h"

namespace sluice::math {
namespace {

// More scratch than this is handed back after each run, for other steps to use.
constexpr int64_t kMaxHeldScratchBytes = 64 << 10;
// After this many changes of shape in one call, preparing invariants no longer pays.
constexpr int kMaxChanges = 3;

// Whether a value still is what `copy` shared.
bool IsUnchanged(const Value& value, const Value& copy) {
  if (copy.holds_buffer()) return value.data() == copy.data();
  return value.bytes() <= Value::kInlineBytes &&
         std::memcmp(value.data(), copy.data(), value.bytes()) == 0;
}

class FusedStep final : public Step {
 public:
  // Returns false if a parameter is computed within the group.
  bool Bind(absl::Span<const Node* const> nodes, Binder& binder);

  bool Run(Frame& frame) override;
  void Finish(Frame& frame) override;

 private:
  struct Member {
    Lowering lowering;
    std::vector<int> inputs, outputs;
  };
  struct Source {
    Shape shape;
    Input input;
    int wire;
    bool is_invariant;
    int external = -1;
  };
  struct Parameter {
    Input input;
    Shape shape;
    std::vector<char> bytes;
  };
  struct Result {
    Shape shape;
    Value* value;
    int wire;
    int external = -1;
    // The input or earlier result that has the same elements.
    const Value* twin = nullptr;
    // An input whose memory this result may take.
    const Input* donor = nullptr;
  };
  // An invariant input that the program has been prepared for.
  struct Witness {
    explicit Witness(const Value& value) : value(value), copy(value.dtype()) {}

    const Value& value;
    Value copy;
  };

  bool Fits() const;
  void Rebuild(Frame& frame);
  void Build(Frame& frame);
  void PlanResults();
  bool AllocateResults(Frame& frame);
  bool Prepare(Frame& frame, Spawn spawn);
  void Forget(Frame& frame);
  static char* Reserve(Frame& frame, Value& memory, int64_t bytes);

  std::vector<Source> sources_, constants_;
  std::vector<Parameter> parameters_;
  std::vector<Result> results_;
  std::deque<Witness> witnesses_;
  bool is_built_ = false, is_declined_ = false, is_prepared_ = false, has_twins_ = false;
  // Changes of shape in this call, or -1 before its first run.
  int changes_ = -1;
  Program program_;
  Value kept_{tensorflow::DT_UINT8}, scratch_{tensorflow::DT_UINT8};

  std::vector<Member> members_;
  // By wire.
  std::vector<View> views_;
  std::vector<const Value*> values_;
  Builder builder_;
};

bool FusedStep::Bind(absl::Span<const Node* const> nodes, Binder& binder) {
  absl::flat_hash_map<const Wire*, int> numbers;
  std::vector<const Wire*> wires;
  std::vector<bool> is_data, is_parameter;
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
  for (int i = 0; i < wires.size(); ++i) {
    const Wire* wire = wires[i];
    if (i < computed) {
      if (binder.is_needed(wire)) results_.push_back({Shape(), binder.output(wire), i});
      continue;
    }
    const Input input = binder.input(wire);
    values_[i] = &*input;
    const bool is_constant = wire->constant != nullptr;
    if (is_parameter[i] && !is_constant) parameters_.push_back({input});
    if (is_data[i])
      (is_constant ? constants_ : sources_).push_back({Shape(), input, i, wire->is_invariant});
  }
  return true;
}

bool FusedStep::Fits() const {
  for (const Source& source : sources_) {
    if (source.input->shape() != source.shape) return false;
  }
  for (const Parameter& parameter : parameters_) {
    if (parameter.input->shape() != parameter.shape ||
        !std::equal(parameter.bytes.begin(), parameter.bytes.end(), parameter.input->data())) {
      return false;
    }
  }
  return is_built_;
}

void FusedStep::Rebuild(Frame& frame) {
  if (changes_ >= 0 && changes_ < kMaxChanges) ++changes_;
  for (Source& source : sources_) source.shape = source.input->shape();
  for (Parameter& parameter : parameters_) {
    parameter.shape = parameter.input->shape();
    parameter.bytes.assign(parameter.input->data(),
                           parameter.input->data() + parameter.input->bytes());
  }
  Forget(frame);
  is_built_ = true;
  try {
    Build(frame);
    is_declined_ = false;
  } catch (const Declined&) {
    is_declined_ = true;
  }
}

void FusedStep::Build(Frame& frame) {
  builder_.Reset(PoolSize(frame));
  const bool prepares = changes_ < kMaxChanges;
  int externals = 0;
  for (std::vector<Source>* group : {&sources_, &constants_}) {
    for (Source& source : *group) {
      const bool is_invariant = prepares && (source.is_invariant || group == &constants_);
      views_[source.wire] = builder_.Input(*TypeOf(source.input->dtype()),
                                           source.input->shape().dims(), is_invariant);
      source.external = externals++;
    }
  }
  for (const Member& member : members_) {
    member.lowering({builder_, views_.data(), values_.data(), member.inputs, member.outputs});
  }
  for (Result& result : results_) {
    result.shape = Shape(views_[result.wire].shape());
    result.external = builder_.Output(views_[result.wire]);
  }
  program_.Load(builder_.Finish());
  for (const Source& constant : constants_)
    program_.Bind(constant.external, constant.input->data());
  PlanResults();
}

void FusedStep::PlanResults() {
  std::vector<const Value*> holders(sources_.size() + constants_.size() + results_.size());
  std::vector<bool> is_spoken_for(holders.size());
  for (const Source& source : sources_) holders[source.external] = &*source.input;
  for (const Source& source : constants_) holders[source.external] = &*source.input;
  has_twins_ = false;
  for (Result& result : results_) {
    result.twin = holders[result.external];
    has_twins_ |= result.twin != nullptr;
    if (result.twin == nullptr) holders[result.external] = result.value;
    is_spoken_for[result.external] = true;
  }
  for (Result& result : results_) {
    result.donor = nullptr;
    if (result.twin != nullptr || views_[result.wire].bytes() <= Value::kInlineBytes) continue;
    for (const Source& source : sources_) {
      if (!is_spoken_for[source.external] && !source.is_invariant && source.input.is_expiring() &&
          source.input->dtype() == result.value->dtype() &&
          source.shape.size() == result.shape.size() &&
          program_.CanOverwrite(source.external, result.external)) {
        result.donor = &source.input;
        is_spoken_for[source.external] = true;
        break;
      }
    }
  }
}

bool FusedStep::AllocateResults(Frame& frame) {
  for (Result& result : results_) {
    if (result.twin != nullptr) continue;
    char* data = result.donor != nullptr ? frame.TakeOver(*result.donor, *result.value) : nullptr;
    if (data != nullptr) {
      Frame::Reshape(*result.value, result.shape);
    } else if (data = frame.Allocate(*result.value, result.shape); data == nullptr) {
      // Nothing has been written yet, so the inputs can have their memory back.
      for (Result* done = results_.data(); done != &result; ++done) {
        if (done->donor == nullptr || done->value->data() != (*done->donor)->data()) continue;
        Frame::Reshape(*done->value, (*done->donor)->shape());
        frame.Move(*done->value, const_cast<Value&>(**done->donor));
      }
      return false;
    }
    program_.Bind(result.external, data);
  }
  return true;
}

char* FusedStep::Reserve(Frame& frame, Value& memory, int64_t bytes) {
  // Anything shorter would lie in the slot, which is not aligned.
  return frame.Allocate(memory, Shape{std::max<int64_t>(bytes, 64)});
}

bool FusedStep::Prepare(Frame& frame, Spawn spawn) {
  const auto holds = [](const Witness& witness) {
    return IsUnchanged(witness.value, witness.copy);
  };
  if (is_prepared_ && std::all_of(witnesses_.begin(), witnesses_.end(), holds)) return true;
  is_prepared_ = false;
  if (program_.kept_bytes() > 0) {
    char* kept = Reserve(frame, kept_, program_.kept_bytes());
    if (kept == nullptr) return false;
    program_.BindKept(kept);
  }
  witnesses_.clear();
  for (const Source& source : sources_) {
    if (!program_.IsPrepared(source.external)) continue;
    frame.Share(*source.input, witnesses_.emplace_back(*source.input).copy);
  }
  return is_prepared_ = program_.Prepare(spawn);
}

bool FusedStep::Run(Frame& frame) {
  if (!Fits()) Rebuild(frame);
  changes_ = std::max(changes_, 0);
  if (is_declined_) return false;
  for (const Source& source : sources_) program_.Bind(source.external, source.input->data());
  if (program_.scratch_bytes() > 0 && !scratch_.holds_buffer()) {
    char* scratch = Reserve(frame, scratch_, program_.scratch_bytes());
    if (scratch == nullptr) return false;
    program_.BindScratch(scratch);
  }
  const auto spawn = [&frame](std::function<void()> work) { RunInPool(frame, std::move(work)); };
  const bool is_done = Prepare(frame, spawn) && AllocateResults(frame) && program_.Run(spawn);
  if (program_.scratch_bytes() > kMaxHeldScratchBytes) frame.Release(scratch_);
  if (!is_done || !has_twins_) return is_done;
  for (const Result& result : results_) {
    if (result.twin != nullptr) frame.View(*result.twin, 0, result.shape, *result.value);
  }
  return true;
}

void FusedStep::Forget(Frame& frame) {
  is_prepared_ = false;
  witnesses_.clear();
  frame.Release(kept_);
  frame.Release(scratch_);
}

void FusedStep::Finish(Frame& frame) {
  Forget(frame);
  // Every call must start with the same program, or its rounding could differ.
  is_built_ &= changes_ < kMaxChanges;
  changes_ = -1;
}

}  // namespace

std::unique_ptr<Step> MakeFusedStep(absl::Span<const Node* const> nodes, Binder& binder) {
  auto step = std::make_unique<FusedStep>();
  return step->Bind(nodes, binder) ? std::move(step) : nullptr;
}

}  // namespace sluice::math
