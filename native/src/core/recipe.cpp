#include "core/recipe.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <mutex>
#include <utility>

#include "core/device.h"

namespace treadle {
namespace {

// Brief steps add up, so the host hears from the replay after this many, and then by the clock.
constexpr size_t steps_per_clock_reading = 64;
constexpr std::chrono::milliseconds check_interval{20};
constexpr int64_t long_transfer_bytes = 64 << 10;

// A copy of some items, on the stack when there are few.
template <class Item, size_t stack_count>
class Copy {
public:
    Copy(const Item* items, size_t count) {
        if (count > stack_count) heap_.resize(count);
        std::copy_n(items, count, data = count > stack_count ? heap_.data() : stack_);
    }

    Item* data;

private:
    alignas(16) Item stack_[stack_count];
    std::vector<Item> heap_;
};

std::mutex& exclusive_turn() {
    static std::mutex& mutex = *new std::mutex;  // XLA's threads may outlive static objects
    return mutex;
}

}  // namespace

Recipe::Codes::~Codes() {
    for (Node* node = head_; node;) delete std::exchange(node, node->next);
}

const Code* Recipe::Codes::find(int32_t device, const tr_grid& grid, const char* block) const {
    for (const Node* node = head_.load(std::memory_order_acquire); node; node = node->next) {
        if (node->code.device == device && node->code.admits(&grid, block)) return &node->code;
    }
    return nullptr;
}

const Code* Recipe::Codes::add(const Code& code) {
    Node* node = new Node{code, head_};
    while (!head_.compare_exchange_weak(node->next, node)) {
    }
    return &node->code;
}

class Recipe::Replay : tr_observer {
public:
    Replay(Recipe& recipe, const char* constants, int32_t device, tr_stream* stream, Host& host, bool is_dry)
        : tr_observer{on_interrupted, on_print, on_fault},
          recipe_(recipe),
          constants_(constants),
          device_(device),
          stream_(stream),
          host_(host),
          is_dry_(is_dry) {}

    tr_status run(char* const* buffers) {
        const tr_status status = run_steps(0, recipe_.first_looped, buffers);
        return status == TR_OK ? run_loops(is_dry_ ? recipe_.loops.size() : 0, buffers) : status;
    }

private:
    tr_status run_loops(size_t depth, char* const* buffers) {
        if (depth == recipe_.loops.size()) return run_steps(recipe_.first_looped, recipe_.steps.size(), buffers);
        const Loop& loop = recipe_.loops[depth];
        const Copy<char*, 32> moved{buffers, recipe_.sizes.size()};
        for (int64_t trip = 0; trip < loop.count; ++trip) {
            if (const tr_status status = run_loops(depth + 1, moved.data); status != TR_OK) return status;
            for (size_t i = 0; i < loop.strides.size(); ++i) moved.data[i] += loop.strides[i];
        }
        return TR_OK;
    }

    tr_status run_steps(size_t begin, size_t end, char* const* buffers) {
        for (size_t i = begin; i < end; ++i) {
            if (++steps_done_ % steps_per_clock_reading == 0 && !check_in()) return TR_INTERRUPTED;
            if (const tr_status status = run_step(recipe_.steps[i], buffers); status != TR_OK) return status;
        }
        return TR_OK;
    }

    bool check_in() {
        host_.expect_delay();
        const Deadline now = Deadline::clock::now();
        if (next_check_ == Deadline{}) next_check_ = now + check_interval;
        if (now < next_check_) return true;
        next_check_ = now + check_interval;
        return host_.may_go_on();
    }

    tr_status run_step(const Step& step, char* const* buffers) {
        const Copy<char, 2048> block{step.block.data(), step.block.size()};
        for (const auto [at, buffer] : step.relocations) {
            uintptr_t address;
            std::memcpy(&address, block.data + at, sizeof address);
            address += reinterpret_cast<uintptr_t>(buffers[buffer]);
            std::memcpy(block.data + at, &address, sizeof address);
        }
        if (constants_) {
            for (const auto [at, from, size] : step.patches) std::memcpy(block.data + at, constants_ + from, size);
        }
        if (step.kind == Step::launch) return launch(step, block.data);
        if (is_dry_) return TR_OK;
        Step::Transfer transfer;
        std::memcpy(&transfer, block.data, sizeof transfer);
        const char* element = step.kind == Step::fill ? block.data + sizeof transfer : nullptr;
        return stream_ ? transfer_on_device(transfer, element) : transfer_on_host(transfer, element);
    }

