// What a launch's threads report, kept until the calling thread can hand it to the observer.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "treadle.h"

namespace treadle {

// Any thread may add; only the calling thread delivers. Both may throw std::bad_alloc.
class Reports {
public:
    static constexpr int64_t no_fault = INT64_MAX;

    void add_print(const tr_report& report);
    // Keeps only the lowest thread's.
    void add_fault(const tr_report& report);

    int64_t faulted_thread() const { return faulted_thread_.load(std::memory_order_relaxed); }
    bool has_prints() const { return print_words_.load(std::memory_order_relaxed) > 0; }
    bool is_full() const { return print_words_.load(std::memory_order_relaxed) >= print_capacity_words; }

    // Empties the buffer. False if the observer asks to stop.
    bool deliver_prints(tr_observer* observer);
    void deliver_fault(tr_observer* observer) const;

private:
    static constexpr size_t print_capacity_words = size_t{1} << 19;

    std::mutex mutex_;
    std::vector<uint64_t> prints_, fault_;  // each report is its site, thread, count and values
    std::atomic<size_t> print_words_{0};
    std::atomic<int64_t> faulted_thread_{no_fault};
};

}  // namespace treadle
