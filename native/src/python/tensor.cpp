// Other libraries' tensors as arrays, by the fastest protocol that their type offers.
#include "python/tensor.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "python/ordering.h"
#include "python/streams.h"

namespace treadle {
namespace {

// How long an imported array is in use.
enum class Use { one_call, lasting };

const dlpack::ExchangeAPI* exchange_table_of(PyObject* type) {
    // Producers promise that the table lives as long as the process.
    const Owned<> capsule(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"));
    void* table = capsule ? PyCapsule_GetPointer(capsule.get(), dlpack::ExchangeAPI::capsule_name) : nullptr;
    PyErr_Clear();
    auto* header = static_cast<const dlpack::ExchangeAPIHeader*>(table);
    while (header && header->version.major != dlpack::exported_version.major) header = header->prev_api;
    return reinterpret_cast<const dlpack::ExchangeAPI*>(header);
}

// ---- DLPack ----

bool check_scalar_rank(int rank) {
    if (rank >= 0 && rank <= max_scalar_rank) return true;
    PyErr_Format(PyExc_ValueError, "an array has at most %d dimensions, not %d", max_rank, rank);
    return false;
}

bool read_place(dlpack::Device device, Place* place) {
    const bool is_cuda = device.device_type == dlpack::cuda || device.device_type == dlpack::cuda_managed;
    if (is_cuda && device.device_id >= 0) {
        *place = {device.device_id, false};
        return device_at(device.device_id) != nullptr;
    }
    *place = {TR_CPU, device.device_type == dlpack::cuda_host};
    if (device.device_type == dlpack::cpu || place->pinned) return true;
    PyErr_Format(PyExc_BufferError, "the tensor is not in CPU or CUDA memory: its DLPack device is (%d, %d)",
                 device.device_type, device.device_id);
    return false;
}

bool read_layout(const dlpack::Tensor& tensor, ScalarLayout* layout) {
    if (!read_place(tensor.device, &layout->place)) return false;
    if (tensor.dtype.lanes != 1) {
        PyErr_Format(PyExc_TypeError, "DLPack dtypes of %d lanes are not supported", tensor.dtype.lanes);
        return false;
    }
    if (!check_scalar_rank(tensor.ndim)) return false;
    layout->data = tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr;
    layout->scalar = tensor.dtype;
    layout->rank = tensor.ndim;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
        if (tensor.shape[axis] < 0) {
            PyErr_Format(PyExc_ValueError, "axis %d of the tensor has a negative size", axis);
            return false;
        }
        layout->shape[axis] = tensor.shape[axis];
        if (tensor.strides) layout->strides[axis] = tensor.strides[axis] * (tensor.dtype.bits / 8);
    }
    if (!tensor.strides) layout->set_dense_strides();
    return true;
}

// Describes the tensor in `array`, and leaves its ownership to the caller.
template <class Managed>
bool read_managed(const Managed* managed, const ElementType* element, Array* array) {
    ScalarLayout layout;
    layout.writable = true;
    if constexpr (std::is_same_v<Managed, dlpack::ManagedTensorVersioned>) {
        if (managed->version.major != dlpack::exported_version.major) {
            PyErr_Format(PyExc_BufferError, "DLPack %u.%u is not supported", managed->version.major,
                         managed->version.minor);
            return false;
        }
        layout.writable = !(managed->flags & dlpack::read_only);
    }
    if (!read_layout(managed->dl_tensor, &layout)) return false;
    if (Array* exporter = exporter_of(managed)) {  // it knows more than a capsule can say
        set_base(array, exporter);
        layout.writable = exporter->descriptor.writable;
        layout.place = exporter->place;
    }
    return fold(layout, element, array);
}

template <class Managed>
bool consume(PyObject* capsule, const ElementType* element, Array* array, Managed** slot) {
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::capsule_name));
    // Reading can run Python code, and another thread must not take the capsule meanwhile.
    PyCapsule_SetName(capsule, Managed::used_capsule_name);
    if (!read_managed(managed, element, array)) {
        PyCapsule_SetName(capsule, Managed::capsule_name);
        return false;
    }
    *slot = managed;
    return true;
}

