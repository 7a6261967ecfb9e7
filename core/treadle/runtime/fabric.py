"""`fabricarray` and `indexedfabricarray`: arrays whose elements lie in buckets that another library owns."""

import builtins
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

from treadle._native import core, ffi, lib
from treadle.runtime import layout
from treadle.runtime.array import _Element, _InKernels, _Rank, array
from treadle.runtime.device import Device, get_device
from treadle.runtime.indirect import Indirect, Selection, check_described, index_array
from treadle.runtime.layout import Shape
from treadle.runtime.recording import before_write, current_tape, paused
from treadle.types import scalars
from treadle.types.composites import matrix, quaternion, vector
from treadle.types.indirect import Fabric, IndexedFabric, bucket_type

_SCALARS = {"b": scalars.bool} | {
    f"{scalar._numpy_.kind}{scalar._size_}": scalar
    for scalar in (*scalars.INTEGERS, scalars.float16, scalars.float32, scalars.float64)
    if scalar is not scalars.handle
}
_LONG_RUN = 4096  # elements, whose search by a kernel costs as much as a call from Python


class _Borrowed(Indirect):
    pinned = False
    requires_grad = False
    grad = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Fabric array does not own its memory, so it cannot be pickled; use its `contiguous()` copy")


class fabricarray(_Borrowed, Fabric, _InKernels[_Element, _Rank]):
    """The attribute `attrib` of a Fabric interface: a dict, or an object whose `__fabric_arrays_interface__` is one.

    Nothing is copied. It keeps `data` alive, whose buckets must stay where they are. An attribute of arrays gives
    `ndim=2`. With only `dtype` and `ndim` it is an annotation, as `fabricarray[dtype]` is.
    """

    buckets: array
    access: Any
    _first: int
    _count: int
    _span: tuple[int, int]
    _runs: builtins.list[tuple[int, array]]
    _pieces: Any  # for `tr_copy_pieces`, unless this is only a part of the attribute

    def __new__(cls, data: Any = None, attrib: str | None = None, dtype: Any = Any, ndim: int | None = None) -> Self:
        if data is None:
            if attrib is not None:
                raise ValueError(f"attrib={attrib!r} needs the `data` that has it")
            return cls._of(dtype, 1 if ndim is None else ndim)
        device, described = _attribute(data, attrib)
        what = f"Fabric attribute {attrib!r}"
        element, rank = _element_type(_entry(described, "type", what), what)
        columns = ("counts", "pointers", "array_lengths")[: rank + 1]
        counts, *addresses = (layout.integers(_entry(described, key, what), f"`{key}` of {what}") for key in columns)
        if any(len(each) != len(counts) for each in addresses):
            raise ValueError(f"{' and '.join(f'`{key}`' for key in columns)} of {what} must have the same length")

        bucket, stored = bucket_type(element, rank), element if rank == 1 else scalars.uint64
        buckets = []
        for number, (start, count) in enumerate(zip(itertools.accumulate(counts, initial=0), counts, strict=False)):
            try:
                if count:
                    parts = [array(ptr=each[number], shape=count, dtype=stored, device=device) for each in addresses]
                    vars(parts[0])["_provider"] = data
                    buckets.append(bucket(start, *parts))
            except (ValueError, BufferError) as error:
                raise ValueError(f"bucket {number} of {what}: {error}") from None
        ranges = [core.address_range(each.items) for each in buckets]
        span = min((low for low, _ in ranges), default=0), max((high for _, high in ranges), default=0)
        with paused():
            table = array(buckets, bucket, device=device)
        access = _entry(described, "access", what)
        self = cls._made(element, rank, buckets=table, _first=0, _count=sum(counts), access=access)
        pieces = ffi.new("uint64_t[]", [number for low, high in ranges for number in (low, high - low)])
        vars(self).update(_span=span, _runs=[(int(each.start), each.items) for each in buckets], _pieces=pieces)
        check_described(self, dtype, ndim)
        return self

    @property
    def shape(self) -> Shape:
        """The number of elements, or of inner arrays."""
        return (int(self._count),)

    @property
    def device(self) -> Device:
        return self.buckets.device

    def __getitem__(self, indices: Any) -> Any:
        """The view at an array of indices. In a kernel, an integer gives the element."""
        return indexedfabricarray(self, indices)

    def __setitem__(self, indices: Any, value: Any) -> None:
        """Only a kernel can assign to an element. `fa[indices] += b` ends here, after it has changed the view."""
        if not isinstance(value, indexedfabricarray) or value._bytes != self[indices]._bytes:
            raise TypeError("outside a kernel, elements cannot be assigned by index; use `fa[indices].assign(data)`")

    def _with_arrays_on(self, device: Any) -> Self:
        if get_device(device) is not self.device:
            raise ValueError(f"a Fabric array borrows memory on {self.device}, so it cannot be moved to {device}")
        return self

    def _block(self, ranges: Sequence[slice]) -> Self:
        kept = range(self._first, self._first + self._count)[ranges[0]]
        changes = {"_first": kept.start, "_count": len(kept)} | ({"_pieces": None} if len(kept) < self.size else {})
        return self._made(self.dtype, self.ndim, **vars(self) | changes)

    def _can_copy_at_once(self) -> bool:
        if self._pieces is None or not self.buckets._is_idle or current_tape() is not None:
            return False
        low, high = self._span
        return not core.is_guarded(array._alias(scalars.uint8, (high - low,), (1,), low, None, True))

    def _copy_at_once(self, line: array, gathers: bool) -> None:
        if gathers:
            before_write(line)
        lib.tr_copy_pieces(ffi.cast("void*", line._address), self._pieces, len(self._runs), gathers)
        if gathers:
            line._notify_written()

    def _long_runs(self) -> Sequence[tuple[int, array]]:
        first, stop = int(self._first), int(self._first) + self.size
        # A tape follows a gradient into the buckets, and warns that it stops there, only if kernels reach them.
        if self.size < _LONG_RUN * len(self._runs) or current_tape() is not None:
            return ()
        if self.size == sum(items.size for _, items in self._runs):
            return self._runs
        spans = [(max(start, first), min(start + items.size, stop), start, items) for start, items in self._runs]
        return [(a - first, items[a - start : b - start]) for a, b, start, items in spans if a < b]

    def _byte_ranges(self) -> builtins.list[tuple[int, int]]:
        return [self._span]


