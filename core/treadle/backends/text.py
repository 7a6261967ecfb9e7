"""LLVM IR as text: types, constants, and the instructions of one function."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from treadle.ir.scalars import BOOL, F32, F64, PTR, SIGNED, Number, Type

_NAMES = {BOOL: "i1", F32: "float", F64: "double", PTR: "ptr"}
_MANGLED = {"float": "f32", "double": "f64", "ptr": "p0"}


def scalar_type(type_: Type) -> str:
    """Half floats are held as their bits."""
    return _NAMES.get(type_) or f"i{type_.bits}"


@dataclass(frozen=True, slots=True)
class Operand:
    """An LLVM value. Formatting it gives its type and name, as an instruction's operand has them."""

    element: str
    count: int  # 0 for a scalar
    name: str

    @property
    def type(self) -> str:
        return type_text(self.element, self.count)

    @property
    def suffix(self) -> str:
        """Its type as part of an intrinsic's name."""
        return f"v{self.count}" * bool(self.count) + _MANGLED.get(self.element, self.element)

    def named(self, name: object) -> "Operand":
        return Operand(self.element, self.count, str(name))

    def filled(self, text: object) -> "Operand":
        """A constant of this type, with `text` in every lane."""
        return self.named(f"splat ({self.element} {text})" if self.count else text)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_text(element: str, count: int) -> str:
    return f"<{count} x {element}>" if count else element


def number_text(type_: Type, number: Number) -> str:
    if type_ is BOOL:
        return "true" if number else "false"
    if type_ is PTR:
        return "null"
    if type_ in (F32, F64):
        return "0x" + struct.pack(">d", number).hex().upper()
    return str(SIGNED[type_.size].from_bytes(type_.to_bytes(type_.convert(number))))


def constant(type_: Type, number: Number, count: int = 0) -> Operand:
    return Operand(scalar_type(type_), count, "").filled(number_text(type_, number))


def constant_vector(type_: Type, numbers: Iterable[int]) -> Operand:
    items = [f"{scalar_type(type_)} {number_text(type_, number)}" for number in numbers]
    return Operand(scalar_type(type_), len(items), f"<{', '.join(items)}>")


def i32(number: int) -> Operand:
    return Operand("i32", 0, str(number))


def i64(number: int) -> Operand:
    return Operand("i64", 0, str(number))


def pointer(name: str) -> Operand:
    return Operand("ptr", 0, name)


