#include "python/work.h"

#include "python/observer.h"
#include "python/ordering.h"
#include "python/partners.h"
#include "python/streams.h"
#include "python/tensor.h"

namespace treadle {
namespace {

bool tell_graph(PyObject* graph, const char* method, PyObject* object) {
    return succeeded(PyObject_CallMethod(graph, method, "(O)", object));
}

bool use_block(PyObject* stream, PyObject* array) {
    tr_block* block = device_block_of(array);
    return !block || check(tr_block_use(block, native_stream(stream)));
}

// Calls `visit` for each array and gradient, until it returns false.
template <class Visit>
bool with_gradients(PyObject* const* arrays, size_t count, Visit visit) {
    for (size_t i = 0; i < count; ++i) {
        Array* grad = array_of(arrays[i])->grad;
        if (!visit(arrays[i]) || (grad && !visit(object_of(grad)))) return false;
    }
    return true;
}

// True unless a device block is all that the array needs. Such an array must outlive the work that is queued on it.
// A struct may point to any other array.
bool is_borrowed(PyObject* array) { return !device_block_of(array) || array_of(array)->element->is_struct(); }

// Lets a graph that runs on this thread handle signals.
struct SignalWatcher : tr_observer {
    SignalWatcher() : tr_observer{on_interrupted, nullptr, nullptr} {}

    tr_status launch(tr_graph* graph, tr_stream* stream) {
        released = PyEval_SaveThread();
        const tr_status status = tr_graph_launch(graph, stream, this);
        PyEval_RestoreThread(released);
        return status;
    }

    static int32_t on_interrupted(tr_observer* base) {
        auto& self = *static_cast<SignalWatcher*>(base);
        return without_unwinding([&] {
            PyEval_RestoreThread(self.released);
            if (PyErr_CheckSignals() != 0) self.error.keep();
            PyEval_SaveThread();
            return self.error.occurred();
        });
    }

    PyThreadState* released = nullptr;
    FirstError error;
};

}  // namespace

bool keep_alive(PyObject* stream, PyObject* const* owners, size_t count) {
    if (PyObject* graph = graph_of(stream)) {
        Py_INCREF(graph);
        size_t kept = 0;
        while (kept < count && tell_graph(graph, "_keep", owners[kept])) ++kept;
        const bool done = kept == count && PyObject_SetAttrString(graph, "_has_work", Py_True) == 0;
        Py_DECREF(graph);
        return done;
    }
    if (count == 0 || tr_stream_is_immediate(native_stream(stream))) return true;
    // After a failure they are leaked, since nothing can say when the work has ended.
    for (size_t i = 0; i < count; ++i) Py_INCREF(owners[i]);
    if (!check(tr_stream_hold(native_stream(stream), reinterpret_cast<void* const*>(owners), count))) return false;
    release_finished();
    return true;
}

bool begin_work(PyObject* stream, PyObject* const* arrays, size_t count) {
    // A library's own memory on a GPU is safe without this, since its stream is held back until the work has ended.
    const bool is_deferred = graph_of(stream) || tr_stream_device(native_stream(stream)) == TR_CPU;
    const auto use = [&](PyObject* array) {
        if ((is_deferred || array_of(array)->place.pinned) && !retain(array)) return false;
        if (tr_stream_device(native_stream(stream)) == TR_CPU) root_of(array_of(array))->was_queued = true;
        return use_block(stream, array);
    };
    return with_gradients(arrays, count, use) && wait_for_partners(stream, arrays, count);
}

bool end_work(PyObject* stream, PyObject* const* arrays, size_t count, PyObject* other) {
    Scratch<PyObject*, 64> owners{2 * count + 1};
    if (!owners.data) return false;
    size_t total = 0;
    const bool is_captured = graph_of(stream) != nullptr;
    with_gradients(arrays, count, [&](PyObject* array) {
        if (is_captured || is_borrowed(array)) owners.data[total++] = array;
        return true;
    });
    if (other) owners.data[total++] = other;
    return keep_alive(stream, owners.data, total) && hold_back_partners(stream, arrays, count);
}

bool report_write(PyObject* stream, PyObject* array) {
    PyObject* graph = graph_of(stream);
    return graph ? tell_graph(graph, "_note_write", array) : notify_written(array);
}

bool report_writes(PyObject* stream, PyObject* written) {
    for (Py_ssize_t i = 0; i < Py_SIZE(written); ++i) {
        if (!report_write(stream, PyTuple_GetItem(written, i))) return false;
    }
    return true;
}

bool run_graph(PyObject* stream, PyObject* graph, tr_graph* native, PyObject* const* arrays, size_t count,
               PyObject* written) {
    for (size_t i = 0; i < count; ++i) {
        if (!use_block(stream, arrays[i])) return false;
    }
    if (!wait_for_partners(stream, arrays, count)) return false;
    SignalWatcher watcher;
    FirstError& error = watcher.error;
    const tr_status status = watcher.launch(native, native_stream(stream));
    if (status == TR_INTERRUPTED && !error.occurred()) {
        raise_forked();
        error.keep();
    } else if (status != TR_INTERRUPTED && status != TR_FAULTED && !check(status)) {  // a fault is a report
        error.keep();
    }
    if (!keep_alive(stream, &graph, 1) || !hold_back_partners(stream, arrays, count)) error.keep();
    if (!report_writes(stream, written)) error.keep();
    return error.raise_if_any();
}

void release_finished() {
    constexpr size_t capacity = 64;
    void* owners[capacity];
    for (size_t count = capacity; count == capacity;) {
        count = tr_collect(owners, capacity);
        for (size_t i = 0; i < count; ++i) Py_DECREF(static_cast<PyObject*>(owners[i]));
    }
}

}  // namespace treadle
