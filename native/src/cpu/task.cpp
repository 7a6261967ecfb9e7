#include "cpu/task.h"

#include <cstring>
#include <utility>

namespace treadle {
namespace {

// Reading the clock costs about as much as a small launch.
constexpr size_t tasks_per_clock_reading = 16;
constexpr std::chrono::milliseconds check_interval{20};

void append(std::vector<uint64_t>& words, const tr_report& report, const tr_grid& grid, uint64_t tag) {
    const size_t length = TR_WORD_VALUES + report.count;
    words.resize(words.size() + length);
    uint64_t* record = &*(words.end() - length);
    record[TR_WORD_LENGTH] = length;
    record[TR_WORD_TAG] = tag;
    record[TR_WORD_SITE] = report.site;
    record[TR_WORD_THREAD] = report.thread;
    std::memcpy(record + TR_WORD_GRID, &grid, sizeof grid);
    std::copy_n(report.values, report.count, record + TR_WORD_VALUES);
}

std::vector<char> bytes_at(const void* data, size_t size) {
    return {static_cast<const char*>(data), static_cast<const char*>(data) + size};
}

class LaunchTask {
public:
    LaunchTask(const tr_launch& launch, size_t argument_bytes, uint64_t tag)
        : launch_(launch), arguments_(bytes_at(launch.arguments, argument_bytes)), tag_(tag) {}

    tr_status operator()(Runner& runner) const {
        tr_launch launch = launch_;
        launch.arguments = arguments_.data();
        Observer observer{{on_interrupted, on_print, on_fault}, *this, runner};
        return tr_run(&launch, &observer);
    }

private:
    struct Observer : tr_observer {
        const LaunchTask& task;
        Runner& runner;
    };

    static int32_t on_interrupted(tr_observer* self) { return static_cast<Observer*>(self)->runner.should_stop(); }

    static int32_t on_print(tr_observer* self, const tr_report* reports, size_t count) {
        const Observer& observer = *static_cast<Observer*>(self);
        observer.runner.inbox.add_prints(reports, count, observer.task.launch_.grid, observer.task.tag_);
        return 0;
    }

    static void on_fault(tr_observer* self, const tr_report* report) {
        const Observer& observer = *static_cast<Observer*>(self);
        const LaunchTask& task = observer.task;
        observer.runner.inbox.add_fault(*report, task.launch_.grid, task.tag_, task.arguments_);
    }

    tr_launch launch_;
    std::vector<char> arguments_;
    uint64_t tag_;
};

}  // namespace

void Inbox::add_prints(const tr_report* reports, size_t count, const tr_grid& grid, uint64_t tag) {
    constexpr size_t capacity_words = size_t{16} << 20;
    const std::lock_guard lock{mutex_};
    for (; count > 0 && mail_.prints.size() < capacity_words; --count) append(mail_.prints, *reports++, grid, tag);
    mail_.dropped_prints += count;
}

void Inbox::add_fault(const tr_report& report, const tr_grid& grid, uint64_t tag, const std::vector<char>& arguments) {
    const std::lock_guard lock{mutex_};
    if (!mail_.fault.empty()) return;
    mail_.arguments = arguments;
    append(mail_.fault, report, grid, tag);
}

void Inbox::take(bool with_fault, Mail& mail) {
    const std::lock_guard lock{mutex_};
    mail.prints.insert(mail.prints.end(), mail_.prints.begin(), mail_.prints.end());
    mail.dropped_prints += std::exchange(mail_.dropped_prints, 0);
    mail_.prints = std::vector<uint64_t>{};
    if (!with_fault || !mail.fault.empty()) return;
    mail.fault = std::exchange(mail_.fault, {});
    mail.arguments = std::exchange(mail_.arguments, {});
}

Task launch_task(const tr_launch& launch, size_t argument_bytes, uint64_t tag) {
    return LaunchTask{launch, argument_bytes, tag};
}

Task copy_task(const tr_array& target, const tr_array& source, int32_t rank, size_t element_size) {
    return [=](Runner&) { return tr_copy(&target, &source, rank, element_size); };
}

Task fill_task(const tr_array& target, int32_t rank, const void* element, size_t element_size) {
    return [target, rank, bytes = bytes_at(element, element_size)](Runner&) {
        return tr_fill(&target, rank, bytes.data(), bytes.size()), TR_OK;
    };
}

tr_status replay(const std::vector<Task>& tasks, Runner& runner) {
    Deadline next_check = Deadline::clock::now() + check_interval;
    for (size_t i = 0; i < tasks.size(); ++i) {
        if (const tr_status status = tasks[i](runner); status != TR_OK) return status;
        if (i % tasks_per_clock_reading != tasks_per_clock_reading - 1 || Deadline::clock::now() < next_check) continue;
        if (runner.should_stop()) return TR_INTERRUPTED;
        next_check = Deadline::clock::now() + check_interval;
    }
    return TR_OK;
}

}  // namespace treadle
