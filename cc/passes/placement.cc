#include "cc/passes/placement.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cc/ops/op_names.h"
#include "cc/runtime/function.h"
#include "tensorflow/core/framework/node_def_util.h"

namespace sluice {
namespace {

using tensorflow::Device;
using tensorflow::DeviceNameUtils;
using tensorflow::NodeDef;

bool Admits(const std::string& request, const Device& device) {
  DeviceNameUtils::ParsedName parsed;
  return DeviceNameUtils::ParseFullName(request, &parsed) &&
         DeviceNameUtils::IsSpecification(parsed, device.parsed_name());
}

bool Communicates(std::string_view op) {
  return absl::StartsWith(op, "Collective") || absl::StartsWith(op, "Nccl") ||
         absl::StartsWith(op, "DTensor") || absl::StrContains(op, "TPU") || op == "Send" ||
         op == "Recv";
}

bool TakesResources(const NodeDef& node) {
  const auto types = node.attr().find(FlowKindOf(node.op()) == FlowKind::kWhile ? "T" : "Tin");
  return types != node.attr().end() &&
         absl::c_linear_search(types->second.list().type(), tensorflow::DT_RESOURCE);
}

}  // namespace

std::vector<std::string> CalleesOf(const NodeDef& node,
                                   const tensorflow::FunctionLibraryDefinition& library) {
  std::vector<std::string> callees;
  if (FlowKindOf(node.op()) == FlowKind::kNone && !IsCallOp(node.op())) {
    if (library.Contains(node.op())) callees.push_back(node.op());
    return callees;
  }
  for (const auto& [name, value] : node.attr()) {
    if (value.has_func()) callees.push_back(value.func().name());
    for (const auto& function : value.list().func()) callees.push_back(function.name());
  }
  return callees;
}

bool Synchronizes(std::string_view op) {
  for (std::string_view variant : {"Resource", "Sparse", "Ordered", "Map"}) {
    absl::ConsumePrefix(&op, variant);
  }
  constexpr std::string_view kStems[] = {
      "AccumulatorApply", "AccumulatorTake", "BarrierClose", "BarrierInsert", "BarrierTake",
      "ConsumeMutexLock", "MutexLock",       "Peek",         "QueueClose",    "QueueDequeue",
      "QueueEnqueue",     "ReaderRead",      "Stage",        "Unstage"};
  return !absl::EndsWith(op, "Size") &&
         absl::c_any_of(kStems, [op](std::string_view stem) { return absl::StartsWith(op, stem); });
}

Placement::Placement(const tensorflow::GraphOptimizationPassOptions& options) : options_(options) {
  for (const tensorflow::Node* node : (*options.graph)->op_nodes()) {
    if (!absl::c_linear_search(node->output_types(), tensorflow::DT_RESOURCE)) continue;
    resource_devices_.insert(node->has_assigned_device_name() ? node->assigned_device_name()
                                                              : node->requested_device());
  }
}

const Device* Placement::FindLocalCpu(const std::string& request) const {
  if (options_.device_set == nullptr) return nullptr;
  const Device* found = options_.default_function_device;
  if (found == nullptr || !Admits(request, *found)) {
    // The placer prefers any accelerator to the CPU, and the first CPU to the others.
    found = nullptr;
    for (const Device* device : options_.device_set->devices()) {
      if (!Admits(request, *device) || absl::StartsWith(device->device_type(), "XLA_")) continue;
      if (device->device_type() != tensorflow::DEVICE_CPU) return nullptr;
      if (found == nullptr || device->name() < found->name()) found = device;
    }
  }
  const bool is_local_cpu =
      found != nullptr && found->device_type() == tensorflow::DEVICE_CPU && found->IsLocal();
  return is_local_cpu ? found : nullptr;
}

Placement::Needs Placement::NeedsOf(const std::string& name, int depth) {
  // Entering the function first ends any recursion.
  const auto [known, is_new] = needs_.try_emplace(name);
  const tensorflow::FunctionDef* function = options_.flib_def->Find(name);
  if (!is_new || function == nullptr || depth > kMaxNesting) return known->second;
  Needs needs;
  std::set<std::string> synchronizing;
  for (const NodeDef& node : function->node_def()) {
    if (!node.device().empty()) needs.devices.insert(node.device());
    if (Communicates(node.op())) needs.communication = node.op();
    if (Synchronizes(node.op())) synchronizing.insert(node.name());
    for (const std::string& callee : CalleesOf(node, *options_.flib_def)) {
      Needs inner = NeedsOf(callee, depth + 1);
      needs.devices.merge(inner.devices);
      if (!inner.communication.empty()) needs.communication = inner.communication;
      if (inner.synchronizes) synchronizing.insert(node.name());
      needs.needs_concurrency |= inner.needs_concurrency;
    }
  }
  needs.synchronizes = !synchronizing.empty();
  needs.needs_concurrency |= synchronizing.size() > 1 && !AreInOrder(synchronizing, *function);
  return needs_[name] = needs;
}

bool Placement::AreInOrder(const std::set<std::string>& nodes,
                           const tensorflow::FunctionDef& definition) const {
  const absl::StatusOr<Function> function = ReadFunction(definition, {}, *options_.flib_def);
  if (!function.ok()) return false;
  // The most of `nodes` that lie on one path to each node.
  std::vector<size_t> chain(function->nodes.size(), 0);
  for (int node : function->order) {
    for (const Function::Edge& input : function->inputs[node]) {
      chain[node] = std::max(chain[node], chain[input.node]);
    }
    chain[node] += nodes.count(function->nodes[node]->node_def.name());
  }
  return absl::c_linear_search(chain, nodes.size());
}

std::string Placement::Objection(const NodeDef& node, const std::string& request) {
  const Device* device = FindLocalCpu(request);
  if (device == nullptr) return "it is not placed on a CPU of this process";
  const auto is_elsewhere = [&](const std::string& other) { return !Admits(other, *device); };
  if (TakesResources(node)) {
    const auto other = absl::c_find_if(resource_devices_, is_elsewhere);
    if (other != resource_devices_.end()) return absl::StrCat("a resource is on ", *other);
  }
  for (const std::string& callee : CalleesOf(node, *options_.flib_def)) {
    const Needs needs = NeedsOf(callee, 0);
    const auto other = absl::c_find_if(needs.devices, is_elsewhere);
    if (other != needs.devices.end()) return absl::StrCat("part of it is placed on ", *other);
    if (!needs.communication.empty()) return absl::StrCat("it contains ", needs.communication);
    if (needs.needs_concurrency) return "it has ops that may wait for each other, in no order";
  }
  return "";
}

}  // namespace sluice
