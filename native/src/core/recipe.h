// Traced work that can be replayed on any buffers, from any thread, without Python.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <vector>

#include "treadle.h"

namespace treadle {

// Machine code for one kind of launch on one device. It borrows what it points to.
struct Code {
    int32_t device;
    decltype(tr_variant::admits) admits;
    const tr_variant* variant;       // on the CPU
    tr_history* history;             // likewise
    const tr_device_kernel* kernel;  // on CUDA
    uint64_t tag;                    // likewise
};

struct Step {
    enum Kind : char { launch = 'l', copy = 'c', fill = 'f' };

    // The block holds an offset at `at`, to which the buffer's address is added.
    struct Relocation {
        size_t at, buffer;
    };
    // The block takes these bytes from the constants of a replay, if it has any.
    struct Patch {
        size_t at, from, size;
    };
    // The block of a copy or a fill, whose element follows. On CUDA they are dense, and `shape[0]` counts elements.
    struct Transfer {
        tr_array target, source;
        int64_t rank, element_size, target_device;
    };

    Kind kind;
    std::vector<char> block;
    std::vector<Relocation> relocations;
    std::vector<Patch> patches;

    // These concern a launch.
    size_t kernel;
    tr_grid grid;
    int64_t max_blocks, block_dim;
};

// Whoever replays a recipe. A method that returns false ends the replay with TR_INTERRUPTED.
class Host {
public:
    // Finds or compiles code that admits this launch.
    virtual bool find_code(const Step& step, const char* block, int32_t device, Code& code) = 0;
    virtual bool print(const Step& step, const tr_report* reports, size_t count) = 0;
    virtual void fault(const Step& step, const char* block, const tr_report& report) = 0;
    // Called, perhaps often, once the replay may last for more than microseconds.
    virtual void expect_delay() {}
    virtual bool may_go_on() { return true; }

protected:
    ~Host() = default;
};

class Recipe {
public:
    // One axis of a batch. Each trip moves every buffer on by its stride.
    struct Loop {
        int64_t count;
        std::vector<int64_t> strides;
    };

    // The steps, in order. Those from `first_looped` on run once for each trip of the loops, which are outermost first.
    std::vector<Step> steps;
    size_t first_looped = 0;
    std::vector<Loop> loops;
    std::vector<int64_t> sizes;  // of the buffers, in bytes; the last is scratch

    int device = TR_CPU;      // on which it was traced
    int is_bound = 0;         // it holds memory there, so another device of that kind will not do
    int uses_own_memory = 0;  // besides its buffers
    int is_exclusive = 0;     // it writes such memory, so replays take turns
    int is_watched = 0;       // on CUDA, its caller should wait for it

    void set_kernel_count(size_t count) { kernels_.resize(count); }

    // `stream` is null for the CPU, where the work is done on return. `constants` may be null.
    tr_status replay(char* const* buffers, const char* constants, tr_stream* stream, Host& host) noexcept;
    // Finds the code for buffers that lie apart, as a replay's do, and runs nothing.
    tr_status prepare(int32_t device, Host& host) noexcept;

private:
    // A list that grows at its head while other threads read it.
    class Codes {
    public:
        ~Codes();
        const Code* find(int32_t device, const tr_grid& grid, const char* block) const;
        const Code* add(const Code& code);

    private:
        struct Node {
            Code code;
            Node* next;
        };
        std::atomic<Node*> head_{nullptr};
    };

    class Replay;

    std::deque<Codes> kernels_;
};

}  // namespace treadle
