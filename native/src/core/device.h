// What the CPU and CUDA each implement: a device, and its streams, events and graphs.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/error.h"
#include "treadle.h"

namespace treadle {

using Deadline = std::chrono::steady_clock::time_point;
using Stream = tr_stream;
using Event = tr_event;
using Graph = tr_graph;

// Guards the bookkeeping of all devices. It is not held while waiting, nor while submitting work, which can wait too.
class StateLock {
public:
    StateLock();
    StateLock(const StateLock&) = delete;
    ~StateLock();

    // Makes `fork` take `inner` after this lock, and call `in_child` while it holds both.
    static void guard_fork(std::mutex& inner, void (*in_child)());
};

template <class Function>
tr_status locked(Function function) noexcept {
    const StateLock lock;
    return guarded(function);
}

// Devices are never destroyed, so that exit has nothing to wait for.
class Device {
public:
    explicit Device(int32_t ordinal) : ordinal(ordinal) {}

    // These need the state lock.
    virtual std::shared_ptr<Stream> default_stream() = 0;
    virtual std::shared_ptr<Stream> create_stream(int32_t priority) = 0;
    // `handle` is the driver's event to borrow, or null.
    virtual std::shared_ptr<Event> create_event(bool timed, void* handle = nullptr) = 0;
    virtual void take_reports(bool with_fault, struct Mail& mail) = 0;

    // These must be called without it.
    virtual bool wait(Deadline deadline) = 0;
    virtual bool cancel(Deadline deadline) = 0;
    virtual tr_handle_entry* handle_table() = 0;
    virtual void write_now(void* target, const void* source, size_t bytes) = 0;

    std::string alias() const { return ordinal == TR_CPU ? "cpu" : "cuda:" + std::to_string(ordinal); }

    const int32_t ordinal;

protected:
    ~Device() = default;
};

Device& cpu_device();
Device& cuda_device(int32_t ordinal);

// Reports on their way to the caller, in the words of `tr_device_log`.
struct Mail {
    std::vector<uint64_t> prints, fault;
    std::vector<char> arguments;
    uint64_t dropped_prints = 0;
};

// An object that the C API hands out as a plain pointer. Queued work may share it for longer.
template <class Self>
class Exported : public std::enable_shared_from_this<Self> {
public:
    Self* export_pointer() {
        ++exports_;
        self_ = this->shared_from_this();
        return self_.get();
    }

    // May destroy the object.
    void release_pointer() {
        if (--exports_ == 0) std::shared_ptr<Self>{}.swap(self_);
    }

    bool is_exported() const { return exports_ > 0; }

private:
    int exports_ = 0;
    std::shared_ptr<Self> self_;
};

// ---- Work that has to wait. All of it needs the state lock. ----

// Calls `action` from a later `catch_up`, once the work now on `stream` is done.
void after(Stream& stream, std::function<void()> action);
// Calls `attempt` now, and from each `catch_up` until it returns true. It must not throw.
void retry_until_done(std::function<bool()> attempt);
// Offers an owner to `tr_collect`.
void let_go(void* owner);
void catch_up();

// Nothing would keep the memory of such work alive for as long as that library's graph.
inline constexpr const char* foreign_capture_refusal =
    "this work would be recorded into a CUDA capture that Treadle is not taking part in. Inside the other library's "
    "capture, put it within `with ScopedStream(stream_from_torch()):` (or another wrapper of the captured stream) and "
    "between `capture_begin(external=True)` and `capture_end()`, and keep the Graph for as long as that library's";

// Our captures that have begun and not ended.
inline std::atomic<int> open_captures{0};

}  // namespace treadle

// A graph is being captured for as long as it has an origin.
struct tr_graph : treadle::Exported<tr_graph> {
    explicit tr_graph(treadle::Device& device) : device(device) {}
    virtual ~tr_graph() = default;

    treadle::Device& device;
    std::shared_ptr<tr_stream> origin;
    std::vector<std::shared_ptr<tr_stream>> branches;  // joined the capture by waiting for one of its events
    void* owner = nullptr;
    bool is_external = false;
    bool uses_handles = false;
};

struct tr_event : treadle::Exported<tr_event> {
    tr_event(treadle::Device& device, bool is_timed) : device(device), is_timed(is_timed) {}
    virtual ~tr_event() = default;

    virtual void* handle() const { return nullptr; }
    virtual bool is_complete() = 0;
    virtual double milliseconds_since(tr_event& start) = 0;

    treadle::Device& device;
    const bool is_timed;
    bool is_recorded = false;
    bool is_captured = false;  // its last record is a point in `capture`, and will never happen
    std::weak_ptr<tr_graph> capture;
};

// Only `wait` and `launch` are called without the state lock.
struct tr_stream : treadle::Exported<tr_stream> {
    explicit tr_stream(treadle::Device& device) : device(device) {}
    virtual ~tr_stream() = default;

    virtual void* handle() const { return nullptr; }
    virtual bool is_blocking() const { return false; }
    virtual int32_t priority() = 0;
    virtual bool wait(treadle::Deadline deadline) = 0;

    virtual void record(tr_event& event, bool external) = 0;
    // False if the host has to wait instead.
    virtual bool wait_for(tr_event& event, bool external) = 0;

    virtual std::shared_ptr<tr_graph> begin_capture(bool external) = 0;
    virtual void end_capture(tr_graph& graph) = 0;
    virtual tr_status launch(tr_graph& graph, tr_observer* observer) = 0;

    // Our capture that this stream is part of, or null.
    std::shared_ptr<tr_graph> capture() const {
        const auto graph = treadle::open_captures > 0 ? last_capture().lock() : nullptr;
        return graph && graph->origin ? graph : nullptr;
    }
    virtual std::weak_ptr<tr_graph>& last_capture() const { return last_capture_; }
    // Also true for another library's capture.
    virtual bool is_capturing() { return capture() != nullptr; }

    treadle::Device& device;

private:
    mutable std::weak_ptr<tr_graph> last_capture_;
};
