// Device memory and pinned memory. A block remembers the streams that used it, so that its free can follow them.
#include <algorithm>

#include "cuda/device.h"

using namespace treadle;
using namespace treadle::cuda;

struct tr_block {
    CudaDevice& gpu;  // for pinned memory, any
    size_t bytes;
    bool is_pinned;
    void* data = nullptr;
    bool is_shared = false;
    std::shared_ptr<Event> allocated = nullptr;  // follows the allocation, and no later work
    std::vector<std::shared_ptr<CudaStream>> users = {};
};

namespace {

// Freeing shared blocks takes a wait for the whole context, which is worth it for this share of the device's memory.
constexpr size_t shared_backlog_divisor = 32;
constexpr size_t shared_backlog_blocks = 4096;

// Freeing pinned memory waits for the device too, so it is left until the host waits anyway, or there is this much.
constexpr size_t pinned_backlog_bytes = size_t{256} << 20;
constexpr size_t pinned_backlog_blocks = 1024;

std::vector<tr_block*>& idle_pinned_blocks = *new std::vector<tr_block*>;

// Pinned memory serves every context, so it need not cost a new one.
CudaDevice& any_device() {
    for (int32_t ordinal = 0, count = tr_cuda_device_count(); ordinal < count; ++ordinal) {
        if (CudaDevice::at(ordinal).has_context()) return CudaDevice::at(ordinal);
    }
    return CudaDevice::at(0);
}

// Whether we or another library capture a stream that we know of. It needs the state lock.
bool is_any_captured() {
    for (int32_t ordinal = 0, count = tr_cuda_device_count(); ordinal < count; ++ordinal) {
        if (CudaDevice::at(ordinal).is_capturing()) return true;
    }
    return false;
}

bool exceeds(const std::vector<tr_block*>& blocks, size_t max_bytes, size_t max_count) {
    const StateLock lock;
    size_t bytes = 0;
    for (const tr_block* block : blocks) bytes += block->bytes;
    return bytes > max_bytes || blocks.size() > max_count;
}

bool should_free_shared_blocks(CudaDevice& gpu, CUstream consumer) {
    const StateLock lock;
    const size_t limit = gpu.properties.total_memory / shared_backlog_divisor;
    if (!exceeds(gpu.shared_blocks, limit, shared_backlog_blocks) || open_captures > 0) return false;
    bool is_recording;
    gpu.within([&] { is_recording = is_captured(consumer); });
    return !is_recording && !gpu.is_capturing();
}

void add_user(tr_block& block, CudaStream& stream) {
    const auto is_finished = [](auto& user) {
        return !user->is_exported() && !user->is_capturing() && user->is_idle();
    };
    for (size_t i = block.users.size(); i-- > 0;) {
        if (is_finished(block.users[i])) block.users.erase(block.users.begin() + i);
    }
    block.users.push_back(stream.share());
    block.is_shared |= stream.stream == per_thread_stream;  // which a free cannot follow
}

void allocate_from_pool(tr_block& block, CudaStream& wanted) {
    // An allocation that a graph owned would be valid only after the graph had run.
    const bool is_captured = wanted.is_capturing();
    CudaStream& stream = is_captured ? block.gpu.allocating_stream() : wanted;
    add_user(block, stream);
    block.gpu.within([&] {
        CUdeviceptr address;
        call(driver.cuMemAllocAsync, &address, std::max<size_t>(block.bytes, 1), stream.stream);
        block.data = reinterpret_cast<void*>(address);
        if (is_captured) return call(driver.cuStreamSynchronize, stream.stream);
        block.allocated = block.gpu.create_event(false, nullptr);
        stream.record(*block.allocated, false);
    });
}

// False if it has to be tried again, since the work before a capture cannot be waited for until the capture ends.
bool free_after_users(tr_block* block) {
    CudaDevice& gpu = block->gpu;
    auto& users = block->users;
    if (std::any_of(users.begin(), users.end(), [](auto& user) { return user->is_capturing(); })) return false;
    const bool has_one_user = users.size() == 1 && &users[0]->gpu == &gpu;
    const std::shared_ptr<CudaStream> stream = has_one_user ? users[0] : gpu.freeing_stream().share();
    for (const auto& user : users) {
        if (user != stream) stream->wait_for_stream(*user);
    }
    if (block->is_shared) {
        users.clear();
        gpu.shared_blocks.push_back(block);
    } else if (gpu.properties.has_pools) {
        call(driver.cuMemFreeAsync, address_of(block->data), stream->stream);
        delete block;
    } else {
        after(*stream, [block] { free_idle_block(block); });
    }
    return true;
}

// A block whose free fails is leaked.
void free_block(tr_block* block) {
    if (block->is_pinned) return idle_pinned_blocks.push_back(block);
    retry_until_done([block] {
        bool done = true;
        block->gpu.quietly([&] { done = free_after_users(block); });
        return done;
    });
}

void free_now(const tr_block& block) {
    if (!block.gpu.properties.has_pools) return call(driver.cuMemFree, address_of(block.data));
    call(driver.cuMemFreeAsync, address_of(block.data), block.gpu.freeing_stream().stream);
}

}  // namespace

void treadle::cuda::free_idle_block(tr_block* block) noexcept {
    guarded([&] {
        retry_until_done([block] {
            // Without a pool, a free can wait for the context, which a capture forbids.
            if (open_captures > 0 && !block->gpu.properties.has_pools) return false;
            block->gpu.quietly([&] { free_now(*block); });
            delete block;
            return true;
        });
    });
}

