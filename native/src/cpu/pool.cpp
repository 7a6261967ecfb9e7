#include "cpu/pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "treadle.h"

namespace treadle {
namespace {

using namespace std::chrono_literals;

// Long enough to span the Python between two launches, since waking a sleeper takes tens of microseconds.
constexpr auto spin_time = 200us;
// Yielding now and then keeps a spinner from starving the thread that it waits for.
constexpr auto yield_interval = 25us;
constexpr size_t stack_bytes = size_t{8} << 20;

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

bool start_detached_thread(void* (*main)(void*), void* argument) {
    // Signals are for the program's own threads, except those that report a crash.
    sigset_t blocked, saved;
    sigfillset(&blocked);
    for (int crash : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, crash);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_sigmask(SIG_SETMASK, &blocked, &saved);
    pthread_t thread;
    const bool started = pthread_create(&thread, &attributes, main, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
    pthread_attr_destroy(&attributes);
    return started;
}

// One thread of the pool. It moves itself from offered to working to done; its crew makes every other move.
class alignas(128) Helper {
public:
    bool try_hire(Crew& crew, int seat) {
        if (!move(State::idle, State::reserved)) return false;
        started_ = started_ || start_detached_thread(main, this);
        crew_ = &crew;
        seat_ = seat;
        announce(started_ ? State::offered : State::idle);
        return started_;
    }

    bool try_dismiss(Clock::time_point deadline) {
        if (move(State::offered, State::idle)) return true;
        while (!spin_until(State::done)) {
            if (Clock::now() >= deadline) return false;
            sleep_unless(State::done, deadline);
        }
        state_ = State::idle;
        return true;
    }

private:
    enum class State { idle, reserved, offered, working, done };

    static void* main(void* self) {
#ifdef __linux__
        pthread_setname_np(pthread_self(), "treadle");
#endif
        for (;;) static_cast<Helper*>(self)->serve();
    }

    void serve() {
        while (!spin_until(State::offered)) sleep_unless(State::offered, Clock::now() + 24h);
        if (!move(State::offered, State::working)) return;
        std::fesetenv(&crew_->floating_point_mode_);
        crew_->job_.help(seat_);
        announce(State::done);
    }

    bool move(State from, State to) { return state_.compare_exchange_strong(from, to); }

    void announce(State state) {
        state_ = state;
        if (sleepers_ == 0) return;
        mutex_.lock();  // a sleeper that missed the new state is in `wait_until` once we get this
        mutex_.unlock();
        changed_.notify_all();
    }

    bool spin_until(State wanted) const {
        if (state_ == wanted) return true;
        for (auto spun = 0us; spun < spin_time; spun += yield_interval) {
            for (const auto end = Clock::now() + yield_interval; Clock::now() < end; relax()) {
                if (state_ == wanted) return true;
            }
            std::this_thread::yield();
        }
        return state_ == wanted;
    }

    // Returns at any announcement, so that a helper whose offer was withdrawn is spinning when the next one comes.
    void sleep_unless(State wanted, Clock::time_point deadline) {
        std::unique_lock lock{mutex_};
        ++sleepers_;
        if (state_ != wanted) changed_.wait_until(lock, deadline);
        --sleepers_;
    }

    std::atomic<State> state_{State::idle};
    std::atomic<int> sleepers_{0};
    bool started_ = false;
    int seat_ = 0;
    Crew* crew_ = nullptr;
    std::mutex mutex_;
    std::condition_variable changed_;
};

// Never destroyed, so that exit has nothing to wait for. A forked child leaves its parent's behind and makes its own.
class Pool {
public:
    // Null if memory has run out.
    static Pool* get() {
        Pool* pool = current.load(std::memory_order_acquire);
        if (pool) return pool;
        try {
            auto made = std::make_unique<Pool>();
            return current.compare_exchange_strong(pool, made.get()) ? made.release() : pool;
        } catch (const std::bad_alloc&) {
            return nullptr;
        }
    }

    static inline std::atomic<Pool*> current{nullptr};

    const int size = std::min<int>(tr_core_count(), max_threads) - 1;
    const std::unique_ptr<Helper[]> helpers{new Helper[size]};
};

namespace {

[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { Pool::current = nullptr; });

std::atomic<int32_t> thread_limit{0};

}  // namespace

Crew::Crew(Job& job) : job_(job), pool_(Pool::get()) { std::fegetenv(&floating_point_mode_); }

void Crew::hire(int count) {
    for (int i = 0; pool_ && i < pool_->size && size_ < count; ++i) {
        if (pool_->helpers[i].try_hire(*this, size_ + 1)) helpers_[size_++] = &pool_->helpers[i];
    }
}

bool Crew::dismiss(Clock::time_point deadline) {
    if (lost()) return true;
    while (size_ > 0 && helpers_[size_ - 1]->try_dismiss(deadline)) --size_;
    return size_ == 0;
}

bool Crew::lost() const { return pool_ && pool_ != Pool::current.load(std::memory_order_relaxed); }

}  // namespace treadle

void tr_set_thread_limit(int32_t limit) { treadle::thread_limit = limit; }

int32_t tr_thread_count(void) {
    const treadle::Pool* pool = treadle::Pool::get();
    const int32_t available = pool ? pool->size + 1 : 1, limit = treadle::thread_limit;
    return limit > 0 ? std::min(limit, available) : available;
}
