// The calls on devices, streams, events and graphs that mean the same everywhere, and the rules of capture.
#include <algorithm>
#include <utility>

#include "core/device.h"
#include "core/polling.h"

using namespace treadle;

namespace {

Device& device_at(int32_t ordinal) { return ordinal == TR_CPU ? cpu_device() : cuda_device(ordinal); }

Deadline in(double seconds) {
    return Deadline::clock::now() +
           std::chrono::duration_cast<Deadline::duration>(std::chrono::duration<double>(seconds));
}

tr_status readiness(bool is_ready) { return is_ready ? TR_OK : TR_NOT_READY; }

void refuse_captured(const Event& event) {
    if (event.is_captured) {
        throw Error("the event was last recorded during a capture, where it only orders the streams of that capture");
    }
}

// Waiting for an event of a capture makes a stream part of it.
void join(Stream& stream, Event& event) {
    const std::shared_ptr<Graph> graph = event.capture.lock(), own = stream.capture();
    if (!graph || !graph->origin) refuse_captured(event);
    if (own && own != graph) throw Error("the stream and the event belong to different captures");
    if (&stream.device != &graph->device) {
        throw Error("a stream on " + stream.device.alias() + " cannot join a capture on " + graph->device.alias());
    }
    if (stream.handle()) stream.wait_for(event, false);  // the CPU replays in the order of issue, which is always right
    if (own) return;
    graph->branches.push_back(stream.shared_from_this());
    stream.last_capture() = graph;
}

}  // namespace

// ---- Devices ----

tr_status tr_device_wait(int32_t device, double seconds) {
    return guarded([&] { return readiness(device_at(device).wait(in(seconds))); });
}

tr_status tr_device_cancel(int32_t device, double seconds) {
    return guarded([&] { return readiness(device_at(device).cancel(in(seconds))); });
}

tr_status tr_handles_table(int32_t device, tr_handle_entry** table) {
    return guarded([&] { *table = device_at(device).handle_table(); });
}

tr_status tr_write_now(int32_t device, void* target, const void* source, size_t bytes) {
    return guarded([&] { device_at(device).write_now(target, source, bytes); });
}

tr_status tr_take_reports(int32_t device, int32_t with_fault, tr_reports* reports) {
    static thread_local Mail mail;
    return locked([&] {
        mail = {};
        device_at(device).take_reports(with_fault, mail);
        *reports = {mail.prints.data(),    mail.prints.size(),
                    mail.dropped_prints,   mail.fault.empty() ? nullptr : mail.fault.data(),
                    mail.arguments.data(), mail.arguments.size()};
    });
}

// ---- Streams ----

tr_status tr_stream_default(int32_t device, tr_stream** stream) {
    return locked([&] { *stream = device_at(device).default_stream()->export_pointer(); });
}

tr_status tr_stream_create(int32_t device, int32_t priority, tr_stream** stream) {
    return locked([&] { *stream = device_at(device).create_stream(priority)->export_pointer(); });
}

void tr_stream_release(tr_stream* stream) {
    locked([&] { stream->release_pointer(); });
}

int32_t tr_stream_device(const tr_stream* stream) { return stream->device.ordinal; }
void* tr_stream_handle(const tr_stream* stream) { return stream->handle(); }
int32_t tr_stream_is_blocking(const tr_stream* stream) { return stream->is_blocking(); }

tr_status tr_stream_priority(tr_stream* stream, int32_t* priority) {
    return locked([&] { *priority = stream->priority(); });
}

tr_status tr_stream_wait(tr_stream* stream, double seconds) {
    return guarded([&] {
        if (const StateLock lock; stream->is_capturing()) {
            throw Error("cannot wait for a stream while it is being captured, since its work is only recorded");
        }
        return readiness(stream->wait(in(seconds)));
    });
}

tr_status tr_stream_hold(tr_stream* stream, void* const* owners, size_t count) {
    return locked([&] {
        if (stream->is_capturing()) throw Error(foreign_capture_refusal);
        after(*stream,
              [held = std::vector(owners, owners + count)] { std::for_each(held.begin(), held.end(), let_go); });
    });
}

// ---- Events ----

