"""`@func_native`, and the IR of a call to a snippet."""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from treadle.compiler.snippets.code import Code
from treadle.compiler.snippets.source import Argument, Source, Target, Wrapper, arrays_in, holds_arrays
from treadle.frontend.assignments import assign_variable
from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.function import Function, Overload, P, Parameter, R, define
from treadle.frontend.gradients import adjoint_name
from treadle.frontend.patterns import pattern_name
from treadle.frontend.places import Address
from treadle.frontend.source import undecorated
from treadle.frontend.values import Typed, describe, leaves_of
from treadle.ir.nodes import Extern, Site
from treadle.ir.scalars import Number
from treadle.types.describe import is_generic

# `Fault` in platform.h is a position in this tuple, then text.
_ERRORS = (RuntimeError, IndexError, OverflowError, AssertionError)
_TEXT_SLOTS = 23


class _SnippetSite(Site):
    """The snippet words its own faults. The template is its function's name."""

    def explain(self, values: Sequence[Number]) -> tuple[type[Exception], str]:
        kind, *words = values
        text = struct.pack(f"{_TEXT_SLOTS}q", *words).partition(b"\0")[0].decode(errors="replace")
        return _ERRORS[int(kind)], f"{text}, in the snippet of `{self.template}`"


class NativeOverload(Overload):
    def __init__(self, stub: Callable[..., Any], snippet: str) -> None:
        # Inlining gives its faults the line of the call.
        super().__init__(stub, expand=self._emit, inline=True)
        self.snippet = snippet
        self.returned = None if self.result is Any else self.result
        if self.returned and (is_generic(self.returned) or holds_arrays(self.returned)):
            raise TypeError(
                f"the native function `{self.name}` can return one value of a concrete type without arrays, "
                f"not {pattern_name(self.returned)}"
            )

    def _emit(self, ctx: Context, given: dict[str, Any]) -> Typed | None:
        values = {name: self._passed(ctx, name, value) for name, value in given.items()}
        arguments = [self._argument(ctx, name, value, given[name]) for name, value in values.items()]
        names = dict(zip(arguments, values, strict=True))
        leaves = leaves_of(tuple(values.values()))
        try:
            code, written = self._build(arguments)
        except Problem as problem:
            problem.locations.append(self.location)
            raise
        for path, positions in written:
            _require_writable(ctx, path, [leaves[k] for k in positions])

        updated = [each for each in arguments if each.is_reference]
        types = [*filter(None, [self.returned]), *(each.type for each in updated)]
        pointers = tuple(positions[0] for _, positions in written)
        extern = Extern(code.symbol, code, _SnippetSite(self.name), 1 + _TEXT_SLOTS, pointers)
        results = iter(
            ctx.builder.emit("extern", leaves, [leaf for each in types for leaf, _ in each._leaves_], extern)
        )
        outputs = [Typed(each, [next(results) for _ in each._leaves_]) for each in types]
        for argument, output in zip(updated, outputs[bool(self.returned) :], strict=True):
            assign_variable(ctx, names[argument], output)
        return outputs[0] if self.returned else None

    def _passed(self, ctx: Context, name: str, value: Any) -> Typed:
        """Memory with gaps, such as the column of a matrix, has no C++ type. It is copied in and out."""
        if not isinstance(value, Typed):
            raise Problem(f"`{name}` of the native function `{self.name}` cannot be {describe(value)}")
        if isinstance(value.type, Address) and value.type.offsets != tuple(at for _, at in value.type.target._leaves_):
            return ctx.memory[name].read(ctx)
        return value

    def _argument(self, ctx: Context, name: str, value: Typed, given: Typed) -> Argument:
        is_address = isinstance(value.type, Address)
        type_ = value.type.target if is_address else value.type
        is_reference = name in ctx.references or isinstance(given.type, Address)
        if is_reference and holds_arrays(type_):
            raise Problem(f"`{name}` of the native function `{self.name}` holds arrays, so it cannot be a reference")
        return Argument(name, type_, is_reference and not is_address, is_address)

    def _build(self, arguments: list[Argument]) -> tuple[Code, list[tuple[str, range]]]:
        """Gives the name and leaves of the memory that the snippet may write: it does not compile if that is const."""
        memories = list(_memories(arguments))
        words = re.findall(r"\w+", self.snippet)
        # A parameter that is never named cannot be written. Fields can, as in `auto [a, b] = pair`.
        targets = list(dict.fromkeys(target for target, _, _ in memories))
        targets = [(owner, name) for owner, name in targets if owner or any(word.startswith(name) for word in words)]
        frozen = [(), *([target] for target in targets)]
        wrapper, *probes = (Wrapper(self.snippet, arguments, self.returned, each).text() for each in frozen)
        code = Code(Source(self.name, self.snippet, wrapper, tuple(probes)))
        written = {target for target, accepted in zip(targets, code.accepted, strict=True) if not accepted}
        return code, [(path, leaves) for target, path, leaves in memories if target in written]


