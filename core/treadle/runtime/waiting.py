"""Waiting for queued work: with its prints, with Ctrl-C, and at exit."""

import atexit
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from typing import Any

from treadle._native import core, lib
from treadle.runtime import captures, reports
from treadle.runtime.device import Device, devices_in_use
from treadle.runtime.status import check

_SLICE_SECONDS = 0.02  # between looks at signals and prints
_CANCEL_SECONDS = 2.0  # for kernels to notice that they were cancelled
_EXIT_SECONDS = 2.0  # for work that nobody waited for

_cancellations: Counter[Device] = Counter()


def wait(device: Device, native_wait: Callable[[Any, float], int], subject: Any) -> None:
    """Repeat `native_wait(subject, seconds)` until it is ready. Faults stay for a later synchronisation."""
    cancellations = _cancellations[device]
    try:
        while not check(native_wait(subject, _SLICE_SECONDS)):
            reports.deliver(device, with_fault=False)
    except KeyboardInterrupt as interrupt:
        # Otherwise an endless kernel would hold its stream for good.
        interrupt.add_note(f"the queued work on {device} was cancelled{'' if _cancel(device) else ', but still runs'}")
        raise
    core.release_finished()
    if cancellations != _cancellations[device]:
        raise RuntimeError(f"the queued work on {device} was cancelled by Ctrl-C on another thread")


def synchronize(device: Device, native_wait: Callable[[Any, float], int], subject: Any) -> None:
    """Like `wait`, and then raise the device's first fault."""
    wait(device, native_wait, subject)
    reports.deliver(device)


def _cancel(device: Device) -> bool:
    _cancellations[device] += 1
    return check(lib.tr_device_cancel(device.ordinal, _CANCEL_SECONDS))


@atexit.register
def _finish() -> None:
    """Kernels must end before the interpreter frees their code and memory, and their last faults must be seen."""
    captures.abort_all()
    for device in devices_in_use() if core.streams_in_use() else ():
        try:
            # Another library's open capture forbids waiting for the device, but cancelling waits for our other streams.
            is_captured = device.is_cuda and lib.tr_device_is_capturing(device.ordinal)
            if is_captured or not check(lib.tr_device_wait(device.ordinal, _EXIT_SECONDS)):
                print(f"Treadle cancelled the unfinished work on {device} at exit", file=sys.stderr)
                _cancel(device)
            reports.deliver(device)
        except Exception as error:
            print(f"At exit, from the work on {device}:", file=sys.stderr)
            traceback.print_exception(error.with_traceback(None))
