"""Devices, and which of them is the default."""

import operator
import os
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle._native import core, ffi, lib
from treadle.runtime.status import check, error_message

if TYPE_CHECKING:
    from treadle.runtime.streams import Stream

_OLDEST_ARCH = 75


class Device:
    """A place where arrays live and kernels run. Get one from `get_device`; it compares equal to its alias.

    Attributes:
        alias: "cpu" or "cuda:N".
        ordinal: N, or -1 for the CPU.
        arch: The compute capability as 10 * major + minor, or 0 for the CPU.
        sm_count: The number of multiprocessors, or 0 for the CPU.
        uuid, pci_bus_id: As nvidia-smi prints them, or None for the CPU.
        is_uva, is_mempool_supported: Whether it has unified addressing, and stream-ordered memory pools.
        total_memory: In bytes.
    """

    arch = sm_count = total_memory = 0
    is_uva = is_mempool_supported = False
    uuid: str | None = None
    pci_bus_id: str | None = None

    def __init__(self, alias: str, name: str, ordinal: int) -> None:
        self.alias = alias
        self.name = name
        self.ordinal = ordinal

    @property
    def is_cpu(self) -> bool:
        return self.ordinal < 0

    @property
    def is_cuda(self) -> bool:
        return self.ordinal >= 0

    @property
    def free_memory(self) -> int:
        """The bytes that no process has allocated."""
        if self.is_cpu:
            return _host_bytes("SC_AVPHYS_PAGES")
        free = ffi.new("uint64_t*")
        check(lib.tr_device_free_memory(self.ordinal, free))
        return free[0]

    @property
    def context(self) -> int | None:
        """The handle of the primary CUDA context, which is made on first use. None for the CPU."""
        if self.is_cpu:
            return None
        context = ffi.new("void**")
        check(lib.tr_device_context(self.ordinal, context))
        return int(ffi.cast("uintptr_t", context[0]))

    @property
    def has_context(self) -> bool:
        """Whether Treadle has used this device's CUDA context in this process."""
        return self.is_cuda and bool(lib.tr_device_has_context(self.ordinal))

    @property
    def stream(self) -> "Stream":
        """The current stream. `set_stream` changes it."""
        return core.current_stream(self.ordinal)

    @property
    def is_capturing(self) -> bool:
        """Whether the current stream is being captured."""
        return (core.streams_in_use() if self.is_cpu else self.has_context) and self.stream.is_capturing

    def __eq__(self, other: object) -> bool:
        return self.alias == str(other) if isinstance(other, Device | str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.alias)

    def __str__(self) -> str:
        return self.alias

    def __repr__(self) -> str:
        return repr(self.alias)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles stay the one object for their device.
        return get_device, (self.alias,)


def _host_bytes(pages: str) -> int:
    return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE") if pages in os.sysconf_names else 0


DeviceLike: TypeAlias = Device | str | None

CPU = Device("cpu", name="CPU", ordinal=-1)
CPU.total_memory = _host_bytes("SC_PHYS_PAGES")

# By alias. The launch path reads it too.
KNOWN_DEVICES = {"cpu": CPU}

_process_default: Device | None = None
# The devices of the enclosing `ScopedDevice` blocks, the innermost last.
_scoped_defaults: ContextVar[tuple[Device, ...]] = ContextVar("treadle_devices", default=())


def get_device(ident: DeviceLike = None) -> Device:
    """Return the device that `ident` names, or the default device for None."""
    global _process_default
    if ident is None:
        if scoped := _scoped_defaults.get():
            return scoped[-1]
        return _process_default or (_process_default := get_preferred_device())
    if isinstance(ident, Device):
        return ident
    if not isinstance(ident, str):
        kind = type(ident)
        raise TypeError(f"a device must be a treadle.Device, a string or None, not {kind.__module__}.{kind.__name__}")
    if ident in KNOWN_DEVICES:
        return KNOWN_DEVICES[ident]
    if ident.partition(":")[0] != "cuda":
        raise ValueError(f"unknown device {ident!r}; the devices are {get_devices()}")
    devices = get_cuda_devices()
    if not devices:
        raise RuntimeError(f"device {ident!r} is not available: {error_message()}")
    if ident == "cuda":
        return default if (default := get_device()).is_cuda else devices[0]
    if ident not in KNOWN_DEVICES:
        raise RuntimeError(f"device {ident!r} is not available; the devices are {get_devices()}")
    return KNOWN_DEVICES[ident]


