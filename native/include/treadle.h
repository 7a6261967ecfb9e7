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

/* A slot of a device's handle table. After the last come TR_MAX_RECORD_BYTES of zeros, to read for a bad ID. */
typedef struct tr_handle_entry {
    uint32_t id;   /* whose low bits are the slot's number */
    uint32_t kind; /* 0 in a free slot */
    void* record;
    void* tangents[3]; /* records for forward mode, or NULL */
} tr_handle_entry;

enum { TR_HANDLE_SLOTS = 262144, TR_MAX_RECORD_BYTES = 4096 };

enum { TR_REPORT_FAULT = 0, TR_REPORT_PRINT = 1 };

/* One thread's services to the kernel that it runs. */
typedef struct tr_worker {
    /* Loops call this every few thousand trips. Non-zero tells the kernel to return at once. */
    int32_t (*poll)(struct tr_worker* self);
    /* `site` and `values` mean something to the compiler only. A kernel returns after a fault. */
    void (*report)(struct tr_worker* self, int32_t kind, uint64_t site, int64_t thread, const uint64_t* values,
                   int32_t count);
    /* Non-zero if no other worker can reach what this one's atomics do, so that atomics can be plain updates. */
    int32_t alone;
    const tr_handle_entry* handles;
} tr_worker;

/* An array that a kernel only adds to, with scalars of one type, and that overlaps nothing else that it uses. */
typedef struct tr_summed_array {
    int32_t offset; /* of its tr_array among the arguments */
    int32_t rank, element_size;
    int32_t scalar_size, is_float; /* 4 or 8 bytes */
} tr_summed_array;

/* Where all of a kernel's atomics are on such arrays, each worker can be alone with copies of its own. */
typedef struct tr_sums {
    int32_t argument_bytes, count;
    tr_summed_array arrays[16];
} tr_sums;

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
    int32_t uses_handles;
    const tr_sums* sums; /* may be NULL */
} tr_variant;

/* A CUDA kernel has one parameter, passed by value: this header, then its arguments. It is launched on a
 * one-dimensional grid of any size, whose blocks are whole warps, and strides over its threads. */
typedef struct tr_device_header {
    tr_grid grid;
    struct tr_device_log* log;
    uint64_t tag; /* copied into each report, so that the host can tell whose it is */
    const tr_handle_entry* handles;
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
    uint64_t claimed; /* `head`, plus words that kernels are about to reserve or to give back */
    uint64_t fault[2048];     /* TR_FAULT_WORDS */
    uint64_t prints[1048576]; /* TR_PRINT_WORDS: a ring, in which word n is at n % TR_PRINT_WORDS */
} tr_device_log;

/* ---- The runtime. Every function may be called from any thread. ---- */

typedef enum tr_status {
    TR_OK = 0,
    TR_OUT_OF_MEMORY = 1,
    TR_FAULTED = 2,
    TR_INTERRUPTED = 3,
    TR_NOT_READY = 4, /* a wait ran out of time */
    TR_FAILED = 5     /* the call was refused, or the CUDA driver failed */
} tr_status;

/* Why this thread's last call on a device, stream, event or graph failed. */
const char* tr_error_message(void);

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
/* Copies `count` pieces, each an address and then a number of bytes, into consecutive bytes at `whole` if it `gathers`,
 * and otherwise out of those. No piece may overlap them. */
void tr_copy_pieces(void* whole, const uint64_t* pieces, size_t count, int32_t gathers);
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

/* ---- Bounding volume hierarchies ---- */

enum {
    TR_TREE_WIDTH = 8, /* slots in a node */
    TR_TREE_DEPTH = 24 /* the most nodes on a path from the root, whatever the input */
};

typedef struct tr_tree_input {
    int32_t count;                /* of items */
    const float *lowers, *uppers; /* three coordinates for each box */
    const int32_t* corners;       /* NULL if item k is box k; else the three boxes that each item spans, all in range */
    const int32_t* groups;        /* NULL, or one for each item. Each group gets a subtree. */
    int32_t by_median;            /* non-zero to split at medians, and not by surface area */
} tr_tree_input;

