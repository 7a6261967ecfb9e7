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
// The `Graph` that the stream is being captured into, borrowed, or null.
PyObject* graph_of(PyObject* stream);
// The same, if that is a `Trace`.
PyObject* trace_of(PyObject* stream);

// A new reference to the `Stream` that this thread or task uses on a device.
PyObject* current_stream(int32_t device);

// False until the first CPU queue, CPU capture or CUDA stream. Till then, all work runs at once.
extern bool streams_in_use;
// The same, but for captures. Till then, there is never any work to wait for.
extern bool queues_in_use;

// Memory on a CUDA stream's device. When there is none, it collects garbage, waits for the device and tries again.
tr_block* allocate_block(PyObject* stream, size_t bytes);

}  // namespace treadle
