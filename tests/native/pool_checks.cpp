// Checks of the pool and the scheduler on eight threads, whatever the machine has. test_pool.py builds and runs them.
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <set>

#include "cpu/pool.cpp"
#include "cpu/reports.cpp"
#include "cpu/run.cpp"
#include "cpu/schedule.cpp"
#define tr_core_count machine_core_count
#include "cpu/cores.cpp"
#undef tr_core_count

constexpr int cores = 8;
int32_t tr_core_count(void) { return cores; }

#define CHECK(condition) \
    ((condition) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::_Exit(1)))

using namespace std::chrono_literals;
using Body = std::function<bool(int64_t begin, int64_t end, tr_worker* worker)>;  // false to stop

struct Kernel {
    Body body;
    int32_t lanes = 1, has_loops = 1;
    double cost = 1, atomic_cost = 0;
    tr_history history{};

    tr_status run(int64_t threads, tr_observer* observer = nullptr) {
        const auto entry = [](const tr_grid*, const void* body, int64_t begin, int64_t end,
                              tr_worker* worker) -> int32_t {
            return !(*static_cast<const Body*>(body))(begin, end, worker);
        };
        const tr_variant variant{nullptr, entry, lanes, has_loops, cost, atomic_cost, 0, nullptr};
        const tr_launch launch{{{threads, 1, 1, 1}, 1}, &body, &variant, &history};
        return tr_run(&launch, observer);
    }
};

struct Observer : tr_observer {
    std::function<bool()> interrupt = [] { return false; };
    std::vector<std::vector<std::pair<int64_t, uint64_t>>> batches;
    int64_t faulted_thread = -1;
    uint64_t fault_value = 0;

    Observer() {
        interrupted = [](tr_observer* self) -> int32_t { return static_cast<Observer*>(self)->interrupt(); };
        print = [](tr_observer* self, const tr_report* reports, size_t count) {
            auto& batch = static_cast<Observer*>(self)->batches.emplace_back();
            for (size_t i = 0; i < count; ++i) batch.emplace_back(reports[i].thread, reports[i].values[0]);
            return 0;
        };
        fault = [](tr_observer* self, const tr_report* report) {
            static_cast<Observer*>(self)->faulted_thread = report->thread;
            static_cast<Observer*>(self)->fault_value = report->values[0];
        };
    }
};

void report(tr_worker* worker, int32_t kind, int64_t thread, uint64_t value) {
    worker->report(worker, kind, 0, thread, &value, 1);
}

// False if the launch was stopped first.
bool wait_for(tr_worker* worker, const std::function<bool()>& condition) {
    for (; !condition(); std::this_thread::sleep_for(100us)) {
        if (worker->poll(worker)) return false;
    }
    return true;
}

bool never() { return false; }

// Ends only if `count` workers are inside the kernel at once.
void meet(int count, const std::function<void()>& each = [] {}) {
    std::atomic<int> arrived{0};
    Kernel kernel{[&](int64_t, int64_t, tr_worker* worker) {
        each();
        ++arrived;
        return wait_for(worker, [&] { return arrived >= count; });
    }};
    CHECK(kernel.run(count) == TR_OK);
}

void check_coverage(Kernel kernel, int64_t threads) {
    std::vector<uint8_t> visits(threads);
    kernel.body = [&](int64_t begin, int64_t end, tr_worker*) {
        CHECK(begin < end && begin % kernel.lanes == 0 && (end % kernel.lanes == 0 || end == threads));
        CHECK(kernel.has_loops || threads < 64 * 4 * cores || begin % 64 == 0);
        for (int64_t i = begin; i < end; ++i) ++visits.at(i);
        return true;
    };
    for (int repeat = 0; repeat < 3; ++repeat) CHECK(kernel.run(threads) == TR_OK);
    CHECK(std::count(visits.begin(), visits.end(), 3) == threads);
}

void check_alone_and_in_order(Kernel kernel, int64_t threads) {
    const auto caller = std::this_thread::get_id();
    int64_t next = 0;
    kernel.body = [&](int64_t begin, int64_t end, tr_worker* worker) {
        CHECK(std::this_thread::get_id() == caller && worker->alone && begin == next);
        next = end;
        return true;
    };
    CHECK(kernel.run(threads) == TR_OK && next == threads);
}

// Ends the child, and in the parent checks that it got this far.
void check_child(pid_t pid) {
    if (pid == 0) std::_Exit(0);
    int status;
    CHECK(waitpid(pid, &status, 0) == pid && status == 0);
}

