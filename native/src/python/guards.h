// The native half of runtime/recording.py: the address ranges that tapes care about, and who is recording.
//
// While there are none and nobody records, a launch pays for reading two counters. All needs the GIL.
#pragma once

#include <Python.h>

namespace treadle {

extern size_t armed_guards;    // those that want to hear of writes
extern size_t open_recorders;  // in all threads

// Whether a guard wants to hear of a write to this array. Anything but an array stands for several, and says yes.
bool is_guarded(PyObject* array);

// The recorder of this context, or None. Null with an exception set on failure.
PyObject* current_recorder();

// A `Call` of runtime/recording.py. It takes the reference to `fields`, a tuple, or null after a failure.
PyObject* new_call(PyObject* fields);

// Notes that others can write to the array from now on, unseen. Returns false with an exception set.
bool expose(PyObject* array);

// Calls `notify(array)`, and tells the watches on version counters that the changes which it makes are our own.
bool as_own_write(PyObject* array, bool (*notify)(PyObject*));

}  // namespace treadle
