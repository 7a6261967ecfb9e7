// Loading and launching kernels. A comment in the PTX names a library with the same code, compiled for the host.
#include <dlfcn.h>

#include <cstdio>

#include "model.h"

namespace {

constexpr size_t parameter_limit = 4096;

// What follows `key` in the text, up to one of `stops`.
string after(const string& text, const string& key, const char* stops) {
    size_t begin = text.find(key);
    if (begin == string::npos) return "";
    begin += key.size();
    return text.substr(begin, text.find_first_of(stops, begin) - begin);
}

// The first driver that reads a version of PTX. Since 7.0, the two numbers have moved together.
int driver_for(const string& ptx_version) {
    int major = 0, minor = 0;
    sscanf(ptx_version.c_str(), "%d.%d", &major, &minor);
    return (major + 4) * 1000 + minor * 10;
}

CUmodule load(const string& ptx) {
    CUcontext context = current();
    require_safe_for_captures();
    const int target = atoi(after(ptx, "\n.target sm_", "\n").c_str());
    require(target > 0, CUDA_ERROR_INVALID_PTX, "the image is not PTX");
    require(target <= arch_of(context->ordinal), CUDA_ERROR_INVALID_PTX, "the PTX is for a newer device");
    if (driver_for(after(ptx, "\n.version ", "\n")) > setting("driver_version")) {
        throw Refusal{CUDA_ERROR_UNSUPPORTED_PTX_VERSION};
    }
    const string path = after(ptx, "// host library: ", "\n");
    require(!path.empty(), CUDA_ERROR_INVALID_PTX, "the PTX was not made with the double attached");
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw Refusal{CUDA_ERROR_INVALID_PTX, dlerror()};
    return model.modules.add({context, ptx, library});
}

CUfunction find_function(CUmodule module, const string& name) {
    const string header = after(module->ptx, ".entry " + name + "(", "{");
    require(!header.empty(), CUDA_ERROR_NOT_FOUND, "the PTX has no such entry");
    const size_t bytes = atoi(after(header, "_param_0[", "]").c_str());
    require(bytes > 0 && bytes <= parameter_limit, CUDA_ERROR_INVALID_PTX, "the parameter is missing or over 4 KB");
    const int declared = atoi(after(header, ".maxntid ", ",\n").c_str());
    const unsigned max_threads = std::min<int>(setting("max_threads"), declared ? declared : INT32_MAX);
    auto code = reinterpret_cast<void (*)(const void*)>(dlsym(module->library, name.c_str()));
    require(code, CUDA_ERROR_NOT_FOUND, "the host library has no such entry");
    return model.functions.add({module, name, bytes, max_threads, code});
}

std::vector<char> parameters_of(CUfunction function, void** parameters, void** extra) {
    require(!parameters != !extra, CUDA_ERROR_INVALID_VALUE, "parameters must be passed in exactly one way");
    void* block = parameters ? parameters[0] : nullptr;
    size_t size = parameters ? function->parameter_bytes : 0;
    for (; extra && *extra; extra += 2) {
        if (uintptr_t(*extra) == CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT) block = extra[1];
        if (uintptr_t(*extra) == CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT) size = *static_cast<size_t*>(extra[1]);
    }
    require(block && size == function->parameter_bytes, CUDA_ERROR_INVALID_VALUE,
            "the parameters do not match the PTX");
    return {static_cast<char*>(block), static_cast<char*>(block) + size};
}

}  // namespace

EXPORT CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count, CUjit_option* options,
                                   void** values) {
    return call(__func__, [&] {
        for (unsigned i = 0; i < count; ++i) {
            require(options[i] == CU_JIT_ERROR_LOG_BUFFER || options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
                    CUDA_ERROR_INVALID_VALUE, "the double does not model this option");
            if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) values[i] = nullptr;  // the bytes written
        }
        *module = load(static_cast<const char*>(image));
    });
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    return call(__func__, [&] {
        require(model.modules[module]->context == current(), CUDA_ERROR_INVALID_CONTEXT, "another context loaded it");
        if (!module->functions.count(name)) module->functions.emplace(name, find_function(module, name));
        *function = module->functions[name];
    });
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
    return call(__func__, [&] {
        require(model.functions[function]->module->context == current(), CUDA_ERROR_INVALID_CONTEXT,
                "another context loaded it");
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, CUDA_ERROR_INVALID_VALUE,
                "the double does not model this attribute");
        *value = function->max_threads;
    });
}

EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                               unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream handle,
                               void** parameters, void** extra) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        require(model.functions[function]->module->context == stream->context, CUDA_ERROR_INVALID_HANDLE,
                "the function belongs to another context");
        require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0,
                CUDA_ERROR_INVALID_VALUE, "the double models one dimension and no shared memory");
        require(grid_x >= 1 && grid_x <= INT32_MAX && block_x >= 1 && block_x <= 1024, CUDA_ERROR_INVALID_VALUE,
                "the grid or the block is empty or too large");
        require(block_x <= function->max_threads, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
                "the function needs smaller blocks");
        enqueue(stream, "kernel " + function->name,
                [=, block = parameters_of(function, parameters, extra)](Operation& by) {
                    run_kernel(by, *model.functions[function], grid_x, block_x, block);
                });
        model.counts["last_blocks"] = grid_x;
        model.counts["last_block_size"] = block_x;
        model.counts["last_stream"] = intptr_t(handle);
    });
}
