#include "python/plan.h"

#include <list>
#include <new>
#include <utility>
#include <vector>

#include "python/guards.h"
#include "python/install.h"
#include "python/observer.h"
#include "python/packing.h"
#include "python/streams.h"
#include "python/tensor.h"

namespace treadle {
namespace {

using namespace packing;

// Places in `Packed`, the named tuple that holds an argument that Python has converted.
constexpr Py_ssize_t packed_data = 0, packed_arrays = 2, packed_written = 3, packed_objects = 5;

struct Variant {
    tr_variant code;
    tr_history history;
};

struct DeviceVariant {
    decltype(tr_variant::admits) admits;
    tr_device_kernel code;
};

struct Layout {
    std::vector<Slot> slots;
    Py_ssize_t block_size = 0;
    PyObject* packed_type = nullptr;
    int writes_indirectly = 0;
    std::list<Variant> variants;  // running and queued launches point into it
    std::list<DeviceVariant> device_variants;
    unsigned long long tag = 0;  // marks the reports of queued launches; zero before the first
};

struct Plan {
    PyObject_HEAD
    Layout layout;
};

Layout& layout_of(PyObject* plan) { return reinterpret_cast<Plan*>(plan)->layout; }

PyObject *record_name, *before_writes_name;

// One launch, from its Python arguments to its end. Methods that return false have set an exception.
class Call {
public:
    Call(PyObject* plan, Items inputs, Items outputs)
        : plan_(plan), layout_(layout_of(plan)), values_(layout_.slots.size()), block_(layout_.block_size) {
        if (!values_.data) return;
        // Own them, since converting one can run Python that changes the lists.
        for (Items items : {inputs, outputs}) {
            for (Py_ssize_t i = 0; i < items.size(); ++i) values_.data[count_++] = Py_NewRef(items[i]);
        }
    }

    ~Call() {
        for (Py_ssize_t i = 0; i < count_; ++i) Decref{}(values_.data[i]);
    }

    bool run(PyObject* dim, const Placement& placement) {
        if (!values_.data || !block_.data || !read_dim(dim)) return false;
        for (Py_ssize_t i = 0; i < count_; ++i) {
            if (!pack(i)) return false;
        }
        int32_t device = placement.device;
        if (!choose_device(device)) return false;
        if (!grid_.extent[0] || !grid_.extent[1] || !grid_.extent[2] || !grid_.extent[3]) return true;
        if (open_recorders || armed_guards) {
            bool is_taken = false;
            if (!meet_tapes(device, placement, is_taken) || is_taken) return !PyErr_Occurred();
        }
        if (device == TR_CPU && (!streams_in_use || placement.at_once)) return run_now();

        PyObject* stream = placement.stream ? Py_NewRef(placement.stream) : current_stream(device);
        if (!stream) return false;
        const bool done = tr_stream_is_immediate(native_stream(stream)) ? run_now() : enqueue(stream, placement);
        Py_DECREF(stream);
        return done;
    }

    bool find_code(const tr_grid& grid, const char* block, int32_t device, Code& code) {
        if (!block_.data || !find_tag()) return false;
        grid_ = grid;
        std::memcpy(block_.data, block, layout_.block_size);
        if (device == TR_CPU) {
            Variant* variant = find_variant();
            if (variant) code = {device, variant->code.admits, &variant->code, &variant->history, nullptr, 0};
            return variant;
        }
        const DeviceVariant* variant = find_device_variant(device);
        if (variant) code = {device, variant->admits, nullptr, nullptr, &variant->code, layout_.tag};
        return variant;
    }

private:
    // ---- Tapes ----

