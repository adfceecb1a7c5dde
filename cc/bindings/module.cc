// `tf_sluice._native`: the few calls that Python makes into the op library.
#include <pybind11/pybind11.h>

#include "cc/bindings/graph_edits.h"
#include "cc/bindings/runtime.h"
#include "cc/ops/settings.h"

PYBIND11_MODULE(_native, module) {
  module.def("is_enabled", &sluice::IsEnabled);
  module.def("set_enabled", &sluice::SetEnabled);
  sluice::BindGraphEdits(module);
  sluice::BindRuntime(module);
}
