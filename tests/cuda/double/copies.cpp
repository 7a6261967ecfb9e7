// Copies and fills, with the driver's rules on which of them wait for the stream.
#include "model.h"

namespace {

// Null for pageable memory.
shared_ptr<Allocation> operand(uint64_t address, size_t count) {
    require(address != 0, CUDA_ERROR_INVALID_VALUE, "an address is null");
    auto allocation = allocation_at(address);
    if (!allocation) return nullptr;
    require(allocation->holds(address, count), CUDA_ERROR_INVALID_VALUE,
            "the range runs past the end of an allocation");
    require(!allocation->released || allocation->kind == Kind::graph, CUDA_ERROR_INVALID_VALUE, "the memory is freed");
    return allocation;
}

bool on_device(const shared_ptr<Allocation>& allocation) { return allocation && allocation->kind != Kind::pinned; }

char* bytes_at(Operation& by, uint64_t address, size_t count, Use use) {
    if (!allocation_at(address)) return reinterpret_cast<char*>(address);
    auto allocation = reach(by, address, count, false);
    const uint64_t offset = address - allocation->address;
    note_access(by, *allocation, offset, offset + count, use);
    return allocation->bytes.get() + offset;
}

void copy(uint64_t target, uint64_t source, size_t count, CUstream stream) {
    if (count == 0) return;
    const auto to = operand(target, count), from = operand(source, count);
    require(target + count <= source || source + count <= target, CUDA_ERROR_INVALID_VALUE, "the ranges overlap");
    for (const auto& side : {to, from}) {
        // Only cuMemcpyPeerAsync can stage a pool's memory through the host, and no graph node can.
        const bool is_foreign = on_device(side) && side->kind != Kind::device && side->context != stream->context;
        require(!is_foreign || !stream->capture || side->context->pool_peers.count(stream->context->ordinal),
                CUDA_ERROR_INVALID_VALUE, "a captured copy uses another device's pool without access to it");
    }
    // Pageable memory is read before the call returns, unless a graph keeps its address.
    shared_ptr<string> staged;
    if (!from && on_device(to) && !stream->capture)
        staged = std::make_shared<string>(reinterpret_cast<char*>(source), count);
    Work work = enqueue(stream, "a copy", [=](Operation& by) {
        const char* bytes = staged ? staged->data() : bytes_at(by, source, count, Use::read);
        memcpy(bytes_at(by, target, count, Use::write), bytes, count);
    });
    if (work && !on_device(to) && (!to || !on_device(from))) {
        finish({work});
        require_healthy(stream->context);
    }
}

template <class Element>
void fill(uint64_t target, Element value, size_t count, CUstream stream) {
    if (count == 0) return;
    const auto to = operand(target, count * sizeof value);
    require(to && target % sizeof value == 0, CUDA_ERROR_INVALID_VALUE, "the target is pageable or misaligned");
    require(!on_device(to) || to->context == stream->context, CUDA_ERROR_INVALID_VALUE,
            "the target is on another device");
    enqueue(stream, "a fill", [=](Operation& by) {
        std::fill_n(reinterpret_cast<Element*>(bytes_at(by, target, count * sizeof value, Use::write)), count, value);
    });
}

}  // namespace

EXPORT CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t count, CUstream stream) {
    return call(__func__, [&] { copy(target, source, count, stream_of(stream)); });
}

EXPORT CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
    return call(__func__, [&] { fill(target, value, count, stream_of(stream)); });
}

EXPORT CUresult cuMemsetD16Async(CUdeviceptr target, unsigned short value, size_t count, CUstream stream) {
    return call(__func__, [&] { fill(target, value, count, stream_of(stream)); });
}

EXPORT CUresult cuMemsetD32Async(CUdeviceptr target, unsigned value, size_t count, CUstream stream) {
    return call(__func__, [&] { fill(target, value, count, stream_of(stream)); });
}
