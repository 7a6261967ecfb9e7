// The native base class of `treadle.array`. The Python half validates shapes and strides before it calls in.
#include "python/array.h"

#include <algorithm>
#include <unordered_map>

#include "python/fast_path.h"
#include "python/install.h"
#include "python/ordering.h"
#include "python/partners.h"
#include "python/streams.h"
#include "python/tensor.h"
#include "python/work.h"

namespace treadle {

ArrayServices array_services;
PyTypeObject* array_base_class;

Owned<Array> new_array(PyTypeObject* type) {
    Owned<Array> array(array_of(PyType_GenericAlloc(type, 0)));
    if (!array) return nullptr;
    array->descriptor.present = 1;
    array->place = {};
    return array;
}

void set_base(Array* view, Array* base) {
    // A plain view adds nothing to its base, and skipping it keeps chains of views short.
    const bool is_plain = base->base && !base->source && !base->legacy_tensor && !base->versioned_tensor;
    view->base = is_plain ? base->base : base;
    Py_INCREF(object_of(view->base));
    view->place = base->place;
}

int64_t size_of(const Array* array) {
    int64_t size = 1;
    for (int axis = 0; axis < array->rank; ++axis) size *= array->descriptor.shape[axis];
    return size;
}

tr_array contiguous_like(const Array* array) {
    tr_array result = array->descriptor;
    int64_t stride = array->element->size;
    for (int axis = array->rank - 1; axis >= 0; --axis) {
        result.strides[axis] = stride;
        stride *= result.shape[axis];
    }
    result.data = result.grad = nullptr;
    return result;
}

bool is_contiguous(const Array* array) {
    const tr_array &own = array->descriptor, wanted = contiguous_like(array);
    for (int axis = 0; axis < array->rank; ++axis) {
        if (own.shape[axis] > 1 && own.strides[axis] != wanted.strides[axis]) return size_of(array) == 0;
    }
    return true;
}

bool is_idle(PyObject* array) { return !streams_in_use && ordinal_of(array) == TR_CPU; }

PyObject* device_at(int ordinal) {
    static std::unordered_map<int, PyObject*> known;
    if (const auto found = known.find(ordinal); found != known.end()) return found->second;
    PyObject* device = PyObject_CallFunction(array_services.device_at, "i", ordinal);
    return device ? known[ordinal] = device : nullptr;
}

namespace {

// ---- Making and destroying ----

Owned<Array> new_array_with_layout(PyObject* type, PyObject* dtype, PyObject* shape, PyObject* strides) {
    const ElementType* element = element_type(dtype);
    if (!element) return nullptr;
    const Py_ssize_t rank = PyTuple_Size(shape);
    if (rank > max_rank) {
        PyErr_Format(PyExc_ValueError, "an array has at most %d dimensions, not %zd", max_rank, rank);
        return nullptr;
    }
    Owned<Array> array = new_array(reinterpret_cast<PyTypeObject*>(type));
    if (!array) return nullptr;
    array->element = element;
    array->rank = static_cast<int>(rank);
    for (int axis = 0; axis < rank; ++axis) {
        PyObject* stride = PyTuple_GetItem(strides, axis);
        if (!stride) return nullptr;
        array->descriptor.shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
        array->descriptor.strides[axis] = PyLong_AsLongLong(stride);
        if (PyErr_Occurred()) return nullptr;
    }
    return array;
}

// Returns the memory. Only plain host memory is ever zeroed here.
void* allocate_memory(Array* array, size_t bytes, bool zeroed) {
    if (!array->place.is_host()) {
        const Owned<> stream(current_stream(array->place.ordinal));
        if (!stream || !(array->cuda_block = allocate_block(stream.get(), std::max<size_t>(bytes, 1)))) return nullptr;
    } else if (array->place.pinned) {
        if (!check(tr_block_allocate_pinned(std::max<size_t>(bytes, 1), &array->cuda_block))) return nullptr;
    } else {
        if (!(array->block = tr_allocate(bytes, zeroed))) {
            const Owned<> shape(tuple_of(array->descriptor.shape, array->rank));
            PyErr_Format(PyExc_MemoryError, "cannot allocate %zu bytes for an array of shape %R", bytes, shape.get());
        }
        return array->block;
    }
    return tr_block_data(array->cuda_block);
}

PyObject* allocate(PyObject* type, PyObject* arguments) {
    PyObject *dtype, *shape, *strides;
    Py_ssize_t bytes, offset;
    int zeroed, ordinal, pinned;
    if (!PyArg_ParseTuple(arguments, "OO!O!nnpip", &dtype, &PyTuple_Type, &shape, &PyTuple_Type, &strides, &bytes,
                          &offset, &zeroed, &ordinal, &pinned)) {
        return nullptr;
    }
    release_deleted_exports();
    if (streams_in_use) release_finished();
    Owned<Array> array = new_array_with_layout(type, dtype, shape, strides);
    if (!array) return nullptr;
    array->place = {ordinal, pinned != 0};
    void* memory = allocate_memory(array.get(), bytes, zeroed);
    if (!memory) return nullptr;
    array->descriptor.data = static_cast<char*>(memory) + offset;
    array->descriptor.writable = 1;
    return check_alignment(array.get()) ? object_of(array.release()) : nullptr;
}

// Without an ordinal, the memory is where its owner is.
PyObject* alias(PyObject* type, PyObject* arguments) {
    PyObject *dtype, *shape, *strides, *owner;
    unsigned long long address;
    int writable, ordinal = TR_CPU, pinned = 0;
    if (!PyArg_ParseTuple(arguments, "OO!O!KOp|ip", &dtype, &PyTuple_Type, &shape, &PyTuple_Type, &strides, &address,
                          &owner, &writable, &ordinal, &pinned)) {
        return nullptr;
    }
    Owned<Array> array = new_array_with_layout(type, dtype, shape, strides);
    if (!array) return nullptr;
    array->descriptor.data = reinterpret_cast<void*>(address);
    array->descriptor.writable = writable;
    if (is_array(owner)) {
        set_base(array.get(), array_of(owner));
    } else {
        array->owner = Py_NewRef(owner);
    }
    if (PyTuple_Size(arguments) > 6) array->place = {ordinal, pinned != 0};
    return check_alignment(array.get()) ? object_of(array.release()) : nullptr;
}

// The next two are for tapes, which need them at each launch that overwrites something.

// The view of a box that lies inside the array, given as (start, shape), without a gradient.
PyObject* part(PyObject* self, PyObject* box) {
    PyObject *start, *shape;
    if (!PyArg_ParseTuple(box, "O!O!", &PyTuple_Type, &start, &PyTuple_Type, &shape)) return nullptr;
    Array* whole = array_of(self);
    Owned<Array> view = new_array();
    if (!view) return nullptr;
    view->element = whole->element;
    view->rank = whole->rank;
    view->descriptor = whole->descriptor;
    view->descriptor.grad = nullptr;
    for (int axis = 0; axis < whole->rank; ++axis) {
        PyObject *first = PyTuple_GetItem(start, axis), *size = PyTuple_GetItem(shape, axis);
        if (!first || !size) return nullptr;
        const int64_t offset = PyLong_AsLongLong(first) * whole->descriptor.strides[axis];
        view->descriptor.data = static_cast<char*>(view->descriptor.data) + offset;
        view->descriptor.shape[axis] = PyLong_AsLongLong(size);
        if (PyErr_Occurred()) return nullptr;
    }
    set_base(view.get(), whole);
    return object_of(view.release());
}

// A contiguous copy of host memory, made at once.
PyObject* duplicate(PyObject* self, PyObject*) {
    const Array* source = array_of(self);
    Owned<Array> copy = new_array();
    if (!copy) return nullptr;
    copy->element = source->element;
    copy->rank = source->rank;
    copy->descriptor = contiguous_like(source);
    if (!(copy->descriptor.data = allocate_memory(copy.get(), bytes_of(source), false))) return nullptr;
    copy->descriptor.writable = 1;
    return succeeded(copy_from(object_of(copy.get()), &self, 1)) ? object_of(copy.release()) : nullptr;
}

int traverse(PyObject* self, visitproc visit, void* arg) {
    const Array* array = array_of(self);
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(array->grad);
    Py_VISIT(array->base);
    Py_VISIT(array->owner);
    Py_VISIT(array->source);
    Py_VISIT(array->ready_on);
    Py_VISIT(array->watchers);
    return 0;
}

// Owners are left alone, so that the memory is valid to the end. A cycle through one has another link to cut.
int clear(PyObject* self) {
    array_of(self)->descriptor.grad = nullptr;
    Py_CLEAR(array_of(self)->grad);
    return 0;
}

void deallocate(PyObject* self) {
    Array* array = array_of(self);
    PyObject_GC_UnTrack(self);
    clear(self);
    tr_free(array->block);
    if (array->cuda_block) tr_block_free(array->cuda_block, array->is_shared);
    delete_tensor(array->legacy_tensor);
    delete_tensor(array->versioned_tensor);
    if (array->buffer.obj) PyBuffer_Release(&array->buffer);
    Py_CLEAR(array->base);
    Py_CLEAR(array->owner);
    Py_CLEAR(array->source);
    Py_CLEAR(array->ready_on);
    Py_CLEAR(array->watchers);
    delete array->watcher_types;
    free_instance(self);
}

PyObject* after_write(PyObject* self, PyObject*) { return none_if(notify_written(self)); }
PyObject* retain_from_python(PyObject* self, PyObject*) { return none_if(retain(self)); }

// ---- Attributes ----

PyObject* descriptor_bytes(PyObject* self, PyObject*) {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&array_of(self)->descriptor), sizeof(tr_array));
}

