"""What the library writes tree searches with.

Threads part ways in a tree, so a gang cannot help them. A `@traversal` runs for one thread at a time, and spends the
SIMD lanes on `sweep`s over the slots of a wide node. On a GPU, a sweep is a plain loop.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from treadle.frontend.context import Context
from treadle.frontend.function import Function, intrinsic
from treadle.frontend.gradients import nondifferentiable
from treadle.frontend.literals import settle
from treadle.frontend.places import Memory
from treadle.frontend.values import Typed
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Value, const
from treadle.ir.scalars import I32, I64, PTR
from treadle.types.scalars import float32, int32, int64

P = ParamSpec("P")
R = TypeVar("R")

_FOLDS = {"bits": (int32, 0), "min": (int32, I32.highest), "add": (float32, 0)}  # the result of no trips


def traversal(f: Callable[P, R]) -> Function[P, R]:
    """A `@nondifferentiable` helper that runs for one thread at a time. It must end, and should make no checks."""
    function = nondifferentiable(f)
    function._overloads[0].is_traversal = True
    return function


@intrinsic
def sweep(ctx: Context, count: int, folds: str, function: Any, *args: Any) -> Any:
    """Calls `function(k, *args)` for each int64 `k` below `count`, which is 2 to 32, and folds the results.

    No call may touch memory that another writes. `folds` has a word for each result: "bits" makes an int with bit k
    set if that call gave True, "min" takes the least int, and "add" sums floats in order.
    """
    builder, kinds = ctx.builder, folds.split()
    types = [_FOLDS[kind][0] for kind in kinds]
    with builder.region([I64, *(type_._ir_ for type_ in types)]) as body:
        trip, *carried = body.params
        given = ctx.call(function, Typed(int64, (trip,)), *args)
        terms = [settle(term).leaf for term in ([given] if len(kinds) == 1 else given or ())]
        body.yields = [TRUE, *(_fold(builder, trip, *each) for each in zip(kinds, carried, terms, strict=True))]
    initial = [const(type_._ir_, _FOLDS[kind][1]) for kind, type_ in zip(kinds, types, strict=True)]
    folded = builder.loop("for", const(I64, count), initial, body, ops.SWEEP)
    results = tuple(Typed(type_, (value,)) for type_, value in zip(types, folded, strict=True))
    return results[0] if len(kinds) == 1 else results or None


def _fold(builder: Builder, trip: Value, kind: str, old: Value, term: Value) -> Value:
    if kind == "bits":
        return builder.pure("or", old, builder.pure("shl", builder.cast(term, I32), builder.cast(trip, I32)))
    return builder.minimum(term, old) if kind == "min" else builder.pure("add", old, term)


class _Pointer:
    """The type of a bare address. Nothing checks its use, so it is only for memory that the library alone writes."""

    _leaves_ = ((PTR, 0),)
    _scalar_ = None


@intrinsic
def data_of(ctx: Context, array: Any) -> Any:
    """The address of a contiguous array."""
    return Typed(_Pointer, array.leaves[:1])


@intrinsic
def scratch(ctx: Context, size: int) -> Any:
    """The address of `size` bytes of this thread's own, which are not cleared."""
    return Typed(_Pointer, ctx.builder.emit("local", (), (PTR,), size))


@intrinsic
def advance(ctx: Context, address: Any, count: Any, size: int) -> Any:
    """The address that is `count` times `size` bytes on."""
    return Typed(_Pointer, (ctx.builder.pure("offset", address.leaf, settle(count).leaf, const(I64, size)),))


@intrinsic
def peek(ctx: Context, address: Any, index: Any, dtype: Any) -> Any:
    """Element `index` of the `dtype`s at `address`."""
    return Memory.at(dtype, ctx.call(advance, address, index, dtype._size_).leaf).read(ctx)


@intrinsic
def poke(ctx: Context, address: Any, index: Any, value: Any) -> None:
    """Sets element `index` of those at `address`, which have the type of `value`."""
    value = settle(value)
    Memory.at(value.type, ctx.call(advance, address, index, value.type._size_).leaf).write(ctx, value)
