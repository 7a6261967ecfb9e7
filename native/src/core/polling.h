// Waiting by asking. Unlike the driver's own waits, it can give up in time to let the caller see a signal.
#pragma once

#include <chrono>
#include <thread>

#include "core/device.h"

namespace treadle {

template <class Predicate>
bool poll_until(Deadline deadline, Predicate is_done) {
    using namespace std::chrono;
    // A sleep lasts about 100 microseconds, which only a long wait can hide.
    const Deadline end_of_spin = steady_clock::now() + 2ms;
    while (!is_done()) {
        const Deadline now = steady_clock::now();
        if (now >= deadline) return false;
        now < end_of_spin ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    }
    return true;
}

}  // namespace treadle