    // A recorder takes the launch, and runs it itself. Otherwise the guards on what it writes hear of it first.
    bool meet_tapes(int32_t device, const Placement& placement, bool& is_taken) {
        PyObject* recorder = open_recorders && placement.is_recorded ? current_recorder() : Py_NewRef(Py_None);
        if (!recorder) return false;
        is_taken = recorder != Py_None;
        bool done = true;
        if (is_taken || writes_guarded()) {
            PyObject* launch = describe(device, placement);
            PyObject* result = !launch    ? nullptr
                               : is_taken ? PyObject_CallMethodObjArgs(recorder, record_name, plan_, launch, nullptr)
                                          : PyObject_CallMethodObjArgs(plan_, before_writes_name, launch, nullptr);
            done = result != nullptr;
            Py_XDECREF(result);
            Py_XDECREF(launch);
        }
        Py_DECREF(recorder);
        return done;
    }

    bool writes_guarded() {
        bool found = armed_guards && layout_.writes_indirectly;
        if (armed_guards) for_each_array(packed_written, [&](PyObject* array) { found = found || is_guarded(array); });
        return found;
    }

    PyObject* describe(int32_t device, const Placement& placement) {
        PyObject* values = PyTuple_New(count_);
        for (Py_ssize_t i = 0; values && i < count_; ++i) {
            PyObject* value = frozen(i);
            if (!value || PyTuple_SetItem(values, i, value) != 0) Py_CLEAR(values);
        }
        if (!values) return nullptr;
        const bool is_plain = device == TR_CPU && (!streams_in_use || placement.at_once);
        PyObject* stream = is_plain ? Py_NewRef(Py_None)
                                    : (placement.stream ? Py_NewRef(placement.stream) : current_stream(device));
        PyObject* block = PyBytes_FromStringAndSize(block_.data, layout_.block_size);
        return new_call(Py_BuildValue("NNiNLLN", extent_tuple(grid_), values, device, stream, placement.max_blocks,
                                      placement.block_dim, block));
    }

    // An argument in a form that cannot change: an array, None, a plain number or a `Packed`.
    PyObject* frozen(Py_ssize_t index) {
        const Slot& slot = layout_.slots[index];
        PyObject* value = values_.data[index];
        if (slot.kind == array && is_packed(value)) {
            const Items arrays{PyTuple_GetItem(value, packed_arrays)};
            return Py_NewRef(arrays.size() ? arrays[0] : Py_None);
        }
        if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != slot.type) return Py_NewRef(value);
        PyObject* bytes = PyBytes_FromStringAndSize(block_.data + slot.offset, slot.size);
        return PyObject_CallFunction(layout_.packed_type, "NO", bytes, value);
    }

    // ---- Running ----

    bool run_now() {
        Variant* variant = find_variant();
        if (!variant) return false;
        FirstError error;
        run_observed({grid_, block_.data, &variant->code, &variant->history}, layout_.block_size, plan_, error);
        for_each_array(packed_written, [&](PyObject* array) {  // a launch that failed may have written too
            if (!notify_written(array)) error.keep();
        });
        if (variant->code.uses_handles) release_finished();  // what died during the launch
        return error.raise_if_any();
    }

    bool enqueue(PyObject* stream, const Placement& placement) {
        tr_stream* native = native_stream(stream);
        const int32_t device = tr_stream_device(native);
        const auto size = static_cast<size_t>(layout_.block_size);
        if (!find_tag() || (tr_capture_owner(native) && !keep_objects(stream))) return false;
        if (PyObject* trace = trace_of(stream)) {
            return hand_over(trace, placement) && submit(stream, nullptr, [] { return TR_OK; });
        }
        if (device == TR_CPU) {
            Variant* variant = find_variant();
            if (!variant) return false;
            const tr_launch launch{grid_, block_.data, &variant->code, &variant->history};
            return submit(stream, plan_, [&] { return tr_enqueue_launch(native, &launch, size, layout_.tag); });
        }
        const DeviceVariant* variant = find_device_variant(device);
        if (!variant) return false;
        auto* graph = variant->code.uses_handles ? static_cast<PyObject*>(tr_capture_owner(native)) : nullptr;
        if (graph && PyObject_SetAttrString(graph, "_uses_handles", Py_True) != 0) return false;
        const tr_device_launch launch{
            grid_, block_.data, size, &variant->code, placement.block_dim, placement.max_blocks, layout_.tag};
        // The driver waits when its own queue is full.
        return submit(stream, nullptr,
                      [&] { return without_gil([&] { return tr_enqueue_device_launch(native, &launch); }); });
    }

