// Aligned host memory on top of malloc, which recycles blocks well and takes large zeroed ones straight from the
// kernel.
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "treadle.h"

namespace {

// Lies just before each block.
struct Header {
    void* base;
    size_t bytes;
};

constexpr size_t overhead = sizeof(Header) + TR_ALIGNMENT - 1;

// The least size that is sure to cover a whole 2 MiB page.
constexpr size_t huge_page_threshold = size_t{4} << 20;

std::atomic<uint64_t> current_bytes, peak_bytes, current_blocks, total_blocks;

uintptr_t round_up(uintptr_t address, uintptr_t multiple) { return (address + multiple - 1) / multiple * multiple; }

// Only advice: a failure leaves ordinary pages.
void prefer_huge_pages([[maybe_unused]] uintptr_t block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t first_page = round_up(block, sysconf(_SC_PAGESIZE));
    madvise(reinterpret_cast<void*>(first_page), block + bytes - first_page, MADV_HUGEPAGE);
#endif
}

void count_allocation(size_t bytes) {
    const uint64_t now = current_bytes.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    uint64_t peak = peak_bytes.load(std::memory_order_relaxed);
    while (peak < now && !peak_bytes.compare_exchange_weak(peak, now, std::memory_order_relaxed)) {
    }
    current_blocks.fetch_add(1, std::memory_order_relaxed);
    total_blocks.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace

void* tr_allocate(size_t bytes, int32_t zeroed) {
    if (bytes > PTRDIFF_MAX - overhead) return nullptr;
    void* base = zeroed ? std::calloc(1, bytes + overhead) : std::malloc(bytes + overhead);
    if (!base) return nullptr;

    const uintptr_t block = round_up(reinterpret_cast<uintptr_t>(base) + sizeof(Header), TR_ALIGNMENT);
    reinterpret_cast<Header*>(block)[-1] = {base, bytes};
    if (bytes >= huge_page_threshold) prefer_huge_pages(block, bytes);
    count_allocation(bytes);
    return reinterpret_cast<void*>(block);
}

void tr_free(void* block) {
    if (!block) return;
    const Header header = static_cast<Header*>(block)[-1];
    current_bytes.fetch_sub(header.bytes, std::memory_order_relaxed);
    current_blocks.fetch_sub(1, std::memory_order_relaxed);
    std::free(header.base);
}

tr_memory_usage tr_get_memory_usage(void) { return {current_bytes, peak_bytes, current_blocks, total_blocks}; }
