// The CPU's streams, events and graphs.
#include "core/device.h"

#include <cstring>

#include "core/handles.h"
#include "cpu/queue.h"

namespace treadle {
namespace {

// What the graphs that this thread ran itself have reported.
Inbox& own_inbox() {
    static thread_local Inbox inbox{Queue::mutex()};
    return inbox;
}

struct CpuGraph final : Graph {
    using Graph::Graph;

    // Shared with the queues that replay it, and never changed after the capture.
    const std::shared_ptr<std::vector<Task>> tasks = std::make_shared<std::vector<Task>>();
};

struct CpuEvent final : Event {
    using Event::Event;

    bool is_complete() override { return !queue || queue->has_reached(ticket); }

    double milliseconds_since(Event& start) override {
        return std::chrono::duration<double, std::milli>(*time - *static_cast<CpuEvent&>(start).time).count();
    }

    std::shared_ptr<Queue> queue;
    Queue::Ticket ticket = 0;
    std::shared_ptr<Deadline> time;  // each record has its own
};

class CpuStream : public Stream {
public:
    using Stream::Stream;

    tr_status submit(Task task, bool uses_handles, tr_observer* observer = nullptr) {
        if (open_captures > 0) {
            const StateLock lock;
            if (const auto graph = capture()) {
                static_cast<CpuGraph&>(*graph).tasks->push_back(std::move(task));
                graph->uses_handles |= uses_handles;
                return TR_OK;
            }
        }
        if (uses_handles) {
            task = [lease = std::make_shared<HandleLease>(TR_CPU), inner = std::move(task)](Runner& runner) {
                return inner(runner);
            };
        }
        return execute(std::move(task), observer);
    }

    void record(Event& base, bool external) override {
        refuse_external(external);
        if (capture()) return;
        auto& event = static_cast<CpuEvent&>(base);
        if (event.is_timed) {
            event.time = std::make_shared<Deadline>(Deadline::clock::now());
            execute([time = event.time](Runner&) { return *time = Deadline::clock::now(), TR_OK; }, nullptr);
        }
        event.queue = queue_;
        event.ticket = queue_ ? queue_->last_ticket() : 0;
    }

    bool wait_for(Event& base, bool external) override {
        refuse_external(external);
        if (!queue_ || &base.device != &device) return false;
        if (const auto& event = static_cast<CpuEvent&>(base); event.queue) queue_->push_wait(event.queue, event.ticket);
        return true;
    }

    std::shared_ptr<Graph> begin_capture(bool external) override {
        if (external) throw Error("only a CUDA capture can be external");
        return std::make_shared<CpuGraph>(device);
    }

    void end_capture(Graph&) override {}

    tr_status launch(Graph& graph, tr_observer* observer) override {
        return submit([tasks = static_cast<CpuGraph&>(graph).tasks](Runner& runner) { return replay(*tasks, runner); },
                      graph.uses_handles, observer);
    }

protected:
    virtual tr_status execute(Task task, tr_observer* observer) = 0;

    std::shared_ptr<Queue> queue_;  // null for the default stream

private:
    static void refuse_external(bool external) {
        if (external) throw Error("only a CUDA graph can hold external events");
    }
};

class DefaultStream final : public CpuStream {
public:
    using CpuStream::CpuStream;

    int32_t priority() override { return 0; }
    bool wait(Deadline) override { return true; }

    // One thread's capture must not swallow the launches of another.
    std::weak_ptr<Graph>& last_capture() const override {
        static thread_local std::weak_ptr<Graph> graph;
        return graph;
    }

private:
    struct Caller final : Runner {
        explicit Caller(tr_observer* observer) : Runner(own_inbox()), observer(observer) {}
        bool should_stop() override { return observer && observer->interrupted && observer->interrupted(observer); }

        tr_observer* const observer;
    };

    tr_status execute(Task task, tr_observer* observer) override {
        Caller caller{observer};
        const tr_status status = task(caller);
        if (status == TR_OUT_OF_MEMORY) throw std::bad_alloc{};
        return status;
    }
};

class QueuedStream final : public CpuStream {
public:
    QueuedStream(Device& device, int32_t priority) : CpuStream(device), priority_(priority) {
        queue_ = std::make_shared<Queue>();
    }

    int32_t priority() override { return priority_; }
    bool wait(Deadline deadline) override { return queue_->wait(queue_->last_ticket(), deadline); }

private:
    tr_status execute(Task task, tr_observer*) override { return queue_->push(std::move(task)), TR_OK; }

    const int32_t priority_;
};

class CpuDevice final : public Device {
public:
    CpuDevice() : Device(TR_CPU) { Queue::guard_fork(); }

    std::shared_ptr<Stream> default_stream() override { return stream; }

    std::shared_ptr<Stream> create_stream(int32_t priority) override {
        return std::make_shared<QueuedStream>(*this, priority);
    }

    std::shared_ptr<Event> create_event(bool timed, void* handle) override {
        if (handle) throw Error("a CUDA event cannot belong to the CPU");
        return std::make_shared<CpuEvent>(*this, timed);
    }

    void take_reports(bool with_fault, Mail& mail) override {
        if (with_fault) Queue::raise_failure();
        own_inbox().take(with_fault, mail);
        Queue::shared_inbox().take(with_fault, mail);
    }

    bool wait(Deadline deadline) override { return Queue::wait_for_all(deadline); }

    bool cancel(Deadline deadline) override {
        Queue::cancel_all();
        return wait(deadline);
    }

    tr_handle_entry* handle_table() override { return host_handle_table(); }

    void write_now(void* target, const void* source, size_t bytes) override {
        std::atomic_thread_fence(std::memory_order_release);
        std::memcpy(target, source, bytes);
    }

    const std::shared_ptr<Stream> stream = std::make_shared<DefaultStream>(*this);
};

CpuDevice& the_cpu() {
    static CpuDevice& device = *new CpuDevice;
    return device;
}

template <class MakeTask>
tr_status enqueue(tr_stream* stream, MakeTask make_task, bool uses_handles = false) {
    return guarded([&] {
        if (stream->device.ordinal != TR_CPU) throw Error("CPU work cannot run on " + stream->device.alias());
        return static_cast<CpuStream*>(stream)->submit(make_task(), uses_handles);
    });
}

}  // namespace

Device& cpu_device() { return the_cpu(); }

}  // namespace treadle

using namespace treadle;

int32_t tr_stream_is_immediate(const tr_stream* stream) {
    return stream == the_cpu().stream.get() && !tr_capture_owner(stream);
}

tr_status tr_enqueue_launch(tr_stream* stream, const tr_launch* launch, size_t argument_bytes, uint64_t tag) {
    return enqueue(stream, [&] { return launch_task(*launch, argument_bytes, tag); }, launch->variant->uses_handles);
}

tr_status tr_enqueue_copy(tr_stream* stream, const tr_array* target, const tr_array* source, int32_t rank,
                          size_t element_size) {
    return enqueue(stream, [&] { return copy_task(*target, *source, rank, element_size); });
}

tr_status tr_enqueue_fill(tr_stream* stream, const tr_array* target, int32_t rank, const void* element,
                          size_t element_size) {
    return enqueue(stream, [&] { return fill_task(*target, rank, element, element_size); });
}
