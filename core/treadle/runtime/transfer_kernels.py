"""Strided copies and fills on a CUDA device. They move words, so a few kernels serve every dtype."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.frontend.kernel import kernel
from treadle.runtime.arguments import MAX_EXTENT
from treadle.runtime.array import array
from treadle.runtime.launch import launch
from treadle.runtime.streams import Stream
from treadle.stdlib.language import tid
from treadle.types import scalars
from treadle.types.arrays import MAX_RANK, ArrayType

_WORDS: dict[int, Any] = {8: scalars.uint64, 4: scalars.uint32, 2: scalars.uint16, 1: scalars.uint8}
_Words: Any = ArrayType(Any, MAX_RANK)


@kernel
def copy_words(target: _Words, source: _Words) -> None:
    i, j, k, m = tid()
    target[i, j, k, m] = source[i, j, k, m]


@kernel
def fill_words(target: _Words, word: Any) -> None:
    i, j, k, m = tid()
    target[i, j, k, m] = word


class _Axis(NamedTuple):
    extent: int
    target_stride: int
    source_stride: int


class _Block(NamedTuple):
    """Words to copy. The axes are outermost first."""

    target: int
    source: int
    axes: list[_Axis]


def copy(target: array, source: array, stream: Stream) -> None:
    """The stream's device can reach both, and they do not overlap."""
    places = (target.dtype._size_, target._address, source._address, *target.strides, *source.strides)
    size = math.gcd(8, *places)
    axes = [*map(_Axis, target.shape, target.strides, source.strides), _Axis(target.dtype._size_ // size, size, size)]
    for block in _launchable(_simplified(target._address, source._address, axes)):
        to = _words(target, block.target, [axis[:2] for axis in block.axes], size, stream)
        of = _words(source, block.source, [axis[::2] for axis in block.axes], size, stream)
        launch(copy_words, to.shape, [to, of], stream=stream, record_tape=False)


def fill(target: array, word: bytes, stream: Stream) -> None:
    """The element is a repeat of `word`, to whose size the target is aligned."""
    size = len(word)
    value = _WORDS[size](int.from_bytes(word, "little"))
    axes = [*map(_Axis, target.shape, target.strides, [0] * target.ndim), _Axis(target.dtype._size_ // size, size, 0)]
    for block in _launchable(_simplified(target._address, 0, axes)):
        to = _words(target, block.target, [axis[:2] for axis in block.axes], size, stream)
        launch(fill_words, to.shape, [to, value], stream=stream, record_tape=False)


def _simplified(target: int, source: int, axes: list[_Axis]) -> _Block:
    """As few axes as possible, in the order that gives neighbouring threads neighbouring words of the target."""
    merged: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.target_stride)):
        if axis.extent == 1 or axis.target_stride == 0:  # only the last write to one place matters
            source += (axis.extent - 1) * axis.source_stride
        elif merged and axis[1:] == tuple(stride * merged[-1].extent for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(extent=merged[-1].extent * axis.extent)
        else:
            merged.append(axis)
    return _Block(target, source, merged[::-1])


def _launchable(block: _Block) -> Iterator[_Block]:
    """The block in parts that each fit the grid of a launch."""
    extents = [axis.extent for axis in block.axes]
    if len(extents) > MAX_RANK:
        cut, step = extents.index(min(extents)), 1
    elif max(extents, default=0) > MAX_EXTENT:
        cut, step = extents.index(max(extents)), MAX_EXTENT
    else:
        yield block
        return
    extent, target_stride, source_stride = axis = block.axes[cut]
    for start in range(0, extent, step):
        axes = block.axes.copy()
        axes[cut] = axis._replace(extent=min(step, extent - start))
        target, source = block.target + start * target_stride, block.source + start * source_stride
        yield from _launchable(_simplified(target, source, axes))


def _words(owner: array, address: int, axes: list[tuple[int, ...]], size: int, stream: Stream) -> array:
    shape, strides = zip(*axes, *[(1, size)] * (MAX_RANK - len(axes)), strict=True)
    return array._alias(_WORDS[size], shape, strides, address, owner, owner.writable, stream.device.ordinal, False)
