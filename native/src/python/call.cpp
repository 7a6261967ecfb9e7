// One launch of a plan, from its Python arguments to its end: where it runs, and on which stream.
#include "python/guards.h"
#include "python/observer.h"
#include "python/partners.h"
#include "python/plan.h"
#include "python/recording.h"
#include "python/streams.h"
#include "python/work.h"

namespace treadle {
namespace {

// Methods that return false have set an exception.
class Call {
public:
    Call(PyObject* plan, Items inputs, Items outputs, const Placement& placement)
        : plan_(plan), arguments_(plan_of(plan).signature, inputs, outputs), placement_(placement) {}

    bool run(PyObject* dim) {
        if (!arguments_.is_valid() || !read_dim(dim) || !arguments_.pack(plan_) || !choose_device()) return false;
        if (!grid_.extent[0] || !grid_.extent[1] || !grid_.extent[2] || !grid_.extent[3]) return true;
        if (open_recorders || armed_guards) {
            const Offer offer = offer_to_tapes(plan_, grid_, arguments_, placement_);
            if (offer != Offer::declined) return offer == Offer::taken;
        }
        if (placement_.needs_no_stream()) return run_now();

        const Owned<> stream(placement_.find_stream());
        if (!stream) return false;
        return tr_stream_is_immediate(native_stream(stream.get())) ? run_now() : enqueue(stream.get());
    }

private:
    bool read_dim(PyObject* dim) {
        if (packing::read_usual_dim(dim, grid_)) return true;
        const Owned<> extent(PyObject_CallMethod(plan_, "extent", "(O)", dim));
        return extent && (packing::read_usual_dim(extent.get(), grid_) || broken_promise("extent"));
    }

    // Python decides when there are no arrays, or some are elsewhere.
    bool choose_device() {
        int32_t &device = placement_.device, found = device;
        bool agree = true;
        arguments_.for_each(Field::arrays, [&](PyObject* array) {
            const int32_t ordinal = ordinal_of(array);
            if (found == Placement::unset) found = ordinal;
            agree &= ordinal == found;
            ++array_count_;
        });
        if (agree && found != Placement::unset) return device = found, true;

        PyObject* wanted = device == Placement::unset ? Py_NewRef(Py_None) : PyLong_FromLong(device);
        const Owned<> chosen(PyObject_CallMethod(plan_, "place", "NN", wanted, arguments_.values()));
        return chosen && PyArg_Parse(chosen.get(), "i", &device);
    }

    bool run_now() {
        HostVariant* variant = variants().for_host(request());
        if (!variant) return false;
        FirstError error;
        run_observed(record_for(*variant), arguments_.block_size(), plan_, error);
        arguments_.for_each(Field::written, [&](PyObject* array) {  // a launch that failed may have written too
            if (!notify_written(array)) error.keep();
        });
        if (variant->code.uses_handles) release_finished();  // what died during the launch
        return error.raise_if_any();
    }

    bool enqueue(PyObject* stream) {
        const uint64_t tag = variants().tag(plan_);
        if (!tag || (graph_of(stream) && !keep_objects(stream))) return false;
        if (PyObject* trace = trace_of(stream))
            return hand_over(trace) && submit(stream, nullptr, [] { return TR_OK; });
        return placement_.device == TR_CPU ? enqueue_on_host(stream, tag) : enqueue_on_device(stream, tag);
    }

    bool enqueue_on_host(PyObject* stream, uint64_t tag) {
        HostVariant* variant = variants().for_host(request());
        if (!variant) return false;
        const tr_launch launch = record_for(*variant);
        return submit(stream, plan_,
                      [&] { return tr_enqueue_launch(native_stream(stream), &launch, arguments_.block_size(), tag); });
    }

    bool enqueue_on_device(PyObject* stream, uint64_t tag) {
        const DeviceVariant* variant = variants().for_device(request(), placement_.device);
        if (!variant) return false;
        PyObject* graph = variant->code.uses_handles ? graph_of(stream) : nullptr;
        if (graph && PyObject_SetAttrString(graph, "_uses_handles", Py_True) != 0) return false;
        const tr_device_launch launch{grid_,
                                      arguments_.block(),
                                      arguments_.block_size(),
                                      &variant->code,
                                      placement_.block_dim,
                                      placement_.max_blocks,
                                      tag};
        tr_stream* native = native_stream(stream);
        // The driver waits when its own queue is full.
        return submit(stream, nullptr,
                      [&] { return without_gil([&] { return tr_enqueue_device_launch(native, &launch); }); });
    }

    // A trace needs no code yet, since it may drop the launch.
    bool hand_over(PyObject* trace) {
        return succeeded(PyObject_CallMethod(trace, "launched", "ONNLL", plan_, extent_tuple(grid_),
                                             arguments_.block_bytes(), placement_.max_blocks, placement_.block_dim));
    }

    // For a graph. Queued work needs no more than its lease on the handle table.
    bool keep_objects(PyObject* stream) {
        bool kept = true;
        arguments_.for_each(Field::objects, [&](PyObject* object) { kept = kept && keep_alive(stream, &object, 1); });
        return kept;
    }

    // The work needs `owner`, if there is one, besides its arrays.
    template <class Submit>
    bool submit(PyObject* stream, PyObject* owner, Submit submit) {
        Scratch<PyObject*, 64> arrays{array_count_};
        if (!arrays.data) return false;
        size_t count = 0;
        arguments_.for_each(Field::arrays, [&](PyObject* array) { arrays.data[count++] = array; });
        if (!begin_work(stream, arrays.data, count) || !check(submit())) return false;
        FirstError error;
        if (!end_work(stream, arrays.data, count, owner)) error.keep();
        arguments_.for_each(Field::written, [&](PyObject* array) {
            if (!report_write(stream, array)) error.keep();
        });
        // The plan stands for what handles lead to.
        if (plan_of(plan_).signature.writes_indirectly && !report_write(stream, plan_)) error.keep();
        return error.raise_if_any();
    }

    Variants& variants() const { return plan_of(plan_).variants; }
    Variants::Request request() const { return {plan_, grid_, arguments_.block(), arguments_.block_size()}; }
    tr_launch record_for(HostVariant& variant) const {
        return {grid_, arguments_.block(), &variant.code, &variant.history};
    }

    PyObject* const plan_;
    Arguments arguments_;
    Placement placement_;
    size_t array_count_ = 0;
    tr_grid grid_;
};

}  // namespace

PyObject* launch_plan(PyObject* plan, PyObject* dim, Items inputs, Items outputs, const Placement& placement) {
    Call call{plan, inputs, outputs, placement};
    return none_if(without_unwinding([&] { return call.run(dim); }));
}

}  // namespace treadle
