// The arguments of one launch: the Python values, and the block of bytes that the kernel reads.
#pragma once

#include <Python.h>

#include <vector>

#include "python/packing.h"

namespace treadle {

// A kernel's parameters.
struct Signature {
    std::vector<packing::Slot> slots;
    Py_ssize_t block_size = 0;
    PyObject* packed_type = nullptr;  // `Packed`, the named tuple that holds an argument that Python has converted
    int writes_indirectly = 0;

    bool is_packed(PyObject* value) const { return is_a(value, packed_type); }
};

// The places of the fields of a `Packed`.
enum class Field : Py_ssize_t { data = 0, arrays = 2, written = 3, objects = 5 };

inline PyObject* field_of(PyObject* packed, Field field) {
    return PyTuple_GetItem(packed, static_cast<Py_ssize_t>(field));
}

// Raises SystemError for a method of `Plan`, and returns false.
bool broken_promise(const char* method);

// `pack_argument` for a struct, for a `Packed`, and for a value that only `Plan.pack` can convert or refuse.
bool pack_unusual(PyObject* plan, const Signature& signature, Py_ssize_t index, PyObject*& value, char* block);

// Puts an argument at its place in `block`. `value` is an owned reference, which may be replaced with what keeps the
// argument's memory valid. False with an exception set.
inline bool pack_argument(PyObject* plan, const Signature& signature, Py_ssize_t index, PyObject*& value, char* block) {
    const packing::Slot& slot = signature.slots[index];
    if (!signature.is_packed(value) && packing::pack_usual(slot, value, block + slot.offset)) return true;
    return pack_unusual(plan, signature, index, value, block);
}

class Arguments {
public:
    // It owns the values, since converting one can run Python that changes the lists.
    Arguments(const Signature& signature, Items inputs, Items outputs)
        : signature_(signature), values_(signature.slots.size()), block_(signature.block_size) {
        if (!values_.data) return;
        for (Items items : {inputs, outputs}) {
            for (Py_ssize_t i = 0; i < items.size(); ++i) values_.data[count_++] = Py_NewRef(items[i]);
        }
    }

    ~Arguments() {
        for (Py_ssize_t i = 0; i < count_; ++i) Decref{}(values_.data[i]);
    }

    // False, with MemoryError set, if the constructor ran out of memory.
    bool is_valid() const { return values_.data && block_.data; }

    // False with an exception set. The methods below need it to have succeeded.
    bool pack(PyObject* plan) {
        for (Py_ssize_t i = 0; i < count_; ++i) {
            if (!pack_argument(plan, signature_, i, values_.data[i], block_.data)) return false;
        }
        return true;
    }

    const char* block() const { return block_.data; }
    size_t block_size() const { return signature_.block_size; }

    // Visits all the `arrays`, those that may be `written`, or the `objects` that were passed in place of their IDs.
    template <class Visit>
    void for_each(Field which, Visit visit) const {
        for (Py_ssize_t index = 0; index < count_; ++index) {
            const packing::Slot& slot = signature_.slots[index];
            PyObject* value = values_.data[index];
            if (signature_.is_packed(value)) {
                const Items items{field_of(value, which)};
                for (Py_ssize_t i = 0; i < items.size(); ++i) visit(items[i]);
            } else if (slot.kind == packing::array && value != Py_None) {
                if (which == Field::arrays || (which == Field::written && slot.written)) visit(value);
            }
        }
    }

    // These return new objects, or null with an exception set.
    PyObject* block_bytes() const { return PyBytes_FromStringAndSize(block_.data, signature_.block_size); }
    PyObject* values() const;
    // Each in a form that cannot change: an array, None, a plain number or a `Packed`.
    PyObject* frozen_values() const;

private:
    PyObject* frozen(Py_ssize_t index) const;

    const Signature& signature_;
    Scratch<PyObject*, 64> values_;
    Scratch<char, 4096> block_;
    Py_ssize_t count_ = 0;
};

}  // namespace treadle
