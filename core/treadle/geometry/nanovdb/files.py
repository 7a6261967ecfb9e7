"""`.nvdb` files. A file is a row of segments; each has a header, an entry and a name for each grid, then the grids."""

import contextlib
import io
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from treadle.geometry.nanovdb import codecs, layout, quantised
from treadle.geometry.nanovdb.grid import check_memory, check_version, is_known, read_grid, read_header, whole_grid
from treadle.geometry.nanovdb.layout import FILE_ENTRY, FILE_HEADER, GRID, HEADER_BYTES, TREE

_MAX_NAME_BYTES = 2**16
_MAX_GRIDS = 2**16 - 1  # in a segment
_OTHER_FORMATS = {
    b" BDV": "convert OpenVDB files with `nanovdb_convert`",
    b"\x1f\x8b": "unpack it first, or pass `gzip.open(path)`",
    layout.GRID_MAGIC: "open a bare grid with `Volume(np.fromfile(path, np.uint8))`",
}


def read_file(source: Any) -> np.ndarray:
    """The grids of a file, one after another. `source` is a path, a binary file or its contents."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return read_file(file)
    if isinstance(source, io.TextIOBase):
        raise TypeError("a NanoVDB file must be opened in binary mode, as in `open(path, 'rb')`")
    if not hasattr(source, "read"):
        try:
            source = io.BytesIO(source if isinstance(source, bytes) else memoryview(source).tobytes())
        except TypeError:
            raise TypeError(f"expected a path, a binary file or bytes, not {type(source).__name__}") from None
    return _Reader(source).grids()


class _Reader:
    """Memory grows only as data arrives, so a size that the file cannot back costs nothing."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.position = 0
        self.data = bytearray()
        self.starts: list[int] = []

    def grids(self) -> np.ndarray:
        magic = self._read_at_most(8)
        if magic not in (layout.MAGIC, layout.FILE_MAGIC):
            reason = f"starts with {magic!r}" if magic else "is empty"
            hint = next((f"; {advice}" for start, advice in _OTHER_FORMATS.items() if magic.startswith(start)), "")
            raise ValueError(f"this is not a NanoVDB file: it {reason}{hint}")
        while magic:
            if magic not in (layout.MAGIC, layout.FILE_MAGIC):
                raise ValueError(f"corrupt NanoVDB file: byte {self.position - len(magic):,} is past its last grid")
            self._segment(np.frombuffer(magic + self._read(FILE_HEADER.itemsize - len(magic)), FILE_HEADER)[0])
            magic = self._read_at_most(8)
        data = np.frombuffer(self.data, np.uint8)
        _number([data[start:] for start in self.starts])
        return data

    def _read_at_most(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self.file.read(size - len(data))):  # A pipe may give less than it has.
            data += more
        self.position += len(data)
        return data

    def _read(self, size: int) -> bytes:
        if len(data := self._read_at_most(size)) < size:
            raise ValueError(f"truncated or corrupt NanoVDB file: more should follow its {self.position:,} bytes")
        return data

    def _next_word(self) -> int:
        return int.from_bytes(self._read_at_most(4), "little")

    def _segment(self, header: Any) -> None:
        # Older releases start a bare grid like a file. Its version comes next, after a checksum.
        if not self.starts and not is_known(int(header["version"])) and is_known(self._next_word()):
            raise ValueError(f"this is not a NanoVDB file; {_OTHER_FORMATS[layout.GRID_MAGIC]}")
        check_version(int(header["version"]))
        if header["codec"] >= len(codecs.CODECS):
            raise ValueError(f"corrupt NanoVDB file: there is no codec number {header['codec']}")
        if header["count"] == 0:
            raise ValueError("the NanoVDB file has no grids")
        sizes = [self._entry() for _ in range(header["count"])]
        check_memory(len(self.data) + sum(sizes))
        for size in sizes:
            self._grid(codecs.decode(self._read, size, codecs.CODECS[header["codec"]]), size)

    def _entry(self) -> int:
        """The size of a grid. Writers differ on the rest of an entry, and the grid says it all again."""
        entry = np.frombuffer(self._read(FILE_ENTRY.itemsize), FILE_ENTRY)[0]
        if entry["name_size"] > _MAX_NAME_BYTES:
            raise ValueError(f"corrupt NanoVDB file: the name of a grid has {entry['name_size']:,} bytes")
        self._read(int(entry["name_size"]))
        if (size := int(entry["size"])) > layout.MAX_GRID_BYTES:
            raise ValueError(f"the NanoVDB file is corrupt or too large: it lists a grid of {size:,} bytes, past 8 GiB")
        return size

    def _grid(self, pieces: Iterator[bytes], size: int) -> None:
        start = len(self.data)
        for piece in pieces:
            self.data += piece
            if len(self.data) - start >= HEADER_BYTES:
                break
        own_size = read_header(np.frombuffer(self.data[start : start + HEADER_BYTES], np.uint8))["size"]
        if own_size != size:
            raise ValueError(f"corrupt NanoVDB file: it lists {size:,} bytes for a grid that has {own_size:,}")
        for piece in pieces:
            self.data += piece
        if quantised.is_quantised(np.frombuffer(self.data, np.uint8)[start:]):
            self.data[start:] = quantised.expanded(np.frombuffer(self.data[start:], np.uint8)).data
        self.starts.append(start)


