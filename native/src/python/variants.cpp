#include "python/variants.h"

#include <new>

#include "python/arguments.h"
#include "python/observer.h"

namespace treadle {
namespace {

PyObject* block_bytes(const Variants::Request& request) {
    return PyBytes_FromStringAndSize(request.block, request.block_size);
}

template <class Variant>
Variant* append(std::list<Variant>& variants, const Variant& variant) try {
    return &variants.emplace_back(variant);
} catch (const std::bad_alloc&) {
    return PyErr_NoMemory(), nullptr;
}

}  // namespace

HostVariant* Variants::add_for_host(const Request& request) {
    const Owned<> fields(
        PyObject_CallMethod(request.plan, "specialise", "NN", extent_tuple(request.grid), block_bytes(request)));
    tr_variant code;
    unsigned long long admits, run, sums;
    if (!fields || !PyArg_ParseTuple(fields.get(), "KKipddpK", &admits, &run, &code.lanes, &code.has_loops, &code.cost,
                                     &code.atomic_cost, &code.uses_handles, &sums)) {
        return nullptr;
    }
    code.admits = reinterpret_cast<decltype(code.admits)>(admits);
    code.run = reinterpret_cast<decltype(code.run)>(run);
    code.sums = reinterpret_cast<const tr_sums*>(sums);
    if (!code.admits(&request.grid, request.block)) return broken_promise("specialise"), nullptr;
    return append(host_, {code, {}});
}

const DeviceVariant* Variants::add_for_device(const Request& request, int32_t device) {
    const Owned<> fields(PyObject_CallMethod(request.plan, "specialise_cuda", "iNN", device, extent_tuple(request.grid),
                                             block_bytes(request)));
    unsigned long long admits, function;
    int max_block, uses_handles;
    if (!fields || !PyArg_ParseTuple(fields.get(), "KKip", &admits, &function, &max_block, &uses_handles))
        return nullptr;
    const DeviceVariant variant{reinterpret_cast<decltype(tr_variant::admits)>(admits),
                                {reinterpret_cast<void*>(function), device, max_block, uses_handles}};
    if (!variant.admits(&request.grid, request.block)) return broken_promise("specialise_cuda"), nullptr;
    return append(devices_, variant);
}

uint64_t Variants::tag(PyObject* plan) {
    if (tag_) return tag_;
    const Owned<> answer(PyObject_CallMethod(plan, "tag", nullptr));
    if (unsigned long long tag; answer && PyArg_Parse(answer.get(), "K", &tag)) tag_ = tag;
    return tag_;
}

}  // namespace treadle
