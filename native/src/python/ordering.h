// Orders our CUDA work with that of partners: the other libraries whose tensors share an array's memory. Neither
// function waits on the host. Both need the GIL, and set an exception when they return false.
#pragma once

#include <Python.h>

namespace treadle {

// Makes a `Stream` wait for what the partners of these arrays, and of their gradients, have queued so far.
bool wait_for_partners(PyObject* stream, PyObject* const* arrays, size_t count);

// Makes the partners' later work wait for the stream. Their allocators reuse memory in the order of their streams, so
// this also keeps them from doing that too early.
bool hold_back_partners(PyObject* stream, PyObject* const* arrays, size_t count);

// Methods of arrays.
PyObject* lend(PyObject* self, PyObject* arguments);
PyObject* order_after_partners(PyObject* self, PyObject* stream);
PyObject* order_before_partners(PyObject* self, PyObject* stream);

}  // namespace treadle
