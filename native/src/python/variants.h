// The machine code that a plan has so far. It asks the Python half for more when none admits a launch.
#pragma once

#include <Python.h>

#include <list>

#include "treadle.h"

namespace treadle {

struct HostVariant {
    tr_variant code;
    tr_history history;
};

struct DeviceVariant {
    decltype(tr_variant::admits) admits;
    tr_device_kernel code;
};

// Methods that return null or zero have set an exception.
class Variants {
public:
    // A launch that needs code.
    struct Request {
        PyObject* plan;
        const tr_grid& grid;
        const char* block;
        size_t block_size;
    };

    HostVariant* for_host(const Request& request) {
        for (HostVariant& variant : host_) {
            if (variant.code.admits(&request.grid, request.block)) return &variant;
        }
        return add_for_host(request);
    }

    const DeviceVariant* for_device(const Request& request, int32_t device) {
        for (const DeviceVariant& variant : devices_) {
            if (variant.code.device == device && variant.admits(&request.grid, request.block)) return &variant;
        }
        return add_for_device(request, device);
    }

    // Marks the reports of queued launches.
    uint64_t tag(PyObject* plan);

private:
    HostVariant* add_for_host(const Request& request);
    const DeviceVariant* add_for_device(const Request& request, int32_t device);

    // Running and queued launches point into these.
    std::list<HostVariant> host_;
    std::list<DeviceVariant> devices_;
    uint64_t tag_ = 0;
};

}  // namespace treadle
