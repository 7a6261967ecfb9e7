// `treadle.launch` itself. A plain launch of a kernel that has a plan never enters Python; all else is passed on.
#include "python/install.h"
#include "python/plan.h"
#include "python/streams.h"

namespace treadle {
namespace {

enum Parameter { kernel, dim, inputs, outputs, device, stream, max_blocks, block_dim, parameter_total };
constexpr int positional_total = device;  // others come between `outputs` and `device`
constexpr const char* parameter_spellings[parameter_total] = {"kernel", "dim",    "inputs",     "outputs",
                                                              "device", "stream", "max_blocks", "block_dim"};
constexpr long long max_block_dim = 1024;

// Set once, and kept for ever.
PyObject* parameter_names[parameter_total];
PyObject *launch_state_name, *ordinal_name, *general_launch, *kernel_type, *plan_type, *cpu_device;
PyObject* known_devices;  // a dict from alias to Device
PyObject* tensor_value_type;

// Keywords in source code are interned, so comparing addresses finds them.
bool bind(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords, PyObject** bound) {
    if (count > positional_total) return false;
    for (Py_ssize_t i = 0; i < count; ++i) bound[i] = arguments[i];
    for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); ++i) {
        PyObject* keyword = PyTuple_GetItem(keywords, i);
        Py_ssize_t parameter = count;
        while (parameter < parameter_total && parameter_names[parameter] != keyword) ++parameter;
        if (parameter == parameter_total) return false;
        bound[parameter] = arguments[count + i];
    }
    return bound[kernel] && bound[dim];
}

// The readers return false, and set no exception, for anything unusual.

bool is_given(PyObject* value) { return value && value != Py_None; }

bool read_device(PyObject* device, int32_t& ordinal) {
    if (PyUnicode_CheckExact(device) && !(device = PyDict_GetItem(known_devices, device))) return false;
    if (device == cpu_device) return ordinal = TR_CPU, true;
    if (Py_TYPE(device) != Py_TYPE(cpu_device)) return false;
    PyObject* number = PyObject_GetAttr(device, ordinal_name);
    long long found = 0;
    const bool valid = number && read_integer(number, found);
    number ? Py_DECREF(number) : PyErr_Clear();
    ordinal = static_cast<int32_t>(found);
    return valid;
}

bool read_placement(PyObject* const* bound, Placement& placement) {
    if (is_given(bound[device]) && !read_device(bound[device], placement.device)) return false;
    if (is_given(bound[stream])) {
        if (!is_stream(bound[stream])) return false;
        const int32_t ordinal = tr_stream_device(native_stream(bound[stream]));
        if (placement.device != Placement::unset && placement.device != ordinal) return false;
        placement.device = ordinal;
        placement.stream = bound[stream];
    }
    if (bound[max_blocks] && !read_integer(bound[max_blocks], placement.max_blocks)) return false;
    if (!is_given(bound[block_dim])) return true;
    return read_integer(bound[block_dim], placement.block_dim) && placement.block_dim <= max_block_dim;
}

bool has_tensor_value(Items values) {
    for (Py_ssize_t i = 0; i < values.size(); ++i) {
        if (is_a(values[i], tensor_value_type)) return true;
    }
    return false;
}

// Vectorcall joins the limited API only in Python 3.12.
PyObject* call_general(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
    PyObject *positional = PyTuple_New(count), *named = PyDict_New();
    bool ready = positional && named;
    for (Py_ssize_t i = 0; ready && i < count; ++i) PyTuple_SetItem(positional, i, Py_NewRef(arguments[i]));
    for (Py_ssize_t i = 0; ready && keywords && i < Py_SIZE(keywords); ++i) {
        ready = PyDict_SetItem(named, PyTuple_GetItem(keywords, i), arguments[count + i]) == 0;
    }
    PyObject* result = ready ? PyObject_Call(general_launch, positional, named) : nullptr;
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return result;
}

PyObject* launch(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
    PyObject* bound[parameter_total] = {};
    Placement placement;
    if (!bind(arguments, count, keywords, bound) || !is_a(bound[kernel], kernel_type) ||
        !read_placement(bound, placement) || !Items::accepts(bound[inputs]) || !Items::accepts(bound[outputs])) {
        return call_general(arguments, count, keywords);
    }
    PyObject* plan = PyObject_GetAttr(bound[kernel], launch_state_name);
    if (!plan) return nullptr;
    const Items first{bound[inputs]}, second{bound[outputs]};
    const bool ready = is_a(plan, plan_type) && first.size() + second.size() == parameter_count(plan);
    PyObject* result =
        ready ? launch_plan(plan, bound[dim], first, second, placement) : call_general(arguments, count, keywords);
    Py_DECREF(plan);
    // The plan refuses these, which need another kernel. Looking only now costs plain launches nothing.
    if (result || !ready || !(has_tensor_value(first) || has_tensor_value(second))) return result;
    PyErr_Clear();
    return call_general(arguments, count, keywords);
}

PyMethodDef launch_definition{"launch", fastcall(launch), METH_FASTCALL | METH_KEYWORDS, nullptr};

PyObject* make_launch(PyObject* module, PyObject* arguments) {
    PyObject *doc, *package;
    if (!PyArg_ParseTuple(arguments, "OUUOOOO!", &general_launch, &doc, &package, &kernel_type, &plan_type, &cpu_device,
                          &PyDict_Type, &known_devices)) {
        return nullptr;
    }
    Py_INCREF(arguments);
    launch_definition.ml_doc = PyUnicode_AsUTF8AndSize(doc, nullptr);
    return launch_definition.ml_doc ? PyCFunction_NewEx(&launch_definition, module, package) : nullptr;
}

PyObject* set_tensor_value_type(PyObject*, PyObject* type) {
    tensor_value_type = Py_NewRef(type);
    Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"set_tensor_value_type", set_tensor_value_type, METH_O, nullptr},
    {"make_launch", make_launch, METH_VARARGS,
     "make_launch(general, doc, package, kernel_type, plan_type, cpu, devices, /)\n--\n\nPut the fast path before "
     "`general`."},
    {},
};

}  // namespace

bool install_launch(PyObject* module) {
    for (int i = 0; i < parameter_total; ++i) {
        if (!(parameter_names[i] = PyUnicode_InternFromString(parameter_spellings[i]))) return false;
    }
    launch_state_name = PyUnicode_InternFromString("launch_state");
    ordinal_name = PyUnicode_InternFromString("ordinal");
    return launch_state_name && ordinal_name && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace treadle
