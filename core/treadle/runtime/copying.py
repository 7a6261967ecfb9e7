"""`copy`: its checks, and the runs of elements that it hands to `transfer`."""

from types import ModuleType
from typing import TYPE_CHECKING, Any

from treadle._native import core
from treadle.runtime import host_values, layout, recording, transfer
from treadle.runtime.device import Device
from treadle.runtime.streams import Stream
from treadle.types.describe import type_name
from treadle.types.scalars import ID_TYPES, Identified

if TYPE_CHECKING:
    from treadle.runtime.array import array

_REFERRING_SCALARS = (None, *ID_TYPES)  # A struct has no scalar type.


def copy(
    dest: Any, src: Any, dest_offset: int = 0, src_offset: int = 0, count: int = 0, stream: Stream | None = None
) -> None:
    """Copy `count` elements, or all the rest of `src` for 0. Offsets count elements in row-major order.

    Each side is an array of any kind or a tensor, and the two may overlap. Without offsets or a count, a `dest` of
    several dimensions that is not contiguous needs a `src` of its own shape.
    `stream` defaults to the current one of `dest`'s device, or of `src`'s if only that is a CUDA device.
    """
    if not (are_plain := isinstance(dest, core.ArrayBase) and isinstance(src, core.ArrayBase)):
        dest, src = _mixed_copies().as_arrays(dest, src)
        are_plain = isinstance(dest, core.ArrayBase) and isinstance(src, core.ArrayBase)
    if stream is not None and not isinstance(stream, Stream):
        raise TypeError(f"`stream` must be a treadle.Stream or None, not {type(stream).__name__}")
    if dest.dtype is not src.dtype:
        _check_dtypes(dest.dtype, src.dtype)
    dest_offset, src_offset, count = layout.integers((dest_offset, src_offset, count), "offsets and count")
    if dest_offset < 0 or src_offset < 0 or count < 0:
        raise ValueError(f"dest_offset={dest_offset}, src_offset={src_offset} and count={count} must not be negative")
    has_range = dest_offset or src_offset or count
    count = count or max(src.size - src_offset, 0)
    for name, side, offset in (("src", src, src_offset), ("dest", dest, dest_offset)):
        if offset + count > side.size:
            raise ValueError(f"cannot copy {count} elements at offset {offset} of `{name}`, which has {side.size}")
    if held := kept_by(src):
        check_reachable(held, dest.device)

    is_whole = dest.shape == src.shape and count == src.size
    is_in_blocks = not is_whole and dest.ndim > 1 and not dest.is_contiguous
    if is_in_blocks and not has_range:
        raise ValueError(
            f"`dest` is not contiguous, so it takes an array of its own shape {dest.shape}, not {src.shape}, "
            "unless there is an offset or a count"
        )
    if is_in_blocks or not are_plain:
        _mixed_copies().copy_run(dest, src, dest_offset, src_offset, count, stream)
    elif is_whole:
        copy_all(dest, src, stream)
    else:
        source = src if src.ndim == 1 or src.is_contiguous else _gathered(src, stream, dest.device)
        copy_all(run_of(dest, dest_offset, count), run_of(source, src_offset, count), stream)
    if held:
        dest._hold(held, is_overwritten=count == dest.size)


def _check_dtypes(target: Any, source: Any) -> None:
    if target._size_ != source._size_ or not host_values.same_scalars(source, target):
        raise TypeError(
            f"cannot copy {type_name(source)} into {type_name(target)}; "
            "`array(src, dtype=...)` converts values, and `view` reinterprets bits"
        )


def kept_by(a: Any) -> list[Any]:
    """What the elements of an array of any kind point to or name, which a copy of them must keep alive too."""
    return a._held() + a._objects() if a.dtype._scalar_ in _REFERRING_SCALARS else []


def run_of(a: "array", start: int, count: int) -> "array":
    """A view of consecutive elements of an array that is contiguous or has one dimension."""
    step = a.strides[0] if a.ndim == 1 else a.dtype._size_
    return a._view(a.dtype, (count,), (step,), start * step if count else 0)


def _mixed_copies() -> ModuleType:
    # Not at the top, since launching needs arrays, and arrays need this module.
    from treadle.runtime import mixed_copies

    return mixed_copies


def copy_all(target: "array", source: "array", stream: Stream | None = None) -> None:
    """`copy` of plain arrays of one shape, without its checks."""
    if core.is_guarded(target):
        recording.announce_write(target, stream, is_certain=True)
    transfer.copy(target, source, stream)
    if (recorder := recording.current_tape()) is not None:
        recorder._copied(target, source, stream)


def _gathered(source: "array", stream: Stream | None, destination: Device) -> "array":
    packed = transfer.gathered(source, stream, destination)
    if (recorder := recording.current_tape()) is not None:
        packed.requires_grad = source.requires_grad
        recorder._copied(packed, source, stream)
    return packed


def check_reachable(held: list["array"], device: Device) -> None:
    for field in held:
        if field.device is not device and not isinstance(field, Identified):
            raise ValueError(f"a struct that points to an array on {field.device} cannot be stored on {device}")
