// Native loops on the thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "cpu/pool.h"
#include "treadle.h"

namespace treadle {

// Calls `body(begin, end)` for each run of `grain` indices below `count`. It may nest, but must not throw.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
    if (count <= grain) return body(int64_t{0}, count);

    struct Loop final : Job {
        Loop(int64_t count, int64_t grain, const Body& body) : count(count), grain(grain), body(body) {}

        void help(int) noexcept override {
            for (int64_t begin; (begin = next.fetch_add(grain)) < count;) body(begin, std::min(begin + grain, count));
        }

        const int64_t count, grain;
        const Body& body;
        std::atomic<int64_t> next{0};
    } loop{count, grain, body};

    Crew crew{loop};
    crew.hire(static_cast<int>(std::min<int64_t>(tr_thread_count() - 1, (count - 1) / grain)));
    loop.help(0);
    while (!crew.dismiss(Clock::now() + std::chrono::seconds{1})) continue;
}

}  // namespace treadle
