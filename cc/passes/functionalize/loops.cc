// Turns each frame into a While, innermost first.
//
// A frame is normally cut in three: the predicate, the body, and the nodes between Switch and Exit,
// which move after the loop. Pure nodes that several parts need are copied. Where that would copy
// a stateful node, or no one tensor says whether the loop goes on, the whole iteration becomes the
// body instead, and a carried flag ends the loop.
#include <algorithm>
#include <optional>

#include "cc/passes/functionalize/frames.h"
#include "cc/passes/functionalize/iteration.h"
#include "cc/passes/functionalize/stages.h"

namespace sluice::functionalize {
namespace {

struct Variable {
  Value initial;
  Node* argument;
  Value next;  // The argument itself for an invariant.
};

class LoopBuilder {
 public:
  LoopBuilder(Graph& graph, Library& library, Frame& frame)
      : graph_(graph), library_(library), formulas_(graph.formulas()), frame_(frame) {}

  // Returns the nodes that take the frame's place in its parent.
  Nodes Build(Usage usage, bool counted) {
    for (Node* node : frame_.nodes) {
      if (node->kind == Kind::kExit) exits_.push_back(node);
      if (usage == Usage::kWhole && node->state >= State::kScratch) effects_.push_back(node);
    }
    Nodes roots = exits_;
    roots.insert(roots.end(), effects_.begin(), effects_.end());
    const Nodes nodes = graph_.Sorted(roots, /*stop_at_enter=*/true);
    if (absl::c_none_of(nodes, IsLoopMerge)) return Inline(nodes);

    for (const Node* node : nodes) {
      if (node->kind == Kind::kEnter) entered_ = formulas_.And(entered_, node->conditions[0]);
    }
    if (entered_ == kFalse) return Skip(nodes);

    StartLoop(nodes);
    if (counted) AddCounter();
    ReadVariables(nodes);
    const Iteration iteration(graph_, SortedIteration(), entered_);
    const Formula goes_on = ContinueCondition(iteration);
    if (!BuildFromParts(iteration, goes_on)) BuildWhole(iteration, goes_on);
    outer_.insert(outer_.end(), exits_.begin(), exits_.end());
    return std::move(outer_);
  }

 private:
  // Without a back edge, a frame runs once.
  static Nodes Inline(const Nodes& nodes) {
    for (Node* node : nodes) {
      if (node->kind == Kind::kEnter || node->kind == Kind::kExit)
        BecomeIdentity(node, node->inputs);
    }
    return nodes;
  }

  // A loop that is never entered leaves only dead results.
  Nodes Skip(const Nodes& nodes) {
    Nodes inputs;
    for (const Node* node : nodes) {
      if (node->kind == Kind::kEnter)
        node->ForEachSource([&](Node* source) { inputs.push_back(source); });
    }
    for (Node* exit : exits_) {
      exit->kind = Kind::kDead;
      exit->inputs.clear();
      exit->controls = inputs;
    }
    return exits_;
  }

  void StartLoop(const Nodes& nodes) {
    const auto condition =
        absl::c_find_if(nodes, [](const Node* node) { return node->kind == Kind::kLoopCond; });
    const Node* merge = *absl::c_find_if(nodes, IsLoopMerge);
    stem_ = ScopeOf(merge->name(), "while");
    loop_ = graph_.Add("While", stem_ + "/While");
    if (condition != nodes.end()) InheritPlacement(*condition, loop_);
    InheritPlacement(merge, loop_);
    outer_.push_back(loop_);
  }

  Node* Helper(Node* node) {
    InheritPlacement(loop_, node);
    return node;
  }

  Variable& AddVariable(Value initial, const Shape& shape) {
    Node* argument = graph_.AddMarker(Kind::kArgument, initial.node->name(), initial.type(), shape);
    return variables_.emplace_back(Variable{initial, argument, {argument}});
  }

