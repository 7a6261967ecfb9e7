// The address ranges that tapes care about. All needs the GIL.
#pragma once

#include <Python.h>

namespace treadle {

extern size_t armed_guards;  // those that want to hear of writes

// Whether a guard wants to hear of a write to this array. Anything but an array stands for several, and says yes.
bool is_guarded(PyObject* array);

// Calls `notify(array)`, and tells the watches on version counters that the changes which it makes are our own.
bool as_own_write(PyObject* array, bool (*notify)(PyObject*));

}  // namespace treadle
