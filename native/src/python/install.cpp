// cffi owns the module's initialisation, so our own functions and types are attached by a call after the import.
#include "python/install.h"

#include <cstdint>

#include "python/tensor.h"

extern "C" int32_t tr_install(const char* module_name) {
    using namespace treadle;
    const PyGILState_STATE state = PyGILState_Ensure();  // cffi released it
    PyObject* module = PyImport_ImportModule(module_name);
    const bool installed = module && install_arrays(module) && install_streams(module) && install_guards(module) &&
                           install_plan(module) && install_launch(module) && install_recipes(module);
    if (!installed) PyErr_WriteUnraisable(module);  // cffi cannot pass an exception on
    Py_XDECREF(module);
    PyGILState_Release(state);
    return installed ? 0 : -1;
}