    tr_status launch(const Step& step, const char* block) {
        Codes& codes = recipe_.kernels_[step.kernel];
        const Code* code = codes.find(device_, step.grid, block);
        if (!code) {
            Code found;
            if (!host_.find_code(step, block, device_, found)) return TR_INTERRUPTED;
            code = codes.add(found);
        }
        if (is_dry_) return TR_OK;
        if (stream_) {
            const tr_device_launch launch{step.grid,      block,           step.block.size(), code->kernel,
                                          step.block_dim, step.max_blocks, code->tag};
            return tr_enqueue_device_launch(stream_, &launch);
        }
        const tr_launch launch{step.grid, block, code->variant, code->history};
        if (!tr_is_brief(&launch)) host_.expect_delay();
        step_ = &step, block_ = block;
        const tr_status status = tr_run(&launch, this);
        if (status == TR_OUT_OF_MEMORY) throw std::bad_alloc{};
        return status;
    }

    tr_status transfer_on_host(const Step::Transfer& transfer, const char* element) {
        const auto& [target, source, rank, element_size, target_device] = transfer;
        int64_t bytes = element_size;
        for (int axis = 0; axis < rank; ++axis) bytes *= target.shape[axis];
        if (bytes >= long_transfer_bytes) host_.expect_delay();
        if (element) {
            tr_fill(&target, rank, element, element_size);
        } else if (tr_copy(&target, &source, rank, element_size) != TR_OK) {
            throw std::bad_alloc{};
        }
        return TR_OK;
    }

    tr_status transfer_on_device(const Step::Transfer& transfer, const char* element) {
        const auto& [target, source, rank, element_size, target_device] = transfer;
        if (!element) {
            const int32_t device = target_device == TR_CPU ? TR_CPU : device_;
            return tr_enqueue_memcpy(stream_, target.data, device, source.data, target.shape[0] * element_size);
        }
        uint32_t value = 0;
        std::memcpy(&value, element, element_size);
        return tr_enqueue_memset(stream_, target.data, value, element_size, target.shape[0]);
    }

    static Replay& of(tr_observer* self) { return *static_cast<Replay*>(self); }

    static int32_t on_interrupted(tr_observer* self) { return !of(self).host_.may_go_on(); }

    static int32_t on_print(tr_observer* self, const tr_report* reports, size_t count) {
        return !of(self).host_.print(*of(self).step_, reports, count);
    }

    static void on_fault(tr_observer* self, const tr_report* report) {
        of(self).host_.fault(*of(self).step_, of(self).block_, *report);
    }

    Recipe& recipe_;
    const char* const constants_;
    const int32_t device_;
    tr_stream* const stream_;
    Host& host_;
    const bool is_dry_;
    size_t steps_done_ = 0;
    Deadline next_check_{};
    const Step* step_ = nullptr;  // the launch that is running
    const char* block_ = nullptr;
};

tr_status Recipe::replay(char* const* buffers, const char* constants, tr_stream* stream, Host& host) noexcept {
    return guarded([&] {
        std::unique_lock turn{exclusive_turn(), std::defer_lock};
        if (is_exclusive) host.expect_delay(), turn.lock();
        return Replay{*this, constants, stream ? tr_stream_device(stream) : TR_CPU, stream, host, false}.run(buffers);
    });
}

tr_status Recipe::prepare(int32_t device, Host& host) noexcept {
    return guarded([&] {
        std::vector<char*> buffers;  // beyond any real address, and so apart from the recipe's own memory too
        for (uintptr_t i = 0; i < sizes.size(); ++i) buffers.push_back(reinterpret_cast<char*>((i + 4096) << 46));
        return Replay{*this, nullptr, device, nullptr, host, true}.run(buffers.data());
    });
}

}  // namespace treadle
