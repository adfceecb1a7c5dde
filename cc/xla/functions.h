// What the XLA lowering needs to know about functions, found without compiling them: which nodes
// run, which results are just arguments, and which arguments must be compile-time constants.
//
// Sluice's ops, their stock counterparts and function calls are all seen as one `Construct`.
#ifndef SLUICE_CC_XLA_FUNCTIONS_H_
#define SLUICE_CC_XLA_FUNCTIONS_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tensorflow/core/common_runtime/function_body.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/graph/graph.h"

namespace sluice::jit {

namespace tf = tensorflow;

struct Function;

// Lists have the same length if one comes from the other by overwriting elements.
enum Sameness { kSameValue, kSameLength };

struct Construct {
  enum Kind { kIf, kCase, kWhile, kCall };

  // The branches in order (then before else), the condition and the body, or the callee.
  std::vector<const Function*> functions;
  Kind kind;
  // For messages, such as "loop 'while' (decode.py:41)".
  std::string label;

  // How many inputs come before the functions' arguments.
  int selectors() const { return kind == kIf || kind == kCase ? 1 : 0; }
  // The input that `output` always equals, or -1.
  int ForwardedInput(int output, Sameness sameness = kSameValue) const;
};

struct Function {
  const tf::FunctionBody* body;
  // The nodes that results or side effects need, in a stable topological order.
  std::vector<const tf::Node*> nodes;
  std::map<const tf::Node*, Construct> constructs;
  // By sameness, and then per result: the argument that it always equals, or -1.
  std::vector<int> forwarded[2];
  // Per result: the constant that it adds to the argument of the same index, or 0.
  std::vector<int64_t> increments;
  // Per result: whether it is a FakeParam, which stands in for another branch's value.
  std::vector<bool> is_placeholder;
};

// How much a value's users want it at compile time. A wish is granted only where that costs no
// recompilation for each new floating-point value.
enum class Demand { kNone, kWish, kNeed };
using Demands = std::vector<Demand>;

// Loads functions once each. Results live as long as this object and the bodies from `lookup`.
class Functions {
 public:
  using Lookup = std::function<absl::StatusOr<const tf::FunctionBody*>(const tf::NameAttrList&)>;

  Functions(const tf::FunctionLibraryDefinition* library, Lookup lookup)
      : library_(library), lookup_(std::move(lookup)) {}

  absl::StatusOr<const Function*> Load(const tf::NameAttrList& name);
  // Nothing for an ordinary op. Fails if the functions do not fit the node's signature.
  absl::StatusOr<std::optional<Construct>> ConstructOf(const tf::NodeDef& node,
                                                       tf::DataTypeSlice inputs,
                                                       tf::DataTypeSlice outputs);

  // The demands on the inputs, given those on the outputs; `outputs` may be empty.
  Demands InputDemands(const Construct& construct, Demands outputs, bool in_loop);
  const Demands& ArgumentDemands(const Function& function, Demands results, bool in_loop);

  // Whether any function loaded so far has one.
  bool has_resizing_writes() const { return has_resizing_writes_; }

 private:
  absl::StatusOr<std::unique_ptr<Function>> Analyse(const tf::FunctionBody& body);

  const tf::FunctionLibraryDefinition* library_;
  Lookup lookup_;
  // Null while a function is being loaded.
  std::map<std::string, std::unique_ptr<Function>> loaded_;
  std::map<std::tuple<const Function*, Demands, bool>, Demands> demands_;
  int depth_ = 0;
  bool has_resizing_writes_ = false;
};

// The kind of a Sluice or stock control-flow op.
std::optional<Construct::Kind> ControlFlowKind(absl::string_view op);

// Whether `node` is a write to a TensorArray with `dynamic_size`.
bool IsResizingWrite(const tf::NodeDef& node);
// Whether `node` may make a list longer.
bool GrowsList(const tf::NodeDef& node);

// Gradients size a new list by the length of another, which must then be a constant: the capacity.
bool SizesAnotherList(const tf::Node& length);

bool IsCall(const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library);

// Whether `test` holds for `node` or for a node in any function that it leads to.
bool AnyReachableNode(const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library,
                      absl::FunctionRef<bool(const tf::NodeDef&)> test);
bool ReachesSluiceOp(const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library);

}  // namespace sluice::jit

#endif  // SLUICE_CC_XLA_FUNCTIONS_H_
