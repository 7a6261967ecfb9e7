"""Prints and faults of queued launches, which wait in the native core until someone synchronises."""

import warnings
from collections.abc import Iterator

from treadle._native import ffi, lib
from treadle.compiler.program import Program
from treadle.runtime.device import Device
from treadle.runtime.status import check

# A report can outlive its kernel, so programs stay, as their code does.
_programs: dict[int, Program] = {}


def tag_of(program: Program) -> int:
    """The number that marks a program's reports."""
    _programs[id(program)] = program
    return id(program)


def deliver(device: Device, with_fault: bool = True) -> None:
    """Print what the device's kernels have printed, then raise the first fault."""
    taken = ffi.new("tr_reports*")
    check(lib.tr_take_reports(device.ordinal, with_fault, taken))
    if not (taken.print_words or taken.dropped_prints or taken.fault):
        return
    # Copied first, since printing can run code that synchronises.
    prints = ffi.unpack(taken.prints, taken.print_words) if taken.print_words else []
    fault = ffi.unpack(taken.fault, taken.fault[lib.TR_WORD_LENGTH]) if taken.fault else None
    block = ffi.buffer(taken.arguments, taken.argument_bytes)[:] if taken.argument_bytes else None
    try:
        print("".join(map(_text, _split(prints))), end="")
        if taken.dropped_prints:
            message = f"kernels on {device} printed faster than anyone read: {taken.dropped_prints} prints were dropped"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    finally:
        if fault:
            raise _exception(fault, block)


def _split(words: list[int]) -> Iterator[list[int]]:
    start = 0
    while start < len(words):
        end = start + words[start + lib.TR_WORD_LENGTH]
        yield words[start:end]
        start = end


def _text(report: list[int]) -> str:
    return _programs[report[lib.TR_WORD_TAG]].printed(report[lib.TR_WORD_SITE], report[lib.TR_WORD_VALUES :])


def _exception(report: list[int], block: bytes | None) -> Exception:
    *extent, rank = report[lib.TR_WORD_GRID : lib.TR_WORD_VALUES]
    site, thread, values = report[lib.TR_WORD_SITE], report[lib.TR_WORD_THREAD], report[lib.TR_WORD_VALUES :]
    return _programs[report[lib.TR_WORD_TAG]].fault(site, thread, values, extent[:rank], block)
