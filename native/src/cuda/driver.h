// The part of the CUDA driver API that Treadle uses, declared here so that the build needs no toolkit.
//
// The library is loaded on the first question about CUDA devices: the file that the environment variable
// TREADLE_CUDA_DRIVER names, or else the system's libcuda.so.1. Every symbol has been in the driver since CUDA 11.4.
#pragma once

#include <cstddef>

namespace treadle::cuda {

// Enumerations have the size of an int, so they are declared as one.
using CUresult = int;
using CUdevice = int;
using CUdeviceptr = unsigned long long;
using CUcontext = struct CUctx_st*;
using CUmodule = struct CUmod_st*;
using CUfunction = struct CUfunc_st*;
using CUstream = struct CUstream_st*;
using CUevent = struct CUevent_st*;
using CUgraph = struct CUgraph_st*;
using CUgraphExec = struct CUgraphExec_st*;
using CUmemoryPool = struct CUmemPoolHandle_st*;

struct CUuuid {
    char bytes[16];
};

struct CUmemLocation {
    int type;
    int id;
};

struct CUmemAccessDesc {
    CUmemLocation location;
    int flags;
};

// X(name, value)
#define TREADLE_CUDA_CONSTANTS(X)                             \
    X(CUDA_SUCCESS, 0)                                        \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                            \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                          \
    X(CUDA_ERROR_JIT_COMPILER_NOT_FOUND, 221)                 \
    X(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)                \
    X(CUDA_ERROR_NOT_READY, 600)                              \
    X(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, 704)            \
    X(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED, 705)                \
    X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)             \
    X(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901)             \
    X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)           \
    X(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, 33)                     \
    X(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID, 34)                  \
    X(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 39) \
    X(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 41)             \
    X(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, 50)                  \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)       \
    X(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115)        \
    X(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 0)             \
    X(CU_LIMIT_MALLOC_HEAP_SIZE, 2)                           \
    X(CU_JIT_ERROR_LOG_BUFFER, 5)                             \
    X(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, 6)                  \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                    \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                 \
    X(CU_MEMORYTYPE_HOST, 1)                                  \
    X(CU_MEMHOSTALLOC_PORTABLE, 1)                            \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                           \
    X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                         \
    X(CU_MEM_ACCESS_FLAGS_PROT_NONE, 0)                       \
    X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                  \
    X(CU_STREAM_DEFAULT, 0)                                   \
    X(CU_STREAM_NON_BLOCKING, 1)                              \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                       \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                      \
    X(CU_EVENT_DEFAULT, 0)                                    \
    X(CU_EVENT_DISABLE_TIMING, 2)                             \
    X(CU_EVENT_RECORD_EXTERNAL, 1)                            \
    X(CU_EVENT_WAIT_EXTERNAL, 1)

