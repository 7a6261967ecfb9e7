#include "python/streams.h"

#include "python/array.h"
#include "python/install.h"
#include "python/launch_support.h"
#include "python/ordering.h"
#include "python/tensor.h"

namespace treadle {

bool streams_in_use = false;

namespace {

struct StreamObject {
    PyObject_HEAD
    tr_stream* native;  // null until one of the methods that open it succeeds
};

tr_stream*& native_of(PyObject* stream) { return reinterpret_cast<StreamObject*>(stream)->native; }

// Set once, and kept for ever.
PyTypeObject* stream_type;
PyObject* get_scoped;       // () -> the streams of the enclosing scopes, as a dict by ordinal
PyObject* process_streams;  // the same for the whole process
PyObject* first_stream;     // ordinal -> the stream of a device that has none in either
PyObject* reclaim;          // stream -> None, freeing what memory it can

// A trace is a capture that leaves nothing queued, so it counts towards `streams_in_use` only while it is open.
bool streams_were_used = false;
PyObject* open_traces;  // a set

void note_use(bool is_used) {
    streams_were_used |= is_used;
    streams_in_use = streams_were_used || PySet_Size(open_traces) > 0;
}

bool succeeded(PyObject* result) {
    Py_XDECREF(result);
    return result != nullptr;
}

// The `Graph` that the stream is being captured into, or null.
PyObject* graph_of(PyObject* stream) { return static_cast<PyObject*>(tr_capture_owner(native_of(stream))); }

bool tell_graph(PyObject* graph, const char* method, PyObject* object) {
    return succeeded(PyObject_CallMethod(graph, method, "(O)", object));
}

bool use_block(PyObject* stream, PyObject* array) {
    tr_block* block = device_block_of(array);
    return !block || check(tr_block_use(block, native_of(stream)));
}

// Calls `visit` for each array and gradient, until it returns false.
template <class Visit>
bool with_gradients(PyObject* const* arrays, size_t count, Visit visit) {
    for (size_t i = 0; i < count; ++i) {
        PyObject* grad = grad_of(arrays[i]);
        if (!visit(arrays[i]) || (grad && !visit(grad))) return false;
    }
    return true;
}

}  // namespace

bool check(tr_status status) {
    if (status == TR_OK) return true;
    PyErr_Format(status == TR_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_RuntimeError, "%s", tr_error_message());
    return false;
}

bool is_stream(PyObject* object) { return PyObject_TypeCheck(object, stream_type) && native_of(object); }

tr_stream* native_stream(PyObject* stream) { return native_of(stream); }

PyObject* trace_of(PyObject* stream) {
    PyObject* graph = graph_of(stream);
    return graph && PySet_Contains(open_traces, graph) == 1 ? graph : nullptr;
}

PyObject* current_stream(int32_t device) {
    PyObject* ordinal = PyLong_FromLong(device);
    PyObject* scoped = ordinal ? PyObject_CallNoArgs(get_scoped) : nullptr;
    PyObject* stream = nullptr;
    if (scoped) {
        if (PyDict_Size(scoped) > 0) stream = PyDict_GetItemWithError(scoped, ordinal);  // an int cannot fail
        if (!stream) stream = PyDict_GetItemWithError(process_streams, ordinal);
        stream = stream ? Py_NewRef(stream) : PyObject_CallFunctionObjArgs(first_stream, ordinal, nullptr);
    }
    Py_XDECREF(scoped);
    Py_XDECREF(ordinal);
    return stream;
}

bool keep_alive(PyObject* stream, PyObject* const* owners, size_t count) {
    if (PyObject* graph = graph_of(stream)) {
        Py_INCREF(graph);
        size_t kept = 0;
        while (kept < count && tell_graph(graph, "_keep", owners[kept])) ++kept;
        const bool done = kept == count && PyObject_SetAttrString(graph, "_has_work", Py_True) == 0;
        Py_DECREF(graph);
        return done;
    }
    if (count == 0 || tr_stream_is_immediate(native_of(stream))) return true;
    // After a failure they are leaked, since nothing can say when the work has ended.
    for (size_t i = 0; i < count; ++i) Py_INCREF(owners[i]);
    if (!check(tr_stream_hold(native_of(stream), reinterpret_cast<void* const*>(owners), count))) return false;
    release_finished();
    return true;
}

bool begin_work(PyObject* stream, PyObject* const* arrays, size_t count) {
    // A library's own memory on a GPU is safe without this, since its stream is held back until the work has ended.
    const bool is_deferred = graph_of(stream) || tr_stream_device(native_of(stream)) == TR_CPU;
    const auto use = [&](PyObject* array) {
        if ((is_deferred || is_pinned(array)) && !retain(array)) return false;
        if (tr_stream_device(native_of(stream)) == TR_CPU) root_of(array_of(array))->was_queued = true;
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

tr_block* allocate_block(PyObject* stream, size_t bytes) {
    tr_block* block = nullptr;
    const auto allocate = [&] {
        return without_gil([&] { return tr_block_allocate(native_of(stream), bytes, &block); });
    };
    tr_status status = allocate();
    if (status == TR_OUT_OF_MEMORY) {
        if (!succeeded(PyObject_CallFunctionObjArgs(reclaim, stream, nullptr))) return nullptr;
        status = allocate();
    }
    if (status != TR_OUT_OF_MEMORY) return check(status) ? block : nullptr;
    PyErr_Format(PyExc_MemoryError, "cannot allocate %zu bytes on cuda:%d: %s", bytes,
                 tr_stream_device(native_of(stream)), tr_error_message());
    return nullptr;
}

void release_finished() {
    constexpr size_t capacity = 64;
    void* owners[capacity];
    for (size_t count = capacity; count == capacity;) {
        count = tr_collect(owners, capacity);
        for (size_t i = 0; i < count; ++i) Py_DECREF(static_cast<PyObject*>(owners[i]));
    }
}

namespace {

// The items of a tuple, which must outlive it.
class Borrowed : public Scratch<PyObject*, 64> {
public:
    explicit Borrowed(PyObject* tuple) : Scratch(Py_SIZE(tuple)), size(Py_SIZE(tuple)) {
        for (size_t i = 0; data && i < size; ++i) data[i] = PyTuple_GetItem(tuple, i);
    }

    const size_t size;
};

// ---- The type. Only runtime/ calls these, and it checks the arguments. ----

template <class Open>
PyObject* open_with(PyObject* self, Open open) {
    if (native_of(self)) return PyErr_Format(PyExc_RuntimeError, "a Stream can be initialised only once");
    if (!check(without_gil([&] { return open(&native_of(self)); }))) return nullptr;
    note_use(!tr_stream_is_immediate(native_of(self)) && !trace_of(self));
    Py_RETURN_NONE;
}

PyObject* open_default(PyObject* self, PyObject* arguments) {
    int device;
    if (!PyArg_ParseTuple(arguments, "i", &device)) return nullptr;
    return open_with(self, [&](tr_stream** stream) { return tr_stream_default(device, stream); });
}

PyObject* open_new(PyObject* self, PyObject* arguments) {
    int device, priority;
    if (!PyArg_ParseTuple(arguments, "ii", &device, &priority)) return nullptr;
    return open_with(self, [&](tr_stream** stream) { return tr_stream_create(device, priority, stream); });
}

PyObject* open_foreign(PyObject* self, PyObject* arguments) {
    int device;
    unsigned long long handle;
    PyObject* owner;
    if (!PyArg_ParseTuple(arguments, "iKO", &device, &handle, &owner)) return nullptr;
    release_finished();
    PyObject* result = open_with(self, [&](tr_stream** stream) {
        return tr_stream_wrap(device, reinterpret_cast<void*>(handle), owner == Py_None ? nullptr : owner, stream);
    });
    if (result && owner != Py_None) Py_INCREF(owner);
    return result;
}

PyObject* begin_capture(PyObject* self, PyObject* arguments) {
    PyObject* graph;
    int external;
    if (!PyArg_ParseTuple(arguments, "Op", &graph, &external)) return nullptr;
    note_use(PySet_Contains(open_traces, graph) != 1);
    return check(tr_capture_begin(native_of(self), external, graph)) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* keep(PyObject* self, PyObject* owner) { return keep_alive(self, &owner, 1) ? Py_NewRef(Py_None) : nullptr; }

PyObject* begin(PyObject* self, PyObject* arguments) {
    PyObject* tuple;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &tuple)) return nullptr;
    const Borrowed arrays{tuple};
    return arrays.data && begin_work(self, arrays.data, arrays.size) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* follow_users(PyObject* self, PyObject* array) {
    tr_block* block = device_block_of(array);
    return !block || check(tr_block_follow_users(block, native_of(self))) ? Py_NewRef(Py_None) : nullptr;
}

bool report_writes(PyObject* stream, PyObject* written) {
    for (Py_ssize_t i = 0; i < Py_SIZE(written); ++i) {
        if (!report_write(stream, PyTuple_GetItem(written, i))) return false;
    }
    return true;
}

PyObject* end(PyObject* self, PyObject* arguments) {
    PyObject *tuple, *written;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &tuple, &PyTuple_Type, &written)) return nullptr;
    const Borrowed arrays{tuple};
    const bool ended = arrays.data && end_work(self, arrays.data, arrays.size) && report_writes(self, written);
    return ended ? Py_NewRef(Py_None) : nullptr;
}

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

bool run_graph(PyObject* stream, PyObject* graph, tr_graph* native, const Borrowed& arrays, PyObject* written) {
    for (size_t i = 0; i < arrays.size; ++i) {
        if (!use_block(stream, arrays.data[i])) return false;
    }
    if (!wait_for_partners(stream, arrays.data, arrays.size)) return false;
    SignalWatcher watcher;
    FirstError& error = watcher.error;
    const tr_status status = watcher.launch(native, native_of(stream));
    if (status == TR_INTERRUPTED && !error.occurred()) {
        PyErr_SetString(PyExc_RuntimeError, "the process forked during a launch, which only the parent can finish");
        error.keep();
    } else if (status != TR_INTERRUPTED && status != TR_FAULTED && !check(status)) {  // a fault is a report
        error.keep();
    }
    if (!keep_alive(stream, &graph, 1) || !hold_back_partners(stream, arrays.data, arrays.size)) error.keep();
    if (!report_writes(stream, written)) error.keep();
    return error.raise_if_any();
}

PyObject* launch_graph(PyObject* self, PyObject* arguments) {
    PyObject *graph, *tuple, *written;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OKO!O!", &graph, &address, &PyTuple_Type, &tuple, &PyTuple_Type, &written)) {
        return nullptr;
    }
    const Borrowed arrays{tuple};
    const auto run = [&] { return run_graph(self, graph, reinterpret_cast<tr_graph*>(address), arrays, written); };
    return arrays.data && without_unwinding(run) ? Py_NewRef(Py_None) : nullptr;
}

PyObject* get_address(PyObject* self, void*) { return PyLong_FromVoidPtr(native_of(self)); }
PyObject* get_graph(PyObject* self, void*) { return Py_NewRef(graph_of(self) ? graph_of(self) : Py_None); }
PyObject* get_is_immediate(PyObject* self, void*) { return PyBool_FromLong(tr_stream_is_immediate(native_of(self))); }

void deallocate(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    if (native_of(self)) tr_stream_release(native_of(self));
    reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

// An unopened stream is still reachable, by `dir` in a debugger for one.
template <PyObject* (*get)(PyObject*, void*)>
PyObject* if_open(PyObject* self, void*) {
    return native_of(self) ? get(self, nullptr) : PyErr_Format(PyExc_AttributeError, "the stream is not initialised");
}

PyMethodDef methods[] = {
    {"_open_default", open_default, METH_VARARGS, nullptr},
    {"_open_new", open_new, METH_VARARGS, nullptr},
    {"_open_foreign", open_foreign, METH_VARARGS, nullptr},
    {"_begin_capture", begin_capture, METH_VARARGS, nullptr},
    {"_keep", keep, METH_O, nullptr},
    {"_begin_work", begin, METH_VARARGS, nullptr},
    {"_end_work", end, METH_VARARGS, nullptr},
    {"_follow_users", follow_users, METH_O, nullptr},
    {"_launch_graph", launch_graph, METH_VARARGS, nullptr},
    {},
};

PyGetSetDef attributes[] = {
    {"_address", get_address, nullptr, nullptr, nullptr},
    {"_graph", if_open<get_graph>, nullptr, nullptr, nullptr},
    {"_is_immediate", if_open<get_is_immediate>, nullptr, nullptr, nullptr},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(PyType_GenericNew)},
    {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {},
};

PyType_Spec specification{"treadle._native._core.StreamBase", sizeof(StreamObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

// ---- The module's members ----

PyObject* configure_streams(PyObject*, PyObject* arguments) {
    if (!PyArg_ParseTuple(arguments, "OO!OO", &get_scoped, &PyDict_Type, &process_streams, &first_stream, &reclaim)) {
        return nullptr;
    }
    Py_INCREF(arguments);  // the services are borrowed from it for good
    Py_RETURN_NONE;
}

PyObject* current_stream_from_python(PyObject*, PyObject* arguments) {
    int device;
    return PyArg_ParseTuple(arguments, "i", &device) ? current_stream(device) : nullptr;
}

PyObject* outlive_lookups(PyObject*, PyObject* arguments) {
    int device;
    PyObject* owner;
    if (!PyArg_ParseTuple(arguments, "iO", &device, &owner)) return nullptr;
    int32_t is_held;
    // After a failure it is leaked, since nothing can say when the launches have ended.
    if (!check(tr_handles_hold(device, Py_NewRef(owner), &is_held))) return nullptr;
    if (!is_held) Py_DECREF(owner);
    Py_RETURN_NONE;
}

PyObject* set_tracing(PyObject*, PyObject* arguments) {
    PyObject* graph;
    int is_open;
    if (!PyArg_ParseTuple(arguments, "Op", &graph, &is_open)) return nullptr;
    if ((is_open ? PySet_Add : PySet_Discard)(open_traces, graph) < 0) return nullptr;
    note_use(false);
    Py_RETURN_NONE;
}

PyObject* release_from_python(PyObject*, PyObject*) { return release_finished(), Py_NewRef(Py_None); }
PyObject* in_use_from_python(PyObject*, PyObject*) { return PyBool_FromLong(streams_in_use); }

PyMethodDef functions[] = {
    {"configure_streams", configure_streams, METH_VARARGS, nullptr},
    {"current_stream", current_stream_from_python, METH_VARARGS, nullptr},
    {"outlive_lookups", outlive_lookups, METH_VARARGS, nullptr},
    {"set_tracing", set_tracing, METH_VARARGS, nullptr},
    {"release_finished", release_from_python, METH_NOARGS, nullptr},
    {"streams_in_use", in_use_from_python, METH_NOARGS, nullptr},
    {},
};

}  // namespace

bool install_streams(PyObject* module) {
    if (!(open_traces = PySet_New(nullptr))) return false;
    stream_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&specification));
    return stream_type && PyModule_AddType(module, stream_type) == 0 && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace treadle
