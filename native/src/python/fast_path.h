// A native function that serves the usual calls of a Python function, and passes all others on to it.
#pragma once

#include <Python.h>

#include "python/support.h"

namespace treadle {

// Takes a fastcall's arguments. It declines a call by returning null without an exception.
using Attempt = PyObject* (*)(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords);

template <Attempt attempt>
class FastPath {
public:
    // A module's function, for runtime/fast_paths.py to call once: (general, name, doc, package) -> the function.
    static PyObject* make(PyObject* module, PyObject* arguments) {
        PyObject* package;
        if (!PyArg_ParseTuple(arguments, "OssU", &general_, &definition_.ml_name, &definition_.ml_doc, &package)) {
            return nullptr;
        }
        Py_INCREF(arguments);  // its items are borrowed for good
        return PyCFunction_NewEx(&definition_, module, package);
    }

private:
    static PyObject* serve(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
        PyObject* result = attempt(arguments, count, keywords);
        return result || PyErr_Occurred() ? result : pass_on(arguments, count, keywords);
    }

    // Vectorcall joins the limited API only in Python 3.12.
    static PyObject* pass_on(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
        const Owned<> positional(make_tuple(count, [&](Py_ssize_t i) { return Py_NewRef(arguments[i]); }));
        const Owned<> named(positional ? PyDict_New() : nullptr);
        if (!named) return nullptr;
        for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); ++i) {
            if (PyDict_SetItem(named.get(), PyTuple_GetItem(keywords, i), arguments[count + i]) != 0) return nullptr;
        }
        return PyObject_Call(general_, positional.get(), named.get());
    }

    static inline PyObject* general_;
    static inline PyMethodDef definition_{nullptr, fastcall(serve), METH_FASTCALL | METH_KEYWORDS, nullptr};
};

}  // namespace treadle
