"""The names around a function, as its body sees them. Each is frozen when it is first read."""

import ast
import difflib
import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from treadle.frontend.diagnostics import Problem
from treadle.frontend.library import BUILTINS, unsupported_feature
from treadle.frontend.source import MISSING, Source
from treadle.frontend.values import Typed, adopt, is_literal, is_outer_array
from treadle.types import aliases, scalars

# Built-ins and types work without the module's name in front.
_TYPES = {name: value for name, value in vars(aliases).items() if isinstance(value, type)}
_TYPES |= {scalar.__name__: scalar for scalar in scalars.SCALARS}


@dataclass(frozen=True)
class Scope:
    source: Source
    captured: dict[tuple[Source, str], Any]  # shared by the functions of one kernel

    def value(self, name: str, variables: Iterable[str] = ()) -> Any:
        """What `name` stands for. `variables` only serve to guess at a misspelling."""
        if (self.source, name) not in self.captured:
            found = self._find(name)
            if found is MISSING:
                raise Problem(self._explain_missing(name, variables))
            self.captured[self.source, name] = adopt(found, name)
        return self.captured[self.source, name]

    def constant(self, name: str) -> Any:
        """The value of `name` if it is a number or another value of a kernel's types, or else None."""
        found = self._find(name)
        value = None if found is MISSING or is_outer_array(found) else self.value(name)
        return value if is_literal(value) or isinstance(value, Typed) else None

    def function(self, name: str) -> Any:
        """The value of `name` if it can be called, or else None."""
        return self.value(name) if callable(self._find(name)) else None

    def attribute(self, node: ast.Attribute) -> Any:
        """`array.dtype`, `member.name` or `member.value` for an outer array or member of an enum, or else None."""
        if node.attr not in ("dtype", "name", "value"):
            return None
        path = ast.unparse(node)
        if (self.source, path) not in self.captured:
            owner = self._object(node.value)
            if not (is_outer_array(owner) if node.attr == "dtype" else isinstance(owner, enum.Enum)):
                return None
            self.captured[self.source, path] = adopt(getattr(owner, node.attr), path)
        return self.captured[self.source, path]

    def _object(self, node: ast.expr) -> Any:
        """The Python object that a dotted name stands for, or None."""
        if isinstance(node, ast.Attribute):
            return getattr(self._object(node.value), node.attr, None)
        is_outer = isinstance(node, ast.Name) and node.id not in self.source.local_names
        return self.source.look_up(ast.unparse(node)) if is_outer else None

    def _find(self, name: str) -> Any:
        found = self.captured.get((self.source, name), self.source.look_up(name))
        return BUILTINS.get(name, _TYPES.get(name, MISSING)) if found is MISSING else found

    def _explain_missing(self, name: str, variables: Iterable[str]) -> str:
        if name.startswith("tile_") and (reason := unsupported_feature(name)):
            return reason
        close = difflib.get_close_matches(name, [*variables, *self.source.func.__globals__], 1)
        return f"`{name}` is not defined" + (f"; did you mean `{close[0]}`?" if close else "")
