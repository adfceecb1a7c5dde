// `tf_sluice._native`: the few calls that Python makes into the op library.
#include <pybind11/pybind11.h>

#include "cc/bindings/functionalize.h"
#include "cc/bindings/graph_edits.h"
#include "cc/bindings/runtime.h"
#include "cc/ops/settings.h"
#include "cc/xla/hot/control.h"

PYBIND11_MODULE(_native, module) {
  module.attr("EXECUTOR") = sluice::kExecutorName;
  module.def("is_enabled", &sluice::IsEnabled);
  module.def("set_enabled", &sluice::SetEnabled);
  module.def("is_compiling", &sluice::jit::IsCompilingInBackground);
  module.def("set_compile_at_once", &sluice::jit::SetCompileAtOnce);
  // Before the C++ statics that the compiler uses are destroyed. The compiler takes the GIL to read
  // the stack traces of ops, so the wait for it must not hold that.
  pybind11::module_::import("atexit").attr("register")(
      pybind11::cpp_function(&sluice::jit::StopBackgroundCompilation,
                             pybind11::call_guard<pybind11::gil_scoped_release>()));
  sluice::BindFunctionalize(module);
  sluice::BindGraphEdits(module);
  sluice::BindRuntime(module);
}
