#include "cc/bindings/runtime.h"

#include <pybind11/stl.h>

#include <utility>

#include "cc/runtime/interrupt.h"
#include "cc/runtime/statistics.h"

namespace sluice {
namespace {

namespace py = pybind11;
using namespace py::literals;

// If the main thread is not, it acts on the signal by itself, and the loop is some other thread's.
bool IsInTensorFlow(const py::object& thread) {
  const py::object frame = py::module_::import("sys").attr("_current_frames")()[thread];
  return frame.attr("f_globals")["__name__"].attr("startswith")("tensorflow.").cast<bool>();
}

// A program with a handler of its own may mean to go on, so its loops run to their end.
bool RaisesKeyboardInterrupt() {
  const py::module_ signal = py::module_::import("signal");
  return signal.attr("getsignal")(signal.attr("SIGINT")).is(signal.attr("default_int_handler"));
}

// The main thread's first Python code after the loop stops is the constructor of its error. Before
// Python 3.12, a KeyboardInterrupt raised there comes out as a RuntimeError, so for that one call
// a stand-in puts it off until after.
void DeferInterruptPastError(unsigned long main) {
  static bool is_deferred = false;
  if (PY_VERSION_HEX >= 0x030C0000 || std::exchange(is_deferred, true)) return;
  const py::object error = py::module_::import("tensorflow").attr("errors").attr("CancelledError");
  error.attr("__init__") = py::cpp_function(
      [error, main, construct = py::object(error.attr("__init__"))](py::args args,
                                                                    py::kwargs kwargs) {
        if (PyThread_get_thread_ident() == main) {
          error.attr("__init__") = construct;
          is_deferred = false;
        }
        const bool is_interrupted = PyErr_CheckSignals() != 0;
        if (is_interrupted && !PyErr_ExceptionMatches(PyExc_KeyboardInterrupt))
          throw py::error_already_set();
        PyErr_Clear();
        construct(*args, **kwargs);
        if (is_interrupted) PyErr_SetInterrupt();
      },
      py::is_method(error));
}

bool ShouldStopLoop() {
  py::gil_scoped_acquire gil;
  try {
    const py::object main = py::module_::import("threading").attr("main_thread")().attr("ident");
    if (!RaisesKeyboardInterrupt() || !IsInTensorFlow(main)) return false;
    DeferInterruptPastError(main.cast<unsigned long>());
    return true;
  } catch (const py::error_already_set&) {
    return false;  // The interpreter is shutting down.
  }
}

py::list StopRecordingAsDicts() {
  py::list records;
  for (const auto& [construct, statistics] : StopRecording()) {
    records.append(py::dict(
        "node"_a = construct.name, "function"_a = construct.function, "source"_a = construct.source,
        "calls"_a = statistics.calls, "seconds"_a = statistics.nanoseconds * 1e-9,
        "trips"_a = statistics.trips, "parallel_trips"_a = statistics.parallel_trips,
        "compiled_trips"_a = statistics.compiled_trips, "kernel_runs"_a = statistics.kernel_runs,
        "handed_off"_a = statistics.handed_off, "not_compiled"_a = statistics.not_compiled));
  }
  return records;
}

}  // namespace

void BindRuntime(py::module_& module) {
  module.def("start_recording", &StartRecording);
  module.def("stop_recording", &StopRecordingAsDicts);
  SetInterruptPolicy(ShouldStopLoop);
  py::module_::import("atexit").attr("register")(
      py::cpp_function([] { SetInterruptPolicy(nullptr); }));
}

}  // namespace sluice
