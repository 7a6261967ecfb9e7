// Compiles only if our DLPack declarations agree with the standard's header.
#include <ATen/dlpack.h>

#include <cstddef>

#include "python/dlpack.h"

using namespace treadle::dlpack;

#define SAME_FIELD(ours, theirs, field)                                                                 \
    static_assert(sizeof(ours) == sizeof(theirs) && offsetof(ours, field) == offsetof(theirs, field) && \
                  sizeof(ours::field) == sizeof(theirs::field))
#define SAME_VALUE(ours, theirs) static_assert(static_cast<uint64_t>(ours) == static_cast<uint64_t>(theirs))

SAME_FIELD(Version, DLPackVersion, major);
SAME_FIELD(Version, DLPackVersion, minor);
SAME_FIELD(Device, DLDevice, device_type);
SAME_FIELD(Device, DLDevice, device_id);
SAME_FIELD(DataType, DLDataType, code);
SAME_FIELD(DataType, DLDataType, bits);
SAME_FIELD(DataType, DLDataType, lanes);
SAME_FIELD(Tensor, DLTensor, data);
SAME_FIELD(Tensor, DLTensor, device);
SAME_FIELD(Tensor, DLTensor, ndim);
SAME_FIELD(Tensor, DLTensor, dtype);
SAME_FIELD(Tensor, DLTensor, shape);
SAME_FIELD(Tensor, DLTensor, strides);
SAME_FIELD(Tensor, DLTensor, byte_offset);
SAME_FIELD(ManagedTensor, DLManagedTensor, dl_tensor);
SAME_FIELD(ManagedTensor, DLManagedTensor, manager_ctx);
SAME_FIELD(ManagedTensor, DLManagedTensor, deleter);
SAME_FIELD(ManagedTensorVersioned, DLManagedTensorVersioned, version);
SAME_FIELD(ManagedTensorVersioned, DLManagedTensorVersioned, manager_ctx);
SAME_FIELD(ManagedTensorVersioned, DLManagedTensorVersioned, deleter);
SAME_FIELD(ManagedTensorVersioned, DLManagedTensorVersioned, flags);
SAME_FIELD(ManagedTensorVersioned, DLManagedTensorVersioned, dl_tensor);
SAME_FIELD(ExchangeAPIHeader, DLPackExchangeAPIHeader, version);
SAME_FIELD(ExchangeAPIHeader, DLPackExchangeAPIHeader, prev_api);
SAME_FIELD(ExchangeAPI, DLPackExchangeAPI, header);
SAME_FIELD(ExchangeAPI, DLPackExchangeAPI, managed_tensor_from_py_object_no_sync);
SAME_FIELD(ExchangeAPI, DLPackExchangeAPI, current_work_stream);

SAME_VALUE(exported_version.major, DLPACK_MAJOR_VERSION);
SAME_VALUE(cpu, kDLCPU);
SAME_VALUE(cuda_host, kDLCUDAHost);
SAME_VALUE(signed_int, kDLInt);
SAME_VALUE(unsigned_int, kDLUInt);
SAME_VALUE(floating, kDLFloat);
SAME_VALUE(bfloat, kDLBfloat);
SAME_VALUE(boolean, kDLBool);
SAME_VALUE(read_only, DLPACK_FLAG_BITMASK_READ_ONLY);
SAME_VALUE(is_copied, DLPACK_FLAG_BITMASK_IS_COPIED);