  Variable& AddOwnVariable(Node* initial) {
    Helper(initial)->replicable = true;
    return AddVariable({initial}, initial->shapes[0]);
  }

  void AddCounter() {
    Variable& counter = AddOwnVariable(graph_.AddConstant(stem_ + "/loop_counter", 0));
    Node* one = Helper(graph_.AddConstant(stem_ + "/one", 1));
    counter.next = {Helper(graph_.Add("AddV2", stem_ + "/count", {{counter.argument}, {one}}))};
    counter.next.node->set_attr("T").set_type(tensorflow::DT_INT32);
    AddOutput(counter.next.node, tensorflow::DT_INT32, Shape({}));
    AddOwnVariable(graph_.AddConstant(stem_ + "/maximum_iterations", -1));
    bookkeeping_ = variables_.size();
  }

  // Makes the frame acyclic: each Enter and loop Merge becomes a copy of an argument.
  void ReadVariables(const Nodes& nodes) {
    NodeSet indexed;
    for (const Node* node : nodes) {
      if (node->kind == Kind::kEnter) continue;
      const bool is_loop_merge = IsLoopMerge(node);
      const auto check = [&](const Node* source) {
        if (source->kind != Kind::kEnter || source->attr("is_constant").b()) return;
        Refuse(Describe(node), " depends on ", Describe(source),
               ", which has a value in the first iteration only");
      };
      absl::c_for_each(node->controls, check);
      for (const Value& input : node->inputs) {
        if (input.port == 1) indexed.insert(input.node);
        if (!is_loop_merge) check(input.node);
      }
    }
    for (Node* node : nodes) {
      if (IsLoopMerge(node)) ReadCarry(node, indexed.contains(node));
      if (node->kind == Kind::kNextIteration) next_iterations_.push_back(node);
    }
    for (Node* node : next_iterations_) BecomeCopy(node, node->inputs);
    absl::flat_hash_map<Value, Node*> invariants;
    for (Node* node : nodes) {
      if (node->kind != Kind::kEnter) continue;
      loop_->controls.insert(loop_->controls.end(), node->controls.begin(), node->controls.end());
      loop_->set_attr("parallel_iterations")
          .set_i(std::max<int64_t>(1, node->attr("parallel_iterations").i()));
      if (!node->attr("is_constant").b()) continue;
      Node*& argument = invariants[node->inputs[0]];
      if (!argument) argument = AddVariable(node->inputs[0], node->shapes[0]).argument;
      InheritPlacement(node, argument);
      node->controls.clear();
      BecomeCopy(node, {{argument}});
      invariants_.insert(node);
    }
  }

  void ReadCarry(Node* merge, bool indexed) {
    const int back = merge->inputs[0].node->loops_back ? 0 : 1;
    const Node* enter = merge->inputs.size() == 2 ? merge->inputs[1 - back].node : nullptr;
    if (!enter || enter->kind != Kind::kEnter || enter->attr("is_constant").b()) {
      Refuse(Describe(merge), " in loop '", frame_.name,
             "' must join one NextIteration and one Enter that is not constant");
    }
    Variable& carry = AddVariable(enter->inputs[0], merge->shapes[0]);
    carry.next = merge->inputs[back];
    InheritPlacement(enter, carry.argument);
    Values outputs = {{carry.argument}};
    if (indexed) {
      Variable& index = AddOwnVariable(graph_.AddConstant(merge->name() + "/index", 1 - back));
      index.next = {Helper(graph_.AddConstant(merge->name() + "/index", back))};
      outputs.push_back({index.argument});
    }
    // A Merge ignores the deadness of its control inputs.
    if (!merge->controls.empty()) {
      Node* waiter =
          Helper(graph_.Add("ControlTrigger", merge->name() + "/wait", {}, merge->controls));
      waiter->kind = Kind::kTrigger;
      merge->controls = {waiter};
    }
    BecomeCopy(merge, outputs);
  }

