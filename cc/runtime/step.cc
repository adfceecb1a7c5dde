#include "cc/runtime/step.h"

#include <deque>

#include "absl/container/flat_hash_map.h"
#include "tensorflow/core/framework/attr_value.pb.h"
#include "tensorflow/core/framework/node_def.pb.h"

namespace sluice {
namespace {

// Both registries are filled while the library loads and only read afterwards.
auto& Factories() {
  static auto& factories = *new absl::flat_hash_map<std::string, std::vector<StepFactory>>;
  return factories;
}

auto& Fusions() {
  static auto& fusions = *new std::deque<Fusion>;
  return fusions;
}

const tensorflow::AttrValue& Attr(const Node& node, std::string_view name) {
  const auto found = node.def->attr().find(name);
  return found == node.def->attr().end() ? tensorflow::AttrValue::default_instance()
                                         : found->second;
}

}  // namespace

int64_t Node::int_attr(std::string_view name) const { return Attr(*this, name).i(); }
float Node::float_attr(std::string_view name) const { return Attr(*this, name).f(); }
bool Node::bool_attr(std::string_view name) const { return Attr(*this, name).b(); }
DataType Node::type_attr(std::string_view name) const { return Attr(*this, name).type(); }
std::string Node::string_attr(std::string_view name) const { return Attr(*this, name).s(); }

std::vector<int64_t> Node::int_list_attr(std::string_view name) const {
  const auto& list = Attr(*this, name).list().i();
  return {list.begin(), list.end()};
}

std::vector<std::string> Node::string_list_attr(std::string_view name) const {
  const auto& list = Attr(*this, name).list().s();
  return {list.begin(), list.end()};
}

bool RegisterStep(std::initializer_list<std::string_view> ops, StepFactory factory,
                  Priority priority) {
  for (std::string_view op : ops) {
    std::vector<StepFactory>& factories = Factories()[op];
    factories.insert(priority == Priority::kSpecial ? factories.begin() : factories.end(), factory);
  }
  return true;
}

bool RegisterFusion(const Fusion& fusion) {
  Fusions().push_back(fusion);
  return true;
}

absl::Span<const StepFactory> StepFactoriesFor(std::string_view op) {
  const auto found = Factories().find(op);
  if (found == Factories().end()) return {};
  return found->second;
}

const Fusion* FusionFor(const Node& node) {
  for (const Fusion& fusion : Fusions()) {
    if (fusion.accepts(node)) return &fusion;
  }
  return nullptr;
}

}  // namespace sluice
