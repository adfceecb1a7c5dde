// `Build`: reads a control-flow op's functions into a `Program`.
//
// Functions may come from any file, so calls are checked against them here: the later stages rely
// on every wire having the dtype that its readers expect.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "cc/ops/op_names.h"
#include "cc/runtime/function.h"
#include "cc/runtime/kernel.h"
#include "cc/runtime/live_inputs.h"
#include "cc/runtime/program.h"
#include "tensorflow/core/framework/attr_value_util.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/node_properties.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace sluice {
namespace {

using tensorflow::AttrSlice;
using tensorflow::DataTypeSlice;
using tensorflow::DataTypeVector;
using tensorflow::FunctionDef;
using tensorflow::NameAttrList;
using tensorflow::NodeDef;
using tensorflow::NodeProperties;
using Properties = std::shared_ptr<const NodeProperties>;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

bool IsTrue(AttrSlice attrs, std::string_view name) {
  const tensorflow::AttrValue* value = attrs.Find(name);
  return value != nullptr && value->b();
}

const tensorflow::AttrValue& AttrOf(const NodeDef& node, std::string_view name) {
  const tensorflow::AttrValue* value = AttrSlice(node).Find(name);
  return value != nullptr ? *value : tensorflow::AttrValue::default_instance();
}

int EffectsOf(const NodeProperties& node) {
  static const auto& reads = *new absl::flat_hash_set<std::string_view>{
      "ReadVariableOp",     "_ReadVariablesOp",  "ResourceGather", "ResourceGatherNd",
      "VarIsInitializedOp", "LookupTableFindV2", "VariableShape",  "LookupTableSizeV2"};
  static const auto& draws = *new absl::flat_hash_set<std::string_view>{
      "RandomUniform", "RandomUniformInt", "RandomStandardNormal",
      "RandomGamma",   "RandomPoissonV2",  "RandomShuffle",
      "Multinomial",   "TruncatedNormal",  "ParameterizedTruncatedNormal"};
  const std::string& op = node.node_def.op();
  if (!node.op_def->is_stateful()) return 0;
  return reads.contains(op) ? kReads : draws.contains(op) ? kDraws : kWrites;
}

// A wire, and the op that whoever reads it must also wait for.
struct Port {
  Link* link = nullptr;
  Op* gate = nullptr;
};

// What a node or an inlined function has become.
struct Outcome {
  std::vector<Port> outputs;
  Op* done = nullptr;  // What a control dependency on it waits for, if anything.
  int effects = 0;
};

class Builder {
 public:
  Builder(const NodeDef& root, const tensorflow::FunctionLibraryDefinition& library,
          KernelTable& kernels, Program& program)
      : library_(library),
        kernels_(kernels),
        program_(program),
        prunes_effects_(IsTrue(root, kPrunesEffectsAttr)) {}

  absl::Status BuildRoot(const NodeDef& def, const std::vector<bool>& is_output_needed) {
    TF_RETURN_IF_ERROR(CheckInlinedSize(def, library_));
    Properties node;
    TF_RETURN_IF_ERROR(NodeProperties::CreateFromNodeDef(def, &library_, &node));

    Block* root = program_.root = program_.NewBlock(nullptr);
    std::vector<Port> inputs;
    for (DataType dtype : node->input_types) {
      inputs.push_back({program_.arguments.emplace_back(program_.NewLink(dtype, root))});
    }
    TF_ASSIGN_OR_RETURN(Outcome outcome, AddFlow(node, inputs, nullptr, Place{root}));
    for (int i = 0; i < outcome.outputs.size(); ++i) {
      root->results.push_back(is_output_needed[i] ? outcome.outputs[i].link : nullptr);
    }
    root->roots.push_back(outcome.done);
    return absl::OkStatus();
  }

 private:
  // Where nodes are being added.
  struct Place {
    Block* block;
    std::shared_ptr<const Origin> origin;
    std::string path;  // Tells apart the copies of a function that is inlined more than once.
  };

