#include "python/guards.h"

#include <cstdint>
#include <map>
#include <new>

#include "python/array.h"
#include "python/install.h"

namespace treadle {

size_t armed_guards = 0;

namespace {

// As in runtime/recording.py.
enum Tier { readers, contents, versions, shadows, tier_total };

struct Range {
    uintptr_t low = 0, high = 0;

    bool is_empty() const { return low >= high; }
    bool overlaps(Range other) const { return low < other.high && other.low < high; }
};

// Host and device memory share one address space.
Range range_of(PyObject* object) {
    const Array* array = array_of(object);
    const auto first = reinterpret_cast<uintptr_t>(array->descriptor.data);
    Range range{first, first + array->element->size};
    for (int axis = 0; axis < array->rank; ++axis) {
        if (array->descriptor.shape[axis] == 0) return {};
        const int64_t reach = (array->descriptor.shape[axis] - 1) * array->descriptor.strides[axis];
        (reach < 0 ? range.low : range.high) += reach;
    }
    return range;
}

struct Guard;
using Shelf = std::multimap<uintptr_t, Guard*>;  // by lowest address

struct Guard {
    PyObject_HEAD
    Range range;  // empty unless it is armed
    int tier;
    Shelf::iterator place;
};

// Ranges are shelved by the bit length of their size, which bounds how far below a query an overlapping one can begin.
class Table {
public:
    bool is_empty() const { return !occupied_; }

    void insert(Guard* guard) {
        const int bits = bits_of(guard->range);
        guard->place = shelves_[bits].emplace(guard->range.low, guard);
        occupied_ |= uint64_t{1} << bits;
    }

    void erase(Guard* guard) {
        const int bits = bits_of(guard->range);
        shelves_[bits].erase(guard->place);
        if (shelves_[bits].empty()) occupied_ &= ~(uint64_t{1} << bits);
    }

    // Stops, and returns true, once `visit` does. It must not run Python.
    template <class Visit>
    bool any_over(Range range, Visit visit) const {
        for (uint64_t left = range.is_empty() ? 0 : occupied_; left; left &= left - 1) {
            const int bits = __builtin_ctzll(left);
            const uintptr_t longest = (uintptr_t{2} << bits) - 1;
            const Shelf& shelf = shelves_[bits];
            auto item = shelf.lower_bound(range.low > longest ? range.low - longest : 0);
            for (; item != shelf.end() && item->first < range.high; ++item) {
                if (item->second->range.overlaps(range) && visit(item->second)) return true;
            }
        }
        return false;
    }

private:
    static int bits_of(Range range) { return 63 - __builtin_clzll(range.high - range.low); }

    Shelf shelves_[64];
    uint64_t occupied_ = 0;
};

// Never destroyed, as guards may outlive static destructors.
Table* const tables = new Table[tier_total];

// A new list.
PyObject* guards_over(int tier, Range range) {
    Owned<> found(PyList_New(0));
    const auto fails = [&](Guard* guard) {
        PyObject* object = &guard->ob_base;
        // One that is being destroyed is still armed while its attributes are released.
        return Py_REFCNT(object) > 0 && PyList_Append(found.get(), object) != 0;
    };
    return found && !tables[tier].any_over(range, fails) ? found.release() : nullptr;
}

// ---- The type ----

void disarm(Guard* guard) {
    if (guard->range.is_empty()) return;
    tables[guard->tier].erase(guard);
    armed_guards -= guard->tier <= contents;
    guard->range = {};
}

PyObject* arm(Guard* guard, PyObject* tier_object, Range range) {
    const long tier = PyLong_AsLong(tier_object);
    if (tier < 0 || tier >= tier_total) return PyErr_Format(PyExc_ValueError, "there is no such tier of guards");
    disarm(guard);
    if (range.is_empty()) Py_RETURN_NONE;
    guard->range = range;
    guard->tier = static_cast<int>(tier);
    try {
        tables[tier].insert(guard);
    } catch (const std::bad_alloc&) {
        guard->range = {};
        return PyErr_NoMemory();
    }
    armed_guards += tier <= contents;
    Py_RETURN_NONE;
}

PyObject* guard_arm(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    Range range;
    if (count == 2 && is_array(arguments[1])) {
        range = range_of(arguments[1]);
    } else if (count == 3) {
        range = {PyLong_AsUnsignedLongLong(arguments[1]), PyLong_AsUnsignedLongLong(arguments[2])};
        if (PyErr_Occurred()) return nullptr;
    } else {
        return PyErr_Format(PyExc_TypeError, "arm takes a tier, and an array or two addresses");
    }
    return arm(reinterpret_cast<Guard*>(self), arguments[0], range);
}

PyObject* guard_disarm(PyObject* self, PyObject*) { return disarm(reinterpret_cast<Guard*>(self)), Py_NewRef(Py_None); }

void guard_dealloc(PyObject* self) {
    disarm(reinterpret_cast<Guard*>(self));
    free_instance(self);
}

PyMethodDef guard_methods[] = {
    {"arm", fastcall(guard_arm), METH_FASTCALL, nullptr},
    {"disarm", guard_disarm, METH_NOARGS, nullptr},
    {},
};

PyType_Slot guard_slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(guard_dealloc)},
    {Py_tp_methods, guard_methods},
    {},
};

