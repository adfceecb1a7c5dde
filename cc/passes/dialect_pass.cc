// Chooses whose kernels run each control-flow op, ahead of TensorFlow's lowering.
//
// Sluice ops that our kernels cannot run become stock ops. Under `sluice.enable()`, stock ops that
// they can run become Sluice ops. Functions are changed in copies, since a session's library is
// sent again whenever its graph grows. Functions that XLA compiles whole are left alone.
#include "cc/passes/dialect_pass.h"

#include <map>
#include <string>
#include <tuple>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "cc/ops/op_names.h"
#include "cc/ops/settings.h"
#include "cc/passes/placement.h"
#include "cc/runtime/statistics.h"
#include "tensorflow/core/framework/attr_value_util.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/graph/algorithm.h"

namespace sluice {
namespace {

using tensorflow::AttrSlice;
using tensorflow::DeviceNameUtils;
using tensorflow::FunctionDef;
using tensorflow::NodeDef;

constexpr char kLowerAttr[] = "_lower_using_switch_merge";
// The one mark by which Grappler passes over a function. The planner does what is worth doing to
// ours, in far less time, and cannot run what Grappler's lowering of nested ops would leave.
constexpr char kSkipGrapplerAttr[] = "_tf_data_function";
constexpr std::string_view kStatelessOpPrefix = "SluiceStateless";
constexpr std::string_view kCompiledOpPrefix = "SluiceXla";

bool IsForXla(AttrSlice attrs) {
  for (const char* name : {kMustCompileAttr, "_XlaCompile"}) {
    if (const auto* value = attrs.Find(name); value != nullptr && value->b()) return true;
  }
  return attrs.Find("_tpu_replicate") != nullptr || attrs.Find("_xla_compile_id") != nullptr;
}

// The device that a node asks for, completed by that of the op which calls its function.
std::string Nest(const std::string& inner, const std::string& outer) {
  DeviceNameUtils::ParsedName parsed, outer_parsed;
  if (inner.empty()) return outer;
  if (!DeviceNameUtils::ParseFullName(inner, &parsed) ||
      !DeviceNameUtils::ParseFullName(outer, &outer_parsed)) {
    return inner;
  }
  DeviceNameUtils::MergeUnsetDevNames(&parsed, outer_parsed);
  return DeviceNameUtils::ParsedNameToString(parsed);
}

class Rewriter {
 public:
  explicit Rewriter(const tensorflow::GraphOptimizationPassOptions& options)
      : library_(*options.flib_def),
        placement_(options),
        is_in_session_(!options.is_function_graph),
        adopts_(IsEnabled()) {}

  // Where a node stands.
  struct Site {
    std::string device;
    bool is_planned = false;  // Whether it is inside an op that our kernels run.
    int depth = 0;
  };

  bool IsCandidate(const NodeDef& node) const {
    return IsSluiceOp(node.op()) || !CalleesOf(node, library_).empty();
  }

  // Returns whether the node has changed.
  absl::StatusOr<bool> Rewrite(NodeDef& node, Site site) {
    if (IsForXla(node)) return false;
    site.device = Nest(node.device(), site.device);
    if (absl::StartsWith(node.op(), kCompiledOpPrefix)) {
      site.is_planned = placement_.IsOnLocalCpu(site.device);
      if (site.is_planned) return RewriteCallees(node, site);
      TF_RETURN_IF_ERROR(CallCompiledStockOp(node));
      return true;
    }
    bool has_changed = false;
    if (FlowKindOf(node.op()) != FlowKind::kNone && !site.is_planned &&
        (adopts_ || IsSluiceOp(node.op()))) {
      const std::string objection = placement_.Objection(node, site.device);
      site.is_planned = objection.empty();
      has_changed = site.is_planned || IsSluiceOp(node.op());
      site.is_planned ? Adopt(node) : HandOff(node, objection);
    }
    if (CalleesOf(node, library_).empty()) return has_changed;
    TF_ASSIGN_OR_RETURN(const bool have_callees_changed, RewriteCallees(node, site));
    return has_changed || have_callees_changed;
  }

 private:
  absl::StatusOr<bool> RewriteCallees(NodeDef& node, Site site) {
    bool has_changed = false;
    ++site.depth;
    std::vector<std::string*> callees;
    if (library_.Contains(node.op())) {
      callees.push_back(node.mutable_op());
    } else {
      for (auto& [name, value] : *node.mutable_attr()) {
        if (value.has_func()) callees.push_back(value.mutable_func()->mutable_name());
        for (int i = 0; i < value.list().func_size(); ++i) {
          callees.push_back(value.mutable_list()->mutable_func(i)->mutable_name());
        }
      }
    }
    for (std::string* callee : callees) {
      TF_ASSIGN_OR_RETURN(std::string rewritten, RewriteFunction(*callee, site));
      has_changed |= std::exchange(*callee, rewritten) != rewritten;
    }
    return has_changed;
  }

