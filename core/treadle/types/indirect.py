"""The types of indexed and Fabric arrays.

Each is a struct whose fields are ordinary arrays. So launches, the analysis of writes, derivatives and tapes treat
one as they treat any struct, and only indexing in the frontend knows what the fields mean.
"""

import functools
import typing
from typing import Any, ClassVar

from treadle.types import scalars
from treadle.types.arrays import MAX_RANK, ArrayType, IndirectArray
from treadle.types.describe import as_type, is_array_type, is_generic, type_name
from treadle.types.structs import Struct, set_fields

INDICES = ArrayType(scalars.int32)
INDEX_FIELDS = tuple(f"indices{axis}" for axis in range(MAX_RANK))


class IndirectStruct(Struct, IndirectArray):
    """The runtime's class for each kind derives from one of the three below, and each concrete type from that."""

    _ranks_: ClassVar[range]

    @classmethod
    def _field_types(cls, dtype: Any, ndim: int) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def _of(cls, dtype: Any, ndim: Any) -> Any:
        """The possibly generic type of this kind with these elements and this rank."""
        kind = getattr(cls, "_kind_", cls)
        if ndim is not Any and (type(ndim) is not int or ndim not in cls._ranks_):
            raise ValueError(f"{kind.__name__} has 1 to {cls._ranks_[-1]} dimensions, not {ndim!r}")
        if is_array_type(element := as_type(dtype)):
            raise TypeError("the elements of an array cannot be arrays; put them in a struct")
        return _indirect_type(kind, element, ndim)

    def __class_getitem__(cls, parameters: Any) -> Any:
        """`kind[dtype]` or `kind[dtype, Literal[ndim]]`."""
        dtype, ndim = parameters if isinstance(parameters, tuple) else (parameters, 1)
        return cls._of(dtype, typing.get_args(ndim)[0] if typing.get_origin(ndim) is typing.Literal else ndim)


class Indexed(IndirectStruct):
    """`data`, and for each axis the indices to pick along it, or None for all."""

    _ranks_ = range(1, MAX_RANK + 1)

    @classmethod
    def _field_types(cls, dtype: Any, ndim: int) -> dict[str, Any]:
        return {"data": ArrayType(dtype, ndim)} | dict.fromkeys(INDEX_FIELDS[:ndim], INDICES)


class Fabric(IndirectStruct):
    """`_count` elements from position `_first` of a table of `buckets`, none of which is empty."""

    _ranks_ = range(1, 3)

    @classmethod
    def _field_types(cls, dtype: Any, ndim: int) -> dict[str, Any]:
        return {"buckets": ArrayType(bucket_type(dtype, ndim)), "_first": scalars.int64, "_count": scalars.int64}


class IndexedFabric(IndirectStruct):
    """The elements of the Fabric array `fa` at `indices`."""

    _ranks_ = Fabric._ranks_
    _whole_: ClassVar[type[Fabric]]

    @classmethod
    def _field_types(cls, dtype: Any, ndim: int) -> dict[str, Any]:
        return {"fa": cls._whole_._of(dtype, ndim), "indices": INDICES}


@functools.cache
def bucket_type(dtype: Any, ndim: int) -> Any:
    """The `items` of a bucket from position `start` on. At rank 2 they are addresses of arrays that have `lengths`."""
    fields = {"start": scalars.int64, "items": ArrayType(dtype if ndim == 1 else scalars.uint64)}
    return set_fields(type("Bucket", (Struct,), {}), fields | ({"lengths": fields["items"]} if ndim == 2 else {}))


_made: dict[tuple[Any, Any, Any], Any] = {}


def _indirect_type(kind: Any, dtype: Any, ndim: Any) -> Any:
    if known := _made.get((kind, dtype, ndim)):
        return known
    rank = "" if ndim == 1 else f", ndim={type_name(ndim)}"
    cls: Any = type(f"{kind.__name__}(dtype={type_name(dtype)}{rank})", (kind,), {"__module__": kind.__module__})
    cls._canonical_, cls._kind_, cls.dtype, cls.ndim = cls, kind, dtype, ndim
    if ndim is not Any and not is_generic(dtype):
        set_fields(cls, kind._field_types(dtype, ndim))
    return _made.setdefault((kind, dtype, ndim), cls)  # types are compared by identity, also between threads