PyObject* get_dtype(PyObject* self, void*) { return Py_NewRef(array_of(self)->element->dtype); }
PyObject* get_ndim(PyObject* self, void*) { return PyLong_FromLong(array_of(self)->rank); }
PyObject* get_shape(PyObject* self, void*) { return tuple_of(descriptor_of(self).shape, array_of(self)->rank); }
PyObject* get_strides(PyObject* self, void*) { return tuple_of(descriptor_of(self).strides, array_of(self)->rank); }
PyObject* get_size(PyObject* self, void*) { return PyLong_FromLongLong(size_of(array_of(self))); }
PyObject* get_address(PyObject* self, void*) { return PyLong_FromVoidPtr(descriptor_of(self).data); }
PyObject* get_writable(PyObject* self, void*) { return PyBool_FromLong(descriptor_of(self).writable); }
PyObject* get_device(PyObject* self, void*) { return Py_XNewRef(device_at(ordinal_of(self))); }
PyObject* get_pinned(PyObject* self, void*) { return PyBool_FromLong(array_of(self)->place.pinned); }
PyObject* get_is_idle(PyObject* self, void*) { return PyBool_FromLong(is_idle(self)); }
PyObject* get_was_queued(PyObject* self, void*) { return PyBool_FromLong(root_of(array_of(self))->was_queued); }
PyObject* get_is_contiguous(PyObject* self, void*) { return PyBool_FromLong(is_contiguous(array_of(self))); }
PyObject* get_root(PyObject* self, void*) { return Py_NewRef(object_of(root_of(array_of(self)))); }

