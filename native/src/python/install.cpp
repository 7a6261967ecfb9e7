// cffi owns the module's initialisation, so our own functions and types are attached by a call after the import.
#include "python/install.h"

#include <cstdint>
#include <initializer_list>

extern "C" int32_t tr_install(const char* module_name) {
    using namespace treadle;
    const PyGILState_STATE state = PyGILState_Ensure();  // cffi released it
    PyObject* module = PyImport_ImportModule(module_name);
    bool installed = module != nullptr;
    for (const auto install : {install_arrays, install_guards, install_launch, install_partners, install_plan,
                               install_recipes, install_recording, install_shortcuts, install_streams, install_xla}) {
        installed = installed && install(module);
    }
    if (!installed) PyErr_WriteUnraisable(module);  // cffi cannot pass an exception on
    Py_XDECREF(module);
    PyGILState_Release(state);
    return installed ? 0 : -1;
}
