// Failures inside the core are exceptions, which become a status and a message at the C boundary.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "treadle.h"

namespace treadle {

struct Error : std::runtime_error {
    explicit Error(const std::string& message, tr_status status = TR_FAILED) : runtime_error(message), status(status) {}

    tr_status status;
};

void set_error_message(const char* message) noexcept;

// `function` returns a status or nothing.
template <class Function>
tr_status guarded(Function function) noexcept {
    try {
        if constexpr (std::is_void_v<decltype(function())>) {
            return function(), TR_OK;
        } else {
            return function();
        }
    } catch (const Error& error) {
        return set_error_message(error.what()), error.status;
    } catch (const std::bad_alloc&) {
        return set_error_message("out of host memory"), TR_OUT_OF_MEMORY;
    }
}

}  // namespace treadle