void treadle::cuda::free_idle_pinned_blocks() {
    while (true) {
        std::unique_ptr<tr_block> block;
        {
            const StateLock lock;
            if (idle_pinned_blocks.empty() || is_any_captured()) return;
            block.reset(idle_pinned_blocks.back());
            idle_pinned_blocks.pop_back();
        }
        block->gpu.within([&] { call(driver.cuMemFreeHost, block->data); });
    }
}

tr_status tr_limit_shared_blocks(int32_t device, void* consumer) {
    return guarded([&] {
        CudaDevice& gpu = CudaDevice::at(device);
        if (should_free_shared_blocks(gpu, static_cast<CUstream>(consumer))) gpu.synchronize_context();
    });
}

tr_status tr_block_allocate(tr_stream* base, size_t bytes, tr_block** result) {
    return guarded([&] {
        CudaStream& stream = CudaStream::of(*base);
        const StateLock lock;
        std::unique_ptr<tr_block> block{new tr_block{stream.gpu, bytes, false}};
        try {
            if (stream.gpu.properties.has_pools) {
                allocate_from_pool(*block, stream);
            } else {
                CUdeviceptr address;
                stream.gpu.within([&] { call(driver.cuMemAlloc, &address, std::max<size_t>(bytes, 1)); });
                block->data = reinterpret_cast<void*>(address);
                if (!stream.is_capturing()) add_user(*block, stream);
            }
        } catch (const Error&) {
            if (block->data) free_block(block.release());
            throw;
        }
        stream.gpu.usage.add(bytes);
        *result = block.release();
    });
}

tr_status tr_block_allocate_pinned(size_t bytes, tr_block** result) {
    return guarded([&] {
        std::unique_ptr<tr_block> block{new tr_block{any_device(), bytes, true}};
        const auto allocate = [&](CUresult tolerated) {
            return call_expecting(tolerated, driver.cuMemHostAlloc, &block->data, std::max<size_t>(bytes, 1),
                                  CU_MEMHOSTALLOC_PORTABLE);
        };
        if (exceeds(idle_pinned_blocks, pinned_backlog_bytes, pinned_backlog_blocks)) free_idle_pinned_blocks();
        block->gpu.within([&] {
            if (allocate(CUDA_ERROR_OUT_OF_MEMORY)) return;
            free_idle_pinned_blocks();
            allocate(CUDA_SUCCESS);
        });
        host_usage.add(bytes);
        *result = block.release();
    });
}

void* tr_block_data(const tr_block* block) { return block->data; }

tr_status tr_block_use(tr_block* block, tr_stream* base) {
    return locked([&] {
        if (block->is_pinned) return;
        CudaStream& stream = CudaStream::of(*base);
        if (const auto graph = stream.capture()) {
            if (block->allocated) static_cast<CudaGraph&>(*graph).allocations.insert(block->allocated);
            return;
        }
        const auto is_same = [&](auto& user) { return user->stream == stream.stream && &user->gpu == &stream.gpu; };
        if (std::any_of(block->users.begin(), block->users.end(), is_same)) return;
        if (block->allocated && !stream.is_capturing()) stream.wait_for(*block->allocated, false);
        add_user(*block, stream);
    });
}

tr_status tr_block_follow_users(tr_block* block, tr_stream* base) {
    return locked([&] {
        CudaStream& stream = CudaStream::of(*base);
        for (const auto& user : block->users) {
            if (user.get() != &stream && !user->is_capturing()) stream.wait_for_stream(*user);
        }
    });
}

void tr_block_free(tr_block* block, int32_t shared) {
    if (!block) return;
    (block->is_pinned ? host_usage : block->gpu.usage).remove(block->bytes);
    block->is_shared |= shared != 0;
    if (!is_inherited()) locked([&] { free_block(block); });
}

tr_memory_usage tr_device_memory_usage(int32_t device) {
    tr_memory_usage usage{};
    guarded([&] { usage = CudaDevice::at(device).usage.read(); });
    return usage;
}

tr_status tr_enqueue_memcpy(tr_stream* base, void* target, int32_t target_device, const void* source, size_t bytes) {
    return guarded([&] {
        CudaStream& stream = CudaStream::of(*base);
        if (bytes == 0) return;
        stream.submit([&] {
            if (target_device == TR_CPU || target_device == stream.gpu.ordinal) {
                return call(driver.cuMemcpyAsync, address_of(target), address_of(source), bytes, stream.stream);
            }
            // Without peer access, only this call reaches another device's pool.
            call(driver.cuMemcpyPeerAsync, address_of(target), CudaDevice::at(target_device).context(),
                 address_of(source), stream.gpu.context(), bytes, stream.stream);
        });
    });
}

tr_status tr_enqueue_memset(tr_stream* base, void* target, uint32_t value, int32_t value_size, size_t count) {
    return guarded([&] {
        CudaStream& stream = CudaStream::of(*base);
        if (count == 0) return;
        stream.submit([&] {
            switch (value_size) {
                case 1: return call(driver.cuMemsetD8Async, address_of(target), value, count, stream.stream);
                case 2: return call(driver.cuMemsetD16Async, address_of(target), value, count, stream.stream);
                case 4: return call(driver.cuMemsetD32Async, address_of(target), value, count, stream.stream);
                default: throw Error("a value to set has 1, 2 or 4 bytes");
            }
        });
    });
}
