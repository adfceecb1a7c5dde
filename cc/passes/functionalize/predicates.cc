// Finds out how a graph's predicates are related.
//
// Optimizers copy, negate, combine and fold predicates, so two Switch nodes of one cond need not
// read one tensor. Tensors that always hold the same value get the same number, and logic and
// comparisons on those numbers become formulas. Anything else is a free variable.
#include <optional>

#include "cc/passes/functionalize/frames.h"
#include "cc/passes/functionalize/stages.h"
#include "tensorflow/core/framework/tensor.h"

namespace sluice::functionalize {
namespace {

// Past these, a predicate counts as a free variable, which is safe and keeps formulas small.
constexpr int kDeepestExpression = 32;
constexpr int kMostVariables = 12;
constexpr int kLargestComparedConstant = 256;

class Predicates {
 public:
  explicit Predicates(Formulas& formulas) : formulas_(formulas) {}

  void Number(Node* node) {
    if (node->requested || node->kind == Kind::kArgument || node->state != State::kPure ||
        absl::c_any_of(node->inputs, [](const Value& input) { return input.is_reference(); })) {
      return;
    }
    // What passes through a V1 op that stays has another frame or liveness, and is another value.
    const Kind kind = node->kind;
    if (kind != KindOf(node->op())) return;
    if (node->op() == "Identity" || node->op() == "Snapshot" || node->op() == "StopGradient" ||
        kind == Kind::kSwitch || (kind == Kind::kEnter && node->attr("is_constant").b())) {
      const Value original = Original(node->inputs[0]);
      for (int port = 0; port < node->types.size(); ++port) originals_[{node, port}] = original;
    } else if (node->op() == "IdentityN") {
      for (int port = 0; port < node->types.size(); ++port) {
        const Value original = Original(node->inputs[port]);
        originals_[{node, port}] = original;
      }
    } else if (kind == Kind::kOp && node->op() != "PlaceholderWithDefault") {
      NumberComputation(node);
    }
  }

  void SetConditions(Node* node) {
    if (node->op() == "_SwitchN") {
      node->conditions = IndexConditions(node->inputs[1], node->types.size());
      return;
    }
    const Formula holds =
        FormulaOf(node->kind == Kind::kLoopCond ? Value{node} : node->inputs[1], 0);
    node->conditions = {Not(holds), holds};
  }

  // A constant predicate may be fed. While its construct is whole, which the Identity that
  // tf.cond adds will show, both outcomes are kept.
  void KeepOpenIfWhole(Node* node) {
    const Value predicate = node->inputs.back();
    const Value original = Original(predicate);
    if (original.node->op() != "Const" || node->op() == "_SwitchN") return;
    if (predicate.node->op() == "Identity" && original.node->controls.empty()) {
      formulas_of_[original] = VariableFor(original);
    }
  }

 private:
  Value Original(Value value) const {
    const auto found = originals_.find(value);
    return found == originals_.end() ? value : found->second;
  }

  void NumberComputation(Node* node) {
    // Equal Boolean constants stay apart, since each may be fed.
    const bool small_constant = node->op() == "Const" && node->types[0] != tensorflow::DT_BOOL &&
                                node->attr("value").ByteSizeLong() <= kLargestComparedConstant;
    if (node->inputs.empty() && !small_constant) return;
    Values operands;
    for (const Value& input : node->inputs) operands.push_back(Original(input));
    std::vector<std::string> attrs;
    for (const auto& [key, value] : node->def->attr()) {
      if (key[0] != '_') attrs.push_back(absl::StrCat(key, "=", value.SerializeAsString()));
    }
    absl::c_sort(attrs);
    attrs.push_back(node->op());
    Node* first =
        computations_.try_emplace({std::move(operands), std::move(attrs)}, node).first->second;
    if (first == node) return;
    for (int port = 0; port < node->types.size(); ++port) originals_[{node, port}] = {first, port};
  }

  Formula VariableFor(Value value) {
    const auto [entry, added] = variables_.try_emplace(value);
    if (added) entry->second = formulas_.NewVariable();
    return entry->second;
  }

  Formula FormulaOf(Value value, int depth) {
    value = Original(value);
    if (const auto known = formulas_of_.find(value); known != formulas_of_.end()) {
      return known->second;
    }
    std::optional<Formula> formula;
    if (depth < kDeepestExpression && !value.node->requested) {
      formula = Interpret(value.node, depth + 1);
    }
    if (!formula || formulas_.Height(*formula) > kMostVariables) formula = VariableFor(value);
    return formulas_of_[value] = *formula;
  }

