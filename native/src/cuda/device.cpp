#include "cuda/device.h"

#include <algorithm>
#include <utility>

#include "core/polling.h"

namespace treadle::cuda {
namespace {

const std::vector<CudaDevice*>& all_devices() {
    static std::vector<CudaDevice*>* devices = nullptr;
    const StateLock lock;
    if (devices) return *devices;
    load_driver();
    int count;
    call(driver.cuDeviceGetCount, &count);
    std::vector<CudaDevice*> found;
    for (int ordinal = 0; ordinal < count; ++ordinal) found.push_back(new CudaDevice(ordinal));
    return *(devices = new std::vector(std::move(found)));
}

void set_pool_access(CudaDevice& target, CudaDevice& peer, bool enable) {
    if (!target.properties.has_pools) return;
    CUmemoryPool pool;
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, peer.ordinal},
                                 enable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE};
    call(driver.cuDeviceGetMemPool, &pool, target.handle);
    call(driver.cuMemPoolSetAccess, pool, &access, 1);
}

}  // namespace

CudaDevice::CudaDevice(int32_t ordinal) : Device(ordinal) {
    call(driver.cuDeviceGet, &handle, ordinal);
    const auto attribute = [&](int which) {
        int value;
        call(driver.cuDeviceGetAttribute, &value, which, handle);
        return value;
    };
    CUuuid uuid;
    size_t total_memory;
    call(driver.cuDeviceGetName, properties.name, static_cast<int>(sizeof properties.name) - 1, handle);
    call(driver.cuDeviceGetUuid, &uuid, handle);
    call(driver.cuDeviceTotalMem, &total_memory, handle);
    std::copy_n(uuid.bytes, sizeof uuid.bytes, properties.uuid);
    properties.total_memory = total_memory;
    properties.arch = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    properties.sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    properties.threads_per_sm = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
    properties.pci_domain = attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID);
    properties.pci_bus = attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID);
    properties.pci_device = attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID);
    properties.has_uva = attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
    properties.has_pools = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
}

CudaDevice& CudaDevice::at(int32_t ordinal) {
    const auto& devices = all_devices();
    if (static_cast<size_t>(ordinal) >= devices.size()) throw Error("there is no cuda:" + std::to_string(ordinal));
    return *devices[ordinal];
}

// ---- The context ----

CUcontext CudaDevice::context() {
    refuse_inherited();
    if (has_context()) return context_;
    const StateLock lock;
    if (has_context()) return context_;
    if (!properties.has_uva) throw Error(alias() + " lacks unified addressing, which Treadle needs");
    CUcontext primary;
    call(driver.cuDevicePrimaryCtxRetain, &primary, handle);
    return context_ = primary;
}

void CudaDevice::Scope::enter(CUcontext context) {
    CUcontext current;
    call(driver.cuCtxGetCurrent, &current);
    if (current != context) {
        call(driver.cuCtxPushCurrent, context);
        pushed_ = true;
    }
    int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    call(driver.cuThreadExchangeStreamCaptureMode, &mode);
    saved_mode_ = mode;
}

void CudaDevice::Scope::leave() {
    const CUresult restored = saved_mode_ ? driver.cuThreadExchangeStreamCaptureMode.address(&*saved_mode_) : 0;
    if (CUcontext popped; pushed_) call(driver.cuCtxPopCurrent, &popped);
    if (restored != CUDA_SUCCESS) fail(driver.cuThreadExchangeStreamCaptureMode.name, restored);
}

// ---- Streams and events ----

std::shared_ptr<Stream> CudaDevice::default_stream() {
    if (!default_) default_ = CudaStream::create(*this, CU_STREAM_DEFAULT, 0);
    return default_;
}

std::shared_ptr<Stream> CudaDevice::create_stream(int32_t priority) {
    return CudaStream::create(*this, CU_STREAM_DEFAULT, priority);
}

CudaStream& CudaDevice::private_stream(std::shared_ptr<CudaStream>& slot) {
    if (!slot) slot = CudaStream::create(*this, CU_STREAM_NON_BLOCKING, 0);
    return *slot;
}

std::shared_ptr<Event> CudaDevice::create_event(bool timed, void* handle) {
    return std::make_shared<CudaEvent>(*this, timed, static_cast<CUevent>(handle));
}

// ---- Waiting ----

bool CudaDevice::is_idle(bool strict) {
    const StateLock lock;
    bool idle = true;
    for (const auto& weak : streams) {
        const std::shared_ptr<CudaStream> stream = weak.lock();
        if (!stream) continue;
        if (!stream->is_capturing()) {
            idle = idle && stream->is_idle();
        } else if (strict) {
            throw Error("cannot wait for " + alias() + " while one of its streams is being captured");
        }
    }
    return idle;
}

