#include "python/ordering.h"

#include <algorithm>
#include <cstdint>

#include "python/array.h"
#include "python/streams.h"
#include "python/support.h"

namespace treadle {
namespace {

// A CUstream. The default ones have the same handle on every device.
struct Handle {
    int ordinal;
    void* stream;

    // 0 and 1 both name the legacy default stream.
    bool is_legacy() const { return reinterpret_cast<uintptr_t>(stream) <= 1; }
    bool operator==(Handle other) const {
        return ordinal == other.ordinal && (stream == other.stream || (is_legacy() && other.is_legacy()));
    }
};

Handle handle_of(const tr_stream* stream) { return {tr_stream_device(stream), tr_stream_handle(stream)}; }

// In the usual case, a framework on the legacy stream beside one of our own, CUDA keeps the order by itself.
bool needs_event(const tr_stream* ours, Handle theirs) {
    const Handle own = handle_of(ours);
    return !(own == theirs) && !(own.ordinal == theirs.ordinal && theirs.is_legacy() && tr_stream_is_blocking(ours));
}

enum class Direction { ours_waits, theirs_waits };

// Orders one of our streams with each partner's stream, once.
class Fence {
public:
    Fence(tr_stream* ours, Direction direction) : ours_(ours), direction_(direction) {}

    bool add(PyObject* const* arrays, size_t count) {
        // A graph cannot depend on work outside it. Its launches are ordered instead.
        if (tr_capture_owner(ours_)) return true;
        for (size_t i = 0; i < count; ++i) {
            if (!add(array_of(arrays[i])) || !add(array_of(arrays[i])->grad)) return false;
        }
        return true;
    }

private:
    bool add(const Array* array) {
        if (array && size_of(array) == 0) return true;  // the array interface cannot even tell its device
        // Work on another device's memory is also ordered on that device's own stream, which is where its partners are.
        for (; array && array->place.ordinal == tr_stream_device(ours_); array = array->base) {
            if (array->source_type && !add(array->source_type, array->source)) return false;
            const bool waits_for_source = array->ready_on && direction_ == Direction::ours_waits;
            if (waits_for_source && !add(handle_of(native_stream(array->ready_on)))) return false;
            for (size_t i = 0; array->watcher_types && i < array->watcher_types->size(); ++i) {
                if (!add((*array->watcher_types)[i], Py_None)) return false;
            }
        }
        return true;
    }

    bool add(const TensorType* type, PyObject* tensor) {
        Handle theirs{tr_stream_device(ours_), nullptr};
        if (type->exchange && type->exchange->current_work_stream) {
            const int failed = type->exchange->current_work_stream(dlpack::cuda, theirs.ordinal, &theirs.stream);
            return !failed && add(theirs);
        }
        if (!type->current_stream) return true;
        PyObject* device = device_at(theirs.ordinal);
        const Owned<> answer(device ? PyObject_CallFunctionObjArgs(type->current_stream, tensor, device, nullptr)
                                    : nullptr);
        if (!answer || answer.get() == Py_None) return answer != nullptr;
        theirs.stream = PyLong_AsVoidPtr(answer.get());
        return !PyErr_Occurred() && add(theirs);
    }

    bool add(Handle theirs) {
        if (!needs_event(ours_, theirs) || std::find(done_.begin(), done_.end(), theirs) != done_.end()) return true;
        done_.push_back(theirs);
        void* const own = tr_stream_handle(ours_);
        return check(direction_ == Direction::ours_waits ? tr_order_handles(theirs.ordinal, own, theirs.stream)
                                                         : tr_order_handles(theirs.ordinal, theirs.stream, own));
    }

    tr_stream* const ours_;
    const Direction direction_;
    std::vector<Handle> done_;
};

bool check_stream(PyObject* stream) {
    if (!is_stream(stream)) PyErr_Format(PyExc_TypeError, "expected a Stream, not %R", Py_TYPE(stream));
    return is_stream(stream);
}

}  // namespace

bool wait_for_partners(PyObject* stream, PyObject* const* arrays, size_t count) {
    tr_stream* ours = native_stream(stream);
    return tr_stream_device(ours) == TR_CPU || Fence(ours, Direction::ours_waits).add(arrays, count);
}

bool hold_back_partners(PyObject* stream, PyObject* const* arrays, size_t count) {
    tr_stream* ours = native_stream(stream);
    return tr_stream_device(ours) == TR_CPU || Fence(ours, Direction::theirs_waits).add(arrays, count);
}

PyObject* order_after_partners(PyObject* self, PyObject* stream) {
    return none_if(check_stream(stream) && wait_for_partners(stream, &self, 1));
}

PyObject* order_before_partners(PyObject* self, PyObject* stream) {
    return none_if(check_stream(stream) && hold_back_partners(stream, &self, 1));
}

// Marks the memory as shared with another library. Given a stream of the array's device, makes the array ready on it,
// and then on `consumer`, a CUstream, unless that is None.
PyObject* lend(PyObject* self, PyObject* arguments) {
    PyObject *stream = nullptr, *consumer = Py_None;
    if (!PyArg_ParseTuple(arguments, "|OO", &stream, &consumer)) return nullptr;
    root_of(array_of(self))->is_shared = true;
    if (!stream) Py_RETURN_NONE;
    if (!check_stream(stream)) return nullptr;

    tr_stream* ours = native_stream(stream);
    if (tr_capture_owner(ours)) Py_RETURN_NONE;
    tr_block* block = device_block_of(self);
    if ((block && !check(tr_block_use(block, ours))) || !wait_for_partners(stream, &self, 1)) return nullptr;
    const Handle theirs =
        consumer == Py_None ? handle_of(ours) : Handle{tr_stream_device(ours), PyLong_AsVoidPtr(consumer)};
    if (PyErr_Occurred()) return nullptr;
    if (block && !check(without_gil([&] { return tr_limit_shared_blocks(theirs.ordinal, theirs.stream); })))
        return nullptr;
    if (needs_event(ours, theirs) && !check(tr_order_handles(theirs.ordinal, theirs.stream, tr_stream_handle(ours))))
        return nullptr;
    Py_RETURN_NONE;
}

}  // namespace treadle
