"""What is worked out once for each kernel, so that its launches can stay in native code."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from treadle import config
from treadle._native import core
from treadle.caching import cached_property
from treadle.compiler.program import Program, program_of
from treadle.frontend.kernel import Kernel
from treadle.runtime import recording, reports
from treadle.runtime.argument_arrays import ArgumentArrays
from treadle.runtime.arguments import Packed, PointedTo, describe_argument, extent_of, pack_argument, with_own_arrays
from treadle.runtime.array import array
from treadle.runtime.device import Device, device_at, get_device
from treadle.runtime.loading import load_ptx
from treadle.runtime.peers import can_access
from treadle.runtime.streams import Stream, get_stream, verify
from treadle.types.arrays import ArrayType
from treadle.types.describe import is_composite, is_indirect
from treadle.types.scalars import SCALARS, bfloat16, float16
from treadle.types.structs import is_struct_type


class _Slot(NamedTuple):
    """A parameter or a field of one, as `Slot` in packing.h reads it."""

    kind: str
    offset: int
    size: int
    type: Any
    ndim: int = 0
    written: bool = False
    fields: tuple[Any, ...] = ()
    name: str = ""
    path: str = ""


def _slot(program: Program, type_: Any, offset: int, path: tuple[str, ...] = ()) -> _Slot:
    """`path` has the names of the fields that lead from the parameter to this one."""
    slot = _Slot("?", offset, type_._size_, type_, name=path[-1] if path else "", path=".".join(path))
    if isinstance(type_, ArrayType):
        if program.writes_indirectly and is_struct_type(type_.dtype):  # `Plan.pack` adds what the structs point to
            return slot
        return slot._replace(kind="a", type=type_.dtype, ndim=type_.ndim, written=offset in program.written)
    if type_ in SCALARS and type_ not in (float16, bfloat16):
        return slot._replace(kind=type_._numpy_.kind)
    if is_struct_type(type_) and not is_indirect(type_):
        fields = [_slot(program, f.type, offset + f.offset, (*path, name)) for name, f in type_._fields_.items()]
        return slot._replace(kind="s", fields=tuple(fields))
    return slot._replace(kind="v") if is_composite(type_) else slot


class Plan(core.Plan):
    """Launches one concrete kernel. The native base class has `launch`, which calls the methods here."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.use: Any = None  # the tapes'
        self.program = program = program_of(kernel)
        places = zip(kernel.parameters, program.offsets, strict=True)
        self._slots = tuple(_slot(program, each.type, offset) for each, offset in places)  # which the base borrows
        super().__init__(self._slots, program.size, Packed, program.writes_indirectly)

    @cached_property
    def arrays(self) -> ArgumentArrays:
        return ArgumentArrays(self.kernel, self.program)

    def before_writes(self, call: recording.Call) -> None:
        """Tell the guards on some written argument which of its elements this launch may write."""
        parts = self.arrays.written_by(call)
        if self.program.writes_indirectly and not _are_writes_announced.get():
            parts += self.arrays.written_indirectly_by(call)
        for part in parts:
            recording.before_write(part, call.stream)

    # Among the writes of a graph, a plan stands for the arrays that it may write through handles.

    def _arrays(self) -> list[array]:
        return self.arrays.behind_any_handle()

    def _notify_written(self) -> None:
        """No other library watches those."""

    def extent(self, dim: Any) -> tuple[int, ...]:
        return extent_of(self.kernel, dim)

    def pack(self, index: int, value: Any) -> Packed:
        type_, what = self.kernel.parameters[index].type, describe_argument(self.kernel, index)
        packed = pack_argument(type_, value, what, self.program.offsets[index], self.program.written)
        if not self.program.writes_indirectly:
            return packed
        pointed_to = [PointedTo(each) for each in packed.arrays if is_struct_type(each.dtype)]
        return packed._replace(written=(*packed.written, *pointed_to))

    def specialise(self, extent: tuple[int, ...], block: bytes) -> tuple[int, int, int, bool, float, float, bool, int]:
        variant = self.program.specialise(extent, block)
        costs = variant.has_loops, variant.cost, variant.atomic_cost
        return variant.admits, variant.run, variant.lanes, *costs, self.program.uses_handles, variant.sums

    def specialise_cuda(self, ordinal: int, extent: tuple[int, ...], block: bytes) -> tuple[int, int, int, bool]:
        device = device_at(ordinal)
        variant = self.program.specialise_cuda(extent, block, device.arch)
        return variant.admits, *load_ptx(device, variant), self.program.uses_handles

    def tag(self) -> int:
        return reports.tag_of(self.program)

    def place(self, ordinal: int | None, values: Sequence[Any]) -> int:
        """The device for a launch with these converted arguments. `ordinal` is the one that was asked for."""
        arrays = list(self._named_arrays(values))
        if ordinal is not None:
            device, reason = device_at(ordinal), ""
        elif arrays:
            what, first = next(((what, each) for what, each in arrays if each.device.is_cuda), arrays[0])
            device, reason = first.device, f", where {what.removesuffix(f' of kernel `{self.kernel.key}`')} is"
        else:
            return get_device().ordinal
        for what, each in arrays:
            if not can_access(device, each.device):
                problem = f"{what} is on {each.device}, but the kernel runs on {device}{reason}"
                raise RuntimeError(f"{problem}; {_remedy(device, each.device)}")
        return device.ordinal

    def _named_arrays(self, values: Sequence[Any]) -> Iterator[tuple[str, array]]:
        for index, value in enumerate(values):
            what = describe_argument(self.kernel, index)
            if isinstance(value, array):
                yield what, value
            elif isinstance(value, Packed):
                names = [f"field `{name}` of {what}" for name in value.fields] or [what]
                yield from zip(names, value.arrays, strict=False)

    def print(self, batch: Sequence[tuple[int, tuple[int, ...]]]) -> None:
        print("".join(self.program.printed(site, values) for site, values in batch), end="")

    def fault(
        self, site: int, thread: int, values: tuple[int, ...], extent: tuple[int, ...], block: bytes
    ) -> Exception:
        return self.program.fault(site, thread, values, extent, block)


