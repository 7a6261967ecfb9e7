// CUDA's streams, events and graphs.
#include <algorithm>

#include "core/polling.h"
#include "cuda/device.h"

namespace treadle::cuda {
namespace {

bool is_legacy(CUstream stream) { return reinterpret_cast<uintptr_t>(stream) <= 1; }

}  // namespace

bool is_captured(CUstream stream) {
    int status;
    return !call_expecting(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, driver.cuStreamIsCapturing, stream, &status) ||
           status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// ---- Events ----

CudaEvent::CudaEvent(CudaDevice& gpu, bool timed, CUevent borrowed)
    : Event(gpu, timed || borrowed), gpu(gpu), event(borrowed), is_borrowed_(borrowed) {
    is_recorded = is_borrowed_;  // the driver knows whether it is, and whether it is timed
    if (is_borrowed_) return;
    gpu.within([&] { call(driver.cuEventCreate, &event, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING); });
}

CudaEvent::~CudaEvent() {
    if (!is_borrowed_) gpu.quietly([&] { call(driver.cuEventDestroy, event); });
}

bool CudaEvent::is_complete() {
    bool complete;
    gpu.within([&] { complete = call_expecting(CUDA_ERROR_NOT_READY, driver.cuEventQuery, event); });
    return complete;
}

double CudaEvent::milliseconds_since(Event& start) {
    float milliseconds;
    gpu.within([&] { call(driver.cuEventElapsedTime, &milliseconds, static_cast<CudaEvent&>(start).event, event); });
    return milliseconds;
}

// ---- Streams ----

std::shared_ptr<CudaStream> CudaStream::make(CudaDevice& gpu) {
    auto& all = gpu.streams;
    all.erase(std::remove_if(all.begin(), all.end(), [](auto& weak) { return weak.expired(); }), all.end());
    auto made = std::make_shared<CudaStream>(gpu);
    all.push_back(made);
    return made;
}

std::shared_ptr<CudaStream> CudaStream::create(CudaDevice& gpu, unsigned flags, int32_t priority) {
    auto made = make(gpu);
    gpu.within([&] {
        call(driver.cuStreamCreateWithPriority, &made->stream, flags, priority);
        made->is_own_ = true;
    });
    return made;
}

std::shared_ptr<CudaStream> CudaStream::wrap(CudaDevice& gpu, CUstream stream, void* owner) {
    CUcontext context;
    gpu.within([&] { call(driver.cuStreamGetCtx, stream, &context); });
    if (context != gpu.context()) throw Error("the CUDA stream is not in the primary context of " + gpu.alias());
    std::shared_ptr<CudaStream> wrapper;
    for (const auto& weak : gpu.streams) {
        const auto known = weak.lock();
        if (known && known->stream == stream && stream != per_thread_stream) wrapper = known;
    }
    if (!wrapper) (wrapper = make(gpu))->stream = stream;
    // One owner is enough, and a loop that wraps its stream at every step must not pile them up.
    if (!wrapper->is_own_ && !wrapper->owner_) {
        wrapper->owner_ = owner;
    } else if (owner) {
        let_go(owner);
    }
    return wrapper;
}

CudaStream& CudaStream::of(Stream& stream) {
    if (stream.device.ordinal == TR_CPU) throw Error("CUDA work cannot run on a CPU stream");
    return static_cast<CudaStream&>(stream);
}

CudaStream::~CudaStream() {
    if (is_own_) gpu.quietly([&] { call(driver.cuStreamDestroy, stream); });
    if (owner_) guarded([&] { let_go(owner_); });
}

int32_t CudaStream::priority() {
    int priority;
    gpu.within([&] { call(driver.cuStreamGetPriority, stream, &priority); });
    return priority;
}

bool CudaStream::is_idle() {
    bool idle;
    gpu.within([&] { idle = call_expecting(CUDA_ERROR_NOT_READY, driver.cuStreamQuery, stream); });
    return idle;
}

bool CudaStream::wait(Deadline deadline) {
    return poll_until(deadline, [&] { return is_idle(); });
}

void CudaStream::record(Event& event, bool external) {
    const unsigned flags = external ? CU_EVENT_RECORD_EXTERNAL : 0;
    gpu.within([&] { call(driver.cuEventRecordWithFlags, static_cast<CudaEvent&>(event).event, stream, flags); });
}

bool CudaStream::wait_for(Event& event, bool external) {
    if (event.device.ordinal == TR_CPU) {
        if (external) throw Error("a CUDA graph cannot wait for a CPU event");
        return false;
    }
    const unsigned flags = external ? CU_EVENT_WAIT_EXTERNAL : 0;
    gpu.within([&] { call(driver.cuStreamWaitEvent, stream, static_cast<CudaEvent&>(event).event, flags); });
    return true;
}

void CudaStream::wait_for_stream(CudaStream& earlier) {
    CudaEvent event{earlier.gpu, false, nullptr};
    earlier.record(event, false);
    wait_for(event, false);
}

// ---- Graphs ----

bool CudaStream::is_capturing() {
    bool captured;
    gpu.within([&] { captured = is_captured(stream); });
    return captured;
}

void CudaStream::refuse_foreign_capture() {
    if (!is_captured(stream)) return;
    if (is_legacy(stream)) {
        throw Error(
            "work on the legacy default stream would break the capture of another stream, which CUDA orders with it: "
            "queue it on the captured stream, or after the capture");
    }
    // It is asked again, since another thread may have ended our capture.
    if (const StateLock lock; !capture() && is_captured(stream)) throw Error(foreign_capture_refusal);
}

std::shared_ptr<Graph> CudaStream::begin_capture(bool external) {
    if (is_legacy(stream)) {
        throw Error(
            "CUDA cannot capture the legacy default stream, which is most frameworks' default: capture a `Stream()`, "
            "or a stream that the framework has made");
    }
    if (is_capturing() != external) {
        throw Error(external ? "`external=True` needs a stream that another library is capturing"
                             : "another library is capturing the stream: pass `external=True` to take part");
    }
    auto graph = std::make_shared<CudaGraph>(gpu);
    // In a stricter mode, another library's garbage collection could break the capture.
    if (!external) gpu.within([&] { call(driver.cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED); });
    return graph;
}

void CudaStream::end_capture(Graph& base) {
    auto& graph = static_cast<CudaGraph&>(base);
    // CUDA wants every branch joined. If that fails, the capture is broken, which ending it reports.
    for (const auto& branch : graph.branches) guarded([&] { wait_for_stream(of(*branch)); });
    if (graph.is_external) return;
    CUgraph description;
    gpu.within([&] {
        call(driver.cuStreamEndCapture, stream, &description);
        const CUresult result = driver.cuGraphInstantiateWithFlags.address(&graph.executable, description, 0);
        call(driver.cuGraphDestroy, description);
        if (result != CUDA_SUCCESS) fail(driver.cuGraphInstantiateWithFlags.name, result);
    });
}

tr_status CudaStream::launch(Graph& base, tr_observer*) {
    auto& graph = static_cast<CudaGraph&>(base);
    {
        const StateLock lock;
        if (is_capturing()) throw Error("a CUDA graph cannot be launched during a capture: capture its work again");
        auto& events = graph.allocations;
        for (auto each = events.begin(); each != events.end();) {
            each = (*each)->is_complete() ? events.erase(each) : std::next(each);
        }
        for (const auto& event : events) wait_for(*event, false);
    }
    const auto start = [&] {
        const std::lock_guard turn{graph.launching};
        call(driver.cuGraphLaunch, graph.executable, stream);
    };
    graph.uses_handles ? submit_with_lease(start) : gpu.within(start);
    return TR_OK;
}

CudaGraph::~CudaGraph() {
    if (!executable) return;
    guarded([&] {
        retry_until_done([&gpu = gpu, executable = executable] {
            if (open_captures > 0) return false;
            gpu.quietly([&] { call(driver.cuGraphExecDestroy, executable); });
            return true;
        });
    });
}

}  // namespace treadle::cuda

using namespace treadle;
using namespace treadle::cuda;

tr_status tr_stream_wrap(int32_t device, void* handle, void* owner, tr_stream** stream) {
    return locked([&] {
        *stream = CudaStream::wrap(CudaDevice::at(device), static_cast<CUstream>(handle), owner)->export_pointer();
    });
}

tr_status tr_order_handles(int32_t device, void* later, void* earlier) {
    return locked([&] {
        CudaDevice& gpu = CudaDevice::at(device);
        const CudaEvent event{gpu, false, nullptr};
        const auto first = static_cast<CUstream>(earlier), second = static_cast<CUstream>(later);
        gpu.within([&] {
            const bool is_inside = is_captured(first), waits_inside = !is_legacy(second) && is_captured(second);
            if (is_inside && is_legacy(first)) return;  // using it would break some other stream's capture
            if (is_inside && !waits_inside) throw Error(foreign_capture_refusal);  // waiting would join the capture
            if (!is_inside && is_captured(second)) return;  // a capture cannot wait for work outside it
            call(driver.cuEventRecordWithFlags, event.event, first, 0);
            call(driver.cuStreamWaitEvent, second, event.event, 0);
        });
    });
}
