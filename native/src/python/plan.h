// The native half of runtime/plan.py: how to launch one concrete kernel.
//
// It deals with the usual arguments itself. For anything else, and so for every mistake, it calls a method of the
// Python subclass, which converts the value or raises. Error messages therefore exist only in Python.
#pragma once

#include <Python.h>

#include "core/recipe.h"
#include "python/arguments.h"
#include "python/streams.h"
#include "python/variants.h"

namespace treadle {

struct Plan {
    PyObject_HEAD
    Signature signature;
    Variants variants;
};

inline Plan& plan_of(PyObject* object) { return *reinterpret_cast<Plan*>(object); }
inline Py_ssize_t parameter_count(PyObject* plan) { return plan_of(plan).signature.slots.size(); }
inline size_t block_size(PyObject* plan) { return plan_of(plan).signature.block_size; }

// Where and how to run a launch.
struct Placement {
    static constexpr int32_t unset = INT32_MIN;

    int32_t device = unset;      // without one, it is the arrays' device
    PyObject* stream = nullptr;  // of `device`; without one, it is the current stream
    long long max_blocks = 0, block_dim = 0;
    bool at_once = false;  // on the CPU, whatever stream is current or captured
    bool is_recorded = true;

    // These two need the device to be set. The second returns a new reference, or null with an exception set.
    bool needs_no_stream() const { return device == TR_CPU && (!streams_in_use || at_once); }
    PyObject* find_stream() const { return stream ? Py_NewRef(stream) : current_stream(device); }
};

// These two return false with an exception set. The first puts a value that holds no array at its place in `block`.
bool pack_value(PyObject* plan, Py_ssize_t index, PyObject* value, char* block);
// The code stays valid for as long as the plan.
bool find_code(PyObject* plan, const tr_grid& grid, const char* block, int32_t device, Code& code);

// In call.cpp. `inputs` and `outputs` together hold one value for each parameter. Returns None, or null with an
// exception set.
PyObject* launch_plan(PyObject* plan, PyObject* dim, Items inputs, Items outputs, const Placement& placement);

}  // namespace treadle