PyObject* get_ptr(PyObject* self, void*) {
    return size_of(array_of(self)) > 0 ? get_address(self, nullptr) : Py_NewRef(Py_None);
}

PyObject* get_grad(PyObject* self, void*) {
    return Py_NewRef(array_of(self)->grad ? object_of(array_of(self)->grad) : Py_None);
}

int set_grad(PyObject* self, PyObject* grad, void*) {
    if (!grad || (grad != Py_None && !is_array(grad))) {
        PyErr_SetString(PyExc_TypeError, "a gradient is an array or None");
        return -1;
    }
    Array* array = array_of(self);
    const Owned<Array> previous(array->grad);
    array->grad = grad == Py_None ? nullptr : array_of(Py_NewRef(grad));
    array->descriptor.grad = array->grad ? array->grad->descriptor.data : nullptr;
    return 0;
}

// ---- The module's members ----

PyObject* configure_arrays(PyObject*, PyObject* arguments) {
    ArrayServices& services = array_services;
    if (!PyArg_ParseTuple(arguments, "O!O!OOOOOO", &PyType_Type, &services.array_class, &PyType_Type,
                          &services.descriptor_class, &services.device_at, &services.describe_dtype,
                          &services.dtype_of_scalar, &services.describe_tensor_type, &services.request_capsule,
                          &services.import_interface)) {
        return nullptr;
    }
    Py_INCREF(arguments);  // the services are borrowed from it for good
    Py_RETURN_NONE;
}