  void Adopt(NodeDef& node) const {
    const bool was_stock = !IsSluiceOp(node.op());
    const bool was_lowered = node.mutable_attr()->erase(kLowerAttr) > 0;
    if (was_stock) node.set_op(absl::StrCat(kOpPrefix, node.op()));
    if (is_in_session_ && (was_lowered || !was_stock)) {
      (*node.mutable_attr())[kPrunesEffectsAttr].set_b(true);
    }
  }

  static void HandOff(NodeDef& node, const std::string& objection) {
    Statistics statistics;
    statistics.handed_off = objection;
    Record(node, statistics);
    if (!IsSluiceOp(node.op())) return;
    node.set_op(node.op().substr(kOpPrefix.size()));
    (*node.mutable_attr())[kLowerAttr].set_b(true);
  }

  // Turns the node into a call of a compiled function that holds just the stock op.
  absl::Status CallCompiledStockOp(NodeDef& node) {
    FunctionDef function;
    NodeDef& inner = *function.add_node_def();
    inner.set_name("flow");
    inner.set_op(node.op().substr(kCompiledOpPrefix.size()));
    *inner.mutable_attr() = node.attr();
    const tensorflow::OpDef* op;
    tensorflow::DataTypeVector input_types, output_types;
    TF_RETURN_IF_ERROR(library_.LookUpOpDef(inner.op(), &op));
    TF_RETURN_IF_ERROR(tensorflow::InOutTypesForNode(inner, *op, &input_types, &output_types));
    tensorflow::OpDef& signature = *function.mutable_signature();
    for (int i = 0; i < input_types.size(); ++i) {
      inner.add_input(absl::StrCat("input_", i));
      signature.add_input_arg()->set_name(inner.input(i));
      signature.mutable_input_arg(i)->set_type(input_types[i]);
    }
    for (int i = 0; i < output_types.size(); ++i) {
      signature.add_output_arg()->set_name(absl::StrCat("output_", i));
      signature.mutable_output_arg(i)->set_type(output_types[i]);
      (*function.mutable_ret())[signature.output_arg(i).name()] = absl::StrCat("flow:output:", i);
    }
    signature.set_name("compiled_flow");
    signature.set_is_stateful(true);
    signature.add_control_output("flow");
    (*function.mutable_control_ret())["flow"] = "flow";
    (*function.mutable_attr())[kMustCompileAttr].set_b(true);
    TF_ASSIGN_OR_RETURN(std::string name, AddFunction(std::move(function)));

    node.set_op("StatefulPartitionedCall");
    node.clear_attr();
    auto& attrs = *node.mutable_attr();
    attrs["f"].mutable_func()->set_name(name);
    attrs[kMustCompileAttr].set_b(true);
    tensorflow::SetAttrValue(input_types, &attrs["Tin"]);
    tensorflow::SetAttrValue(output_types, &attrs["Tout"]);
    TF_RETURN_IF_ERROR(library_.LookUpOpDef(node.op(), &op));
    tensorflow::AddDefaultsToNodeDef(*op, &node);
    return absl::OkStatus();
  }

  // Returns the name of the function to call instead, which may be the same.
  absl::StatusOr<std::string> RewriteFunction(const std::string& name, const Site& site) {
    // Entering the name first ends any recursion.
    const auto [entry, is_new] = rewritten_.try_emplace({name, site.device, site.is_planned}, name);
    const FunctionDef* original = library_.Find(name);
    if (!is_new || original == nullptr || site.depth > kMaxNesting ||
        IsForXla(AttrSlice(&original->attr())) ||
        (site.is_planned && original->attr().contains(kSkipGrapplerAttr))) {
      return entry->second;
    }
    std::optional<FunctionDef> copy;
    if (site.is_planned) (*copy.emplace(*original).mutable_attr())[kSkipGrapplerAttr].set_b(true);
    for (int i = 0; i < original->node_def_size(); ++i) {
      if (!IsCandidate(original->node_def(i))) continue;
      NodeDef node = original->node_def(i);
      TF_ASSIGN_OR_RETURN(const bool has_changed, Rewrite(node, site));
      if (!has_changed) continue;
      if (!copy) copy = *original;
      *copy->mutable_node_def(i) = std::move(node);
    }
    if (!copy) return name;
    TF_ASSIGN_OR_RETURN(entry->second, AddFunction(*std::move(copy)));
    return entry->second;
  }

  // Names the function after its contents, so that adding it again changes nothing.
  absl::StatusOr<std::string> AddFunction(FunctionDef function) {
    const std::string original = function.signature().name();
    const std::string name =
        absl::StrCat(original, kCopyInfix, absl::Hex(tensorflow::FunctionDefHash(function)));
    function.mutable_signature()->set_name(name);
    const tensorflow::StackTracesMap* traces = library_.GetStackTraces(original);
    TF_RETURN_IF_ERROR(library_.AddFunctionDef(
        std::move(function), traces == nullptr ? tensorflow::StackTracesMap() : *traces));
    return name;
  }

