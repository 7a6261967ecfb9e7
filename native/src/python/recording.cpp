#include "python/recording.h"

#include "python/guards.h"
#include "python/install.h"
#include "python/observer.h"

namespace treadle {

size_t open_recorders = 0;

namespace {

// Set once, and kept for ever.
PyObject *get_recorder, *announce_exposure, *call_type;
PyObject *record_name, *before_writes_name;

bool writes_guarded(PyObject* plan, const Arguments& arguments) {
    if (!armed_guards) return false;
    bool found = plan_of(plan).signature.writes_indirectly;
    arguments.for_each(Field::written, [&](PyObject* array) { found = found || is_guarded(array); });
    return found;
}

// A new `Call` of runtime/recording.py.
PyObject* describe(const tr_grid& grid, const Arguments& arguments, const Placement& placement) {
    const Owned<> values(arguments.frozen_values());
    if (!values) return nullptr;
    const Owned<> stream(placement.needs_no_stream() ? Py_NewRef(Py_None) : placement.find_stream());
    if (!stream) return nullptr;
    return new_named_tuple(call_type,
                           Py_BuildValue("NOiOLLN", extent_tuple(grid), values.get(), placement.device, stream.get(),
                                         placement.max_blocks, placement.block_dim, arguments.block_bytes()));
}

PyObject* configure_recording(PyObject*, PyObject* arguments) {
    if (!PyArg_ParseTuple(arguments, "OOO", &get_recorder, &announce_exposure, &call_type)) return nullptr;
    Py_INCREF(arguments);  // the services are borrowed from it for good
    Py_RETURN_NONE;
}

PyObject* count_recorders(PyObject*, PyObject* change) {
    const long number = PyLong_AsLong(change);
    if (PyErr_Occurred()) return nullptr;
    open_recorders += number;
    Py_RETURN_NONE;
}

PyObject* expose_from_python(PyObject*, PyObject* array) { return none_if(check_array(array) && expose(array)); }

PyMethodDef functions[] = {
    {"configure_recording", configure_recording, METH_VARARGS, nullptr},
    {"count_recorders", count_recorders, METH_O, nullptr},
    {"expose", expose_from_python, METH_O, nullptr},
    {},
};

}  // namespace

Offer offer_to_tapes(PyObject* plan, const tr_grid& grid, const Arguments& arguments, const Placement& placement) {
    const bool may_be_recorded = open_recorders && placement.is_recorded;
    const Owned<> recorder(may_be_recorded ? PyObject_CallNoArgs(get_recorder) : Py_NewRef(Py_None));
    if (!recorder) return Offer::failed;
    const bool is_taken = recorder.get() != Py_None;
    if (!is_taken && !writes_guarded(plan, arguments)) return Offer::declined;

    const Owned<> call(describe(grid, arguments, placement));
    if (!call) return Offer::failed;
    PyObject* result = is_taken ? PyObject_CallMethodObjArgs(recorder.get(), record_name, plan, call.get(), nullptr)
                                : PyObject_CallMethodObjArgs(plan, before_writes_name, call.get(), nullptr);
    if (!succeeded(result)) return Offer::failed;
    return is_taken ? Offer::taken : Offer::declined;
}

bool expose(PyObject* array) {
    if (!array_of(array)->descriptor.writable) return true;
    root_of(array_of(array))->is_exposed = true;
    if (!armed_guards || !is_guarded(array)) return true;
    return succeeded(PyObject_CallFunctionObjArgs(announce_exposure, array, nullptr));
}

bool install_recording(PyObject* module) {
    record_name = PyUnicode_InternFromString("_launch");
    before_writes_name = PyUnicode_InternFromString("before_writes");
    return record_name && before_writes_name && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace treadle
