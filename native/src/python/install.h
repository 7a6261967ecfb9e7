// The members that are added to the extension besides cffi's `ffi` and `lib`.
#pragma once

#include <Python.h>

namespace treadle {

// Each returns false with an exception set on failure.
bool install_arrays(PyObject* module);
bool install_guards(PyObject* module);
bool install_launch(PyObject* module);
bool install_partners(PyObject* module);
bool install_plan(PyObject* module);
bool install_recipes(PyObject* module);
bool install_recording(PyObject* module);
bool install_shortcuts(PyObject* module);
bool install_streams(PyObject* module);
bool install_xla(PyObject* module);

}  // namespace treadle
