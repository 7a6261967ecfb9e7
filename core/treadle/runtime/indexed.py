"""`indexedarray`: a view of an array through an array of indices for any of its axes."""

import builtins
from collections.abc import Sequence
from typing import Any, Self

from treadle._native import core
from treadle.runtime.array import FixedRank, _Element, _InKernels, _Rank, array
from treadle.runtime.device import Device
from treadle.runtime.indirect import Indirect, Selection, check_described, index_array, shared
from treadle.runtime.layout import Shape
from treadle.types.indirect import INDEX_FIELDS, Indexed


class indexedarray(Indirect, Indexed, _InKernels[_Element, _Rank]):
    """The elements of `data` at `indices`: one int32 array or None for each leading axis, or one array for the first.

    The axes are picked independently, as with `numpy.ix_`. Nothing is copied, and each index is checked when it is
    used. `a[indices]` makes one too. With only `dtype` and `ndim` it is an annotation, as `indexedarray[dtype]` is.
    """

    data: array

    def __new__(cls, data: Any = None, indices: Any = None, dtype: Any = None, ndim: int | None = None) -> Self:
        if data is None:
            if indices is not None:
                raise ValueError("`indices` need the `data` that they pick from")
            return cls._of(Any if dtype is None else dtype, 1 if ndim is None else ndim)
        data = shared(data, None if dtype is Any else dtype, "the data of an indexedarray")
        check_described(data, dtype, ndim)
        given = [*indices] if isinstance(indices, builtins.list | tuple) else [indices]
        while given and given[-1] is None:
            given.pop()
        lists = [
            None if each is None else index_array(each, data.device, f"the indices of axis {axis}")
            for axis, each in enumerate(given)
        ]
        if len(lists) > data.ndim:
            raise ValueError(f"there are indices for {len(lists)} axes, but the data has the shape {data.shape}")
        return cls._over(data, lists)

    @classmethod
    def _over(cls, data: array, lists: Sequence[array | None]) -> Self:
        fields = dict(zip(INDEX_FIELDS[: data.ndim], [*lists, *[None] * data.ndim], strict=False))
        return cls._made(data.dtype, data.ndim, data=data, **fields)

    @property
    def indices(self) -> builtins.list[array | None]:
        """The indices of each of four axes. None stands for a whole axis, or a missing one."""
        return [*map(vars(self).get, INDEX_FIELDS)]

    @property
    def shape(self) -> Shape:
        pairs = zip(self.data.shape, self.indices, strict=False)
        return tuple([size if indices is None else indices.size for size, indices in pairs])

    @property
    def device(self) -> Device:
        return self.data.device

    @property
    def pinned(self) -> bool:
        return self.data.pinned

    @property
    def requires_grad(self) -> bool:
        """Whether `data` has a gradient buffer."""
        return self.data.requires_grad

    @property
    def grad(self) -> Self | None:
        """The gradient of `data`, through the same indices."""
        return None if self.data.grad is None else self._over(self.data.grad, self.indices)

    def _selections(self) -> Sequence[Selection]:
        pairs = enumerate(zip(self.indices, self.data.shape, strict=False))
        return [Selection(axis, indices, size) for axis, (indices, size) in pairs if indices is not None]

    def _differentiable_part(self) -> array:
        return self.data

    def _block(self, ranges: Sequence[slice]) -> Self:
        pairs = [*zip(ranges, self.indices, strict=False)]
        data = self.data[tuple(part if indices is None else slice(None) for part, indices in pairs)]
        return self._over(data, [None if indices is None else indices[part] for part, indices in pairs])

    def _byte_ranges(self) -> builtins.list[tuple[int, int]]:
        return [core.address_range(each) for each in (self.data, *self.indices) if each is not None]

    def _held(self) -> builtins.list[array]:
        return self.data._held()

    def _objects(self) -> builtins.list[Any]:
        return self.data._objects()

    def _hold(self, kept: builtins.list[Any], is_overwritten: bool = False) -> None:
        self.data._hold(kept)

    def __reduce__(self) -> tuple[Any, ...]:
        return indexedarray, (self.data, self.indices)


class indexedarray1d(FixedRank):
    """`indexedarray` with `ndim=1`. Annotate with `indexedarray1d[T]` or `indexedarray1d(dtype=T)`."""

    _kind, _ndim = indexedarray, 1


class indexedarray2d(FixedRank):
    """`indexedarray` with `ndim=2`. Annotate with `indexedarray2d[T]` or `indexedarray2d(dtype=T)`."""

    _kind, _ndim = indexedarray, 2


class indexedarray3d(FixedRank):
    """`indexedarray` with `ndim=3`. Annotate with `indexedarray3d[T]` or `indexedarray3d(dtype=T)`."""

    _kind, _ndim = indexedarray, 3


class indexedarray4d(FixedRank):
    """`indexedarray` with `ndim=4`. Annotate with `indexedarray4d[T]` or `indexedarray4d(dtype=T)`."""

    _kind, _ndim = indexedarray, 4


def picked(source: array, parts: Sequence[Any]) -> indexedarray:
    """`source[parts]`, where some of the parts are arrays of indices."""
    is_list = [getattr(part, "ndim", 0) != 0 for part in parts]
    view = source[tuple(slice(None) if listed else part for part, listed in zip(parts, is_list, strict=True))]
    named = sum(is_list) + sum(part is None or isinstance(part, slice) for part in parts)
    lists = []
    for part, listed in zip(parts, is_list, strict=True):
        if listed:
            lists.append(part)
        elif part is ...:
            lists += [None] * (view.ndim - named)
        elif part is None or isinstance(part, slice):
            lists.append(None)
    return indexedarray(view, lists)
