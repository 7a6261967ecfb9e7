/* The one C ABI of the native core. It also feeds cffi, so it holds plain declarations only. */
#ifndef TREADLE_H
#define TREADLE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- What compiled kernels see. The code generator reads these layouts too. ---- */

/* An array as a kernel argument or a struct field. All zeros stands for None. */
typedef struct tr_array {
    void* data;
    void* grad;         /* NULL without a gradient buffer */
    int64_t shape[4];   /* axes past the rank are zero */
    int64_t strides[4]; /* in bytes */
    uint8_t writable;
    uint8_t present; /* 0 for None */
} tr_array;

/* The threads of a launch, numbered in row-major order. */
typedef struct tr_grid {
    int64_t extent[4]; /* each below 2^31; axes past the rank are 1 */
    int64_t rank;      /* 1 to 4, after dropping trailing axes of extent 1 */
} tr_grid;

enum { TR_REPORT_FAULT = 0, TR_REPORT_PRINT = 1 };

/* One thread's services to the kernel that it runs. */
typedef struct tr_worker {
    /* Loops call this every few thousand trips. Non-zero tells the kernel to return at once. */
    int32_t (*poll)(struct tr_worker* self);
    /* `site` and `values` mean something to the compiler only. A kernel returns after a fault. */
    void (*report)(struct tr_worker* self, int32_t kind, uint64_t site, int64_t thread, const uint64_t* values,
                   int32_t count);
    /* Non-zero if no other worker runs this launch, so that atomics can be plain updates. */
    int32_t alone;
} tr_worker;

/* Machine code for one kernel, specialised on facts about its grid and arguments. */
typedef struct tr_variant {
    /* Non-zero if those facts hold. `arguments` is the kernel's parameters laid out as a C struct. */
    int32_t (*admits)(const tr_grid* grid, const void* arguments);
    /* Runs threads [begin, end). Returns non-zero after a fault, or when `poll` said to stop. */
    int32_t (*run)(const tr_grid* grid, const void* arguments, int64_t begin, int64_t end, tr_worker* worker);
    int32_t lanes;      /* threads in a SIMD gang; ranges are best cut at multiples of it */
    int32_t has_loops;  /* non-zero if `cost` is only a lower bound */
    double cost;        /* estimated nanoseconds per thread when alone */
    double atomic_cost; /* estimated extra nanoseconds per thread when not alone */
} tr_variant;

#ifdef __cplusplus
}
#endif
#endif
