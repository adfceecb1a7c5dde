// `Prune`: removes dead ops, outputs and carries, hoists invariant ops, and settles what each
// block captures and returns.
#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "cc/runtime/kernel.h"
#include "cc/runtime/live_inputs.h"
#include "cc/runtime/program.h"

namespace sluice {
namespace {

// A hoisted result is held for the whole loop, so large ones are recomputed instead.
constexpr int64_t kMaxHoistedElements = 1 << 18;

class Liveness {
 public:
  explicit Liveness(Block& root) {
    Enter(root);
    for (Link* result : root.results) {
      if (result != nullptr) Mark(result);
    }
    while (!links_.empty() || !ops_.empty()) {
      if (links_.empty()) {
        Follow(*Pop(ops_));
      } else {
        Follow(*Pop(links_));
      }
    }
  }

 private:
  template <typename T>
  static T* Pop(std::vector<T*>& stack) {
    T* top = stack.back();
    stack.pop_back();
    return top;
  }

  void Mark(const Wire* wire) {
    Link* link = AsLink(wire);
    while (link->alias != nullptr) link = link->alias;
    if (!std::exchange(link->is_live, true)) links_.push_back(link);
  }

  void Mark(Op* op) {
    if (!std::exchange(op->is_live, true)) ops_.push_back(op);
  }

  void Enter(Block& block) {
    for (Op* root : block.roots) Mark(root);
  }

  void Follow(const Link& link) {
    Op* op = link.source;
    if (op == nullptr) return;
    Mark(op);
    if (op->kind == Op::kBranch) {
      for (Block* branch : op->blocks) Mark(branch->results[link.port]);
    } else if (op->kind == Op::kLoop) {
      Mark(op->carries[link.port]);
      Mark(op->inputs[link.port]);
      Mark(op->blocks[Op::kBody]->results[link.port]);
    }
  }

  void Follow(const Op& op) {
    for (Op* earlier : op.after) Mark(earlier);
    for (Block* block : op.blocks) Enter(*block);
    if (op.kind == Op::kLoop) {
      Mark(op.blocks[Op::kTest]->results[0]);
    } else {
      for (const Wire* input : op.inputs) Mark(input);
    }
  }

  std::vector<Link*> links_;
  std::vector<Op*> ops_;
};

template <typename T>
void KeepWhere(const std::vector<bool>& keep, std::vector<T>& items) {
  size_t kept = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    if (keep[i]) items[kept++] = items[i];
  }
  items.resize(kept);
}

void MoveTo(Block& block, Op* op) {
  block.ops.push_back(op);
  op->block = &block;
  for (const Wire* output : op->outputs) AsLink(output)->block = &block;
}

class Pruner {
 public:
  explicit Pruner(Program& program) : program_(program) {}

  void Visit(Block& block) {
    for (Op* op : std::exchange(block.ops, {})) {
      if (!op->is_live) continue;
      if (op->kind == Op::kBranch) VisitBranch(*op);
      if (op->kind == Op::kLoop) VisitLoop(*op);
      block.ops.push_back(op);
    }
  }

 private:
  void VisitBranch(Op& op) {
    std::vector<bool> is_live;
    for (const Wire* output : op.outputs) is_live.push_back(AsLink(output)->is_live);
    KeepWhere(is_live, op.outputs);
    for (Block* branch : op.blocks) {
      KeepWhere(is_live, branch->results);
      Visit(*branch);
      OwnResults(*branch);
    }
    FindCaptures(op);
  }

  void VisitLoop(Op& op) {
    Block& test = *op.blocks[Op::kTest];
    Block& body = *op.blocks[Op::kBody];
    Block& prologue = *op.blocks[Op::kPrologue];
    std::vector<bool> is_live;
    for (int i = 0; i < op.carries.size(); ++i) {
      Link* link = op.carries[i]->alias != nullptr ? AsLink(op.inputs[i]) : op.carries[i];
      op.state.push_back(link->is_live || link->constant != nullptr ? link : nullptr);
      is_live.push_back(op.carries[i]->is_live);
    }
    KeepWhere(is_live, op.inputs);
    KeepWhere(is_live, op.outputs);
    KeepWhere(is_live, op.carries);
    KeepWhere(is_live, body.results);
    Visit(test);
    Visit(body);
    // The test runs at least once, so its invariant ops can go ahead of the loop.
    if (op.after.empty()) Hoist(op, test, *op.block);
    Hoist(op, body, prologue);
    OwnResults(body);

    absl::flat_hash_set<Link*> kept;
    const auto keep = [&](Link* link) {
      if (link != nullptr && link->block == &prologue && kept.insert(link).second) {
        prologue.results.push_back(link);
      }
    };
    for (Op* inner : body.ops) ForEachRead(*inner, keep);
    FindCaptures(op);
  }

