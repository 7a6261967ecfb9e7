// Runs a kernel's threads as fibers, grouped in warps, and serves the calls that its host form makes.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <list>
#include <map>
#include <optional>

#include "model.h"

namespace {

constexpr unsigned warp_size = 32;
constexpr size_t stack_bytes = 1 << 20;
constexpr size_t usual_warps = 2, most_warps = 64;  // resident at once
constexpr int stalled_rounds = 64;                  // after which another warp becomes resident

enum class State { unborn, runnable, waiting, exited };
enum class Meeting { active_mask, vote_all, shuffle };

struct Fiber {
    ucontext_t context;
    char* stack;
};

struct Thread {
    State state = State::unborn;
    Fiber* fiber = nullptr;
    Meeting meeting = {};
    uint32_t key = 0;  // the call site of an active mask, else the mask of the lanes that meet
    uint32_t value = 0, source = 0, result = 0;
};

struct Warp {
    unsigned block, first_thread;
    Thread lanes[warp_size];
};

// Exact while there are few, so that work on neighbouring elements, as in the handle table, is no race.
struct Ranges {
    struct Range {
        uint64_t begin, end;
        void include(Range other) { *this = {std::min(begin, other.begin), std::max(end, other.end)}; }
    };

    void add(Range added) {
        for (Range& range : all) {
            if (added.begin <= range.end && range.begin <= added.end) return range.include(added);
        }
        if (all.size() == 16) {
            for (Range range : std::exchange(all, {})) added.include(range);
        }
        all.push_back(added);
    }

    std::vector<Range> all;
};

// The part of one allocation that the kernel has used in each way.
struct Footprint {
    shared_ptr<Allocation> allocation;
    shared_ptr<char> bytes;
    Ranges ranges[3] = {};
};

struct Run {
    Operation& operation;
    const CUfunc_st& function;
    unsigned blocks, block_size;
    const std::vector<char>& parameters;
    ucontext_t scheduler = {};
    Warp* warp = nullptr;
    unsigned lane = 0;
    uint64_t exits = 0, atomics = 0, random = 1;
    std::vector<Footprint> footprints = {};
    std::optional<Refusal> fault = {};
    std::map<const char*, std::vector<char>> heap = {};

