#include "python/partners.h"

#include <algorithm>

#include "python/guards.h"
#include "python/install.h"
#include "python/tensor.h"

namespace treadle {
namespace {

// ---- Watchers ----

constexpr Py_ssize_t fewest_swept = 8;

// The tensor to tell of a write, for an item of `watchers`. None once the item has expired. Null on failure.
Owned<> watching_tensor(PyObject* watcher) {
    Owned<> referent(PyObject_CallNoArgs(PyTuple_GetItem(watcher, 0)));
    PyObject* kept = PyTuple_GetItem(watcher, 1);
    if (!referent || referent.get() == Py_None || kept == Py_None) return referent;
    return Owned<>(Py_NewRef(kept));
}

// The list is swept again when it has doubled, so a new watcher costs the same however many others live.
bool drop_dead_watchers(Array* root) {
    const Owned<> kept(PyList_New(0));
    if (!kept) return false;
    for (Py_ssize_t i = 0; i < PyList_Size(root->watchers); ++i) {
        PyObject* watcher = PyList_GetItem(root->watchers, i);
        const Owned<> tensor = watching_tensor(watcher);
        if (!tensor || (tensor.get() != Py_None && PyList_Append(kept.get(), watcher) != 0)) return false;
    }
    root->watchers_after_sweep = PyList_Size(kept.get());
    // In one step, since releasing a tensor may let another thread in.
    return PyList_SetSlice(root->watchers, 0, PyList_Size(root->watchers), kept.get()) == 0;
}

bool add_watcher_type(Array* root, PyObject* tensor) {
    const TensorType* type = tensor_type_of(tensor);
    if (!type) return false;
    auto*& types = root->watcher_types;
    if (!types) types = new std::vector<const TensorType*>;
    if (std::find(types->begin(), types->end(), type) == types->end()) types->push_back(type);
    return true;
}

bool notify_watchers(PyObject* watchers) {
    for (Py_ssize_t i = 0; i < PyList_Size(watchers); ++i) {
        const Owned<> tensor = watching_tensor(PyList_GetItem(watchers, i));
        if (tensor.get() == Py_None) continue;
        const TensorType* type = tensor ? tensor_type_of(tensor.get()) : nullptr;
        if (!type || (type->on_write && !call(type->on_write, tensor.get()))) return false;
    }
    return true;
}

bool notify_partners(PyObject* written) {
    for (Array* array = array_of(written); array; array = array->base) {
        PyObject* on_write = array->source_type ? array->source_type->on_write : nullptr;
        if (on_write && !call(on_write, array->source)) return false;
        if (array->watchers && !notify_watchers(array->watchers)) return false;
    }
    return true;
}

// ---- The module's members ----

PyObject* partners_of(PyObject*, PyObject* object) {
    Owned<> found(check_array(object) ? PyList_New(0) : nullptr);
    for (Array* array = array_of(object); found && array; array = array->base) {
        if (array->source && PyList_Append(found.get(), array->source) != 0) return nullptr;
        for (Py_ssize_t i = 0; array->watchers && i < PyList_Size(array->watchers); ++i) {
            const Owned<> tensor = watching_tensor(PyList_GetItem(array->watchers, i));
            if (!tensor || (tensor.get() != Py_None && PyList_Append(found.get(), tensor.get()) != 0)) return nullptr;
        }
    }
    return found.release();
}

// Whether anything but Treadle may write to the array's memory.
PyObject* is_exposed(PyObject*, PyObject* array) {
    if (!check_array(array)) return nullptr;
    const Array* root = root_of(array_of(array));
    return PyBool_FromLong(root->is_exposed || root->is_shared || (!root->block && !root->cuda_block));
}

PyObject* is_exported(PyObject*, PyObject* array) {
    if (!check_array(array)) return nullptr;
    release_deleted_exports();
    return PyBool_FromLong(root_of(array_of(array))->exports > 0);
}

PyObject* source_of(PyObject*, PyObject* array) {
    if (!check_array(array)) return nullptr;
    return Py_NewRef(array_of(array)->source ? array_of(array)->source : Py_None);
}

PyMethodDef functions[] = {
    {"is_exposed", is_exposed, METH_O, nullptr},
    {"is_exported", is_exported, METH_O, nullptr},
    {"partners_of", partners_of, METH_O, nullptr},
    {"source_of", source_of, METH_O, nullptr},
    {},
};

}  // namespace

bool notify_written(PyObject* written) {
    if (!is_array(written)) return succeeded(PyObject_CallMethod(written, "_notify_written", nullptr));
    for (const Array* array = array_of(written); array; array = array->base) {
        if (array->source || array->watchers) return as_own_write(written, notify_partners);
    }
    return true;
}

PyObject* watch(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "_watch takes (tensor, lifetime)");
    PyObject *tensor = arguments[0], *lifetime = arguments[1];
    Array* root = root_of(array_of(self));
    if (!root->place.is_host() && !add_watcher_type(root, tensor)) return nullptr;
    const bool is_weak = lifetime == Py_None;
    const Owned<> reference(PyWeakref_NewRef(is_weak ? tensor : lifetime, nullptr));
    const Owned<> watcher(reference ? PyTuple_Pack(2, reference.get(), is_weak ? Py_None : tensor) : nullptr);
    if (!watcher || (!root->watchers && !(root->watchers = PyList_New(0)))) return nullptr;
    const bool needs_sweep = PyList_Size(root->watchers) >= std::max(fewest_swept, 2 * root->watchers_after_sweep);
    return none_if((!needs_sweep || drop_dead_watchers(root)) && PyList_Append(root->watchers, watcher.get()) == 0);
}

bool install_partners(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace treadle