bool import_capsule(PyObject* capsule, const ElementType* element, Array* array) {
    if (PyCapsule_IsValid(capsule, dlpack::ManagedTensorVersioned::capsule_name)) {
        return consume(capsule, element, array, &array->versioned_tensor);
    }
    if (PyCapsule_IsValid(capsule, dlpack::ManagedTensor::capsule_name)) {
        return consume(capsule, element, array, &array->legacy_tensor);
    }
    PyErr_Format(PyExc_ValueError, "expected an unused DLPack capsule (each can be imported once), not %R", capsule);
    return false;
}

// For when something else keeps the memory alive.
void drop_export(Array* array) {
    delete_tensor(std::exchange(array->legacy_tensor, nullptr));
    delete_tensor(std::exchange(array->versioned_tensor, nullptr));
}

bool import_by_method(PyObject* tensor, const TensorType* type, const ElementType* element, Array* array) {
    const Owned<> answer(PyObject_CallFunctionObjArgs(array_services.request_capsule, tensor,
                                                      type->current_stream ? type->current_stream : Py_None, nullptr));
    PyObject *capsule, *stream;
    if (!answer || !PyArg_ParseTuple(answer.get(), "OO", &capsule, &stream)) return false;
    if (!import_capsule(capsule, element, array)) return false;
    if (stream != Py_None) array->ready_on = Py_NewRef(stream);
    // A kernel's writes to a copy would be lost.
    if (array->versioned_tensor && array->versioned_tensor->flags & dlpack::is_copied) array->descriptor.writable = 0;
    return true;
}

// The table skips the producer's own checks, and its errors come with C++ backtraces.
void shorten_exchange_error(PyObject* tensor) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    const Owned<> owned[] = {Owned<>(type), Owned<>(value), Owned<>(traceback)};
    const Owned<> message(PyObject_Str(value ? value : Py_None));
    const Owned<> parts(message ? PyObject_CallMethod(message.get(), "partition", "s", "\n") : nullptr);
    if (!parts) return;
    PyErr_Format(PyExc_BufferError, "%R refuses to share this tensor's memory: %U", Py_TYPE(tensor),
                 PyTuple_GetItem(parts.get(), 0));
}

bool import_by_table(const dlpack::ExchangeAPI* table, PyObject* tensor, const ElementType* element, Array* array) {
    dlpack::ManagedTensorVersioned* managed = nullptr;
    if (table->managed_tensor_from_py_object_no_sync(tensor, &managed) != 0) {
        shorten_exchange_error(tensor);
        return false;
    }
    array->versioned_tensor = managed;
    return read_managed(managed, element, array);
}

// ---- The buffer protocol and the array interface ----

// False for anything but one number in the host's byte order.
bool read_format(const Py_buffer& buffer, dlpack::DataType* scalar) {
    const char* format = buffer.format ? buffer.format : "B";
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) ++format;
    if (!format[0] || format[1]) return false;
    *scalar = {0, static_cast<uint8_t>(buffer.itemsize * 8), 1};
    if (std::strchr("efd", *format)) {
        scalar->code = dlpack::floating;
    } else if (std::strchr("bhilqn", *format)) {
        scalar->code = dlpack::signed_int;
    } else if (std::strchr("BHILQN", *format)) {
        scalar->code = dlpack::unsigned_int;
    } else {
        scalar->code = dlpack::boolean;
        return *format == '?';
    }
    return true;
}

// False, with no exception, if the memory has to be reached in another way.
bool acquire_buffer(PyObject* tensor, Py_buffer* buffer, ScalarLayout* layout) {
    if (PyObject_GetBuffer(tensor, buffer, PyBUF_RECORDS_RO) != 0) {
        PyErr_Clear();
        buffer->obj = nullptr;
        return false;
    }
    if (buffer->ndim > max_scalar_rank || !read_format(*buffer, &layout->scalar)) {
        PyBuffer_Release(buffer);
        return false;
    }
    layout->data = static_cast<char*>(buffer->buf);
    layout->rank = buffer->ndim;
    layout->writable = !buffer->readonly;
    std::copy_n(buffer->shape, buffer->ndim, layout->shape);
    if (buffer->strides) {
        std::copy_n(buffer->strides, buffer->ndim, layout->strides);
    } else {
        layout->set_dense_strides();
    }
    return true;
}

