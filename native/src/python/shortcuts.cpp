// An eager op on CPU tensors whose shapes it has seen before. interop/ops/shortcuts.py does all the rest.
#include <algorithm>

#include "python/array.h"
#include "python/install.h"
#include "python/plan.h"
#include "python/recipe.h"
#include "python/streams.h"

namespace treadle {
namespace {

constexpr size_t max_values = 64;  // operands and results together

// Places in `Shortcut`, a named tuple.
enum ShortcutField { recipe_field, makers_field, read_field, plan_field, constants_field };

// Keeps the GIL for as long as the work is brief, since getting it back can take milliseconds.
class EagerHost final : public PythonHost {
public:
    using PythonHost::PythonHost;

    void expect_delay() override {
        if (!released_) released_ = PyEval_SaveThread();
    }

    bool may_go_on() override {
        return with_gil([] { return PyErr_CheckSignals() == 0; });
    }

    void take_gil_back() {
        if (released_) PyEval_RestoreThread(released_);
    }

private:
    PyThreadState* released_ = nullptr;
};

class Call {
public:
    explicit Call(PyObject* operands) : operands_(operands), count_(Py_SIZE(operands)) {}

    ~Call() {
        for (size_t i = 0; i < array_count_; ++i) Owned<>{arrays_[i]};
        for (size_t i = 0; i < block_count_; ++i) tr_free(blocks_[i]);
    }

    // What a recipe depends on. Null, perhaps with an exception set, if no recipe can serve the call.
    PyObject* key(PyObject* is_tensor, PyObject* shaping) {
        if (count_ > max_values || static_cast<Py_ssize_t>(count_) != PyBytes_Size(shaping)) return nullptr;
        int64_t words[max_values * (3 + max_rank)], *end = words;
        for (size_t i = 0; i < count_; ++i) {
            PyObject *value = PyTuple_GetItem(operands_, i), *type = reinterpret_cast<PyObject*>(Py_TYPE(value));
            PyObject* answer = PyDict_GetItemWithError(is_tensor, type);  // which also keeps the type's address its own
            if (!answer) return nullptr;
            *end++ = reinterpret_cast<intptr_t>(type);
            attributes_[i] = PyUnicode_CheckExact(answer) ? answer : nullptr;
            arrays_[array_count_++] = answer == Py_True ? as_array(value, nullptr, -1, false) : nullptr;
            if (answer == Py_True) {
                const Array* array = array_of(arrays_[i]);
                if (!array || !array->place.is_host()) return nullptr;
                *end++ = reinterpret_cast<intptr_t>(array->element);
                *end++ = array->rank;
                end = std::copy_n(array->descriptor.shape, array->rank, end);
            } else if (PyBytes_AsString(shaping)[i] && value != Py_None) {
                if (!PyLong_CheckExact(value) || ((*end++ = PyLong_AsLongLong(value)) == -1)) return nullptr;
            }
        }
        return PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), (end - words) * sizeof *words);
    }

    PyObject* run(PyObject* shortcut) {
        RecipeObject* recipe = as_recipe(PyTuple_GetItem(shortcut, recipe_field));
        if (!recipe) return nullptr;
        sizes_ = &recipe->recipe->sizes;
        PyObject* plan = PyTuple_GetItem(shortcut, plan_field);
        Scratch<char, 4096> constants(block_size(plan));
        if (!constants.data || !pack_constants(plan, PyTuple_GetItem(shortcut, constants_field), constants.data) ||
            !add_operands(PyTuple_GetItem(shortcut, read_field))) {
            return nullptr;
        }
        Owned<> results(add_results(PyTuple_GetItem(shortcut, makers_field)));
        if (!results || (sizes_->back() > 0 && !add_block())) return nullptr;

        EagerHost host{*recipe};
        const tr_status status = recipe->recipe->replay(buffers_, constants.data, nullptr, host);
        host.take_gil_back();
        return host.finish(status) ? results.release() : nullptr;
    }

private:
    bool pack_constants(PyObject* plan, PyObject* places, char* block) {
        for (Py_ssize_t i = 0; i < Py_SIZE(places); i += 2) {
            const Py_ssize_t position = PyLong_AsSsize_t(PyTuple_GetItem(places, i));
            const Py_ssize_t parameter = PyLong_AsSsize_t(PyTuple_GetItem(places, i + 1));
            PyObject *operand = PyTuple_GetItem(operands_, position), *attribute = attributes_[position];
            const Owned<> value(attribute ? PyObject_GetAttr(operand, attribute) : Py_NewRef(operand));
            if (!value || !pack_value(plan, parameter, value.get(), block)) return false;
        }
        return true;
    }

