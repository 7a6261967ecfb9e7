// The native half of runtime/streams.py: what launches and arrays need of streams. Every function needs the GIL, and
// those that return false or null have set an exception.
#pragma once

#include <Python.h>

#include "treadle.h"

namespace treadle {

// Turns a failure into MemoryError or RuntimeError, with the core's message.
bool check(tr_status status);

bool is_stream(PyObject* object);
tr_stream* native_stream(PyObject* stream);
// The `Trace` that the stream is being captured into, borrowed, or null.
PyObject* trace_of(PyObject* stream);

// A new reference to the `Stream` that this thread or task uses on a device.
PyObject* current_stream(int32_t device);

// False until the first CPU queue, CPU capture or CUDA stream. Till then, all work runs at once.
extern bool streams_in_use;

// Keeps `owners` alive until the work queued so far is done, or during a capture for as long as the graph lives.
bool keep_alive(PyObject* stream, PyObject* const* owners, size_t count);

// Call before queueing work on these arrays, and `end_work` after it. Together they keep the memory valid for the work,
// gradients included, and order the work with the streams of the frameworks that own it. `other` is kept alive too.
bool begin_work(PyObject* stream, PyObject* const* arrays, size_t count);
bool end_work(PyObject* stream, PyObject* const* arrays, size_t count, PyObject* other = nullptr);

// Tells an array's owners of a queued write: now, or during a capture at each launch of the graph.
bool report_write(PyObject* stream, PyObject* array);

// Memory on a CUDA stream's device. When there is none, it collects garbage, waits for the device and tries again.
tr_block* allocate_block(PyObject* stream, size_t bytes);

// Lets go of what finished work kept alive. This can run any Python code, and is cheap when there is nothing.
void release_finished();

}  // namespace treadle
