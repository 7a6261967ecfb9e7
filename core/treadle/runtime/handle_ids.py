"""Finding the objects that a launch names by their IDs: in its code, its arguments, and the arrays that it reads."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.compiler.program import Program
from treadle.ir.nodes import Op, Value
from treadle.ir.scalars import I64, U64
from treadle.runtime import handles
from treadle.runtime.array import array
from treadle.runtime.handles import Handle
from treadle.types.arrays import ArrayType

_MAX_SCANNED_PER_LAUNCH = 4096


def constants_in(program: Program) -> set[int]:
    """The numbers in a kernel that could be IDs, such as a `mesh.id` that it took from a global."""
    values = [value for op in program.inlined.reachable_ops() for value in _operands(op)]
    return {int(value.const) for value in values if value.type is U64 and value.const is not None}


def _operands(op: Op) -> list[Value]:
    return [*op.args, *(value for region in op.regions for value in region.yields)]


def offsets_in(program: Program) -> list[int]:
    """Where the arguments have numbers that could be IDs."""
    signature = program.signature
    layouts = {leaf for each in signature.arrays.values() for leaf in (*each.shape, *each.strides)}
    return [at for k, (scalar, at) in enumerate(signature.leaves) if scalar in (U64, I64) and k not in layouts]


def may_hold_ids(a: array | None) -> bool:
    return a is not None and bool(_id_fields(a.dtype))


def is_quick_to_scan(a: array) -> bool:
    return a._is_idle and a.size <= _MAX_SCANNED_PER_LAUNCH


def named_in(a: array) -> list[Handle]:
    """The objects whose IDs an array has now. It waits for the array, if a capture does not forbid that."""
    attributes = vars(a._root)
    if a._is_idle or not a.device.is_capturing:
        values = a._values()
    elif a.device.is_cpu:
        values = a._host_view()
    elif a._objects() or "_ids_last_read" in attributes:
        return [*a._objects(), *handles.find(attributes.get("_ids_last_read", ()))]
    else:
        return handles.live_on(a.device)
    found = handles.find(id_ for path in _id_fields(a.dtype) for id_ in _distinct(values, path))
    if a.device.is_cuda:
        attributes.setdefault("_ids_last_read", set()).update(each.id for each in found)
    return found


def _distinct(values: np.ndarray, path: tuple[str, ...]) -> list[int]:
    for name in path:
        values = values[name]
    return (values.ravel() if values.size < 64 else np.unique(values)).tolist()


@functools.cache
def _id_fields(dtype: Any) -> tuple[tuple[str, ...], ...]:
    """The path to each part of an element that has 64-bit integers."""

    def paths() -> Iterator[tuple[str, ...]]:
        if dtype._scalar_ is None:
            for name, field in dtype._fields_.items():
                if not isinstance(field.type, ArrayType):
                    yield from ((name, *path) for path in _id_fields(field.type))
        elif dtype._leaves_[0][0] in (U64, I64):
            yield ()

    return tuple(paths())
