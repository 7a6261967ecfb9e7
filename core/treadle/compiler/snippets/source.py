"""The C++ around a snippet: a function with its parameters, and an entry point that unpacks the `extern` frame."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.compiler import cache
from treadle.frontend.diagnostics import Problem
from treadle.types import composites, scalars
from treadle.types.arrays import ArrayType
from treadle.types.describe import is_composite
from treadle.types.structs import is_struct_type

ENTRY = "treadle_entry"
SNIPPET_FILE = "snippet"
_MAX_DIAGNOSTIC_LINES = 40

_KEYWORDS = """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t co_await co_return
    co_yield compl concept const const_cast consteval constexpr constinit decltype default defined delete do double
    dynamic_cast enum explicit export extern false float friend goto inline int long mutable namespace new noexcept
    not_eq nullptr operator or_eq private protected public register reinterpret_cast requires short signed sizeof
    static static_assert static_cast struct switch template this thread_local throw true typedef typeid typename union
    unsigned using virtual void volatile wchar_t xor xor_eq
""".split()  # noqa: SIM905  (C++'s, less those that Python has too)
_TEMPLATES = {
    composites.Vector: "vec_t",
    composites.Matrix: "mat_t",
    composites.Quaternion: "quat_t",
    composites.Transformation: "transform_t",
}

# Something that a snippet can write through: a struct and the name of its field, or None and that of a parameter.
Target = tuple[Any, str]


@dataclass(frozen=True)
class Argument:
    name: str
    type: Any
    is_reference: bool = False  # Its new value is a result.
    is_address: bool = False  # The frame holds a pointer to it and a flag, in place of its leaves.


@dataclass(frozen=True)
class Source:
    """What a compiler is given. Each probe is the wrapper with one thing const, so it fails if that is written."""

    name: str
    snippet: str
    wrapper: str
    probes: tuple[str, ...]

    @property
    def key(self) -> str:
        return cache.key_of(self.snippet, self.wrapper, *self.probes, *headers().values())


@functools.cache
def headers() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.h"))}


def indented(diagnostics: str) -> str:
    """The start of a compiler's output, to follow a message."""
    return "".join(f"\n    {line}" for line in diagnostics.rstrip().splitlines()[:_MAX_DIAGNOSTIC_LINES])


def arrays_in(type_: Any, target: Target, path: str, first_leaf: int) -> Iterator[tuple[Target, str, range]]:
    """The target, dotted name and leaves of each array in a value."""
    if isinstance(type_, ArrayType):
        yield target, path, range(first_leaf, first_leaf + len(type_._leaves_))
    elif is_struct_type(type_):
        for name, field in type_._fields_.items():
            yield from arrays_in(field.type, (type_, name), f"{path}.{name}", first_leaf + field.leaves.start)


def holds_arrays(type_: Any) -> bool:
    return any(arrays_in(type_, (None, ""), "", 0))