  Op* Barrier(std::vector<Op*> after, Block* block) {
    after.erase(std::remove(after.begin(), after.end(), nullptr), after.end());
    if (absl::c_all_of(after, [&](Op* op) { return op == after[0]; })) {
      return after.empty() ? nullptr : after[0];
    }
    Op* barrier = program_.AppendOp(Op::kBarrier, block);
    barrier->after = std::move(after);
    return barrier;
  }

  Op* AddOp(Op::Kind kind, const Properties& node, absl::Span<const Port> inputs, Op* gate,
            const Place& place) {
    Op* op = program_.AppendOp(kind, place.block);
    op->kernel = std::make_shared<Kernel>(node, place.origin);
    if (kind == Op::kKernel) op->effects = EffectsOf(*node);
    if (op->effects != 0) {
      op->kernel =
          kernels_.try_emplace(absl::StrCat(place.path, " ", node->node_def.name()), op->kernel)
              .first->second;
    }
    op->def = &op->kernel->properties().node_def;
    op->op = op->def->op();
    if (gate != nullptr) op->after.push_back(gate);
    for (const Port& input : inputs) {
      if (input.gate != nullptr) op->after.push_back(input.gate);
    }
    return op;
  }

  Outcome AddKernel(const Properties& node, absl::Span<const Port> inputs, Op* gate,
                    const Place& place) {
    Op* op = AddOp(Op::kKernel, node, inputs, gate, place);
    for (const Port& input : inputs) op->inputs.push_back(input.link);
    Outcome outcome{{}, op, op->effects};
    for (DataType dtype : node->output_types) {
      outcome.outputs.push_back({program_.AddOutput(op, dtype)});
    }
    return outcome;
  }

  // Leaves the function to TensorFlow's function runtime.
  absl::StatusOr<Outcome> AddOpaqueCall(const NodeDef& caller, const NameAttrList& callee,
                                        absl::Span<const Port> inputs, DataTypeSlice input_types,
                                        DataTypeSlice result_types, Op* gate, const Place& place) {
    NodeDef def;
    def.set_name(caller.name());
    def.set_op("StatefulPartitionedCall");
    for (int i = 0; i < inputs.size(); ++i) def.add_input(absl::StrCat("argument_", i));
    if (IsCallOp(caller.op())) *def.mutable_attr() = caller.attr();
    auto& attrs = *def.mutable_attr();
    *attrs["f"].mutable_func() = callee;
    tensorflow::SetAttrValue(input_types, &attrs["Tin"]);
    tensorflow::SetAttrValue(result_types, &attrs["Tout"]);
    if (MustCompile(caller, *library_.Find(callee.name()))) attrs[kMustCompileAttr].set_b(true);
    const tensorflow::OpDef* signature;
    TF_RETURN_IF_ERROR(library_.LookUpOpDef(def.op(), &signature));
    tensorflow::AddDefaultsToNodeDef(*signature, &def);
    Properties node;
    TF_RETURN_IF_ERROR(NodeProperties::CreateFromNodeDef(std::move(def), &library_, &node));
    return AddKernel(node, inputs, gate, place);
  }

  static bool MustCompile(const NodeDef& caller, const FunctionDef& definition) {
    return IsTrue(caller, kMustCompileAttr) ||
           IsTrue(AttrSlice(&definition.attr()), kMustCompileAttr);
  }