    Thread& thread() { return warp->lanes[lane]; }
    bool one_in(unsigned count) {
        return ((random = random * 6364136223846793005 + 1442695040888963407) >> 40) % count == 0;
    }
}* kernel;

std::vector<Fiber*>& idle_fibers = *new std::vector<Fiber*>;

void yield() { swapcontext(&kernel->thread().fiber->context, &kernel->scheduler); }

// The fiber is never resumed.
void fail(CUresult status, const char* reason) {
    kernel->fault = Refusal{status, reason};
    yield();
}

// A fiber whose thread exits takes the next lane if that has not started, which saves two switches.
void fiber_main() {
    for (;;) {
        kernel->function.code(kernel->parameters.data());
        ++kernel->exits;
        Thread& finished = kernel->thread();
        finished.state = State::exited;
        if (kernel->lane + 1 == warp_size || (&finished + 1)->state != State::unborn) return;
        ++kernel->lane;
        kernel->thread() = {State::runnable, std::exchange(finished.fiber, nullptr)};
    }
}

Fiber* new_fiber() {
    if (idle_fibers.empty()) {
        void* stack = mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(stack, 1, PROT_NONE);
        getcontext(&idle_fibers.emplace_back(new Fiber{{}, static_cast<char*>(stack)})->context);
    }
    Fiber* fiber = idle_fibers.back();
    idle_fibers.pop_back();
    fiber->context.uc_stack = {};
    fiber->context.uc_stack.ss_sp = fiber->stack;
    fiber->context.uc_stack.ss_size = stack_bytes;
    fiber->context.uc_link = &kernel->scheduler;
    makecontext(&fiber->context, fiber_main, 0);
    return fiber;
}

void release_fiber(Thread& thread) {
    if (thread.fiber) idle_fibers.push_back(std::exchange(thread.fiber, nullptr));
}

template <class Test>
uint32_t lanes_where(const Warp& warp, Test test) {
    uint32_t mask = 0;
    for (unsigned lane = 0; lane < warp_size; ++lane) mask |= uint32_t(test(warp.lanes[lane])) << lane;
    return mask;
}

// Lets lanes go whose meeting is complete.
void resolve_meetings(Warp& warp) {
    for (unsigned first = 0; first < warp_size; ++first) {
        const Thread host = warp.lanes[first];
        if (host.state != State::waiting) continue;
        uint32_t met = lanes_where(warp, [&](const Thread& other) {
            return other.state == State::waiting && other.meeting == host.meeting && other.key == host.key;
        });
        if (host.meeting == Meeting::active_mask) {
            // Hardware may split a converged warp at any point.
            if (kernel->one_in(16)) met &= uint32_t(kernel->random >> 16) | 1u << first;
        } else if (met !=
                   (host.key & lanes_where(warp, [](const Thread& other) { return other.state != State::exited; }))) {
            continue;
        }
        const uint32_t ayes = met & lanes_where(warp, [](const Thread& other) { return other.value != 0; });
        for (unsigned lane = 0; lane < warp_size; ++lane) {
            if (!(met >> lane & 1)) continue;
            Thread& thread = warp.lanes[lane];
            thread.state = State::runnable;
            switch (host.meeting) {
                case Meeting::active_mask: thread.result = met; break;
                case Meeting::vote_all: thread.result = ayes == met; break;
                case Meeting::shuffle:
                    thread.result = met >> thread.source & 1 ? warp.lanes[thread.source].value : 0xcdcdcdcd;
            }
        }
    }
}

// Gives each lane a turn. Returns whether any is left.
bool step(Warp& warp) {
    kernel->warp = &warp;
    for (kernel->lane = 0; kernel->lane < warp_size && !kernel->fault; ++kernel->lane) {
        if (kernel->thread().state == State::unborn) kernel->thread() = {State::runnable, new_fiber()};
        if (kernel->thread().state != State::runnable) continue;
        swapcontext(&kernel->scheduler, &kernel->thread().fiber->context);
        if (kernel->thread().state == State::exited) release_fiber(kernel->thread());
    }
    resolve_meetings(warp);
    if (!lanes_where(warp, [](const Thread& thread) { return thread.state != State::exited; })) return false;
    if (!kernel->fault && !lanes_where(warp, [](const Thread& thread) { return thread.state == State::runnable; })) {
        kernel->fault = Refusal{CUDA_ERROR_LAUNCH_FAILED, "the lanes of a warp wait for each other for ever"};
    }
    return true;
}

// The last warp starts first, since nothing promises an order.
void schedule() {
    const unsigned warps_per_block = (kernel->block_size + warp_size - 1) / warp_size;
    uint64_t unstarted = uint64_t{kernel->blocks} * warps_per_block;
    std::list<Warp> resident;
    for (int stalled = 0; (unstarted || !resident.empty()) && !kernel->fault;) {
        while (unstarted && resident.size() < std::min(usual_warps + stalled / stalled_rounds, most_warps)) {
            --unstarted;
            resident.push_back(
                {unsigned(unstarted / warps_per_block), unsigned(unstarted % warps_per_block * warp_size), {}});
            Warp& warp = resident.back();
            for (unsigned lane = kernel->block_size - warp.first_thread; lane < warp_size; ++lane) {
                warp.lanes[lane].state = State::exited;
            }
        }
        const uint64_t exits = kernel->exits;
        resident.remove_if([](Warp& warp) { return !kernel->fault && !step(warp); });
        stalled = exits == kernel->exits ? std::min<int>(stalled + 1, stalled_rounds * most_warps) : 0;
    }
    for (Warp& warp : resident) std::for_each(warp.lanes, warp.lanes + warp_size, release_fiber);
}

uint32_t meet(Meeting meeting, uint32_t key, uint32_t value, uint32_t source) {
    if (meeting != Meeting::active_mask && !(key >> kernel->lane & 1)) {
        fail(CUDA_ERROR_LAUNCH_FAILED, "a lane votes or shuffles with a mask that leaves it out");
    }
    Thread& thread = kernel->thread();
    thread = {State::waiting, thread.fiber, meeting, key, value, source};
    yield();
    return thread.result;
}

// `bounds` packs a segment mask and a highest lane, as the operand `c` of shfl.sync does.
uint32_t shuffle(uint32_t mask, uint32_t value, uint32_t source, uint32_t bounds) {
    const uint32_t segment = bounds >> 8 & 31, highest = (kernel->lane & segment) | (bounds & 31 & ~segment);
    return meet(Meeting::shuffle, mask, value, source <= highest ? source : kernel->lane);
}

// Whether an address is in the thread's stack, a block of the device's heap, or the parameters.
bool is_private(const char* address) {
    const char *stack = kernel->thread().fiber->stack, *parameters = kernel->parameters.data();
    if (address >= stack && address < stack + stack_bytes) return true;
    if (auto after = kernel->heap.upper_bound(address); after != kernel->heap.begin()) {
        if (--after; address < after->first + after->second.size()) return true;
    }
    return address >= parameters && address < parameters + kernel->parameters.size();
}

bool is_constant(const char* address) {
    Dl_info code, data;
    dladdr(reinterpret_cast<void*>(kernel->function.code), &code);
    return dladdr(address, &data) && data.dli_fbase == code.dli_fbase;
}

Footprint* footprint_at(uint64_t address, uint64_t count) {
    for (Footprint& footprint : kernel->footprints) {
        if (footprint.allocation->holds(address, count)) return &footprint;
    }
    Lock lock(model.mutex);
    try {
        auto allocation = reach(kernel->operation, address, count, true);
        return &kernel->footprints.emplace_back(Footprint{allocation, allocation->bytes});
    } catch (const Refusal& refusal) {
        kernel->fault = refusal;
        return nullptr;
    }
}

}  // namespace

