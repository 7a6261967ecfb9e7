// An array's partners: the tensors of other libraries that share its memory. They are those that it came from, and
// those that watch it. All needs the GIL.
#pragma once

#include <Python.h>

namespace treadle {

// Tells the partners that the array was written. False with an exception set on failure. Anything but an array stands
// for several, and has its `_notify_written` called.
bool notify_written(PyObject* array);

// The method `_watch(tensor, lifetime)`. It keeps the tensor for as long as `lifetime` lives, or refers to it weakly if
// that is None.
PyObject* watch(PyObject* self, PyObject* const* arguments, Py_ssize_t count);

}  // namespace treadle
