// Runs work as late as the rules allow, and of the work that is free to run, the newest first.
#include <cstdio>

#include "model.h"

namespace {

// A poll with nothing submitted since the last one means that the host is waiting, so a few of those are enough.
constexpr int polls_before_progress = 1000, idle_poll_weight = 250;
constexpr auto poll_patience = std::chrono::milliseconds(5);
constexpr auto deadlock_patience = std::chrono::seconds(120);

struct Engine {
    std::map<uint64_t, Work> pending, runnable;
    std::condition_variable_any has_work, progressed;
    std::once_flag started;
}& engine = *new Engine;

void run(Operation& operation) {
    CUcontext context = operation.context;
    try {
        if (operation.action && context->error == CUDA_SUCCESS) operation.action(operation);
    } catch (const Refusal& refusal) {
        violation(operation.name + ": " + refusal.reason);
        context->error = refusal.status;
    }
    operation.done = true;
    operation.finished_at = std::chrono::steady_clock::now();
    operation.lane->finished = operation.serial;
    engine.pending.erase(operation.serial);
    for (const Work& later : operation.later) {
        if (--later->unmet == 0 && later->wanted) engine.runnable[later->serial] = later;
    }
    operation.action = nullptr;
    operation.earlier.clear();
    operation.later.clear();
    operation.follows.clear();
}

void serve() {
    Lock lock(model.mutex);
    for (;;) {
        engine.has_work.wait(lock, [] { return !engine.runnable.empty(); });
        Work work = engine.runnable.extract(std::prev(engine.runnable.end())).mapped();
        run(*work);
        engine.progressed.notify_all();
    }
}

void want(std::vector<Work> stack) {
    std::call_once(engine.started, [] { std::thread(serve).detach(); });
    while (!stack.empty()) {
        Work work = std::move(stack.back());
        stack.pop_back();
        if (!work || std::exchange(work->wanted, true)) continue;
        if (work->unmet == 0) engine.runnable[work->serial] = work;
        stack.insert(stack.end(), work->earlier.begin(), work->earlier.end());
    }
    engine.has_work.notify_one();
}

}  // namespace

Work submit(string name, CUcontext context, shared_ptr<Lane> lane, const std::vector<Work>& earlier, Action action) {
    Work work = std::make_shared<Operation>();
    work->name = std::move(name);
    work->context = context;
    work->lane = lane;
    work->action = std::move(action);
    work->serial = ++model.time;
    for (const Work& other : earlier) {
        if (!other || other->done) continue;
        work->earlier.push_back(other);
        other->later.push_back(work);
        ++work->unmet;
        for (auto& [other_lane, serial] : other->follows) {
            if (serial > other_lane->finished) work->follows[other_lane] = std::max(work->follows[other_lane], serial);
        }
    }
    work->follows[lane] = work->serial;
    return engine.pending[work->serial] = work;
}

void finish(const std::vector<Work>& work) {
    if (work.empty()) return;
    want(work);
    for (const Work& one : work) {
        if (!one || engine.progressed.wait_for(model.mutex, deadlock_patience, [&] { return one->done; })) continue;
        fprintf(stderr, "The CUDA double gave up waiting for: %s\n", one->name.c_str());
        abort();
    }
}

bool poll(const Work& work) {
    if (!work || work->done) return true;
    work->polls += std::exchange(work->polled_at, model.time) == model.time ? idle_poll_weight : 1;
    if (work->polls < polls_before_progress) return false;
    want({work});
    return engine.progressed.wait_for(model.mutex, poll_patience, [&] { return work->done; });
}

std::vector<Work> unfinished(CUcontext context) {
    std::vector<Work> found;
    for (auto& [serial, work] : engine.pending) {
        if (!context || work->context == context) found.push_back(work);
    }
    return found;
}

void unlocked(const std::function<void()>& body) {
    model.mutex.unlock();
    body();
    model.mutex.lock();
}