class indexedfabricarray(_Borrowed, IndexedFabric, _InKernels[_Element, _Rank]):
    """The elements of the Fabric array `fa` at `indices`, an int32 array. `fa[indices]` makes one too.

    With only `dtype` and `ndim` it is an annotation, as `indexedfabricarray[dtype]` is.
    """

    _whole_ = fabricarray

    fa: fabricarray
    indices: array

    def __new__(cls, fa: Any = None, indices: Any = None, dtype: Any = None, ndim: int | None = None) -> Self:
        if fa is None and indices is None:
            return cls._of(Any if dtype is None else dtype, 1 if ndim is None else ndim)
        if not isinstance(fa, fabricarray):
            raise TypeError(f"`fa` must be a fabricarray, not {type(fa).__name__}")
        check_described(fa, dtype, ndim)
        return cls._made(fa.dtype, fa.ndim, fa=fa, indices=index_array(indices, fa.device, "the indices"))

    @property
    def shape(self) -> Shape:
        return self.indices.shape

    @property
    def device(self) -> Device:
        return self.fa.device

    def _selections(self) -> Sequence[Selection]:
        return [Selection(0, self.indices, self.fa.size)]

    def _block(self, ranges: Sequence[slice]) -> Self:
        return self._made(self.dtype, self.ndim, fa=self.fa, indices=self.indices[ranges[0]])

    def _byte_ranges(self) -> builtins.list[tuple[int, int]]:
        return [self.fa._span, core.address_range(self.indices)]


def fabricarrayarray(**kwargs: Any) -> Any:
    """`fabricarray` with `ndim=2`: each element is an array with a length of its own."""
    return fabricarray(**kwargs, ndim=2)


def indexedfabricarrayarray(**kwargs: Any) -> Any:
    """`indexedfabricarray` with `ndim=2`."""
    return indexedfabricarray(**kwargs, ndim=2)


def _entry(described: Any, key: str, what: str) -> Any:
    if not isinstance(described, Mapping) or key not in described:
        raise ValueError(f"{what} must be a dict with the key {key!r}")
    return described[key]


def _attribute(data: Any, name: Any) -> tuple[Device, Any]:
    interface, what = getattr(data, "__fabric_arrays_interface__", data), "a Fabric interface"
    if not isinstance(interface, Mapping):
        raise TypeError(f"`data` must be a dict or have `__fabric_arrays_interface__`, unlike {type(data).__name__}")
    if (version := _entry(interface, "version", what)) != 1:
        raise ValueError(f"the Fabric interface has version {version!r}, but only version 1 is known")
    attributes = _entry(interface, "attribs", what)
    if not isinstance(name, str) or name not in attributes:
        raise ValueError(f"the Fabric interface has no attribute {name!r}; it has {', '.join(map(repr, attributes))}")
    return get_device(_entry(interface, "device", what)), attributes[name]


def _element_type(described: Any, what: str) -> tuple[Any, int]:
    """The dtype and the rank."""
    if not isinstance(described, Sequence) or len(described) != 5:
        raise ValueError(f"`type` of {what} must have five items, not be {described!r}")
    is_usable, code, count, depth, role = described
    if not is_usable or role in ("text", "path"):
        raise TypeError(f"{what} cannot be used in kernels; its type is {described!r}")
    if code not in _SCALARS:
        raise TypeError(f"{what} has the unknown scalar code {code!r}")
    if depth not in (0, 1):
        raise ValueError(f"{what} has the array depth {depth!r}, which must be 0 or 1")
    if not hasattr(count, "__index__") or count < 1:
        raise ValueError(f"{what} cannot have {count!r} scalars in an element")
    return _composed(_SCALARS[code], int(count), role, what), int(depth) + 1


def _composed(scalar: Any, count: int, role: Any, what: str) -> Any:
    if count == 1:
        return scalar
    side = math.isqrt(count)
    if role == "quat" and count == 4:
        return quaternion(scalar)
    if role not in ("quat", "matrix", "transform", "frame"):
        return vector(count, scalar)
    if role == "quat" or side * side != count:
        raise ValueError(f"{what} has the role {role!r}, which {count} scalars cannot fill")
    return matrix((side, side), scalar)
