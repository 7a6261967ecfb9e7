// Allocation, and the checks on every access that work makes.
#include <sys/mman.h>

#include "model.h"

namespace {

constexpr uint64_t arena_bytes = uint64_t{1} << 40;
constexpr uint64_t page_bytes = 1 << 16;  // a multiple of every host's page size
constexpr int poison = 0xcd;

const char* counter_of(const Allocation& allocation) {
    return allocation.kind == Kind::pinned ? "pinned_allocations" : "allocations";
}

void fill_with_poison(Allocation& allocation) {
    allocation.bytes.reset(static_cast<char*>(aligned_alloc(256, (allocation.size + 255) / 256 * 256)), free);
    memset(allocation.bytes.get(), poison, allocation.size);
}

shared_ptr<Allocation> allocate(Kind kind, size_t size) {
    static const auto arena = uint64_t(mmap(nullptr, arena_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    static uint64_t next = (arena + page_bytes) & -page_bytes;
    CUcontext context = current();
    const uint64_t limit = kind == Kind::pinned ? uint64_t{1} << 30 : setting("memory_limit");
    const uint64_t used = kind == Kind::pinned ? 0 : context->used_bytes;
    if (size > limit || used + size > limit || next + size > arena + arena_bytes)
        throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    auto allocation = std::make_shared<Allocation>(Allocation{kind, context, next, size});
    next += (size + 2 * page_bytes) & -page_bytes;
    allocation->released = true;
    set_released(*allocation, false);
    return model.allocations[allocation->address] = allocation;
}

shared_ptr<Allocation> freeable(uint64_t address, bool pinned) {
    auto allocation = allocation_at(address);
    require(allocation && allocation->address == address && (allocation->kind == Kind::pinned) == pinned,
            CUDA_ERROR_INVALID_VALUE, "the address is not that of such an allocation");
    require(!allocation->released, CUDA_ERROR_INVALID_VALUE, "the memory is freed twice");
    return allocation;
}

// A pool's handle is the address of its device's context.
CUcontext owner_of(CUmemoryPool pool) {
    for (auto& [ordinal, context] : model.contexts) {
        if (reinterpret_cast<CUmemoryPool>(&context) == pool) return &context;
    }
    throw Refusal{CUDA_ERROR_INVALID_VALUE, "the pool is unknown"};
}

void require_pools() { require(setting("memory_pools"), CUDA_ERROR_NOT_SUPPORTED, "the device has no memory pools"); }

}  // namespace

shared_ptr<Allocation> allocation_at(uint64_t address) {
    auto after = model.allocations.upper_bound(address);
    if (after == model.allocations.begin()) return nullptr;
    auto& allocation = std::prev(after)->second;
    return address < allocation->address + allocation->size + page_bytes ? allocation : nullptr;
}

void set_released(Allocation& allocation, bool released) {
    if (std::exchange(allocation.released, released) == released) return;
    const int64_t change = released ? -1 : 1;
    model.counts[counter_of(allocation)] += change;
    if (allocation.kind == Kind::pinned) return;
    allocation.context->used_bytes += change * allocation.size;
    model.counts["bytes"] += change * allocation.size;
}

shared_ptr<Allocation> reach(const Operation& by, uint64_t address, uint64_t count, bool needs_peer_access) {
    constexpr CUresult illegal = CUDA_ERROR_ILLEGAL_ADDRESS;
    auto allocation = allocation_at(address);
    require(allocation != nullptr, illegal, "uses an address that is neither device memory nor pinned");
    require(allocation->holds(address, count), illegal, "runs past the end of an allocation");
    require(allocation->bytes != nullptr, illegal, "uses memory after it is freed or before it is allocated");
    CUcontext owner = allocation->context;
    if (needs_peer_access && allocation->kind != Kind::pinned && owner != by.context) {
        const bool enabled = allocation->kind == Kind::device ? by.context->peers.count(owner->ordinal)
                                                              : owner->pool_peers.count(by.context->ordinal);
        require(enabled, illegal, "uses another device's memory without peer access");
    }
    return allocation;
}

void note_access(const Operation& by, Allocation& allocation, uint64_t begin, uint64_t end, Use use) {
    if (allocation.kind == Kind::pinned) return;  // the host's side of a race is invisible
    auto is_ordered = [&](const Access& access) {
        auto known = by.follows.find(access.lane);
        return access.time < by.serial || (known != by.follows.end() && known->second >= access.serial);
    };
    auto& accesses = allocation.accesses;
    for (const Access& access : accesses) {
        const bool conflicts = access.begin < end && begin < access.end && (access.use != use || use == Use::write);
        if (!conflicts || is_ordered(access)) continue;
        violation(by.name + ": races with " + access.name + ", which is on another stream and not waited for");
        break;
    }
    auto is_superseded = [&](const Access& access) {
        return begin <= access.begin && access.end <= end && (access.use == use || use == Use::write) &&
               is_ordered(access);
    };
    accesses.erase(std::remove_if(accesses.begin(), accesses.end(), is_superseded), accesses.end());
    accesses.push_back({by.name, by.lane, by.serial, model.time, begin, end, use});
}

void populate(Operation& by, Allocation& allocation) {
    note_access(by, allocation, 0, allocation.size, Use::write);
    fill_with_poison(allocation);
}

void discard(Operation& by, Allocation& allocation) {
    note_access(by, allocation, 0, allocation.size, Use::write);
    allocation.bytes = nullptr;
}

EXPORT CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
    return call(__func__, [&] { context_of(device), *bytes = setting("memory_limit"); });
}

EXPORT CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
    return call(__func__, [&] {
        *total = setting("memory_limit");
        *free = *total - std::min<size_t>(*total, current()->used_bytes);
    });
}

