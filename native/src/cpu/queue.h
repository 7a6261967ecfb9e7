// Tasks that run in order on a thread of their own. The thread exists only while there has been work of late.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>

#include "cpu/task.h"

namespace treadle {

class Queue final : public std::enable_shared_from_this<Queue>, Runner {
public:
    // Counts tasks: ticket n is reached when the first n are done.
    using Ticket = uint64_t;

    Queue();
    ~Queue();

    void push(Task task);
    // Makes later tasks wait for a ticket of another queue.
    void push_wait(std::shared_ptr<Queue> other, Ticket ticket);

    Ticket last_ticket() const { return pushed_; }
    bool has_reached(Ticket ticket) const { return done_ >= ticket; }
    bool wait(Ticket ticket, Deadline deadline);

    // These concern every queue.
    static bool wait_for_all(Deadline deadline);
    static void cancel_all();
    static Inbox& shared_inbox();
    // The mutex of every queue and inbox. After `guard_fork`, a fork leaves it unlocked and the queues usable.
    static std::mutex& mutex();
    static void guard_fork();
    // Throws, once, if work was lost to something other than a kernel's fault.
    static void raise_failure();

private:
    friend struct Queues;

    static constexpr Ticket no_ticket = UINT64_MAX;

    static void* main(void* self);
    void serve();
    bool should_stop() override { return done_ < cancelled_; }

    std::deque<Task> tasks_;
    std::atomic<Ticket> pushed_{0}, done_{0}, cancelled_{0};
    Ticket first_awaited_ = no_ticket;
    std::shared_ptr<Queue> served_;  // itself, while it has a thread
    std::condition_variable has_work_;
};

}  // namespace treadle
