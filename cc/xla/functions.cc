#include "cc/xla/functions.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "cc/ops/op_names.h"
#include "cc/runtime/function.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"
#include "tensorflow/core/graph/algorithm.h"

namespace sluice::jit {
namespace {

// Far beyond real programs, and well within the stack of the thread that compiles.
constexpr int kMaxNesting = 200;

const tf::Edge* InputEdge(const tf::Node& node, int index) {
  const tf::Edge* edge = nullptr;
  node.input_edge(index, &edge).IgnoreError();
  return edge;
}

// Follows `edge` back through everything that hands on a value unchanged.
const tf::Edge* Origin(const Function& function, const tf::Edge* edge,
                       Sameness sameness = kSameValue) {
  while (true) {
    const tf::Node* node = edge->src();
    int input = -1;
    if (node->IsIdentity() || node->type_string() == "IdentityN") {
      input = edge->src_output();
    } else if (auto it = function.constructs.find(node); it != function.constructs.end()) {
      input = it->second.ForwardedInput(edge->src_output(), sameness);
    } else if (sameness == kSameLength && node->type_string() == "TensorListSetItem" &&
               !IsResizingWrite(node->def())) {
      input = 0;
    }
    if (input < 0) return edge;
    edge = InputEdge(*node, input);
  }
}

int ArgumentIndex(const tf::Node& node) {
  return node.IsArg() ? node.attrs().Find("index")->i() : -1;
}

// `c` if `sum` is `argument + c` for an integer constant, `-c` if it is `argument - c`, or else 0.
int64_t Increment(const Function& function, const tf::Node& sum, int argument) {
  const bool subtracts = sum.type_string() == "Sub";
  if (!subtracts && sum.type_string() != "AddV2" && sum.type_string() != "Add") return 0;
  const tf::Node* left = Origin(function, InputEdge(sum, 0))->src();
  const tf::Node* right = Origin(function, InputEdge(sum, 1))->src();
  if (left->IsConstant() && !subtracts) std::swap(left, right);
  tf::Tensor step;
  if (ArgumentIndex(*left) != argument || !right->IsConstant() ||
      (sum.output_type(0) != tf::DT_INT32 && sum.output_type(0) != tf::DT_INT64) ||
      !tf::GetNodeAttr(right->attrs(), "value", &step).ok() || step.dims() != 0) {
    return 0;
  }
  const uint64_t size =
      step.dtype() == tf::DT_INT32 ? step.scalar<int32_t>()() : step.scalar<int64_t>()();
  return subtracts ? -size : size;
}

absl::StatusOr<std::vector<tf::NameAttrList>> FunctionNames(const tf::NodeDef& node,
                                                            Construct::Kind kind) {
  std::vector<tf::NameAttrList> names(kind == Construct::kCall ? 1 : 2);
  if (kind == Construct::kCall) {
    TF_RETURN_IF_ERROR(tf::NameAndAttrsFromFunctionCall(node, &names[0]));
  } else if (kind == Construct::kCase) {
    names.clear();
    TF_RETURN_IF_ERROR(tf::GetNodeAttr(node, "branches", &names));
  } else {
    const bool is_if = kind == Construct::kIf;
    TF_RETURN_IF_ERROR(tf::GetNodeAttr(node, is_if ? "then_branch" : "cond", &names[0]));
    TF_RETURN_IF_ERROR(tf::GetNodeAttr(node, is_if ? "else_branch" : "body", &names[1]));
  }
  return names;
}

std::string Label(const tf::NodeDef& node, Construct::Kind kind) {
  const char* noun = kind == Construct::kWhile  ? "loop"
                     : kind == Construct::kCall ? "call"
                                                : "conditional";
  const std::string& source = tf::GetNodeAttrString(node, kSourceAttr);
  return absl::StrCat(noun, " '", node.name(), "'",
                      source.empty() ? "" : absl::StrCat(" (", source, ")"));
}

// Whether `edge` comes from a constant int32 vector that passes `test`.
bool IsConstantVector(const tf::Edge& edge,
                      absl::FunctionRef<bool(absl::Span<const int32_t>)> test) {
  tf::Tensor value;
  return edge.src()->IsConstant() && tf::GetNodeAttr(edge.src()->attrs(), "value", &value).ok() &&
         value.dtype() == tf::DT_INT32 &&
         test(absl::MakeSpan(value.flat<int32_t>().data(), value.NumElements()));
}

// The values that `node` needs at compile time. Single indices compile whether or not they are
// known, so in a loop they are left out: to fix the trip count in `x[n - 1 - i]` would only cause
// recompilation.
std::vector<const tf::Edge*> ConstantOperands(const tf::Node& node, bool in_loop) {
  std::vector<int> inputs;
  tf::XlaOpRegistry::CompileTimeConstantInputs(node.def(), node.op_def(), &inputs).IgnoreError();
  int64_t single_indices = 0;
  tf::TryGetNodeAttr(node.attrs(), "shrink_axis_mask", &single_indices);
  std::vector<const tf::Edge*> edges;
  for (int input : inputs) {
    const tf::Edge* edge = InputEdge(node, input);
    if (in_loop && node.type_string() == "Slice" && input == 1 &&
        IsConstantVector(*InputEdge(node, 2),
                         [](auto sizes) { return !absl::c_linear_search(sizes, -1); })) {
      continue;
    }
    if (!in_loop || single_indices == 0 || (input != 1 && input != 2)) {
      edges.push_back(edge);
    } else if (edge->src()->type_string() == "Pack" && edge->src()->num_inputs() < 64) {
      for (int entry = 0; entry < edge->src()->num_inputs(); ++entry) {
        if ((single_indices >> entry & 1) == 0) edges.push_back(InputEdge(*edge->src(), entry));
      }
    } else if (!IsConstantVector(*InputEdge(node, 3),
                                 [](auto strides) { return strides.size() == 1; })) {
      edges.push_back(edge);
    }
  }
  return edges;
}

bool ReadsOnlyShapes(const tf::Node& node) {
  return tf::XlaOpRegistry::IsMetadataOp(node.type_string()) &&
         !ControlFlowKind(node.type_string());
}

// By node id: whether only integer arguments, shapes and constants lead to the node.
std::vector<bool> DependsOnIntegersOnly(const Function& function) {
  std::vector<bool> result(function.body->graph->num_node_ids());
  for (const tf::Node* node : function.nodes) {
    if (node->IsArg()) {
      const tf::DataType type = node->output_type(0);
      result[node->id()] = tf::DataTypeIsInteger(type) || type == tf::DT_BOOL;
      continue;
    }
    result[node->id()] =
        ReadsOnlyShapes(*node) || absl::c_all_of(node->in_edges(), [&](const tf::Edge* edge) {
          return edge->IsControlEdge() || result[edge->src()->id()];
        });
  }
  return result;
}

void Raise(Demand& demand, Demand level) { demand = std::max(demand, level); }

// TensorFlow's compiler derives private copies of functions, such as `body_const_0`.
const tf::FunctionDef* FindOriginal(absl::string_view name,
                                    const tf::FunctionLibraryDefinition& library) {
  if (const tf::FunctionDef* function = library.Find(std::string(name))) return function;
  for (absl::string_view suffix : {"_const_", "_rearrange_"}) {
    const size_t start = name.rfind(suffix);
    if (start != name.npos && name.find('_', start + suffix.size()) == name.npos) {
      return FindOriginal(name.substr(0, start), library);
    }
  }
  return nullptr;
}

}  // namespace

std::optional<Construct::Kind> ControlFlowKind(absl::string_view op) {
  if (absl::ConsumePrefix(&op, "Sluice")) absl::ConsumePrefix(&op, "Xla");
  absl::ConsumePrefix(&op, "Stateless");
  if (op == "If") return Construct::kIf;
  if (op == "Case") return Construct::kCase;
  if (op == "While") return Construct::kWhile;
  return std::nullopt;
}

bool IsResizingWrite(const tf::NodeDef& node) {
  bool resizes = false;
  tf::TryGetNodeAttr(node, "resize_if_index_out_of_bounds", &resizes);
  return resizes;
}

bool GrowsList(const tf::NodeDef& node) {
  return IsResizingWrite(node) || node.op() == "TensorListPushBack";
}

bool SizesAnotherList(const tf::Node& length) {
  return absl::c_any_of(length.out_nodes(), [](const tf::Node* user) {
    return user->type_string() == "TensorListReserve";
  });
}

bool IsCall(const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library) {
  return IsCallOp(node.op()) || node.op() == tf::FunctionLibraryDefinition::kGradientOp ||
         library.Contains(node.op());
}

bool ReachesSluiceOp(const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library) {
  return AnyReachableNode(node, library, [](const tf::NodeDef& inner) {
    return IsSluiceOp(inner.op()) && ControlFlowKind(inner.op());
  });
}

bool AnyReachableNode(const tf::NodeDef& node, const tf::FunctionLibraryDefinition& library,
                      absl::FunctionRef<bool(const tf::NodeDef&)> test) {
  absl::flat_hash_set<const tf::FunctionDef*> seen;
  std::vector<const tf::NodeDef*> pending = {&node};
  auto visit = [&](const tf::FunctionDef* function) {
    if (function == nullptr || !seen.insert(function).second) return;
    for (const tf::NodeDef& inner : function->node_def()) pending.push_back(&inner);
  };
  while (!pending.empty()) {
    const tf::NodeDef& next = *pending.back();
    pending.pop_back();
    if (test(next)) return true;
    visit(library.Find(next.op()));
    for (const auto& [name, value] : next.attr()) {
      if (value.has_func()) visit(FindOriginal(value.func().name(), library));
      for (const auto& function : value.list().func()) {
        visit(FindOriginal(function.name(), library));
      }
    }
  }
  return false;
}

int Construct::ForwardedInput(int output, Sameness sameness) const {
  if (kind == kWhile) return functions[1]->forwarded[sameness][output] == output ? output : -1;
  std::optional<int> argument;
  for (const Function* function : functions) {
    if (kind != kCall && function->is_placeholder[output]) continue;
    if (argument && *argument != function->forwarded[sameness][output]) return -1;
    argument = function->forwarded[sameness][output];
  }
  return argument.value_or(-1) < 0 ? -1 : *argument + selectors();
}

absl::StatusOr<const Function*> Functions::Load(const tf::NameAttrList& name) {
  const auto [entry, is_new] =
      loaded_.try_emplace(tf::Canonicalize(name.name(), tf::AttrSlice(&name.attr())));
  if (!is_new && entry->second == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrCat("XLA cannot compile the recursive function '", name.name(), "'"));
  }
  if (!is_new) return entry->second.get();
  if (++depth_ > kMaxNesting) {
    return absl::InvalidArgumentError(
        absl::StrCat("Under XLA, control flow may nest at most ", kMaxNesting, " deep"));
  }
  if (const tf::FunctionDef* definition = library_->Find(name.name())) {
    TF_RETURN_IF_ERROR(CheckListLengths(*definition, tf::AttrSlice(&name.attr()), *library_));
  }
  TF_ASSIGN_OR_RETURN(const tf::FunctionBody* body, lookup_(name));
  TF_ASSIGN_OR_RETURN(entry->second, Analyse(*body));
  --depth_;
  return entry->second.get();
}

