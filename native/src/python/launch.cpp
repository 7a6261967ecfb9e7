// `treadle.launch` itself. A plain launch of a kernel that has a plan never enters Python; all else is passed on.
#include "python/install.h"
#include "python/plan.h"

namespace treadle {
namespace {

enum Parameter { kernel, dim, inputs, outputs, device, parameter_total };
constexpr int positional_total = device;  // others come between `outputs` and `device`
constexpr const char* parameter_spellings[parameter_total] = {"kernel", "dim", "inputs", "outputs", "device"};

// Set once, and kept for ever.
PyObject* parameter_names[parameter_total];
PyObject *launch_state_name, *general_launch, *kernel_type, *plan_type, *cpu_device;

bool is_a(PyObject* object, PyObject* type) { return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type; }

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

bool means_cpu(PyObject* device) {
    return !device || device == Py_None || device == cpu_device ||
           (PyUnicode_CheckExact(device) && PyUnicode_CompareWithASCIIString(device, "cpu") == 0);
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
    if (!bind(arguments, count, keywords, bound) || !is_a(bound[kernel], kernel_type) || !means_cpu(bound[device]) ||
        !Items::accepts(bound[inputs]) || !Items::accepts(bound[outputs])) {
        return call_general(arguments, count, keywords);
    }
    PyObject* plan = PyObject_GetAttr(bound[kernel], launch_state_name);
    if (!plan) return nullptr;
    const Items first{bound[inputs]}, second{bound[outputs]};
    const bool ready = is_a(plan, plan_type) && first.size() + second.size() == parameter_count(plan);
    PyObject* result = ready ? launch_plan(plan, bound[dim], first, second) : call_general(arguments, count, keywords);
    Py_DECREF(plan);
    return result;
}

PyMethodDef launch_definition{"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(launch)),
                              METH_FASTCALL | METH_KEYWORDS, nullptr};

PyObject* make_launch(PyObject* module, PyObject* arguments) {
    PyObject *doc, *package;
    if (!PyArg_ParseTuple(arguments, "OUUOOO", &general_launch, &doc, &package, &kernel_type, &plan_type,
                          &cpu_device)) {
        return nullptr;
    }
    Py_INCREF(arguments);
    launch_definition.ml_doc = PyUnicode_AsUTF8AndSize(doc, nullptr);
    return launch_definition.ml_doc ? PyCFunction_NewEx(&launch_definition, module, package) : nullptr;
}

PyMethodDef functions[] = {
    {"make_launch", make_launch, METH_VARARGS,
     "make_launch(general, doc, package, kernel_type, plan_type, cpu, /)\n--\n\nPut the fast path before `general`."},
    {},
};

}  // namespace

bool install_launch(PyObject* module) {
    for (int i = 0; i < parameter_total; ++i) {
        if (!(parameter_names[i] = PyUnicode_InternFromString(parameter_spellings[i]))) return false;
    }
    launch_state_name = PyUnicode_InternFromString("launch_state");
    return launch_state_name && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace treadle
