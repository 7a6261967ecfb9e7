"""`static(expression)`: plain Python, run while compiling."""

import ast
from typing import Any, NoReturn

from treadle.frontend.context import Context
from treadle.frontend.diagnostics import Problem
from treadle.frontend.source import MISSING, Source, evaluate_python, free_names
from treadle.frontend.values import Typed, adopt, python_value
from treadle.types.composites import subscript
from treadle.types.describe import is_array_type, is_composite


class _RunTimeValue:
    """Answers what is known about a variable at compile time, and refuses the rest."""

    def __init__(self, name: str, type_: Any) -> None:
        self.name, self.type = name, type_
        self.dtype = type_.dtype if is_array_type(type_) else type_._scalar_

    def __len__(self) -> int:
        return self.type._shape_[0] if self.type._shape_ else self.refuse()

    def __getitem__(self, key: Any) -> "_RunTimeValue":
        """An element, row or component, which has a type even where `key` is known only at run time."""
        keys = [each if isinstance(each, slice) else 0 for each in (key if isinstance(key, tuple) else (key,))]
        if is_composite(self.type):
            return _RunTimeValue(self.name, subscript(self.type, keys)[0])
        is_element = is_array_type(self.type) and keys == [0] * self.type.ndim
        return _RunTimeValue(self.name, self.dtype) if is_element else self.refuse()

    def __getattr__(self, name: str) -> Any:
        if name == "ndim" and is_array_type(self.type):
            return self.type.ndim
        if is_composite(self.type) and name in ("length", "shape"):
            return self.type._length_ if name == "length" else self.type._shape_
        field = getattr(self.type, "_fields_", {}).get(name)
        return _RunTimeValue(f"{self.name}.{name}", field.type) if field else self.refuse()

    def refuse(self, *ignored: Any) -> NoReturn:
        raise Problem(f"static() needs values that are known at compile time, and `{self.name}` is not")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = __iter__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __mod__ = __neg__ = refuse


def _for_python(name: str, value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_for_python(name, item) for item in value)
    if not isinstance(value, Typed):
        return value
    known = python_value(value)
    return _RunTimeValue(name, value.type) if known is None else known


def _type_of(value: Any) -> Any:
    return value.type if isinstance(value, _RunTimeValue) else type(value)


def evaluate_static(ctx: Context, source: Source, call: ast.Call) -> Any:
    if len(call.args) != 1 or call.keywords:
        raise Problem("static() takes one expression")
    expression = call.args[0]
    if call in source.static_values:
        return adopt(source.static_values[call], ast.unparse(expression))
    names = {}
    for name in free_names(expression):
        if name in ctx.variables:
            names[name] = _for_python(name, ctx.evaluate(ast.Name(name)))
        elif (value := source.static_names.get(name, source.look_up(name))) is not MISSING:
            names[name] = _type_of if value is type else value
    try:
        result = evaluate_python(expression, names)
    except Problem:
        raise
    except Exception as error:
        raise Problem(f"static() failed with {type(error).__name__}: {error}") from None
    return result.refuse() if isinstance(result, _RunTimeValue) else adopt(result, ast.unparse(expression))
