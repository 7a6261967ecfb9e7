#include "cuda/library.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>

namespace treadle::cuda {

Driver driver;

namespace {

std::atomic<int> version{0};
bool is_initialised = false, inherited = false;

[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { inherited = is_initialised; });

template <class Signature>
void resolve(void* library, const char* symbol, Function<Signature>& function) {
    function.address = reinterpret_cast<Signature*>(dlsym(library, symbol));
    if (!function.address) throw Error(std::string("the CUDA driver lacks ") + symbol + "; it must support CUDA 11.4");
}

void open(const std::string& path) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw Error(std::string("the CUDA driver could not be loaded: ") + dlerror());
#define TREADLE_RESOLVE(name, symbol, parameters) resolve(library, #symbol, driver.name);
    TREADLE_CUDA_FUNCTIONS(TREADLE_RESOLVE)
#undef TREADLE_RESOLVE
    call(driver.cuInit, 0);
    int found;
    call(driver.cuDriverGetVersion, &found);
    is_initialised = true;
    version = found;
}

// The usual cause of a result whose own description does not help.
const char* advice_for(CUresult result) {
    switch (result) {
        case CUDA_ERROR_NOT_INITIALIZED:
            return "This usually means that the process was forked after its parent had used CUDA; start it with the "
                   "'spawn' or 'forkserver' method of multiprocessing.";
        case CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
            return "The driver's PTX compiler, libnvidia-ptxjitcompiler.so, is missing. In a container, it must be "
                   "mounted beside libcuda.so.1.";
        case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
            return "The PTX is newer than the driver. If the kernel calls a `func_native`, install an NVRTC that is no "
                   "newer than `get_cuda_driver_version()`; otherwise update the driver.";
        case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED:
        case CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            return "The driver cannot do this while a stream is being captured. Run the same work once before the "
                   "capture, so that its kernels are loaded by then.";
        case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
            return "Something broke the capture, usually another library that used the legacy default stream or "
                   "synchronised the device. Do that before or after the capture, or give that library another stream, "
                   "and capture again.";
        default: return "";
    }
}

}  // namespace

void load_driver() {
    static std::string &failed_path = *new std::string, &reason = *new std::string;
    if (is_initialised) return;
    const char* chosen = std::getenv("TREADLE_CUDA_DRIVER");
    const std::string path = chosen && *chosen ? chosen : "libcuda.so.1";
    if (path == failed_path) throw Error(reason);
    try {
        open(path);
    } catch (const Error& error) {
        failed_path = path;
        reason = error.what();
        throw;
    }
}

int driver_version() { return version; }

bool is_inherited() { return inherited; }

void refuse_inherited() {
    if (inherited) {
        throw Error(
            "CUDA cannot be used in a process that was forked after CUDA was initialised; start it with the "
            "'spawn' or 'forkserver' method of multiprocessing, or use device 'cpu' in it");
    }
}

void fail(const char* function, CUresult result, const char* detail) {
    const char *name, *text;
    if (driver.cuGetErrorName.address(result, &name) != CUDA_SUCCESS) name = "an unknown error";
    if (driver.cuGetErrorString.address(result, &text) != CUDA_SUCCESS) text = "no description";
    std::string message = std::string(function) + " failed with " + name + " (" + std::to_string(result) + "): " + text;
    for (const char* line : {detail, advice_for(result)}) {
        if (*line) message.append("\n").append(line);
    }
    throw Error(message, result == CUDA_ERROR_OUT_OF_MEMORY ? TR_OUT_OF_MEMORY : TR_FAILED);
}

}  // namespace treadle::cuda
