#include "cpu/schedule.h"

#include <algorithm>
#include <cmath>

#include "cpu/sums.h"

namespace treadle {
namespace {

// Long enough to hide the cost of claiming a chunk, and short enough that workers finish together.
constexpr double chunk_work = 50'000;
// With loops, all of the work can lie in a few threads. Claiming a chunk still costs only about 1% of this.
constexpr double uneven_chunk_work = 5'000;
// Cutting at multiples of 64 threads gives even a one-byte output whole cache lines.
constexpr int64_t preferred_grain = 64;
// Loops make threads uneven, which only finer chunks can balance.
constexpr int64_t chunks_per_worker = 4, chunks_per_worker_with_loops = 32;
// Sharing a light launch wastes microseconds, but not sharing a heavy one wastes cores: so forget heavy ones slowly.
constexpr double work_decay = 0.75;
// The loser of a trial looks a little better at each launch, so that one unlucky timing does not stand for ever.
constexpr double loser_decay = 0.99;

// Merging one worker's copy of an array into the real one, for each byte, and the most memory that copies may take.
constexpr double merge_cost = 0.1;
constexpr size_t most_copied_bytes = 256 << 20;

// Concurrent launches share a history. Losing an update is harmless, but tearing one is not.
double load(const double& field) {
    double value;
    __atomic_load(&field, &value, __ATOMIC_RELAXED);
    return value;
}

void store(double& field, double value) { __atomic_store(&field, &value, __ATOMIC_RELAXED); }

double least_work(const tr_variant& variant) { return std::max(variant.cost, 0.01); }

// Tries sharing first, then working alone, and from then on picks the faster.
bool alone_wins_trial(const tr_history* history) {
    return history && load(history->alone_delay) < load(history->shared_delay);
}

// How many of `most` workers to use with copies of the summed arrays, or 0 if real atomics or one worker would win.
int workers_with_copies(const tr_launch& launch, double total_work, int most) {
    const size_t bytes = summed_bytes(launch);
    if (bytes == 0) return 0;
    const double merge = merge_cost * bytes, room = 1 + most_copied_bytes / bytes;
    const int workers = static_cast<int>(std::min({std::sqrt(total_work / merge) + 0.5, room, double(most)}));
    if (workers < 2) return 0;
    const double with_atomics = (1 + launch.variant->atomic_cost / least_work(*launch.variant)) / most;
    return 1.0 / workers + (workers - 1) * merge / total_work < std::min(with_atomics, 1.0) ? workers : 0;
}

}  // namespace

int64_t thread_total(const tr_grid& grid) { return grid.extent[0] * grid.extent[1] * grid.extent[2] * grid.extent[3]; }

double expected_work(const tr_launch& launch) {
    if (!launch.variant->has_loops) return least_work(*launch.variant);
    const double measured = launch.history ? load(launch.history->work) : 0;
    return measured > 0 ? measured : INFINITY;
}

Schedule choose_schedule(const tr_launch& launch, int64_t threads, double work) {
    const tr_variant& variant = *launch.variant;
    const int64_t lanes = std::max(variant.lanes, 1), gangs = (threads + lanes - 1) / lanes;
    const double useful = std::min<double>(threads * work / worthwhile_work, gangs);

    Schedule schedule{};
    schedule.workers = useful < 2 ? 1 : static_cast<int>(std::min<double>(useful, tr_thread_count()));
    if (const int workers = workers_with_copies(launch, threads * work, schedule.workers)) {
        schedule.workers = workers;
        schedule.copies_sums = true;
    } else if (schedule.workers > 1 && variant.atomic_cost > 0 &&
               variant.atomic_cost >= variant.cost * (schedule.workers - 1)) {
        // With loops neither cost is known, since the atomics may be inside them or after them.
        schedule.on_trial = variant.has_loops;
        if (!schedule.on_trial || alone_wins_trial(launch.history)) schedule.workers = 1;
    }

    const int64_t chunks = schedule.workers * (variant.has_loops ? chunks_per_worker_with_loops : chunks_per_worker);
    const int64_t longest = schedule.workers > 1 ? threads / chunks : threads;
    const double budget = variant.has_loops && schedule.workers > 1 ? uneven_chunk_work : chunk_work;
    const double timely = budget / (std::isinf(work) ? least_work(variant) : work);
    schedule.grain = longest >= preferred_grain ? std::max(preferred_grain, lanes) : lanes;
    schedule.chunk = static_cast<int64_t>(std::min<double>(longest, timely));
    schedule.chunk = std::max<int64_t>(1, (schedule.chunk + schedule.grain - 1) / schedule.grain) * schedule.grain;
    return schedule;
}

void remember(const tr_launch& launch, const Schedule& schedule, double work, double delay) {
    if (!launch.history) return;
    tr_history& history = *launch.history;
    store(history.work, std::max({work, load(history.work) * work_decay, 0.01}));
    if (!schedule.on_trial) return;
    double& loser = schedule.workers > 1 ? history.alone_delay : history.shared_delay;
    store(schedule.workers > 1 ? history.shared_delay : history.alone_delay, delay);
    store(loser, load(loser) * loser_decay);
}

}  // namespace treadle

int32_t tr_is_brief(const tr_launch* launch) {
    using namespace treadle;
    return !launch->variant->has_loops && thread_total(launch->grid) * expected_work(*launch) < 2 * worthwhile_work;
}
