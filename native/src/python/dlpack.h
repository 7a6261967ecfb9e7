// The part of the DLPack 1.x ABI that we use. Tests compare these layouts with the header that torch installs.
#pragma once

#include <cstdint>

namespace treadle::dlpack {

struct Version {
    uint32_t major;
    uint32_t minor;
};

// The oldest version with everything that we export, so that every 1.x consumer accepts it.
constexpr Version exported_version{1, 0};

enum DeviceType : int32_t { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };

struct Device {
    int32_t device_type;
    int32_t device_id;
};

enum TypeCode : uint8_t { signed_int = 0, unsigned_int = 1, floating = 2, bfloat = 4, boolean = 6 };

struct DataType {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
};

struct Tensor {
    void* data;
    Device device;
    int32_t ndim;
    DataType dtype;
    int64_t* shape;
    int64_t* strides;  // in elements; null means row-major
    uint64_t byte_offset;
};

struct ManagedTensor {
    Tensor dl_tensor;
    void* manager_ctx;
    void (*deleter)(ManagedTensor* self);

    static constexpr const char* capsule_name = "dltensor";
    static constexpr const char* used_capsule_name = "used_dltensor";
};

enum Flags : uint64_t { read_only = 1, is_copied = 2 };

struct ManagedTensorVersioned {
    Version version;
    void* manager_ctx;
    void (*deleter)(ManagedTensorVersioned* self);
    uint64_t flags;
    Tensor dl_tensor;

    static constexpr const char* capsule_name = "dltensor_versioned";
    static constexpr const char* used_capsule_name = "used_dltensor_versioned";
};

struct ExchangeAPIHeader {
    Version version;
    ExchangeAPIHeader* prev_api;
};

// A tensor type's `__dlpack_c_exchange_api__`. Its functions return 0, or else set a Python exception.
struct ExchangeAPI {
    ExchangeAPIHeader header;
    void* managed_tensor_allocator;
    int (*managed_tensor_from_py_object_no_sync)(void* object, ManagedTensorVersioned** out);
    void* managed_tensor_to_py_object_no_sync;
    void* dltensor_from_py_object_no_sync;
    int (*current_work_stream)(int32_t device_type, int32_t device_id, void** out);

    static constexpr const char* capsule_name = "dlpack_exchange_api";
};

}  // namespace treadle::dlpack
