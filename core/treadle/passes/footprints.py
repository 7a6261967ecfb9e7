"""Which part of an array argument a launch can touch: a range of indices along each axis."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from treadle.ir import evaluate, ops
from treadle.ir.nodes import Function, Value
from treadle.ir.scalars import I64, PTR, Number
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.provenance import Provenance, offset_chain
from treadle.passes.prune import prune, used_values
from treadle.passes.ranges import Ranges

READS = frozenset({"load", "atomic"})
WRITES = ops.WRITES
_ACCESSES = READS | WRITES
_MAX_AXES = 4


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]


class Footprint:
    """The elements of one array that the ops of some kinds may reach."""

    def __init__(self, kernel: Function, array: ArrayParameter, kinds: Container[str]) -> None:
        facts = Facts(kernel, (1,) * _MAX_AXES, None)
        facts.bind(kernel)
        ranges, params = Ranges.of_kernel(kernel, facts), kernel.body.params
        accesses = [_indices(pointer, params, array) for pointer in _pointers(kernel, params[array.data], kinds)]
        self._counts: list[int] = []  # of the bounds on each axis, with none for a whole axis
        yields: list[Value] = []
        for axis in range(len(array.shape)):
            bounds = [index and ranges.derived(index) for index in dict.fromkeys(access[axis] for access in accesses)]
            known = [bound for bound in bounds if bound] if all(bounds) else []
            self._counts.append(len(known))
            yields += [value for bound in known for value in (bound.valid, bound.low, bound.high)]
        facts.builder.current.yields = yields
        self._bounds = prune(Function("footprint", facts.builder.current))
        used = used_values(self._bounds)
        self.is_whole = not yields
        self.leaves = [position for position, param in enumerate(self._bounds.body.params) if param in used]

    def box(self, extent: Sequence[int], leaves: Sequence[Number], shape: Sequence[int]) -> Box | None:
        """The box for a launch with these values of `self.leaves`, or None if it is the whole array."""
        arguments: list[Number] = [0] * len(self._bounds.body.params)
        for position, value in zip(self.leaves, leaves, strict=True):
            arguments[position] = value
        results = map(int, evaluate.run(self._bounds, arguments, (*extent, *[1] * _MAX_AXES)))
        box = []
        for count, size in zip(self._counts, shape, strict=True):
            spans = [_span(next(results), next(results), next(results), size) for _ in range(count)]
            spans = [span for span in spans if span[0] < span[1]] or [(0, 0 if count else size)]
            start = min(low for low, _ in spans)
            box.append((start, max(high for _, high in spans) - start))
        return None if box == [(0, size) for size in shape] else Box(*zip(*box, strict=True))


def _span(valid: int, low: int, high: int, size: int) -> tuple[int, int]:
    if not valid or low < 0 <= high:
        return 0, size
    wrap = size if low < 0 else 0
    return max(low + wrap, 0), min(high + wrap + 1, size)


def _pointers(kernel: Function, data: Value, kinds: Container[str]) -> list[Value | None]:
    """The addresses in an array that are accessed. None stands for any."""
    provenance, found = Provenance(kernel), []
    for op in kernel.body.walk():
        if op.name in kinds and data in provenance.roots(op.args[:1]):
            found.append(op.args[0])
        passed = op.args[1:] if op.name in _ACCESSES else op.args if op.name in ("call", "extern") else ()
        if data in provenance.roots([arg for arg in passed if arg.type is PTR]):
            return [None]
    return [*found]


def _indices(pointer: Value | None, params: Sequence[Value], array: ArrayParameter) -> list[Value | None]:
    """The index along each axis that leads to an address, before it is checked, or None where that is not plain."""
    unknown: list[Value | None] = [None] * len(array.shape)
    if pointer is None:
        return unknown
    base, terms = offset_chain(pointer)
    strides = [params[position] for position in array.strides]
    # A constant stride steps within an element.
    if base is not params[array.data] or any(stride not in strides and stride.const is None for _, stride in terms):
        return unknown
    steps = [[index for index, stride in terms if stride is own] for own in strides]
    return [
        _unchecked(step[0], params[size]) if len(step) == 1 else None
        for step, size in zip(steps, array.shape, strict=True)
    ]


def _unchecked(index: Value, size: Value) -> Value | None:
    op = index.op
    return op.args[0] if op and op.name == "index" and op.args[1] is size and index.type is I64 else None
