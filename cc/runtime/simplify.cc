// `Simplify`: one walk in execution order that resolves aliases, merges repeated ops, folds small
// constants and guesses each wire's shape.
#include <algorithm>

#include "absl/container/node_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "cc/runtime/kernel.h"
#include "cc/runtime/program.h"
#include "cc/runtime/worker.h"
#include "tensorflow/core/framework/attr_value_util.h"
#include "tensorflow/core/framework/function.h"
#include "tensorflow/core/framework/node_properties.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/kernels/tensor_list.h"

namespace sluice {
namespace {

using tensorflow::PartialTensorShape;
using tensorflow::Tensor;
using Contents = std::vector<std::pair<PartialTensorShape, DataType>>;

constexpr int64_t kMaxFoldedElements = 4096;
constexpr int64_t kMaxGuessedElements = 8;

// What a wire held, or would have held, in the first call.
struct Guess {
  PartialTensorShape shape;
  Contents contents;            // Of a list or a resource.
  std::optional<Tensor> value;  // Of constants, and of integers that come from shapes.
};

Link* Resolve(const Wire* wire) {
  Link* link = AsLink(wire);
  while (link->alias != nullptr) link = link->alias;
  return link;
}

bool IsIndexType(DataType dtype) {
  return dtype == tensorflow::DT_INT32 || dtype == tensorflow::DT_INT64;
}

Guess GuessFrom(const Tensor& tensor) {
  Guess guess{tensor.shape()};
  if (!tensor.IsInitialized() || tensor.NumElements() == 0) return guess;
  if (IsIndexType(tensor.dtype()) && tensor.dims() == 1 &&
      tensor.NumElements() <= kMaxGuessedElements) {
    guess.value = tensor;
  } else if (tensor.dtype() == tensorflow::DT_RESOURCE) {
    for (const auto& part :
         tensor.unaligned_flat<tensorflow::ResourceHandle>()(0).dtypes_and_shapes()) {
      guess.contents.emplace_back(part.shape, part.dtype);
    }
  } else if (tensor.dtype() == tensorflow::DT_VARIANT) {
    const auto& variant = tensor.unaligned_flat<tensorflow::Variant>()(0);
    if (const auto* list = variant.get<tensorflow::TensorList>()) {
      const bool has_item =
          !list->tensors().empty() && list->tensors()[0].dtype() == list->element_dtype;
      guess.contents.emplace_back(
          has_item ? PartialTensorShape(list->tensors()[0].shape()) : list->element_shape,
          list->element_dtype);
    }
  }
  return guess;
}

bool CallsFunctions(const Op& op) {
  return absl::c_any_of(op.def->attr(), [](const auto& attr) {
    return attr.second.has_func() || attr.second.list().func_size() > 0;
  });
}

bool HaveSameAttrs(const Op& a, const Op& b) {
  const auto is_within = [](const tensorflow::NodeDef& one, const tensorflow::NodeDef& other) {
    return absl::c_all_of(one.attr(), [&](const auto& attr) {
      const auto found = other.attr().find(attr.first);
      return found != other.attr().end() &&
             tensorflow::AreAttrValuesEqual(attr.second, found->second);
    });
  };
  return a.def->attr_size() == b.def->attr_size() && is_within(*a.def, *b.def);
}

class Simplifier {
 public:
  Simplifier(tensorflow::OpKernelContext* context, Program& program) : program_(program) {
    worker_.Begin(context);
    for (Link& link : program.links) {
      if (link.constant != nullptr) InternConstant(&link);
    }
    for (int i = 0; i < program.arguments.size(); ++i) {
      SetGuess(program.arguments[i], GuessFrom(context->input(i)));
    }
  }

  void Visit(Block& block) {
    const size_t outer_ops = visible_.size();
    for (Op* op : block.ops) {
      for (const Wire*& input : op->inputs) input = Resolve(input);
      if (op->kind == Op::kKernel) VisitKernel(*op);
      if (op->kind == Op::kBranch) VisitBranch(*op);
      if (op->kind == Op::kLoop) VisitLoop(*op);
    }
    for (Link*& result : block.results) {
      if (result != nullptr) result = Resolve(result);
    }
    for (; visible_.size() > outer_ops; visible_.pop_back()) visible_.back()->pop_back();
  }

 private:
  void SetGuess(Link* link, Guess guess) {
    link->rank_hint = guess.shape.dims();
    if (guess.shape.IsFullyDefined()) link->shape_hint = Shape(guess.shape.dim_sizes());
    guesses_[link] = std::move(guess);
  }

