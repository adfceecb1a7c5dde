// Static shapes for the signatures of the new ops and functions.
//
// Runs each op's own shape function, and follows the small integer vectors from which graphs
// build shapes. No kernel runs. An op whose function fails has unknown shapes, as it may sit in a
// branch that is never taken.
#include <memory>
#include <optional>

#include "cc/passes/functionalize/stages.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/framework/tensor.h"

namespace sluice::functionalize {
namespace {

using tensorflow::Tensor;
using tensorflow::shape_inference::InferenceContext;
using Contents = std::vector<std::pair<Shape, DataType>>;  // Of a resource or a list.
using Sizes = std::vector<int64_t>;                        // -1 where unknown.

constexpr int kLargestConstant = 64;
constexpr int kOptimisticRounds = 6;

// What is known of a tensor besides its shape.
struct Facts {
  std::optional<Tensor> constant;
  std::optional<Sizes> sizes;
  Contents contents;
};

Shape FromProto(const tensorflow::TensorShapeProto& proto) {
  Shape shape;
  return Shape::BuildPartialTensorShape(proto, &shape).ok() ? shape : Shape();
}

Shape FromHandle(InferenceContext& context, tensorflow::shape_inference::ShapeHandle handle) {
  tensorflow::TensorShapeProto proto;
  context.ShapeHandleToProto(handle, &proto);
  return FromProto(proto);
}

class Inference {
 public:
  Inference(Library& library, int graph_version) : library_(library), version_(graph_version) {}

  // Guesses that loop variables keep their first shapes, and relaxes the guess until it holds.
  void Run(const Nodes& nodes) {
    for (int round = 0;; ++round) {
      facts_.clear();
      for (Node* node : nodes) {
        Infer(node, /*trust_loops=*/round < kOptimisticRounds);
        ApplyDeclaredShapes(node);
      }
      if (round == kOptimisticRounds || !RelaxInvariants(nodes)) return;
    }
  }

 private:
  bool RelaxInvariants(const Nodes& nodes) {
    bool relaxed = false;
    for (const Node* node : nodes) {
      for (const Value& input : node->inputs) {
        if (!input.node->loops_back || node->def->attr().contains("_output_shapes")) continue;
        const Shape common = CommonShape(node->shapes[0], input.shape());
        if (common.IsIdenticalTo(node->shapes[0])) continue;
        invariants_[node] = common;
        relaxed = true;
      }
    }
    return relaxed;
  }

  void ApplyDeclaredShapes(Node* node) {
    const auto& declared = node->attr("_output_shapes").list().shape();
    if (declared.size() != node->shapes.size()) return;
    for (int i = 0; i < declared.size(); ++i) {
      Shape merged;
      if (node->shapes[i].MergeWith(FromProto(declared[i]), &merged).ok()) node->shapes[i] = merged;
    }
  }

  void Infer(Node* node, bool trust_loops) {
    const Kind kind = KindOf(node->op());
    if (node->kind == Kind::kArgument) return;
    if (kind == Kind::kMerge) return InferMerge(node, trust_loops);
    if (node->op() == "Const") return InferConstant(node);
    if (kind == Kind::kOp && node->op() != "Identity") {
      RunShapeFunction(node);
      if (std::optional<Sizes> sizes = EvaluateSizes(node)) facts_[{node}].sizes = std::move(sizes);
      return;
    }
    for (int port = 0; port < node->shapes.size(); ++port) {
      node->shapes[port] = node->inputs[0].shape();
      if (const Facts* known = Find(node->inputs[0]))
        facts_.emplace(Value{node, port}, Facts(*known));
    }
  }

  void InferMerge(Node* node, bool trust_loops) {
    std::optional<Shape> shape;
    if (const auto known = invariants_.find(node); known != invariants_.end()) {
      shape = known->second;
    }
    for (const Value& input : node->inputs) {
      if (!input.node->loops_back) {
        shape = shape ? CommonShape(*shape, input.shape()) : input.shape();
      } else if (!trust_loops || node->def->attr().contains("_output_shapes")) {
        shape = Shape();
      }
    }
    node->shapes = {shape.value_or(Shape()), Shape({})};
  }

  void InferConstant(Node* node) {
    const tensorflow::TensorProto& proto = node->attr("value").tensor();
    const Shape& shape = node->shapes[0] = FromProto(proto.tensor_shape());
    const DataType type = node->types[0];
    Tensor tensor;
    if ((type != tensorflow::DT_INT32 && type != tensorflow::DT_INT64) || proto.dtype() != type ||
        node->requested || !shape.IsFullyDefined() || shape.num_elements() > kLargestConstant ||
        !tensor.FromProto(proto)) {
      return;
    }
    Facts& facts = facts_[{node}];
    facts.constant = tensor;
    if (tensor.dims() > 1) return;
    facts.sizes.emplace();
    for (int i = 0; i < tensor.NumElements(); ++i) {
      facts.sizes->push_back(type == tensorflow::DT_INT32 ? tensor.flat<int32_t>()(i)
                                                          : tensor.flat<int64_t>()(i));
    }
  }

