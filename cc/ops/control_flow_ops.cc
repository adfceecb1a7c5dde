// Sluice's ops. Each has the signature of its stock counterpart, so that moving a node between
// the two dialects is a rename. Stored graphs depend on these definitions.
#include <vector>

#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace sluice {
namespace {

using tensorflow::PartialTensorShape;
using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

// Sets the outputs from `output_shapes`, which is empty or has one entry per output.
absl::Status SetDeclaredShapes(InferenceContext* c) {
  std::vector<PartialTensorShape> declared;
  TF_RETURN_IF_ERROR(c->GetAttr("output_shapes", &declared));
  if (!declared.empty() && declared.size() != c->num_outputs()) {
    return absl::InvalidArgumentError(absl::StrCat("`output_shapes` has ", declared.size(),
                                                   " entries for ", c->num_outputs(), " outputs"));
  }
  for (int i = 0; i < c->num_outputs(); ++i) {
    ShapeHandle shape = c->UnknownShape();
    if (!declared.empty()) {
      TF_RETURN_IF_ERROR(c->MakeShapeFromPartialTensorShape(declared[i], &shape));
    }
    c->set_output(i, shape);
  }
  return absl::OkStatus();
}

absl::Status SetLoopShapes(InferenceContext* c) {
  TF_RETURN_IF_ERROR(SetDeclaredShapes(c));
  for (int i = 0; i < c->num_outputs(); ++i) {
    if (const auto* handle_data = c->input_handle_shapes_and_types(i)) {
      c->set_output_handle_shapes_and_types(i, *handle_data);
    }
  }
  return absl::OkStatus();
}

#define SLUICE_IF_OP(name)                     \
  REGISTER_OP(name)                            \
      .Input("cond: Tcond")                    \
      .Input("input: Tin")                     \
      .Output("output: Tout")                  \
      .Attr("Tcond: type")                     \
      .Attr("Tin: list(type) >= 0")            \
      .Attr("Tout: list(type) >= 0")           \
      .Attr("then_branch: func")               \
      .Attr("else_branch: func")               \
      .Attr("output_shapes: list(shape) = []") \
      .SetShapeFn(SetDeclaredShapes)

#define SLUICE_CASE_OP(name)                   \
  REGISTER_OP(name)                            \
      .Input("branch_index: int32")            \
      .Input("input: Tin")                     \
      .Output("output: Tout")                  \
      .Attr("Tin: list(type) >= 0")            \
      .Attr("Tout: list(type) >= 0")           \
      .Attr("branches: list(func) >= 1")       \
      .Attr("output_shapes: list(shape) = []") \
      .SetShapeFn(SetDeclaredShapes)

#define SLUICE_WHILE_OP(name)                  \
  REGISTER_OP(name)                            \
      .Input("input: T")                       \
      .Output("output: T")                     \
      .Attr("T: list(type) >= 0")              \
      .Attr("cond: func")                      \
      .Attr("body: func")                      \
      .Attr("output_shapes: list(shape) = []") \
      .Attr("parallel_iterations: int = 10")   \
      .SetShapeFn(SetLoopShapes)

SLUICE_IF_OP("SluiceIf").SetIsStateful();
SLUICE_IF_OP("SluiceStatelessIf");
SLUICE_IF_OP("SluiceXlaIf").SetIsStateful();
SLUICE_CASE_OP("SluiceCase").SetIsStateful();
SLUICE_CASE_OP("SluiceStatelessCase");
SLUICE_WHILE_OP("SluiceWhile").SetIsStateful();
SLUICE_WHILE_OP("SluiceStatelessWhile");
SLUICE_WHILE_OP("SluiceXlaWhile").SetIsStateful();

}  // namespace
}  // namespace sluice
