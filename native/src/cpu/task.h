// A piece of work that a CPU stream or graph runs later, and where its reports go until someone synchronises.
#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "core/device.h"

namespace treadle {

class Inbox {
public:
    // `mutex` is taken for every access.
    explicit Inbox(std::mutex& mutex) : mutex_(mutex) {}

    void add_prints(const tr_report* reports, size_t count, const tr_grid& grid, uint64_t tag);
    // Keeps only the first.
    void add_fault(const tr_report& report, const tr_grid& grid, uint64_t tag, const std::vector<char>& arguments);
    // Adds to `mail`. A fault stays here if `mail` already has one.
    void take(bool with_fault, Mail& mail);
    // For a forked child, which must not repeat its parent's reports. It does not take the mutex.
    void forget() { mail_ = {}; }

private:
    std::mutex& mutex_;
    Mail mail_;
};

// Whoever runs tasks: a queue's thread, or the caller of a graph.
class Runner {
public:
    explicit Runner(Inbox& inbox) : inbox(inbox) {}

    // Asked every few milliseconds.
    virtual bool should_stop() = 0;

    Inbox& inbox;

protected:
    ~Runner() = default;
};

// A task can run any number of times, also on several threads at once.
using Task = std::function<tr_status(Runner&)>;

Task launch_task(const tr_launch& launch, size_t argument_bytes, uint64_t tag);
Task copy_task(const tr_array& target, const tr_array& source, int32_t rank, size_t element_size);
Task fill_task(const tr_array& target, int32_t rank, const void* element, size_t element_size);

// Runs tasks in order, up to the first that fails.
tr_status replay(const std::vector<Task>& tasks, Runner& runner);

}  // namespace treadle
