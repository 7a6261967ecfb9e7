"""Values, ops, regions and functions. `ops.py` says what each op means."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary

from treadle.ir.scalars import BOOL, Number, Type


class Value:
    """The result of an op, the parameter of a region, or a constant."""

    __slots__ = ("__weakref__", "const", "op", "type")

    def __init__(self, type: Type, op: "Op | None" = None, const: Number | None = None) -> None:
        self.type = type
        self.op = op
        self.const: Any = const


_constants: WeakValueDictionary[tuple[Type, str], Value] = WeakValueDictionary()


def const(type: Type, number: Number) -> Value:
    """The one `Value` for this constant, so that equal constants are identical."""
    number = type.convert(number)
    key = (type, repr(number))  # repr tells -0.0 from 0.0, and makes NaN equal to itself
    return _constants.get(key) or _constants.setdefault(key, Value(type, const=number))


TRUE, FALSE = const(BOOL, True), const(BOOL, False)


@dataclass(frozen=True)
class Location:
    """A line of the user's source."""

    file: str
    line: int
    text: str
    function: str

    @property
    def excerpt(self) -> str:
        return f"{self.file}:{self.line}\n      {self.text}"


def located(message: str, location: Location | None, lead: str = "in") -> str:
    """`message`, then the line that it is about."""
    return f"{message}\n  {lead} {location.function}, at {location.excerpt}" if location else message


@dataclass(frozen=True)
class Site:
    """What a check raises or a `print` writes. Only a number for it reaches generated code."""

    template: str  # %-format of the op's reported values
    error: type[Exception] | None = None
    array: str | None = None  # the expression that was indexed

    def explain(self, values: Sequence[Number]) -> tuple[type[Exception], str]:
        """The class and the message of what is raised for these values."""
        return self.error or RuntimeError, self.template % tuple(values)


def verbatim(text: str) -> str:
    """`text` as part of a site's template, where it must not be read as a format."""
    return text.replace("%", "%%")


class Op:
    __slots__ = ("args", "attr", "location", "name", "regions", "results")

    def __init__(
        self,
        name: str,
        args: Sequence[Value],
        result_types: Sequence[Type] = (),
        attr: Any = None,
        regions: Sequence["Region"] = (),
        location: Location | None = None,
    ) -> None:
        self.name = name
        self.args = tuple(args)
        self.results = tuple([Value(type, self) for type in result_types])
        self.attr = attr
        self.regions = tuple(regions)
        self.location = location  # None inside a built-in, until inlining gives it the caller's


@dataclass(eq=False)
class Region:
    params: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every op in here at any depth, each before those that it contains."""
        pending = self.ops[::-1]
        while pending:
            op = pending.pop()
            yield op
            for region in op.regions[::-1]:
                pending += region.ops[::-1]


class Rules(Protocol):
    """How a function is differentiated, where that is not by its body. Each member may compile code when read."""

    @property
    def is_constant(self) -> bool:
        """Its results have no derivative."""

    @property
    def cut(self) -> str:
        """What to tell the user if an argument has a derivative, which is then lost. Most functions have nothing."""

    @property
    def tangent(self) -> "Function | None":
        """Maps its arguments, its results and the arguments' tangents to the results' tangents."""

    @property
    def has_gradient(self) -> bool: ...

    @property
    def stores_unseen(self) -> bool:
        """It is native code that assigns to elements, and nothing says to which."""

    @property
    def gradient(self) -> "Function":
        """Gives the cotangent of each float argument.

        It takes the arguments, then for each pointer among them its shadow and whether it has one, then the
        cotangents of the results.
        """

    @property
    def replay(self) -> "Function | None":
        """Gives the same results again, with no side effect."""


@dataclass(eq=False)
class Function:
    name: str
    body: Region
    is_builtin: bool = False
    inline: bool | None = None  # None leaves it to the inliner
    views: tuple[int, ...] = ()  # the yields that are pointers to memory which the caller will not copy
    has_effects: bool = True  # False once pruning has shown that an unused call can go
    rules: Rules | None = None
    is_traversal: bool = False  # It runs for one thread at a time, always ends, and writes only its own `local`s.

    def with_callees(self) -> list["Function"]:
        """This function and all that it reaches, each after its callees."""
        found: dict[Function, None] = {}

        def visit(function: Function) -> None:
            for op in function.body.walk():
                if op.name == "call" and op.attr not in found:
                    visit(op.attr)
            found[function] = None

        visit(self)
        return list(found)

    def reachable_ops(self) -> Iterator[Op]:
        for function in self.with_callees():
            yield from function.body.walk()


class Zeroed(int):
    """The attribute of a `local` whose bytes start as zeros."""

    def __repr__(self) -> str:
        return f"{int(self)} zeroed"


@dataclass(frozen=True)
class Atomic:
    """The attribute of `atomic`: how to combine, and the byte offset of each component."""

    kind: str  # add, min, max, and, or, xor, exch, cas, or take: an exch that orders no other access
    offsets: tuple[int, ...]


class NativeCode(Protocol):
    """A function that another compiler builds, for the device that asks."""

    def address(self) -> int: ...

    def ptx(self, arch: int) -> str:
        """A module that defines the extern's symbol, and no name that another module does."""


@dataclass(frozen=True)
class Extern:
    """The attribute of `extern`: a C function `int32_t f(void* frame)`, which returns non-zero for a fault.

    The frame has an 8-byte slot for each argument, then one for each result, then `reported` int64 slots that
    the site explains after a fault.
    """

    symbol: str
    code: NativeCode = field(repr=False, compare=False)
    site: Site = field(repr=False)
    reported: int = 0
    written: tuple[int, ...] = ()  # positions of the pointer arguments that it writes through
