// An allocator's statistics.
#pragma once

#include <atomic>

#include "treadle.h"

namespace treadle {

class Usage {
public:
    void add(size_t bytes) {
        const uint64_t now = current_bytes_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
        uint64_t peak = peak_bytes_.load(std::memory_order_relaxed);
        while (peak < now && !peak_bytes_.compare_exchange_weak(peak, now, std::memory_order_relaxed)) {
        }
        current_blocks_.fetch_add(1, std::memory_order_relaxed);
        total_blocks_.fetch_add(1, std::memory_order_relaxed);
    }

    void remove(size_t bytes) {
        current_bytes_.fetch_sub(bytes, std::memory_order_relaxed);
        current_blocks_.fetch_sub(1, std::memory_order_relaxed);
    }

    tr_memory_usage read() const { return {current_bytes_, peak_bytes_, current_blocks_, total_blocks_}; }

private:
    std::atomic<uint64_t> current_bytes_{0}, peak_bytes_{0}, current_blocks_{0}, total_blocks_{0};
};

inline Usage host_usage;

}  // namespace treadle
