// Edits of a graph under construction that TensorFlow's Python API allows for stock ops only.
#ifndef SLUICE_CC_BINDINGS_GRAPH_EDITS_H_
#define SLUICE_CC_BINDINGS_GRAPH_EDITS_H_

#include <pybind11/pybind11.h>

namespace sluice {

void BindGraphEdits(pybind11::module_& module);

}  // namespace sluice

#endif  // SLUICE_CC_BINDINGS_GRAPH_EDITS_H_