class Body:
    """The instructions of one function. Each method appends one or a few, and gives the result."""

    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self._count = 0
        self._scraps: dict[object, tuple[str, int]] = {}

    def text(self, header: str) -> str:
        scraps = [f"  {name} = alloca [{size} x i8], align 64" for name, size in self._scraps.values()]
        return "\n".join([f"define {header} {{", "entry:", *scraps, *self.allocas, *self.lines, "}", ""])

    def fresh(self, stem: str = "%v") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def value(self, element: str, count: int, instruction: str) -> Operand:
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return Operand(element, count, name)

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def branch(self, condition: Operand, then: str, otherwise: str, rare: bool = False) -> None:
        self.do(f"br {condition}, label %{then}, label %{otherwise}" + ", !prof !0" * rare)

    @contextmanager
    def when(self, condition: Operand, rare: bool = False) -> Iterator[None]:
        then, after = self.fresh("then"), self.fresh("after")
        self.branch(condition, then, after, rare)
        self.start(then)
        yield
        self.jump(after)
        self.start(after)

    def either(
        self,
        condition: Operand,
        then: Callable[[], list[Operand] | None],
        otherwise: Callable[[], list[Operand] | None],
    ) -> list[Operand]:
        """Emit both sides of a branch, and merge the operands that they give."""
        labels, after, outcomes = (self.fresh("then"), self.fresh("else")), self.fresh("after"), []
        self.branch(condition, *labels)
        for label, emit in zip(labels, (then, otherwise), strict=True):
            self.start(label)
            outcomes.append([(operand, self.block) for operand in emit() or []])
            self.jump(after)
        self.start(after)
        return self.phis(list(zip(*outcomes, strict=True)))

    @contextmanager
    def counting(self, first: Operand, stop: Operand, step: Operand | int) -> Iterator[Operand]:
        source, loop, after = self.block, self.fresh("count"), self.fresh("after")
        self.branch(self.compare("slt", first, stop), loop, after)
        self.start(loop)
        (counter,), place = self.open_phis([first], source)
        yield counter
        following = self.binary("add nsw", counter, i64(step) if isinstance(step, int) else step)
        self.close_phis(place, [following])
        self.branch(self.compare("slt", following, stop), loop, after)
        self.start(after)

    def phis(self, incoming: Sequence[Sequence[tuple[Operand, str]]]) -> list[Operand]:
        """All the phis of the block that has just started, each from its pairs of operand and source block."""
        merged = []
        for pairs in incoming:
            first, listed = pairs[0][0], ", ".join(f"[{operand.name}, %{label}]" for operand, label in pairs)
            merged.append(self.value(first.element, first.count, f"phi {first.type} {listed}"))
        return merged

    def open_phis(self, initial: Sequence[Operand], source: str) -> tuple[list[Operand], int]:
        """A loop's phis, and the place that `close_phis` completes once the next values are known."""
        place = len(self.lines)
        return self.phis([[(operand, source)] for operand in initial]), place

    def close_phis(self, place: int, following: Sequence[Operand]) -> None:
        for line, operand in enumerate(following, place):
            self.lines[line] += f", [{operand.name}, %{self.block}]"

    def scrap(self, size: int, purpose: object = None) -> Operand:
        """Stack memory of at least `size` bytes, which all uses with one purpose share."""
        name, largest = self._scraps.get(purpose) or (self.fresh(), 0)
        self._scraps[purpose] = (name, max(size, largest))
        return pointer(name)

    def variable(self, initial: Operand) -> Operand:
        """A stack slot, set at the function's entry, that LLVM turns into a register."""
        name = self.fresh()
        self.allocas += [f"  {name} = alloca {initial.type}", f"  store {initial}, ptr {name}"]
        return pointer(name)

    def load(
        self, element: str, count: int, address: Operand, align: int | None = None, is_fixed: bool = False
    ) -> Operand:
        """`is_fixed` promises that the memory does not change."""
        hints = _alignment(align) + ", !invariant.load !{}" * is_fixed
        return self.value(element, count, f"load {type_text(element, count)}, {address}{hints}")

    def store(self, value: Operand, address: Operand, align: int | None = None) -> None:
        self.do(f"store {value}, {address}" + _alignment(align))

    def compare_and_swap(self, address: Operand, expected: Operand, new: Operand, order: str) -> Operand:
        """Gives what was there."""
        instruction = f"cmpxchg {address}, {expected}, {new} {order} {order.split()[-1]}"
        return self.value(new.element, 0, f"extractvalue {self.value(f'{{{new.element}, i1}}', 0, instruction)}, 0")

    def binary(self, name: str, a: Operand, b: Operand) -> Operand:
        return self.value(a.element, a.count, f"{name} {a}, {b.name}")

    def compare(self, predicate: str, a: Operand, b: Operand) -> Operand:
        return self.value(
            "i1", a.count, f"{'fcmp' if a.element in ('float', 'double') else 'icmp'} {predicate} {a}, {b.name}"
        )

    def invert(self, a: Operand) -> Operand:
        return self.binary("xor", a, a.filled("true" if a.element == "i1" else -1))

    def conjunction(self, conditions: Sequence[Operand]) -> Operand:
        result = conditions[0]
        for condition in conditions[1:]:
            result = self.binary("and", result, condition)
        return result

    def freeze(self, value: Operand) -> Operand:
        """Lanes that were never written must hold some fixed number, or LLVM may treat their uses as unreachable."""
        return self.value(value.element, value.count, f"freeze {value}")

    def select(self, condition: Operand, then: Operand, otherwise: Operand) -> Operand:
        return self.value(then.element, then.count, f"select {condition}, {then}, {otherwise}")

    def convert(self, name: str, value: Operand, element: str) -> Operand:
        if value.element == element:
            return value
        return self.value(element, value.count, f"{name} {value} to {type_text(element, value.count)}")

    def advance(self, address: Operand, distance: Operand | int) -> Operand:
        """`address` plus a number of bytes. Either can be a vector."""
        if isinstance(distance, int):
            return self.advance(address, i64(distance)) if distance else address
        return self.value("ptr", address.count or distance.count, f"getelementptr i8, {address}, {distance}")

    def word(self, address: Operand, index: Operand) -> Operand:
        return self.value("ptr", 0, f"getelementptr i64, {address}, {index}")

    def splat(self, value: Operand, count: int) -> Operand:
        if not value.name.startswith("%"):
            return Operand(value.element, count, "").filled(value.name)
        return self.shuffle(self.insert(Operand(value.element, 1, "poison"), value, 0), None, [0] * count)

    def extract(self, vector: Operand, lane: Operand | int) -> Operand:
        if not vector.count:
            return vector
        return self.value(vector.element, 0, f"extractelement {vector}, {i32(lane) if isinstance(lane, int) else lane}")

    def insert(self, vector: Operand, value: Operand, lane: int) -> Operand:
        return self.value(vector.element, vector.count, f"insertelement {vector}, {value}, i32 {lane}")

    def shuffle(self, first: Operand, second: Operand | None, lanes: Sequence[int]) -> Operand:
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.value(
            first.element, len(lanes), f"shufflevector {first}, {second or first.named('poison')}, {order}"
        )

    def call(self, result: Operand | None, name: str, *args: Operand) -> Operand:
        """Call a function that is defined outside the module. `result` gives only the type."""
        returns = result.type if result else "void"
        self.declarations[name] = f"declare {returns} @{name}({', '.join(arg.type for arg in args)})"
        instruction = f"call {returns} @{name}({', '.join(map(str, args))})"
        if result:
            return self.value(result.element, result.count, instruction)
        self.do(instruction)
        return i32(0)

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        """An intrinsic whose result has the type of its first argument."""
        return self.call(args[0], f"llvm.{name}.{args[0].suffix}", *args)

    def bits(self, mask: Operand) -> Operand:
        """A mask as an i64, with lane 0 lowest."""
        packed = self.value(f"i{mask.count}", 0, f"bitcast {mask} to i{mask.count}") if mask.count else mask
        return self.convert("zext", packed, "i64")

    def any(self, mask: Operand) -> Operand:
        return self.compare("ne", self.bits(mask), i64(0)) if mask.count else mask

    def all(self, mask: Operand) -> Operand:
        return self.invert(self.any(self.invert(mask)))

    @contextmanager
    def each_set_bit(self, bits: Operand) -> Iterator[Operand]:
        """A loop over the positions of the ones in `bits`, which is not zero, from the lowest."""
        source, loop, after = self.block, self.fresh("lane"), self.fresh("after")
        self.jump(loop)
        self.start(loop)
        (left,), place = self.open_phis([bits], source)
        yield self.intrinsic("cttz", left, constant(BOOL, True))
        rest = self.binary("and", left, self.binary("sub", left, i64(1)))
        self.close_phis(place, [rest])
        self.branch(self.compare("ne", rest, i64(0)), loop, after)
        self.start(after)


def _alignment(align: int | None) -> str:
    return f", align {align}" if align else ""
