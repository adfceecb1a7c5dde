// Adds the functionalizer to the Python module.
#ifndef SLUICE_CC_BINDINGS_FUNCTIONALIZE_H_
#define SLUICE_CC_BINDINGS_FUNCTIONALIZE_H_

#include <pybind11/pybind11.h>

namespace sluice {

void BindFunctionalize(pybind11::module_& module);

}  // namespace sluice

#endif  // SLUICE_CC_BINDINGS_FUNCTIONALIZE_H_
