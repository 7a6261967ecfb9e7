// The native half of runtime/recording.py: how tapes hear of launches, and of memory that others can write to.
//
// While nobody records and no guard is armed, a launch pays for reading two counters. All needs the GIL.
#pragma once

#include <Python.h>

#include "python/plan.h"

namespace treadle {

extern size_t open_recorders;  // in all threads

enum class Offer { declined, taken, failed };

// A recorder takes the launch, and runs it itself. Otherwise the guards on what it writes hear of it first.
Offer offer_to_tapes(PyObject* plan, const tr_grid& grid, const Arguments& arguments, const Placement& placement);

// Notes that others can write to the array from now on, unseen. Returns false with an exception set.
bool expose(PyObject* array);

}  // namespace treadle