    // A trace needs no code yet, since it may drop the launch.
    bool hand_over(PyObject* trace, const Placement& placement) {
        PyObject* result = PyObject_CallMethod(trace, "launched", "ONNLL", plan_, extent_tuple(grid_),
                                               PyBytes_FromStringAndSize(block_.data, layout_.block_size),
                                               placement.max_blocks, placement.block_dim);
        Py_XDECREF(result);
        return result != nullptr;
    }

    // For a graph. Queued work needs no more than its lease on the handle table.
    bool keep_objects(PyObject* stream) {
        bool kept = true;
        for_each_array(packed_objects, [&](PyObject* object) { kept = kept && keep_alive(stream, &object, 1); });
        return kept;
    }

    // The work needs `owner`, if there is one, besides its arrays.
    template <class Submit>
    bool submit(PyObject* stream, PyObject* owner, Submit submit) {
        Scratch<PyObject*, 64> arrays{array_count_};
        if (!arrays.data) return false;
        size_t count = 0;
        for_each_array(packed_arrays, [&](PyObject* array) { arrays.data[count++] = array; });
        if (!begin_work(stream, arrays.data, count) || !check(submit())) return false;
        FirstError error;
        if (!end_work(stream, arrays.data, count, owner)) error.keep();
        for_each_array(packed_written, [&](PyObject* array) {
            if (!report_write(stream, array)) error.keep();
        });
        if (layout_.writes_indirectly && !report_write(stream, plan_)) error.keep();  // for what handles lead to
        return error.raise_if_any();
    }

    // ---- The arguments ----

    // `which` is `packed_arrays` for all of them, `packed_written`, or `packed_objects`.
    template <class Visit>
    void for_each_array(Py_ssize_t which, Visit visit) {
        for (Py_ssize_t index = 0; index < count_; ++index) {
            const Slot& slot = layout_.slots[index];
            PyObject* value = values_.data[index];
            if (is_packed(value)) {
                const Items arrays{PyTuple_GetItem(value, which)};
                for (Py_ssize_t i = 0; i < arrays.size(); ++i) visit(arrays[i]);
            } else if (slot.kind == array && value != Py_None &&
                       (which == packed_arrays || (which == packed_written && slot.written))) {
                visit(value);
            }
        }
    }

    // Python decides when there are no arrays, or some are elsewhere.
    bool choose_device(int32_t& device) {
        int32_t found = device;
        bool agree = true;
        for_each_array(packed_arrays, [&](PyObject* array) {
            const int32_t ordinal = ordinal_of(array);
            if (found == Placement::unset) found = ordinal;
            agree &= ordinal == found;
            ++array_count_;
        });
        if (agree && found != Placement::unset) return device = found, true;

        PyObject* values = PyTuple_New(count_);
        for (Py_ssize_t i = 0; values && i < count_; ++i) PyTuple_SetItem(values, i, Py_NewRef(values_.data[i]));
        PyObject* wanted = device == Placement::unset ? Py_NewRef(Py_None) : PyLong_FromLong(device);
        PyObject* chosen = PyObject_CallMethod(plan_, "place", "NN", wanted, values);
        const bool parsed = chosen && PyArg_Parse(chosen, "i", &device);
        Py_XDECREF(chosen);
        return parsed;
    }

    bool read_dim(PyObject* dim) {
        if (read_usual_dim(dim, grid_)) return true;
        PyObject* extent = PyObject_CallMethod(plan_, "extent", "(O)", dim);
        if (!extent) return false;
        const bool valid = read_usual_dim(extent, grid_);
        Py_DECREF(extent);
        return valid || broken_promise("extent");
    }