void run_kernel(Operation& operation, const CUfunc_st& function, unsigned blocks, unsigned block_size,
                const std::vector<char>& parameters) {
    Run run{operation, function, blocks, block_size, parameters};
    kernel = &run;
    unlocked(schedule);
    model.counts["last_atomics"] = run.atomics;
    for (Footprint& footprint : run.footprints) {
        for (Use use : {Use::read, Use::write, Use::atomic}) {
            for (const auto& [begin, end] : footprint.ranges[int(use)].all) {
                note_access(operation, *footprint.allocation, begin, end, use);
            }
        }
    }
    if (run.fault) throw *run.fault;
    require(run.heap.empty(), CUDA_ERROR_LAUNCH_FAILED, "a kernel ended without freeing what it allocated");
}

// Every load, store and atomic of a kernel passes its address through here.
EXPORT char* double_access(char* pointer, uint64_t count, uint64_t alignment, Use use) {
    const auto address = uint64_t(pointer);
    if (count == 0) return pointer;
    if (address % alignment) fail(CUDA_ERROR_MISALIGNED_ADDRESS, "uses a misaligned address");
    if (is_private(pointer)) return pointer;
    if (use == Use::atomic && kernel->one_in(8)) yield();  // so that threads interleave, and spin locks make progress
    Footprint* footprint = footprint_at(address, count);
    if (!footprint && use == Use::read && is_constant(pointer)) return kernel->fault.reset(), pointer;
    if (!footprint) yield();
    const uint64_t offset = address - footprint->allocation->address;
    footprint->ranges[int(use)].add({offset, offset + count});
    kernel->atomics += use == Use::atomic && footprint->allocation->kind != Kind::pinned;
    return footprint->bytes.get() + offset;
}

EXPORT char* double_malloc(size_t bytes) {
    Lock lock(model.mutex);
    size_t used = bytes;
    for (const auto& [address, block] : kernel->heap) used += block.size();
    if (used > std::max<size_t>(model.counts["heap_limit"], 8 << 20)) return nullptr;
    ++model.counts["heap_blocks"];
    std::vector<char> block(bytes, char(0xcd));
    char* address = block.data();
    kernel->heap.emplace(address, std::move(block));
    return address;
}

EXPORT void double_free(char* address) {
    if (!kernel->heap.erase(address)) fail(CUDA_ERROR_ILLEGAL_ADDRESS, "frees what it did not allocate");
}

EXPORT uint32_t double_read_ptx_sreg_tid_x() { return kernel->warp->first_thread + kernel->lane; }
EXPORT uint32_t double_read_ptx_sreg_ntid_x() { return kernel->block_size; }
EXPORT uint32_t double_read_ptx_sreg_ctaid_x() { return kernel->warp->block; }
EXPORT uint32_t double_read_ptx_sreg_nctaid_x() { return kernel->blocks; }
EXPORT uint32_t double_read_ptx_sreg_laneid() { return kernel->lane; }
EXPORT void double_membar_gl() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
EXPORT void double_membar_sys() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

EXPORT uint32_t double_activemask() {
    return meet(Meeting::active_mask, uint32_t(uintptr_t(__builtin_return_address(0))), 0, 0);
}

// Only the lowest bit of LLVM's `i1` is defined.
EXPORT uint32_t double_vote_all_sync(uint32_t mask, uint32_t vote) {
    return meet(Meeting::vote_all, mask, vote & 1, 0);
}

EXPORT uint32_t double_shfl_sync_bfly_i32(uint32_t mask, uint32_t value, uint32_t flip, uint32_t bounds) {
    return shuffle(mask, value, kernel->lane ^ (flip & 31), bounds);
}

EXPORT uint32_t double_shfl_sync_idx_i32(uint32_t mask, uint32_t value, uint32_t lane, uint32_t bounds) {
    const uint32_t segment = bounds >> 8 & 31;
    return shuffle(mask, value, (kernel->lane & segment) | (lane & 31 & ~segment), bounds);
}