PyType_Spec guard_spec{"treadle._native._core.Guard", sizeof(Guard), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                       guard_slots};

// ---- The module's members ----

PyObject* guards_from_python(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    const long tier = count == 2 && is_array(arguments[1]) ? PyLong_AsLong(arguments[0]) : -1;
    if (tier < 0 || tier >= tier_total) return PyErr_Format(PyExc_TypeError, "guards_over takes (tier, array)");
    return guards_over(static_cast<int>(tier), range_of(arguments[1]));
}

PyObject* is_guarded_from_python(PyObject*, PyObject* array) {
    return PyBool_FromLong(armed_guards && is_guarded(array));
}

PyObject* address_range(PyObject*, PyObject* array) {
    if (!check_array(array)) return nullptr;
    const Range range = range_of(array);
    return Py_BuildValue("KK", static_cast<unsigned long long>(range.low), static_cast<unsigned long long>(range.high));
}

// The pairs of positions whose arrays overlap, of which the first is in `written`. Other items are skipped.
PyObject* overlapping_pairs(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 2 || !PyTuple_CheckExact(arguments[0]) || !PyTuple_CheckExact(arguments[1])) {
        return PyErr_Format(PyExc_TypeError, "overlapping_pairs takes two tuples");
    }
    PyObject *arrays = arguments[0], *written = arguments[1];
    const Owned<> pairs(PyList_New(0));
    for (Py_ssize_t k = 0; pairs && k < Py_SIZE(written); ++k) {
        const Py_ssize_t i = PyLong_AsSsize_t(PyTuple_GetItem(written, k));
        PyObject* first = PyTuple_GetItem(arrays, i);
        if (!first) return nullptr;
        if (!is_array(first)) continue;
        const Range range = range_of(first);
        for (Py_ssize_t j = 0; j < Py_SIZE(arrays); ++j) {
            PyObject* second = PyTuple_GetItem(arrays, j);
            if (j == i || !is_array(second) || !range.overlaps(range_of(second))) continue;
            const Owned<> pair(Py_BuildValue("nn", i, j));
            if (!pair || PyList_Append(pairs.get(), pair.get()) != 0) return nullptr;
        }
    }
    return pairs ? PyList_AsTuple(pairs.get()) : nullptr;
}

PyMethodDef functions[] = {
    {"guards_over", fastcall(guards_from_python), METH_FASTCALL, nullptr},
    {"is_guarded", is_guarded_from_python, METH_O, nullptr},
    {"address_range", address_range, METH_O, nullptr},
    {"overlapping_pairs", fastcall(overlapping_pairs), METH_FASTCALL, nullptr},
    {},
};

bool tell_each(PyObject* guards, const char* method) {
    for (Py_ssize_t i = 0; i < PyList_Size(guards); ++i) {
        if (!succeeded(PyObject_CallMethod(PyList_GetItem(guards, i), method, nullptr))) return false;
    }
    return true;
}

}  // namespace

bool is_guarded(PyObject* array) {
    if (!is_array(array)) return true;
    const Range range = range_of(array);
    const auto any = [](Guard*) { return true; };
    return tables[readers].any_over(range, any) || tables[contents].any_over(range, any);
}

bool as_own_write(PyObject* array, bool (*notify)(PyObject*)) {
    if (tables[versions].is_empty()) return notify(array);
    const Owned<> watches(guards_over(versions, range_of(array)));
    return watches && tell_each(watches.get(), "before_own_write") && notify(array) &&
           tell_each(watches.get(), "after_own_write");
}

bool install_guards(PyObject* module) {
    const Owned<> type(PyType_FromSpec(&guard_spec));
    return type && PyModule_AddObjectRef(module, "Guard", type.get()) == 0 &&
           PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace treadle
