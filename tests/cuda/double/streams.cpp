// Streams and events.
#include "model.h"

namespace {

constexpr int least_priority = 0, greatest_priority = -5;
constexpr uintptr_t legacy_handle = 1, per_thread_handle = 2;

bool is_blocking(CUstream stream) { return !(stream->flags & CU_STREAM_NON_BLOCKING); }

std::vector<CUstream> blocking_streams(CUcontext context) {
    std::vector<CUstream> found(model.default_streams);
    found.insert(found.end(), model.streams.live.begin(), model.streams.live.end());
    auto is_other = [&](CUstream stream) { return stream->context != context || !is_blocking(stream); };
    found.erase(std::remove_if(found.begin(), found.end(), is_other), found.end());
    return found;
}

// The work that a new operation in the stream waits for.
std::vector<Work> tails(CUstream stream) {
    CUstream legacy = stream->context->legacy;
    if (stream != legacy) return {stream->tail, is_blocking(stream) ? legacy->tail : nullptr};
    std::vector<Work> found;
    for (CUstream other : blocking_streams(stream->context)) {
        if (other->capture) {
            invalidate(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                       "the legacy stream is used while a blocking stream is capturing");
        }
        found.push_back(other->tail);
    }
    return found;
}

// The last work of the stream, for the host to wait for.
std::vector<Work> awaited(CUstream stream) {
    if (stream->capture) invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
    require_safe_for_captures();
    return stream == stream->context->legacy ? tails(stream) : std::vector<Work>{stream->tail};
}

Work awaited(CUevent event) {
    require_healthy(event->context);
    if (event->capture) invalidate(*event->capture, CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture");
    require_safe_for_captures();
    return event->work;
}

void record(CUevent event, CUstream stream, unsigned flags) {
    require(event->context == stream->context, CUDA_ERROR_INVALID_HANDLE, "the event belongs to another context");
    if (flags == CU_EVENT_RECORD_EXTERNAL) {
        require(stream->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "an external record needs a capture");
        capture_node(stream, "an event", nullptr).records = event;
        return;
    }
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "bad flags");
    event->work = enqueue(stream, "an event", nullptr);
    event->capture = stream->capture;
    event->captured = stream->captured_tail;
}

void join_capture(CUstream stream, CUevent event) {
    Capture& capture = *event->capture;
    require(!capture.ended, CUDA_ERROR_INVALID_VALUE, "the event was recorded in a capture that has ended");
    if (stream == stream->context->legacy) {
        invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
    }
    if (stream->capture && stream->capture != event->capture) {
        stream->capture->invalidated = true;
        invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "two captures would merge");
    }
    if (capture.invalidated) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
    stream->capture = event->capture;
    stream->captured_tail.insert(event->captured.begin(), event->captured.end());
}

}  // namespace

CUstream stream_of(CUstream handle) {
    CUcontext context = current();
    if (uintptr_t(handle) <= legacy_handle) return context->legacy;
    if (uintptr_t(handle) == per_thread_handle) {
        static thread_local std::map<CUcontext, CUstream> own;
        if (!own.count(context)) own[context] = model.default_streams.emplace_back(new CUstream_st{context});
        return own[context];
    }
    require(model.streams[handle]->context == context, CUDA_ERROR_INVALID_HANDLE,
            "the stream belongs to another context");
    return handle;
}

Work enqueue(CUstream stream, string name, Action action, const Work& also_after) {
    if (stream->capture) {
        capture_node(stream, std::move(name), std::move(action));
        return nullptr;
    }
    std::vector<Work> earlier = tails(stream);
    earlier.push_back(also_after);
    return stream->tail = submit(std::move(name), stream->context, stream->lane, earlier, std::move(action));
}

// A priority is a hint, so it has no effect on the order of work.
EXPORT CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
    return call(__func__, [&] {
        require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "bad flags");
        *stream = model.streams.add({current(), flags, std::clamp(priority, greatest_priority, least_priority)});
    });
}

EXPORT CUresult cuStreamDestroy_v2(CUstream handle) {
    return call(__func__, [&] {
        CUstream stream = stream_of(model.streams[handle]);
        require(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
        model.streams.remove(stream);
        // The legacy stream still waits for what is left in it.
        auto& kept = model.default_streams;
        if (is_blocking(stream) && stream->tail && !stream->tail->done) kept.push_back(stream);
    });
}

EXPORT CUresult cuStreamGetPriority(CUstream stream, int* priority) {
    return call(__func__, [&] { *priority = stream_of(stream)->priority; });
}

EXPORT CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
    return call(__func__, [&] {
        *context = uintptr_t(stream) <= per_thread_handle ? current() : model.streams[stream]->context;
    });
}

EXPORT CUresult cuStreamSynchronize(CUstream handle) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        finish(awaited(stream));
        require_healthy(stream->context);
    });
}

EXPORT CUresult cuStreamQuery(CUstream handle) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        bool done = true;
        for (const Work& work : awaited(stream)) done &= poll(work);
        require_healthy(stream->context);
        if (!done) throw Refusal{CUDA_ERROR_NOT_READY};
    });
}

EXPORT CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        model.events[event];
        if (flags == CU_EVENT_WAIT_EXTERNAL) {
            require(stream->capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "an external wait needs a capture");
            capture_node(stream, "a wait", nullptr).awaits = event;
            return;
        }
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "bad flags");
        if (event->capture) return join_capture(stream, event);
        if (stream->capture && event->work) {
            invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a capture waits for work outside it");
        }
        enqueue(stream, "a wait", nullptr, event->work);
    });
}

EXPORT CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return call(__func__, [&] {
        require(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_VALUE, "bad flags");
        *event = model.events.add({current(), flags});
    });
}

EXPORT CUresult cuEventDestroy_v2(CUevent event) {
    return call(__func__, [&] {
        current();
        model.events.remove(event);
        *event = {};
    });
}

EXPORT CUresult cuEventRecord(CUevent event, CUstream stream) {
    return call(__func__, [&] { record(model.events[event], stream_of(stream), 0); });
}

EXPORT CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
    return call(__func__, [&] { record(model.events[event], stream_of(stream), flags); });
}

EXPORT CUresult cuEventQuery(CUevent event) {
    return call(__func__, [&] {
        CUcontext context = model.events[event]->context;
        const bool done = poll(awaited(event));
        require_healthy(context);
        if (!done) throw Refusal{CUDA_ERROR_NOT_READY};
    });
}

EXPORT CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return call(__func__, [&] {
        current();
        const Work first = awaited(model.events[start]), last = awaited(model.events[end]);
        require(first && last, CUDA_ERROR_INVALID_HANDLE, "an event was never recorded");
        require(!((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_HANDLE,
                "timing is disabled");
        require(start->context == end->context, CUDA_ERROR_INVALID_HANDLE, "the events belong to different contexts");
        if (!first->done || !last->done) throw Refusal{CUDA_ERROR_NOT_READY};
        *milliseconds = std::chrono::duration<float, std::milli>(last->finished_at - first->finished_at).count();
    });
}

EXPORT CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        if (stream == stream->context->legacy) {
            for (CUstream other : blocking_streams(stream->context)) {
                if (other->capture) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT};
            }
        }
        *status = !stream->capture               ? CU_STREAM_CAPTURE_STATUS_NONE
                  : stream->capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                 : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    });
}
