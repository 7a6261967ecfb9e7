// Arrays as DLPack capsules.
//
// Consumers call deleters with or without the GIL, on their own threads, during interpreter exit, and (Paddle) under a
// lock that releasing one of their tensors takes again. So a deleter only queues its export, and Python releases the
// array at its next safe point.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "python/array.h"
#include "python/recording.h"

namespace treadle {
namespace {

struct Export {
    dlpack::ManagedTensor legacy;
    dlpack::ManagedTensorVersioned versioned;
    int64_t shape[max_scalar_rank];
    int64_t strides[max_scalar_rank];
    Array* array;
    Export* next_deleted;
};

std::atomic<Export*> deleted_exports{nullptr};
std::atomic<bool> release_is_scheduled{false};

void release(Export* exported) {
    --root_of(exported->array)->exports;
    Py_DECREF(object_of(exported->array));
    delete exported;
}

int run_scheduled_release(void*) {
    release_is_scheduled = false;
    release_deleted_exports();
    return 0;
}

template <class Managed>
void delete_export(Managed* tensor) {
    auto* exported = static_cast<Export*>(tensor->manager_ctx);
    exported->next_deleted = deleted_exports.load();
    while (!deleted_exports.compare_exchange_weak(exported->next_deleted, exported)) {
    }
    if (Py_IsInitialized() && !release_is_scheduled.exchange(true) &&
        Py_AddPendingCall(run_scheduled_release, nullptr) != 0) {
        release_is_scheduled = false;
    }
}

template <class Managed>
void destroy_capsule(PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, Managed::capsule_name)) return;  // a consumer has renamed it, and owns the export
    release(
        static_cast<Export*>(static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::capsule_name))->manager_ctx));
}

template <class Managed>
PyObject* capsule_of(Export* exported, Managed* managed, const dlpack::Tensor& tensor) {
    managed->dl_tensor = tensor;
    managed->manager_ctx = exported;
    managed->deleter = delete_export<Managed>;
    PyObject* capsule = PyCapsule_New(managed, Managed::capsule_name, destroy_capsule<Managed>);
    if (!capsule) release(exported);
    return capsule;
}

template <class Managed>
Array* exporter_if_ours(const Managed* tensor) {
    return tensor->deleter == delete_export<Managed> ? static_cast<Export*>(tensor->manager_ctx)->array : nullptr;
}

dlpack::Device device_of(Place place, bool as_pinned) {
    if (place.is_host()) return {as_pinned ? dlpack::cuda_host : dlpack::cpu, 0};
    return {dlpack::cuda, place.ordinal};
}

// A producer cannot tell who is asking, and torch aborts the process on a negative stride.
bool check_strides(const ScalarLayout& layout) {
    for (int axis = 0; axis < layout.rank; ++axis) {
        if (layout.shape[axis] > 1 && layout.strides[axis] < 0) {
            PyErr_Format(PyExc_BufferError,
                         "axis %d has a negative stride, which torch, JAX and Paddle cannot share; "
                         "pass copy=True for a copy, or use `numpy()`",
                         axis);
            return false;
        }
    }
    return true;
}

}  // namespace

void release_deleted_exports() {
    while (deleted_exports.load(std::memory_order_relaxed)) {
        for (Export *exported = deleted_exports.exchange(nullptr), *next; exported; exported = next) {
            next = exported->next_deleted;
            release(exported);
        }
    }
}

Array* exporter_of(const dlpack::ManagedTensor* tensor) { return exporter_if_ours(tensor); }
Array* exporter_of(const dlpack::ManagedTensorVersioned* tensor) { return exporter_if_ours(tensor); }

PyObject* export_dlpack(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 4 || !is_array(arguments[0])) {
        return PyErr_Format(PyExc_TypeError, "export_dlpack takes (array, versioned, copied, as_pinned)");
    }
    release_deleted_exports();  // only the main thread runs pending calls, and it may be waiting for this one

    Array* array = array_of(arguments[0]);
    ScalarLayout layout;
    if (!unfold(array, &layout)) return nullptr;
    if (layout.is_dense_from(0)) layout.set_dense_strides();
    if (!check_strides(layout) || !expose(arguments[0])) return nullptr;

    auto* exported = new (std::nothrow) Export{};
    if (!exported) return PyErr_NoMemory();
    exported->array = array_of(Py_NewRef(arguments[0]));
    ++root_of(array)->exports;
    for (int axis = 0; axis < layout.rank; ++axis) {
        exported->shape[axis] = layout.shape[axis];
        exported->strides[axis] = std::abs(layout.strides[axis]) / (layout.scalar.bits / 8);
    }
    // The offset is always part of `data`, as Paddle ignores `byte_offset`.
    const dlpack::Device device = device_of(layout.place, arguments[3] == Py_True);
    const dlpack::Tensor tensor{layout.data, device, layout.rank, layout.scalar, exported->shape, exported->strides, 0};
    if (arguments[1] != Py_True) return capsule_of(exported, &exported->legacy, tensor);

    exported->versioned.version = dlpack::exported_version;
    if (!layout.writable) exported->versioned.flags |= dlpack::read_only;
    if (arguments[2] == Py_True) exported->versioned.flags |= dlpack::is_copied;
    return capsule_of(exported, &exported->versioned, tensor);
}

// Queued work has to be waited for, and a tape has to be told.
PyObject* try_to_dlpack(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
    if (keywords || count != 1 || !is_array(arguments[0]) || queues_in_use || open_recorders) return nullptr;
    if (ordinal_of(arguments[0]) != TR_CPU) return nullptr;
    PyObject* const all[] = {arguments[0], Py_False, Py_False, Py_False};
    return export_dlpack(nullptr, all, 4);
}

}  // namespace treadle