bool import_array(Array* source, const ElementType* element, Array* array) {
    set_base(array, source);
    if (element == source->element) {
        array->element = element;
        array->rank = source->rank;
        array->descriptor = source->descriptor;
        array->descriptor.grad = nullptr;
        return true;
    }
    ScalarLayout layout;
    return unfold(source, &layout) && fold(layout, element, array);
}

bool import_by_interface(PyObject* tensor, const ElementType* element, Array* array) {
    const Owned<> source(PyObject_CallFunctionObjArgs(array_services.import_interface, tensor,
                                                      element ? element->dtype : Py_None, nullptr));
    return source && import_array(array_of(source.get()), element, array);
}

// ---- Choosing a route ----

bool import_memory(PyObject* tensor, const TensorType* type, const ElementType* element, Array* array) {
    if (type->exchange) return import_by_table(type->exchange, tensor, element, array);
    if (type->has_buffer) {
        ScalarLayout layout;
        if (acquire_buffer(tensor, &array->buffer, &layout)) return fold(layout, element, array);
        // NumPy's bfloat16 and structured arrays have neither a buffer format nor a DLPack dtype.
        if (PyObject_HasAttrString(tensor, "__array_interface__")) return import_by_interface(tensor, element, array);
    }
    if (PyObject_HasAttrString(tensor, "__dlpack__")) return import_by_method(tensor, type, element, array);
    return import_by_interface(tensor, element, array);
}

Owned<Array> import(PyObject* tensor, const ElementType* element, Use use);

bool import_stand_in(PyObject* stand_in, const ElementType* element, Use use, Array* array) {
    if (Py_EnterRecursiveCall(" while a plugin prepared a tensor")) return false;
    const Owned<Array> source = import(stand_in, element, use);
    Py_LeaveRecursiveCall();
    return source && import_array(source.get(), source->element, array);
}

bool retain_source(Array* array) {
    if (!array->source_type || !array->source_type->retain || array->is_retained) return true;
    Owned<> owner = call(array->source_type->retain, array->source);
    if (!owner) return false;
    if (std::exchange(array->is_retained, true) || owner.get() == Py_None) return true;  // another thread may have won
    array->owner = owner.release();
    // The export is now redundant, and its reference to the tensor would hide a cycle from the garbage collector.
    if (array->source_type->exchange) drop_export(array);
    return true;
}

bool import_foreign(PyObject* tensor, const ElementType* element, Use use, Array* array) {
    const TensorType* type = tensor_type_of(tensor);
    if (!type) return false;
    const Owned<> prepared = type->prepare ? call(type->prepare, tensor) : Owned<>(Py_NewRef(tensor));
    if (!prepared) return false;
    const bool imported = Py_TYPE(prepared.get()) == Py_TYPE(tensor)
                              ? import_memory(prepared.get(), type, element, array)
                              : import_stand_in(prepared.get(), element, use, array);
    if (!imported) return false;
    if (type->read_only) array->descriptor.writable = 0;
    array->source = Py_NewRef(tensor);
    array->source_type = type;
    if (use == Use::one_call) return true;
    if (type->check_conversion && !call(type->check_conversion, tensor)) return false;
    // From here on the array is like any other on the current stream, whatever the library does next.
    Py_CLEAR(array->ready_on);
    if (!retain_source(array)) return false;
    if (array->place.is_host()) return true;
    PyObject* const object = object_of(array);
    const Owned<> stream(current_stream(array->place.ordinal));
    return stream && wait_for_partners(stream.get(), &object, 1);
}

Owned<Array> import(PyObject* tensor, const ElementType* element, Use use) {
    Owned<Array> array = new_array();
    if (!array) return nullptr;
    bool imported;
    if (is_array(tensor)) {
        imported = import_array(array_of(tensor), element, array.get());
    } else if (PyCapsule_CheckExact(tensor) && use == Use::lasting) {
        imported = import_capsule(tensor, element, array.get());
        if (imported && array->base) drop_export(array.get());  // it is our own, and round trips must not pile up
    } else {
        imported = import_foreign(tensor, element, use, array.get());
    }
    return imported ? std::move(array) : nullptr;
}

