// Any tensor as a Treadle array: what a launch needs from the array layer. Every function needs the GIL.
#pragma once

#include <Python.h>

#include "treadle.h"

namespace treadle {

// The memory layout of a dtype. It lives as long as the process, so callers may keep the pointer.
struct ElementType;

// Returns null with an exception set if `dtype` is not a concrete element type.
const ElementType* element_type(PyObject* dtype);

// Returns a new reference to a Treadle array of this element type and rank that shares the memory of `value`:
// `value` itself if it is such an array, or else a view of a foreign tensor, with trailing axes folded into vectors
// and matrices. Returns null with an exception set if there is none, or if `written` and the memory is read-only.
// Arrays of handle and of uint64 stand for each other. A null `element` or a negative `ndim` accepts any.
PyObject* as_array(PyObject* value, const ElementType* element, int ndim, bool written);

// Makes a result of `as_array` safe to use after the call that made it, when its library could otherwise move or free
// the memory. False with an exception set on failure.
bool retain(PyObject* array);

// The kernel's view of a result of `as_array`. The memory stays valid, GIL or not, while that reference is held.
const tr_array& descriptor_of(PyObject* array);

// The CUDA device that holds the memory, or TR_CPU.
int ordinal_of(PyObject* array);

// True for host memory that CUDA copies asynchronously.
bool is_pinned(PyObject* array);

// A borrowed reference, or null.
PyObject* grad_of(PyObject* array);

// The device memory that we allocated for this array or its base. Null for the host's, and for other libraries'.
tr_block* device_block_of(PyObject* array);

// True unless a device block is all that the array needs. Such an array must outlive the work that is queued on it.
bool is_borrowed(PyObject* array);

// Tells the frameworks that share the memory of `array` that it was written. False with an exception set on failure.
// Anything but an array stands for several, and has its `_notify_written` called.
bool notify_written(PyObject* array);

}  // namespace treadle