class _AdjointSnippet(NativeOverload):
    """Sees `adjoint[x]` as `adj_x`, and the gradient of the result as `adj_ret`."""

    def __init__(self, stub: Callable[..., Any], snippet: str) -> None:
        super().__init__(stub, snippet)
        self._spellings = {adjoint_name(each.name): f"adj_{each.name}" for each in self.parameters}
        if self.returned:
            self.parameters += (Parameter("adj_ret", self.returned),)
        self.returned = None
        taken = [*(each.name for each in self.parameters), *self._spellings.values()]
        for name in {name for name in taken if taken.count(name) > 1}:
            raise TypeError(
                f"in the adj_snippet of `{self.name}`, `{name}` would have two meanings; rename a parameter"
            )

    def _emit(self, ctx: Context, given: dict[str, Any]) -> Typed | None:
        words = set(re.findall(r"\w+", self.snippet))
        return super()._emit(ctx, {name: given[name] for name in given if self._spellings.get(name, name) in words})

    def _argument(self, ctx: Context, name: str, value: Typed, given: Typed) -> Argument:
        if name not in self._spellings:
            return super()._argument(ctx, name, value, given)
        if holds_arrays(value.type) and not any(leaf.type.is_float for leaf in value.leaves):
            return Argument(self._spellings[name], value.type)
        return replace(super()._argument(ctx, name, value, given), name=self._spellings[name])


def _memories(arguments: list[Argument]) -> Iterator[tuple[Target, str, range]]:
    """Like `arrays_in`, for all the arguments, and for addresses too."""
    position = 0
    for argument in arguments:
        count = len((Address if argument.is_address else argument.type)._leaves_)
        if argument.is_address:
            yield (None, argument.name), argument.name, range(position, position + count)
        else:
            yield from arrays_in(argument.type, (None, argument.name), argument.name, position)
        position += count


def _require_writable(ctx: Context, name: str, leaves: Sequence[Any]) -> None:
    if len(leaves) == len(Address._leaves_):
        allowed = leaves[-1]
    else:  # The snippet may test for None before it writes.
        *_, writable, present = leaves
        allowed = ctx.builder.pure("or", writable, ctx.builder.pure("not", present))
    ctx.builder.require(allowed, (), Site(f"`{name}` is read-only", ValueError))


def func_native(
    snippet: str, adj_snippet: str | None = None, replay_snippet: str | None = None
) -> Callable[[Callable[P, R]], Function[P, R]]:
    """Make a function whose body is the C++ in `snippet`. The decorated `def` gives its parameters and result.

    It is compiled with the kernel that calls it: for the CPU by `$CXX` or the C++ compiler on PATH, and for a GPU by
    NVRTC. `adj_snippet` is its reverse derivative, which adds to `adj_x` for each parameter `x`, given `adj_ret`.
    `replay_snippet` runs in its place when the backward pass needs its result again.
    """
    if callable(snippet):
        raise TypeError('func_native needs the C++ text: write @func_native("...")')
    for name, text in {"snippet": snippet, "adj_snippet": adj_snippet, "replay_snippet": replay_snippet}.items():
        if not isinstance(text, str) and (text is not None or name == "snippet"):
            raise TypeError(f"`{name}` must be a string of C++, not {type(text).__name__}")

    def decorate(stub: Callable[P, R]) -> Any:
        body = undecorated(stub)
        overload = NativeOverload(body, snippet)
        overload.stores_unseen = bool(re.search(r"\]\s*=(?!=)", snippet))
        if adj_snippet is not None:
            overload.gradients = [_AdjointSnippet(body, adj_snippet)]
        if replay_snippet is not None:
            overload.replays = [NativeOverload(body, replay_snippet)]
        return define(overload)

    return decorate