/* A tree in the making. It grows a level at a time, so that the caller can stop. One thread may use it at a time. */
typedef struct tr_tree tr_tree;

tr_status tr_tree_begin(const tr_tree_input* input, tr_tree** tree);
/* Adds a level of inner nodes, and counts them and all the leaves so far. The tree is complete when none is added. */
tr_status tr_tree_grow(tr_tree* tree, int32_t* added, int32_t* leaves);
/* Nodes are numbered by level, the leaves last. `links` gets each node's children or items, padded with -1, and
 * `parents` its parent or -1. If there are several groups, `group_roots` gets their nodes, in order of group. */
void tr_tree_write(tr_tree* tree, int32_t* links, int32_t* parents, int32_t* group_roots);
void tr_tree_release(tr_tree* tree);
/* Writes what a refit would, so that a build compiles no kernel. For each node, `boxes` gets six rows of a float for
 * each slot. For each leaf, `triangles` gets nine, unless it is NULL, as it is for a tree of boxes. */
void tr_tree_fit(const tr_tree_input* input, const int32_t* links, int32_t inner_count, int32_t node_count,
                 float* boxes, float* triangles);
/* Likewise for winding numbers: from those `triangles`, `moments` gets thirteen rows for each node. */
void tr_tree_measure(const int32_t* links, int32_t inner_count, int32_t node_count, const float* triangles,
                     float* moments);

/* ---- Devices. Each call leaves the thread's current CUDA context as it was. ---- */

enum { TR_CPU = -1 }; /* a device is this or a CUDA ordinal */

typedef struct tr_device_properties {
    char name[256];
    uint8_t uuid[16];
    int32_t arch; /* 10 * major + minor */
    int32_t sm_count, threads_per_sm;
    int32_t pci_domain, pci_bus, pci_device;
    int32_t has_uva, has_pools;
    uint64_t total_memory;
} tr_device_properties;

/* Loads the driver. When the result is 0, `tr_error_message` says why. */
int32_t tr_cuda_device_count(void);
/* 1000 * major + 10 * minor, or 0 while the driver is not loaded. */
int32_t tr_cuda_driver_version(void);
tr_status tr_device_describe(int32_t device, tr_device_properties* properties);
tr_status tr_device_free_memory(int32_t device, uint64_t* bytes);
/* The primary context, which is retained on first use. */
tr_status tr_device_context(int32_t device, void** context);
/* Non-zero if this process has retained it. */
int32_t tr_device_has_context(int32_t device);
/* Non-zero if one of the CUDA streams that we know on it is being captured, so that it cannot be waited for. */
int32_t tr_device_is_capturing(int32_t device);
/* The device whose memory holds `address`, or TR_CPU for pinned memory. Fails for memory that CUDA does not know. */
tr_status tr_device_of_address(const void* address, int32_t* device);

/* These concern kernels on `peer` that use memory of `target`. */
tr_status tr_peer_supported(int32_t target, int32_t peer, int32_t* supported);
tr_status tr_peer_enable(int32_t target, int32_t peer, int32_t enable);
int32_t tr_peer_enabled(int32_t target, int32_t peer);

/* Waits for every stream of the device; on CUDA also for those of other libraries, and for them without a limit. */
tr_status tr_device_wait(int32_t device, double seconds);
/* Ends the loops of all queued kernels, drops what work it can, and waits for the rest. */
tr_status tr_device_cancel(int32_t device, double seconds);

/* ---- Streams. Work on one runs in order. While it is being captured, work is recorded and does not run. ---- */

typedef struct tr_stream tr_stream;

/* The CPU's runs work at once, on the calling thread, and each thread captures it separately. */
tr_status tr_stream_default(int32_t device, tr_stream** stream);
tr_status tr_stream_create(int32_t device, int32_t priority, tr_stream** stream);
/* `handle` is a CUstream of the primary context. `owner` may be NULL; the first one given for a handle is held for
 * as long as that is needed. A handle that is known already gives the same stream, except for CU_STREAM_PER_THREAD. */
