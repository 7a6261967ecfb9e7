// The members that are added to the extension besides cffi's `ffi` and `lib`.
#pragma once

#include <Python.h>

namespace treadle {

// Each returns 0, or -1 with an exception set.

}  // namespace treadle
