// The handle table of a CUDA device, and writes that must not wait for its streams.
#include "core/handles.h"

#include "cuda/device.h"

namespace treadle::cuda {
namespace {

CudaStream& unhindered_stream(CudaDevice& gpu) {
    const StateLock lock;
    return gpu.allocating_stream();
}

}  // namespace

tr_handle_entry* CudaDevice::handle_table() {
    if (handles_) return handles_;
    const StateLock lock;
    if (handles_) return handles_;
    const CUstream stream = allocating_stream().stream;
    within([&] {
        CUdeviceptr table;
        call(driver.cuMemAlloc, &table, handle_table_bytes);
        call(driver.cuMemsetD8Async, table, 0, handle_table_bytes, stream);
        call(driver.cuStreamSynchronize, stream);
        handles_ = reinterpret_cast<tr_handle_entry*>(table);
    });
    return handles_;
}

void CudaDevice::write_now(void* target, const void* source, size_t bytes) {
    const CUstream stream = unhindered_stream(*this).stream;
    within([&] {
        call(driver.cuMemcpyAsync, address_of(target), address_of(source), bytes, stream);
        call(driver.cuStreamSynchronize, stream);
    });
}

void CudaStream::submit_with_lease(const std::function<void()>& function) {
    const auto lease = std::make_shared<HandleLease>(gpu.ordinal);
    submit(function);
    const StateLock lock;
    if (const auto graph = capture()) {
        graph->uses_handles = true;  // each launch of it takes a lease of its own
    } else {
        after(*this, [lease] {});
    }
}

}  // namespace treadle::cuda

tr_status tr_block_allocate_now(int32_t device, size_t bytes, tr_block** block) {
    using namespace treadle::cuda;
    return treadle::guarded([&] {
        CudaStream& stream = unhindered_stream(CudaDevice::at(device));
        const tr_status status = tr_block_allocate(&stream, bytes, block);
        if (status == TR_OK) stream.gpu.within([&] { call(driver.cuStreamSynchronize, stream.stream); });
        return status;
    });
}
