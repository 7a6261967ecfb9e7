#include "python/arguments.h"

#include <utility>

namespace treadle {
namespace {

// Packs a struct whose fields are all usual, and which holds no object in place of an ID.
class StructPacker {
public:
    explicit StructPacker(char* block) : block_(block) {}

    // A new `Packed`. Null, perhaps with an exception set, for any other value.
    PyObject* pack(const packing::Slot& slot, PyObject* value, PyObject* packed_type) {
        if (!arrays_ || !written_ || !paths_ || !pack_fields(slot, value)) return nullptr;
        PyObject* bytes = PyBytes_FromStringAndSize(block_ + slot.offset, slot.size);
        return new_named_tuple(packed_type,
                               Py_BuildValue("NONNN()", bytes, value, PyList_AsTuple(arrays_.get()),
                                             PyList_AsTuple(written_.get()), PyList_AsTuple(paths_.get())));
    }

private:
    bool pack_fields(const packing::Slot& slot, PyObject* value) {
        const Owned<> attributes(is_a(value, slot.type) ? PyObject_GenericGetDict(value, nullptr) : nullptr);
        // Objects would be in one more entry.
        if (!attributes || static_cast<size_t>(PyDict_Size(attributes.get())) != slot.fields.size()) return false;
        for (const packing::Slot& field : slot.fields) {
            const Owned<> content(Py_XNewRef(PyDict_GetItemWithError(attributes.get(), field.name)));
            if (!content || !pack_field(field, content.get())) return false;
        }
        return true;
    }

    bool pack_field(const packing::Slot& field, PyObject* content) {
        if (field.kind == packing::structure) return pack_fields(field, content);
        const bool holds_array = field.kind == packing::array && content != Py_None;
        if (holds_array && !is_array(content)) return false;
        if (!packing::pack_usual(field, content, block_ + field.offset)) return false;  // which keeps an array as it is
        if (!holds_array) return true;
        return PyList_Append(arrays_.get(), content) == 0 && PyList_Append(paths_.get(), field.path) == 0 &&
               (!field.written || PyList_Append(written_.get(), content) == 0);
    }

    char* const block_;
    const Owned<> arrays_{PyList_New(0)}, written_{PyList_New(0)}, paths_{PyList_New(0)};
};

}  // namespace

bool broken_promise(const char* method) {
    PyErr_Format(PyExc_SystemError, "Plan.%s returned something that does not fit the launch", method);
    return false;
}

bool pack_unusual(PyObject* plan, const Signature& signature, Py_ssize_t index, PyObject*& value, char* block) {
    const packing::Slot& slot = signature.slots[index];
    if (!signature.is_packed(value)) {
        const bool is_struct = slot.kind == packing::structure;
        PyObject* packed = is_struct ? StructPacker{block}.pack(slot, value, signature.packed_type) : nullptr;
        if (!packed && forgive_error()) packed = PyObject_CallMethod(plan, "pack", "nO", index, value);
        if (!packed) return false;
        Py_DECREF(std::exchange(value, packed));
    }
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