tr_status tr_stream_wrap(int32_t device, void* handle, void* owner, tr_stream** stream);
/* Once for each result of the three above. Queued work still runs. */
void tr_stream_release(tr_stream* stream);

int32_t tr_stream_device(const tr_stream* stream);
/* The CUstream, or NULL on the CPU. */
void* tr_stream_handle(const tr_stream* stream);
/* Non-zero for a CUDA stream that we made. CUDA orders those with the legacy default stream. */
int32_t tr_stream_is_blocking(const tr_stream* stream);
/* Non-zero for the CPU's default stream, unless this thread is capturing it. */
int32_t tr_stream_is_immediate(const tr_stream* stream);
tr_status tr_stream_priority(tr_stream* stream, int32_t* priority);
/* Waits for the work queued so far. With 0 seconds it only asks. */
tr_status tr_stream_wait(tr_stream* stream, double seconds);
/* Makes later work on one CUstream wait for what is queued on another, without waiting on the host. It does
 * nothing where a capture forbids that, and fails where it would draw `later` into one. */
tr_status tr_order_handles(int32_t device, void* later, void* earlier);

/* Holds these opaque owners until the work queued so far is done, then offers them to `tr_collect`. */
tr_status tr_stream_hold(tr_stream* stream, void* const* owners, size_t count);
/* Takes up to `capacity` owners that are no longer needed, and returns how many. Cheap when nothing is held. */
size_t tr_collect(void** owners, size_t capacity);

/* ---- Work. Arguments are copied, but the caller keeps the memory that they point to alive. ---- */

/* On a CPU stream. `launch->variant` and `launch->history` are borrowed. `tag` marks the launch's reports. */
tr_status tr_enqueue_launch(tr_stream* stream, const tr_launch* launch, size_t argument_bytes, uint64_t tag);
/* On a CPU stream: `tr_copy` and `tr_fill`. */
tr_status tr_enqueue_copy(tr_stream* stream, const tr_array* target, const tr_array* source, int32_t rank,
                          size_t element_size);
tr_status tr_enqueue_fill(tr_stream* stream, const tr_array* target, int32_t rank, const void* element,
                          size_t element_size);

/* On a CUDA stream: a copy to any device, from the stream's own or from the host. The ranges must not overlap. */
tr_status tr_enqueue_memcpy(tr_stream* stream, void* target, int32_t target_device, const void* source, size_t bytes);
/* On a CUDA stream: `count` copies of a value of 1, 2 or 4 bytes, at a multiple of that size. */
tr_status tr_enqueue_memset(tr_stream* stream, void* target, uint32_t value, int32_t value_size, size_t count);

/* Code that is loaded on one CUDA device, for good. */
typedef struct tr_device_kernel {
    void* function;
    int32_t device;
    int32_t max_block;
    int32_t uses_handles; /* for the caller of `tr_load_ptx` to set */
} tr_device_kernel;

typedef struct tr_device_launch {
    tr_grid grid;
    const void* arguments;
    size_t argument_bytes;
    const tr_device_kernel* kernel;
    int64_t block_dim, max_blocks; /* zero or less chooses */
    uint64_t tag;
} tr_device_launch;

tr_status tr_load_ptx(int32_t device, const char* ptx, const char* entry, tr_device_kernel* kernel);
tr_status tr_enqueue_device_launch(tr_stream* stream, const tr_device_launch* launch);

/* What the kernels on a device's streams have reported, in the words of `tr_device_log`. */
typedef struct tr_reports {
    const uint64_t* prints; /* one after another */
    size_t print_words;
    uint64_t dropped_prints;
    const uint64_t* fault; /* the first, or NULL */
    const void* arguments; /* of the launch that faulted, if they are known */
    size_t argument_bytes;
} tr_reports;

/* Non-zero if a CUDA device has some to take. It costs next to nothing. */
int32_t tr_device_has_reports(int32_t device);
/* Takes the prints, and the fault too if `with_fault`. They are valid until this thread's next call. */
tr_status tr_take_reports(int32_t device, int32_t with_fault, tr_reports* reports);

