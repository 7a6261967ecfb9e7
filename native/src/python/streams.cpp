#include "python/streams.h"

#include "python/array.h"
#include "python/install.h"
#include "python/support.h"
#include "python/work.h"

namespace treadle {

bool streams_in_use = false;
bool queues_in_use = false;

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

}  // namespace

bool check(tr_status status) {
    if (status == TR_OK) return true;
    PyErr_Format(status == TR_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_RuntimeError, "%s", tr_error_message());
    return false;
}

bool is_stream(PyObject* object) { return PyObject_TypeCheck(object, stream_type) && native_of(object); }

tr_stream* native_stream(PyObject* stream) { return native_of(stream); }

PyObject* graph_of(PyObject* stream) { return static_cast<PyObject*>(tr_capture_owner(native_of(stream))); }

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
    queues_in_use |= !tr_stream_is_immediate(native_of(self)) && !trace_of(self);
    note_use(queues_in_use);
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
    return none_if(check(tr_capture_begin(native_of(self), external, graph)));
}

PyObject* keep(PyObject* self, PyObject* owner) { return none_if(keep_alive(self, &owner, 1)); }

PyObject* begin(PyObject* self, PyObject* arguments) {
    PyObject* tuple;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &tuple)) return nullptr;
    const Borrowed arrays{tuple};
    return none_if(arrays.data && begin_work(self, arrays.data, arrays.size));
}

PyObject* follow_users(PyObject* self, PyObject* array) {
    tr_block* block = device_block_of(array);
    return none_if(!block || check(tr_block_follow_users(block, native_of(self))));
}

PyObject* end(PyObject* self, PyObject* arguments) {
    PyObject *tuple, *written;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &tuple, &PyTuple_Type, &written)) return nullptr;
    const Borrowed arrays{tuple};
    const bool ended = arrays.data && end_work(self, arrays.data, arrays.size) && report_writes(self, written);
    return none_if(ended);
}

PyObject* launch_graph(PyObject* self, PyObject* arguments) {
    PyObject *graph, *tuple, *written;
    unsigned long long address;
    if (!PyArg_ParseTuple(arguments, "OKO!O!", &graph, &address, &PyTuple_Type, &tuple, &PyTuple_Type, &written)) {
        return nullptr;
    }
    const Borrowed arrays{tuple};
    const auto run = [&] {
        return run_graph(self, graph, reinterpret_cast<tr_graph*>(address), arrays.data, arrays.size, written);
    };
    return none_if(arrays.data && without_unwinding(run));
}

PyObject* get_address(PyObject* self, void*) { return PyLong_FromVoidPtr(native_of(self)); }
PyObject* get_graph(PyObject* self, void*) { return Py_NewRef(graph_of(self) ? graph_of(self) : Py_None); }
PyObject* get_is_immediate(PyObject* self, void*) { return PyBool_FromLong(tr_stream_is_immediate(native_of(self))); }

void deallocate(PyObject* self) {
    if (native_of(self)) tr_stream_release(native_of(self));
    free_instance(self);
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

PyObject* queues_from_python(PyObject*, PyObject*) { return PyBool_FromLong(queues_in_use); }

PyMethodDef functions[] = {
    {"configure_streams", configure_streams, METH_VARARGS, nullptr},
    {"current_stream", current_stream_from_python, METH_VARARGS, nullptr},
    {"outlive_lookups", outlive_lookups, METH_VARARGS, nullptr},
    {"set_tracing", set_tracing, METH_VARARGS, nullptr},
    {"release_finished", release_from_python, METH_NOARGS, nullptr},
    {"streams_in_use", in_use_from_python, METH_NOARGS, nullptr},
    {"queues_in_use", queues_from_python, METH_NOARGS, nullptr},
    {},
};

}  // namespace

bool install_streams(PyObject* module) {
    if (!(open_traces = PySet_New(nullptr))) return false;
    stream_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&specification));
    return stream_type && PyModule_AddType(module, stream_type) == 0 && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace treadle
