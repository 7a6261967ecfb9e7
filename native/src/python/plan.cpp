#include "python/plan.h"

#include <new>

#include "python/install.h"

namespace treadle {
namespace {

PyObject* plan_new(PyTypeObject* type, PyObject*, PyObject*) {
    PyObject* plan = PyType_GenericAlloc(type, 0);
    if (!plan) return nullptr;
    new (&plan_of(plan).signature) Signature;
    new (&plan_of(plan).variants) Variants;
    return plan;
}

bool read_slots(PyObject* tuple, std::vector<packing::Slot>& slots) {
    slots.resize(Py_SIZE(tuple));
    for (Py_ssize_t i = 0; i < Py_SIZE(tuple); ++i) {
        packing::Slot& slot = slots[i];
        PyObject* fields;
        if (!PyArg_ParseTuple(PyTuple_GetItem(tuple, i), "CnnOipO!UU", &slot.kind, &slot.offset, &slot.size, &slot.type,
                              &slot.ndim, &slot.written, &PyTuple_Type, &fields, &slot.name, &slot.path) ||
            !read_slots(fields, slot.fields)) {
            return false;
        }
        if (slot.kind == packing::array && !(slot.element = element_type(slot.type))) return false;
    }
    return true;
}

int plan_init(PyObject* plan, PyObject* arguments, PyObject*) try {
    Signature& signature = plan_of(plan).signature;
    PyObject* slots;
    if (!PyArg_ParseTuple(arguments, "O!nOp", &PyTuple_Type, &slots, &signature.block_size, &signature.packed_type,
                          &signature.writes_indirectly)) {
        return -1;
    }
    return read_slots(slots, signature.slots) ? 0 : -1;
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory(), -1;
}

void plan_dealloc(PyObject* plan) {
    plan_of(plan).signature.~Signature();
    plan_of(plan).variants.~Variants();
    free_instance(plan);
}

PyObject* launch_values(PyObject* plan, PyObject* dim, PyObject* values, const Placement& placement) {
    if (!Items::accepts(values) || Py_SIZE(values) != parameter_count(plan)) {
        return PyErr_Format(PyExc_TypeError, "a Plan takes a list of one value for each parameter");
    }
    return launch_plan(plan, dim, Items{values}, Items{nullptr}, placement);
}

template <bool is_recorded>
PyObject* plan_launch(PyObject* plan, PyObject* const* arguments, Py_ssize_t count) {
    Placement placement;
    placement.is_recorded = is_recorded;
    long long device = Placement::unset;
    const bool valid = count == 6 && (arguments[2] == Py_None || read_integer(arguments[2], device)) &&
                       (arguments[3] == Py_None || is_stream(arguments[3])) &&
                       read_integer(arguments[4], placement.max_blocks) &&
                       read_integer(arguments[5], placement.block_dim);
    if (!valid) return PyErr_Format(PyExc_TypeError, "Plan.launch got arguments that do not fit its signature");
    placement.stream = arguments[3] == Py_None ? nullptr : arguments[3];
    placement.device = placement.stream ? tr_stream_device(native_stream(placement.stream)) : device;
    return launch_values(plan, arguments[0], arguments[1], placement);
}

PyObject* plan_call(PyObject* plan, PyObject* values) {
    static PyObject* const one_thread = PyLong_FromLong(1);
    return launch_values(plan, one_thread, values, {TR_CPU, nullptr, 0, 0, true, false});
}

PyMethodDef plan_methods[] = {
    {"launch", fastcall(plan_launch<true>), METH_FASTCALL,
     "launch($self, dim, values, ordinal, stream, max_blocks, block_dim, /)\n--\n\nLaunch the kernel with one value "
     "for each parameter. `ordinal` and `stream` may be None."},
    {"run", fastcall(plan_launch<false>), METH_FASTCALL,
     "run($self, dim, values, ordinal, stream, max_blocks, block_dim, /)\n--\n\nLaunch it without being recorded."},
    {"call", plan_call, METH_O,
     "call($self, values, /)\n--\n\nRun one thread on the CPU at once, whatever stream is current or captured."},
    {},
};

PyType_Slot plan_slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(plan_new)},
    {Py_tp_init, reinterpret_cast<void*>(plan_init)},
    {Py_tp_dealloc, reinterpret_cast<void*>(plan_dealloc)},
    {Py_tp_methods, plan_methods},
    {},
};

PyType_Spec plan_spec{"treadle._native._core.Plan", sizeof(Plan), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                      plan_slots};

}  // namespace

bool pack_value(PyObject* plan, Py_ssize_t index, PyObject* value, char* block) {
    Py_INCREF(value);
    const bool is_packed = pack_argument(plan, plan_of(plan).signature, index, value, block);
    Py_DECREF(value);
    return is_packed;
}

bool find_code(PyObject* plan, const tr_grid& grid, const char* block, int32_t device, Code& code) {
    Variants& variants = plan_of(plan).variants;
    const Variants::Request request{plan, grid, block, block_size(plan)};
    if (device == TR_CPU) {
        HostVariant* variant = variants.for_host(request);
        if (variant) code = {device, variant->code.admits, &variant->code, &variant->history, nullptr, 0};
        return variant;
    }
    const uint64_t tag = variants.tag(plan);
    const DeviceVariant* variant = tag ? variants.for_device(request, device) : nullptr;
    if (variant) code = {device, variant->admits, nullptr, nullptr, &variant->code, tag};
    return variant;
}

bool install_plan(PyObject* module) {
    packing::value_name = PyUnicode_InternFromString("value");
    packing::bytes_name = PyUnicode_InternFromString("_bytes");
    const Owned<> type(packing::value_name && packing::bytes_name ? PyType_FromSpec(&plan_spec) : nullptr);
    return type && PyModule_AddObjectRef(module, "Plan", type.get()) == 0;
}

}  // namespace treadle
