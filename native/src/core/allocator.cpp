// Aligned host memory on top of malloc, which recycles blocks well and takes large zeroed ones straight from the
// kernel.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

#include "core/usage.h"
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

uintptr_t round_up(uintptr_t address, uintptr_t multiple) { return (address + multiple - 1) / multiple * multiple; }

// Only advice: a failure leaves ordinary pages.
void prefer_huge_pages([[maybe_unused]] uintptr_t block, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    const uintptr_t first_page = round_up(block, sysconf(_SC_PAGESIZE));
    madvise(reinterpret_cast<void*>(first_page), block + bytes - first_page, MADV_HUGEPAGE);
#endif
}

}  // namespace

void* tr_allocate(size_t bytes, int32_t zeroed) {
    if (bytes > PTRDIFF_MAX - overhead) return nullptr;
    void* base = zeroed ? std::calloc(1, bytes + overhead) : std::malloc(bytes + overhead);
    if (!base) return nullptr;

    const uintptr_t block = round_up(reinterpret_cast<uintptr_t>(base) + sizeof(Header), TR_ALIGNMENT);
    reinterpret_cast<Header*>(block)[-1] = {base, bytes};
    if (bytes >= huge_page_threshold) prefer_huge_pages(block, bytes);
    treadle::host_usage.add(bytes);
    return reinterpret_cast<void*>(block);
}

void tr_free(void* block) {
    if (!block) return;
    const Header header = static_cast<Header*>(block)[-1];
    treadle::host_usage.remove(header.bytes);
    std::free(header.base);
}

tr_memory_usage tr_get_memory_usage(void) { return treadle::host_usage.read(); }