  std::optional<Formula> Interpret(const Node* node, int depth) {
    const std::string& op = node->op();
    const Values& in = node->inputs;
    if (op == "Const") {
      const tensorflow::TensorProto& proto = node->attr("value").tensor();
      tensorflow::Tensor tensor;
      if (proto.dtype() != tensorflow::DT_BOOL || proto.tensor_shape().dim_size() != 0 ||
          !tensor.FromProto(proto)) {
        return std::nullopt;
      }
      return tensor.tensor_data()[0] ? kTrue : kFalse;
    }
    if (absl::c_any_of(in, [](const Value& input) { return input.is_reference(); })) {
      return std::nullopt;
    }
    if (op == "LoopCond") {
      // Even a constant one separates the body from the exit.
      const Formula holds = FormulaOf(in[0], depth);
      return IsConstant(holds) ? std::nullopt : std::optional(holds);
    }
    if (op == "LogicalNot") return Not(FormulaOf(in[0], depth));
    if (op == "LogicalAnd" || op == "LogicalOr") {
      const Formula a = FormulaOf(in[0], depth);
      const Formula b = FormulaOf(in[1], depth);
      return op == "LogicalAnd" ? formulas_.And(a, b) : formulas_.Or(a, b);
    }
    // These keep the one element that a predicate has.
    if (op == "Squeeze" || op == "Reshape") return FormulaOf(in[0], depth);
    if (op == "Less") return Compare(in[0], in[1]).less;
    if (op == "Greater") return Compare(in[1], in[0]).less;
    if (op == "Equal") return Compare(in[0], in[1]).equal;
    if (op == "NotEqual") return Not(Compare(in[0], in[1]).equal);
    if (op != "LessEqual" && op != "GreaterEqual") return std::nullopt;
    const Order order = op == "LessEqual" ? Compare(in[0], in[1]) : Compare(in[1], in[0]);
    return formulas_.Or(order.less, order.equal);
  }

  struct Order {
    Formula less, equal;
  };

  // At most one of a < b, a == b and b < a holds. Exactly one does unless NaN is possible.
  Order Compare(Value a, Value b) {
    a = Original(a);
    b = Original(b);
    if (const auto known = orders_.find({a, b}); known != orders_.end()) return known->second;
    const Formula less = formulas_.NewVariable();
    const Formula greater = formulas_.And(Not(less), formulas_.NewVariable());
    Formula equal = Not(formulas_.Or(less, greater));
    if (!tensorflow::DataTypeIsInteger(a.type())) {
      equal = formulas_.And(equal, formulas_.NewVariable());
    }
    orders_[{b, a}] = {greater, equal};
    return orders_[{a, b}] = {less, equal};
  }

  // One condition for each of `count` outputs, of which exactly one holds.
  std::vector<Formula> IndexConditions(Value index, int count) {
    std::vector<Formula>& conditions = indices_[{Original(index), count}];
    if (!conditions.empty()) return conditions;
    conditions = {kTrue};
    while (conditions.size() < count) {
      const Formula bit = formulas_.NewVariable();
      for (int i = 0, halved = conditions.size(); i < halved && conditions.size() < count; ++i) {
        conditions.push_back(formulas_.And(conditions[i], bit));
        conditions[i] = formulas_.And(conditions[i], Not(bit));
      }
    }
    return conditions;
  }

  Formulas& formulas_;
  absl::flat_hash_map<Value, Value> originals_;
  absl::flat_hash_map<std::pair<Values, std::vector<std::string>>, Node*> computations_;
  absl::flat_hash_map<Value, Formula> formulas_of_;
  absl::flat_hash_map<Value, Formula> variables_;
  absl::flat_hash_map<std::pair<Value, Value>, Order> orders_;
  absl::flat_hash_map<std::pair<Value, int>, std::vector<Formula>> indices_;
};

// A loop inside a cond may switch on that cond's predicate again, as gradients do.
void NoteWhenLoopsRun(Formulas& formulas, const Nodes& nodes) {
  const Frames frames(nodes);
  NodeMap<Formula> guards;
  absl::flat_hash_map<const Frame*, Formula> any_entered;
  for (Node* node : nodes) {
    Formula guard = DeriveGuard(node, kTrue, guards, formulas);
    Formula& entered = any_entered.try_emplace(frames.Of(node), kFalse).first->second;
    if (node->kind == Kind::kEnter) {
      node->conditions = {guard};
      entered = formulas.Or(entered, guard);
    } else if (node->kind == Kind::kExit) {
      guard = entered;
    }
    guards[node] = guard;
  }
}

}  // namespace

void AssignConditions(Graph& graph, const Nodes& nodes) {
  Nodes deciders, predicates;
  for (Node* node : nodes) {
    if (node->kind != Kind::kSwitch && node->kind != Kind::kLoopCond) continue;
    deciders.push_back(node);
    predicates.push_back(node->inputs.back().node);
  }
  Predicates analysis(graph.formulas());
  for (Node* node : graph.Sorted(predicates)) analysis.Number(node);
  for (Node* node : deciders) analysis.KeepOpenIfWhole(node);
  for (Node* node : deciders) analysis.SetConditions(node);
  if (HasFrames(nodes)) NoteWhenLoopsRun(graph.formulas(), nodes);
}

}  // namespace sluice::functionalize
