// State that all devices share: the lock, the error message, and actions that wait for queued work.
#include <pthread.h>

#include <algorithm>
#include <cstdio>
#include <list>

#include "core/device.h"

namespace treadle {
namespace {

struct Waiter {
    std::shared_ptr<Event> event;
    std::function<void()> action;
};

// The waiters of one stream, whose events complete in order.
struct Line {
    std::shared_ptr<Stream> stream;
    std::deque<Waiter> waiters;
};

struct State {
    std::recursive_mutex mutex;
    std::list<Line> lines;
    std::vector<std::function<bool()>> attempts;
    std::vector<void*> released;
    std::mutex* inner = nullptr;
    void (*in_child)() = nullptr;
};

State& state = *new State;
std::atomic<bool> has_pending{false};
thread_local char error_message[2048];

void before_fork() {
    state.mutex.lock();
    if (state.inner) state.inner->lock();
}

void after_fork_in_parent() {
    if (state.inner) state.inner->unlock();
    state.mutex.unlock();
}

void after_fork_in_child() {
    new (&state.mutex) std::recursive_mutex;  // its owner's thread ID has changed, so it cannot be unlocked
    if (!state.inner) return;
    state.in_child();
    state.inner->unlock();
}

[[maybe_unused]] const int fork_handler = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

// If the device cannot say, a leak is safer than a guess. The next wait reports why.
bool has_happened(Event& event) {
    try {
        return event.is_complete();
    } catch (const Error&) {
        return false;
    }
}

}  // namespace

StateLock::StateLock() { state.mutex.lock(); }
StateLock::~StateLock() { state.mutex.unlock(); }

void StateLock::guard_fork(std::mutex& inner, void (*in_child)()) {
    const StateLock lock;
    state.inner = &inner;
    state.in_child = in_child;
}

void set_error_message(const char* message) noexcept {
    std::snprintf(error_message, sizeof error_message, "%s", message);
}

void after(Stream& stream, std::function<void()> action) {
    std::shared_ptr<Event> event = stream.device.create_event(false);
    stream.record(*event, false);
    auto line =
        std::find_if(state.lines.begin(), state.lines.end(), [&](auto& l) { return l.stream.get() == &stream; });
    if (line == state.lines.end()) line = state.lines.insert(line, {stream.shared_from_this(), {}});
    line->waiters.push_back({std::move(event), std::move(action)});
    has_pending = true;
}

void retry_until_done(std::function<bool()> attempt) {
    if (attempt()) return;
    state.attempts.push_back(std::move(attempt));
    has_pending = true;
}

void let_go(void* owner) {
    state.released.push_back(owner);
    has_pending = true;
}

void catch_up() {
    for (auto line = state.lines.begin(); line != state.lines.end();) {
        while (!line->waiters.empty() && has_happened(*line->waiters.front().event)) {
            const Waiter waiter = std::move(line->waiters.front());
            line->waiters.pop_front();
            waiter.action();
        }
        line = line->waiters.empty() ? state.lines.erase(line) : std::next(line);
    }
    if (open_captures > 0) return;  // which is what most attempts wait for
    std::vector<std::function<bool()>> attempts;
    attempts.swap(state.attempts);
    for (auto& attempt : attempts) retry_until_done(std::move(attempt));
}

}  // namespace treadle

const char* tr_error_message(void) { return treadle::error_message; }

size_t tr_collect(void** owners, size_t capacity) {
    using namespace treadle;
    if (!has_pending.load(std::memory_order_relaxed)) return 0;
    const StateLock lock;
    guarded(catch_up);
    const size_t count = std::min(capacity, state.released.size());
    std::copy_n(state.released.end() - count, count, owners);
    state.released.resize(state.released.size() - count);
    has_pending = !state.lines.empty() || !state.attempts.empty() || !state.released.empty();
    return count;
}
