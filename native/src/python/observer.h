// Runs a launch record for a Python caller: without the GIL, but with signals, printing and exceptions.
#pragma once

#include <Python.h>

#include "python/support.h"
#include "treadle.h"

namespace treadle {

// Needs the GIL. Reports go to the `print` and `fault` methods of `plan`, and whatever is raised goes to `error`.
void run_observed(const tr_launch& launch, size_t block_size, PyObject* plan, FirstError& error);

// These call the `print` and `fault` methods of `plan`. The first returns false with an exception set.
bool print_reports(PyObject* plan, const tr_report* reports, size_t count);
void raise_fault(PyObject* plan, const tr_report& report, const tr_grid& grid, const char* block, size_t block_size);

// For a launch that ended with TR_INTERRUPTED though no observer asked for that.
void raise_forked();

// The extents of the grid's `rank` axes as a new tuple, or null with an exception set.
inline PyObject* extent_tuple(const tr_grid& grid) { return tuple_of(grid.extent, grid.rank); }

}  // namespace treadle