    bool is_packed(PyObject* value) const { return reinterpret_cast<PyObject*>(Py_TYPE(value)) == layout_.packed_type; }

    bool pack(Py_ssize_t index) {
        const Slot& slot = layout_.slots[index];
        PyObject*& value = values_.data[index];
        char* target = block_.data + slot.offset;
        if (!is_packed(value)) {
            if (pack_usual(slot, value, target)) return true;
            if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;  // such as Ctrl-C
            PyErr_Clear();
            PyObject* packed = PyObject_CallMethod(plan_, "pack", "nO", index, value);
            if (!packed) return false;
            Py_DECREF(std::exchange(value, packed));
        }
        PyObject* bytes = is_packed(value) ? PyTuple_GetItem(value, packed_data) : nullptr;
        if (!bytes || !PyBytes_Check(bytes) || Py_SIZE(bytes) != slot.size) return broken_promise("pack");
        std::memcpy(target, PyBytes_AsString(bytes), slot.size);
        return true;
    }

    // ---- The code ----

    Variant* find_variant() {
        for (Variant& variant : layout_.variants) {
            if (variant.code.admits(&grid_, block_.data)) return &variant;
        }
        PyObject* fields = PyObject_CallMethod(plan_, "specialise", "NN", extent_tuple(grid_),
                                               PyBytes_FromStringAndSize(block_.data, layout_.block_size));
        if (!fields) return nullptr;
        tr_variant code;
        unsigned long long admits, run, sums;
        const bool parsed = PyArg_ParseTuple(fields, "KKipddpK", &admits, &run, &code.lanes, &code.has_loops, &code.cost,
                                             &code.atomic_cost, &code.uses_handles, &sums);
        Py_DECREF(fields);
        if (!parsed) return nullptr;
        code.admits = reinterpret_cast<decltype(code.admits)>(admits);
        code.run = reinterpret_cast<decltype(code.run)>(run);
        code.sums = reinterpret_cast<const tr_sums*>(sums);
        if (!code.admits(&grid_, block_.data)) return broken_promise("specialise"), nullptr;
        try {
            return &layout_.variants.emplace_back(Variant{code, {}});
        } catch (const std::bad_alloc&) {
            return PyErr_NoMemory(), nullptr;
        }
    }

    const DeviceVariant* find_device_variant(int32_t device) {
        for (const DeviceVariant& variant : layout_.device_variants) {
            if (variant.code.device == device && variant.admits(&grid_, block_.data)) return &variant;
        }
        PyObject* fields = PyObject_CallMethod(plan_, "specialise_cuda", "iNN", device, extent_tuple(grid_),
                                               PyBytes_FromStringAndSize(block_.data, layout_.block_size));
        if (!fields) return nullptr;
        unsigned long long admits, function;
        int max_block, uses_handles;
        const bool parsed = PyArg_ParseTuple(fields, "KKip", &admits, &function, &max_block, &uses_handles);
        Py_DECREF(fields);
        if (!parsed) return nullptr;
        const DeviceVariant variant{reinterpret_cast<decltype(tr_variant::admits)>(admits),
                                    {reinterpret_cast<void*>(function), device, max_block, uses_handles}};
        if (!variant.admits(&grid_, block_.data)) return broken_promise("specialise_cuda"), nullptr;
        try {
            return &layout_.device_variants.emplace_back(variant);
        } catch (const std::bad_alloc&) {
            return PyErr_NoMemory(), nullptr;
        }
    }

    bool find_tag() {
        if (layout_.tag) return true;
        PyObject* tag = PyObject_CallMethod(plan_, "tag", nullptr);
        const bool parsed = tag && PyArg_Parse(tag, "K", &layout_.tag);
        Py_XDECREF(tag);
        return parsed;
    }