def _number(grids: list[np.ndarray]) -> None:
    """Make `grids` one sequence."""
    for index, grid in enumerate(grids):
        header = grid[: GRID.itemsize].view(GRID)[0]
        if (header["index"], header["count"]) != (index, len(grids)):
            header["index"], header["count"], header["checksum"] = index, len(grids), layout.NO_CHECKSUM


def split(data: np.ndarray) -> list[np.ndarray]:
    """The first grid in `data`, and those of its sequence that follow it there."""
    grids = [whole_grid(data)]
    header = read_header(data)
    for _ in range(header["index"] + 1, header["count"]):
        if len(data := data[len(grids[-1]) :]):
            grids.append(whole_grid(data))
        else:
            break
    return grids


def write_file(path: Any, grids: list[np.ndarray], codec: str) -> None:
    """Replace the file at `path` with one that holds `grids`, whose headers this changes."""
    if codec not in codecs.CODECS:
        raise ValueError(f"codec must be 'none', 'zip' or 'blosc', not {codec!r}")
    if len(grids) > _MAX_GRIDS:
        raise ValueError(f"a file holds at most {_MAX_GRIDS:,} grids, not {len(grids):,}")
    code = codecs.CODECS.index(codec)
    _number(grids)
    entries, bodies = [], []
    for grid in grids:
        type_ = read_grid(grid).type  # The user may have written over it, and we write only what we can read.
        grid[: GRID.itemsize].view(GRID)["checksum"] = layout.NO_CHECKSUM  # Kernels may have changed its values.
        body = codecs.encode(grid, codec)
        entries.append(_entry_of(grid, type_, sum(map(len, body)), code))
        bodies += body
    header = np.array((layout.MAGIC, layout.VERSION, len(grids), code), FILE_HEADER)
    _replace(os.fsdecode(path), [header.tobytes(), *entries, *bodies])


def _entry_of(grid: np.ndarray, type_: layout.GridType, stored_size: int, codec: int) -> bytes:
    header, tree = read_header(grid), grid[GRID.itemsize : HEADER_BYTES].view(TREE)[0]
    root = np.frombuffer(grid, type_.root, 1, GRID.itemsize + int(tree["offsets"][3]))[0]
    name = header["name"].partition(b"\0")[0]
    entry = np.zeros(1, FILE_ENTRY)
    for field in ("size", "type", "grid_class", "world_bounds", "voxel_size", "version"):
        entry[field] = header[field]
    entry["active_voxels"], entry["active_tiles"] = tree["active_voxels"], tree["active_tiles"]
    entry["counts"], entry["bounds"] = (*tree["counts"], 1), root["bounds"]
    entry["stored_size"], entry["codec"] = stored_size, codec
    entry["name_key"], entry["name_size"] = _key_of(name), len(name) + 1
    return entry.tobytes() + name + b"\0"


def _key_of(name: bytes) -> int:
    """The hash by which other readers look a grid up."""
    key = 0
    for byte in name:
        key = (key * 67 + byte + (key >> 56)) % 2**64
    return key


def _replace(path: str, pieces: Iterable[bytes | memoryview]) -> None:
    """Whatever happens, the file at `path` is the old one or the whole new one."""
    target = os.path.realpath(path)  # A link stays a link.
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):
        raise (IsADirectoryError if stat.S_ISDIR(mode) else OSError)(f"cannot save to {path!r}: it is not a plain file")
    if mode is not None and not os.access(target, os.W_OK):
        raise PermissionError(f"cannot save to {path!r}: it is read-only")
    temporary = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.nvdb.tmp")
    try:
        with open(temporary, "xb") as file:
            if mode is not None:
                os.chmod(temporary, stat.S_IMODE(mode))
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)
