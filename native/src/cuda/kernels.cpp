// Loading and launching kernels, and reading what they report.
#include <algorithm>
#include <cstring>
#include <utility>

#include "cuda/device.h"

namespace treadle::cuda {
namespace {

constexpr int64_t warp_size = 32, default_block = 256;
constexpr size_t max_parameter_bytes = 4096;
constexpr size_t heap_bytes = 256 << 20;  // for the logs of adjoints; the driver's default is 8 MiB
// Enough blocks to even out the load. Past that, threads stride, which lets them share their reductions.
constexpr int64_t max_waves = 32;

struct Shape {
    int64_t blocks, block;
};

int64_t divide_up(int64_t number, int64_t divisor) { return (number + divisor - 1) / divisor; }

Shape shape_of(const tr_device_launch& launch, int64_t threads, const tr_device_properties& properties) {
    const int64_t wanted = launch.block_dim > 0 ? launch.block_dim : std::min(default_block, threads);
    const int64_t warps = std::min(divide_up(wanted, warp_size), launch.kernel->max_block / warp_size);
    const int64_t block = std::max<int64_t>(warps, 1) * warp_size;
    const int64_t wave = std::max<int64_t>(properties.sm_count * (properties.threads_per_sm / block), 1);
    const int64_t limit = launch.max_blocks > 0 ? std::min<int64_t>(launch.max_blocks, INT32_MAX) : wave * max_waves;
    return {std::min(divide_up(threads, block), limit), block};
}

// The context is shared, so a larger heap that someone else has asked for stays.
void enlarge_heap() {
    size_t bytes;
    call(driver.cuCtxGetLimit, &bytes, CU_LIMIT_MALLOC_HEAP_SIZE);
    // This fails once a kernel that allocates has run, and the heap then keeps the size that it has.
    if (bytes < heap_bytes) driver.cuCtxSetLimit.address(CU_LIMIT_MALLOC_HEAP_SIZE, heap_bytes);
}

// Setting a limit can wait for the device, which would break a capture. A captured kernel runs only later anyway.
void prepare_heap(CudaDevice& gpu) {
    const auto attempt = [&gpu] {
        bool must_wait = false;
        gpu.quietly([&] {
            must_wait = gpu.is_capturing();
            if (!must_wait) enlarge_heap();
        });
        return !must_wait;
    };
    if (const StateLock lock; gpu.is_capturing()) return retry_until_done(attempt);
    gpu.within(enlarge_heap);
}

uint64_t load(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }
void store(uint64_t& word, uint64_t value) { __atomic_store_n(&word, value, __ATOMIC_RELEASE); }

// Stops at a report that is still being written.
void take_prints(tr_device_log& log, std::vector<uint64_t>& words) {
    uint64_t tail = log.tail;
    for (const uint64_t end = tail + TR_PRINT_WORDS; tail < end;) {
        const uint64_t length = load(log.prints[tail % TR_PRINT_WORDS]);
        if (length < TR_WORD_VALUES || length > end - tail) break;
        for (const uint64_t next = tail + length; tail < next; ++tail) {
            words.push_back(std::exchange(log.prints[tail % TR_PRINT_WORDS], 0));
        }
    }
    store(log.tail, tail);
}

void take_fault(tr_device_log& log, std::vector<uint64_t>& words) {
    const uint64_t length = std::min<uint64_t>(load(log.fault[TR_WORD_LENGTH]), TR_FAULT_WORDS);
    if (length == 0) return;
    words.assign(log.fault, log.fault + length);
    std::fill_n(log.fault, length, 0);
    store(log.faulted, 0);
}

}  // namespace

void CudaDevice::prepare_log() {
    if (mapped_log_) return;
    within([&] {
        if (!log_) {
            void* memory;
            call(driver.cuMemHostAlloc, &memory, sizeof *log_, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
            log_ = static_cast<tr_device_log*>(std::memset(memory, 0, sizeof *log_));
        }
        CUdeviceptr mapped;
        call(driver.cuMemHostGetDevicePointer, &mapped, log_, 0);
        mapped_log_ = reinterpret_cast<tr_device_log*>(mapped);
    });
}

bool CudaDevice::has_reports() const {
    return log_ && (load(log_->fault[TR_WORD_LENGTH]) || load(log_->prints[load(log_->tail) % TR_PRINT_WORDS]));
}

void CudaDevice::take_reports(bool with_fault, Mail& mail) {
    refuse_inherited();
    if (with_fault && !failure_.empty()) throw Error("while releasing a resource, " + std::exchange(failure_, {}));
    if (!log_) return;
    take_prints(*log_, mail.prints);
    // Kernels go on counting, and the host's atomics are not atomic with theirs.
    const uint64_t dropped = load(log_->dropped);
    mail.dropped_prints = dropped - std::exchange(reported_drops_, dropped);
    if (with_fault) take_fault(*log_, mail.fault);
}

}  // namespace treadle::cuda

using namespace treadle;
using namespace treadle::cuda;

int32_t tr_device_has_reports(int32_t device) {
    bool found = false;
    locked([&] { found = CudaDevice::at(device).has_reports(); });
    return found;
}

tr_status tr_load_ptx(int32_t device, const char* ptx, const char* entry, tr_device_kernel* kernel) {
    return guarded([&] {
        CudaDevice& gpu = CudaDevice::at(device);
        if (const StateLock lock; !gpu.mapped_log()) gpu.prepare_log();
        if (std::strstr(ptx, " malloc")) prepare_heap(gpu);
        gpu.within([&] {
            char errors[768] = "";
            int options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
            void* values[] = {errors, reinterpret_cast<void*>(sizeof errors - 1)};
            CUmodule module;
            const CUresult result = driver.cuModuleLoadDataEx.address(&module, ptx, 2, options, values);
            if (result != CUDA_SUCCESS) fail(driver.cuModuleLoadDataEx.name, result, errors);

            CUfunction function;
            int max_block;
            call(driver.cuModuleGetFunction, &function, module, entry);
            call(driver.cuFuncGetAttribute, &max_block, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function);
            *kernel = {function, device, max_block, false};
        });
    });
}

tr_status tr_enqueue_device_launch(tr_stream* base, const tr_device_launch* launch) {
    return guarded([&] {
        CudaStream& stream = CudaStream::of(*base);
        const int64_t* extent = launch->grid.extent;
        const int64_t threads = extent[0] * extent[1] * extent[2] * extent[3];
        if (threads == 0) return;
        struct {
            tr_device_header header;
            char arguments[max_parameter_bytes - sizeof(tr_device_header)];
        } parameter;
        if (launch->kernel->device != stream.gpu.ordinal) throw Error("the kernel was loaded on another device");
        if (launch->argument_bytes > sizeof parameter.arguments) throw Error("the kernel's arguments exceed 4 KB");
        const tr_handle_entry* handles = launch->kernel->uses_handles ? stream.gpu.handle_table() : nullptr;
        parameter.header = {launch->grid, stream.gpu.mapped_log(), launch->tag, handles};
        std::memcpy(parameter.arguments, launch->arguments, launch->argument_bytes);

        const Shape shape = shape_of(*launch, threads, stream.gpu.properties);
        void* parameters[] = {&parameter};
        const auto start = [&] {
            call(driver.cuLaunchKernel, static_cast<CUfunction>(launch->kernel->function), shape.blocks, 1, 1,
                 shape.block, 1, 1, 0, stream.stream, parameters, nullptr);
        };
        handles ? stream.submit_with_lease(start) : stream.submit(start);
    });
}
