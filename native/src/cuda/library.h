// Loading the driver, and calling it.
#pragma once

#include "core/error.h"
#include "cuda/driver.h"

namespace treadle::cuda {

// Valid once `load_driver` has returned.
extern Driver driver;

// Needs the state lock. Throws if there is no usable driver, and tries again only for another TREADLE_CUDA_DRIVER.
void load_driver();
// 0 until the driver is loaded.
int driver_version();
// True in a child that was forked after the driver was loaded, which cannot use it.
bool is_inherited();

[[noreturn]] void fail(const char* function, CUresult result, const char* detail = "");
void refuse_inherited();

// Throws for any result but success and `expected`. False for the latter.
template <class Signature, class... Arguments>
bool call_expecting(CUresult expected, const Function<Signature>& function, Arguments... arguments) {
    refuse_inherited();
    const CUresult result = function.address(arguments...);
    if (result != CUDA_SUCCESS && result != expected) fail(function.name, result);
    return result == CUDA_SUCCESS;
}

template <class Signature, class... Arguments>
void call(const Function<Signature>& function, Arguments... arguments) {
    call_expecting(CUDA_SUCCESS, function, arguments...);
}

inline CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace treadle::cuda