/* ---- Device memory and pinned host memory ---- */

typedef struct tr_block tr_block;

/* Memory of a CUDA stream's device, from its pool if it has one. It is never part of a capture. */
tr_status tr_block_allocate(tr_stream* stream, size_t bytes, tr_block** block);
/* Host memory that every CUDA device can copy asynchronously. Work on it must hold its owner. */
tr_status tr_block_allocate_pinned(size_t bytes, tr_block** block);
void* tr_block_data(const tr_block* block);
/* Call before queueing work on a block. It orders the work after the allocation, and the free after the work. */
tr_status tr_block_use(tr_block* block, tr_stream* stream);
/* Makes later work on the stream wait for what is now queued on the others that have used the block. */
tr_status tr_block_follow_users(tr_block* block, tr_stream* stream);
/* Call before sharing a block with `consumer`, a CUstream. If many shared blocks wait to be reused, it waits for the
 * context. That would break a capture, and only here is the other library's stream known, so that it can be asked. */
tr_status tr_limit_shared_blocks(int32_t device, void* consumer);
/* Safe during a capture, after a fork and for NULL. If `shared`, other libraries' streams may have work on the block
 * too, so it is reused only after the whole context has been waited for. */
void tr_block_free(tr_block* block, int32_t shared);
/* Of the blocks on a CUDA device. */
tr_memory_usage tr_device_memory_usage(int32_t device);

/* ---- Handles ---- */

/* The device's table. It starts as zeros, and never moves. */
tr_status tr_handles_table(int32_t device, tr_handle_entry** table);
/* Holds an opaque owner until the launches that use handles, and are now queued or running on the device, are done. It
 * then offers it to `tr_collect`. If there are none, it leaves the owner alone. */
tr_status tr_handles_hold(int32_t device, void* owner, int32_t* is_held);
/* Writes host bytes to a device's memory before it returns. It waits for no stream, and is part of no capture. */
tr_status tr_write_now(int32_t device, void* target, const void* source, size_t bytes);
/* Memory of a CUDA device that any stream can use at once. Work on it must hold its owner. */
tr_status tr_block_allocate_now(int32_t device, size_t bytes, tr_block** block);

/* ---- Events ---- */

typedef struct tr_event tr_event;

/* `handle` is a CUevent to borrow, or NULL. */
tr_status tr_event_create(int32_t device, int32_t timed, void* handle, tr_event** event);
void tr_event_release(tr_event* event);
void* tr_event_handle(const tr_event* event);
/* If `external`, a CUDA capture records the operation itself, and not a dependency within the graph. */
tr_status tr_event_record(tr_event* event, tr_stream* stream, int32_t external);
/* TR_NOT_READY if this stream cannot wait for this event, so that the host has to. */
tr_status tr_stream_wait_event(tr_stream* stream, tr_event* event, int32_t external);
tr_status tr_event_wait(tr_event* event, double seconds);
tr_status tr_event_elapsed(tr_event* start, tr_event* end, double* milliseconds);

/* ---- Graphs ---- */

typedef struct tr_graph tr_graph;

/* `owner` is borrowed until the capture ends. If `external`, another library begins and ends the CUDA capture. */
tr_status tr_capture_begin(tr_stream* stream, int32_t external, void* owner);
/* The capture is over even if this fails, provided that it began on `stream`. An external one gives NULL. */
tr_status tr_capture_end(tr_stream* stream, tr_graph** graph);
/* The owner of the capture that the stream began or joined through an event, or NULL. */
void* tr_capture_owner(const tr_stream* stream);
/* Also counts other libraries' captures. */
tr_status tr_stream_is_capturing(tr_stream* stream, int32_t* capturing);
/* On the CPU's default stream this runs the graph up to its first fault, and calls `observer->interrupted`. */
tr_status tr_graph_launch(tr_graph* graph, tr_stream* stream, tr_observer* observer);
void tr_graph_release(tr_graph* graph);

#ifdef __cplusplus
}
#endif
#endif