const std::map<std::string, std::function<void()>> checks = {
    {"each_thread_runs_once",
     [] {
         for (int64_t threads : {0, 1, 7, 64, 65, 1000, 4097, 100'003}) {
             for (int32_t lanes : {1, 8, 64}) {
                 for (double cost : {0.0, 0.2, 30.0, 1e6}) {
                     for (int32_t has_loops : {0, 1}) check_coverage({{}, lanes, has_loops, cost}, threads);
                 }
             }
         }
     }},
    {"small_launch_stays_on_the_caller", [] { check_alone_and_in_order({{}, 8, 0, 1}, 2000); }},
    {"costly_atomics_stay_on_the_caller", [] { check_alone_and_in_order({{}, 8, 0, 0.5, 6}, 10'000'000); }},
    {"thread_limit_is_obeyed",
     [] {
         tr_set_thread_limit(1);
         check_alone_and_in_order({{}, 8, 1, 1000}, 100'000);
         tr_set_thread_limit(3);
         std::mutex mutex;
         std::set<std::thread::id> seen;
         Kernel kernel{[&](int64_t, int64_t, tr_worker*) {
             std::this_thread::sleep_for(2ms);
             std::lock_guard lock{mutex};
             seen.insert(std::this_thread::get_id());
             return true;
         }};
         CHECK(kernel.run(96) == TR_OK && seen.size() <= 3);
         meet(3);
     }},
    {"few_heavy_threads_use_every_core", [] { meet(cores); }},
    {"kernel_that_turns_heavy_is_shared",
     [] {
         std::atomic<bool> helped{false};
         const auto caller = std::this_thread::get_id();
         Kernel kernel{[&](int64_t, int64_t, tr_worker* worker) {
             std::this_thread::sleep_for(1ms);
             if (std::this_thread::get_id() != caller) helped = true;
             return worker->alone || wait_for(worker, [&] { return helped.load(); });
         }};
         kernel.history.work = 1;
         CHECK(kernel.run(100) == TR_OK && helped && kernel.history.work > 1000);
     }},
    {"atomics_in_loops_are_tried_both_ways",
     [] {
         bool alone = false;
         Kernel kernel{[&](int64_t begin, int64_t, tr_worker* worker) {
                           if (begin == 0) alone = worker->alone;
                           return true;
                       },
                       1, 1, 1, 100};
         for (const bool alone_is_faster : {false, true}) {
             kernel.history = {1e6, alone_is_faster ? 1.0 : 2.0, alone_is_faster ? 2.0 : 1.0};
             CHECK(kernel.run(1000) == TR_OK && alone == alone_is_faster);
         }
         kernel.history = {};
         CHECK(kernel.run(1000) == TR_OK && !alone);
         kernel.history.work = 1e6;
         CHECK(kernel.run(1000) == TR_OK && alone);
     }},
    {"heavy_cluster_is_split",
     [] {
         std::atomic<int> arrived{0};
         Kernel kernel{[&](int64_t begin, int64_t, tr_worker* worker) {
             return begin >= 512 || (++arrived, wait_for(worker, [&] { return arrived >= 4; }));
         }};
         kernel.history.work = 80;
         CHECK(kernel.run(100'000) == TR_OK);
     }},
    {"stalled_worker_loses_its_part",
     [] {
         std::atomic<int64_t> done{0};
         Kernel kernel{[&](int64_t begin, int64_t end, tr_worker* worker) {
             done += end - begin;
             return begin > 0 || wait_for(worker, [&] { return done == 100'000; });
         }};
         CHECK(kernel.run(100'000) == TR_OK);
     }},
    {"lowest_fault_is_reported",
     [] {
         for (int64_t first : {0, 63, 12'345, 99'999}) {
             std::atomic<int64_t> finished_below{0};
             Kernel kernel{[&](int64_t begin, int64_t end, tr_worker* worker) {
                               if (begin < first) std::this_thread::sleep_for(100us);  // lets higher faults come first
                               finished_below += std::max<int64_t>(0, std::min(end, first) - begin);
                               if (end <= first) return true;
                               const int64_t thread = std::max(begin, first);
                               return report(worker, TR_REPORT_FAULT, thread, thread + 1), false;
                           },
                           8, 0, 100};
             Observer observer;
             CHECK(kernel.run(100'000, &observer) == TR_FAULTED && finished_below == first);
             CHECK(observer.faulted_thread == first && observer.fault_value == uint64_t(first) + 1);
         }
     }},
    {"fault_frees_threads_that_wait_for_its_lock",
     [] {
         Kernel kernel{[&](int64_t begin, int64_t, tr_worker* worker) {
             return begin == cores - 1 ? (report(worker, TR_REPORT_FAULT, begin, 0), false) : wait_for(worker, never);
         }};
         Observer observer;
         CHECK(kernel.run(cores, &observer) == TR_FAULTED && observer.faulted_thread == cores - 1);
         meet(cores);
     }},
    {"interrupt_stops_endless_work",
     [] {
         Observer observer;
         observer.interrupt = [] { return true; };
         Kernel looping{[](int64_t, int64_t, tr_worker* worker) { return wait_for(worker, never); }};
         CHECK(looping.run(1, &observer) == TR_INTERRUPTED && looping.run(1000, &observer) == TR_INTERRUPTED);
         Kernel never_polling{[](int64_t, int64_t, tr_worker*) { return true; }, 1, 0};
         CHECK(never_polling.run(int64_t{1} << 61, &observer) == TR_INTERRUPTED);

         std::atomic<bool> helped{false};
         const auto caller = std::this_thread::get_id();
         Kernel only_on_helpers{[&](int64_t, int64_t, tr_worker* worker) {
             if (std::this_thread::get_id() == caller) return wait_for(worker, [&] { return helped.load(); });
             return helped = true, wait_for(worker, never);
         }};
         CHECK(only_on_helpers.run(2, &observer) == TR_INTERRUPTED);
         meet(cores);
     }},
    {"prints_are_sorted_complete_and_bounded",
     [] {
         constexpr int64_t threads = 200'000, repeats = 3;
         Kernel kernel{[](int64_t begin, int64_t end, tr_worker* worker) {
             for (int repeat = 0; repeat < repeats; ++repeat) {
                 for (int64_t i = end - 1; i >= begin; --i) report(worker, TR_REPORT_PRINT, i, repeat);
             }
             return true;
         }};
         Observer observer;
         CHECK(kernel.run(threads, &observer) == TR_OK);
         std::vector<uint64_t> seen(threads);
         for (const auto& batch : observer.batches) {
             CHECK(batch.size() < threads && std::is_sorted(batch.begin(), batch.end()));
             for (const auto& [thread, repeat] : batch) CHECK(seen[thread]++ == repeat);
         }
         CHECK(std::count(seen.begin(), seen.end(), repeats) == threads);
         CHECK(kernel.run(threads) == TR_OK);
     }},
    {"prints_survive_an_interrupt",
     [] {
         Kernel kernel{[](int64_t, int64_t, tr_worker* worker) {
             return report(worker, TR_REPORT_PRINT, 0, 7), wait_for(worker, never);
         }};
         Observer observer;
         observer.interrupt = [] { return true; };
         CHECK(kernel.run(1, &observer) == TR_INTERRUPTED && observer.batches.size() == 1);
     }},
    {"many_callers_share_the_pool",
     [] {
         std::vector<std::thread> callers;
         for (int i = 0; i < 6; ++i) {
             callers.emplace_back([i] {
                 for (int repeat = 0; repeat < 50; ++repeat) check_coverage({{}, 8, i % 2, 50}, 3000 + repeat);
             });
         }
         for (auto& caller : callers) caller.join();
         meet(cores);
     }},
    {"launch_nests_in_an_observer",
     [] {
         std::atomic<bool> nested{false};
         Observer observer;
         observer.interrupt = [&] { return check_coverage({{}, 8, 0, 100}, 10'000), nested = true, false; };
         Kernel kernel{
             [&](int64_t, int64_t, tr_worker* worker) { return wait_for(worker, [&] { return nested.load(); }); }};
         CHECK(kernel.run(cores, &observer) == TR_OK);
     }},
    {"fork_gives_the_child_its_own_pool",
     [] {
         meet(cores);
         const pid_t pid = fork();
         meet(cores);
         check_child(pid);
     }},
    {"fork_during_a_launch_ends_it_in_the_child",
     [] {
         std::atomic<bool> forked{false};
         pid_t pid = -1;
         Observer observer;
         observer.interrupt = [&] {
             if (!forked) pid = fork();
             return forked = true, false;
         };
         Kernel kernel{
             [&](int64_t, int64_t, tr_worker* worker) { return wait_for(worker, [&] { return forked.load(); }); }};
         CHECK(kernel.run(cores, &observer) == (pid == 0 ? TR_INTERRUPTED : TR_OK));
         meet(cores);
         check_child(pid);
     }},
    {"helpers_follow_the_callers_rounding",
     [] {
         for (int mode : {FE_UPWARD, FE_TOWARDZERO, FE_TONEAREST}) {
             std::fesetround(mode);
             meet(cores, [&] {
                 volatile float one = 1, tiny = 1e-10f;
                 CHECK((one + tiny > 1) == (mode == FE_UPWARD) && (one - tiny < 1) == (mode == FE_TOWARDZERO));
             });
         }
     }},
    {"helpers_have_large_stacks",
     [] {
         meet(cores, [] {
             volatile char locals[6 << 20];
             for (size_t i = sizeof locals; i > 0; i -= 4096) locals[i - 1] = 1;
             CHECK(locals[4095] == 1);
         });
     }},
};

int main(int count, char** arguments) {
    const std::string command = arguments[1];
    if (command == "quota" && count == 4) {
        std::printf("%g\n", treadle::cgroup_quota(arguments[2], arguments[3]));
    } else {
        checks.at(command)();
    }
}
