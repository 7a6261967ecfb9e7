// Runs a launch record for a Python caller: without the GIL, but with signals, printing and exceptions.
#pragma once

#include <Python.h>

#include "python/launch_support.h"
#include "treadle.h"

namespace treadle {

// Needs the GIL. Reports go to the `print` and `fault` methods of `plan`, and whatever is raised goes to `error`.
void run_observed(const tr_launch& launch, size_t block_size, PyObject* plan, FirstError& error);

// These call the `print` and `fault` methods of `plan`. The first returns false with an exception set.
bool print_reports(PyObject* plan, const tr_report* reports, size_t count);
void raise_fault(PyObject* plan, const tr_report& report, const tr_grid& grid, const char* block, size_t block_size);

// The extents of the grid's `rank` axes as a new tuple, or null with an exception set.
PyObject* extent_tuple(const tr_grid& grid);

}  // namespace treadle
