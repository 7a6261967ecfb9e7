// Runs a launch record: shares out its threads, serves its kernel, and keeps the observer informed.
#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>

#include "core/handles.h"
#include "cpu/pool.h"
#include "cpu/reports.h"
#include "cpu/schedule.h"
#include "cpu/sums.h"
#include "treadle.h"

namespace treadle {
namespace {

using namespace std::chrono_literals;

constexpr auto check_interval = 20ms;
// Prints are sorted within a batch, so holding them a while keeps most launches' output in order.
constexpr auto print_interval = 250ms;
// A chunk that runs this long after a fault may be waiting for a lock that the faulted thread held.
constexpr auto patience_after_fault = 50ms;
constexpr Clock::time_point never{};

double nanoseconds(Clock::duration duration) { return std::chrono::duration<double, std::nano>(duration).count(); }

class Run final : Job {
public:
    Run(const tr_launch& launch, tr_observer* observer)
        : launch_(launch), observer_(observer), total_(thread_total(launch.grid)), caller_(*this, true) {}

    tr_status execute() {
        if (tr_is_brief(&launch_)) {
            run_chunk(caller_, 0, total_);
        } else {
            run_scheduled();
        }
        deliver_prints();
        if (status_ != TR_OK || !faulted()) return status_;
        reports_.deliver_fault(observer_);
        return TR_FAULTED;
    }

private:
    struct Worker : tr_worker {
        Worker(Run& run, bool is_caller)
            : tr_worker{on_poll, on_report, is_caller, host_handle_table()}, run(run), is_caller(is_caller) {}

        Run& run;
        const bool is_caller;
        const void* arguments = run.launch_.arguments;
        int64_t chunk_begin = 0;
        Clock::time_point fault_noticed = never;
    };

    // A contiguous share of the threads, which one worker begins on and any may finish.
    struct alignas(64) Part {
        std::atomic<int64_t> next;
        int64_t end;
    };

    // ---- Sharing out the threads ----

    void run_scheduled() {
        const Clock::time_point start = Clock::now();
        next_check_ = start + check_interval;
        next_print_ = start + print_interval;

        double work = expected_work(launch_);
        int64_t done = 0;
        Clock::time_point now = start;
        if (launch_.variant->has_loops && total_ * work < 2 * worthwhile_work) {
            // It was light before, but trip counts can change: watch the clock, and stop when it proves heavy.
            for (int64_t step = std::max(launch_.variant->lanes, 1); done < total_ && is_wanted(done); step *= 4) {
                const int64_t end = std::min(done + step, total_);
                run_chunk(caller_, done, end);
                done = end;
                now = Clock::now();
                work = nanoseconds(now - start) / done;
                if (nanoseconds(now - start) > worthwhile_work) break;
            }
        }

        double total_work = nanoseconds(now - start);
        if (done < total_) {
            schedule_ = choose_schedule(launch_, total_ - done, work);
            if (schedule_.workers > 1) {
                run_shared(done);
            } else {
                run_alone(done);
            }
            const Clock::time_point before = now;
            now = Clock::now();
            total_work += schedule_.workers > 1 ? shared_work_.load() : nanoseconds(now - before);
        }
        if (launch_.variant->has_loops && !stopped_ && !faulted()) {
            remember(launch_, schedule_, total_work / total_, nanoseconds(now - start) / total_);
        }
    }

    void run_alone(int64_t begin) {
        for (; begin < total_ && is_wanted(begin); begin += schedule_.chunk) {
            run_chunk(caller_, begin, std::min(begin + schedule_.chunk, total_));
            check_if_due();
        }
    }

    void run_shared(int64_t begin) {
        Part parts[max_threads];
        const int64_t grains = (total_ + schedule_.grain - 1) / schedule_.grain - begin / schedule_.grain;
        for (int i = 0; i < schedule_.workers; ++i) {
            const int64_t share = grains / schedule_.workers + (i < grains % schedule_.workers);
            parts[i].next.store(begin, std::memory_order_relaxed);
            parts[i].end = begin = std::min((begin / schedule_.grain + share) * schedule_.grain, total_);
        }
        parts_ = parts;
        try {
            if (schedule_.copies_sums) sums_.emplace(launch_, schedule_.workers - 1);
        } catch (const std::bad_alloc&) {  // Atomics need no memory.
        }
        caller_.alone = sums_.has_value();

        Crew crew{*this};
        crew_ = &crew;
        crew.hire(schedule_.workers - 1);
        work_through_parts(caller_, 0);
        hiring_ = false;
        while (!crew.dismiss(next_check_)) check_if_due();
        if (sums_) sums_->merge();
        crew_ = nullptr;
    }

    void help(int seat) noexcept override {
        Worker worker{*this, false};
        if (sums_) {
            worker.arguments = sums_->use(seat - 1);
            worker.alone = true;
        }
        work_through_parts(worker, seat);
    }

