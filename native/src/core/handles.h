// Launches that look handles up, so that what they might reach is freed only after them.
#pragma once

#include <cstdint>

#include "treadle.h"

namespace treadle {

inline constexpr size_t handle_table_bytes = size_t{TR_HANDLE_SLOTS} * sizeof(tr_handle_entry) + TR_MAX_RECORD_BYTES;

// While one exists, the owners given to `tr_handles_hold` on its device since it was made are held.
class HandleLease {
public:
    explicit HandleLease(int32_t device);
    HandleLease(const HandleLease&) = delete;
    ~HandleLease();

private:
    const int32_t device_;
    uint64_t period_;
};

tr_handle_entry* host_handle_table();

}  // namespace treadle