  void InternConstant(Link* link) {
    const Value& value = *link->constant;
    if (value.is_plain() && !value.holds_buffer()) {
      std::string key = absl::StrCat(link->dtype, " ", absl::StrJoin(value.shape().dims(), ","),
                                     " ", std::string_view(value.data(), value.bytes()));
      const auto [found, is_new] = constants_.try_emplace(std::move(key), link);
      if (!is_new) {
        link->alias = found->second;
        return;
      }
    }
    Tensor tensor;
    if (worker_.Export(value, tensor)) guesses_[link] = {tensor.shape(), {}, tensor};
  }

  void VisitBranch(Op& op) {
    for (Block* branch : op.blocks) Visit(*branch);
    for (int i = 0; i < op.outputs.size(); ++i) {
      Guess best;
      for (Block* branch : op.blocks) {
        const Link* result = branch->results[i];
        const Guess& guess = guesses_[result];
        if (result->producer != nullptr && result->producer->op == "FakeParam") continue;
        // A guess of "scalar" has a price if it is wrong, so any other rank wins.
        if (guess.shape.dims() > best.shape.dims()) best = {guess.shape, guess.contents};
      }
      SetGuess(AsLink(op.outputs[i]), std::move(best));
    }
  }

  void VisitLoop(Op& op) {
    for (int i = 0; i < op.carries.size(); ++i) {
      const Guess& first = guesses_[op.inputs[i]];
      SetGuess(op.carries[i], {first.shape, first.contents});
    }
    Visit(*op.blocks[Op::kTest]);
    Visit(*op.blocks[Op::kBody]);
    for (int i = 0; i < op.carries.size(); ++i) {
      Link* carry = op.carries[i];
      const Guess& last = guesses_[op.blocks[Op::kBody]->results[i]];
      if (last.shape.dims() > carry->rank_hint) SetGuess(carry, {last.shape, last.contents});
      // A carry that changes shape keeps only its rank.
      if (carry->shape_hint != op.blocks[Op::kBody]->results[i]->shape_hint &&
          last.shape.IsFullyDefined())
        carry->shape_hint.reset();
      SetGuess(AsLink(op.outputs[i]), {guesses_[carry].shape, last.contents});
    }
  }

  void VisitKernel(Op& op) {
    const bool is_pure = op.effects == 0 && !CallsFunctions(op);
    if (is_pure && op.after.empty() && Merge(op)) return;
    InferShapes(op);
    if (is_pure) Evaluate(op);
  }

  // Replaces the op by an equal one that is sure to have run, if there is one.
  bool Merge(Op& op) {
    std::vector<Op*>& alike = by_inputs_[{op.op, op.inputs}];
    // Ops that differ only in their attributes are too few to be worth a finer key.
    constexpr size_t kMaxCompared = 16;
    for (size_t i = alike.size() - std::min(alike.size(), kMaxCompared); i < alike.size(); ++i) {
      Op* earlier = alike[i];
      if (earlier->kind != Op::kKernel || !HaveSameAttrs(op, *earlier)) continue;
      for (int port = 0; port < op.outputs.size(); ++port) {
        AsLink(op.outputs[port])->alias = AsLink(earlier->outputs[port]);
      }
      if (earlier->block == op.block) op.after.push_back(earlier);
      Retire(op);
      return true;
    }
    alike.push_back(&op);
    visible_.push_back(&alike);
    return false;
  }

  static void Retire(Op& op) {
    op.kind = Op::kBarrier;
    op.inputs.clear();
    op.outputs.clear();
  }