  // `result_types` is absent for a loop's test, which may return one tensor of any type.
  absl::StatusOr<Outcome> AddCall(const NodeDef& caller, const NameAttrList& callee,
                                  absl::Span<const Port> inputs,
                                  std::optional<DataTypeSlice> result_types, Op* gate,
                                  const Place& outer) {
    const auto problem = [&](const auto&... parts) {
      return Invalid("Function '", OriginalName(callee.name()), "' of node '", caller.name(),
                     "': ", parts...);
    };
    const FunctionDef* definition = library_.Find(callee.name());
    if (definition == nullptr) return absl::NotFoundError(problem("it is not defined").message());
    if (open_functions_.size() >= kMaxNesting) {
      return problem("calls and control flow nest more than ", kMaxNesting, " deep");
    }
    absl::StatusOr<Function> function =
        ReadFunction(*definition, AttrSlice(&callee.attr()), library_);
    if (!function.ok()) return problem(function.status().message());
    node_count_ += function->nodes.size() + 1;
    // Arguments, results and functions that call each other can exceed the count made up front.
    if (node_count_ > kMaxInlinedNodes) {
      return problem("with its calls inlined, the op has over ", kMaxInlinedNodes, " nodes");
    }

    DataTypeVector input_types;
    for (const Port& input : inputs) input_types.push_back(input.link->dtype);
    if (function->argument_types != input_types) {
      return problem("it takes (", tensorflow::DataTypeSliceString(function->argument_types),
                     ") but is given (", tensorflow::DataTypeSliceString(input_types), ")");
    }
    const DataTypeSlice returned = function->result_types;
    if (result_types ? returned != *result_types : returned.size() != 1) {
      return problem("it returns (", tensorflow::DataTypeSliceString(returned), ") in place of (",
                     result_types ? tensorflow::DataTypeSliceString(*result_types) : "bool", ")");
    }

    Place place{outer.block, outer.origin, absl::StrCat(++call_count_)};
    const auto open = open_functions_.find(definition);
    const bool recurs = open != open_functions_.end();
    if (recurs && open->second == outer.block) return problem("it always calls itself");
    if (recurs || MustCompile(caller, *definition) || function->needs_executor) {
      return AddOpaqueCall(caller, callee, inputs, input_types, returned, gate, place);
    }
    Origin origin{std::string(OriginalName(callee.name())), "", outer.origin};
    tensorflow::TryGetNodeAttr(caller, kSourceAttr, &origin.source);
    place.origin = std::make_shared<Origin>(std::move(origin));
    open_functions_[definition] = outer.block;
    absl::StatusOr<Outcome> outcome = Inline(*function, inputs, gate, place);
    open_functions_.erase(definition);
    return outcome;
  }

  absl::StatusOr<Outcome> Inline(const Function& function, absl::Span<const Port> arguments,
                                 Op* entry, const Place& place) {
    // The instantiated nodes start with the arguments and end with the results.
    const int first_result = function.nodes.size() - function.result_types.size();
    std::vector<Outcome> outcomes(function.nodes.size());
    std::vector<Op*> must_run = {entry};
    Outcome whole;
    whole.outputs.resize(function.result_types.size());
    for (int index : function.order) {
      const Properties& node = function.nodes[index];
      if (index < arguments.size()) {
        outcomes[index] = Pass(arguments.subspan(index, 1), entry, place);
        continue;
      }
      std::vector<Port> inputs;
      DataTypeVector input_types;
      std::vector<Op*> gates = {entry};
      for (const auto [source, port] : function.inputs[index]) {
        if (port < 0) {
          gates.push_back(outcomes[source].done);
        } else {
          input_types.push_back(inputs.emplace_back(outcomes[source].outputs[port]).link->dtype);
        }
      }
      if (input_types != node->input_types) {
        return Invalid("Node '", node->node_def.name(), "' of function '", place.origin->function,
                       "' takes (", tensorflow::DataTypeSliceString(node->input_types),
                       ") but is given (", tensorflow::DataTypeSliceString(input_types), ")");
      }
      if (index >= first_result) {
        whole.outputs[index - first_result] = inputs[0];
        continue;
      }
      TF_ASSIGN_OR_RETURN(outcomes[index],
                          AddNode(node, inputs, Barrier(std::move(gates), place.block), place));
      whole.effects |= outcomes[index].effects;
      if (!prunes_effects_ && (outcomes[index].effects & kWrites) != 0) {
        must_run.push_back(outcomes[index].done);
      }
    }
    for (int index : function.must_run) must_run.push_back(outcomes[index].done);
    whole.done = Barrier(std::move(must_run), place.block);
    return whole;
  }

