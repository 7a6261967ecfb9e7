"""The state of lowering one function."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from treadle.ir.builder import Builder


class Retry(Exception):
    """A lesson was learned that makes the IR so far wrong."""


@dataclass
class Lessons:
    """What an attempt at lowering a function found out too late. The next attempt starts with it."""

    literal_types: dict[Hashable, Any] = field(default_factory=dict)  # by origin
    carried: dict[Hashable, dict[str, Any]] = field(default_factory=dict)  # by loop: variables, each with a sample
    in_memory: dict[str, Any] = field(default_factory=dict)  # large variables with run-time indices, and their types
    inherited: dict[str, Any] = field(default_factory=dict)  # variables that start as the global of their name


class Context(ABC):
    def __init__(self, lessons: Lessons, is_library: bool, max_unroll: int) -> None:
        self.builder = Builder()
        self.lessons = lessons
        self.is_library = is_library  # built-ins may use a few more constructs, and have no locations
        self.max_unroll = max_unroll
        self.is_kernel = False
        self.variables: dict[str, Any] = {}
        self.memory: dict[str, Any] = {}  # the places of the variables in `lessons.in_memory`
        self.references: frozenset[str] = frozenset()  # parameters that the caller reads back
        self.node: ast.AST = ast.Pass()
        self.trips: tuple[int, ...] = ()  # which trip of each enclosing unrolled loop this is
        self.unrolled = 1  # how many copies of this code those loops make
        self.loops: tuple[Hashable, ...] = ()  # the enclosing run-time loops
        self.depth = 0  # of regions
        self.must_retry = False

    def origin(self, *detail: Hashable) -> Hashable:
        """A name for the present point that is the same in every attempt."""
        return (self.node, self.trips, *detail)

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Any: ...

    @abstractmethod
    def locate(self, node: ast.expr) -> Any:
        """Like `evaluate`, but gives a `Place` where there is one."""

    @abstractmethod
    def execute(self, statement: ast.stmt) -> None: ...

    @abstractmethod
    def look_up(self, name: str) -> Any:
        """The value of a name that is not yet a variable."""

    @abstractmethod
    def function_named(self, name: str) -> Any:
        """The function or type that `name` means around this function, whatever its variables are; or None."""

    @abstractmethod
    def outer_attribute(self, node: ast.Attribute) -> Any:
        """The attribute of an outer object that a kernel cannot hold, such as an array's `dtype`; or None."""

    @abstractmethod
    def static(self, call: ast.Call) -> Any:
        """The value of `static(...)`."""

    @abstractmethod
    def call(self, callee: Any, *args: Any, **keywords: Any) -> Any:
        """Call a function, a type, or a built-in given by its name."""

    @abstractmethod
    def lower_callee(self, overload: Any, arguments: dict[str, Any]) -> Any:
        """The `Lowered` form of a function for these arguments."""

    @abstractmethod
    def result_type(self) -> Any:
        """The pattern that the function's results are annotated with."""
