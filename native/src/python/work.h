// What queued work needs: that its memory stays valid, and that those who share it hear of writes. Every function needs
// the GIL, and those that return false have set an exception.
#pragma once

#include <Python.h>

#include "treadle.h"

namespace treadle {

// Keeps `owners` alive until the work queued so far is done, or during a capture for as long as the graph lives.
bool keep_alive(PyObject* stream, PyObject* const* owners, size_t count);

// Call before queueing work on these arrays, and `end_work` after it. Together they keep the memory valid for the work,
// gradients included, and order the work with the streams of the frameworks that own it. `other` is kept alive too.
bool begin_work(PyObject* stream, PyObject* const* arrays, size_t count);
bool end_work(PyObject* stream, PyObject* const* arrays, size_t count, PyObject* other = nullptr);

// Tells an array's owners of a queued write: now, or during a capture at each launch of the graph.
bool report_write(PyObject* stream, PyObject* array);
// The same for each item of a tuple.
bool report_writes(PyObject* stream, PyObject* written);

// Launches a `Graph` that uses these arrays, with all of the above.
bool run_graph(PyObject* stream, PyObject* graph, tr_graph* native, PyObject* const* arrays, size_t count,
               PyObject* written);

// Lets go of what finished work kept alive. This can run any Python code, and is cheap when there is nothing.
void release_finished();

}  // namespace treadle