  // An identity, which leaves behind nothing but the order that it imposes.
  Outcome Pass(absl::Span<const Port> inputs, Op* gate, const Place& place) {
    std::vector<Op*> gates = {gate};
    for (const Port& input : inputs) gates.push_back(input.gate);
    gate = Barrier(std::move(gates), place.block);
    Outcome outcome;
    gates = {gate};
    for (const Port& input : inputs) {
      outcome.outputs.push_back({input.link, gate});
      if (input.link->producer != nullptr && input.link->block == place.block) {
        gates.push_back(input.link->source);
      }
    }
    outcome.done = Barrier(std::move(gates), place.block);
    return outcome;
  }

  absl::StatusOr<Outcome> AddNode(const Properties& node, absl::Span<const Port> inputs, Op* gate,
                                  const Place& place) {
    const NodeDef& def = node->node_def;
    const std::string& op = def.op();
    if (op == "Identity" || op == "IdentityN" || op == "StopGradient" || op == "PreventGradient" ||
        op == "NoOp") {
      return Pass(inputs, gate, place);
    }
    if (op == "Const") {
      tensorflow::Tensor tensor;
      if (!tensor.FromProto(def.attr().at("value").tensor()) ||
          tensor.dtype() != node->output_types[0]) {
        return Invalid("Constant '", def.name(), "' does not hold a tensor of its dtype");
      }
      Link* link = program_.NewLink(tensor.dtype(), place.block);
      program_.SetConstant(link, tensor);
      return Outcome{{{link, gate}}, gate};
    }
    if (op == "_Arg" || op == "_Retval" || op == "_DeviceArg" || op == "_DeviceRetval") {
      return Invalid("Node '", def.name(), "' is a ", op, ", which a function cannot contain");
    }
    if (FlowKindOf(op) != FlowKind::kNone && !IsTrue(def, kMustCompileAttr)) {
      return AddFlow(node, inputs, gate, place);
    }
    NameAttrList callee;
    if (IsCallOp(op)) {
      callee = def.attr().at("f").func();
    } else if (library_.Contains(op)) {
      callee.set_name(op);
      *callee.mutable_attr() = def.attr();
    } else {
      return AddKernel(node, inputs, gate, place);
    }
    TF_ASSIGN_OR_RETURN(Outcome outcome,
                        AddCall(def, callee, inputs, node->output_types, gate, place));
    if ((outcome.effects & kWrites) != 0) {
      // Whoever uses a result must see the call's writes.
      for (Port& output : outcome.outputs) {
        output.gate = Barrier({output.gate, outcome.done}, place.block);
      }
    }
    return outcome;
  }

  absl::Status AddBlock(Op* op, const NameAttrList& callee, absl::Span<Link* const> arguments,
                        std::optional<DataTypeSlice> result_types, const Place& outer) {
    Block* block = program_.NewBlock(op);
    std::vector<Port> inputs;
    for (Link* argument : arguments) inputs.push_back({argument});
    TF_ASSIGN_OR_RETURN(Outcome outcome, AddCall(*op->def, callee, inputs, result_types, nullptr,
                                                 Place{block, outer.origin}));
    if (outcome.done != nullptr) block->roots.push_back(outcome.done);
    for (const Port& output : outcome.outputs) {
      block->results.push_back(output.link);
      if (output.gate != nullptr) block->roots.push_back(output.gate);
    }
    op->effects |= outcome.effects;
    return absl::OkStatus();
  }

  absl::StatusOr<Outcome> AddFlow(const Properties& node, absl::Span<const Port> inputs, Op* gate,
                                  const Place& place) {
    const FlowKind kind = FlowKindOf(node->node_def.op());
    Op* op = AddOp(kind == FlowKind::kWhile ? Op::kLoop : Op::kBranch, node, inputs, gate, place);
    std::vector<Link*> links;
    for (const Port& input : inputs) links.push_back(input.link);
    TF_ASSIGN_OR_RETURN(std::vector<Link*> outputs, kind == FlowKind::kWhile
                                                        ? FillLoop(op, links, place)
                                                        : FillBranch(op, links, place));
    Outcome outcome{{}, op, op->effects};
    // An input that comes out unchanged bypasses the op, but not the order that the op imposes.
    Op* bypass = op->effects != 0 ? op : Barrier(op->after, place.block);
    for (Link* output : outputs) {
      outcome.outputs.push_back({output, output->source == op ? nullptr : bypass});
    }
    return outcome;
  }

