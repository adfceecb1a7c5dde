// Runs the functionalizer inside TensorFlow. A graph that it refuses runs as it would have.
//
// Under `sluice.enable()`, a function is converted before placement. A session's graph is converted
// for each set of feeds and fetches, once pruned, because only then is it known what must run.
// The functions of XLA launches and TPU computations are always converted, just ahead of
// TensorFlow's own attempt.
#include <memory>

#include "absl/strings/match.h"
#include "cc/ops/settings.h"
#include "cc/passes/dialect_pass.h"
#include "cc/passes/functionalize/functionalize.h"
#include "cc/passes/functionalize/library.h"
#include "cc/passes/placement.h"
#include "tensorflow/core/common_runtime/graph_constructor.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"

namespace sluice {
namespace {

using tensorflow::FunctionLibraryDefinition;
using tensorflow::Graph;
using tensorflow::GraphDef;
using tensorflow::GraphOptimizationPassOptions;
using tensorflow::NodeDef;

bool HasV1ControlFlow(const google::protobuf::RepeatedPtrField<NodeDef>& nodes) {
  return absl::c_any_of(nodes, [](const NodeDef& node) { return IsV1ControlFlow(node.op()); });
}

bool HasV1ControlFlow(const FunctionLibraryDefinition& library) {
  return absl::c_any_of(library.ListFunctionNames(), [&](const std::string& name) {
    return HasV1ControlFlow(library.Find(name)->node_def());
  });
}

// Converts `graph_def` and adds the new functions to `library`. Tells whether that worked.
bool Convert(FunctionalizeOptions options, GraphDef* graph_def,
             FunctionLibraryDefinition* library) {
  *graph_def->mutable_library() = library->ReachableDefinitions(*graph_def).ToProto();
  options.for_execution = true;
  absl::Status status = Functionalize(options, graph_def);
  if (status.ok()) status = library->AddLibrary(graph_def->library());
  if (!status.ok()) VLOG(1) << "Sluice leaves V1 control flow as it is: " << status;
  return status.ok();
}

// An If or While runs on one device and waits for all its inputs, which Switch and Merge do not.
bool RunsOnOneCpu(const GraphOptimizationPassOptions& options) {
  if (options.device_set == nullptr) return false;
  const bool has_accelerator = absl::c_any_of(options.device_set->devices(), [](auto* device) {
    return !absl::EndsWith(device->device_type(), tensorflow::DEVICE_CPU);
  });
  tensorflow::DeviceNameUtils::ParsedName common;
  for (const tensorflow::Node* node : (*options.graph)->op_nodes()) {
    const bool is_placed = node->has_assigned_device_name();
    tensorflow::DeviceNameUtils::ParsedName own;
    if ((has_accelerator && !is_placed) || node->IsCollective() ||
        !tensorflow::DeviceNameUtils::ParseFullName(
            is_placed ? node->assigned_device_name() : node->requested_device(), &own) ||
        !tensorflow::DeviceNameUtils::MergeDevNames(&common, own).ok()) {
      return false;
    }
  }
  return !common.has_type || common.type == tensorflow::DEVICE_CPU;
}

// One of them could be what another waits for, in a later iteration or outside the construct.
bool HasOpsThatWaitForEachOther(const Graph& graph) {
  return absl::c_count_if(graph.op_nodes(), [](const tensorflow::Node* node) {
           return Synchronizes(node->type_string());
         }) > 1;
}

// Replaces the options' graph, and tells whether it did.
bool ConvertGraph(const GraphOptimizationPassOptions& options) {
  if (!IsEnabled() || options.graph == nullptr || options.flib_def == nullptr) return false;
  const Graph& graph = **options.graph;
  const bool has_own = absl::c_any_of(graph.op_nodes(), [](const tensorflow::Node* node) {
    return IsV1ControlFlow(node->type_string());
  });
  if ((!has_own && !HasV1ControlFlow(*options.flib_def)) || !RunsOnOneCpu(options) ||
      HasOpsThatWaitForEachOther(graph)) {
    return false;
  }

  google::protobuf::Arena arena;
  auto* graph_def = google::protobuf::Arena::Create<GraphDef>(&arena);
  *graph_def->mutable_versions() = graph.versions();
  graph.ToGraphDef(graph_def, /*include_flib_def=*/false);
  FunctionalizeOptions settings;
  if (options.function_def != nullptr) {
    settings.outputs.emplace();
    for (const auto& [name, node] : options.function_def->control_ret()) {
      settings.outputs->push_back("^" + node);
    }
  }
  if (!Convert(settings, graph_def, options.flib_def)) return false;

  auto converted = std::make_unique<Graph>(*options.flib_def);
  converted->SetConstructionContext(graph.GetConstructionContextInternal());
  graph_def->clear_library();
  tensorflow::GraphConstructorOptions construction;
  construction.allow_internal_ops = true;
  if (!tensorflow::ConvertGraphDefToGraph(construction, *graph_def, converted.get()).ok()) {
    return false;
  }
  const auto originals = graph.BuildNodeNameIndex();
  for (tensorflow::Node* node : converted->op_nodes()) {
    const auto found = originals.find(node->name());
    if (found != originals.end()) {
      node->set_assigned_device_name(found->second->assigned_device_name());
      node->SetStackTrace(found->second->GetStackTrace());
    } else if (!options.is_function_graph) {
      // A session shares stateful kernels by name between the graphs of its different fetches.
      node->set_name(functionalize::NameByContent(node->name(), node->def()));
      node->set_assigned_device_name((*graph.op_nodes().begin())->assigned_device_name());
    }
  }
  *options.graph = std::move(converted);
  return true;
}

class FunctionGraphPass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const GraphOptimizationPassOptions& options) override {
    if (options.is_function_graph) ConvertGraph(options);
    return absl::OkStatus();
  }
};

