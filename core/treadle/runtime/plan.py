"""What is worked out once for each kernel, so that its launches can stay in native code."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle import config
from treadle._native import core
from treadle.compiler.program import program_of
from treadle.frontend.kernel import Kernel
from treadle.runtime.arguments import Packed, describe_argument, extent_of, pack_argument, with_own_arrays
from treadle.runtime.array import array
from treadle.types.arrays import ArrayType
from treadle.types.describe import is_composite
from treadle.types.scalars import SCALARS, bfloat16, float16


class _Slot(NamedTuple):
    """A parameter, as `Slot` in plan.cpp reads it."""

    kind: str
    offset: int
    size: int
    type: Any
    ndim: int = 0
    written: bool = False


def _slot(type_: Any, offset: int, written: bool) -> _Slot:
    if isinstance(type_, ArrayType):
        return _Slot("a", offset, type_._size_, type_.dtype, type_.ndim, written)
    if type_ in SCALARS and type_ not in (float16, bfloat16):
        return _Slot(type_._numpy_.kind, offset, type_._size_, type_)
    return _Slot("v" if is_composite(type_) else "?", offset, type_._size_, type_)


class Plan(core.Plan):
    """Launches one concrete kernel. The native base class has `launch`, which calls the methods here."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.program = program = program_of(kernel)
        places = zip(kernel.parameters, program.offsets, strict=True)
        slots = tuple(_slot(parameter.type, offset, offset in program.written) for parameter, offset in places)
        super().__init__(slots, program.size, Packed)

    def extent(self, dim: Any) -> tuple[int, ...]:
        return extent_of(self.kernel, dim)

    def pack(self, index: int, value: Any) -> Packed:
        type_, what = self.kernel.parameters[index].type, describe_argument(self.kernel, index)
        return pack_argument(type_, value, what, self.program.offsets[index], self.program.written)

    def specialise(self, extent: tuple[int, ...], block: bytes) -> tuple[int, int, int, bool, float, float]:
        variant = self.program.specialise(extent, block)
        return variant.admits, variant.run, variant.lanes, variant.has_loops, variant.cost, variant.atomic_cost

    def print(self, reports: Sequence[tuple[int, tuple[int, ...]]]) -> None:
        print("".join(self.program.printed(site, values) for site, values in reports), end="")

    def fault(
        self, site: int, thread: int, values: tuple[int, ...], extent: tuple[int, ...], block: bytes
    ) -> Exception:
        return self.program.fault(site, thread, values, extent, block)


class _PrintingPlan(Plan):
    """Serves `config.print_launches`. The fast path takes only a plain `Plan`, so it never reads the setting."""

    def launch(self, dim: Any, values: list[Any]) -> None:
        pairs = zip(self.kernel.parameters, values, strict=True)
        arguments = ", ".join(f"{parameter.name}={_summary(value)}" for parameter, value in pairs)
        print(f"launch {self.kernel.key}({arguments}) dim={dim} device=cpu")
        super().launch(dim, values)


def _summary(value: Any) -> str:
    if isinstance(value, Packed):
        return _summary(value.original)
    if getattr(value, "shape", ()) and hasattr(value, "dtype"):
        dtype = getattr(value.dtype, "__name__", value.dtype)
        return f"{type(value).__name__}(shape={tuple(value.shape)}, dtype={dtype})"
    return repr(value)


_planned: weakref.WeakSet[Kernel] = weakref.WeakSet()


def plan_of(kernel: Kernel) -> Plan:
    """The plan of a concrete kernel."""
    plan = kernel.launch_state
    if plan is None:
        plan = kernel.launch_state = (_PrintingPlan if config.print_launches else Plan)(kernel)
        _planned.add(kernel)
    return plan


def instance_for(kernel: Kernel, values: list[Any]) -> tuple[Kernel, list[Any]]:
    """The concrete form of a generic kernel that takes `values`, and the values to pass to it."""
    instances = kernel.launch_state
    if instances is None:
        instances = kernel.launch_state = {}
        _planned.add(kernel)
    instance = instances.get(_types_key(values))
    if instance is None:  # always so if a foreign tensor decides a type, as keys are stored after its conversion
        values = with_own_arrays(kernel, values)
        key = _types_key(values)
        instance = instances.get(key) or instances.setdefault(key, kernel.infer(values))
    return instance, values


def _types_key(values: list[Any]) -> tuple[Any, ...]:
    return tuple([(value.dtype, value.ndim) if isinstance(value, array) else type(value) for value in values])


def _forget_plans() -> None:
    with contextlib.suppress(KeyError):  # popping, unlike iterating, is safe while other threads add
        while True:
            _planned.pop().launch_state = None


config._listeners.append(_forget_plans)
