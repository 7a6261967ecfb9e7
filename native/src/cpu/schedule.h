// The cost model: how many workers a launch gets, and in what chunks they take its threads. Times are in nanoseconds.
#pragma once

#include <cstdint>

#include "treadle.h"

namespace treadle {

// The work that pays for one more worker.
constexpr double worthwhile_work = 5'000;

int64_t thread_total(const tr_grid& grid);

struct Schedule {
    int workers;
    int64_t grain;  // chunks and parts begin at multiples of it
    int64_t chunk;
    bool copies_sums;  // each helper adds to copies of its own
    bool on_trial;     // sharing may or may not pay for its atomics, so `remember` should time it
};

// The expected work of one thread. Infinite for loops that have never been timed.
double expected_work(const tr_launch& launch);

// For `threads` of the launch's threads, of `work` each.
Schedule choose_schedule(const tr_launch& launch, int64_t threads, double work);

// Records what one thread of the launch took: summed over the workers, and on the clock.
void remember(const tr_launch& launch, const Schedule& schedule, double work, double delay);

}  // namespace treadle
