// A control-flow op and everything it calls, as nested blocks of ops that all calls share.
//
// A nested block reads the wires of the blocks around it directly, so branches have no arguments
// and a loop has only its true carries. The stages at the end of this file run in their order.
#ifndef SLUICE_CC_RUNTIME_PROGRAM_H_
#define SLUICE_CC_RUNTIME_PROGRAM_H_

#include <deque>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "cc/runtime/loop_engine.h"
#include "cc/runtime/step.h"

namespace sluice {

class Kernel;
class KernelTable;
struct Block;
struct Op;

struct Link : Wire {
  Block* block = nullptr;
  // The op that writes output `port`, or the loop whose carry `port` this is. Null for constants
  // and for the program's arguments.
  Op* source = nullptr;
  int port = 0;
  // Set once the wire turns out to equal another.
  Link* alias = nullptr;
  bool is_live = false;

  // Such a value is expected to lie in its slot, so nobody tracks its last use.
  bool is_scalar_number() const;
};

inline Link* AsLink(const Wire* wire) { return static_cast<Link*>(const_cast<Wire*>(wire)); }

// Bits that say how an op depends on, or changes, anything besides its inputs and outputs.
enum Effect {
  kReads = 1,  // Reads a resource.
  kDraws = 2,  // Advances a random stream of its own.
  kWrites = 4,
};

struct Op : Node {
  enum Kind {
    kKernel,
    kBarrier,  // Only orders other ops.
    kBranch,   // Reads a selector; has one block per branch.
    kLoop,     // Reads the first value of each carry; has the blocks below.
  };
  // The prologue holds the body's invariant ops, and runs once the test has first passed.
  enum LoopBlock { kTest, kBody, kPrologue };

  Kind kind = kKernel;
  Block* block = nullptr;
  std::shared_ptr<Kernel> kernel;  // Null for the barriers and copies that planning adds.
  int effects = 0;
  std::vector<Op*> after;  // Control inputs, all in the same block.
  bool is_live = false;

  std::vector<Block*> blocks;
  std::vector<Link*> captures;  // The outer wires that `blocks` read.
  std::vector<Link*> carries;
  // For each input of the loop's node: its carry, the invariant itself, or null if it is dead.
  std::vector<Link*> state;
  std::unique_ptr<LoopEngine> engine;
};

template <typename Visit>
void ForEachRead(const Op& op, Visit visit) {
  for (const Wire* input : op.inputs) visit(AsLink(input));
  for (Link* capture : op.captures) visit(capture);
}

// What one step does: an op, or a fused group of them.
struct Unit {
  std::vector<const Op*> ops;
  const Fusion* fusion = nullptr;
  std::vector<const Link*> reads;  // From outside the unit, each once, without constants.
  std::vector<int> after;          // The earlier units of the block that it must wait for.
  int effects = 0;

  static Unit Of(std::vector<const Op*> ops, const Fusion* fusion = nullptr);
};

struct Block {
  Op* parent = nullptr;
  std::vector<Op*> ops;    // In dependency order.
  std::vector<Op*> roots;  // Run whenever the block does.
  // Once pruned, the results of a branch or a body are distinct outputs of its own ops.
  std::vector<Link*> results;
  std::vector<Unit> units;  // In the order to run them.
};

// Owns every part. Deques keep their addresses stable.
struct Program {
  std::deque<Link> links;
  std::deque<Op> ops;
  std::deque<Block> blocks;
  std::deque<Value> constants;

  Block* root = nullptr;  // Its results are the op's outputs, null where those are not needed.
  std::vector<Link*> arguments;

  Block* NewBlock(Op* parent);
  Link* NewLink(DataType dtype, Block* block);
  Op* AppendOp(Op::Kind kind, Block* block);
  Link* AddOutput(Op* op, DataType dtype);
  // Turns `link` into a constant.
  void SetConstant(Link* link, const tensorflow::Tensor& tensor);
};

// Reads the op that `context` is running, checking and inlining its functions.
absl::Status Build(tensorflow::OpKernelContext* context, KernelTable& kernels, Program& program);

// Merges repeated ops, folds small constants and guesses shapes from the inputs in `context`.
void Simplify(tensorflow::OpKernelContext* context, Program& program);

// Drops what no needed output or side effect depends on, and moves invariant ops out of loops.
void Prune(Program& program);

// Groups each block's ops into units and orders them.
void Schedule(Program& program);

}  // namespace sluice

#endif  // SLUICE_CC_RUNTIME_PROGRAM_H_