    // Starting at the same part each time keeps a worker's cache warm from one launch to the next.
    void work_through_parts(Worker& worker, int seat) {
        const Clock::time_point start = Clock::now();
        for (int i = 0; i < schedule_.workers; ++i) {
            Part& part = parts_[(seat + i) % schedule_.workers];
            while (part.next.load(std::memory_order_relaxed) < part.end) {
                const int64_t begin = part.next.fetch_add(schedule_.chunk, std::memory_order_relaxed);
                if (begin >= part.end || !is_wanted(begin)) break;
                run_chunk(worker, begin, std::min(begin + schedule_.chunk, part.end));
                if (worker.is_caller) check_if_due();
            }
        }
        shared_work_.fetch_add(static_cast<int64_t>(nanoseconds(Clock::now() - start)), std::memory_order_relaxed);
    }

    void run_chunk(Worker& worker, int64_t begin, int64_t end) {
        worker.chunk_begin = begin;
        worker.fault_noticed = never;
        launch_.variant->run(&launch_.grid, worker.arguments, begin, end, &worker);
    }

    // ---- Stopping ----

    bool faulted() const { return reports_.faulted_thread() != Reports::no_fault; }

    // Threads below a fault still run, so that the same fault is reported however the launch was shared out.
    bool is_wanted(int64_t thread) const {
        return !stopped_.load(std::memory_order_relaxed) && thread <= reports_.faulted_thread();
    }

    void stop(tr_status status) {
        tr_status none = TR_OK;
        status_.compare_exchange_strong(none, status);
        stopped_ = true;
    }

    // ---- Serving the kernel ----

    static int32_t on_poll(tr_worker* self) {
        Worker& worker = *static_cast<Worker*>(self);
        Run& run = worker.run;
        if (worker.is_caller) run.check_if_due();
        if (run.faulted()) {
            const Clock::time_point now = Clock::now();
            if (worker.fault_noticed == never) worker.fault_noticed = now;
            if (now - worker.fault_noticed > patience_after_fault) run.stopped_ = true;
        }
        return !run.is_wanted(worker.chunk_begin);
    }

    static void on_report(tr_worker* self, int32_t kind, uint64_t site, int64_t thread, const uint64_t* values,
                          int32_t count) {
        Worker& worker = *static_cast<Worker*>(self);
        Run& run = worker.run;
        if (run.status_ != TR_OK) return;  // nobody may be left to make room
        try {
            if (kind == TR_REPORT_FAULT) return run.reports_.add_fault({site, thread, values, count});
            run.reports_.add_print({site, thread, values, count});
        } catch (const std::bad_alloc&) {
            return run.stop(TR_OUT_OF_MEMORY);
        }
        if (worker.is_caller && run.reports_.is_full()) run.deliver_prints();
        while (!worker.is_caller && run.reports_.is_full() && !run.stopped_) std::this_thread::sleep_for(1ms);
    }

    // ---- The calling thread's duties ----

    void check_if_due() {
        const Clock::time_point now = Clock::now();
        if (now < next_check_) return;
        if (reports_.is_full() || now >= next_print_) {
            deliver_prints();
            next_print_ = Clock::now() + print_interval;
        }
        if (status_ == TR_OK && observer_ && observer_->interrupted) {
            if (observer_->interrupted(observer_)) stop(TR_INTERRUPTED);
            stop_if_forked();
        }
        // A launch that has lasted this long deserves every helper, also those that were busy when it began.
        if (crew_ && hiring_ && !stopped_) crew_->hire(sums_ ? sums_->copies() : tr_thread_count() - 1);
        next_check_ = Clock::now() + check_interval;
    }

    void deliver_prints() {
        if (!printing_ || !reports_.has_prints()) return;
        try {
            printing_ = reports_.deliver_prints(observer_);
            if (!printing_) stop(TR_INTERRUPTED);
        } catch (const std::bad_alloc&) {
            stop(TR_OUT_OF_MEMORY);
        }
        stop_if_forked();
    }

    // An observer can do anything. In a child, the helpers are gone, and one of them may have held the reports' lock.
    void stop_if_forked() {
        if (!crew_ || !crew_->lost()) return;
        printing_ = false;
        stop(TR_INTERRUPTED);
    }

    const tr_launch& launch_;
    tr_observer* const observer_;
    const int64_t total_;
    Schedule schedule_{};
    Part* parts_ = nullptr;
    std::optional<PrivateSums> sums_;
    std::atomic<tr_status> status_{TR_OK};
    std::atomic<bool> stopped_{false};
    Reports reports_;
    std::atomic<int64_t> shared_work_{0};

    // Only the calling thread touches these, and it does so often.
    alignas(64) Worker caller_;
    Crew* crew_ = nullptr;
    bool hiring_ = true, printing_ = true;
    Clock::time_point next_check_ = Clock::time_point::max(), next_print_;
};

}  // namespace
}  // namespace treadle

tr_status tr_run(const tr_launch* launch, tr_observer* observer) {
    if (treadle::thread_total(launch->grid) == 0) return TR_OK;
    std::optional<treadle::HandleLease> lease;
    try {
        if (launch->variant->uses_handles) lease.emplace(TR_CPU);
    } catch (const std::bad_alloc&) {
        return TR_OUT_OF_MEMORY;
    }
    return treadle::Run{*launch, observer}.execute();
}
