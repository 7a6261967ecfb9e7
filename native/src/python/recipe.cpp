#define PY_SSIZE_T_CLEAN
#include "python/recipe.h"

#include <memory>
#include <new>

#include "python/install.h"
#include "python/observer.h"
#include "python/plan.h"
#include "python/streams.h"

namespace treadle {
namespace {

PyTypeObject* recipe_type;

RecipeObject& object_of(PyObject* self) { return *reinterpret_cast<RecipeObject*>(self); }

// Only recipes.py makes recipes, so these check types and no more. They return false with an exception set.

template <class Item, class Read>
bool read_all(PyObject* tuple, std::vector<Item>& items, Read read) {
    const Py_ssize_t count = PyTuple_Size(tuple);
    items.resize(count < 0 ? 0 : count);
    for (Py_ssize_t i = 0; i < count; ++i) {
        if (!read(PyTuple_GetItem(tuple, i), items[i])) return false;
    }
    return count >= 0;
}

bool read_number(PyObject* object, int64_t& number) { return PyArg_Parse(object, "L", &number); }

bool read_relocation(PyObject* fields, Step::Relocation& relocation) {
    return PyArg_ParseTuple(fields, "nn", &relocation.at, &relocation.buffer);
}

bool read_patch(PyObject* fields, Step::Patch& patch) {
    return PyArg_ParseTuple(fields, "nnn", &patch.at, &patch.from, &patch.size);
}

bool read_step(PyObject* fields, Step& step) {
    int kind;
    const char* block;
    Py_ssize_t size;
    PyObject *relocations, *patches;
    int64_t* extent = step.grid.extent;
    if (!PyArg_ParseTuple(fields, "Cy#OOn(LLLL)LLL", &kind, &block, &size, &relocations, &patches, &step.kernel, extent,
                          extent + 1, extent + 2, extent + 3, &step.grid.rank, &step.max_blocks, &step.block_dim)) {
        return false;
    }
    step.kind = static_cast<Step::Kind>(kind);
    step.block.assign(block, block + size);
    return read_all(relocations, step.relocations, read_relocation) && read_all(patches, step.patches, read_patch);
}

bool read_loop(PyObject* fields, Recipe::Loop& loop) {
    PyObject* strides;
    return PyArg_ParseTuple(fields, "LO", &loop.count, &strides) && read_all(strides, loop.strides, read_number);
}

int initialise(PyObject* self, PyObject* arguments, PyObject*) try {
    if (object_of(self).recipe) return PyErr_Format(PyExc_RuntimeError, "a Recipe can be initialised only once"), -1;
    auto recipe = std::make_unique<Recipe>();
    PyObject *plans, *steps, *loops, *sizes;
    if (!PyArg_ParseTuple(arguments, "O!OnOOipppp", &PyTuple_Type, &plans, &steps, &recipe->first_looped, &loops,
                          &sizes, &recipe->device, &recipe->is_bound, &recipe->uses_own_memory, &recipe->is_exclusive,
                          &recipe->is_watched) ||
        !read_all(steps, recipe->steps, read_step) || !read_all(loops, recipe->loops, read_loop) ||
        !read_all(sizes, recipe->sizes, read_number)) {
        return -1;
    }
    recipe->set_kernel_count(Py_SIZE(plans));
    object_of(self).plans = Py_NewRef(plans);
    object_of(self).recipe = recipe.release();
    return 0;
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory(), -1;
}

void deallocate(PyObject* self) {
    delete object_of(self).recipe;
    Py_XDECREF(object_of(self).plans);
    free_instance(self);
}

PyObject* prepare(PyObject* self, PyObject* ordinal) {
    int device;
    RecipeObject* recipe = as_recipe(self);
    if (!recipe || !PyArg_Parse(ordinal, "i", &device)) return nullptr;
    PythonHost host{*recipe};
    return none_if(host.finish(recipe->recipe->prepare(device, host)));
}

PyMethodDef methods[] = {
    {"prepare", prepare, METH_O, "prepare($self, ordinal, /)\n--\n\nCompile and load the code that a device needs."},
    {},
};

PyType_Slot slots[] = {
    {Py_tp_new, reinterpret_cast<void*>(PyType_GenericNew)},
    {Py_tp_init, reinterpret_cast<void*>(initialise)},
    {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
    {Py_tp_methods, methods},
    {},
};

PyType_Spec specification{"treadle._native._core.Recipe", sizeof(RecipeObject), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

}  // namespace

RecipeObject* as_recipe(PyObject* object) {
    if (PyObject_TypeCheck(object, recipe_type) && object_of(object).recipe) return &object_of(object);
    PyErr_Format(PyExc_TypeError, "expected a Recipe");
    return nullptr;
}

bool PythonHost::find_code(const Step& step, const char* block, int32_t device, Code& code) {
    return with_gil([&] { return treadle::find_code(plan_for(step), step.grid, block, device, code); });
}

bool PythonHost::print(const Step& step, const tr_report* reports, size_t count) {
    return with_gil([&] { return print_reports(plan_for(step), reports, count); });
}

void PythonHost::fault(const Step& step, const char* block, const tr_report& report) {
    with_gil([&] { return raise_fault(plan_for(step), report, step.grid, block, step.block.size()), false; });
}

bool PythonHost::finish(tr_status status) {
    if (!error_.raise_if_any()) return false;
    if (status != TR_INTERRUPTED) return check(status);
    raise_forked();
    return false;
}

bool install_recipes(PyObject* module) {
    recipe_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&specification));
    return recipe_type && PyModule_AddType(module, recipe_type) == 0;
}

}  // namespace treadle