PyObject* as_array_from_python(PyObject*, PyObject* arguments) {
    PyObject *value, *dtype;
    int ndim, written;
    if (!PyArg_ParseTuple(arguments, "OOip", &value, &dtype, &ndim, &written)) return nullptr;
    const ElementType* element = nullptr;
    if (dtype != Py_None && !(element = element_type(dtype))) return nullptr;
    return as_array(value, element, ndim, written);
}

PyMethodDef functions[] = {
    {"configure_arrays", configure_arrays, METH_VARARGS, nullptr},
    {"as_array", as_array_from_python, METH_VARARGS, nullptr},
    {"import_tensor", fastcall(import_tensor), METH_FASTCALL, nullptr},
    {"fast_from_dlpack", FastPath<try_from_dlpack>::make, METH_VARARGS, nullptr},
    {"fast_to_dlpack", FastPath<try_to_dlpack>::make, METH_VARARGS, nullptr},
    {"export_dlpack", fastcall(export_dlpack), METH_FASTCALL, nullptr},
    {},
};

PyMethodDef methods[] = {
    {"_allocate", allocate, METH_VARARGS | METH_CLASS, nullptr},
    {"_alias", alias, METH_VARARGS | METH_CLASS, nullptr},
    {"_part", part, METH_O, nullptr},
    {"_duplicate", duplicate, METH_NOARGS, nullptr},
    {"_copy_from", fastcall(copy_from), METH_FASTCALL, nullptr},
    {"_fill", fastcall(fill), METH_FASTCALL, nullptr},
    {"_lend", lend, METH_VARARGS, nullptr},
    {"_wait_for_partners", order_after_partners, METH_O, nullptr},
    {"_hold_back_partners", order_before_partners, METH_O, nullptr},
    {"_retain", retain_from_python, METH_NOARGS, nullptr},
    {"_watch", fastcall(watch), METH_FASTCALL, nullptr},
    {"_notify_written", after_write, METH_NOARGS, nullptr},
    {"__treadle_descriptor__", descriptor_bytes, METH_NOARGS, nullptr},
    {},
};

PyGetSetDef attributes[] = {
    {"dtype", get_dtype, nullptr, "The type of the elements.", nullptr},
    {"ndim", get_ndim, nullptr, "The number of dimensions, not counting those of a vector or matrix dtype.", nullptr},
    {"shape", get_shape, nullptr, "The number of elements along each axis.", nullptr},
    {"strides", get_strides, nullptr, "The step in bytes along each axis.", nullptr},
    {"size", get_size, nullptr, "The number of elements.", nullptr},
    {"ptr", get_ptr, nullptr, "The address of the first element, or None if there are no elements.", nullptr},
    {"device", get_device, nullptr, "The device that holds the memory.", nullptr},
    {"pinned", get_pinned, nullptr, "Whether this is host memory that CUDA can copy asynchronously.", nullptr},
    {"writable", get_writable, nullptr, "False if Treadle refuses to write to the memory.", nullptr},
    {"is_contiguous", get_is_contiguous, nullptr, "Whether the elements are in row-major order without gaps.", nullptr},
    {"_address", get_address, nullptr, nullptr, nullptr},
    {"_is_idle", get_is_idle, nullptr, "True if this is host memory and nothing has ever been queued.", nullptr},
    {"_was_queued", get_was_queued, nullptr, nullptr, nullptr},
    {"_root", get_root, nullptr, nullptr, nullptr},
    {"_grad", get_grad, set_grad, nullptr, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
    {Py_tp_clear, reinterpret_cast<void*>(clear)},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {},
};

PyType_Spec specification{
    "treadle._native._core.ArrayBase", sizeof(Array), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

}  // namespace

bool install_arrays(PyObject* module) {
    array_base_class = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&specification));
    if (!array_base_class || PyModule_AddType(module, array_base_class) < 0) return false;
    return PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace treadle
