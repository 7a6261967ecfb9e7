// Packs the usual arguments of a launch. Each function returns false, perhaps with an exception set, for all others.
#pragma once

#include <Python.h>

#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "python/tensor.h"

namespace treadle::packing {

// Scalars go by NumPy's letters.
enum Kind : char {
    boolean = 'b',
    signed_integer = 'i',
    unsigned_integer = 'u',
    floating = 'f',
    plain_bytes = 'v',  // a vector or a matrix
    array = 'a',
    structure = 's',
    unusual = '?',
};

// A parameter, or a field of one. The Python half of its plan keeps the objects alive.
struct Slot {
    int kind;
    Py_ssize_t offset, size;
    PyObject* type;  // for an array, its dtype
    int ndim, written;
    const ElementType* element;
    PyObject *name, *path;  // of a field: in its struct, and with dots from the parameter
    std::vector<Slot> fields;
};

inline PyObject *value_name, *bytes_name;  // set by `install_plan`

template <class Number>
bool store(char* target, Number number) {
    std::memcpy(target, &number, sizeof number);
    return true;
}

inline bool pack_integer(const Slot& slot, PyObject* value, char* target) {
    long long number;
    if (!read_integer(value, number)) return false;
    const bool is_signed = slot.kind == signed_integer;
    if (number < 0 && !is_signed) return false;
    if (slot.size < 8 && (number < 0 ? ~number : number) >> (8 * slot.size - is_signed)) return false;
    switch (slot.size) {
        case 1: return store<uint8_t>(target, number);
        case 2: return store<uint16_t>(target, number);
        case 4: return store<uint32_t>(target, number);
        default: return store<uint64_t>(target, number);
    }
}

inline bool pack_float(const Slot& slot, PyObject* value, char* target) {
    double number;
    if (long long integer; read_integer(value, integer)) {
        if (integer != static_cast<int32_t>(integer)) return false;  // might be rounded twice
        number = integer;
    } else if (PyFloat_CheckExact(value)) {
        number = PyFloat_AsDouble(value);
    } else {
        return false;
    }
    if (slot.size == 8) return store(target, number);
    const auto narrow = static_cast<float>(number);
    return slot.size == 4 && std::isinf(narrow) == std::isinf(number) && store(target, narrow);
}

inline bool pack_number(const Slot& slot, PyObject* value, char* target) {
    if (slot.kind == floating) return pack_float(slot, value, target);
    if (slot.kind == boolean) return PyBool_Check(value) && store<uint8_t>(target, value == Py_True);
    return pack_integer(slot, value, target);
}

inline bool pack_instance(const Slot& slot, PyObject* value, char* target) {
    PyObject* content = PyObject_GetAttr(value, slot.kind == plain_bytes ? bytes_name : value_name);
    if (!content) return false;
    bool packed;
    if (slot.kind == plain_bytes) {
        packed = PyByteArray_CheckExact(content) && Py_SIZE(content) == slot.size;
        if (packed) std::memcpy(target, PyByteArray_AsString(content), slot.size);
    } else {
        packed = pack_number(slot, content, target);
    }
    Py_DECREF(content);
    return packed;
}

// Replaces `value` with the array that keeps its memory valid.
inline bool pack_array(const Slot& slot, PyObject*& value, char* target) {
    if (value == Py_None) return true;
    PyObject* view = as_array(value, slot.element, slot.ndim, slot.written);
    if (!view) return false;
    Py_DECREF(std::exchange(value, view));
    return store(target, descriptor_of(view));
}

inline bool pack_usual(const Slot& slot, PyObject*& value, char* target) {
    if (slot.kind == array) return pack_array(slot, value, target);
    if (slot.kind == unusual || slot.kind == structure) return false;
    if (is_a(value, slot.type)) return pack_instance(slot, value, target);
    return slot.kind != plain_bytes && pack_number(slot, value, target);
}

inline bool read_usual_dim(PyObject* dim, tr_grid& grid) {
    grid = {{1, 1, 1, 1}, 1};
    const bool is_sequence = Items::accepts(dim);
    const Py_ssize_t axes = is_sequence ? Py_SIZE(dim) : 1;
    if (axes > 4) return false;
    int64_t threads = 1;
    for (Py_ssize_t axis = 0; axis < axes; ++axis) {
        long long extent;
        if (!read_integer(is_sequence ? Items{dim}[axis] : dim, extent) || extent < 0 || extent > INT32_MAX)
            return false;
        if (__builtin_mul_overflow(threads, extent, &threads) || threads >> 62) return false;
        grid.extent[axis] = extent;
        if (extent != 1) grid.rank = axis + 1;
    }
    return true;
}

}  // namespace treadle::packing
