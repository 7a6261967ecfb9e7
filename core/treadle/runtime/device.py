"""Devices, and which of them is the default."""

from contextvars import ContextVar, Token
from typing import Any, TypeAlias


class Device:
    """A place where arrays live and kernels run. Get one from `get_device`; it compares equal to its alias."""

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


DeviceLike: TypeAlias = Device | str | None

CPU = Device("cpu", name="CPU", ordinal=-1)

_process_default = CPU
_scoped_default: ContextVar[Device | None] = ContextVar("treadle_device", default=None)


def get_device(ident: DeviceLike = None) -> Device:
    """Return the device that `ident` names, or the default device for None."""
    if ident is None:
        return _scoped_default.get() or _process_default
    if isinstance(ident, Device):
        return ident
    if not isinstance(ident, str):
        kind = type(ident)
        raise TypeError(f"a device must be a treadle.Device, a string or None, not {kind.__module__}.{kind.__name__}")
    if ident == "cpu":
        return CPU
    if ident.partition(":")[0] == "cuda":
        raise RuntimeError(f"device {ident!r} is not available: this version of Treadle runs only on 'cpu'")
    raise ValueError(f"unknown device {ident!r}; the devices are {get_devices()}")


def get_devices() -> list[Device]:
    """Return every available device."""
    return [CPU]


def get_preferred_device() -> Device:
    """Return the fastest available device."""
    return CPU


def set_device(ident: DeviceLike) -> None:
    """Set the default device: until the end of the enclosing `ScopedDevice`, or else for the whole process."""
    global _process_default
    if _scoped_default.get() is None:
        _process_default = get_device(ident)
    else:
        _scoped_default.set(get_device(ident))


def is_cpu_available() -> bool:
    """Return whether kernels can run on the CPU."""
    return any(device.is_cpu for device in get_devices())


def is_cuda_available() -> bool:
    """Return whether kernels can run on a CUDA device."""
    return any(device.is_cuda for device in get_devices())


def is_device_available(device: Device | str) -> bool:
    """Return whether `device` is one of `get_devices()`."""
    return device in get_devices()


def synchronize_device(device: DeviceLike = None) -> None:
    """Wait for the work on one device. A CPU launch has finished by the time that it returns."""
    get_device(device)


def synchronize() -> None:
    """Wait for the work on every device."""
    for device in get_devices():
        synchronize_device(device)


class ScopedDevice:
    """Make `device` the default within a `with` block, for this thread or task only."""

    def __init__(self, device: DeviceLike) -> None:
        self.device = get_device(device)
        self._tokens: list[Token[Device | None]] = []

    def __enter__(self) -> Device:
        self.saved_device = get_device()
        self._tokens.append(_scoped_default.set(self.device))
        return self.device

    def __exit__(self, *exception: object) -> None:
        _scoped_default.reset(self._tokens.pop())
