// The state of the modelled driver. One mutex guards all of it, and only the engine's thread runs work.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "api.h"

using std::shared_ptr;
using std::string;
using Lock = std::unique_lock<std::mutex>;

// ---- Calls (calls.cpp) ----

// Ends a call or an operation. With a reason, it is the caller's mistake, and is kept as a violation.
struct Refusal {
    CUresult status;
    string reason = {};
};

inline void require(bool holds, CUresult status, const char* reason) {
    if (!holds) throw Refusal{status, reason};
}

// Runs the body of an exported function under the lock, after logging it and injecting any planned failure.
CUresult call(const char* symbol, const std::function<void()>& body);
void violation(const string& what);
int64_t setting(const string& name);

// ---- Work (engine.cpp) ----

// A sequence of operations that run in order: a stream, or one branch of a graph.
struct Lane {
    uint64_t finished = 0;
};

struct Operation;
using Work = shared_ptr<Operation>;
using Action = std::function<void(Operation&)>;

struct Operation {
    string name;
    CUcontext context;
    shared_ptr<Lane> lane;
    Action action;
    uint64_t serial;
    std::vector<Work> earlier, later;
    std::map<shared_ptr<Lane>, uint64_t> follows;  // the last unfinished operation of each lane that it waits for
    size_t unmet = 0;
    int polls = 0;
    uint64_t polled_at = 0;
    bool wanted = false, done = false;
    std::chrono::steady_clock::time_point finished_at;
};

Work submit(string name, CUcontext context, shared_ptr<Lane> lane, const std::vector<Work>& earlier, Action action);
// Runs this work and what it waits for, and nothing else.
void finish(const std::vector<Work>& work);
// Whether the work is done. It starts only when it is polled again and again.
bool poll(const Work& work);
// Everything unfinished in a context, or in all of them.
std::vector<Work> unfinished(CUcontext context = nullptr);
// Lets other threads call the driver while the engine runs a kernel.
void unlocked(const std::function<void()>& body);

// ---- Contexts (contexts.cpp) ----

struct CUctx_st {
    int ordinal;
    int retained = 0;
    CUresult error = CUDA_SUCCESS;  // sticky
    CUstream legacy = nullptr;
    std::set<int> peers, pool_peers;  // devices that this one may reach; devices that may reach this one's pool
    uint64_t used_bytes = 0;
};

CUcontext context_of(CUdevice device);
int arch_of(CUdevice device);
// The calling thread's context, which must be live and healthy.
CUcontext current();
void require_healthy(CUcontext context);

// ---- Memory (memory.cpp) ----

enum class Kind { device, pool, graph, pinned };
enum class Use { read, write, atomic };

struct Access {
    string name;
    shared_ptr<Lane> lane;
    uint64_t serial, time, begin, end;
    Use use;
};

// Device addresses are never mapped and never reused. Their bytes live in `bytes`, while the stream order allows.
struct Allocation {
    Kind kind;
    CUcontext context;
    uint64_t address, size;
    shared_ptr<char> bytes = {};
    bool released = false;  // the host has asked for it to be freed
    std::vector<Access> accesses = {};

    bool holds(uint64_t begin, uint64_t count) const {
        return begin - address < size && count <= address + size - begin;
    }
};

shared_ptr<Allocation> allocation_at(uint64_t address);
// The allocation behind an access that work makes now, or a Refusal. Copies reach other devices without peer access.
shared_ptr<Allocation> reach(const Operation& by, uint64_t address, uint64_t count, bool needs_peer_access);
// Reports a race if earlier, conflicting work is not ordered before this.
void note_access(const Operation& by, Allocation& allocation, uint64_t begin, uint64_t end, Use use);
void populate(Operation& by, Allocation& allocation);
void discard(Operation& by, Allocation& allocation);
void set_released(Allocation& allocation, bool released);

// ---- Streams and graphs (streams.cpp, graphs.cpp) ----

struct Node {
    string name;
    CUcontext context;
    shared_ptr<Lane> branch;
    std::set<size_t> earlier;
    Action action;
    CUevent records = nullptr, awaits = nullptr;
};

struct Recording {
    std::vector<Node> nodes;
    std::vector<shared_ptr<Allocation>> allocates, frees;
    bool instantiated = false;
};

struct Capture {
    CUstream origin;
    CUstreamCaptureMode mode;
    std::thread::id thread;
    shared_ptr<Recording> recording = std::make_shared<Recording>();
    bool invalidated = false, ended = false;
};

struct CUstream_st {
    CUcontext context;
    unsigned flags = 0;
    int priority = 0;
    shared_ptr<Lane> lane = std::make_shared<Lane>();
    Work tail = {};
    shared_ptr<Capture> capture = {};
    std::set<size_t> captured_tail = {};
};

struct CUevent_st {
    CUcontext context;
    unsigned flags;
    Work work = {};
    shared_ptr<Capture> capture = {};
    std::set<size_t> captured = {};
};

struct CUgraph_st {
    shared_ptr<Recording> recording;
};

struct CUgraphExec_st {
    CUcontext context;
    shared_ptr<Recording> recording;
    bool frees_on_launch;
    Work last_launch = {};
};

// The stream behind a handle, which must belong to the current context.
CUstream stream_of(CUstream handle);
// Queues an operation, or adds it to the stream's capture and returns null.
Work enqueue(CUstream stream, string name, Action action, const Work& also_after = {});
Node& capture_node(CUstream stream, string name, Action action);
// Refuses a call that the capture modes prohibit, and invalidates the captures that prohibit it.
void require_safe_for_captures();
void require_no_capture(CUcontext context);
[[noreturn]] void invalidate(Capture& capture, CUresult status, const char* reason);

// ---- Kernels (modules.cpp, warps.cpp) ----

struct CUfunc_st {
    CUmodule module;
    string name;
    size_t parameter_bytes;
    unsigned max_threads;
    void (*code)(const void* parameters);
};

struct CUmod_st {
    CUcontext context;
    string ptx;
    void* library;
    std::map<string, CUfunction> functions = {};
};

void run_kernel(Operation& operation, const CUfunc_st& function, unsigned blocks, unsigned block_size,
                const std::vector<char>& parameters);

// ---- Everything ----

// Handles are never deleted, so a destroyed one is never mistaken for a new one.
template <class Object>
struct Handles {
    std::set<Object*> live;

    Object* add(Object object) { return *live.insert(new Object(std::move(object))).first; }
    Object* operator[](Object* handle) {
        require(live.count(handle), CUDA_ERROR_INVALID_HANDLE, "the handle is unknown or destroyed");
        return handle;
    }
    void remove(Object* handle) { live.erase((*this)[handle]); }
};

struct Model {
    std::mutex mutex;
    bool initialised = false;
    uint64_t time = 0;  // counts submissions
    std::map<int, CUctx_st> contexts;
    std::map<uint64_t, shared_ptr<Allocation>> allocations;
    std::vector<shared_ptr<Capture>> captures;
    Handles<CUstream_st> streams;
    std::vector<CUstream> default_streams;
    Handles<CUevent_st> events;
    Handles<CUmod_st> modules;
    Handles<CUfunc_st> functions;
    Handles<CUgraph_st> graphs;
    Handles<CUgraphExec_st> executables;
    std::map<string, int64_t> counts;
};

struct ThreadState {
    CUcontext stack[64];
    int depth;
    CUstreamCaptureMode capture_mode;
};

inline Model& model = *new Model;  // never destroyed, since threads may call during exit
inline thread_local ThreadState this_thread;
