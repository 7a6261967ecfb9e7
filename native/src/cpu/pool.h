// The persistent threads that help with launches.
//
// There is no queue and no lock: a launch hires whichever helpers are idle, and works itself too. So launches from many
// threads, or one nested inside another's signal check, never wait for each other.
#pragma once

#include <cfenv>
#include <chrono>

namespace treadle {

using Clock = std::chrono::steady_clock;

constexpr int max_threads = 512;

// With a stack that fits any kernel, and deaf to signals. False if the system refuses.
bool start_detached_thread(void* (*main)(void*), void* argument);

class Helper;
class Pool;

class Job {
public:
    // Seats count from 1, in order of hiring, so a helper has the same one launch after launch. The caller has seat 0.
    virtual void help(int seat) noexcept = 0;

protected:
    ~Job() = default;
};

// The helpers hired for one job. `dismiss` must have returned true before the crew or the job is destroyed.
class Crew {
public:
    explicit Crew(Job& job);
    Crew(const Crew&) = delete;

    // Offers the job to idle helpers until the crew has `count` of them, or none is left.
    void hire(int count);

    // Withdraws the offers that were not taken up, and waits for the rest. False if some still work at `deadline`.
    bool dismiss(Clock::time_point deadline);

    // True in a child that was forked since the crew was made: its helpers do not exist there.
    bool lost() const;

private:
    friend class Helper;

    Job& job_;
    Pool* const pool_;
    std::fenv_t floating_point_mode_;
    int size_ = 0;
    Helper* helpers_[max_threads];
};

}  // namespace treadle
