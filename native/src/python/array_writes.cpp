// Copies and fills of host memory: at once, or on a CPU stream if one is given. runtime/transfer.py does all others.
#include <algorithm>

#include "python/array.h"
#include "python/partners.h"
#include "python/streams.h"
#include "python/work.h"

namespace treadle {
namespace {

// Below this, giving up the GIL costs more than the transfer.
constexpr int64_t long_transfer_bytes = 64 << 10;

bool check_host(const Array* array) {
    if (!array->place.is_host()) PyErr_SetString(PyExc_ValueError, "the host cannot reach an array in device memory");
    return array->place.is_host();
}

bool check_target(const Array* array) {
    if (!array->descriptor.writable)
        PyErr_SetString(PyExc_ValueError, "the array is read-only; write to a `clone` of it");
    return array->descriptor.writable && check_host(array);
}

bool check_arguments(PyObject* const* arguments, Py_ssize_t count) {
    const bool valid = count == 1 || (count == 2 && is_stream(arguments[1]));
    if (!valid) PyErr_SetString(PyExc_TypeError, "expected what to write, and perhaps a stream");
    return valid;
}

template <class Transfer>
PyObject* write_now(PyObject* target, Transfer transfer) {
    const bool is_long = bytes_of(array_of(target)) >= long_transfer_bytes;
    PyThreadState* state = is_long ? PyEval_SaveThread() : nullptr;
    const tr_status status = transfer();
    if (state) PyEval_RestoreThread(state);
    if (status != TR_OK) return PyErr_NoMemory();
    return none_if(notify_written(target));
}

// The first of `arrays` is written.
template <size_t count, class Enqueue>
PyObject* write_later(PyObject* stream, PyObject* const (&arrays)[count], Enqueue enqueue) {
    const bool queued = begin_work(stream, arrays, count) && check(enqueue(native_stream(stream))) &&
                        end_work(stream, arrays, count) && report_write(stream, arrays[0]);
    return none_if(queued);
}

}  // namespace

PyObject* copy_from(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    if (!check_arguments(arguments, count)) return nullptr;
    const Array *target = array_of(self), *source = array_of(arguments[0]);
    if (!is_array(arguments[0]) || source->rank != target->rank || source->element->size != target->element->size ||
        !std::equal(source->descriptor.shape, source->descriptor.shape + source->rank, target->descriptor.shape)) {
        return PyErr_Format(PyExc_ValueError, "the source must be an array of the same shape and element size");
    }
    if (!check_target(target) || !check_host(source)) return nullptr;
    const tr_array *to = &target->descriptor, *from = &source->descriptor;
    const int64_t size = target->element->size;
    if (count == 1) return write_now(self, [&] { return tr_copy(to, from, target->rank, size); });
    return write_later(arguments[1], {self, arguments[0]},
                       [&](tr_stream* stream) { return tr_enqueue_copy(stream, to, from, target->rank, size); });
}

PyObject* fill(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    if (!check_arguments(arguments, count)) return nullptr;
    const Array* target = array_of(self);
    const int64_t size = target->element->size;
    if (!PyBytes_Check(arguments[0]) || PyBytes_Size(arguments[0]) != size) {
        return PyErr_Format(PyExc_ValueError, "expected the bytes of one %U", target->element->name);
    }
    if (!check_target(target)) return nullptr;
    const tr_array* to = &target->descriptor;
    const char* element = PyBytes_AsString(arguments[0]);
    if (count == 1) return write_now(self, [&] { return tr_fill(to, target->rank, element, size), TR_OK; });
    return write_later(arguments[1], {self},
                       [&](tr_stream* stream) { return tr_enqueue_fill(stream, to, target->rank, element, size); });
}

}  // namespace treadle
