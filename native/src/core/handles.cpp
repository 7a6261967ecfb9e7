#include "core/handles.h"

#include <pthread.h>

#include <map>

#include "core/device.h"

namespace treadle {
namespace {

// The leases taken between two calls of `tr_handles_hold`, and the owners that wait for them and for earlier ones.
struct Period {
    size_t leases = 0;
    std::vector<void*> owners;
};

using Periods = std::map<uint64_t, Period>;

// All of this needs the state lock.
std::map<int32_t, Periods>& periods_by_device = *new std::map<int32_t, Periods>;
uint64_t now = 0;

// Pages of it cost nothing until they are written.
alignas(TR_ALIGNMENT) char host_table[handle_table_bytes];

// The CPU's launches are gone with their threads.
void reset_in_child() {
    guarded([] {
        for (auto& [start, period] : periods_by_device[TR_CPU]) {
            for (void* owner : period.owners) let_go(owner);
        }
        periods_by_device[TR_CPU].clear();
    });
    ++now;
}

[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, reset_in_child);

}  // namespace

HandleLease::HandleLease(int32_t device) : device_(device) {
    const StateLock lock;
    ++periods_by_device[device][period_ = now].leases;
}

HandleLease::~HandleLease() {
    locked([&] {
        Periods& periods = periods_by_device[device_];
        const auto own = periods.find(period_);
        if (own == periods.end() || --own->second.leases > 0) return;
        const std::vector<void*> owners = std::move(own->second.owners);
        const auto later = periods.erase(own);
        for (void* owner : owners) {
            later == periods.begin() ? let_go(owner) : std::prev(later)->second.owners.push_back(owner);
        }
    });
}

tr_handle_entry* host_handle_table() { return reinterpret_cast<tr_handle_entry*>(host_table); }

}  // namespace treadle

using namespace treadle;

tr_status tr_handles_hold(int32_t device, void* owner, int32_t* is_held) {
    return locked([&] {
        Periods& periods = periods_by_device[device];
        if ((*is_held = !periods.empty())) periods.rbegin()->second.owners.push_back(owner);
        ++now;
    });
}
