"""Things that can be assigned to: variables, memory, and parts of either."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.frontend import limits, variables
from treadle.frontend.arrays import Array, narrow
from treadle.frontend.context import Context, Retry
from treadle.frontend.diagnostics import Problem
from treadle.frontend.values import Typed
from treadle.ir.nodes import TRUE, Atomic, Site, Value, const, verbatim
from treadle.ir.scalars import BOOL, I64, PTR


@dataclass(frozen=True)
class Place(ABC):
    type: Any

    @abstractmethod
    def read(self, ctx: Context) -> Typed: ...

    @abstractmethod
    def write(self, ctx: Context, value: Typed) -> None: ...

    def root(self) -> "Place":
        return self

    def part(self, type_: Any, positions: Sequence[int]) -> "Place":
        """The leaves at `positions`, as a `type_`."""
        return Part(type_, self, positions)

    def choose(self, ctx: Context, type_: Any, index: Value, options: Sequence[Sequence[int]]) -> "Place":
        """The part at `options[index]`. The options are evenly spaced, and `index` has been checked."""
        if len(options) > limits.MAX_SELECT_CHAIN:
            root = self.root()
            if isinstance(root, Variable) and root.name not in ctx.lessons.in_memory:
                ctx.lessons.in_memory[root.name] = root.type
                raise Retry
            if isinstance(root, Temporary):
                copy = Memory.local(ctx, self.type)
                copy.write(ctx, self.read(ctx))
                return Temporary(type_, copy.choose(ctx, type_, index, options).read(ctx))
        return Choice(type_, self, index, options)


@dataclass(frozen=True)
class Temporary(Place):
    value: Typed

    def read(self, ctx: Context) -> Typed:
        return self.value

    def write(self, ctx: Context, value: Typed) -> None:
        raise Problem("only a variable or an array element can be assigned to, not a constant or a result")


@dataclass(frozen=True)
class Size(Place):
    """A size of an array. Reading it as an int32 checks that it fits, so a cast to 64 bits takes `wide` instead."""

    wide: Value
    what: str

    def read(self, ctx: Context) -> Typed:
        return narrow(ctx.builder, self.wide, self.what)

    def write(self, ctx: Context, value: Typed) -> None:
        raise Problem(f"{self.what} cannot be assigned to")


@dataclass(frozen=True)
class Variable(Place):
    name: str

    def read(self, ctx: Context) -> Typed:
        return variables.read(ctx, self.name)

    def write(self, ctx: Context, value: Typed) -> None:
        variables.assign(ctx, self.name, value)


@dataclass(frozen=True)
class Part(Place):
    whole: Place
    positions: Sequence[int]

    def root(self) -> Place:
        return self.whole.root()

    def read(self, ctx: Context) -> Typed:
        leaves = self.whole.read(ctx).leaves
        return Typed(self.type, [leaves[k] for k in self.positions])

    def write(self, ctx: Context, value: Typed) -> None:
        leaves = list(self.whole.read(ctx).leaves)
        for k, leaf in zip(self.positions, value.leaves, strict=True):
            leaves[k] = leaf
        self.whole.write(ctx, Typed(self.whole.type, leaves))


@dataclass(frozen=True)
class Choice(Place):
    """One of several parts, picked by a chain of selects so that the whole can stay in registers."""

    whole: Place
    index: Value
    options: Sequence[Sequence[int]]

    def root(self) -> Place:
        return self.whole.root()

    def _is_chosen(self, ctx: Context, option: int) -> Value:
        return ctx.builder.pure("eq", self.index, const(self.index.type, option))

    def read(self, ctx: Context) -> Typed:
        leaves = self.whole.read(ctx).leaves
        chosen = [leaves[k] for k in self.options[0]]
        for option, positions in enumerate(self.options[1:], 1):
            here = self._is_chosen(ctx, option)
            chosen = [
                ctx.builder.pure("select", here, leaves[k], old) for k, old in zip(positions, chosen, strict=True)
            ]
        return Typed(self.type, chosen)

    def write(self, ctx: Context, value: Typed) -> None:
        leaves = list(self.whole.read(ctx).leaves)
        for option, positions in enumerate(self.options):
            for k, leaf in zip(positions, value.leaves, strict=True):
                leaves[k] = ctx.builder.pure("select", self._is_chosen(ctx, option), leaf, leaves[k])
        self.whole.write(ctx, Typed(self.whole.type, leaves))


@dataclass(frozen=True)
class Address:
    """The type of a `Memory` that is being passed to a function."""

    target: Any
    offsets: tuple[int, ...]

    _leaves_ = ((PTR, 0), (BOOL, 8))


@dataclass(frozen=True)
class Memory(Place):
    pointer: Value
    offsets: tuple[int, ...]
    writable: Value = TRUE
    name: str = ""

    @classmethod
    def at(cls, type_: Any, pointer: Value) -> "Memory":
        return cls(type_, pointer, tuple(offset for _, offset in type_._leaves_))

    @classmethod
    def local(cls, ctx: Context, type_: Any) -> "Memory":
        return cls.at(type_, ctx.builder.emit("local", (), (PTR,), type_._size_)[0])

    @classmethod
    def from_address(cls, address: Typed, name: str) -> "Memory":
        pointer, writable = address.leaves
        return cls(address.type.target, pointer, address.type.offsets, writable, name)

    def address(self) -> Typed:
        return Typed(Address(self.type, self.offsets), (self.pointer, self.writable))

    @classmethod
    def element(cls, view: Array) -> "Memory":
        return replace(cls.at(view.dtype, view.data), writable=view.writable, name=view.name)

    def read(self, ctx: Context) -> Typed:
        types = [scalar for scalar, _ in self.type._leaves_]
        return Typed(self.type, ctx.builder.emit("load", (self.pointer,), types, self.offsets))

    def write(self, ctx: Context, value: Typed) -> None:
        self._require_writable(ctx)
        ctx.builder.emit("store", (self.pointer, *value.leaves), (), self.offsets)

    def atomic(self, ctx: Context, kind: str, *operands: Typed) -> Typed:
        """Update each component atomically, and give the old value."""
        self._require_writable(ctx)
        leaves = [leaf for operand in operands for leaf in operand.leaves]
        types = [leaf.type for leaf in operands[0].leaves]
        return Typed(self.type, ctx.builder.emit("atomic", (self.pointer, *leaves), types, Atomic(kind, self.offsets)))

    def _require_writable(self, ctx: Context) -> None:
        ctx.builder.require(self.writable, (), Site(f"`{verbatim(self.name)}` is read-only", ValueError))

    def part(self, type_: Any, positions: Sequence[int]) -> "Memory":
        return replace(self, type=type_, offsets=tuple(self.offsets[k] for k in positions))

    def choose(self, ctx: Context, type_: Any, index: Value, options: Sequence[Sequence[int]]) -> Place:
        spacing = self.offsets[options[-1][0]] - self.offsets[options[0][0]]
        stride = const(I64, spacing // max(len(options) - 1, 1))
        if any(
            self.offsets[option[0]] - self.offsets[options[0][0]] != k * stride.const
            for k, option in enumerate(options)
        ):
            return Choice(type_, self, index, options)  # a slice of a matrix has gaps
        return replace(self.part(type_, options[0]), pointer=ctx.builder.pure("offset", self.pointer, index, stride))


def value_of(ctx: Context, located: Any) -> Any:
    return located.read(ctx) if isinstance(located, Place) else located
