"""`ScopedTimer`."""

import builtins
import time
from contextvars import ContextVar
from typing import Any, Self

from treadle.runtime import recording, streams

_depth: ContextVar[int] = ContextVar("treadle_timer_depth", default=0)


class ScopedTimer:
    """Time a `with` block. Afterwards `elapsed` holds the milliseconds, and `extra_msg` has ended the printed line.

    Args:
        name: Labels the printed line and the entry in `dict`.
        active: False turns this timer off, as `ScopedTimer.enabled = False` does for all.
        print: Print the time at the end of the block, indented by the depth of nesting.
        detailed: Also profile the block with cProfile, and print the result.
        dict: Append the milliseconds to `dict[name]`.
        synchronize: Wait for every device at both ends of the block.
        skip_tape: Do not make the block a scope of the tape that is recording.
        use_nvtx, color, cuda_filter, report_func: Concern CUDA profiling, and have no effect.
    """

    enabled = True

    def __init__(
        self,
        name: str,
        active: bool = True,
        print: bool = True,
        detailed: bool = False,
        dict: builtins.dict[str, list[float]] | None = None,
        use_nvtx: bool = False,
        color: int | str = "rapids",
        synchronize: bool = False,
        cuda_filter: int = 0,
        report_func: Any = None,
        skip_tape: bool = False,
    ) -> None:
        self.name = name
        self.active = active and self.enabled
        self.print = print
        self.detailed = detailed
        self.dict = dict
        self.synchronize = synchronize
        self.skip_tape = skip_tape
        self.elapsed = 0.0
        self.extra_msg = ""

    def __enter__(self) -> Self:
        self._tape = None if self.skip_tape else recording.current_tape()
        if self._tape is not None:
            self._tape.record_scope_begin(self.name)
        if not self.active:
            return self
        if self.synchronize:
            streams.synchronize()
        if self.detailed:
            import cProfile  # few need it, and every import of Treadle would pay

            self._profile = cProfile.Profile()
            self._profile.enable()
        _depth.set(_depth.get() + bool(self.print))
        self._start = time.perf_counter_ns()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._tape is not None:
            self._tape.record_scope_end()
        if not self.active:
            return
        try:
            if self.synchronize:
                streams.synchronize()  # which raises a kernel's fault
        finally:
            self.elapsed = (time.perf_counter_ns() - self._start) / 1e6
            _depth.set(_depth.get() - bool(self.print))
            if self.detailed:
                self._profile.disable()
        if self.detailed:
            self._profile.print_stats("tottime")
        if self.dict is not None:
            self.dict.setdefault(self.name, []).append(self.elapsed)
        if self.print:
            print(f"{'    ' * _depth.get()}{self.name} took {self.elapsed:.2f} ms {self.extra_msg}".rstrip())
