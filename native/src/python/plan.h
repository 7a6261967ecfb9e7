// The native half of runtime/plan.py: how to launch one concrete kernel.
//
// It deals with the usual arguments itself. For anything else, and so for every mistake, it calls a method of the
// Python subclass, which converts the value or raises. Error messages therefore exist only in Python.
#pragma once

#include <Python.h>

#include "python/launch_support.h"

namespace treadle {

Py_ssize_t parameter_count(PyObject* plan);

// `inputs` and `outputs` together hold one value for each parameter. Returns None, or null with an exception set.
PyObject* launch_plan(PyObject* plan, PyObject* dim, Items inputs, Items outputs);

}  // namespace treadle