absl::StatusOr<std::unique_ptr<Function>> Functions::Analyse(const tf::FunctionBody& body) {
  auto function = std::make_unique<Function>();
  function->body = &body;
  std::vector<tf::Node*> order;
  tf::GetReversePostOrder(*body.graph, &order, tf::NodeComparatorName());
  std::vector<bool> is_live(body.graph->num_node_ids());
  for (const tf::Node* node : order) {
    if (node->IsControlFlow()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "XLA cannot compile the TF1 control-flow node '", node->name(), "' in function '",
          body.record->fdef().signature().name(), "'. Convert it with `functionalize` first."));
    }
    is_live[node->id()] = node->IsOp() && node->op_def().is_stateful() && !node->IsRetval();
  }
  for (const tf::Node* node : body.control_ret_nodes) is_live[node->id()] = true;
  for (const tf::Node* result : body.ret_nodes) {
    const tf::Node* source = InputEdge(*result, 0)->src();
    while (source->IsIdentity()) source = InputEdge(*source, 0)->src();
    function->is_placeholder.push_back(source->type_string() == "FakeParam");
    is_live[result->id()] = !function->is_placeholder.back();
  }
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (!is_live[(*node)->id()]) continue;
    for (const tf::Edge* edge : (*node)->in_edges()) is_live[edge->src()->id()] = true;
  }
  for (const tf::Node* node : order) {
    if (!node->IsOp() || !is_live[node->id()]) continue;
    function->nodes.push_back(node);
    has_resizing_writes_ |= IsResizingWrite(node->def());
    TF_ASSIGN_OR_RETURN(std::optional<Construct> construct,
                        ConstructOf(node->def(), node->input_types(), node->output_types()));
    if (construct) function->constructs.emplace(node, *std::move(construct));
  }
  for (const tf::Node* result : body.ret_nodes) {
    const tf::Node* origin = Origin(*function, InputEdge(*result, 0))->src();
    function->increments.push_back(Increment(*function, *origin, function->increments.size()));
    for (Sameness sameness : {kSameValue, kSameLength}) {
      function->forwarded[sameness].push_back(
          ArgumentIndex(*Origin(*function, InputEdge(*result, 0), sameness)->src()));
    }
  }
  return function;
}

