// What every call goes through, and the controls that tests use.
#include <pthread.h>
#include <unistd.h>

#include "model.h"

namespace {

struct Failure {
    string name;
    CUresult status;
    int skip, times;
};

struct Controls {
    string log, violations, reply;
    std::vector<Failure> failures;
    pid_t owner = 0;
    std::map<string, int64_t> settings = {
        {"devices", 2},     {"arch", 0},           {"driver_version", 13000},          {"memory_pools", 1},
        {"peer_access", 1}, {"max_threads", 1024}, {"memory_limit", int64_t{1} << 30},
    };
}& controls = *new Controls;

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { model.mutex.lock(); }, [] { model.mutex.unlock(); }, [] { model.mutex.unlock(); });

void inject_failure(const string& name) {
    for (Failure& failure : controls.failures) {
        if (failure.name != name || failure.times == 0 || failure.skip-- > 0) continue;
        --failure.times;
        throw Refusal{failure.status};
    }
}

const char* take(string& text) {
    Lock lock(model.mutex);
    controls.reply.swap(text);
    text.clear();
    return controls.reply.c_str();
}

}  // namespace

void violation(const string& what) { controls.violations += what + "\n"; }

int64_t setting(const string& name) { return controls.settings.at(name); }

CUresult call(const char* symbol, const std::function<void()>& body) {
    const string name(symbol, strcspn(symbol, "_"));
    Lock lock(model.mutex);
    controls.log += name + "\n";
    try {
        if (name == "cuInit" && !controls.owner) controls.owner = getpid();
        require(!controls.owner || controls.owner == getpid(), CUDA_ERROR_NOT_INITIALIZED, "called after a fork");
        require(model.initialised || name == "cuInit" || name == "cuDriverGetVersion", CUDA_ERROR_NOT_INITIALIZED,
                "called before cuInit");
        inject_failure(name);
        body();
        return CUDA_SUCCESS;
    } catch (const Refusal& refusal) {
        if (!refusal.reason.empty()) violation(name + ": " + refusal.reason);
        return refusal.status;
    }
}

EXPORT const char* double_take_calls() { return take(controls.log); }

EXPORT const char* double_take_violations() { return take(controls.violations); }

EXPORT void double_fail(const char* name, CUresult status, int skip, int times) {
    Lock lock(model.mutex);
    controls.failures.push_back({name, status, skip, times});
}

// Returns the old value, or -1 for an unknown name.
EXPORT int64_t double_set(const char* name, int64_t value) {
    Lock lock(model.mutex);
    auto found = controls.settings.find(name);
    return found == controls.settings.end() ? -1 : std::exchange(found->second, value);
}

EXPORT void double_break_context(int ordinal, CUresult status) {
    Lock lock(model.mutex);
    model.contexts.at(ordinal).error = status;
}

// Unlike a real driver, the double can recover from a sticky error.
EXPORT void double_recover() {
    Lock lock(model.mutex);
    controls.failures.clear();
    finish(unfinished());
    for (auto& [ordinal, context] : model.contexts) context.error = CUDA_SUCCESS;
}

EXPORT const char* double_counts() {
    Lock lock(model.mutex);
    std::map<string, int64_t> counts = model.counts;
    counts["streams"] = model.streams.live.size();
    counts["events"] = model.events.live.size();
    counts["modules"] = model.modules.live.size();
    counts["graphs"] = model.graphs.live.size();
    counts["executables"] = model.executables.live.size();
    counts["captures"] = model.captures.size();
    counts["context_depth"] = this_thread.depth;
    counts["pending"] = 0;
    for (const Work& work : unfinished()) counts["pending"] += work->action != nullptr;
    controls.reply.clear();
    for (auto& [name, count] : counts) controls.reply += name + " " + std::to_string(count) + "\n";
    return controls.reply.c_str();
}

// Reads device memory as it is now, without running anything.
EXPORT bool double_peek(void* target, uint64_t address, size_t count) {
    Lock lock(model.mutex);
    auto allocation = allocation_at(address);
    if (!allocation || !allocation->bytes || !allocation->holds(address, count)) return false;
    memcpy(target, allocation->bytes.get() + (address - allocation->address), count);
    return true;
}
