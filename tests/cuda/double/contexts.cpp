// Devices, their primary contexts, each thread's context stack, and peer access.
#include <cstdio>

#include "model.h"

namespace {

CUcontext live_context(CUcontext context) {
    for (auto& [ordinal, known] : model.contexts) {
        if (&known == context && known.retained) return context;
    }
    throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "the context is unknown or not retained"};
}

void push(CUcontext context) {
    require(this_thread.depth < int(std::size(this_thread.stack)), CUDA_ERROR_UNKNOWN, "pushes are never popped");
    this_thread.stack[this_thread.depth] = live_context(context);
    ++this_thread.depth;
}

CUcontext top() { return this_thread.depth ? this_thread.stack[this_thread.depth - 1] : nullptr; }

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 2;
        case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: return 1;
        case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return 0x3b + device;
        case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID: return 0;
        case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: return 0;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
        case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return arch_of(device) / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return arch_of(device) % 10;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return setting("memory_pools");
        default: throw Refusal{CUDA_ERROR_INVALID_VALUE, "the double does not model this attribute"};
    }
}

const char* name_of(CUresult status) {
#define NAME(status) \
    case status: return #status;
    switch (status) {
        NAME(CUDA_SUCCESS)
        NAME(CUDA_ERROR_INVALID_VALUE)
        NAME(CUDA_ERROR_OUT_OF_MEMORY)
        NAME(CUDA_ERROR_NOT_INITIALIZED)
        NAME(CUDA_ERROR_DEINITIALIZED)
        NAME(CUDA_ERROR_NO_DEVICE)
        NAME(CUDA_ERROR_INVALID_DEVICE)
        NAME(CUDA_ERROR_INVALID_CONTEXT)
        NAME(CUDA_ERROR_ECC_UNCORRECTABLE)
        NAME(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
        NAME(CUDA_ERROR_INVALID_PTX)
        NAME(CUDA_ERROR_JIT_COMPILER_NOT_FOUND)
        NAME(CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        NAME(CUDA_ERROR_INVALID_HANDLE)
        NAME(CUDA_ERROR_ILLEGAL_STATE)
        NAME(CUDA_ERROR_NOT_FOUND)
        NAME(CUDA_ERROR_NOT_READY)
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
        NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
        NAME(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        NAME(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)
        NAME(CUDA_ERROR_MISALIGNED_ADDRESS)
        NAME(CUDA_ERROR_LAUNCH_FAILED)
        NAME(CUDA_ERROR_NOT_PERMITTED)
        NAME(CUDA_ERROR_NOT_SUPPORTED)
        NAME(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_MERGE)
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
        NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        NAME(CUDA_ERROR_CAPTURED_EVENT)
        NAME(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
        NAME(CUDA_ERROR_UNKNOWN)
        default: return nullptr;
    }
#undef NAME
}

}  // namespace

int arch_of(CUdevice device) { return setting("arch") ? setting("arch") : device == 0 ? 90 : 80; }

CUcontext context_of(CUdevice device) {
    require(model.contexts.count(device), CUDA_ERROR_INVALID_DEVICE, "there is no such device");
    return &model.contexts.at(device);
}

void require_healthy(CUcontext context) {
    if (context->error != CUDA_SUCCESS) throw Refusal{context->error};
}

CUcontext current() {
    require(top(), CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    require_healthy(live_context(top()));
    return top();
}

EXPORT CUresult cuGetErrorName(CUresult status, const char** name) {
    *name = name_of(status);
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORT CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = !name_of(status) ? nullptr : status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "see the status";
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORT CUresult cuInit(unsigned flags) {
    return call(__func__, [&] {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        if (setting("devices") == 0) throw Refusal{CUDA_ERROR_NO_DEVICE};
        if (std::exchange(model.initialised, true)) return;
        for (int ordinal = 0; ordinal < setting("devices"); ++ordinal) {
            CUctx_st& context = model.contexts[ordinal];
            context.ordinal = ordinal;
            context.legacy = model.default_streams.emplace_back(new CUstream_st{&context});
        }
    });
}

EXPORT CUresult cuDriverGetVersion(int* version) {
    return call(__func__, [&] { *version = setting("driver_version"); });
}

EXPORT CUresult cuDeviceGetCount(int* count) {
    return call(__func__, [&] { *count = model.contexts.size(); });
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return call(__func__, [&] { *device = context_of(ordinal)->ordinal; });
}

EXPORT CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
    return call(__func__, [&] { snprintf(name, length, "Test Double %d", context_of(device)->ordinal); });
}

EXPORT CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
    return call(__func__, [&] {
        for (int i = 0; i < 16; ++i) uuid->bytes[i] = char(0x11 * i + context_of(device)->ordinal);
    });
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return call(__func__, [&] { *value = attribute_of(context_of(device)->ordinal, attribute); });
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    return call(__func__, [&] {
        *context = context_of(device);
        model.counts["contexts"] += (*context)->retained++ == 0;
    });
}

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
    return call(__func__, [&] { *context = top(); });
}

EXPORT CUresult cuCtxPushCurrent_v2(CUcontext context) {
    return call(__func__, [&] { push(context); });
}

EXPORT CUresult cuCtxPopCurrent_v2(CUcontext* context) {
    return call(__func__, [&] {
        require(top(), CUDA_ERROR_INVALID_CONTEXT, "no context is current");
        if (context) *context = top();
        --this_thread.depth;
    });
}

EXPORT CUresult cuCtxGetLimit(size_t* value, CUlimit limit) {
    return call(__func__, [&] {
        current();
        require(limit == CU_LIMIT_MALLOC_HEAP_SIZE, CUDA_ERROR_INVALID_VALUE, "the double does not model this limit");
        *value = std::max<size_t>(model.counts["heap_limit"], 8 << 20);
    });
}

EXPORT CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
    return call(__func__, [&] {
        require_no_capture(current());  // cuda.h lets it block until all earlier work is done
        require(limit == CU_LIMIT_MALLOC_HEAP_SIZE, CUDA_ERROR_INVALID_VALUE, "the double does not model this limit");
        if (model.counts["heap_blocks"]) throw Refusal{CUDA_ERROR_INVALID_VALUE};
        model.counts["heap_limit"] = value;
    });
}

EXPORT CUresult cuCtxSynchronize() {
    return call(__func__, [&] {
        require_no_capture(current());
        finish(unfinished(current()));
        require_healthy(top());
    });
}

EXPORT CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
    return call(__func__, [&] { *can = context_of(device) != context_of(peer) && setting("peer_access"); });
}

EXPORT CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    return call(__func__, [&] {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        require(live_context(peer) != current(), CUDA_ERROR_INVALID_CONTEXT, "a context is not its own peer");
        require_safe_for_captures();
        if (!setting("peer_access")) throw Refusal{CUDA_ERROR_PEER_ACCESS_UNSUPPORTED};
        if (!current()->peers.insert(peer->ordinal).second) throw Refusal{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED};
    });
}

EXPORT CUresult cuCtxDisablePeerAccess(CUcontext peer) {
    return call(__func__, [&] {
        require_safe_for_captures();
        if (!current()->peers.erase(live_context(peer)->ordinal)) throw Refusal{CUDA_ERROR_PEER_ACCESS_NOT_ENABLED};
    });
}