  static bool IsInside(const Op& op, const Link* link) { return link->block->parent == &op; }

  static void Hoist(const Op& loop, Block& from, Block& to) {
    const auto is_fixed = [&](const Wire* wire) {
      return !IsInside(loop, AsLink(wire)) || AsLink(wire)->block == &to;
    };
    const auto is_small = [](const Wire* wire) {
      return wire->shape_hint ? wire->shape_hint->size() <= kMaxHoistedElements
                              : wire->rank_hint == 1 && wire->dtype == tensorflow::DT_INT32;
    };
    absl::flat_hash_set<const Op*> awaited;
    for (const Op* op : from.ops) awaited.insert(op->after.begin(), op->after.end());
    for (Op* op : std::exchange(from.ops, {})) {
      const bool hoists = op->kind == Op::kKernel && op->effects == 0 && op->after.empty() &&
                          !awaited.contains(op) && absl::c_all_of(op->inputs, is_fixed) &&
                          absl::c_all_of(op->outputs, is_small);
      MoveTo(hoists ? to : from, op);
    }
  }

  // Copies each result that the block does not compute just for that purpose, so that results can
  // be written straight to where they are going.
  void OwnResults(Block& block) {
    absl::flat_hash_set<Link*> taken;
    for (Link*& result : block.results) {
      if (result->block == &block && result->producer != nullptr && taken.insert(result).second) {
        continue;
      }
      Op* copy = program_.AppendOp(Op::kKernel, &block);
      copy->op = "Identity";
      copy->inputs = {result};
      Link* output = program_.AddOutput(copy, result->dtype);
      output->rank_hint = result->rank_hint;
      output->shape_hint = result->shape_hint;
      result = output;
    }
  }

  static void FindCaptures(Op& op) {
    absl::flat_hash_set<Link*> seen;
    const auto capture = [&](Link* link) {
      if (link != nullptr && link->constant == nullptr && !IsInside(op, link) &&
          seen.insert(link).second) {
        op.captures.push_back(link);
      }
    };
    for (Block* block : op.blocks) {
      for (const Op* inner : block->ops) ForEachRead(*inner, capture);
      absl::c_for_each(block->results, capture);
    }
    absl::c_for_each(op.state, capture);
  }

  Program& program_;
};

// Sets `Wire::is_invariant`. `loop` is the innermost loop that repeats `block`, if any.
void MarkInvariants(Block& block, const Op* loop) {
  for (Op* op : block.ops) {
    bool is_invariant = true;
    op->is_repeated = loop != nullptr;
    if (loop != nullptr) {
      const int varying = (loop->effects & kWrites) != 0 ? ~0 : ~kReads;
      is_invariant = op->kind == Op::kKernel && (op->effects & varying) == 0;
      ForEachRead(*op, [&](const Link* link) { is_invariant &= link->is_invariant; });
    }
    for (const Wire* output : op->outputs) AsLink(output)->is_invariant = is_invariant;
    if (op->kind == Op::kBranch) {
      for (Block* branch : op->blocks) MarkInvariants(*branch, loop);
    } else if (op->kind == Op::kLoop) {
      MarkInvariants(*op->blocks[Op::kPrologue], nullptr);
      MarkInvariants(*op->blocks[Op::kTest], op);
      MarkInvariants(*op->blocks[Op::kBody], op);
    }
  }
}

}  // namespace

absl::StatusOr<std::vector<bool>> FindLiveInputs(
    const tensorflow::NodeDef& node, const std::vector<bool>& is_output_needed,
    const tensorflow::FunctionLibraryDefinition& library) {
  KernelTable kernels;
  Program program;
  if (absl::Status built = Build(node, is_output_needed, library, kernels, program); !built.ok())
    return built;
  Liveness{*program.root};
  std::vector<bool> is_live;
  for (const Link* argument : program.arguments) is_live.push_back(argument->is_live);
  return is_live;
}

void Prune(Program& program) {
  Liveness{*program.root};
  Pruner(program).Visit(*program.root);
  for (Link* argument : program.arguments) argument->is_invariant = true;
  MarkInvariants(*program.root, nullptr);
}

}  // namespace sluice
