#include "python/observer.h"

namespace treadle {
namespace {

PyObject* values_tuple(const tr_report& report) {
    return make_tuple(report.count, [&](Py_ssize_t i) { return PyLong_FromUnsignedLongLong(report.values[i]); });
}

class Observer : tr_observer {
public:
    Observer(const tr_launch& launch, size_t block_size, PyObject* plan, FirstError& error)
        : tr_observer{on_interrupted, on_print, on_fault},
          launch_(launch),
          block_size_(block_size),
          plan_(plan),
          error_(error) {}

    tr_status run() {
        // Beside a busy Python thread, getting the GIL back takes milliseconds.
        if (tr_is_brief(&launch_)) return tr_run(&launch_, this);
        released_ = PyEval_SaveThread();
        const tr_status status = tr_run(&launch_, this);
        PyEval_RestoreThread(released_);
        return status;
    }

private:
    // `function` returns false with an exception set. The result is non-zero if it did.
    template <class Function>
    int32_t with_gil(Function function) {
        return without_unwinding([&] {
            if (released_) PyEval_RestoreThread(released_);
            const bool is_done = function();
            if (!is_done) error_.keep();
            if (released_) PyEval_SaveThread();
            return !is_done;
        });
    }

    static int32_t on_interrupted(tr_observer* self) {
        return static_cast<Observer*>(self)->with_gil([] { return PyErr_CheckSignals() == 0; });
    }

    static int32_t on_print(tr_observer* self, const tr_report* reports, size_t count) {
        Observer& observer = *static_cast<Observer*>(self);
        return observer.with_gil([&] { return print_reports(observer.plan_, reports, count); });
    }

    static void on_fault(tr_observer* self, const tr_report* report) {
        Observer& observer = *static_cast<Observer*>(self);
        observer.with_gil([&] {
            const auto* block = static_cast<const char*>(observer.launch_.arguments);
            return raise_fault(observer.plan_, *report, observer.launch_.grid, block, observer.block_size_), false;
        });
    }

    const tr_launch& launch_;
    const size_t block_size_;
    PyObject* const plan_;
    FirstError& error_;
    PyThreadState* released_ = nullptr;
};

}  // namespace

bool print_reports(PyObject* plan, const tr_report* reports, size_t count) {
    PyObject* batch = make_tuple(count, [&](Py_ssize_t i) {
        return Py_BuildValue("KN", static_cast<unsigned long long>(reports[i].site), values_tuple(reports[i]));
    });
    return succeeded(PyObject_CallMethod(plan, "print", "(N)", batch));
}

void raise_fault(PyObject* plan, const tr_report& report, const tr_grid& grid, const char* block, size_t block_size) {
    PyObject* exception = PyObject_CallMethod(plan, "fault", "KLNNN", static_cast<unsigned long long>(report.site),
                                              static_cast<long long>(report.thread), values_tuple(report),
                                              extent_tuple(grid), PyBytes_FromStringAndSize(block, block_size));
    if (exception) PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(exception)), exception);
    Py_XDECREF(exception);
}

void raise_forked() {
    PyErr_SetString(PyExc_RuntimeError, "the process forked during a launch, which only the parent can finish");
}

void run_observed(const tr_launch& launch, size_t block_size, PyObject* plan, FirstError& error) {
    const tr_status status = Observer{launch, block_size, plan, error}.run();
    if (status == TR_OK || error.occurred()) return;
    if (status == TR_OUT_OF_MEMORY) {
        PyErr_SetString(PyExc_MemoryError, "out of memory for a kernel's reports");
    } else {
        raise_forked();
    }
    error.keep();
}

}  // namespace treadle
