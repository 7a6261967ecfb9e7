#include "cpu/queue.h"

#include <algorithm>
#include <utility>

#include "cpu/pool.h"

namespace treadle {

// What all queues share. It is never destroyed, since their threads may outlive `main`.
struct Queues {
    std::mutex mutex;
    std::condition_variable progress;
    std::vector<Queue*> all;
    Inbox inbox{mutex};
    const char* failure = nullptr;

    static void reset_in_child();
};

namespace {

constexpr std::chrono::milliseconds idle_time{250};

Queues& queues = *new Queues;

}  // namespace

// The threads are gone, but the condition variables may think that they still wait.
void Queues::reset_in_child() {
    new (&queues.progress) std::condition_variable;
    queues.inbox.forget();
    queues.failure = nullptr;
    for (Queue* queue : queues.all) {
        if (!queue->has_reached(queue->pushed_)) {
            queues.failure = "work that was on a CPU stream when the process forked ran only in the parent";
        }
        new (&queue->has_work_) std::condition_variable;
        // Destroying a task or a queue can take the mutex, which is held, so they are leaked.
        new (&queue->tasks_) std::deque<Task>;
        new (&queue->served_) std::shared_ptr<Queue>;
        queue->done_ = queue->pushed_.load();
    }
}

Queue::Queue() : Runner(queues.inbox) {
    const std::lock_guard lock{queues.mutex};
    queues.all.push_back(this);
}

Queue::~Queue() {
    const std::lock_guard lock{queues.mutex};
    queues.all.erase(std::find(queues.all.begin(), queues.all.end(), this));
}

void Queue::push(Task task) {
    {
        const std::lock_guard lock{queues.mutex};
        if (!served_) {
            if (!start_detached_thread(main, this)) throw Error("cannot start a thread for a CPU stream");
            served_ = shared_from_this();
        }
        tasks_.push_back(std::move(task));
        ++pushed_;
    }
    has_work_.notify_one();
}

void Queue::push_wait(std::shared_ptr<Queue> other, Ticket ticket) {
    if (other.get() == this || other->has_reached(ticket)) return;
    push([other = std::move(other), ticket](Runner&) {
        while (!other->wait(ticket, Deadline::clock::now() + std::chrono::hours{24})) {
        }
        return TR_OK;
    });
}

bool Queue::wait(Ticket ticket, Deadline deadline) {
    std::unique_lock lock{queues.mutex};
    return queues.progress.wait_until(lock, deadline, [&] {
        if (has_reached(ticket)) return true;
        first_awaited_ = std::min(first_awaited_, ticket);
        return false;
    });
}

void* Queue::main(void* self) {
    static_cast<Queue*>(self)->serve();
    return nullptr;
}

void Queue::serve() {
    std::shared_ptr<Queue> last_reference;  // must go after the lock
    std::unique_lock lock{queues.mutex};
    while (has_work_.wait_for(lock, idle_time, [&] { return !tasks_.empty(); })) {
        Task task = std::move(tasks_.front());
        tasks_.pop_front();
        lock.unlock();
        const tr_status status = should_stop() ? TR_INTERRUPTED : guarded([&] { return task(*this); });
        task = nullptr;
        lock.lock();
        if (status == TR_OUT_OF_MEMORY) queues.failure = "work on a CPU stream ran out of memory";
        ++done_;
        // Waking a waiter after every small task would cost more than the tasks.
        if (done_ < first_awaited_ && !tasks_.empty()) continue;
        first_awaited_ = no_ticket;
        queues.progress.notify_all();
    }
    last_reference = std::move(served_);
}

bool Queue::wait_for_all(Deadline deadline) {
    std::unique_lock lock{queues.mutex};
    return queues.progress.wait_until(lock, deadline, [] {
        return std::all_of(queues.all.begin(), queues.all.end(), [](Queue* q) { return q->has_reached(q->pushed_); });
    });
}

void Queue::cancel_all() {
    const std::lock_guard lock{queues.mutex};
    for (Queue* queue : queues.all) queue->cancelled_ = queue->pushed_.load();
}

Inbox& Queue::shared_inbox() { return queues.inbox; }

std::mutex& Queue::mutex() { return queues.mutex; }

void Queue::guard_fork() { StateLock::guard_fork(queues.mutex, Queues::reset_in_child); }

void Queue::raise_failure() {
    const std::lock_guard lock{queues.mutex};
    if (queues.failure) throw Error(std::exchange(queues.failure, nullptr));
}

}  // namespace treadle