  static void BecomeCopy(Node* node, Values inputs) {
    BecomeIdentity(node, std::move(inputs));
    node->generated = true;
  }

  Nodes NextNodes() const {
    Nodes nodes;
    for (const Variable& variable : variables_) nodes.push_back(variable.next.node);
    return nodes;
  }

  Nodes SortedIteration() {
    Nodes roots;
    for (const Nodes& more : {NextNodes(), exits_, effects_}) {
      roots.insert(roots.end(), more.begin(), more.end());
    }
    return graph_.Sorted(roots);
  }

  Formula ContinueCondition(const Iteration& iteration) {
    for (Node* node : next_iterations_) {
      const Formula guard = iteration.Guard(node);
      if (guard == entered_) continue;
      if (!pacer_) pacer_ = node;
      if (guard == iteration.Guard(pacer_)) continue;
      Refuse("NextIteration nodes '", pacer_->name(), "' and '", node->name(), "' of loop '",
             frame_.name, "' run under different conditions");
    }
    if (!pacer_) Refuse("loop '", frame_.name, "' never ends: no Switch guards a NextIteration");
    const Formula goes_on = iteration.Guard(pacer_);
    for (const Node* exit : exits_) {
      if (formulas_.Excludes(iteration.Guard(exit), goes_on)) continue;
      if (invariants_.contains(exit->inputs[0].node) && iteration.Guard(exit) == entered_) continue;
      Refuse(Describe(exit), " can run while loop '", frame_.name, "' goes on");
    }
    return goes_on;
  }

  // A tensor that is always live and tells whether the loop goes on, and whether it is negated.
  std::optional<std::pair<Value, bool>> FindPredicate(const Iteration& iteration, Formula goes_on) {
    for (const Kind kind : {Kind::kLoopCond, Kind::kSwitch}) {
      for (Node* node : iteration.nodes()) {
        if (node->kind != kind || node->op() == "_SwitchN" || iteration.Guard(node) != entered_)
          continue;
        const bool negated = formulas_.And(entered_, node->conditions[0]) == goes_on;
        if (!negated && formulas_.And(entered_, node->conditions[1]) != goes_on) continue;
        const Value predicate = kind == Kind::kLoopCond ? Value{node} : node->inputs[1];
        return std::pair(predicate, negated);
      }
    }
    return std::nullopt;
  }

  bool BuildFromParts(const Iteration& iteration, Formula goes_on) {
    const auto predicate = FindPredicate(iteration, goes_on);
    if (!predicate || goes_on == kFalse) return false;
    const Part test = iteration.Cut({predicate->first.node}, {entered_});
    NodeSet tested(test.nodes.begin(), test.nodes.end());
    const Part step = iteration.Cut(NextNodes(), {goes_on, tested, /*is_body=*/true});
    const Part end = iteration.Cut(exits_, {formulas_.And(entered_, Not(goes_on)), tested});
    if (!RunsStateOnce(iteration, goes_on, {&test, &step, &end})) return false;

    OrderVariables();
    NodeMap<Value> copies;
    Body condition = CopyPart(iteration, test, {predicate->first}, copies);
    if (predicate->second) {
      Node* negated = Helper(graph_.Add("LogicalNot", stem_ + "/not", condition.results));
      AddOutput(negated, tensorflow::DT_BOOL, Shape({}));
      condition.results = {{negated}};
    }
    FinishLoop(std::move(condition), CopyPart(iteration, step, NextValues(), copies));

    for (int i = 0; i < variables_.size(); ++i) {
      const Variable& variable = variables_[i];
      Value final{loop_, i};
      if (variable.next.node == variable.argument) {
        final = {Helper(graph_.AddIdentity(stem_ + "/invariant", variable.initial, {loop_}))};
      }
      copies[variable.argument] = final;
    }
    for (Node* copy : iteration.Copy(end, copies, loop_)) outer_.push_back(copy);
    for (Node* exit : exits_) {
      Node* copy = copies.at(exit).node;
      exit->controls = copy->controls;
      BecomeIdentity(copy, copy->inputs);
      BecomeIdentity(exit, copy->inputs);
    }
    return true;
  }