  tensorflow::FunctionLibraryDefinition& library_;
  Placement placement_;
  const bool is_in_session_;
  const bool adopts_;
  std::map<std::tuple<std::string, std::string, bool>, std::string> rewritten_;
};

absl::Status ReplaceNode(tensorflow::Graph& graph, tensorflow::Node* old_node, NodeDef def) {
  TF_ASSIGN_OR_RETURN(tensorflow::Node * node, graph.AddNode(std::move(def)));
  node->set_assigned_device_name(old_node->assigned_device_name());
  node->SetStackTrace(old_node->GetStackTrace());
  for (const tensorflow::Edge* edge : old_node->in_edges()) {
    graph.AddEdge(edge->src(), edge->src_output(), node, edge->dst_input());
  }
  for (const tensorflow::Edge* edge : old_node->out_edges()) {
    graph.AddEdge(node, edge->src_output(), edge->dst(), edge->dst_input());
  }
  graph.RemoveNode(old_node);
  return absl::OkStatus();
}

// Makes stateful the ops whose inputs TensorFlow may find to be constant. It would otherwise run
// them while it sets up the graph, where no timeout or cancellation reaches them.
class UnfoldablePass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (options.graph == nullptr || *options.graph == nullptr) return absl::OkStatus();
    tensorflow::Graph& graph = **options.graph;
    const auto is_stateless = [](const tensorflow::Node* node) {
      return absl::StartsWith(node->type_string(), kStatelessOpPrefix);
    };
    if (absl::c_none_of(graph.op_nodes(), is_stateless)) return absl::OkStatus();
    std::vector<tensorflow::Node*> order, foldable;
    tensorflow::GetReversePostOrder(graph, &order);
    std::vector<bool> is_constant(graph.num_node_ids(), false);
    for (tensorflow::Node* node : order) {
      const std::string& op = node->type_string();
      const bool has_constant_inputs = absl::c_all_of(node->in_edges(), [&](const auto* edge) {
        return edge->IsControlEdge() || is_constant[edge->src()->id()];
      });
      if (is_stateless(node) && has_constant_inputs) foldable.push_back(node);
      is_constant[node->id()] =
          op == "Shape" || op == "ShapeN" || op == "Size" || op == "Rank" ||
          (has_constant_inputs && !node->op_def().is_stateful() && !is_stateless(node));
    }
    for (tensorflow::Node* node : foldable) {
      NodeDef def = node->def();
      def.set_op(absl::StrCat(kOpPrefix, def.op().substr(kStatelessOpPrefix.size())));
      TF_RETURN_IF_ERROR(ReplaceNode(graph, node, std::move(def)));
    }
    return absl::OkStatus();
  }
};

class DialectPass : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (options.graph == nullptr || *options.graph == nullptr || options.flib_def == nullptr ||
        (options.function_def != nullptr && IsForXla(AttrSlice(&options.function_def->attr())))) {
      return absl::OkStatus();
    }
    tensorflow::Graph& graph = **options.graph;
    Rewriter rewriter(options);
    std::vector<std::pair<tensorflow::Node*, NodeDef>> replacements;
    for (tensorflow::Node* node : graph.op_nodes()) {
      if (!rewriter.IsCandidate(node->def())) continue;
      NodeDef def = node->def();
      TF_ASSIGN_OR_RETURN(const bool has_changed,
                          rewriter.Rewrite(def, {node->assigned_device_name()}));
      if (has_changed) replacements.emplace_back(node, std::move(def));
    }
    if (replacements.empty()) return absl::OkStatus();
    for (const std::string& name : options.flib_def->ListFunctionNames()) {
      // A function's graph looks its ops up in the library, while a session's has a copy of it.
      const tensorflow::OpDef* signature;
      if (graph.flib_def().LookUpOpDef(name, &signature).ok()) continue;
      TF_RETURN_IF_ERROR(
          graph.mutable_flib_def()->AddFunctionRecord(options.flib_def->FindRecord(name)));
    }
    for (auto& [node, def] : replacements) {
      TF_RETURN_IF_ERROR(ReplaceNode(graph, node, std::move(def)));
    }
    return absl::OkStatus();
  }
};

}  // namespace

absl::Status ChooseDialects(const tensorflow::GraphOptimizationPassOptions& options) {
  return DialectPass().Run(options);
}

}  // namespace sluice

namespace tensorflow {

REGISTER_OPTIMIZATION(OptimizationPassRegistry::PRE_PLACEMENT, 5, sluice::DialectPass);
REGISTER_OPTIMIZATION(OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 2, sluice::UnfoldablePass);

}  // namespace tensorflow
