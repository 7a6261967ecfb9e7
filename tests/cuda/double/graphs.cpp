// Stream capture and graphs.
#include "model.h"

namespace {

std::vector<CUstream> streams_in(const shared_ptr<Capture>& capture) {
    std::vector<CUstream> found;
    auto is_member = [&](CUstream stream) { return stream->capture == capture; };
    std::copy_if(model.streams.live.begin(), model.streams.live.end(), std::back_inserter(found), is_member);
    std::copy_if(model.default_streams.begin(), model.default_streams.end(), std::back_inserter(found), is_member);
    return found;
}

// Whether all captured work leads to the end of the stream that began the capture.
bool is_joined(const Capture& capture) {
    const std::vector<Node>& nodes = capture.recording->nodes;
    std::set<size_t> joined = capture.origin->captured_tail;
    for (size_t index = nodes.size(); index-- > 0;) {
        const Node& node = nodes[index];
        if (joined.count(index)) {
            joined.insert(node.earlier.begin(), node.earlier.end());
        } else if (node.action || node.records || node.awaits) {
            return false;
        }
    }
    return true;
}

bool owns_memory(const Recording& recording) { return !recording.allocates.empty() || !recording.frees.empty(); }

void launch(CUgraphExec executable, CUstream stream) {
    const Recording& recording = *executable->recording;
    for (auto& allocation : recording.allocates) {
        require(allocation->released || executable->frees_on_launch, CUDA_ERROR_INVALID_VALUE,
                "an allocation of the previous launch is not freed");
    }
    for (const Node& node : recording.nodes) {
        if (CUevent event = node.records ? node.records : node.awaits) model.events[event];
    }
    const Work start = enqueue(stream, "a graph", nullptr, executable->last_launch);
    for (auto& allocation : recording.allocates) set_released(*allocation, false);
    for (auto& allocation : recording.frees) set_released(*allocation, true);
    std::vector<Work> work;
    std::map<shared_ptr<Lane>, shared_ptr<Lane>> lanes;
    for (const Node& node : recording.nodes) {
        std::vector<Work> earlier = {start, node.awaits ? node.awaits->work : nullptr};
        for (size_t index : node.earlier) earlier.push_back(work[index]);
        auto& lane = lanes.try_emplace(node.branch, std::make_shared<Lane>()).first->second;
        work.push_back(submit(node.name, node.context, lane, earlier, node.action));
        if (node.records) *node.records = {node.records->context, node.records->flags, work.back()};
    }
    work.push_back(start);
    executable->last_launch = stream->tail = submit("a graph", stream->context, stream->lane, work, nullptr);
}

}  // namespace

void invalidate(Capture& capture, CUresult status, const char* reason) {
    capture.invalidated = true;
    throw Refusal{status, reason};
}

Node& capture_node(CUstream stream, string name, Action action) {
    if (stream->capture->invalidated) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
    std::vector<Node>& nodes = stream->capture->recording->nodes;
    nodes.push_back({std::move(name), stream->context, stream->lane, stream->captured_tail, std::move(action)});
    stream->captured_tail = {nodes.size() - 1};
    return nodes.back();
}

void require_safe_for_captures() {
    if (this_thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
    for (auto& capture : model.captures) {
        const bool prohibits = capture->thread == std::this_thread::get_id()
                                   ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                   : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                         this_thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
        if (prohibits)
            invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the call is unsafe during a capture");
    }
}

void require_no_capture(CUcontext context) {
    for (auto& capture : model.captures) {
        for (CUstream stream : streams_in(capture)) {
            if (stream->context != context) continue;
            invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of the context is capturing");
        }
    }
    require_safe_for_captures();
}

EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    return call(__func__, [&] {
        require(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE, "there is no such mode");
        std::swap(*mode, this_thread.capture_mode);
    });
}

EXPORT CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE, "there is no such mode");
        require(stream != stream->context->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "the legacy stream cannot capture");
        require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
        stream->capture = std::make_shared<Capture>(Capture{stream, mode, std::this_thread::get_id()});
        model.captures.push_back(stream->capture);
    });
}

EXPORT CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        const shared_ptr<Capture> capture = stream->capture;
        *graph = nullptr;
        require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
        if (capture->origin != stream)
            invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "another stream began it");
        require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == std::this_thread::get_id(),
                CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
        const bool joined = is_joined(*capture);
        for (CUstream member : streams_in(capture)) {
            member->capture = nullptr;
            member->captured_tail.clear();
        }
        capture->ended = true;
        model.captures.erase(std::find(model.captures.begin(), model.captures.end(), capture));
        if (capture->invalidated) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
        if (!joined) throw Refusal{CUDA_ERROR_STREAM_CAPTURE_UNJOINED};
        *graph = model.graphs.add({capture->recording});
    });
}

EXPORT CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
    return call(__func__, [&] {
        Recording& recording = *model.graphs[graph]->recording;
        require(flags <= CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH, CUDA_ERROR_INVALID_VALUE, "bad flags");
        require(!recording.instantiated || !owns_memory(recording), CUDA_ERROR_NOT_SUPPORTED,
                "a graph with memory nodes has one executable at most");
        require_safe_for_captures();
        *executable = model.executables.add({current(), graph->recording, flags != 0});
        recording.instantiated = true;
    });
}

EXPORT CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    return call(__func__, [&] {
        CUstream stream = stream_of(handle);
        require(model.executables[executable]->context == stream->context, CUDA_ERROR_INVALID_VALUE,
                "the graph belongs to another context");
        if (stream->capture)
            invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
        launch(executable, stream);
    });
}

EXPORT CUresult cuGraphDestroy(CUgraph graph) {
    return call(__func__, [&] {
        require_safe_for_captures();
        model.graphs.remove(graph);
        *graph = {};
    });
}

// What its launches allocated and did not free stays allocated.
EXPORT CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return call(__func__, [&] {
        require_safe_for_captures();
        model.executables.remove(executable);
        executable->recording->instantiated = false;
        *executable = {};
    });
}
