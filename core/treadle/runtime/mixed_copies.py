"""The copies that need kernels or several steps: of indexed and Fabric arrays, and into part of a strided block."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from treadle.runtime import elementwise, transfer
from treadle.runtime.array import array
from treadle.runtime.copying import copy, run_of
from treadle.runtime.device import Device
from treadle.runtime.elementwise import ARRAYS
from treadle.runtime.layout import Shape
from treadle.runtime.recording import current_tape
from treadle.runtime.streams import ScopedStream, Stream, get_stream
from treadle.runtime.tensor_rules import is_tensor
from treadle.runtime.tensors import followed
from treadle.types.arrays import ArrayType


def as_arrays(dest: Any, src: Any) -> tuple[Any, Any]:
    """Both sides as arrays of some kind. A tensor's last axes make the vectors or matrices of the other side."""
    if not all(isinstance(side, ARRAYS) or is_tensor(side) for side in (dest, src)):
        raise TypeError(f"copy takes two arrays or tensors, not {type(dest).__name__} and {type(src).__name__}")
    dtype = next((side.dtype for side in (dest, src) if isinstance(side, ARRAYS)), Any)
    if not isinstance(dest, ARRAYS):
        dest = followed(dest, ArrayType(dtype, Any), True, f"the {type(dest).__name__} `dest` of copy")
    if not isinstance(src, ARRAYS):
        src = followed(src, ArrayType(dtype, Any), False, f"the {type(src).__name__} `src` of copy")
    elementwise.check_flat(dest)
    elementwise.check_flat(src)
    return dest, src


def copy_run(dest: Any, src: Any, dest_offset: int, src_offset: int, count: int, stream: Stream | None) -> None:
    """`copy` has checked the dtypes and the ranges."""
    _check_stream(dest, src, stream)
    if not count:
        return
    is_local = dest.device is src.device
    if is_local and dest.shape == src.shape and count == src.size:
        with _in_order(dest.device, stream):
            elementwise.move(dest, src, elementwise.gate_for(dest, src))
        return
    if not isinstance(src, array) and src.ndim == 1:
        src, src_offset = src._block([slice(src_offset, src_offset + count)]), 0
    blocks = _views_of_run(dest, dest_offset, count)
    with _in_order(dest.device, stream):
        gate = elementwise.gate_for(*blocks, *([src] if is_local else []))
    if not isinstance(src, array):
        with _in_order(src.device, stream):
            src = elementwise.staged(src)
        if isinstance(dest, array) and gate is None:
            copy(dest, src, dest_offset, src_offset, count, stream)
            return

    with _in_order(dest.device, stream):
        run = array._new(src.dtype, (count,), None, dest.device, False, zeroed=False)
        run.requires_grad = src.requires_grad and current_tape() is not None
    copy(run, src, 0, src_offset, count, stream)
    with _in_order(dest.device, stream):
        if gate is None:
            elementwise.check_indices(*blocks[1:])
        done = 0
        for block in blocks:
            elementwise.move(block, run_of(run, done, block.size).reshape(block.shape), gate)
            done += block.size


def _views_of_run(a: Any, start: int, count: int) -> list[Any]:
    if not isinstance(a, array):
        return [a._block(each) for each in _blocks(a.shape, start, start + count)]
    if a.is_contiguous:
        return [run_of(a, start, count)]
    return [a[each] for each in _blocks(a.shape, start, start + count)]


def _blocks(shape: Shape, start: int, stop: int) -> Iterator[tuple[slice, ...]]:
    """The fewest rectangular blocks that make up a run of elements in row-major order, in that order."""
    while start < stop:
        # The outermost axis along which whole steps can be taken from here.
        axis, step = next(
            (axis, step)
            for axis in range(len(shape))
            if start % (step := math.prod(shape[axis + 1 :])) == 0 and start + step <= stop
        )
        corner = [start // math.prod(shape[k + 1 :]) % shape[k] for k in range(axis + 1)]
        steps = min(shape[axis] - corner[axis], (stop - start) // step)
        outer = [slice(position, position + 1) for position in corner[:axis]]
        yield *outer, slice(corner[axis], corner[axis] + steps), *[slice(None)] * (len(shape) - axis - 1)
        start += steps * step


def _check_stream(dest: Any, src: Any, stream: Stream | None) -> None:
    if dest.device.is_cpu and src.device.is_cpu:
        return
    stream = stream or get_stream(dest.device if dest.device.is_cuda else src.device)
    if stream.device.is_cpu:
        raise ValueError(f"a copy from {src.device} to {dest.device} needs a CUDA stream, not one of the CPU")
    if stream.is_capturing and dest.device is not src.device:
        for side in dest, src:
            if side.device is not stream.device and (side is dest or not isinstance(side, array)):
                raise ValueError(
                    f"a graph on {stream.device} cannot reach scattered elements on {side.device}; "
                    "copy through a contiguous array there"
                )


@contextlib.contextmanager
def _in_order(device: Device, stream: Stream | None) -> Iterator[None]:
    """Give the work that a block does on `device` a place in the order of `stream`."""
    if stream is None or stream.device.is_cuda != device.is_cuda:
        yield
        return
    with transfer.handed_over(stream, transfer.stream_for(device, stream)) as own, ScopedStream(own, sync_enter=False):
        yield