_are_writes_announced: ContextVar[bool] = ContextVar("treadle_writes_announced", default=False)


@contextlib.contextmanager
def writing_only(arrays: Sequence[array]) -> Iterator[None]:
    """Promise that of all the memory which the block's launches reach indirectly, they write only to these arrays."""
    for each in arrays:
        recording.before_write(each)
    token = _are_writes_announced.set(True)
    try:
        yield
    finally:
        _are_writes_announced.reset(token)
    for each in arrays:
        if each._is_idle:
            each._notify_written()
        else:
            each.device.stream._begin_work((each,))
            each.device.stream._end_work((each,), (each,))


def _remedy(device: Device, home: Device) -> str:
    copy = f"copy it with `.to('{device}')`"
    if home.is_cpu:  # The usual cause is that new arrays went to the GPU by default.
        return f"{copy}, or call set_device('cpu') first to keep new arrays on the CPU"
    return f"{copy}, or use set_peer_access_enabled" if device.is_cuda else copy


class _WatchedPlan(Plan):
    """Serves `print_launches` and `verify_cuda`. The fast path takes only a plain `Plan`, so it reads no setting."""

    def launch(
        self, dim: Any, values: list[Any], ordinal: int | None, stream: Stream | None, max_blocks: int, block_dim: int
    ) -> None:
        packed = [value if isinstance(value, Packed) else self.pack(i, value) for i, value in enumerate(values)]
        stream = stream or get_stream(device_at(self.place(ordinal, packed)))
        if config.print_launches:
            pairs = zip(self.kernel.parameters, values, strict=True)
            arguments = ", ".join(f"{parameter.name}={_summary(value)}" for parameter, value in pairs)
            print(f"launch {self.kernel.key}({arguments}) dim={dim} device={stream.device}")
        super().launch(dim, packed, None, stream, max_blocks, block_dim)
        if config.verify_cuda:
            verify(stream, f"kernel `{self.kernel.key}`")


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
        plan = kernel.launch_state = (_WatchedPlan if config.print_launches or config.verify_cuda else Plan)(kernel)
        _planned.add(kernel)
    return plan


def instance_for(kernel: Kernel, values: list[Any]) -> tuple[Kernel, list[Any]]:
    """The concrete form of a generic kernel that takes `values`, and the values to pass to it."""
    instances = kernel.launch_state
    if instances is None:
        instances = kernel.launch_state = {}
        _planned.add(kernel)
    instance = instances.get(core.types_key(values))
    if instance is None:  # always so if a foreign tensor decides a type, as keys are stored after its conversion
        values = with_own_arrays(kernel, values)
        key = core.types_key(values)
        instance = instances.get(key) or instances.setdefault(key, kernel.infer(values))
    return instance, values


def _forget_plans() -> None:
    with contextlib.suppress(KeyError):  # popping, unlike iterating, is safe while other threads add
        while True:
            _planned.pop().launch_state = None


config._listeners.append(_forget_plans)
