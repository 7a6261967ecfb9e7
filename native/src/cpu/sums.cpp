#include "cpu/sums.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>

namespace treadle {
namespace {

constexpr size_t cache_line = 64;
constexpr size_t largest_kept = 64 << 20;

size_t padded(size_t bytes) { return (bytes + cache_line - 1) / cache_line * cache_line; }

const tr_array& array_of(const void* arguments, const tr_summed_array& summed) {
    return *reinterpret_cast<const tr_array*>(static_cast<const char*>(arguments) + summed.offset);
}

// Returns false if it has gaps, which may be someone else's.
bool dense_bytes(const tr_array& array, const tr_summed_array& summed, size_t& bytes) {
    int64_t span = summed.element_size;
    for (int axis = summed.rank - 1; axis >= 0; --axis) {
        if (array.shape[axis] > 1 && array.strides[axis] != span) return false;
        span *= array.shape[axis];
    }
    bytes = span;
    return reinterpret_cast<uintptr_t>(array.data) % summed.scalar_size == 0 && span % summed.scalar_size == 0;
}

// A word that gained nothing keeps its bits, as a struct's other fields and a negative zero must.
template <class Number, class Bits>
void add_and_clear(void* target, void* terms, size_t bytes) {
    auto* __restrict totals = static_cast<Bits*>(target);
    auto* __restrict gained = static_cast<Bits*>(terms);
    for (size_t i = 0; i < bytes / sizeof(Bits); ++i) {
        Number total, term;
        std::memcpy(&total, totals + i, sizeof total);
        std::memcpy(&term, gained + i, sizeof term);
        total += term;
        Bits sum;
        std::memcpy(&sum, &total, sizeof sum);
        const Bits untouched = -static_cast<Bits>(gained[i] == 0);
        totals[i] = (totals[i] & untouched) | (sum & ~untouched);
        gained[i] = 0;
    }
}

auto* adder_for(const tr_summed_array& summed) {
    if (summed.is_float)
        return summed.scalar_size == 4 ? add_and_clear<float, uint32_t> : add_and_clear<double, uint64_t>;
    return summed.scalar_size == 4 ? add_and_clear<uint32_t, uint32_t> : add_and_clear<uint64_t, uint64_t>;
}

}  // namespace

// The last block is kept for the next launch, since faulting in fresh pages would cost more than the merge.
struct PrivateSums::Zeros {
    explicit Zeros(size_t size) : size(size), memory(std::calloc(size + cache_line, 1)) {
        if (!memory) throw std::bad_alloc();
    }
    ~Zeros() { std::free(memory); }

    char* data() const { return reinterpret_cast<char*>(padded(reinterpret_cast<uintptr_t>(memory))); }

    static inline std::atomic<Zeros*> spare{nullptr};
    const size_t size;
    void* const memory;
};

size_t summed_bytes(const tr_launch& launch) {
    const tr_sums* sums = launch.variant->sums;
    size_t total = 0;
    for (int i = 0; sums && i < sums->count; ++i) {
        size_t bytes;
        if (!dense_bytes(array_of(launch.arguments, sums->arrays[i]), sums->arrays[i], bytes)) return 0;
        total += padded(bytes);
    }
    return total;
}

PrivateSums::PrivateSums(const tr_launch& launch, int copies)
    : launch_(launch),
      copies_(copies),
      bytes_(summed_bytes(launch)),
      argument_bytes_(padded(launch.variant->sums->argument_bytes)),
      arguments_(copies * argument_bytes_ / sizeof(uint64_t)),
      used_(copies),
      zeros_(Zeros::spare.exchange(nullptr)) {
    if (!zeros_ || zeros_->size < copies * bytes_) zeros_ = std::make_unique<Zeros>(copies * bytes_);
}

PrivateSums::~PrivateSums() {
    if (zeros_->size <= largest_kept) delete Zeros::spare.exchange(zeros_.release());
}

const void* PrivateSums::use(int copy) {
    const tr_sums& sums = *launch_.variant->sums;
    char* arguments = reinterpret_cast<char*>(arguments_.data()) + copy * argument_bytes_;
    std::memcpy(arguments, launch_.arguments, sums.argument_bytes);
    char* next = zeros_->data() + copy * bytes_;
    for (int i = 0; i < sums.count; ++i) {
        size_t bytes = 0;
        dense_bytes(array_of(arguments, sums.arrays[i]), sums.arrays[i], bytes);
        std::memcpy(arguments + sums.arrays[i].offset + offsetof(tr_array, data), &next, sizeof next);
        next += padded(bytes);
    }
    used_[copy] = true;
    return arguments;
}

void PrivateSums::merge() {
    const tr_sums& sums = *launch_.variant->sums;
    for (int copy = 0; copy < copies_; ++copy) {
        const char* arguments = reinterpret_cast<char*>(arguments_.data()) + copy * argument_bytes_;
        for (int i = 0; used_[copy] && i < sums.count; ++i) {
            const tr_summed_array& summed = sums.arrays[i];
            size_t bytes = 0;
            dense_bytes(array_of(arguments, summed), summed, bytes);
            adder_for(summed)(array_of(launch_.arguments, summed).data, array_of(arguments, summed).data, bytes);
        }
    }
}

}  // namespace treadle