class Wrapper:
    """Writes the C++ for one set of argument types. What is `frozen` is declared const."""

    def __init__(self, snippet: str, arguments: list[Argument], result: Any, frozen: Collection[Target] = ()) -> None:
        self.words = set(re.findall(r"\w+", snippet))
        self.arguments, self.result, self.frozen = arguments, result, frozen
        self.structs: dict[Any, str] = {}
        self.declarations: list[str] = []
        self.names: dict[str, None] = {}

    def text(self) -> str:
        result = self._type(self.result) if self.result else "void"
        names = self._names(argument.name for argument in self.arguments)
        parameters = ", ".join(f"{self._parameter(each)} {names[each.name]}" for each in self.arguments)
        entry = list(self._entry())
        return "\n".join(
            [
                f"#define TREADLE_REPORT_SLOT {self._slots()}",
                '#include "arrays.h"',
                *(f"#undef {name}" for name in self.names),  # `errno` or `NAN` may be a parameter
                *self.declarations,
                *(["#define const_cast reinterpret_cast"] if self.frozen else []),
                f"static {result} treadle_snippet({parameters}) {{",
                f'#include "{SNIPPET_FILE}"',
                "}",
                *entry,
                "",
            ]
        )

    def _names(self, given: Iterable[str]) -> dict[str, str]:
        """A keyword gets a trailing underscore. A name that the snippet never uses cannot clash with anything."""
        chosen, taken = {}, list(given)
        for number, name in enumerate(taken):
            spelled = name
            while spelled in _KEYWORDS or (spelled != name and spelled in taken):
                spelled += "_"
            chosen[name] = spelled if spelled in self.words else f"treadle_unused_{number}"
        self.names |= {name: None for name in chosen.values() if name in self.words}
        return chosen

    def _parameter(self, argument: Argument) -> str:
        target = (None, argument.name)
        if argument.is_address:
            return f"{'const ' * (target in self.frozen)}{self._type(argument.type)}&"
        return self._type(argument.type, target) + "&" * argument.is_reference

    def _type(self, type_: Any, target: Target | None = None) -> str:
        if isinstance(type_, ArrayType):
            if holds_arrays(type_.dtype):
                raise Problem(f"a snippet cannot take an array of `{type_.dtype.__name__}`, which holds arrays itself")
            return f"::wp::array_t<{'const ' * (target in self.frozen)}{self._type(type_.dtype)}>"
        if is_struct_type(type_):
            return self._struct(type_)
        if is_composite(type_):
            sizes = type_._shape_ if type_._kind_ in (composites.Vector, composites.Matrix) else ()
            return f"::wp::{_TEMPLATES[type_._kind_]}<{', '.join([*map(str, sizes), self._type(type_._scalar_)])}>"
        return {scalars.bool: "bool", scalars.handle: "::wp::uint64"}.get(type_, f"::wp::{type_.__name__}")

    def _struct(self, type_: Any) -> str:
        if type_ not in self.structs:
            names = self._names(type_._fields_)
            fields = [f"{self._type(each.type, (type_, name))} {names[name]};" for name, each in type_._fields_.items()]
            self.structs[type_] = f"treadle_struct_{len(self.structs)}"
            self.declarations.append(f"struct {self.structs[type_]} {{ {' '.join(fields)} }};")
        return self.structs[type_]

    def _slots(self) -> int:
        """Of arguments and results, in the frame."""
        inputs = sum(2 if each.is_address else len(each.type._leaves_) for each in self.arguments)
        outputs = [*filter(None, [self.result]), *(each.type for each in self.arguments if each.is_reference)]
        return inputs + sum(len(type_._leaves_) for type_ in outputs)

    def _entry(self) -> Iterator[str]:
        outputs = [("result", self.result)] if self.result else []
        body, passed = [], []
        for number, argument in enumerate(self.arguments):
            variable, type_ = f"argument_{number}", self._type(argument.type, (None, argument.name))
            passed.append("*" * argument.is_address + variable)
            if argument.is_address:
                body += [f"{type_}* {variable};", f"frame.read(&{variable}, 0, sizeof(void*));", "++frame.slot;"]
            else:
                body += [f"{type_} {variable}{{}};", *self._reads(variable, argument.type, argument.name)]
                outputs += [(variable, argument.type)] * argument.is_reference
        body.append(f"{'const auto result = ' * bool(self.result)}treadle_snippet({', '.join(passed)});")
        writes = [f"frame.write(&{name}, {at}, {each.size});" for name, type_ in outputs for each, at in type_._leaves_]
        yield f"TREADLE_EXPORT int32_t {ENTRY}(int64_t* treadle_slots) {{"
        yield "return treadle::guarded(treadle_slots, [&] {"
        yield "treadle::Frame frame{treadle_slots};"
        yield from body + writes
        if self.words & {"printf", "puts", "putchar"}:
            yield "treadle::flush_output();"
        yield "});"
        yield "}"

    def _reads(self, variable: str, type_: Any, path: str) -> Iterator[str]:
        if isinstance(type_, ArrayType):
            quoted = "".join(f"\\{byte:03o}" for byte in f"`{path}`".encode())
            yield f'frame.read({variable}, {type_.ndim}, "{quoted}");'
        elif holds_arrays(type_):
            for name, member in self._names(type_._fields_).items():
                yield from self._reads(f"{variable}.{member}", type_._fields_[name].type, f"{path}.{name}")
        else:
            yield from (f"frame.read(&{variable}, {offset}, {scalar.size});" for scalar, offset in type_._leaves_)
