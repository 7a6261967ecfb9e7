// The part of XLA's foreign function ABI that we use. Tests compare these layouts with the header that jaxlib installs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle::xla {

// Versions that have everything here. XLA accepts a handler's for at least a year after it was current.
constexpr int major_version = 0, oldest_minor_version = 1, newest_minor_version = 4;

struct Extension {
    size_t struct_size;
    int32_t type;
    Extension* next;
};

// How most structs begin.
struct Header {
    size_t struct_size;
    Extension* extension_start;
};

struct Version {
    Header header;
    int major, minor;
};

struct Metadata {
    size_t struct_size;
    Version api_version;
    uint32_t traits;
};

struct MetadataExtension {
    Extension base;
    Metadata* metadata;

    static constexpr int32_t type = 1;
};

struct Error;
struct Context;

enum ErrorCode : int32_t { invalid_argument = 3, not_found = 5, resource_exhausted = 8, internal = 13 };

struct ErrorArguments {
    Header header;
    const char* message;
    ErrorCode code;
};

struct StreamArguments {
    Header header;
    Context* context;
    void* stream;
};

struct OrdinalArguments {
    Header header;
    Context* context;
    int32_t ordinal;
};

struct Api {
    Header header;
    Version api_version;
    const void* internal_api;
    Error* (*create_error)(ErrorArguments*);
    void* before_stream[3];
    Error* (*get_stream)(StreamArguments*);
    void* before_ordinal[12];
    Error* (*get_ordinal)(OrdinalArguments*);
};

// clang-format off
enum DataType : int32_t { pred = 1, s8, s16, s32, s64, u8, u16, u32, u64, f16, f32, f64, bf16 = 16 };
// clang-format on

struct Buffer {
    Header header;
    DataType dtype;
    void* data;
    int64_t rank;
    int64_t* dims;
};

// Arguments or results.
struct Buffers {
    Header header;
    int64_t size;
    int32_t* types;
    Buffer** items;
};

struct Scalar {
    DataType dtype;
    void* value;

    static constexpr int32_t attribute_type = 3;
};

struct Attributes {
    Header header;
    int64_t size;
    int32_t* types;
    void** names;
    void** items;
};

constexpr int32_t execute_stage = 3;

struct CallFrame {
    Header header;
    const Api* api;
    Context* context;
    int32_t stage;
    Buffers arguments, results;
    Attributes attributes;
};

}  // namespace treadle::xla