  void RunShapeFunction(Node* node) {
    absl::c_fill(node->shapes, Shape());
    const tensorflow::OpRegistrationData* op = library_.FindOp(node->op());
    if (!op || !op->shape_inference_fn || node->types.empty() ||
        library_.FindFunction(node->op())) {
      return;
    }
    const int count = node->inputs.size();
    std::vector<Shape> shapes, as_shapes(count);
    std::vector<const Tensor*> constants(count);
    std::vector<std::unique_ptr<Contents>> contents(count);
    for (int i = 0; i < count; ++i) {
      shapes.push_back(node->inputs[i].shape());
      const Facts* known = Find(node->inputs[i]);
      if (!known) continue;
      if (known->constant) constants[i] = &*known->constant;
      if (!known->contents.empty()) contents[i] = std::make_unique<Contents>(known->contents);
      if (known->sizes && shapes[i].dims() == 1 &&
          (absl::c_any_of(*known->sizes, [](int64_t size) { return size < -1; }) ||
           !Shape::BuildPartialTensorShape(*known->sizes, &as_shapes[i]).ok())) {
        as_shapes[i] = Shape();
      }
    }
    InferenceContext context(version_, *node->def, op->op_def, shapes, constants, as_shapes,
                             contents);
    if (!context.construction_status().ok() || !context.Run(op->shape_inference_fn).ok()) return;
    for (int port = 0; port < node->shapes.size(); ++port) {
      node->shapes[port] = FromHandle(context, context.output(port));
      const auto* held = context.output_handle_shapes_and_types(port);
      if (!held) continue;
      for (const auto& item : *held) {
        facts_[{node, port}].contents.push_back({FromHandle(context, item.shape), item.dtype});
      }
    }
  }

  std::optional<Sizes> EvaluateSizes(const Node* node) const {
    if (node->shapes.size() != 1 || node->shapes[0].unknown_rank() || node->shapes[0].dims() > 1 ||
        (node->types[0] != tensorflow::DT_INT32 && node->types[0] != tensorflow::DT_INT64)) {
      return std::nullopt;
    }
    const std::string& op = node->op();
    if (op == "Shape" && !node->inputs[0].shape().unknown_rank()) {
      const auto sizes = node->inputs[0].shape().dim_sizes();
      return Sizes(sizes.begin(), sizes.end());
    }
    if (op == "ExpandDims" || op == "Reshape") return SizesOf(node->inputs[0]);
    if (op == "StridedSlice") return EvaluateIndexing(node);
    if (op != "Pack" && op != "ConcatV2") return std::nullopt;
    Sizes joined;
    for (int i = 0; i < node->inputs.size() - (op == "ConcatV2"); ++i) {
      const std::optional<Sizes> part = SizesOf(node->inputs[i]);
      if (!part || joined.size() > kLargestConstant) return std::nullopt;
      joined.insert(joined.end(), part->begin(), part->end());
    }
    return joined;
  }

  // Evaluates `sizes[i]`.
  std::optional<Sizes> EvaluateIndexing(const Node* node) const {
    const std::optional<Sizes> whole = SizesOf(node->inputs[0]);
    const Facts* begin = Find(node->inputs[1]);
    if (!whole || !begin || !begin->constant || !begin->sizes || begin->sizes->size() != 1 ||
        node->attr("shrink_axis_mask").i() != 1 || node->attr("begin_mask").i() != 0) {
      return std::nullopt;
    }
    const int64_t index = (*begin->sizes)[0];
    if (index < 0 || index >= whole->size()) return std::nullopt;
    return Sizes{(*whole)[index]};
  }

  std::optional<Sizes> SizesOf(Value value) const {
    if (const Facts* known = Find(value); known && known->sizes) return known->sizes;
    const int64_t count = value.shape().num_elements();
    if (count < 0 || count > kLargestConstant) return std::nullopt;
    return Sizes(count, -1);
  }

  const Facts* Find(Value value) const {
    const auto found = facts_.find(value);
    return found == facts_.end() ? nullptr : &found->second;
  }

  Library& library_;
  const int version_;
  absl::flat_hash_map<Value, Facts> facts_;
  NodeMap<Shape> invariants_;
};

}  // namespace

void InferShapes(Graph& graph, Library& library, const Nodes& nodes, int graph_version) {
  Nodes roots;
  for (Node* node : nodes) {
    if (node->kind != Kind::kOp || node->requested) roots.push_back(node);
  }
  Inference(library, graph_version).Run(graph.Sorted(roots));
}

}  // namespace sluice::functionalize