    bool add_operands(PyObject* positions) {
        for (Py_ssize_t i = 0; i < Py_SIZE(positions); ++i) {
            const Array* array = array_of(arrays_[PyLong_AsSsize_t(PyTuple_GetItem(positions, i))]);
            if (is_contiguous(array)) {
                buffers_[buffer_count_++] = static_cast<char*>(array->descriptor.data);
                continue;
            }
            tr_array dense = contiguous_like(array);  // such as the gradient of a sum, which repeats one number
            if (!(dense.data = add_block())) return false;
            const tr_status status = tr_copy(&dense, &array->descriptor, array->rank, array->element->size);
            if (status != TR_OK) return PyErr_NoMemory();
        }
        return true;
    }

    PyObject* add_results(PyObject* makers) {
        Owned<> results(PyTuple_New(Py_SIZE(makers)));
        for (Py_ssize_t i = 0; results && i < Py_SIZE(makers); ++i) {
            PyObject* tensor = PyObject_CallNoArgs(PyTuple_GetItem(makers, i));
            if (!tensor || PyTuple_SetItem(results.get(), i, tensor) != 0) return nullptr;
            const Array* array = array_of(arrays_[array_count_++] = as_array(tensor, nullptr, -1, true));
            if (!array) return nullptr;
            if (!array->place.is_host() || !is_contiguous(array) || bytes_of(array) != (*sizes_)[buffer_count_]) {
                return PyErr_Format(PyExc_ValueError, "an adapter's allocator must make the dense tensor asked for");
            }
            buffers_[buffer_count_++] = static_cast<char*>(array->descriptor.data);
        }
        return results.release();
    }

    // Memory for the next buffer, until the call ends.
    void* add_block() {
        void* block = tr_allocate((*sizes_)[buffer_count_], false);
        if (!block) return PyErr_NoMemory();
        return buffers_[buffer_count_++] = static_cast<char*>(blocks_[block_count_++] = block);
    }

    PyObject* const operands_;
    const size_t count_;
    const std::vector<int64_t>* sizes_ = nullptr;
    PyObject* arrays_[max_values];      // null for a constant
    PyObject* attributes_[max_values];  // the name of one that stands for the constant, or null
    char* buffers_[max_values + 1];
    void* blocks_[max_values + 1];
    size_t array_count_ = 0, buffer_count_ = 0, block_count_ = 0;
};

// Earlier work on another stream, or a capture, needs the care that Python takes.
bool runs_at_once() {
    if (!streams_in_use) return true;
    const Owned<> stream(current_stream(TR_CPU));
    return stream && tr_stream_is_immediate(native_stream(stream.get()));
}

PyObject* take_shortcut(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    if (count != 4 || !PyDict_Check(arguments[0]) || !PyDict_Check(arguments[1]) || !PyBytes_Check(arguments[2]) ||
        !PyTuple_Check(arguments[3])) {
        return PyErr_Format(PyExc_TypeError, "take_shortcut takes (shortcuts, is_tensor, shaping, operands)");
    }
    return without_unwinding([&]() -> PyObject* {
        Call call{arguments[3]};
        Owned<> key(runs_at_once() ? call.key(arguments[1], arguments[2]) : nullptr);
        if (!key) return none_if(forgive_error());
        const Owned<> shortcut(Py_XNewRef(PyDict_GetItemWithError(arguments[0], key.get())));
        return shortcut && PyTuple_Check(shortcut.get()) ? call.run(shortcut.get()) : key.release();
    });
}

PyMethodDef functions[] = {
    {"take_shortcut", fastcall(take_shortcut), METH_FASTCALL,
     "take_shortcut(shortcuts, is_tensor, shaping, operands, /)\n--\n\nReturn the results, or the key that `shortcuts` "
     "lacks, or None if there can be none."},
    {},
};

}  // namespace

bool install_shortcuts(PyObject* module) {
    return PyModule_AddIntConstant(module, "MAX_SHORTCUT_VALUES", max_values) == 0 &&
           PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace treadle