tr_status tr_event_create(int32_t device, int32_t timed, void* handle, tr_event** event) {
    return locked([&] { *event = device_at(device).create_event(timed, handle)->export_pointer(); });
}

void tr_event_release(tr_event* event) {
    locked([&] { event->release_pointer(); });
}

void* tr_event_handle(const tr_event* event) { return event->handle(); }

tr_status tr_event_record(tr_event* event, tr_stream* stream, int32_t external) {
    return locked([&] {
        if (&event->device != &stream->device) {
            throw Error("an event of " + event->device.alias() + " cannot be recorded on a stream of " +
                        stream->device.alias());
        }
        external = external && stream->is_capturing();
        stream->record(*event, external);
        const std::shared_ptr<Graph> graph = external ? nullptr : stream->capture();
        event->is_recorded = true;
        event->is_captured = graph != nullptr;
        event->capture = graph;
    });
}

tr_status tr_stream_wait_event(tr_stream* stream, tr_event* event, int32_t external) {
    return locked([&] {
        if (event->is_captured) return join(*stream, *event), TR_OK;
        external = external && stream->is_capturing();
        if (!external && !event->is_recorded) return TR_OK;
        if (const auto graph = stream->capture(); graph && !graph->is_external && !external) {
            throw Error(
                "a stream that is being captured cannot wait for work outside its capture: wait before it begins");
        }
        return readiness(stream->wait_for(*event, external));
    });
}

tr_status tr_event_wait(tr_event* event, double seconds) {
    return guarded([&] {
        return readiness(poll_until(in(seconds), [&] {
            const StateLock lock;
            refuse_captured(*event);
            return event->is_complete();
        }));
    });
}

tr_status tr_event_elapsed(tr_event* start, tr_event* end, double* milliseconds) {
    return locked([&] {
        if (&start->device != &end->device) throw Error("both events must belong to one device");
        for (Event* event : {start, end}) {
            refuse_captured(*event);
            if (!event->is_timed) throw Error("both events must be made with `enable_timing=True`");
            if (!event->is_recorded) throw Error("both events must have been recorded");
            if (!event->is_complete()) throw Error("both events must have happened: synchronize first");
        }
        *milliseconds = end->milliseconds_since(*start);
    });
}

// ---- Graphs ----

tr_status tr_capture_begin(tr_stream* stream, int32_t external, void* owner) {
    return locked([&] {
        if (stream->capture()) throw Error("the stream is already being captured");
        Graph& graph = *stream->begin_capture(external)->export_pointer();
        graph.origin = stream->shared_from_this();
        graph.owner = owner;
        graph.is_external = external;
        stream->last_capture() = graph.shared_from_this();
        ++open_captures;
    });
}

tr_status tr_capture_end(tr_stream* stream, tr_graph** result) {
    return locked([&] {
        const std::shared_ptr<Graph> graph = stream->capture();
        if (!graph) throw Error("the stream is not being captured");
        if (graph->origin.get() != stream) throw Error("a capture must end on the stream where it began");
        const tr_status status = guarded([&] { stream->end_capture(*graph); });
        graph->origin.reset();
        graph->branches.clear();
        --open_captures;
        *result = status == TR_OK && !graph->is_external ? graph.get() : nullptr;
        if (!*result) graph->release_pointer();
        return status;
    });
}

void* tr_capture_owner(const tr_stream* stream) {
    if (open_captures == 0) return nullptr;
    const StateLock lock;
    const std::shared_ptr<Graph> graph = stream->capture();
    return graph ? graph->owner : nullptr;
}

tr_status tr_stream_is_capturing(tr_stream* stream, int32_t* capturing) {
    return locked([&] { *capturing = stream->is_capturing(); });
}

tr_status tr_graph_launch(tr_graph* graph, tr_stream* stream, tr_observer* observer) {
    return guarded([&] {
        if (&graph->device != &stream->device) {
            throw Error("a graph of " + graph->device.alias() + " cannot run on a stream of " + stream->device.alias());
        }
        return stream->launch(*graph, observer);
    });
}

void tr_graph_release(tr_graph* graph) {
    locked([&] { graph->release_pointer(); });
}
