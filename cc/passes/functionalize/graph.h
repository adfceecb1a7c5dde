// The mutable graph that the functionalizer's stages share.
//
// Unlike tensorflow::Graph it can hold what TensorFlow cannot import, and its nodes move between
// functions without being copied. A node knows its inputs only: stages walk sorted lists of nodes,
// and change a node in place where its consumers must follow.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_GRAPH_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_GRAPH_H_

#include <deque>
#include <memory_resource>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "cc/passes/functionalize/formulas.h"
#include "cc/passes/functionalize/refusal.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tensorflow/core/framework/tensor_shape.h"
#include "tensorflow/core/framework/types.h"

namespace sluice::functionalize {

using tensorflow::AttrValue;
using tensorflow::DataType;
using tensorflow::NodeDef;
using Shape = tensorflow::PartialTensorShape;

struct Branching;
struct Node;
struct Region;

enum class Kind {
  kOp,  // Also a V1 op that is to stay.
  kSwitch,
  kMerge,
  kEnter,
  kExit,
  kNextIteration,
  kLoopCond,
  kTrigger,
  // The rest exist only during conversion.
  kArgument,  // An argument of the function that holds it.
  kDead,      // Never runs.
  kFallback,  // Its first input if that is live, else its second.
  kGate,      // Its input, as seen from one side of a Switch.
  kPhi,       // A result of a Branching, with one input for each side.
  kHeader,    // Stands for a Branching's predicate among the dependencies of its nodes.
};

// The most that running a node can do, in rising order.
enum class State {
  kPure,
  kReads,
  kScratch,  // Changes a stack or TensorArray, which ends with the step.
  kEffect,
};

struct Value {
  Node* node = nullptr;
  int port = 0;

  DataType type() const;  // Never a reference type.
  bool is_reference() const;
  const Shape& shape() const;

  bool operator==(const Value& other) const { return node == other.node && port == other.port; }
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Value& value) {
    return Hash::combine(std::move(hash), value.node, value.port);
  }
};

using Nodes = absl::InlinedVector<Node*, 2>;
using Values = absl::InlinedVector<Value, 2>;
using NodeSet = absl::flat_hash_set<const Node*>;
template <typename T>
using NodeMap = absl::flat_hash_map<const Node*, T>;

struct Node {
  NodeDef* def = nullptr;  // Its `input` field is out of date until the node is written.
  Kind kind = Kind::kOp;
  State state = State::kPure;
  Values inputs;
  Nodes controls;
  tensorflow::DataTypeVector types;
  absl::InlinedVector<Shape, 1> shapes;

  std::vector<int> reference_inputs;         // The inputs that must be references.
  std::vector<const std::string*> defaults;  // Attributes that the file left to their defaults.
  std::vector<Formula> conditions;           // When a Switch takes each output, or an Enter runs.
  Node* variable = nullptr;                  // The variable to which output 0 is a reference.

  bool loops_back = false;  // A NextIteration: edges from it do not order nodes.
  bool requested = false;   // Named by the caller, who may fetch or feed it.
  bool generated = false;   // Its name means nothing to the caller.
  bool replicable = false;  // A copy in another function is as good as the node.

  // Working space for one stage at a time.
  Region* region = nullptr;
  Branching* branching = nullptr;
  int index = 0;
  int visit = 0;

  const std::string& name() const { return def->name(); }
  const std::string& op() const { return def->op(); }
  const AttrValue& attr(absl::string_view key) const;  // Empty if absent.
  AttrValue& set_attr(absl::string_view key) { return (*def->mutable_attr())[key]; }

  // Visits the producer of each data input, then each control input.
  template <typename Visitor>
  void ForEachSource(Visitor visitor) const {
    for (const Value& input : inputs) visitor(input.node);
    for (Node* control : controls) visitor(control);
  }
};

inline DataType Value::type() const { return tensorflow::BaseType(node->types[port]); }
inline bool Value::is_reference() const { return tensorflow::IsRefType(node->types[port]); }
inline const Shape& Value::shape() const { return node->shapes[port]; }

// Owns the nodes of one graph or library function, and of the functions cut out of it.
class Graph {
 public:
  explicit Graph(google::protobuf::Arena* arena) : arena_(arena) {}

  // Wraps a definition on the arena, and reserves its name.
  Node* Adopt(NodeDef* def);
  // Each new node takes a fresh name that starts with `name`.
  Node* Add(absl::string_view op, absl::string_view name, Values inputs = {}, Nodes controls = {});
  // Markers without a name share one definition, which must not be changed.
  Node* AddMarker(Kind kind, absl::string_view name, DataType type, const Shape& shape);
  Node* AddIdentity(absl::string_view name, Value input, Nodes controls = {});
  Node* AddConstant(absl::string_view name, bool value, Nodes controls = {});
  Node* AddConstant(absl::string_view name, int value, Nodes controls = {});
  // A value of which only the type matters.
  Node* AddFiller(absl::string_view name, DataType type, const Shape& shape);
  // The copy has the same name, for use in another function.
  Node* Copy(const Node* node);
  // A node without inputs that yields what the replicable `node` does.
  Node* Replicate(Node* node);
  std::string FreshName(absl::string_view stem);

  // Returns `roots` and all they depend on, inputs first. Refuses a cycle that is not a loop.
  Nodes Sorted(absl::Span<Node* const> roots, bool stop_at_enter = false);

  NodeDef* NewDef();
  Formulas& formulas() { return formulas_; }

 private:
  google::protobuf::Arena* arena_;
  NodeDef* nameless_ = nullptr;
  // Large graphs wait on memory, so nodes lie side by side in the order of their making.
  std::pmr::monotonic_buffer_resource storage_;
  std::pmr::deque<Node> nodes_{&storage_};
  absl::flat_hash_map<std::string, int> names_;  // The last suffix tried for each.
  Formulas formulas_;
  int visits_ = 0;
};

void AddOutput(Node* node, DataType type, const Shape& shape);

// When a value is live, given the `guards` of the nodes.
Formula GuardOf(Value value, const NodeMap<Formula>& guards, Formulas& formulas);
// When a node runs, given the `guards` of its sources and that `base` holds.
Formula DeriveGuard(const Node* node, Formula base, const NodeMap<Formula>& guards,
                    Formulas& formulas);

// Changes the op, keeping the name, device, edges and underscore attributes.
void Become(Node* node, absl::string_view op);
// Makes `node` an Identity of one value or an IdentityN of several.
void BecomeIdentity(Node* node, Values inputs);
void BecomeNoOp(Node* node);

// Gives `to` the device and the compiler annotations of `from`, where it has none of its own.
void InheritPlacement(const Node* from, Node* to);

// The most specific shape that describes both.
Shape CommonShape(const Shape& a, const Shape& b);

bool IsPlaceholder(const Node* node);

// "rnn/while" for "rnn/while/Exit"; `otherwise` for a name without a scope.
std::string ScopeOf(absl::string_view name, absl::string_view otherwise);

// "Merge 'cond/Merge'", for messages.
std::string Describe(const Node* node);

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_GRAPH_H_