  // Whether cutting the iteration into `parts` leaves each stateful node running as often as
  // before.
  bool RunsStateOnce(const Iteration& iteration, Formula goes_on,
                     absl::Span<const Part* const> parts) {
    NodeMap<int> copies;
    for (const Part* part : parts) {
      for (const Node* node : part->nodes) copies[node] += node->state != State::kPure;
    }
    const NodeSet& tested = parts[1]->finished;
    return absl::c_all_of(iteration.nodes(), [&](const Node* node) {
      const Formula guard = iteration.Guard(node);
      if (node->state == State::kPure || node->replicable || guard == kFalse) return true;
      return copies[node] <= 1 &&
             (node->state == State::kReads || tested.contains(node) ||
              formulas_.Implies(guard, goes_on) || formulas_.Excludes(guard, goes_on));
    });
  }

  void BuildWhole(const Iteration& before, Formula goes_on) {
    const auto fallback = [&](Value preferred, Value otherwise) {
      Node* node = Helper(graph_.AddIdentity(stem_ + "/next", otherwise));
      node->inputs = {preferred, otherwise};
      node->kind = Kind::kFallback;
      return Value{node};
    };
    const auto add_flag = [&](absl::string_view name, bool initial, Node* witness) {
      Variable& flag = AddOwnVariable(graph_.AddConstant(absl::StrCat(stem_, name), initial));
      flag.next = fallback({Helper(graph_.AddConstant(stem_ + "/yes", true, {witness}))},
                           {Helper(graph_.AddConstant(stem_ + "/no", false))});
      return flag.argument;
    };
    for (int i = bookkeeping_; i < variables_.size(); ++i) {
      Variable& variable = variables_[i];
      if (variable.next.node == variable.argument) continue;
      variable.next = fallback(variable.next, {variable.argument});
    }
    const Node* running = add_flag("/goes_on", true, pacer_);
    struct Result {
      const Node* value;
      const Node* is_live;  // Null if the Exit runs however the loop ends.
      Formula guard;
    };
    std::vector<Result> results;
    for (Node* exit : exits_) {
      const Formula guard = before.Guard(exit);
      Node* inner = Helper(graph_.AddIdentity(exit->name(), exit->inputs[0], exit->controls));
      Variable& value =
          AddOwnVariable(graph_.AddFiller(exit->name(), inner->types[0], inner->shapes[0]));
      value.next = fallback({inner}, {value.argument});
      const bool always = formulas_.Implies(entered_, formulas_.Or(goes_on, guard));
      results.push_back(
          {value.argument, always ? nullptr : add_flag("/exited", false, inner), guard});
    }
    OrderVariables();
    Nodes roots = NextNodes();
    roots.insert(roots.end(), effects_.begin(), effects_.end());
    const Iteration iteration(graph_, graph_.Sorted(roots), entered_);
    NodeMap<Value> copies;
    Body condition = CopyPart(iteration, {}, {}, copies);
    condition.results = {copies.at(running)};
    FinishLoop(std::move(condition),
               CopyPart(iteration, iteration.Cut(roots, {entered_}), NextValues(), copies));

    for (int i = 0; i < variables_.size(); ++i) copies[variables_[i].argument] = {loop_, i};
    for (int i = 0; i < exits_.size(); ++i) {
      Value value = copies.at(results[i].value);
      if (results[i].is_live) {
        Node* gate = Helper(graph_.AddIdentity(exits_[i]->name() + "/Switch", value));
        gate->def->set_op("Switch");
        gate->kind = Kind::kSwitch;
        gate->inputs.push_back(copies.at(results[i].is_live));
        gate->conditions = {Not(results[i].guard), results[i].guard};
        AddOutput(gate, value.type(), value.shape());
        value = {gate, 1};
      }
      exits_[i]->controls.clear();
      BecomeIdentity(exits_[i], {value});
    }
  }

