// `treadle.launch` itself. A plain launch of a kernel that has a plan for its arguments never enters Python; all else
// is passed on.
#include "python/fast_path.h"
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
PyObject *launch_state_name, *ordinal_name, *kernel_type, *plan_type, *cpu_device;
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

// What decides which concrete form of a generic kernel takes these arguments: the dtype and rank of each array, and
// the type of anything else. The items come in pairs.
PyObject* types_key(Items first, Items second) {
    // Making the tuple can collect garbage, and so change a list.
    const Py_ssize_t leading = first.size(), total = leading + second.size();
    return make_tuple(2 * total, [&](Py_ssize_t i) -> PyObject* {
        PyObject* value = i / 2 < leading ? first[i / 2] : second[i / 2 - leading];
        if (!value) return nullptr;
        if (!is_array(value)) return Py_NewRef(i % 2 ? Py_None : reinterpret_cast<PyObject*>(Py_TYPE(value)));
        return i % 2 ? PyLong_FromLong(array_of(value)->rank) : Py_NewRef(array_of(value)->element->dtype);
    });
}

// A concrete kernel's `launch_state` is its plan, and a generic one's is a dict of the concrete kernels by `types_key`.
// Null, perhaps without an exception, if there is none yet.
Owned<> find_plan(PyObject* kernel, Items first, Items second) {
    Owned<> state(PyObject_GetAttr(kernel, launch_state_name));
    if (!state || is_a(state.get(), plan_type)) return state;
    const Owned<> key(PyDict_CheckExact(state.get()) ? types_key(first, second) : nullptr);
    PyObject* instance = key ? PyDict_GetItemWithError(state.get(), key.get()) : nullptr;
    return instance ? find_plan(instance, first, second) : nullptr;
}

PyObject* try_launch(PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
    PyObject* bound[parameter_total] = {};
    Placement placement;
    if (!bind(arguments, count, keywords, bound) || !is_a(bound[kernel], kernel_type) ||
        !read_placement(bound, placement) || !Items::accepts(bound[inputs]) || !Items::accepts(bound[outputs])) {
        return nullptr;
    }
    const Items first{bound[inputs]}, second{bound[outputs]};
    const Owned<> plan = find_plan(bound[kernel], first, second);
    if (!plan || first.size() + second.size() != parameter_count(plan.get())) return nullptr;
    PyObject* result = launch_plan(plan.get(), bound[dim], first, second, placement);
    // The plan refuses these, which need another kernel. Looking only now costs plain launches nothing.
    if (!result && (has_tensor_value(first) || has_tensor_value(second))) forgive_error();
    return result;
}

PyObject* configure_launch(PyObject*, PyObject* arguments) {
    if (!PyArg_ParseTuple(arguments, "OOOO!O", &kernel_type, &plan_type, &cpu_device, &PyDict_Type, &known_devices,
                          &tensor_value_type)) {
        return nullptr;
    }
    Py_INCREF(arguments);  // its items are borrowed for good
    Py_RETURN_NONE;
}

PyObject* types_key_from_python(PyObject*, PyObject* values) {
    if (!Items::accepts(values)) return PyErr_Format(PyExc_TypeError, "types_key takes a list");
    return types_key(Items{values}, Items{nullptr});
}

PyMethodDef functions[] = {
    {"configure_launch", configure_launch, METH_VARARGS, nullptr},
    {"fast_launch", FastPath<try_launch>::make, METH_VARARGS, nullptr},
    {"types_key", types_key_from_python, METH_O, nullptr},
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