absl::StatusOr<std::optional<Construct>> Functions::ConstructOf(const tf::NodeDef& node,
                                                                tf::DataTypeSlice inputs,
                                                                tf::DataTypeSlice outputs) {
  std::optional<Construct::Kind> kind = ControlFlowKind(node.op());
  if (IsCall(node, *library_)) kind = Construct::kCall;
  if (!kind) return std::nullopt;
  Construct construct{{}, *kind, Label(node, *kind)};
  inputs.remove_prefix(construct.selectors());
  TF_ASSIGN_OR_RETURN(const std::vector<tf::NameAttrList> names, FunctionNames(node, *kind));
  for (const tf::NameAttrList& name : names) {
    TF_ASSIGN_OR_RETURN(const Function* function, Load(name));
    const tf::DataTypeSlice takes = function->body->arg_types, gives = function->body->ret_types;
    const bool is_condition = *kind == Construct::kWhile && construct.functions.empty();
    if (takes != inputs || (is_condition ? gives.size() != 1 : gives != outputs)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "The ", construct.label, " needs a function from (", tf::DataTypeSliceString(inputs),
          ") to (", is_condition ? "bool" : tf::DataTypeSliceString(outputs), "), but '",
          name.name(), "' maps (", tf::DataTypeSliceString(takes), ") to (",
          tf::DataTypeSliceString(gives), ")"));
    }
    construct.functions.push_back(function);
  }
  return construct;
}

