#include "cpu/reports.h"

#include <algorithm>

namespace treadle {
namespace {

constexpr size_t header_words = 3;

void append(std::vector<uint64_t>& words, const tr_report& report) {
    const size_t start = words.size();
    words.resize(start + header_words + report.count);
    words[start] = report.site;
    words[start + 1] = report.thread;
    words[start + 2] = report.count;
    std::copy_n(report.values, report.count, words.data() + start + header_words);
}

tr_report read(const uint64_t* words) {
    return {words[0], static_cast<int64_t>(words[1]), words + header_words, static_cast<int32_t>(words[2])};
}

}  // namespace

void Reports::add_print(const tr_report& report) {
    std::lock_guard lock{mutex_};
    append(prints_, report);
    print_words_.store(prints_.size(), std::memory_order_relaxed);
}

void Reports::add_fault(const tr_report& report) {
    std::lock_guard lock{mutex_};
    if (report.thread >= faulted_thread()) return;
    fault_.clear();
    append(fault_, report);
    faulted_thread_.store(report.thread, std::memory_order_relaxed);
}

bool Reports::deliver_prints(tr_observer* observer) {
    std::vector<uint64_t> words;
    {
        std::lock_guard lock{mutex_};
        words.swap(prints_);
        print_words_.store(0, std::memory_order_relaxed);
    }
    if (!observer || !observer->print) return true;

    std::vector<tr_report> batch;
    for (size_t at = 0; at < words.size(); at += header_words + batch.back().count) batch.push_back(read(&words[at]));
    std::stable_sort(batch.begin(), batch.end(), [](const auto& a, const auto& b) { return a.thread < b.thread; });
    return observer->print(observer, batch.data(), batch.size()) == 0;
}

void Reports::deliver_fault(tr_observer* observer) const {
    if (!observer || !observer->fault) return;
    const tr_report report = read(fault_.data());
    observer->fault(observer, &report);
}

}  // namespace treadle
