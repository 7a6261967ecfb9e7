#include "python/arguments.h"

#include <utility>

namespace treadle {

bool broken_promise(const char* method) {
    PyErr_Format(PyExc_SystemError, "Plan.%s returned something that does not fit the launch", method);
    return false;
}

bool pack_unusual(PyObject* plan, const Signature& signature, Py_ssize_t index, PyObject*& value, char* block) {
    if (!signature.is_packed(value)) {
        PyObject* packed = forgive_error() ? PyObject_CallMethod(plan, "pack", "nO", index, value) : nullptr;
        if (!packed) return false;
        Py_DECREF(std::exchange(value, packed));
    }
    const packing::Slot& slot = signature.slots[index];
    PyObject* bytes = signature.is_packed(value) ? field_of(value, Field::data) : nullptr;
    if (!bytes || !PyBytes_Check(bytes) || Py_SIZE(bytes) != slot.size) return broken_promise("pack");
    std::memcpy(block + slot.offset, PyBytes_AsString(bytes), slot.size);
    return true;
}

PyObject* Arguments::values() const {
    return make_tuple(count_, [&](Py_ssize_t i) { return Py_NewRef(values_.data[i]); });
}

PyObject* Arguments::frozen_values() const {
    return make_tuple(count_, [&](Py_ssize_t i) { return frozen(i); });
}

PyObject* Arguments::frozen(Py_ssize_t index) const {
    const packing::Slot& slot = signature_.slots[index];
    PyObject* value = values_.data[index];
    if (slot.kind == packing::array && signature_.is_packed(value)) {
        const Items arrays{field_of(value, Field::arrays)};
        return Py_NewRef(arrays.size() ? arrays[0] : Py_None);
    }
    if (!is_a(value, slot.type)) return Py_NewRef(value);
    PyObject* bytes = PyBytes_FromStringAndSize(block_.data + slot.offset, slot.size);
    return PyObject_CallFunction(signature_.packed_type, "NO", bytes, value);
}

}  // namespace treadle
