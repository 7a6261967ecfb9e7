// The native half of `treadle.array`, shared by the files that make, import and export arrays. All needs the GIL.
#pragma once

#include <Python.h>

#include <vector>

#include "python/dlpack.h"
#include "python/support.h"
#include "treadle.h"

namespace treadle {

constexpr int max_rank = 4;
constexpr int max_element_rank = 2;
constexpr int max_scalar_rank = max_rank + max_element_rank;

// The memory layout of a dtype. It lives as long as the process, so callers may keep the pointer.
struct ElementType {
    PyObject* dtype;
    PyObject* name;
    int64_t size;
    int64_t alignment;
    dlpack::DataType scalar;  // zero bits for a struct; int64 for a handle
    int rank;
    int64_t shape[max_element_rank];
    bool is_handle;

    bool is_struct() const { return scalar.bits == 0; }
};

// Where memory is.
struct Place {
    int ordinal = TR_CPU;
    bool pinned = false;

    bool is_host() const { return ordinal == TR_CPU; }
};

// What is worked out once for each of other libraries' tensor types. The callables may be null.
struct TensorType {
    const dlpack::ExchangeAPI* exchange;
    bool has_buffer;
    bool read_only;
    PyObject* prepare;
    PyObject* check_conversion;
    PyObject* retain;
    PyObject* on_write;
    PyObject* current_stream;  // (tensor, device) -> the handle of the library's stream, or None
};

// The layout never changes once an array is made, and its memory stays owned, so a kernel can use it without the GIL.
struct Array {
    PyObject ob_base;
    tr_array descriptor;
    const ElementType* element;
    int rank;
    Place place;
    Array* grad;

    // Any of these may keep the memory alive.
    Array* base;
    PyObject* owner;
    void* block;
    tr_block* cuda_block;  // device or pinned memory
    bool is_shared;        // other libraries may have queued work on `cuda_block`
    bool is_exposed;       // this root has been exported, or viewed by NumPy
    size_t exports;        // of this root through DLPack, that are still in use
    bool was_queued;       // a CPU queue or capture has had work on this root's memory
    dlpack::ManagedTensor* legacy_tensor;
    dlpack::ManagedTensorVersioned* versioned_tensor;
    Py_buffer buffer;

    // The other libraries that use the memory, here and in each base. They are told of writes, and their streams are
    // ordered with ours.
    PyObject* source;  // the tensor that this array came from
    const TensorType* source_type;
    bool is_retained;    // the library has been asked to keep the memory of `source` in place
    PyObject* ready_on;  // the Stream that a source without streams of its own was asked to be ready on, or null
    PyObject* watchers;  // in the last base: a list of (weak reference, tensor or None), or null
    Py_ssize_t watchers_after_sweep;
    std::vector<const TensorType*>* watcher_types;  // of all that there have been, or null
};

// Memory as scalars, the way that other libraries see it.
struct ScalarLayout {
    char* data;
    dlpack::DataType scalar;
    int rank;
    int64_t shape[max_scalar_rank];
    int64_t strides[max_scalar_rank];  // in bytes
    bool writable;
    Place place;

    bool is_empty() const;
    // True if the axes from `first` on are row-major without gaps.
    bool is_dense_from(int first) const;
    void set_dense_strides();
};

// What the Python half provides, through `configure_arrays`.
struct ArrayServices {
    PyTypeObject* array_class;
    PyTypeObject* descriptor_class;  // its instances have an `array`
    PyObject* device_at;             // ordinal -> Device
    PyObject* describe_dtype;        // dtype -> the fields of an ElementType
    PyObject* dtype_of_scalar;       // (DLPack code, bits) -> dtype
    PyObject* describe_tensor_type;  // type -> TensorRules
    PyObject* request_capsule;       // (tensor, current_stream) -> (capsule, the Stream that it is ready on or None)
    PyObject* import_interface;      // (object with an array interface, dtype or None) -> array
};

extern ArrayServices array_services;
extern PyTypeObject* array_base_class;

inline PyObject* object_of(Array* array) { return &array->ob_base; }
inline Array* array_of(PyObject* object) { return reinterpret_cast<Array*>(object); }

inline bool is_array(PyObject* object) {
    return Py_TYPE(object) == array_services.array_class || PyObject_TypeCheck(object, array_base_class);
}

// `is_array`, which raises TypeError for anything else.
inline bool check_array(PyObject* object) {
    if (!is_array(object)) PyErr_SetString(PyExc_TypeError, "expected a Treadle array");
    return is_array(object);
}

inline Array* root_of(Array* array) {
    while (array->base) array = array->base;
    return array;
}

// The kernel's view of an array. The memory stays valid, GIL or not, while the array lives.
inline const tr_array& descriptor_of(PyObject* array) { return array_of(array)->descriptor; }

// The CUDA device that holds the memory, or TR_CPU.
inline int ordinal_of(PyObject* array) { return array_of(array)->place.ordinal; }

// The device memory that we allocated for this array or its base. Null for the host's, and for other libraries'.
inline tr_block* device_block_of(PyObject* array) {
    const Array* root = root_of(array_of(array));
    return root->place.is_host() ? nullptr : root->cuda_block;
}

template <class Managed>
void delete_tensor(Managed* tensor) {
    if (!tensor || !tensor->deleter) return;
    PyObject *type, *value, *traceback;  // the deleter may run Python code while an exception is on its way
    PyErr_Fetch(&type, &value, &traceback);
    tensor->deleter(tensor);
    PyErr_Restore(type, value, traceback);
}

// array.cpp
Owned<Array> new_array(PyTypeObject* type = array_services.array_class);
void set_base(Array* view, Array* base);
int64_t size_of(const Array* array);
// The bytes that the array has, or would have, without gaps.
inline int64_t bytes_of(const Array* array) { return size_of(array) * array->element->size; }
// The descriptor of a row-major array of that shape, with no memory yet.
tr_array contiguous_like(const Array* array);
bool is_contiguous(const Array* array);
// True if this is host memory and nothing has ever been queued.
bool is_idle(PyObject* array);
// Borrowed, or null with an exception set if there is no such device.
PyObject* device_at(int ordinal);

// array_writes.cpp: methods that copy and fill host memory.
PyObject* copy_from(PyObject* self, PyObject* const* arguments, Py_ssize_t count);
PyObject* fill(PyObject* self, PyObject* const* arguments, Py_ssize_t count);

// array_layout.cpp. Each fails with an exception set.
// `dtype` must be a concrete element type.
const ElementType* element_type(PyObject* dtype);
bool unfold(const Array* array, ScalarLayout* layout);
// Gives `array` this memory as elements of `element`, or as the scalars that it holds if that is null.
bool fold(const ScalarLayout& layout, const ElementType* element, Array* array);
bool check_alignment(const Array* array);

// dlpack_export.cpp
PyObject* export_dlpack(PyObject* module, PyObject* const* arguments, Py_ssize_t count);
// The fast path of `to_dlpack`.
PyObject* try_to_dlpack(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords);
// The array behind a tensor that we exported, and null for any other.
Array* exporter_of(const dlpack::ManagedTensor* tensor);
Array* exporter_of(const dlpack::ManagedTensorVersioned* tensor);
// Lets go of the arrays whose exports were deleted. This can run any Python code.
void release_deleted_exports();

}  // namespace treadle
