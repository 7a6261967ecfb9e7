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

/* A CUDA kernel has one parameter, passed by value: this header, then its arguments. It is launched on a
 * one-dimensional grid of any size, whose blocks are whole warps, and strides over its threads. */
typedef struct tr_device_header {
    tr_grid grid;
    int64_t threads; /* the product of the extents */
    struct tr_device_log* log;
    uint64_t tag; /* copied into each report, so that the host can tell whose it is */
} tr_device_header;

/* A report is these words, then its values. The kernel writes LENGTH last, after a system-wide fence. */
enum {
    TR_WORD_LENGTH = 0, /* of the whole report; 0 until it is complete */
    TR_WORD_TAG = 1,
    TR_WORD_SITE = 2,
    TR_WORD_THREAD = 3,
    TR_WORD_GRID = 4, /* a tr_grid */
    TR_WORD_VALUES = 9,
    TR_FAULT_WORDS = 2048,
    TR_PRINT_WORDS = 1048576 /* a power of two */
};

/* How a device's kernels reach the host: pinned host memory that the device maps. It starts as zeros. */
typedef struct tr_device_log {
    uint64_t stop;    /* The host sets this to end running loops. They also end some time after `faulted` is set. */
    uint64_t faulted; /* The first thread to fault swaps in 1 and writes `fault`. The host zeroes both afterwards. */
    uint64_t head;    /* words of `prints` ever reserved by kernels */
    uint64_t tail;    /* words that the host has read and zeroed */
    uint64_t dropped; /* prints that found the ring full */
    uint64_t fault[2048];     /* TR_FAULT_WORDS */
    uint64_t prints[1048576]; /* TR_PRINT_WORDS: a ring, in which word n is at n % TR_PRINT_WORDS */
} tr_device_log;

/* ---- The runtime. Every function may be called from any thread. ---- */

typedef enum tr_status { TR_OK = 0, TR_OUT_OF_MEMORY = 1, TR_FAULTED = 2, TR_INTERRUPTED = 3 } tr_status;

/* ---- Memory ---- */

enum { TR_ALIGNMENT = 64 };

typedef struct tr_memory_usage {
    uint64_t current_bytes;
    uint64_t peak_bytes;
    uint64_t current_blocks;
    uint64_t total_blocks; /* ever allocated */
} tr_memory_usage;

/* Returns a block aligned to TR_ALIGNMENT, also for 0 bytes, or NULL when memory has run out. */
void* tr_allocate(size_t bytes, int32_t zeroed);
/* Accepts NULL. */
void tr_free(void* block);
tr_memory_usage tr_get_memory_usage(void);

/* Copies between arrays of the target's shape, as if the source were read in full first. Only `data`, `shape` and
 * `strides` are used. Overlap may need a temporary, hence TR_OUT_OF_MEMORY. */
tr_status tr_copy(const tr_array* target, const tr_array* source, int32_t rank, size_t element_size);
/* Sets every element. `element` must not lie inside the target. */
void tr_fill(const tr_array* target, int32_t rank, const void* element, size_t element_size);

/* ---- Launches ---- */

/* What earlier launches of a variant measured. It starts as zeros, and concurrent launches may share it. */
typedef struct tr_history {
    /* All are nanoseconds per thread of the grid. */
    double work;         /* summed over workers; a recent maximum */
    double alone_delay;  /* elapsed, without help */
    double shared_delay; /* elapsed, on the pool */
} tr_history;

/* Everything that a launch needs. It borrows what it points to, and can be run any number of times. */
typedef struct tr_launch {
    tr_grid grid;
    const void* arguments;
    const tr_variant* variant; /* must admit the grid and the arguments */
    tr_history* history;       /* may be NULL */
} tr_launch;

/* What a kernel passed to `tr_worker.report`. */
typedef struct tr_report {
    uint64_t site;
    int64_t thread;
    const uint64_t* values;
    int32_t count;
} tr_report;

/* The caller's side of a running launch. Calls come on the thread that called `tr_run`. Any slot may be NULL. */
typedef struct tr_observer {
    /* Called about every 20 ms. Non-zero stops the launch. */
    int32_t (*interrupted)(struct tr_observer* self);
    /* A batch of print reports, stably sorted by thread. Non-zero stops the launch. */
    int32_t (*print)(struct tr_observer* self, const tr_report* reports, size_t count);
    /* The fault of the lowest thread, after every worker has stopped. */
    void (*fault)(struct tr_observer* self, const tr_report* report);
} tr_observer;

/* Runs a launch to its end, on the pool if that is worthwhile. The grid has fewer than 2^62 threads. `observer` may be
 * NULL. In a child that an observer forked, the launch ends with TR_INTERRUPTED, because its workers are gone. */
tr_status tr_run(const tr_launch* launch, tr_observer* observer);

/* Non-zero if the launch is sure to end within microseconds. */
int32_t tr_is_brief(const tr_launch* launch);

/* Cores that the process may use, by its affinity mask and its cgroup quota. */
int32_t tr_core_count(void);
/* Most threads that a launch may use, the caller's included. 0 lifts the limit. */
void tr_set_thread_limit(int32_t limit);
/* Threads that a large launch uses. */
int32_t tr_thread_count(void);

#ifdef __cplusplus
}
#endif
#endif
