#include "cc/bindings/graph_edits.h"

#include <memory>
#include <typeinfo>

#include "tensorflow/c/c_api_internal.h"

namespace sluice {
namespace {

namespace py = pybind11;

// TensorFlow's wheels are built with another compiler, so pybind11 will not cast their objects
// unasked. Its conduit protocol hands over the pointer to a caller that names their ABI.
constexpr char kTensorFlowAbi[] = "_clang_libstdcpp_cxxabi1002";

template <typename T>
T& Unwrap(py::handle object) {
  py::object pointer = object.attr("_pybind11_conduit_v1_")(
      py::bytes(kTensorFlowAbi), py::capsule(&typeid(T), typeid(std::type_info).name()),
      py::bytes("raw_pointer_ephemeral"));
  if (pointer.is_none()) {
    throw py::type_error("Sluice needs an official TensorFlow wheel.");
  }
  return *py::capsule(pointer).get_pointer<T>();
}

// A Python graph does not offer its TF_Graph, but an unfinished op in it does. This frees that op.
TF_Graph& GraphOf(py::handle unfinished_op) {
  std::unique_ptr<TF_OperationDescription> op(&Unwrap<TF_OperationDescription>(unfinished_op));
  return *op->graph;
}

// The type attribute of `op` must list the new input already.
void AppendInput(py::handle unfinished_op, py::handle op, py::handle source_op, int index) {
  TF_Graph& graph = GraphOf(unfinished_op);
  tensorflow::Node& node = Unwrap<TF_Operation>(op).node;
  tensorflow::Node& source = Unwrap<TF_Operation>(source_op).node;
  tensorflow::mutex_lock lock(graph.mu);
  int position = 0;
  for (const tensorflow::Edge* edge : node.in_edges()) position += !edge->IsControlEdge();
  if (position >= node.num_inputs()) throw py::index_error("The op has no free input.");
  graph.graph.AddEdge(&source, index, &node, position);
  // A NodeDef lists its control inputs last.
  auto& inputs = *node.mutable_def()->mutable_input();
  inputs.Add(absl::StrCat(source.name(), ":", index));
  for (int i = inputs.size() - 1; i > position; --i) inputs.SwapElements(i, i - 1);
}

// So that an error in a copied op still points at the user's line.
void CopyStackTrace(py::handle from_op, py::handle to_op) {
  Unwrap<TF_Operation>(to_op).node.SetStackTrace(
      Unwrap<TF_Operation>(from_op).node.GetStackTrace());
}

bool IsHeldBySession(py::handle unfinished_op, py::handle op) {
  TF_Graph& graph = GraphOf(unfinished_op);
  const int id = Unwrap<TF_Operation>(op).node.id();
  tensorflow::mutex_lock lock(graph.mu);
  for (const auto& entry : graph.sessions) {
    if (id < entry.first->last_num_graph_nodes) return true;
  }
  return false;
}

}  // namespace

void BindGraphEdits(py::module_& module) {
  module.def("append_input", &AppendInput);
  module.def("copy_stack_trace", &CopyStackTrace);
  module.def("is_held_by_session", &IsHeldBySession);
}

}  // namespace sluice