  void OrderVariables() {
    const auto rank = [](const Variable& variable) {
      return std::pair(variable.initial.type() == tensorflow::DT_RESOURCE,
                       variable.next.node == variable.argument);
    };
    std::stable_sort(variables_.begin() + bookkeeping_, variables_.end(),
                     [&](const Variable& a, const Variable& b) { return rank(a) < rank(b); });
  }

  Values NextValues() const {
    Values values;
    for (const Variable& variable : variables_) values.push_back(variable.next);
    return values;
  }

  Body CopyPart(const Iteration& iteration, const Part& part, const Values& results,
                NodeMap<Value>& copies) {
    Body body;
    body.assumed = part.assumed;
    for (const Variable& variable : variables_) {
      body.arguments.push_back(graph_.Copy(variable.argument));
      copies[variable.argument] = {body.arguments.back()};
    }
    body.nodes = iteration.Copy(part, copies);
    for (const Value& result : results)
      body.results.push_back(iteration.Find(part, copies, result));
    return body;
  }

  Function Write(Body body, absl::string_view role) {
    for (const Value& result : body.results) body.nodes.push_back(result.node);
    body.nodes = graph_.Sorted(body.nodes);
    StructureConds(graph_, library_, body);
    return WriteFunction(graph_, library_, body, absl::StrCat(stem_, "_", role));
  }

  void FinishLoop(Body condition, Body body) {
    for (const auto& [role, part] : {std::pair("cond", &condition), std::pair("body", &body)}) {
      const Function function = Write(std::move(*part), role);
      loop_->set_attr(role).mutable_func()->set_name(function.name);
      loop_->state = std::max(loop_->state, function.state);
    }
    if (loop_->state == State::kPure) loop_->def->set_op("StatelessWhile");
    for (const Variable& variable : variables_) {
      loop_->inputs.push_back(variable.initial);
      AddOutput(loop_, variable.initial.type(), variable.argument->shapes[0]);
    }
    SetTypes(loop_, "T", loop_->inputs);
    SetOutputShapes(loop_);
    AllowLowering(loop_);
  }

  Graph& graph_;
  Library& library_;
  Formulas& formulas_;
  Frame& frame_;
  std::string stem_;
  Node* loop_ = nullptr;
  Formula entered_ = kTrue;  // Holds whenever the loop runs.
  Node* pacer_ = nullptr;    // A NextIteration that runs exactly when the loop goes on.
  std::deque<Variable> variables_;
  int bookkeeping_ = 0;  // How many leading variables are the counter and its limit.
  Nodes exits_, effects_, next_iterations_;
  NodeSet invariants_;
  Nodes outer_;
};

}  // namespace

void StructureLoops(Graph& graph, Library& library, Body& body, bool counted) {
  if (!HasFrames(body.nodes)) return;
  Frames frames(body.nodes);
  const auto check_outside = [&](const Node* node) {
    const Frame* frame = frames.OfOutputs(node);
    if (!frame->parent) return;
    Refuse(Describe(node), " is inside loop '", frame->name, "', so it cannot be an output");
  };
  absl::c_for_each(body.targets, check_outside);
  for (const Value& value : body.fetches) check_outside(value.node);
  for (const Value& value : body.results) check_outside(value.node);

  std::deque<Frame>& all = frames.all();
  for (auto frame = all.rbegin(); frame->parent; ++frame) {
    for (Node* node : LoopBuilder(graph, library, *frame).Build(body.usage, counted)) {
      frame->parent->nodes.push_back(node);
    }
  }
  body.nodes = graph.Sorted(all.front().nodes);
}

}  // namespace sluice::functionalize
