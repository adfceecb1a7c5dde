// Python's view of the runtime: statistics, and whether Ctrl-C should stop a loop.
#ifndef SLUICE_CC_BINDINGS_RUNTIME_H_
#define SLUICE_CC_BINDINGS_RUNTIME_H_

#include <pybind11/pybind11.h>

namespace sluice {

void BindRuntime(pybind11::module_& module);

}  // namespace sluice

#endif  // SLUICE_CC_BINDINGS_RUNTIME_H_
