// A CUDA device, its streams and its events. Unless noted, members need the state lock.
#pragma once

#include <optional>
#include <set>

#include "core/device.h"
#include "core/usage.h"
#include "cuda/library.h"

namespace treadle::cuda {

class CudaStream;

class CudaDevice final : public Device {
public:
    explicit CudaDevice(int32_t ordinal);

    // These two need no lock. The first call retains the primary context, for good.
    static CudaDevice& at(int32_t ordinal);
    CUcontext context();
    bool has_context() const { return context_ != nullptr; }

    // Runs `function` with the primary context current, and puts back the thread's own. It needs no lock. Calls that a
    // strict capture elsewhere would forbid are allowed within, since we keep them off captured streams ourselves.
    template <class Function>
    void within(Function function) {
        Scope scope;
        try {
            scope.enter(context());
            function();
        } catch (...) {
            guarded([&] { scope.leave(); });
            throw;
        }
        scope.leave();
    }

    // Like `within`, for clean-up that has no caller to tell. The next synchronisation raises its failure.
    template <class Function>
    void quietly(Function function) noexcept {
        if (is_inherited()) return;
        guarded([&] {
            try {
                within(function);
            } catch (const Error& error) {
                if (failure_.empty()) failure_ = error.what();
            }
        });
    }

    std::shared_ptr<Stream> default_stream() override;
    std::shared_ptr<Stream> create_stream(int32_t priority) override;
    std::shared_ptr<Event> create_event(bool timed, void* handle) override;
    void take_reports(bool with_fault, Mail& mail) override;
    bool wait(Deadline deadline) override;
    bool cancel(Deadline deadline) override;
    tr_handle_entry* handle_table() override;
    void write_now(void* target, const void* source, size_t bytes) override;

    // Streams that are never captured and never hold up another. Frees have their own, since they can wait for long.
    CudaStream& allocating_stream() { return private_stream(allocating_); }
    CudaStream& freeing_stream() { return private_stream(freeing_); }

    // Makes the log that kernels report to. From then on `mapped_log` needs no lock.
    void prepare_log();
    tr_device_log* mapped_log() const { return mapped_log_; }
    bool has_reports() const;

    // Waits for the whole context, and frees `shared_blocks` and idle pinned memory. It must be called without the
    // lock.
    void synchronize_context();
    // Whether a stream that we know of is being captured, by anyone.
    bool is_capturing();

    CUdevice handle = 0;
    tr_device_properties properties{};
    Usage usage;
    std::vector<std::weak_ptr<CudaStream>> streams;
    std::vector<tr_block*> shared_blocks;  // freed, but other libraries may still have work on them
    std::vector<int32_t> peers;            // whose kernels may use this device's memory

private:
    class Scope {
    public:
        void enter(CUcontext context);
        void leave();

    private:
        bool pushed_ = false;
        std::optional<int> saved_mode_;
    };

    CudaStream& private_stream(std::shared_ptr<CudaStream>& slot);
    // Captured streams throw if `strict`, and else count as idle.
    bool is_idle(bool strict);

    std::atomic<CUcontext> context_{nullptr};
    std::shared_ptr<CudaStream> default_, allocating_, freeing_;
    tr_device_log *log_ = nullptr, *mapped_log_ = nullptr;
    std::atomic<tr_handle_entry*> handles_{nullptr};
    uint64_t reported_drops_ = 0;
    std::string failure_;
};

class CudaEvent final : public Event {
public:
    CudaEvent(CudaDevice& gpu, bool timed, CUevent borrowed);
    ~CudaEvent() override;

    void* handle() const override { return event; }
    bool is_complete() override;
    double milliseconds_since(Event& start) override;

    CudaDevice& gpu;
    CUevent event;

private:
    const bool is_borrowed_;
};

class CudaStream final : public Stream {
public:
    static std::shared_ptr<CudaStream> create(CudaDevice& gpu, unsigned flags, int32_t priority);
    // A handle has one object, so that all who name it see its capture.
    static std::shared_ptr<CudaStream> wrap(CudaDevice& gpu, CUstream stream, void* owner);
    // Throws for a CPU stream.
    static CudaStream& of(Stream& stream);

    explicit CudaStream(CudaDevice& gpu) : Stream(gpu), gpu(gpu) {}
    ~CudaStream() override;

    void* handle() const override { return stream; }
    bool is_blocking() const override { return is_own_; }
    int32_t priority() override;
    bool wait(Deadline deadline) override;
    void record(Event& event, bool external) override;
    bool wait_for(Event& event, bool external) override;
    std::shared_ptr<Graph> begin_capture(bool external) override;
    void end_capture(Graph& graph) override;
    tr_status launch(Graph& graph, tr_observer* observer) override;
    bool is_capturing() override;

    // Runs `function`, which queues work here, unless that would be recorded without a graph of ours. It needs no lock.
    template <class Function>
    void submit(Function function) {
        gpu.within([&] {
            refuse_foreign_capture();
            function();
        });
    }

    // Like `submit`, for work that looks handles up.
    void submit_with_lease(const std::function<void()>& function);

    bool is_idle();
    // Makes later work wait for what is now queued on `earlier`, which may be on another device.
    void wait_for_stream(CudaStream& earlier);
    std::shared_ptr<CudaStream> share() { return std::static_pointer_cast<CudaStream>(shared_from_this()); }

    CudaDevice& gpu;
    CUstream stream = nullptr;

private:
    static std::shared_ptr<CudaStream> make(CudaDevice& gpu);
    void refuse_foreign_capture();

    bool is_own_ = false;
    void* owner_ = nullptr;
};

struct CudaGraph final : Graph {
    explicit CudaGraph(CudaDevice& gpu) : Graph(gpu), gpu(gpu) {}
    ~CudaGraph() override;

    CudaDevice& gpu;
    CUgraphExec executable = nullptr;
    std::mutex launching;                          // the driver's graph objects are not thread-safe
    std::set<std::shared_ptr<Event>> allocations;  // of its memory, and not yet known to have happened
};

// CU_STREAM_PER_THREAD, which means another stream on each thread.
inline const auto per_thread_stream = reinterpret_cast<CUstream>(2);

// The legacy default stream counts as captured while a blocking stream is, since using it would break that capture.
// The context must be current.
bool is_captured(CUstream stream);

// Frees a block that no work uses any more.
void free_idle_block(tr_block* block) noexcept;
// Frees the pinned memory of dropped arrays. The driver waits for the device, so it must be called without the lock.
void free_idle_pinned_blocks();

}  // namespace treadle::cuda
