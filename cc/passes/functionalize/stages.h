// The stages of converting one graph or function body, in the order in which they run.
//
// Each throws a Refusal for a graph that it cannot give the same meaning.
#ifndef SLUICE_CC_PASSES_FUNCTIONALIZE_STAGES_H_
#define SLUICE_CC_PASSES_FUNCTIONALIZE_STAGES_H_

#include <string>
#include <vector>

#include "cc/passes/functionalize/graph.h"
#include "cc/passes/functionalize/library.h"
#include "tensorflow/core/framework/graph.pb.h"

namespace sluice::functionalize {

// What may be asked of a body, which decides what conversion must keep and keep apart.
enum class Usage {
  kWhole,      // Every run computes all results and runs every node that has state.
  kRequested,  // A session fetches some of the requested nodes.
  kAnyNode,    // A session fetches whatever lies outside the constructs.
};

struct Body {
  Nodes nodes;  // Inputs first.
  Usage usage = Usage::kWhole;
  Formula assumed = kTrue;  // Holds whenever the body runs.
  Nodes arguments;
  Values results;
  Nodes targets;   // Must run although nothing reads them.
  Values fetches;  // Requested tensors, which keep their names.
};

// reader.cc

// The kind of a V1 control-flow op, and kOp for any other.
Kind KindOf(absl::string_view op);
// Both keep the order of the nodes in the file. With `prune`, only what `outputs` need is read.
Body ReadGraph(Graph& graph, Library& library, tensorflow::GraphDef* graph_def,
               const std::vector<std::string>& outputs, bool prune);
Body ReadFunction(Graph& graph, Library& library, const tensorflow::FunctionDef& function,
                  const tensorflow::NameAttrList& call);

// selection.cc

// Turns the V1 nodes of each construct that `rejected` rules out into plain ops.
void LeaveRejectedConstructs(const Nodes& nodes, const NodeSet& rejected);

// references.cc

// Repairs ops that expect a variable where freezing left a constant. True if there were any.
bool ThawAssignments(Graph& graph, Body& body);
// Replaces the Ref forms of V1 ops, since a function can neither take nor return a reference.
void RemoveReferenceFlow(Graph& graph, Body& body);

// shapes.cc

// Sets the shapes of the tensors that V1 ops depend on. Loop variables get their invariants.
void InferShapes(Graph& graph, Library& library, const Nodes& nodes, int graph_version);

// predicates.cc

// Sets the conditions of each Switch, LoopCond and Enter.
void AssignConditions(Graph& graph, const Nodes& nodes);

// slicing.cc

// Splits outermost loops whose results need different effects, so that fetching one result does
// not run the effects of another.
void SliceLoops(Graph& graph, Body& body);

// loops.cc

// Replaces each frame by a While. With `counted`, a While starts with the counter and the limit
// that TensorFlow's gradient expects.
void StructureLoops(Graph& graph, Library& library, Body& body, bool counted);

// conds.cc

// Replaces Switch and Merge by If and Case in a body without frames.
void StructureConds(Graph& graph, Library& library, Body& body);

// writer.cc

struct Function {
  std::string name;
  State state;
};

// Adds a function with a new signature to the library.
Function WriteFunction(Graph& graph, Library& library, Body& body, absl::string_view stem);
// Fills the nodes and returns of a function whose signature matches `body`.
State WriteFunctionBody(Graph& graph, Library& library, Body& body, tensorflow::FunctionDef* out);
// Unless `rewired`, the nodes keep their order and the spelling of their inputs.
void WriteGraph(Graph& graph, Body& body, bool rewired, tensorflow::GraphDef* out);
// Whether an outermost node stays for its own sake, because the caller may fetch or feed it.
bool IsNamed(const Node* node, Usage usage);
void SetOutputShapes(Node* node);
// Lets TensorFlow run the op as it does its own, which is several times faster than its kernels.
void AllowLowering(Node* node);
void SetTypes(Node* node, absl::string_view key, absl::Span<const Value> values);

}  // namespace sluice::functionalize

#endif  // SLUICE_CC_PASSES_FUNCTIONALIZE_STAGES_H_
