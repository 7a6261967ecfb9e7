"""`@func`, and the decorators that the standard library is written with."""

import functools
import inspect
import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from treadle.caching import cached_property
from treadle.frontend.context import Context
from treadle.frontend.library import BUILTINS
from treadle.frontend.patterns import as_pattern, pattern_name
from treadle.frontend.source import Source, undecorated
from treadle.ir.nodes import Location
from treadle.types.annotations import annotations_of, defining_scope
from treadle.types.host import Host

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    default: Any = inspect.Parameter.empty


class Overload:
    """One definition of a function. Its body is kernel code, unless `expand` builds the IR of each call itself."""

    def __init__(
        self,
        func: Callable[..., Any],
        *,
        is_library: bool = False,
        expand: Callable[..., Any] | None = None,
        source: Source | None = None,
        inline: bool | None = None,
    ) -> None:
        if not inspect.isfunction(func):
            raise TypeError(f"expected a function made by `def`, not {type(func).__name__}")
        self.func = func
        self.name = func.__name__
        self.is_library = is_library
        self.expand = expand
        self.is_intrinsic = expand is func
        self.inline = inline
        self.is_traversal = False
        self.stores_unseen = False  # as a snippet may
        self.is_differentiated = False  # so that a custom gradient comes too late
        self.aliases: dict[str, str] = {}  # other keywords for its parameters
        self.is_constant = False  # These five are set by the decorators in gradients.py.
        self.cut = ""
        self.tangent: Overload | None = None
        self.gradients: list[Overload] = []
        self.replays: list[Overload] = []
        if source:
            self.source = source
        if not is_library:  # The scope and the file may change later. Built-ins wait, which keeps the import quick.
            _ = self.parameters, expand or self.source

    @cached_property
    def source(self) -> Source:
        return Source(self.func)

    @property
    def location(self) -> Location:
        file, line = self.func.__code__.co_filename, self.func.__code__.co_firstlineno
        return Location(file, line, linecache.getline(file, line).strip(), f"function `{self.name}`")

    @cached_property
    def signature(self) -> inspect.Signature:
        signature = inspect.signature(self.func)
        if self.is_intrinsic:
            return signature.replace(parameters=list(signature.parameters.values())[1:])
        return signature

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        return annotations_of(self.func)

    def _pattern(self, key: str, what: str) -> Any:
        try:
            return as_pattern(self._annotations.get(key, Any))
        except TypeError as error:
            raise TypeError(f"{what} of `{self.name}`: {error}") from None

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        found = []
        for name, parameter in self.signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and not self.is_library:
                raise TypeError(
                    f"`{self.name}` has the parameter `{parameter}`, but *args and **kwargs are not supported"
                )
            pattern = Any if self.is_intrinsic else self._pattern(name, f"parameter `{name}`")
            found.append(Parameter(name, pattern, parameter.default))
        _ = self.result
        return tuple(found)

    @property
    def patterns(self) -> list[Any]:
        return [parameter.type for parameter in self.parameters]

    @cached_property
    def result(self) -> Any:
        return Any if self.is_library else self._pattern("return", "the result")

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{each.name}: {pattern_name(each.type)}' for each in self.parameters)})"


class Function(Generic[P, R]):
    """A function that kernels can call. Calling it from Python runs the same compiled code."""

    __name__: str

    def __init__(self, key: str, *overloads: Overload) -> None:
        functools.update_wrapper(self, overloads[-1].func, updated=())
        self.key = key
        self.func = overloads[-1].func
        self._overloads = overloads
        self._host_calls: dict[Any, Any] = {}

    @property
    def __signature__(self) -> inspect.Signature:
        return self._overloads[-1].signature

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return Host.call(self, *args, **kwargs)

    def __repr__(self) -> str:
        return f"<treadle function {self.key}>"


def is_user_function(value: Any) -> bool:
    return isinstance(value, Function) and not value._overloads[0].is_library


def define(new: Overload, name: str | None = None) -> Function[..., Any]:
    """A function of `new` and the earlier overloads of its name in its scope, less one with the same parameters."""
    earlier = defining_scope(new.func).get(new.name)
    if isinstance(earlier, staticmethod):
        earlier = earlier.__func__
    overloads = earlier._overloads if isinstance(earlier, Function) and is_user_function(earlier) else ()
    return Function(name or new.name, *not_replaced(overloads, new), new)


def not_replaced(overloads: Sequence[Overload], new: Overload) -> list[Overload]:
    return [old for old in overloads if old.patterns != new.patterns]


@overload
def func(
    f: Callable[P, R], *, name: str | None = None, module: Any = None, inline: bool | None = None
) -> Function[P, R]: ...
@overload
def func(
    f: None = None, *, name: str | None = None, module: Any = None, inline: bool | None = None
) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def func(f: Any = None, *, name: str | None = None, module: Any = None, inline: bool | None = None) -> Any:
    """Make a function callable from kernels. Defining the name again with other parameter types adds an overload.

    `inline` overrides the compiler's choice. `module` has no effect: a function is compiled with each kernel that
    calls it.
    """
    if f is None:
        return functools.partial(func, name=name, inline=inline)
    return define(Overload(undecorated(f), inline=inline), name)


def helper(f: Callable[P, R]) -> Function[P, R]:
    """A function of the standard library, in the kernel language, that only the library calls."""
    return Function(f.__name__, Overload(f, is_library=True))


def rare(f: Callable[P, R]) -> Function[P, R]:
    """A helper that seldom runs, and so is kept out of its callers' code. Its loops must be short."""
    return Function(f.__name__, Overload(f, is_library=True, inline=False))


def builtin(f: Callable[P, R]) -> Function[P, R]:
    """A built-in that is written in the kernel language."""
    return register(helper(f))


def intrinsic(f: Callable[Concatenate[Context, P], R]) -> Function[P, R]:
    """A function that runs at compile time, on the compiler's values, and may emit IR."""
    return Function(f.__name__, Overload(f, is_library=True, expand=f))


def register(function: Function[P, R]) -> Function[P, R]:
    """Make a library function known by its name."""
    BUILTINS[function.key] = function
    return function


def also_named(**aliases: str) -> Callable[[Function[P, R]], Function[P, R]]:
    """Let other keywords stand for a built-in's parameters, where Warp's overloads name them differently."""

    def decorate(function: Function[P, R]) -> Function[P, R]:
        function._overloads[0].aliases = aliases
        return function

    return decorate