bool are_interchangeable(const ElementType* a, const ElementType* b) {
    const auto is_id = [](const ElementType* type) {
        return type->rank == 0 && (type->is_handle || (type->scalar.code == dlpack::unsigned_int && type->size == 8));
    };
    return a == b || (is_id(a) && is_id(b));
}

// Whether `array` holds the scalars of vectors or matrices of type `element`, along its trailing axes.
bool could_fold(const Array* array, const ElementType* element) {
    const ElementType* given = array->element;
    if (given->rank != 0 || element->rank == 0 || array->rank < element->rank) return false;
    return given->scalar.code == element->scalar.code && given->scalar.bits == element->scalar.bits &&
           std::equal(element->shape, element->shape + element->rank,
                      array->descriptor.shape + array->rank - element->rank);
}

}  // namespace

const TensorType* tensor_type_of(PyObject* tensor) {
    static std::unordered_map<PyObject*, TensorType> known;
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    if (const auto found = known.find(type); found != known.end()) return &found->second;

    Owned<> fields = call(array_services.describe_tensor_type, type);
    int read_only;
    PyObject *prepare, *check, *keep, *on_write, *stream, *for_python;
    if (!fields || !PyArg_ParseTuple(fields.get(), "pOOOOOOOOO", &read_only, &prepare, &check, &keep, &on_write,
                                     &stream, &for_python, &for_python, &for_python, &for_python)) {
        return nullptr;
    }
    const auto optional = [](PyObject* function) { return function == Py_None ? nullptr : Py_NewRef(function); };
    const TensorType described{exchange_table_of(type), PyObject_CheckBuffer(tensor) != 0,
                               read_only != 0,          optional(prepare),
                               optional(check),         optional(keep),
                               optional(on_write),      optional(stream)};
    return &known.emplace(Py_NewRef(type), described).first->second;
}

PyObject* as_array(PyObject* value, const ElementType* element, int ndim, bool written) {
    Owned<Array> array;
    if (is_array(value)) {
        array.reset(array_of(Py_NewRef(value)));
    } else if (Py_TYPE(value) == array_services.descriptor_class) {
        const Owned<> described(PyObject_GetAttrString(value, "array"));
        return described ? as_array(described.get(), element, ndim, written) : nullptr;
    } else if (!(array = import(value, element, Use::one_call))) {
        return nullptr;
    } else if (ndim == 0 && array->element->rank > 0 && array->rank == 1 && array->descriptor.shape[0] == 1) {
        array->rank = 0;  // `fold` made the lone vector or matrix an array of one
        array->descriptor.shape[0] = array->descriptor.strides[0] = 0;
    }

    if (element && !are_interchangeable(array->element, element)) {
        const char* remedy = could_fold(array.get(), element) ? "; its `view` method folds the trailing axes" : "";
        return PyErr_Format(PyExc_TypeError, "expected an array of %U, not one of %U%s", element->name,
                            array->element->name, remedy);
    }
    if (ndim >= 0 && array->rank != ndim) {
        return PyErr_Format(PyExc_TypeError, "expected a %d-dimensional array of %U, not a %d-dimensional one", ndim,
                            array->element->name, array->rank);
    }
    if (written && !array->descriptor.writable) {
        return PyErr_Format(PyExc_ValueError, "it would be written, but its memory is read-only; pass a copy");
    }
    return object_of(array.release());
}

bool retain(PyObject* view) {
    for (Array* array = array_of(view); array; array = array->base) {
        if (!retain_source(array)) return false;
    }
    return true;
}

PyObject* import_tensor(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "import_tensor takes (tensor, dtype)");
    const ElementType* element = nullptr;
    if (arguments[1] != Py_None && !(element = element_type(arguments[1]))) return nullptr;
    return reinterpret_cast<PyObject*>(import(arguments[0], element, Use::lasting).release());
}

PyObject* try_from_dlpack(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
    if (keywords || count < 1 || count > 2) return nullptr;
    PyObject* const both[] = {arguments[0], count == 2 ? arguments[1] : Py_None};
    return import_tensor(nullptr, both, 2);
}

}  // namespace treadle
