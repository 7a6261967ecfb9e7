"""Access by one CUDA device's kernels to the memory of another."""

from treadle._native import ffi, lib
from treadle.runtime.device import Device, DeviceLike, get_device
from treadle.runtime.status import check


def is_peer_access_supported(target_device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Return whether `peer_device` can be given access to the memory of `target_device`."""
    target, peer = get_device(target_device), get_device(peer_device)
    if target.is_cpu or peer.is_cpu or target == peer:
        return target.is_cuda and peer.is_cuda
    supported = ffi.new("int32_t*")
    check(lib.tr_peer_supported(target.ordinal, peer.ordinal, supported))
    return bool(supported[0])


def is_peer_access_enabled(target_device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Return whether kernels on `peer_device` may use the memory of `target_device`."""
    target, peer = get_device(target_device), get_device(peer_device)
    return target.is_cuda and can_access(peer, target)


def set_peer_access_enabled(target_device: DeviceLike, peer_device: DeviceLike, enable: bool) -> None:
    """Let kernels on `peer_device` use the memory of `target_device`, its pool included, or stop them.

    Copies between devices work either way, but are faster with it.
    """
    target, peer = get_device(target_device), get_device(peer_device)
    if not is_peer_access_supported(target, peer):
        if enable:
            raise RuntimeError(f"{peer} cannot access the memory of {target}")
    elif target != peer:
        check(lib.tr_peer_enable(target.ordinal, peer.ordinal, bool(enable)))


class ScopedPeerAccess:
    """`set_peer_access_enabled` within a `with` block."""

    def __init__(self, target_device: DeviceLike, peer_device: DeviceLike, enable: bool) -> None:
        self.target_device, self.peer_device, self.enable = get_device(target_device), get_device(peer_device), enable
        self._saved: list[bool] = []

    def __enter__(self) -> None:
        was_enabled = is_peer_access_enabled(self.target_device, self.peer_device)
        set_peer_access_enabled(self.target_device, self.peer_device, self.enable)
        self._saved.append(was_enabled)

    def __exit__(self, *exception: object) -> None:
        set_peer_access_enabled(self.target_device, self.peer_device, self._saved.pop())


def can_access(device: Device, home: Device) -> bool:
    """Whether a kernel on `device` may use memory of `home`."""
    return device == home or (
        device.is_cuda and home.is_cuda and bool(lib.tr_peer_enabled(home.ordinal, device.ordinal))
    )
