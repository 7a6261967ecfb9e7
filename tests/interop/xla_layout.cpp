// Compiles only if our declarations of XLA's foreign function ABI agree with its own header.
#include <cstddef>

#include "python/xla_ffi.h"
#include "xla/ffi/api/c_api.h"

using namespace treadle::xla;

#define SAME(Ours, ours, Theirs, theirs)                                 \
    static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) &&    \
                  sizeof(Ours::ours) == sizeof(((Theirs*)0)->theirs))
#define EQUAL(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))

EQUAL(major_version, XLA_FFI_API_MAJOR);
static_assert(oldest_minor_version <= XLA_FFI_API_MINOR);

SAME(Header, extension_start, XLA_FFI_CallFrame, extension_start);
SAME(Version, major, XLA_FFI_Api_Version, major_version);
SAME(Version, minor, XLA_FFI_Api_Version, minor_version);
SAME(Metadata, api_version, XLA_FFI_Metadata, api_version);
SAME(Metadata, traits, XLA_FFI_Metadata, traits);
SAME(MetadataExtension, metadata, XLA_FFI_Metadata_Extension, metadata);
static_assert(offsetof(Extension, type) == offsetof(XLA_FFI_Metadata_Extension, extension_base.type));
EQUAL(MetadataExtension::type, XLA_FFI_Extension_Metadata);

SAME(ErrorArguments, message, XLA_FFI_Error_Create_Args, message);
SAME(ErrorArguments, code, XLA_FFI_Error_Create_Args, errc);
EQUAL(invalid_argument, XLA_FFI_Error_Code_INVALID_ARGUMENT);
EQUAL(not_found, XLA_FFI_Error_Code_NOT_FOUND);
EQUAL(resource_exhausted, XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
EQUAL(internal, XLA_FFI_Error_Code_INTERNAL);

SAME(StreamArguments, context, XLA_FFI_Stream_Get_Args, ctx);
SAME(StreamArguments, stream, XLA_FFI_Stream_Get_Args, stream);
SAME(OrdinalArguments, context, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
SAME(OrdinalArguments, ordinal, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);

SAME(Api, api_version, XLA_FFI_Api, api_version);
SAME(Api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(Api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME(Api, get_ordinal, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);

SAME(Buffer, dtype, XLA_FFI_Buffer, dtype);
SAME(Buffer, data, XLA_FFI_Buffer, data);
SAME(Buffer, rank, XLA_FFI_Buffer, rank);
SAME(Buffer, dims, XLA_FFI_Buffer, dims);
SAME(Buffers, size, XLA_FFI_Args, size);
SAME(Buffers, items, XLA_FFI_Args, args);
SAME(Buffers, size, XLA_FFI_Rets, size);
SAME(Buffers, items, XLA_FFI_Rets, rets);
SAME(Scalar, dtype, XLA_FFI_Scalar, dtype);
SAME(Scalar, value, XLA_FFI_Scalar, value);
EQUAL(Scalar::attribute_type, XLA_FFI_AttrType_SCALAR);
SAME(Attributes, size, XLA_FFI_Attrs, size);
SAME(Attributes, types, XLA_FFI_Attrs, types);
SAME(Attributes, items, XLA_FFI_Attrs, attrs);

SAME(CallFrame, api, XLA_FFI_CallFrame, api);
SAME(CallFrame, context, XLA_FFI_CallFrame, ctx);
SAME(CallFrame, stage, XLA_FFI_CallFrame, stage);
SAME(CallFrame, arguments, XLA_FFI_CallFrame, args);
SAME(CallFrame, results, XLA_FFI_CallFrame, rets);
SAME(CallFrame, attributes, XLA_FFI_CallFrame, attrs);
EQUAL(execute_stage, XLA_FFI_ExecutionStage_EXECUTE);

EQUAL(pred, XLA_FFI_DataType_PRED);
EQUAL(s8, XLA_FFI_DataType_S8);
EQUAL(s16, XLA_FFI_DataType_S16);
EQUAL(s32, XLA_FFI_DataType_S32);
EQUAL(s64, XLA_FFI_DataType_S64);
EQUAL(u8, XLA_FFI_DataType_U8);
EQUAL(u16, XLA_FFI_DataType_U16);
EQUAL(u32, XLA_FFI_DataType_U32);
EQUAL(u64, XLA_FFI_DataType_U64);
EQUAL(f16, XLA_FFI_DataType_F16);
EQUAL(f32, XLA_FFI_DataType_F32);
EQUAL(f64, XLA_FFI_DataType_F64);
EQUAL(bf16, XLA_FFI_DataType_BF16);
