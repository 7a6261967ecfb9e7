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

// cuda.h is silent here, but torch's c10/cuda/CUDACachingAllocator.h records that only cuMemcpyPeerAsync works.
void require_mapped(uint64_t address, CUcontext context) {
    const auto allocation = allocation_at(address);
    if (!on_device(allocation) || allocation->kind == Kind::device || allocation->context == context) return;
    require(allocation->context->pool_peers.count(context->ordinal), CUDA_ERROR_INVALID_VALUE,
            "the copy uses another device's pool without access to it");
}

void require_owner(uint64_t address, CUcontext context) {
    const auto allocation = allocation_at(address);
    require(on_device(allocation) && allocation->context == context, CUDA_ERROR_INVALID_VALUE,
            "an address is not device memory of its context");
}

}  // namespace

EXPORT CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t count, CUstream handle) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        for (uint64_t address : {target, source}) require_mapped(address, stream->context);
        copy(target, source, count, stream);
    });
}

EXPORT CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext to, CUdeviceptr source, CUcontext from, size_t count,
                                  CUstream handle) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        require_owner(target, to);
        require_owner(source, from);
        if (stream->capture)
            invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "it cannot be captured");
        copy(target, source, count, stream);
    });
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