def device_at(ordinal: int) -> Device:
    """The device that the native core calls `ordinal`."""
    return CPU if ordinal < 0 else get_device(f"cuda:{ordinal}")


def get_cuda_device(ordinal: int | None = None) -> Device:
    """Return a CUDA device. None means the default device if that is one, and else the first."""
    return get_device("cuda" if ordinal is None else f"cuda:{operator.index(ordinal)}")


def get_cuda_devices() -> list[Device]:
    """Return every CUDA device. This loads the driver, if there is one."""
    return [_cuda_device(ordinal) for ordinal in range(lib.tr_cuda_device_count())]


def get_cuda_device_count() -> int:
    """Return the number of CUDA devices."""
    return len(get_cuda_devices())


def _cuda_device(ordinal: int) -> Device:
    alias = f"cuda:{ordinal}"
    if alias in KNOWN_DEVICES:
        return KNOWN_DEVICES[alias]
    found = ffi.new("tr_device_properties*")
    check(lib.tr_device_describe(ordinal, found))
    device = Device(alias, ffi.string(found.name).decode(errors="replace"), ordinal)
    device.arch, device.sm_count, device.total_memory = found.arch, found.sm_count, found.total_memory
    device.is_uva, device.is_mempool_supported = bool(found.has_uva), bool(found.has_pools)
    digits = bytes(found.uuid).hex()
    device.uuid = f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
    device.pci_bus_id = f"{found.pci_domain:08X}:{found.pci_bus:02X}:{found.pci_device:02X}"
    return KNOWN_DEVICES.setdefault(alias, device)


def devices_in_use() -> list[Device]:
    """The devices that can have work. Asking does not load the driver."""
    return [each for each in list(KNOWN_DEVICES.values()) if each.is_cpu or each.has_context]


def get_devices() -> list[Device]:
    """Return every available device."""
    return [CPU, *get_cuda_devices()]


def get_preferred_device() -> Device:
    """Return the first CUDA device that can run kernels, or else the CPU. It is the default until one is set."""
    return next((device for device in get_cuda_devices() if device.arch >= _OLDEST_ARCH), CPU)


def set_device(ident: DeviceLike) -> None:
    """Set the default device: until the end of the enclosing `ScopedDevice`, or else for the whole process."""
    global _process_default
    if scoped := _scoped_defaults.get():
        _scoped_defaults.set((*scoped[:-1], get_device(ident)))
    else:
        _process_default = get_device(ident)


def is_cpu_available() -> bool:
    """Return whether kernels can run on the CPU, which they always can."""
    return True


def is_cuda_available() -> bool:
    """Return whether there is a CUDA device."""
    return bool(get_cuda_devices())


def is_device_available(device: Device | str) -> bool:
    """Return whether `device` names one of `get_devices()`."""
    return device == CPU or device in get_cuda_devices() or (device == "cuda" and is_cuda_available())


def is_mempool_supported(device: DeviceLike) -> bool:
    """Return whether the device allocates from a stream-ordered pool."""
    return get_device(device).is_mempool_supported


def is_cuda_driver_initialized() -> bool:
    """Return whether Treadle has loaded the CUDA driver. Asking does not load it."""
    return lib.tr_cuda_driver_version() > 0


def get_cuda_driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA version that the driver supports, or None without a driver."""
    get_cuda_devices()
    major, rest = divmod(lib.tr_cuda_driver_version(), 1000)
    return (major, rest // 10) if major else None


class ScopedDevice:
    """Make `device` the default within a `with` block, for this thread or task only."""

    def __init__(self, device: DeviceLike) -> None:
        self.device = get_device(device)
        self._outer: Device | None = None

    def __enter__(self) -> Device:
        scoped = _scoped_defaults.get()
        self._outer = scoped[-1] if scoped else None
        _scoped_defaults.set((*scoped, self.device))
        return self.device

    @property
    def saved_device(self) -> Device:
        """The default device outside the block. It is found only on demand, since that can load the CUDA driver."""
        return self._outer or _process_default or get_preferred_device()

    def __exit__(self, *exception: object) -> None:
        _scoped_defaults.set(_scoped_defaults.get()[:-1])
