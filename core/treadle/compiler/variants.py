"""Machine code for a specialised kernel, from memory, the disk cache or LLVM."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from treadle.backends import cpu, jit, linking, nvptx
from treadle.backends.target import Target, host_target, llvm_version
from treadle.backends.unit import Specialised
from treadle.compiler import cache
from treadle.frontend.diagnostics import Problem
from treadle.ir.nodes import NativeCode
from treadle.ir.printer import format_function
from treadle.passes import estimate

T = TypeVar("T")

_logger = logging.getLogger("treadle")
_loaded: dict[str, list[int]] = {}


@dataclass(frozen=True)
class Variant:
    """The fields of `tr_variant`."""

    admits: int
    run: int
    lanes: int
    has_loops: bool
    cost: float
    atomic_cost: float
    sums: int


@dataclass(frozen=True)
class DeviceVariant:
    admits: int  # host code, as in `tr_variant`
    ptx: str
    entry: str


def build_for_cpu(specialised: Specialised, target: Target) -> Variant:
    admits, run, sums = _load(specialised, target, guard_only=False)
    work = estimate.work_of(specialised.forms[-1].body)
    has_loops = estimate.is_unbounded(specialised.kernel)
    costs = work.nanoseconds(specialised.width), work.contention_nanoseconds()
    return Variant(admits, run, specialised.width, has_loops, *costs, sums)


def build_for_gpu(specialised: Specialised, target: Target) -> DeviceVariant:
    key = _key(specialised, target)
    entry, arch = f"kernel_{key}", target.arch
    ptx = _cached(key, specialised, lambda: jit.ptx(nvptx.emit_module(specialised, target, entry), arch).encode())
    (admits,) = _load(specialised, host_target(), guard_only=True)
    return DeviceVariant(admits, with_native_code(ptx.decode(), specialised, target), entry)


def with_native_code(ptx: str, specialised: Specialised, target: Target) -> str:
    """A kernel's PTX, joined with that of the native functions that it calls."""
    libraries = _native_code(specialised, lambda code: code.ptx(target.arch))
    return linking.link(ptx, libraries) if libraries else ptx


def _native_code(specialised: Specialised, build: Callable[[NativeCode], T]) -> dict[str, T]:
    built: dict[str, T] = {}
    for op in specialised.kernel.reachable_ops():
        if op.name == "extern" and op.attr.symbol not in built:
            try:
                built[op.attr.symbol] = build(op.attr.code)
            except Problem as problem:
                problem.locations += filter(None, [op.location])
                raise problem.as_error() from None
    return built


def _key(specialised: Specialised, target: Target, guard_only: bool = False) -> str:
    functions = [specialised.guard] if guard_only else [specialised.guard, specialised.shape, *specialised.forms]
    options = (specialised.offsets, specialised.size, specialised.rank, specialised.width, target, llvm_version())
    return cache.key_of(
        *(format_function(function, specialised.site_number) for function in functions),
        repr((options, specialised.sums, specialised.interior and specialised.interior.margins)),
    )


def _cached(key: str, specialised: Specialised, build: Callable[[], bytes]) -> bytes:
    code = cache.read(key)
    if code is None:
        start = time.perf_counter()
        code = build()
        _logger.debug("compiled kernel %s in %.0f ms", specialised.kernel.name, 1e3 * (time.perf_counter() - start))
        cache.write(key, code)
    return code


def _load(specialised: Specialised, target: Target, guard_only: bool) -> list[int]:
    key = _key(specialised, target, guard_only)
    if key not in _loaded:
        imports = {} if guard_only else _native_code(specialised, lambda code: code.address())
        code = _cached(
            key,
            specialised,
            lambda: jit.object_code(cpu.emit_module(specialised, target, f".{key}", guard_only), target),
        )
        names = [f"admits.{key}"] if guard_only else [f"admits.{key}", f"run.{key}", f"sums.{key}"]
        _loaded[key] = jit.load(code, names, imports)
    return _loaded[key]