bool CudaDevice::wait(Deadline deadline) {
    if (!has_context()) return true;
    if (!poll_until(deadline, [&] { return is_idle(true); })) return false;
    synchronize_context();
    return true;
}

void CudaDevice::synchronize_context() {
    std::vector<tr_block*> blocks;
    {
        const StateLock lock;
        blocks.swap(shared_blocks);
    }
    const tr_status status = guarded([&] { within([] { call(driver.cuCtxSynchronize); }); });
    if (const StateLock lock; status == TR_OK) {
        std::for_each(blocks.begin(), blocks.end(), free_idle_block);
    } else {
        shared_blocks.insert(shared_blocks.end(), blocks.begin(), blocks.end());
        throw Error(tr_error_message(), status);
    }
    free_idle_pinned_blocks();
}

bool CudaDevice::is_capturing() {
    return std::any_of(streams.begin(), streams.end(), [](const auto& weak) {
        const auto stream = weak.lock();
        return stream && stream->is_capturing();
    });
}

bool CudaDevice::cancel(Deadline deadline) {
    refuse_inherited();
    if (const StateLock lock; !log_) return true;
    bool idle = false;
    __atomic_store_n(&log_->stop, 1, __ATOMIC_SEQ_CST);
    const tr_status status = guarded([&] { idle = poll_until(deadline, [&] { return is_idle(false); }); });
    __atomic_store_n(&log_->stop, 0, __ATOMIC_SEQ_CST);
    if (status != TR_OK) throw Error(tr_error_message(), status);
    return idle;
}

}  // namespace treadle::cuda

treadle::Device& treadle::cuda_device(int32_t ordinal) { return cuda::CudaDevice::at(ordinal); }

using namespace treadle;
using namespace treadle::cuda;

int32_t tr_cuda_device_count(void) {
    size_t count = 0;
    guarded([&] {
        if (!(count = all_devices().size())) throw Error("the CUDA driver found no device");
    });
    return static_cast<int32_t>(count);
}

int32_t tr_cuda_driver_version(void) { return driver_version(); }

tr_status tr_device_describe(int32_t device, tr_device_properties* properties) {
    return guarded([&] { *properties = CudaDevice::at(device).properties; });
}

tr_status tr_device_free_memory(int32_t device, uint64_t* bytes) {
    return guarded([&] {
        size_t free, total;
        CudaDevice::at(device).within([&] { call(driver.cuMemGetInfo, &free, &total); });
        *bytes = free;
    });
}

tr_status tr_device_context(int32_t device, void** context) {
    return guarded([&] { *context = CudaDevice::at(device).context(); });
}

int32_t tr_device_has_context(int32_t device) {
    bool has = false;
    if (driver_version() > 0 && !is_inherited()) guarded([&] { has = CudaDevice::at(device).has_context(); });
    return has;
}

int32_t tr_device_is_capturing(int32_t device) {
    bool capturing = false;
    locked([&] { capturing = CudaDevice::at(device).is_capturing(); });
    return capturing;
}

tr_status tr_device_of_address(const void* address, int32_t* device) {
    return guarded([&] {
        all_devices();
        unsigned type;
        call(driver.cuPointerGetAttribute, &type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address_of(address));
        *device = TR_CPU;
        if (type == CU_MEMORYTYPE_HOST) return;
        call(driver.cuPointerGetAttribute, device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address_of(address));
    });
}

// ---- Peers ----

tr_status tr_peer_supported(int32_t target, int32_t peer, int32_t* supported) {
    return guarded([&] {
        call(driver.cuDeviceCanAccessPeer, supported, CudaDevice::at(peer).handle, CudaDevice::at(target).handle);
    });
}

tr_status tr_peer_enable(int32_t target_ordinal, int32_t peer_ordinal, int32_t enable) {
    return locked([&] {
        CudaDevice &target = CudaDevice::at(target_ordinal), &peer = CudaDevice::at(peer_ordinal);
        target.peers.erase(std::remove(target.peers.begin(), target.peers.end(), peer_ordinal), target.peers.end());
        peer.within([&] {
            // A framework may have made the same change already.
            if (enable) {
                call_expecting(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, driver.cuCtxEnablePeerAccess, target.context(),
                               0);
            } else {
                call_expecting(CUDA_ERROR_PEER_ACCESS_NOT_ENABLED, driver.cuCtxDisablePeerAccess, target.context());
            }
            set_pool_access(target, peer, enable);
        });
        if (enable) target.peers.push_back(peer_ordinal);
    });
}

int32_t tr_peer_enabled(int32_t target, int32_t peer) {
    bool enabled = false;
    locked([&] {
        const auto& peers = CudaDevice::at(target).peers;
        enabled = std::count(peers.begin(), peers.end(), peer) > 0;
    });
    return enabled;
}
