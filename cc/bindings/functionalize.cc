#include "cc/bindings/functionalize.h"

#include <pybind11/stl.h>

#include "cc/passes/functionalize/functionalize.h"

namespace sluice {
namespace {

// Returns (graph, refusal), of which one is None. A refusal may quote names that are not UTF-8.
pybind11::tuple Convert(std::string_view graph, decltype(FunctionalizeOptions::outputs) outputs,
                        decltype(FunctionalizeOptions::rejected) rejected, bool include_functions) {
  absl::StatusOr<std::string> result;
  {
    pybind11::gil_scoped_release release;
    result = FunctionalizeSerialized({std::move(outputs), std::move(rejected), include_functions},
                                     graph);
  }
  if (result.ok()) return pybind11::make_tuple(pybind11::bytes(*result), pybind11::none());
  return pybind11::make_tuple(pybind11::none(), pybind11::bytes(result.status().message()));
}

}  // namespace

void BindFunctionalize(pybind11::module_& module) {
  module.def("functionalize", &Convert);
  module.def("is_v1_control_flow", &IsV1ControlFlow);
}

}  // namespace sluice