    static bool broken_promise(const char* method) {
        PyErr_Format(PyExc_SystemError, "Plan.%s returned something that does not fit the launch", method);
        return false;
    }

    PyObject* const plan_;
    Layout& layout_;
    Scratch<PyObject*, 64> values_;
    Scratch<char, 4096> block_;
    Py_ssize_t count_ = 0;
    size_t array_count_ = 0;
    tr_grid grid_;
};

// ---- The type ----

PyObject* plan_new(PyTypeObject* type, PyObject*, PyObject*) {
    PyObject* plan = PyType_GenericAlloc(type, 0);
    if (plan) new (&layout_of(plan)) Layout;
    return plan;
}

int plan_init(PyObject* plan, PyObject* arguments, PyObject*) {
    Layout& layout = layout_of(plan);
    PyObject* slots;
    if (!PyArg_ParseTuple(arguments, "O!nOp", &PyTuple_Type, &slots, &layout.block_size, &layout.packed_type,
                          &layout.writes_indirectly)) {
        return -1;
    }
    try {
        layout.slots.resize(Py_SIZE(slots));
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory(), -1;
    }
    for (Py_ssize_t i = 0; i < Py_SIZE(slots); ++i) {
        Slot& slot = layout.slots[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(slots, i), "CnnOip", &slot.kind, &slot.offset, &slot.size, &slot.type,
                              &slot.ndim, &slot.written)) {
            return -1;
        }
        if (slot.kind == array && !(slot.element = element_type(slot.type))) return -1;
    }
    return 0;
}

void plan_dealloc(PyObject* plan) {
    PyTypeObject* type = Py_TYPE(plan);
    layout_of(plan).~Layout();
    reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(plan);
    Py_DECREF(type);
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
    {"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(plan_launch<true>)), METH_FASTCALL,
     "launch($self, dim, values, ordinal, stream, max_blocks, block_dim, /)\n--\n\nLaunch the kernel with one value "
     "for "
     "each parameter. `ordinal` and `stream` may be None."},
    {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(plan_launch<false>)), METH_FASTCALL,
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

Py_ssize_t parameter_count(PyObject* plan) { return layout_of(plan).slots.size(); }

size_t block_size(PyObject* plan) { return layout_of(plan).block_size; }

bool pack_value(PyObject* plan, Py_ssize_t index, PyObject* value, char* block) {
    const Slot& slot = layout_of(plan).slots[index];
    if (pack_usual(slot, value, block + slot.offset)) return true;
    PyErr_Clear();
    PyObject* packed = PyObject_CallMethod(plan, "pack", "nO", index, value);
    if (!packed) return false;
    std::memcpy(block + slot.offset, PyBytes_AsString(PyTuple_GetItem(packed, packed_data)), slot.size);
    Py_DECREF(packed);
    return true;
}

bool find_code(PyObject* plan, const tr_grid& grid, const char* block, int32_t device, Code& code) {
    return Call{plan, Items{nullptr}, Items{nullptr}}.find_code(grid, block, device, code);
}

PyObject* launch_plan(PyObject* plan, PyObject* dim, Items inputs, Items outputs, const Placement& placement) {
    Call call{plan, inputs, outputs};
    return without_unwinding([&] { return call.run(dim, placement); }) ? Py_NewRef(Py_None) : nullptr;
}

bool install_plan(PyObject* module) {
    value_name = PyUnicode_InternFromString("value");
    bytes_name = PyUnicode_InternFromString("_bytes");
    record_name = PyUnicode_InternFromString("_launch");
    before_writes_name = PyUnicode_InternFromString("before_writes");
    const bool has_names = value_name && bytes_name && record_name && before_writes_name;
    PyObject* type = has_names ? PyType_FromSpec(&plan_spec) : nullptr;
    const bool added = type && PyModule_AddObjectRef(module, "Plan", type) == 0;
    Py_XDECREF(type);
    return added;
}

}  // namespace treadle
