// Small tools for the code that calls Python, or is called by it.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <memory>

namespace treadle {

// At exit, CPython ends a daemon thread by unwinding it when it asks for the GIL. That would drop references without
// the GIL, and free a stack that helpers still use. So such a thread sleeps for ever instead, as from Python 3.14.
template <class Function>
auto without_unwinding(Function function) {
    struct Guard {
        bool unwinding = true;
        ~Guard() {
            while (unwinding) pause();
        }
    } guard;
    const auto result = function();
    guard.unwinding = false;
    return result;
}

// Drops a reference from a destructor. Once Python is exiting, that may be running without the GIL, in a thread that is
// being unwound. And the object's own clean-up can start such unwinding, which no destructor survives.
struct Decref {
    template <class T>
    void operator()(T* object) const {
        if (Py_IsInitialized()) without_unwinding([&] { return Py_DECREF(reinterpret_cast<PyObject*>(object)), true; });
    }
};

template <class T = PyObject>
using Owned = std::unique_ptr<T, Decref>;

template <class Function>
auto without_gil(Function function) {
    return without_unwinding([&] {
        PyThreadState* state = PyEval_SaveThread();
        const auto result = function();
        PyEval_RestoreThread(state);
        return result;
    });
}

inline Owned<> call(PyObject* function, PyObject* argument) {
    return Owned<>(PyObject_CallFunctionObjArgs(function, argument, nullptr));
}

// For a PyMethodDef with METH_FASTCALL.
template <class Function>
PyCFunction fastcall(Function function) {
    return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// The result of a method that has none: null if it failed, with its exception set.
inline PyObject* none_if(bool has_succeeded) { return has_succeeded ? Py_NewRef(Py_None) : nullptr; }

// Drops the result of a call. False if the call raised.
inline bool succeeded(PyObject* result) {
    Py_XDECREF(result);
    return result != nullptr;
}

// Subclasses do not count.
inline bool is_a(PyObject* object, PyObject* type) { return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type; }

// False, with no exception, for anything but a plain int that fits.
inline bool read_integer(PyObject* value, long long& number) {
    if (!PyLong_CheckExact(value)) return false;
    int overflow;
    number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
}

// Clears the exception of an attempt that has an alternative. False if it must propagate, as Ctrl-C's does.
inline bool forgive_error() {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear();
    return true;
}

// `make(i)` returns a new reference, or null with an exception set.
template <class Make>
PyObject* make_tuple(Py_ssize_t size, Make make) {
    PyObject* tuple = PyTuple_New(size);
    for (Py_ssize_t i = 0; tuple && i < size; ++i) {
        PyObject* item = make(i);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

inline PyObject* tuple_of(const int64_t* values, Py_ssize_t count) {
    return make_tuple(count, [&](Py_ssize_t i) { return PyLong_FromLongLong(values[i]); });
}

// An instance of a named tuple, whose own constructor is written in Python. It takes the reference to `fields`, a
// tuple, or null after a failure.
inline PyObject* new_named_tuple(PyObject* type, PyObject* fields) {
    const Owned<> arguments(fields ? Py_BuildValue("(N)", fields) : nullptr);
    const auto construct = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
    return arguments ? construct(reinterpret_cast<PyTypeObject*>(type), arguments.get(), nullptr) : nullptr;
}

// The last step of a heap type's `tp_dealloc`.
inline void free_instance(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(reinterpret_cast<PyObject*>(type));
}

// Zeroed items, on the stack when there are few. `data` is null, with MemoryError set, if memory has run out.
template <class Item, size_t stack_count>
class Scratch {
public:
    explicit Scratch(size_t count)
        : data(count <= stack_count ? stack_ : static_cast<Item*>(PyMem_Calloc(count, sizeof(Item)))) {
        if (count <= stack_count) std::memset(stack_, 0, count * sizeof(Item));
        if (!data) PyErr_NoMemory();
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() {
        if (data != stack_ && Py_IsInitialized()) PyMem_Free(data);  // as in `Decref`
    }

    Item* const data;

private:
    alignas(16) Item stack_[stack_count];
};

// An exact list or tuple, or null for no items. Nothing may run Python while it is read.
class Items {
public:
    static bool accepts(PyObject* object) { return !object || PyList_CheckExact(object) || PyTuple_CheckExact(object); }

    explicit Items(PyObject* object) : object_(object) {}

    Py_ssize_t size() const { return object_ ? Py_SIZE(object_) : 0; }
    PyObject* operator[](Py_ssize_t i) const {
        return PyList_CheckExact(object_) ? PyList_GetItem(object_, i) : PyTuple_GetItem(object_, i);
    }

private:
    PyObject* object_;
};

// Keeps the first of several exceptions, so that clean-up can go on calling Python.
class FirstError {
public:
    bool occurred() const { return type_; }

    // Takes the current exception.
    void keep() {
        if (occurred()) return PyErr_Clear();
        PyErr_Fetch(&type_, &value_, &traceback_);
    }

    // Sets the exception again and returns false, or returns true if there was none.
    bool raise_if_any() {
        if (!occurred()) return true;
        PyErr_Restore(type_, value_, traceback_);
        type_ = nullptr;
        return false;
    }

private:
    PyObject *type_ = nullptr, *value_ = nullptr, *traceback_ = nullptr;
};

}  // namespace treadle
