"""Builds regions, folding constants and sharing repeated pure ops on the way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle.ir import ops
from treadle.ir.evaluate import EVALUABLE, evaluate
from treadle.ir.identities import IDENTITIES, simplify_cast
from treadle.ir.nodes import FALSE, TRUE, Location, Op, Region, Site, Value, const
from treadle.ir.scalars import BOOL, I64, PTR, Type


class Builder:
    def __init__(self) -> None:
        self.current = Region()
        self.location: Location | None = None
        self.op_count = 0
        # What is known to have been computed or checked here. Dicts keep order, so leaving a region pops its own.
        self._available: dict[tuple[Any, ...], Any] = {}

    @contextmanager
    def region(self, param_types: Sequence[Type] = ()) -> Iterator[Region]:
        """Direct new ops into a new region."""
        outer, known = self.current, len(self._available)
        self.current = Region([Value(type) for type in param_types])
        try:
            yield self.current
        finally:
            self.current = outer
            while len(self._available) > known:
                self._available.popitem()

    def param(self, type: Type) -> Value:
        self.current.params.append(Value(type))
        return self.current.params[-1]

    def emit(
        self,
        name: str,
        args: Sequence[Value],
        result_types: Sequence[Type] = (),
        attr: Any = None,
        regions: Sequence[Region] = (),
    ) -> tuple[Value, ...]:
        """Append an op as it is."""
        op = Op(name, args, result_types, attr, regions, self.location)
        self.current.ops.append(op)
        self.op_count += 1
        return op.results

    def pure(self, name: str, *args: Value, attr: Any = None) -> Value:
        key = (name, args, attr)
        if known := self._available.get(key):
            return known
        result = _result_type(name, args, attr)
        if name in EVALUABLE and all(arg.const is not None for arg in args):
            number = evaluate(name, [arg.const for arg in args], args[0].type, result)
            if number == number:  # A Python float would lose the bits of a NaN.
                return const(result, number)
        if name == "cast":
            simpler = simplify_cast(self, args[0], attr)
        else:
            simpler = IDENTITIES[name](self, *args) if name in IDENTITIES else None
        self._available[key] = value = simpler or self.emit(name, args, (result,), attr)[0]
        return value

    def cast(self, value: Value, type: Type) -> Value:
        return value if value.type is type else self.pure("cast", value, attr=type)

    def all(self, conditions: Sequence[Value]) -> Value:
        result = TRUE
        for condition in conditions:
            result = self.pure("and", result, condition)
        return result

    def minimum(self, a: Value, b: Value) -> Value:
        return self.pure("select", self.pure("lt", a, b), a, b)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.pure("select", self.pure("lt", a, b), b, a)

    def least(self, value: Value) -> Value:
        """The minimum of an unsigned integer over the gang."""
        return self.emit("least", (value,), (value.type,))[0]

    def greatest(self, value: Value) -> Value:
        return self.pure("not", self.least(self.pure("not", value)))

    def index(self, index: Value, size: Value, site: Site) -> Value:
        if index.const is not None and size.const is not None and -size.const <= index.const < size.const:
            return const(size.type, index.const % size.const)
        key = ("index", index, size)
        if key not in self._available:
            self._available[key] = self.emit("index", (index, size), (size.type,), site)[0]
        return self._available[key]

    def require(self, condition: Value, reported: Sequence[Value], site: Site) -> None:
        key = ("require", condition)
        if condition is not TRUE and key not in self._available:
            self._available[key] = condition
            self.emit("require", (condition, *reported), (), site)

    def fixed_load(self, pointer: Value, types: Sequence[Type], offsets: Sequence[int]) -> list[Value]:
        """A load from memory that never changes, so that fields which were read before are not read again."""
        keys = [("load", pointer, type, offset) for type, offset in zip(types, offsets, strict=True)]
        if new := [key for key in keys if key not in self._available]:
            loaded = self.emit("load", (pointer,), [key[2] for key in new], tuple(key[3] for key in new))
            self._available.update(zip(new, loaded, strict=True))
        return [self._available[key] for key in keys]

    def once(self, key: tuple[Any, ...], make: Callable[[], Sequence[Value]]) -> list[Value]:
        """What `make` gave for this key, if that is still in reach."""
        if key not in self._available:
            self._available[key] = make()
        return list(self._available[key])

    def branch(self, condition: Value, then: Region, otherwise: Region) -> list[Value]:
        """Append an `if`, and give the value of each pair of yields."""
        if condition.const is not None:
            taken = then if condition.const else otherwise
            self.current.ops += taken.ops
            return taken.yields
        pairs = list(zip(then.yields, otherwise.yields, strict=True))
        inside = {result for region in (then, otherwise) for op in region.ops for result in op.results}
        computed = list(dict.fromkeys(pair for pair in pairs if not inside.isdisjoint(pair)))
        results = {}
        if then.ops or otherwise.ops:
            then.yields, otherwise.yields = [a for a, _ in computed], [b for _, b in computed]
            merged = self.emit("if", (condition,), [a.type for a, _ in computed], regions=(then, otherwise))
            results = dict(zip(computed, merged, strict=True))
        return [results.get(pair) or self.pure("select", condition, *pair) for pair in pairs]

    def loop(
        self, name: str, control: Value, initial: Sequence[Value], body: Region, hint: str | None = None
    ) -> Sequence[Value]:
        if control is FALSE or (control.const is not None and control.const <= 0):
            return initial
        return self.emit(name, (control, *initial), [value.type for value in initial], hint, (body,))


def _result_type(name: str, args: Sequence[Value], attr: Any) -> Type:
    if name in ops.COMPARISONS:
        return BOOL
    if name == "handles":
        return PTR
    if name in ops.CASTS:
        return attr
    return args[name == "select"].type if args else I64