  absl::StatusOr<std::vector<Link*>> FillBranch(Op* op, absl::Span<Link* const> inputs,
                                                const Place& place) {
    std::vector<const NameAttrList*> branches;
    if (FlowKindOf(op->op) == FlowKind::kIf) {
      branches = {&AttrOf(*op->def, "then_branch").func(), &AttrOf(*op->def, "else_branch").func()};
    } else {
      for (const NameAttrList& f : AttrOf(*op->def, "branches").list().func())
        branches.push_back(&f);
    }
    const DataTypeVector& types = op->kernel->properties().output_types;
    if (branches.empty()) return Invalid("Node '", op->def->name(), "' has no branches");
    op->inputs = {inputs[0]};
    for (const NameAttrList* branch : branches) {
      TF_RETURN_IF_ERROR(AddBlock(op, *branch, inputs.subspan(1), types, place));
    }
    std::vector<Link*> outputs;
    for (int i = 0; i < types.size(); ++i) {
      Link* own = program_.AddOutput(op, types[i]);
      Link* first = op->blocks[0]->results[i];
      const bool is_common =
          first->block != op->blocks[0] &&
          absl::c_all_of(op->blocks, [&](Block* block) { return block->results[i] == first; });
      outputs.push_back(is_common ? first : own);
    }
    return outputs;
  }

  absl::StatusOr<std::vector<Link*>> FillLoop(Op* op, absl::Span<Link* const> inputs,
                                              const Place& place) {
    const DataTypeVector& types = op->kernel->properties().output_types;
    for (int i = 0; i < inputs.size(); ++i) {
      op->inputs.push_back(inputs[i]);
      program_.AddOutput(op, types[i]);
      Link* carry = op->carries.emplace_back(program_.NewLink(types[i], nullptr));
      carry->source = op;
      carry->port = i;
    }

    TF_RETURN_IF_ERROR(
        AddBlock(op, AttrOf(*op->def, "cond").func(), op->carries, std::nullopt, place));
    TF_RETURN_IF_ERROR(AddBlock(op, AttrOf(*op->def, "body").func(), op->carries, types, place));
    program_.NewBlock(op);
    std::vector<Link*> outputs;
    for (int i = 0; i < inputs.size(); ++i) {
      Link* carry = op->carries[i];
      carry->block = op->blocks[Op::kBody];
      if (carry->block->results[i] == carry) carry->alias = inputs[i];
      outputs.push_back(carry->alias != nullptr ? inputs[i] : AsLink(op->outputs[i]));
    }
    return outputs;
  }

  const tensorflow::FunctionLibraryDefinition& library_;
  KernelTable& kernels_;
  Program& program_;
  const bool prunes_effects_;
  // Those being inlined, each with the block that it goes into.
  absl::flat_hash_map<const FunctionDef*, const Block*> open_functions_;
  size_t node_count_ = 0;
  int call_count_ = 0;
};

}  // namespace

absl::Status Build(const NodeDef& node, const std::vector<bool>& is_output_needed,
                   const tensorflow::FunctionLibraryDefinition& library, KernelTable& kernels,
                   Program& program) {
  return Builder(node, library, kernels, program).BuildRoot(node, is_output_needed);
}

absl::Status Build(tensorflow::OpKernelContext* context, KernelTable& kernels, Program& program) {
  std::vector<bool> is_output_needed;
  for (int i = 0; i < context->num_outputs(); ++i)
    is_output_needed.push_back(context->output_required(i));
  for (int64_t unused : AttrOf(context->op_kernel().def(), kUnusedOutputsAttr).list().i()) {
    if (unused >= 0 && unused < is_output_needed.size()) is_output_needed[unused] = false;
  }
  return Build(context->op_kernel().def(), is_output_needed,
               *context->function_library()->GetFunctionLibraryDefinition(), kernels, program);
}

}  // namespace sluice
