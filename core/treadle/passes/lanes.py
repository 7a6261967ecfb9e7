"""How each value varies across the lanes of a SIMD gang, whose threads are neighbours on the launch's last axis."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value
from treadle.passes.provenance import offset_chain, private_locals


class Spread(NamedTuple):
    """Each lane holds `stride` more than the one before. Unless that is `exact`, it is only worth testing for."""

    stride: int | None
    exact: bool


UNIFORM = Spread(0, True)
VARYING = Spread(None, False)
ANY_WIDTH = 8  # for a pass that comes before the width is chosen; spreads are the same at every width but 1


def _likely(stride: int | None) -> Spread:
    return Spread(stride or None, False)


def _join(a: Spread, b: Spread) -> Spread:
    if a == b:
        return a
    if UNIFORM in (a, b):  # such as an index that is clamped at an edge
        return _likely(a.stride or b.stride)
    return _likely(a.stride if a.stride == b.stride else None)


def _diverged(spread: Spread) -> Spread:
    return _likely(spread.stride)


class Lanes:
    """The analysis of one function for one set of parameter spreads. At width 1, everything is uniform."""

    def __init__(
        self,
        function: Function,
        params: Sequence[Spread],
        width: int,
        axis: int,
        memo: "dict[tuple[Function, tuple[Spread, ...], int], Lanes] | None" = None,
    ) -> None:
        self.function, self.width, self.axis = function, width, axis
        self.memo = {} if memo is None else memo
        self.spreads: dict[Value, Spread] = dict(zip(function.body.params, params, strict=True))
        # The lanes of these can alternate in memory, so that one index is one vector.
        self.interleaved = private_locals(function) if width > 1 else set()
        if width > 1:
            self._region(function.body)

    @classmethod
    def of_kernel(cls, kernel: Function, width: int, axis: int) -> "Lanes":
        return cls(kernel, [UNIFORM] * len(kernel.body.params), width, axis)

    def __getitem__(self, value: Value) -> Spread:
        return self.spreads.get(value, UNIFORM)

    def callee(self, call: Op) -> "Lanes":
        width = 1 if call.attr.is_traversal else self.width
        params = tuple(UNIFORM if width == 1 or self[arg] == UNIFORM else VARYING for arg in call.args)
        key = (call.attr, params, width)
        if key not in self.memo:
            self.memo[key] = Lanes(*key, self.axis, self.memo)
        return self.memo[key]

    def diverges(self, op: Op) -> bool:
        """Whether lanes can take different branches, or leave the loop on different trips."""
        controls = [op.args[0], op.regions[0].yields[0]] if op.name in ops.LOOPS else op.args
        return any(self[control] != UNIFORM for control in controls)

    def _region(self, region: Region) -> None:
        for op in region.ops:
            self.spreads.update(zip(op.results, self._results(op), strict=True))

    def _results(self, op: Op) -> Sequence[Spread]:
        args = [self[arg] for arg in op.args]
        if op.name == "if":
            for region in op.regions:
                self._region(region)
            joined = [_join(self[a], self[b]) for a, b in zip(*(region.yields for region in op.regions), strict=True)]
            return list(map(_diverged, joined)) if self.diverges(op) else joined
        if op.name in ops.LOOPS:
            return self._loop(op, args[1:])
        if op.name == "call":
            callee = self.callee(op)
            return [VARYING if op.attr.is_traversal else callee[value] for value in op.attr.body.yields]
        if op.name == "tid":
            return [Spread(int(op.attr == self.axis), True)]
        if op.name == "heap":
            return [UNIFORM]
        if op.name in (*ops.HINTS, "least"):
            return [UNIFORM] if op.name == "least" else args
        if op.name == "local":
            return [UNIFORM if op.results[0] in self.interleaved else Spread(op.attr, True)]
        if op.name in ("atomic", "extern") or (op.name == "load" and offset_chain(op.args[0])[0] in self.interleaved):
            return [VARYING] * len(op.results)
        if all(arg == UNIFORM for arg in args):
            return [UNIFORM] * len(op.results)
        return [VARYING if op.name == "load" else _arithmetic(op, args) for _ in op.results]

    def _loop(self, op: Op, initial: list[Spread]) -> list[Spread]:
        body, params = op.regions[0], ops.carried_params(op)
        # Spreads only ever widen, so a nested loop resumes from its last answer.
        spreads = [_widen(self.spreads.get(param), new) for param, new in zip(params, initial, strict=True)]
        while True:
            self.spreads.update(zip(params, spreads, strict=True))
            self._region(body)
            widened = [_widen(old, self[value]) for old, value in zip(spreads, body.yields[1:], strict=True)]
            if widened == spreads:
                return list(map(_diverged, spreads)) if self.diverges(op) else spreads
            spreads = widened


def _widen(old: Spread | None, new: Spread) -> Spread:
    return new if old is None else _join(old, new)


def _arithmetic(op: Op, args: list[Spread]) -> Spread:
    first, last = args[0], args[-1]
    if op.results[0].type.is_float or op.name in ops.COMPARISONS:
        return VARYING
    if op.name == "select":
        joined = _join(args[1], args[2])
        return joined if first == UNIFORM else _diverged(joined)
    if any(arg.stride is None for arg in args):
        return VARYING
    a, b, exact = first.stride or 0, last.stride or 0, all(arg.exact for arg in args)
    factors = [arg.const for arg in op.args]
    if op.name in ("add", "sub", "neg"):
        stride = {"add": a + b, "sub": a - b, "neg": -a}[op.name]
    elif op.name == "mul" and factors != [None, None]:
        stride = (a + b) * (factors[0] or factors[1] or 0)
    elif op.name == "shl" and factors[1] is not None:
        stride = a << factors[1] % op.results[0].type.bits
    elif op.name == "cast" and op.results[0].type.is_int:
        # Widening shows a wrap that the narrow type hid.
        stride, exact = a, exact and op.results[0].type.size <= op.args[0].type.size
    elif op.name in ("index", "rem") and last == UNIFORM:
        stride, exact = a, False
    else:
        return VARYING  # Memory ops look at the parts of an `offset` themselves.
    if abs(stride) >= 2**31:
        return VARYING
    return Spread(stride, True) if exact else _likely(stride)
