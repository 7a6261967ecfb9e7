// The native half of interop/ops/recipes.py, which the eager shortcut and XLA's handler share.
#pragma once

#include <Python.h>

#include "core/recipe.h"
#include "python/support.h"

namespace treadle {

struct RecipeObject {
    PyObject_HEAD
    Recipe* recipe;
    PyObject* plans;  // a tuple with the Plan of each kernel, which owns its code
};

// Null, with an exception set, for anything but an initialised Recipe.
RecipeObject* as_recipe(PyObject* object);

// Takes the GIL only to compile, print or explain a fault. It works on any thread, with the GIL or without.
class PythonHost : public Host {
public:
    explicit PythonHost(RecipeObject& recipe) : recipe_(recipe) {}

    bool find_code(const Step& step, const char* block, int32_t device, Code& code) override;
    bool print(const Step& step, const tr_report* reports, size_t count) override;
    void fault(const Step& step, const char* block, const tr_report& report) override;

    // Needs the GIL. Returns whether the replay succeeded, and otherwise sets an exception.
    bool finish(tr_status status);

    // `function` returns false with an exception set, which `finish` raises.
    template <class Function>
    bool with_gil(Function function) {
        if (!Py_IsInitialized()) return false;
        return without_unwinding([&] {
            const PyGILState_STATE state = PyGILState_Ensure();
            const bool is_done = function();
            if (!is_done) error_.keep();
            PyGILState_Release(state);
            return is_done;
        });
    }

private:
    PyObject* plan_for(const Step& step) const { return PyTuple_GetItem(recipe_.plans, step.kernel); }

    RecipeObject& recipe_;
    FirstError error_;
};

}  // namespace treadle
