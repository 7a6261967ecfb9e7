"""How the bytes of a grid are stored in a file. A compressed grid is a row of blocks, each after its 64-bit size."""

import struct
import zlib
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np

CODECS = ("none", "zip", "blosc")  # in the order of their codes

_PIECE = 2**20  # What is read or inflated at a time, so that a false size is found before it costs much.
_BLOSC_BLOCK = 2**30
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # the size of the data, and that of the block
_SIZE = struct.Struct("<Q")

Read = Callable[[int], bytes]  # exactly so many bytes, or an error


def _blosc() -> ModuleType:
    try:
        import blosc
    except ImportError as error:
        raise ImportError("the blosc codec needs the `blosc` package: pip install 'treadle[blosc]'") from error
    return blosc


def encode(grid: np.ndarray, codec: str) -> list[bytes | memoryview]:
    if codec == "none":
        return [grid.data]
    if codec == "zip":
        blocks = [zlib.compress(grid.data)]
    else:
        starts = range(0, len(grid), _BLOSC_BLOCK)
        blocks = [_blosc().compress(grid[at : at + _BLOSC_BLOCK].data, typesize=4, cname="lz4") for at in starts]
    return [piece for block in blocks for piece in (_SIZE.pack(len(block)), block)]


def decode(read: Read, size: int, codec: str) -> Iterator[bytes]:
    """The `size` bytes of a grid, in pieces. It never makes more, whatever the file says."""
    return {"none": pieces, "zip": _inflate, "blosc": _unblosc}[codec](read, size)


def pieces(read: Read, size: int) -> Iterator[bytes]:
    return (read(min(_PIECE, size - at)) for at in range(0, size, _PIECE))


def _corrupt(codec: str, reason: object) -> ValueError:
    return ValueError(f"corrupt NanoVDB file: its {codec} data cannot be unpacked ({reason})")


def _inflate(read: Read, size: int) -> Iterator[bytes]:
    inflater, left = zlib.decompressobj(), size
    for packed in pieces(read, _SIZE.unpack(read(_SIZE.size))[0]):
        while True:
            try:
                piece = inflater.decompress(packed, _PIECE)
            except zlib.error as error:
                raise _corrupt("zip", error) from None
            if (left := left - len(piece)) < 0 or inflater.unused_data:
                raise _corrupt("zip", f"there is more than the {size:,} bytes of the grid")
            yield piece
            packed = inflater.unconsumed_tail
            if inflater.eof or not (packed or piece):
                break
    if left or not inflater.eof:
        raise _corrupt("zip", f"it ends after {size - left:,} of {size:,} bytes")


def _unblosc(read: Read, size: int) -> Iterator[bytes]:
    blosc = _blosc()
    while size:
        if (stored := _SIZE.unpack(read(_SIZE.size))[0]) > size + _BLOSC_HEADER.size:
            raise _corrupt("blosc", f"a block of {stored:,} bytes is larger than the grid")
        block = b"".join(pieces(read, stored))
        unpacked, packed = _BLOSC_HEADER.unpack_from(block) if len(block) >= _BLOSC_HEADER.size else (0, 0)
        if packed != len(block) or not 0 < unpacked <= min(size, blosc.MAX_BUFFERSIZE):
            raise _corrupt("blosc", "the sizes in a block are wrong")
        try:
            piece = blosc.decompress(block)
        except blosc.blosc_extension.error as error:
            raise _corrupt("blosc", error) from None
        size -= len(piece)
        yield piece