// X(name, exported symbol, parameters). Each returns a CUresult.
// cuEventElapsedTime has had a _v2 only since CUDA 12.8, and drivers keep the symbols of earlier versions.
// clang-format off
#define TREADLE_CUDA_FUNCTIONS(X)                                                                                      \
    X(cuInit, cuInit, (unsigned flags))                                                                                \
    X(cuDriverGetVersion, cuDriverGetVersion, (int* version))                                                          \
    X(cuGetErrorName, cuGetErrorName, (CUresult error, const char** name))                                             \
    X(cuGetErrorString, cuGetErrorString, (CUresult error, const char** text))                                         \
    X(cuDeviceGetCount, cuDeviceGetCount, (int* count))                                                                \
    X(cuDeviceGet, cuDeviceGet, (CUdevice* device, int ordinal))                                                       \
    X(cuDeviceGetName, cuDeviceGetName, (char* name, int length, CUdevice device))                                     \
    X(cuDeviceGetUuid, cuDeviceGetUuid_v2, (CUuuid* uuid, CUdevice device))                                            \
    X(cuDeviceGetAttribute, cuDeviceGetAttribute, (int* value, int attribute, CUdevice device))                        \
    X(cuDeviceTotalMem, cuDeviceTotalMem_v2, (size_t* bytes, CUdevice device))                                         \
    X(cuDeviceCanAccessPeer, cuDeviceCanAccessPeer, (int* can, CUdevice device, CUdevice peer))                        \
    X(cuDeviceGetMemPool, cuDeviceGetMemPool, (CUmemoryPool* pool, CUdevice device))                                   \
    X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice device))                       \
    X(cuCtxGetCurrent, cuCtxGetCurrent, (CUcontext* context))                                                          \
    X(cuCtxPushCurrent, cuCtxPushCurrent_v2, (CUcontext context))                                                      \
    X(cuCtxPopCurrent, cuCtxPopCurrent_v2, (CUcontext* context))                                                       \
    X(cuCtxGetLimit, cuCtxGetLimit, (size_t* value, int limit))                                                        \
    X(cuCtxSetLimit, cuCtxSetLimit, (int limit, size_t value))                                                         \
    X(cuCtxSynchronize, cuCtxSynchronize, ())                                                                          \
    X(cuCtxEnablePeerAccess, cuCtxEnablePeerAccess, (CUcontext peer, unsigned flags))                                  \
    X(cuCtxDisablePeerAccess, cuCtxDisablePeerAccess, (CUcontext peer))                                                \
    X(cuMemGetInfo, cuMemGetInfo_v2, (size_t* free, size_t* total))                                                    \
    X(cuMemAlloc, cuMemAlloc_v2, (CUdeviceptr* address, size_t bytes))                                                 \
    X(cuMemFree, cuMemFree_v2, (CUdeviceptr address))                                                                  \
    X(cuMemAllocAsync, cuMemAllocAsync, (CUdeviceptr* address, size_t bytes, CUstream stream))                         \
    X(cuMemFreeAsync, cuMemFreeAsync, (CUdeviceptr address, CUstream stream))                                          \
    X(cuMemPoolSetAccess, cuMemPoolSetAccess, (CUmemoryPool pool, const CUmemAccessDesc* map, size_t count))           \
    X(cuMemHostAlloc, cuMemHostAlloc, (void** address, size_t bytes, unsigned flags))                                  \
    X(cuMemFreeHost, cuMemFreeHost, (void* address))                                                                   \
    X(cuMemHostGetDevicePointer, cuMemHostGetDevicePointer_v2, (CUdeviceptr* mapped, void* address, unsigned flags))   \
    X(cuPointerGetAttribute, cuPointerGetAttribute, (void* value, int attribute, CUdeviceptr address))                 \
    X(cuMemcpyAsync, cuMemcpyAsync, (CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream))           \
    X(cuMemcpyPeerAsync, cuMemcpyPeerAsync,                                                                            \
      (CUdeviceptr target, CUcontext to, CUdeviceptr source, CUcontext from, size_t bytes, CUstream stream))           \
    X(cuMemsetD8Async, cuMemsetD8Async, (CUdeviceptr target, unsigned char value, size_t count, CUstream stream))      \
    X(cuMemsetD16Async, cuMemsetD16Async, (CUdeviceptr target, unsigned short value, size_t count, CUstream stream))   \
    X(cuMemsetD32Async, cuMemsetD32Async, (CUdeviceptr target, unsigned value, size_t count, CUstream stream))         \
    X(cuModuleLoadDataEx, cuModuleLoadDataEx,                                                                          \
      (CUmodule* module, const void* image, unsigned option_count, int* options, void** values))                       \
    X(cuModuleGetFunction, cuModuleGetFunction, (CUfunction* function, CUmodule module, const char* name))             \
    X(cuFuncGetAttribute, cuFuncGetAttribute, (int* value, int attribute, CUfunction function))                        \
    X(cuLaunchKernel, cuLaunchKernel,                                                                                  \
      (CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,     \
       unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters, void** extra))                     \
    X(cuStreamCreateWithPriority, cuStreamCreateWithPriority, (CUstream* stream, unsigned flags, int priority))        \
    X(cuStreamDestroy, cuStreamDestroy_v2, (CUstream stream))                                                          \
    X(cuStreamGetCtx, cuStreamGetCtx, (CUstream stream, CUcontext* context))                                           \
    X(cuStreamGetPriority, cuStreamGetPriority, (CUstream stream, int* priority))                                      \
    X(cuStreamQuery, cuStreamQuery, (CUstream stream))                                                                 \
    X(cuStreamSynchronize, cuStreamSynchronize, (CUstream stream))                                                     \
    X(cuStreamWaitEvent, cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags))                          \
    X(cuStreamIsCapturing, cuStreamIsCapturing, (CUstream stream, int* status))                                        \
    X(cuStreamBeginCapture, cuStreamBeginCapture_v2, (CUstream stream, int mode))                                      \
    X(cuStreamEndCapture, cuStreamEndCapture, (CUstream stream, CUgraph* graph))                                       \
    X(cuThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, (int* mode))                               \
    X(cuEventCreate, cuEventCreate, (CUevent* event, unsigned flags))                                                  \
    X(cuEventDestroy, cuEventDestroy_v2, (CUevent event))                                                              \
    X(cuEventRecordWithFlags, cuEventRecordWithFlags, (CUevent event, CUstream stream, unsigned flags))                \
    X(cuEventQuery, cuEventQuery, (CUevent event))                                                                     \
    X(cuEventElapsedTime, cuEventElapsedTime, (float* milliseconds, CUevent start, CUevent end))                       \
    X(cuGraphInstantiateWithFlags, cuGraphInstantiateWithFlags,                                                        \
      (CUgraphExec* executable, CUgraph graph, unsigned long long flags))                                              \
    X(cuGraphLaunch, cuGraphLaunch, (CUgraphExec executable, CUstream stream))                                         \
    X(cuGraphExecDestroy, cuGraphExecDestroy, (CUgraphExec executable))                                                \
    X(cuGraphDestroy, cuGraphDestroy, (CUgraph graph))
// clang-format on

#define TREADLE_DEFINE_CONSTANT(name, value) constexpr int name = value;
TREADLE_CUDA_CONSTANTS(TREADLE_DEFINE_CONSTANT)
#undef TREADLE_DEFINE_CONSTANT

// One entry point, with its name for error messages.
template <class Signature>
struct Function {
    const char* name;
    Signature* address;
};

struct Driver {
#define TREADLE_DECLARE_FUNCTION(name, symbol, parameters) Function<CUresult parameters> name{#name, nullptr};
    TREADLE_CUDA_FUNCTIONS(TREADLE_DECLARE_FUNCTION)
#undef TREADLE_DECLARE_FUNCTION
};

}  // namespace treadle::cuda