  void InferShapes(const Op& op) {
    const tensorflow::OpRegistrationData* registration =
        tensorflow::OpRegistry::Global()->LookUp(op.op);
    if (registration == nullptr || !registration->shape_inference_fn) return;
    std::vector<PartialTensorShape> shapes;
    std::vector<const Tensor*> values;
    std::vector<std::unique_ptr<Contents>> contents;
    for (const Wire* input : op.inputs) {
      const Guess& guess = guesses_[input];
      shapes.push_back(guess.shape);
      values.push_back(guess.value ? &*guess.value : nullptr);
      contents.push_back(guess.contents.empty() ? nullptr
                                                : std::make_unique<Contents>(guess.contents));
    }
    tensorflow::shape_inference::InferenceContext inference(
        worker_.context()->function_library()->graph_def_version(), *op.def, registration->op_def,
        shapes, values, {}, contents);
    if (!inference.construction_status().ok() ||
        !inference.Run(registration->shape_inference_fn).ok()) {
      return;
    }
    const auto to_partial = [&](tensorflow::shape_inference::ShapeHandle handle) {
      PartialTensorShape shape;
      if (!inference.RankKnown(handle)) return shape;
      Dims dims(inference.Rank(handle));
      for (int i = 0; i < dims.size(); ++i) dims[i] = inference.Value(inference.Dim(handle, i));
      return PartialTensorShape::BuildPartialTensorShape(dims, &shape).ok() ? shape
                                                                            : PartialTensorShape();
    };
    for (int i = 0; i < op.outputs.size(); ++i) {
      Guess guess{to_partial(inference.output(i))};
      if (const auto* parts = inference.output_handle_shapes_and_types(i)) {
        for (const auto& part : *parts) {
          guess.contents.emplace_back(to_partial(part.shape), part.dtype);
        }
      }
      SetGuess(AsLink(op.outputs[i]), std::move(guess));
    }
    if (op.op == "TensorListSetItem" || op.op == "TensorListPushBack") {
      const Wire* item = op.inputs.back();
      guesses_[op.outputs[0]].contents = {{guesses_[item].shape, item->dtype}};
    }
    for (int i = 0; (op.op == "Shape" || op.op == "ShapeN") && i < op.inputs.size(); ++i) {
      if (op.inputs[i]->shape_hint) GuessShapeVector(*op.inputs[i]->shape_hint, op.outputs[i]);
    }
  }

  void GuessShapeVector(const Shape& shape, const Wire* vector) {
    Tensor dims(vector->dtype, {shape.rank()});
    for (int i = 0; i < shape.rank(); ++i) {
      if (dims.dtype() == tensorflow::DT_INT32) {
        dims.vec<int32_t>()(i) = shape.dim(i);
      } else {
        dims.vec<int64_t>()(i) = shape.dim(i);
      }
    }
    guesses_[vector].value = dims;
  }

  // Runs the op now if its inputs are known. Constants give a constant, and guesses a guess.
  void Evaluate(Op& op) {
    const bool is_exact = op.after.empty() && absl::c_all_of(op.inputs, [](const Wire* input) {
                            return input->constant != nullptr;
                          });
    std::vector<Tensor> inputs;
    for (const Wire* input : op.inputs) {
      const std::optional<Tensor>& value = guesses_[input].value;
      if (!value || value->NumElements() > kMaxFoldedElements) return;
      inputs.push_back(*value);
    }
    std::deque<Value> values;
    std::vector<Value*> outputs;
    for (const Wire* output : op.outputs) {
      // The results of this op are as short as a shape, but their length depends on values.
      const int64_t size = op.op == "BroadcastGradientArgs" ? 0
                           : output->shape_hint             ? output->shape_hint->size()
                                                            : INT64_MAX;
      if (size > (is_exact ? kMaxFoldedElements : kMaxGuessedElements) ||
          (is_exact
               ? output->dtype == tensorflow::DT_VARIANT || output->dtype == tensorflow::DT_RESOURCE
               : !IsIndexType(output->dtype))) {
        return;
      }
      outputs.push_back(&values.emplace_back(output->dtype));
    }
    // An op that fails is left to fail if it is ever reached.
    if (outputs.empty() || op.op == "FakeParam" ||
        !op.kernel->Run(worker_, absl::MakeSpan(inputs), outputs).ok()) {
      return;
    }
    std::vector<Tensor> results(outputs.size());
    for (int i = 0; i < outputs.size(); ++i) {
      if (!worker_.Export(*outputs[i], results[i])) return;
    }
    for (int i = 0; i < outputs.size(); ++i) {
      Link* link = AsLink(op.outputs[i]);
      SetGuess(link, {results[i].shape(), {}, results[i]});
      if (!is_exact) continue;
      program_.SetConstant(link, results[i]);
      InternConstant(link);
    }
    if (is_exact) Retire(op);
  }

  Program& program_;
  Worker worker_;
  absl::node_hash_map<const Wire*, Guess> guesses_;
  absl::flat_hash_map<std::string, Link*> constants_;
  absl::node_hash_map<std::pair<std::string, std::vector<const Wire*>>, std::vector<Op*>>
      by_inputs_;
  std::vector<std::vector<Op*>*> visible_;  // One entry per op in `by_inputs_`, oldest first.
};

}  // namespace

void Simplify(tensorflow::OpKernelContext* context, Program& program) {
  Simplifier(context, program).Visit(*program.root);
}

}  // namespace sluice
