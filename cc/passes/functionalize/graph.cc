#include "cc/passes/functionalize/graph.h"

#include "absl/strings/match.h"

namespace sluice::functionalize {
namespace {

constexpr absl::string_view kPlacementAttrs[] = {
    "_XlaFrontendAttributes",   "_XlaSharding",   "_replication_info",       "_xla_compile_id",
    "_xla_compile_device_type", "_tpu_replicate", "_xla_outside_compilation"};

tensorflow::TensorProto* MakeScalar(Node* node, DataType type) {
  AddOutput(node, type, Shape({}));
  node->set_attr("dtype").set_type(type);
  tensorflow::TensorProto* tensor = node->set_attr("value").mutable_tensor();
  tensor->set_dtype(type);
  tensor->mutable_tensor_shape();
  return tensor;
}

}  // namespace

const AttrValue& Node::attr(absl::string_view key) const {
  const auto found = def->attr().find(key);
  return found == def->attr().end() ? AttrValue::default_instance() : found->second;
}

NodeDef* Graph::NewDef() { return google::protobuf::Arena::Create<NodeDef>(arena_); }

Node* Graph::Adopt(NodeDef* def) {
  names_.try_emplace(def->name(), 0);
  Node* node = &nodes_.emplace_back();
  node->def = def;
  return node;
}

std::string Graph::FreshName(absl::string_view stem) {
  std::string name(stem);
  while (!names_.try_emplace(name, 0).second) name = absl::StrCat(stem, "_", ++names_[stem]);
  return name;
}

Node* Graph::Add(absl::string_view op, absl::string_view name, Values inputs, Nodes controls) {
  Node* node = &nodes_.emplace_back();
  node->def = NewDef();
  node->def->set_name(FreshName(name));
  node->def->set_op(op);
  node->inputs = std::move(inputs);
  node->controls = std::move(controls);
  node->generated = true;
  return node;
}

Node* Graph::AddMarker(Kind kind, absl::string_view name, DataType type, const Shape& shape) {
  Node* node = &nodes_.emplace_back();
  if (!nameless_) nameless_ = NewDef();
  node->def = kind == Kind::kGate || kind == Kind::kHeader ? nameless_ : NewDef();
  node->def->set_name(name);
  node->kind = kind;
  node->generated = true;
  AddOutput(node, type, shape);
  return node;
}

Node* Graph::AddIdentity(absl::string_view name, Value input, Nodes controls) {
  Node* node = Add("Identity", name, {}, std::move(controls));
  BecomeIdentity(node, {input});
  return node;
}

Node* Graph::AddConstant(absl::string_view name, bool value, Nodes controls) {
  Node* node = Add("Const", name, {}, std::move(controls));
  MakeScalar(node, tensorflow::DT_BOOL)->add_bool_val(value);
  return node;
}

Node* Graph::AddConstant(absl::string_view name, int value, Nodes controls) {
  Node* node = Add("Const", name, {}, std::move(controls));
  MakeScalar(node, tensorflow::DT_INT32)->add_int_val(value);
  return node;
}

Node* Graph::AddFiller(absl::string_view name, DataType type, const Shape& shape) {
  Node* node = Add("FakeParam", absl::StrCat(name, "/unset"));
  node->set_attr("dtype").set_type(type);
  shape.AsProto(node->set_attr("shape").mutable_shape());
  AddOutput(node, type, shape);
  return node;
}

Node* Graph::Copy(const Node* node) {
  Node* copy = &nodes_.emplace_back(*node);
  copy->def = NewDef();
  *copy->def = *node->def;
  copy->requested = false;
  return copy;
}

Node* Graph::Replicate(Node* node) {
  // Without a shared name, a variable goes by its node's name, which an import may prefix.
  if (node->def->attr().contains("shared_name") && node->attr("shared_name").s().empty()) {
    node->set_attr("shared_name").set_s(node->name());
    node->defaults.clear();
  }
  Node* copy = Copy(node);
  copy->def->set_name(FreshName(node->name()));
  copy->controls.clear();
  copy->generated = true;
  return copy;
}

Nodes Graph::Sorted(absl::Span<Node* const> roots, bool stop_at_enter) {
  const int open = ++visits_;
  const int done = ++visits_;
  Nodes order;
  Nodes pending(roots.begin(), roots.end());
  std::vector<std::pair<Node*, size_t>> path;
  for (size_t i = 0; i < pending.size(); ++i) {
    if (pending[i]->visit == done) continue;
    pending[i]->visit = open;
    path.push_back({pending[i], 0});
    while (!path.empty()) {
      Node* node = path.back().first;
      const size_t next = path.back().second++;
      const size_t data = node->inputs.size();
      if (next == data + node->controls.size() || (stop_at_enter && node->kind == Kind::kEnter)) {
        node->visit = done;
        order.push_back(node);
        path.pop_back();
        continue;
      }
      Node* source = next < data ? node->inputs[next].node : node->controls[next - data];
      if (source->loops_back) {
        pending.push_back(source);
      } else if (source->visit == open) {
        Refuse(Describe(node), " and ", Describe(source),
               " depend on each other, in a cycle that is not a loop's back edge");
      } else if (source->visit != done) {
        source->visit = open;
        path.push_back({source, 0});
      }
    }
  }
  return order;
}

void AddOutput(Node* node, DataType type, const Shape& shape) {
  node->types.push_back(type);
  node->shapes.push_back(shape);
}

Formula GuardOf(Value value, const NodeMap<Formula>& guards, Formulas& formulas) {
  const Formula guard = guards.at(value.node);
  if (value.node->kind != Kind::kSwitch) return guard;
  return formulas.And(guard, value.node->conditions[value.port]);
}

Formula DeriveGuard(const Node* node, Formula base, const NodeMap<Formula>& guards,
                    Formulas& formulas) {
  if (node->kind == Kind::kDead) return kFalse;
  if (node->kind == Kind::kTrigger || node->kind == Kind::kFallback) return base;
  const bool is_merge = node->kind == Kind::kMerge;
  Formula guard = is_merge ? kFalse : base;
  for (const Value& input : node->inputs) {
    if (input.node->loops_back) continue;
    const Formula live = GuardOf(input, guards, formulas);
    guard = is_merge ? formulas.Or(guard, live) : formulas.And(guard, live);
  }
  if (is_merge) return guard;
  for (const Node* control : node->controls) guard = formulas.And(guard, guards.at(control));
  return guard;
}

void Become(Node* node, absl::string_view op) {
  node->def->set_op(op);
  node->def->clear_experimental_type();
  auto& attrs = *node->def->mutable_attr();
  for (auto attr = attrs.begin(); attr != attrs.end();) {
    const bool stays = absl::StartsWith(attr->first, "_") && attr->first != "_output_shapes";
    attr = stays ? std::next(attr) : attrs.erase(attr);
  }
  node->kind = Kind::kOp;
  node->state = State::kPure;
  node->loops_back = node->replicable = false;
  node->variable = nullptr;
  node->reference_inputs.clear();
  node->defaults.clear();
}

void BecomeIdentity(Node* node, Values inputs) {
  Become(node, inputs.size() == 1 ? "Identity" : "IdentityN");
  node->inputs = std::move(inputs);
  node->types.clear();
  node->shapes.clear();
  for (const Value& input : node->inputs) AddOutput(node, input.type(), input.shape());
  AttrValue& types = node->set_attr("T");
  if (node->inputs.size() == 1) return types.set_type(node->types[0]);
  for (DataType type : node->types) types.mutable_list()->add_type(type);
}

void BecomeNoOp(Node* node) {
  Become(node, "NoOp");
  node->inputs.clear();
  node->types.clear();
  node->shapes.clear();
}

void InheritPlacement(const Node* from, Node* to) {
  if (to->def->device().empty()) to->def->set_device(from->def->device());
  for (const auto& [key, value] : from->def->attr()) {
    if (key[0] == '_' && absl::c_linear_search(kPlacementAttrs, key)) {
      to->def->mutable_attr()->insert({key, value});
    }
  }
}

Shape CommonShape(const Shape& a, const Shape& b) {
  if (a.unknown_rank() || a.dims() != b.dims()) return Shape();
  absl::InlinedVector<int64_t, 4> sizes;
  for (int i = 0; i < a.dims(); ++i) {
    sizes.push_back(a.dim_size(i) == b.dim_size(i) ? a.dim_size(i) : -1);
  }
  Shape common;
  return Shape::BuildPartialTensorShape(sizes, &common).ok() ? common : Shape();
}

bool IsPlaceholder(const Node* node) {
  return node->op() == "Placeholder" || node->op() == "PlaceholderV2";
}

std::string ScopeOf(absl::string_view name, absl::string_view otherwise) {
  const size_t slash = name.rfind('/');
  return std::string(slash == name.npos || slash == 0 ? otherwise : name.substr(0, slash));
}

std::string Describe(const Node* node) {
  return absl::StrCat(node->op().empty() ? "node" : node->op(), " '", node->name(), "'");
}

}  // namespace sluice::functionalize