EXPORT CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) {
    return call(__func__, [&] {
        require(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
        require_safe_for_captures();
        auto allocation = allocate(Kind::device, size);
        fill_with_poison(*allocation);
        *address = allocation->address;
    });
}

// The documentation says only that this may synchronise, so the double does not.
EXPORT CUresult cuMemFree_v2(CUdeviceptr address) {
    return call(__func__, [&] {
        current();
        require_safe_for_captures();
        auto allocation = freeable(address, false);
        set_released(*allocation, true);
        allocation->bytes = nullptr;
    });
}

EXPORT CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream handle) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        require_pools();
        if (!stream->capture) require_safe_for_captures();
        *address = 0;
        if (size == 0) return;
        auto allocation = allocate(stream->capture ? Kind::graph : Kind::pool, size);
        set_released(*allocation, true);  // in case the stream refuses
        enqueue(stream, "an allocation", [=](Operation& by) { populate(by, *allocation); });
        if (stream->capture) {
            stream->capture->recording->allocates.push_back(allocation);
        } else {
            set_released(*allocation, false);
        }
        *address = allocation->address;
    });
}

EXPORT CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        require_pools();
        if (!stream->capture) {
            require_safe_for_captures();
            auto allocation = freeable(address, false);
            enqueue(stream, "a free", [=](Operation& by) { discard(by, *allocation); });
            return set_released(*allocation, true);
        }
        auto allocation = allocation_at(address);
        auto& frees = stream->capture->recording->frees;
        require(allocation && allocation->address == address && allocation->kind == Kind::graph,
                CUDA_ERROR_INVALID_VALUE, "a capture can free only a graph's allocation");
        require(!std::count(frees.begin(), frees.end(), allocation), CUDA_ERROR_INVALID_VALUE,
                "the memory is freed twice");
        enqueue(stream, "a free", [=](Operation& by) { discard(by, *allocation); });
        frees.push_back(allocation);
    });
}

EXPORT CUresult cuMemHostAlloc(void** address, size_t size, unsigned flags) {
    return call(__func__, [&] {
        require(flags <= (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP), CUDA_ERROR_INVALID_VALUE, "bad flags");
        require_safe_for_captures();
        *address = nullptr;
        if (size == 0) return;
        auto allocation = allocate(Kind::pinned, size);
        *address = reinterpret_cast<void*>(allocation->address);
        mprotect(*address, size, PROT_READ | PROT_WRITE);
        memset(*address, poison, size);
        allocation->bytes.reset(static_cast<char*>(*address), [size](char* bytes) {
            mmap(bytes, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        });
    });
}

EXPORT CUresult cuMemFreeHost(void* address) {
    return call(__func__, [&] {
        current();
        require_safe_for_captures();
        auto allocation = freeable(uint64_t(address), true);
        set_released(*allocation, true);
        allocation->bytes = nullptr;
    });
}

EXPORT CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr* mapped, void* address, unsigned flags) {
    return call(__func__, [&] {
        current();
        auto allocation = allocation_at(uint64_t(address));
        require(flags == 0 && allocation && allocation->kind == Kind::pinned && !allocation->released,
                CUDA_ERROR_INVALID_VALUE, "the memory is not pinned");
        *mapped = uint64_t(address);
    });
}

EXPORT CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
    return call(__func__, [&] {
        auto allocation = allocation_at(address);
        if (!allocation || allocation->released || !allocation->holds(address, 1))
            throw Refusal{CUDA_ERROR_INVALID_VALUE};
        int& result = *static_cast<int*>(value);
        switch (attribute) {
            case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: result = allocation->context->ordinal; break;
            case CU_POINTER_ATTRIBUTE_IS_MANAGED: result = 0; break;
            case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
                result = allocation->kind == Kind::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
                break;
            default: throw Refusal{CUDA_ERROR_INVALID_VALUE, "the double does not model this attribute"};
        }
    });
}

EXPORT CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
    return call(__func__, [&] {
        require_pools();
        *pool = reinterpret_cast<CUmemoryPool>(context_of(device));
    });
}

EXPORT CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* map, size_t count) {
    return call(__func__, [&] {
        CUcontext owner = owner_of(pool);
        require_safe_for_captures();
        for (const CUmemAccessDesc* entry = map; entry != map + count; ++entry) {
            require(entry->location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_INVALID_VALUE, "not a device");
            require(context_of(entry->location.id) != owner && setting("peer_access"), CUDA_ERROR_INVALID_DEVICE,
                    "the device is not a peer");
            if (entry->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
                owner->pool_peers.insert(entry->location.id);
            } else {
                require(entry->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE, CUDA_ERROR_INVALID_VALUE, "bad flags");
                owner->pool_peers.erase(entry->location.id);
            }
        }
    });
}
