// cffi owns the module's initialisation, so our own functions and types are attached by a call after the import.
#include "python/install.h"

#include <cstdint>

namespace treadle {
namespace {

int install(PyObject* module) {
    (void)module;
    return 0;
}

}  // namespace
}  // namespace treadle

extern "C" int32_t tr_install(const char* module_name) {
    const PyGILState_STATE state = PyGILState_Ensure();  // cffi released it
    PyObject* module = PyImport_ImportModule(module_name);
    const int status = module ? treadle::install(module) : -1;
    if (status < 0) PyErr_WriteUnraisable(module);  // cffi cannot pass an exception on
    Py_XDECREF(module);
    PyGILState_Release(state);
    return status;
}
