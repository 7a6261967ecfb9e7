// Any tensor as a Treadle array. Every function needs the GIL.
#pragma once

#include <Python.h>

#include "python/array.h"

namespace treadle {

// Returns a new reference to a Treadle array of this element type and rank that shares the memory of `value`:
// `value` itself if it is such an array, or else a view of a foreign tensor, with trailing axes folded into vectors
// and matrices. Returns null with an exception set if there is none, or if `written` and the memory is read-only.
// Arrays of handle and of uint64 stand for each other. A null `element` or a negative `ndim` accepts any.
PyObject* as_array(PyObject* value, const ElementType* element, int ndim, bool written);

// Makes a result of `as_array` safe to use after the call that made it, when its library could otherwise move or free
// the memory. False with an exception set on failure.
bool retain(PyObject* array);

// Null with an exception set if a plugin fails.
const TensorType* tensor_type_of(PyObject* tensor);

PyObject* import_tensor(PyObject* module, PyObject* const* arguments, Py_ssize_t count);
// The fast path of `from_dlpack`.
PyObject* try_from_dlpack(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords);

}  // namespace treadle