Demands Functions::InputDemands(const Construct& construct, Demands outputs, bool in_loop) {
  const tf::FunctionBody& last = *construct.functions.back()->body;
  outputs.resize(last.ret_types.size());
  const int first = construct.selectors();
  Demands inputs(first + last.arg_types.size());
  if (construct.kind == Construct::kWhile) {
    const Demands& in_condition = ArgumentDemands(*construct.functions[0], {}, true);
    const Demands& in_body = ArgumentDemands(*construct.functions[1], {}, true);
    for (int i = 0; i < inputs.size(); ++i) {
      if (construct.ForwardedInput(i) == i) {
        inputs[i] = std::max({outputs[i], in_condition[i], in_body[i]});
      }
    }
    return inputs;
  }
  for (const Function* function : construct.functions) {
    const Demands& arguments = ArgumentDemands(*function, outputs, in_loop);
    for (int i = 0; i < arguments.size(); ++i) Raise(inputs[first + i], arguments[i]);
  }
  for (int i = 0; i < outputs.size() && first > 0; ++i) {
    const auto definitions = absl::c_count_if(
        construct.functions, [i](const Function* branch) { return !branch->is_placeholder[i]; });
    if (outputs[i] != Demand::kNone && definitions > 1 && construct.ForwardedInput(i) < 0) {
      inputs[0] = Demand::kWish;
    }
  }
  return inputs;
}

const Demands& Functions::ArgumentDemands(const Function& function, Demands results, bool in_loop) {
  results.resize(function.body->ret_nodes.size());
  const auto [entry, is_new] = demands_.try_emplace({&function, results, in_loop});
  Demands& arguments = entry->second;
  if (!is_new) return arguments;
  arguments.resize(function.body->arg_nodes.size());
  const std::vector<bool> grants_wishes = DependsOnIntegersOnly(function);
  std::vector<Demands> on_outputs(function.body->graph->num_node_ids());
  for (const tf::Node* node : function.nodes) on_outputs[node->id()].resize(node->num_outputs());

  for (auto it = function.nodes.rbegin(); it != function.nodes.rend(); ++it) {
    const tf::Node& node = **it;
    const Demands& outputs = on_outputs[node.id()];
    const Demand strongest = outputs.empty() ? Demand::kNone : *absl::c_max_element(outputs);
    Demands inputs(node.num_inputs());
    if (node.IsArg()) {
      arguments[node.attrs().Find("index")->i()] = strongest;
    } else if (node.IsRetval()) {
      inputs[0] = results[node.attrs().Find("index")->i()];
    } else if (node.type_string() == "IdentityN") {
      inputs = outputs;
    } else if (auto found = function.constructs.find(&node); found != function.constructs.end()) {
      inputs = InputDemands(found->second, outputs, in_loop);
    } else if (!ReadsOnlyShapes(node)) {
      absl::c_fill(inputs, strongest);
      for (const tf::Edge* edge : ConstantOperands(node, in_loop)) {
        on_outputs[edge->src()->id()][edge->src_output()] = Demand::kNeed;
      }
    }
    for (const tf::Edge* edge : node.in_edges()) {
      // Lists are never constant, so what goes into them need not be.
      if (edge->IsControlEdge() || node.input_type(edge->dst_input()) == tf::DT_VARIANT) continue;
      const Demand level = inputs[edge->dst_input()];
      if (level == Demand::kNeed || grants_wishes[edge->src()->id()]) {
        Raise(on_outputs[edge->src()->id()][edge->src_output()], level);
      }
    }
  }
  return arguments;
}

}  // namespace sluice::jit
