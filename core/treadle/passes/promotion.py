"""Keeps an element in registers while a loop updates it, as in `force[i] += ...` for each neighbour.

The element is read once before the loop, and written back after it if any trip stored to it. In between it lives in a
small local array, which LLVM turns into registers.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.ir import ops
from treadle.ir.nodes import Function, Op, Region, Value, const
from treadle.ir.scalars import I32, I64, PTR, Type
from treadle.passes.aliasing import Aliasing
from treadle.passes.facts import ArrayParameter, Facts
from treadle.passes.provenance import fixed_offset, offset_chain
from treadle.passes.ranged import RangedRewriter

_MAX_FIELDS = 16
_SLOT = 8  # bytes for each field in the local array


def promote_elements(kernel: Function, arrays: Sequence[ArrayParameter], facts: Facts) -> Function:
    candidates = {loop: found for loop in kernel.body.walk() if loop.name == "for" and (found := _elements_of(loop))}
    if not candidates:
        return kernel
    aliasing = Aliasing(kernel, arrays, facts)
    return _Promoter(kernel, facts, aliasing, candidates).run() if aliasing.sees_all_memory else kernel


@dataclass
class _Element:
    """All that a loop does to one array, at fixed distances from a pointer that no trip changes."""

    root: Value
    base: Value
    offsets: dict[Op, tuple[int, ...]] = field(default_factory=dict)  # of each load and store
    fields: dict[int, Type] = field(default_factory=dict)

    def stores(self) -> list[tuple[int, ...]]:
        return list(dict.fromkeys(offsets for op, offsets in self.offsets.items() if op.name == "store"))

    def slots(self, offsets: Sequence[int]) -> tuple[int, ...]:
        return tuple(_SLOT * list(self.fields).index(offset) for offset in offsets)

    def flag(self, offsets: tuple[int, ...]) -> tuple[int]:
        """The slot that says whether a store to these fields has happened."""
        return (_SLOT * (len(self.fields) + self.stores().index(offsets)),)


def _elements_of(loop: Op) -> list[_Element]:
    changing, accesses = set(loop.regions[0].params), defaultdict(list)
    for op in loop.regions[0].walk():
        if op.name not in ops.PURE or not changing.isdisjoint(op.args):
            changing.update(op.results, *(region.params for region in op.regions))
        if op.name in ("load", "store"):
            accesses[offset_chain(op.args[0])[0]].append(op)
        elif op.name == "while" or (op.name == "atomic" and op.attr.kind in ("cas", "exch")):
            return []  # It may be a lock, which must see and publish the element.
    found = [_element(root, each) for root, each in accesses.items() if changing.isdisjoint(op.args[0] for op in each)]
    return [element for element in found if element]


def _element(root: Value, accesses: list[Op]) -> _Element | None:
    element = _Element(root, fixed_offset(accesses[0].args[0])[0])
    for op in accesses:
        base, start = fixed_offset(op.args[0])
        element.offsets[op] = offsets = tuple(start + offset for offset in op.attr)
        for offset, value in zip(offsets, op.results or op.args[1:], strict=True):
            if base is not element.base or element.fields.setdefault(offset, value.type) is not value.type:
                return None
    sizes = {type_.size for type_ in element.fields.values()}
    is_regular = len(sizes) == 1 and PTR not in element.fields.values() and len(element.fields) <= _MAX_FIELDS
    return element if is_regular and {op.name for op in accesses} == {"load", "store"} else None


class _Promoter(RangedRewriter):
    def __init__(self, kernel: Function, facts: Facts, aliasing: Aliasing, loops: dict[Op, list[_Element]]) -> None:
        super().__init__(kernel, facts)
        self.aliasing, self.loops = aliasing, loops
        self.held: dict[Op, tuple[_Element, Value]] = {}  # for each access, its element and the local array

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op in self.held:
            return self._access(op, args[1:], *self.held[op])
        inside = set(op.regions[0].walk()) if op in self.loops else set()
        taken = [(element, self._take(element, inside)) for element in self.loops.get(op, ())]
        results = super().copy_op(op, args)
        for element, pointers in taken:
            if pointers:
                self._put_back(element, *pointers)
        return results

    def _take(self, element: _Element, inside: set[Op]) -> tuple[Value, Value] | None:
        """Gives the pointers to the element and to its copy, unless the loop could tell that there is a copy."""
        builder, aliasing = self.builder, self.aliasing
        touched = [root for root, accesses in aliasing.accesses.items() if not inside.isdisjoint(accesses)]
        own = inside.intersection(aliasing.accesses[element.root])
        if element.root not in aliasing.arrays or own != element.offsets.keys() or not own.isdisjoint(self.held):
            return None
        base = self._ahead(element.base, inside, {})
        if not (self._is_readable(element, base) and self.facts.holds(*aliasing.apart(element.root, touched))):
            return None
        (copy,) = builder.emit("local", (), (PTR,), _SLOT * (len(element.fields) + len(element.stores())))
        values = builder.emit("load", (base,), list(element.fields.values()), tuple(element.fields))
        builder.emit("store", (copy, *values), (), element.slots(list(element.fields)))
        for offsets in element.stores():
            builder.emit("store", (copy, const(I32, 0)), (), element.flag(offsets))
        self.held.update(dict.fromkeys(own, (element, copy)))
        return base, copy

    def _ahead(self, value: Value, inside: set[Op], done: dict[Value, Value]) -> Value:
        if (op := value.op) is None or op not in inside:
            return self.copy_of([value])[0]
        if value not in done:
            done[value] = self.builder.pure(op.name, *(self._ahead(arg, inside, done) for arg in op.args), attr=op.attr)
        return done[value]

    def _is_readable(self, element: _Element, base: Value) -> bool:
        """Whether every thread's element lies in the array, since even those that would not have read it now do."""
        ranges, pure, array = self.ranges, self.facts.builder.pure, self.aliasing.arrays[element.root]
        reach = ranges.point(pure("bitcast", self.facts.params[array.data], attr=I64))
        for term in offset_chain(base)[1]:
            factors = [interval for value in term if (interval := ranges.derived(value))]
            if len(factors) < len(term):
                return False
            reach = ranges.combine("add", [reach, ranges.combine("mul", factors)])
        first = pure("add", reach.low, const(I64, min(element.fields)))
        last = pure("add", reach.high, const(I64, max(element.fields)))
        return self.facts.holds(reach.valid, *self.aliasing.inside(element.root, [first, last]))

    def _access(self, op: Op, values: list[Value], element: _Element, copy: Value) -> Sequence[Value]:
        offsets = element.offsets[op]
        if op.name == "store":
            self.builder.emit("store", (copy, const(I32, -1)), (), element.flag(offsets))
        return self.builder.emit(op.name, (copy, *values), [each.type for each in op.results], element.slots(offsets))

    def _put_back(self, element: _Element, base: Value, copy: Value) -> None:
        builder = self.builder
        for offsets in element.stores():
            (flag,) = builder.emit("load", (copy,), (I32,), element.flag(offsets))
            with builder.region() as changed:
                types = [element.fields[offset] for offset in offsets]
                builder.emit(
                    "store", (base, *builder.emit("load", (copy,), types, element.slots(offsets))), (), offsets
                )
            builder.branch(builder.pure("lt", flag, const(I32, 0)), changed, Region())