class SessionGraphPass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const GraphOptimizationPassOptions& options) override {
    if (options.is_function_graph || !ConvertGraph(options)) return absl::OkStatus();
    return ChooseDialects(options);
  }
};

class CompiledFunctionPass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const GraphOptimizationPassOptions& options) override {
    if (options.graph == nullptr || options.flib_def == nullptr) return absl::OkStatus();
    for (tensorflow::Node* node : (*options.graph)->op_nodes()) {
      const std::string& op = node->type_string();
      if (op == "XlaLaunch" || op == "XlaLaunchV2") ConvertCallee(options, node, "function");
      if (op == "_TPUReplicate" || op == "TPUReplicate")
        ConvertCallee(options, node, "computation");
    }
    return absl::OkStatus();
  }

 private:
  static void ConvertCallee(const GraphOptimizationPassOptions& options, tensorflow::Node* node,
                            const std::string& attr) {
    const tensorflow::AttrValue* callee = node->attrs().Find(attr);
    if (callee == nullptr || !HasV1ControlFlow(*options.flib_def)) return;
    google::protobuf::Arena arena;
    auto* graph_def = google::protobuf::Arena::Create<GraphDef>(&arena);
    *graph_def->mutable_versions() = (*options.graph)->versions();
    NodeDef* caller = graph_def->add_node();
    caller->set_name("caller");
    caller->set_op("NoOp");
    (*caller->mutable_attr())["_callee"] = *callee;
    if (!Convert({}, graph_def, options.flib_def)) return;
    node->ClearAttr(attr);
    node->AddAttr(attr, graph_def->node(0).attr().at("_callee"));
  }
};

}  // namespace
}  // namespace sluice

namespace tensorflow {

REGISTER_OPTIMIZATION(OptimizationPassRegistry::PRE_PLACEMENT, 1, sluice::FunctionGraphPass);
// TensorFlow has made its launch nodes by then, and runs its own pass in the next phase.
REGISTER_OPTIMIZATION(OptimizationPassRegistry::PRE_PLACEMENT, 36, sluice::CompiledFunctionPass);
// Ahead of XLA's clustering.
REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 1, sluice::SessionGraphPass);

}  // namespace tensorflow
