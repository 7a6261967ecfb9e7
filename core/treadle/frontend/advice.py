"""Remedies for common mistakes. Each `for_` function gives the end of a message, or nothing if it has no remedy."""

import ast
from collections.abc import Collection
from typing import Any

from treadle.frontend.library import BUILTINS
from treadle.frontend.patterns import matches
from treadle.frontend.values import Typed, is_array, is_composite_value, is_literal, is_scalar, zero
from treadle.types import scalars

_OUTSIDE = "move it out of the kernel"
_LOOP = "fill a vector or a local array in a `for` loop"
_PRINT = 'use print("x =", x) or printf()'
_RANDOM = "use rand_init() and randf()"
_TUPLE = "; a list or tuple is fixed in a kernel, so use a vector, or a local array from zeros()"
_STRUCT = "use a struct, or look it up inside static()"
# By the class of the node: what to call it, and the remedy.
_CONSTRUCTS = {
    "ClassDef": ("a nested `class`", "define it outside the kernel, under @struct"),
    "FunctionDef": ("a nested function (`def`)", "define it outside the kernel, under @func"),
    "Lambda": ("`lambda`", "define a function outside the kernel, under @func"),
    "Import": ("`import`", _OUTSIDE),
    "ImportFrom": ("`import`", _OUTSIDE),
    "Global": ("`global`", "globals can only be read, so write results to an array"),
    "Nonlocal": ("`nonlocal`", "outer variables can only be read, so write results to an array"),
    "Raise": ("`raise`", "use `assert`"),
    "Try": ("`try`", "test with `if`"),
    "TryStar": ("`try`", "test with `if`"),
    "Match": ("`match`", "use `if` and `elif`"),
    "Delete": ("`del`", "leave it out"),
    "JoinedStr": ("an f-string", _PRINT),
    "NamedExpr": ("an assignment expression (`:=`)", "assign on a line of its own"),
    "Starred": ("a starred name (`*`)", "give each value a name"),
    "Dict": ("a dict", _STRUCT),
    "DictComp": ("a dict comprehension", _STRUCT),
    "Set": ("a set", "use a tuple"),
    "SetComp": ("a set comprehension", _LOOP),
    "ListComp": ("a list comprehension", _LOOP),
    "GeneratorExp": ("a generator expression", "use a `for` loop"),
    "Yield": ("`yield`", "write results to an array"),
    "YieldFrom": ("`yield from`", "write results to an array"),
}
# For Python's own functions and classes.
_INSTEAD = {
    "enumerate": "loop over range(len(...))",
    "zip": "loop over range(len(...))",
    "sum": "add in a `for` loop, or across threads with atomic_add()",
    "any": "use `or`",
    "all": "use `and`",
    "divmod": "use `//` and `%`",
    "isinstance": "compare types, as in `type(x) == float32`",
    "list": "use a vector, or a local array from zeros()",
    "array": "use a vector, as in vec3(x, y, z), or a local array from zeros()",
    "random": _RANDOM,
    "uniform": _RANDOM,
    "norm": "use length()",
    "str": _PRINT,
    "format": _PRINT,
}


def unsupported(node: ast.AST) -> str:
    """The whole message for syntax that kernels do not have."""
    kind = type(node).__name__
    name, remedy = _CONSTRUCTS.get(kind, (f"`{kind.lower()}`", _OUTSIDE))
    return f"{name} is not supported in kernels; {remedy}"


def for_python_callable(callee: Any, name: str) -> str:
    if name in _INSTEAD:
        return f"; {_INSTEAD[name]}"
    if (getattr(callee, "__module__", None) or "").startswith("treadle."):
        return "; call it before the launch, and pass the result as an argument"
    if isinstance(callee, type):
        return "; a class of fields needs @struct"
    return f"; use Treadle's `{name}`" if name in BUILTINS else "; write it as a @func, or call it inside static()"


def for_attribute(field: str, name: str) -> str:
    """For one that a scalar, vector or matrix does not have."""
    function = {"T": "transpose", "norm": "length", "normalized": "normalize"}.get(field, field)
    return f"; use the function {function}({name}, ...)" if function in BUILTINS else ""


def for_misused(*values: Any) -> str:
    """For an array, a function or a type where a number or a vector is wanted."""
    for value in values:
        if is_array(value):
            return "; index the array to get one element, as in `a[tid()]`"
        if callable(value):
            return f"; call it, as in `{getattr(value, '__name__', 'f')}()`"
    return ""


def for_extra_indices(dtype: Any) -> str:
    if dtype._shape_:
        return "; a component takes brackets of its own, as in `a[i][k]`"
    return "; the annotation gives the rank, as in array2d[float]"


def for_tuple(value: Any) -> str:
    return _TUPLE if type(value) is tuple else ""


def for_range(*bounds: Any) -> str:
    if any(isinstance(bound, tuple) or is_array(bound) for bound in bounds):
        return "; for the length of an array, write a.shape[0]"
    return "; convert with int(...)"


def for_index(key: Any) -> str:
    if is_scalar(key):
        return "" if type(key) is int else "; convert it with int(...)"
    return "; give one index for each axis, as in `a[v.x, v.y]`" if is_composite_value(key) else for_misused(key)


def for_conversion(type_: Any, value: Any) -> str:
    """For a `value` that is not of the concrete `type_`."""
    if not type_._scalar_:
        return ""
    converts = is_scalar(value) or (is_composite_value(value) and value.shape == type_._shape_)
    return f"; convert it with {type_.__name__}(...)" if converts else for_misused(value)


def for_argument(pattern: Any, value: Any) -> str:
    """For a `value` that a parameter of `pattern` does not take."""
    accepted = [scalar for scalar in (scalars.float32, *scalars.SCALARS) if matches(pattern, zero(scalar))]
    if accepted and is_scalar(value):
        return f"; convert it with {accepted[0].__name__}(...)"
    if is_composite_value(value) and value.type._scalar_ in accepted:
        return "; call it on each component"
    if type(value) is tuple and value and all(map(is_scalar, value)):
        return "; a tuple is not a vector, so construct one, as in vec3(x, y, z)"
    return for_misused(value) if accepted else ""


def for_operands(symbol: str, a: Any, b: Any, literal_kinds: Collection[Any]) -> str:
    """`literal_kinds` has the types of those operands that came from literals alone."""
    if isinstance(a, str) or isinstance(b, str):
        return f"; {_PRINT}"
    if is_composite_value(a) and is_composite_value(b) and a.type is b.type and symbol in ("*", "@", "/"):
        return "; use cw_div()" if symbol == "/" else "; use dot(), cross() or cw_mul()"
    if symbol == "**" and is_scalar(a) and not _scalar_of(a)._ir_.is_float:
        return "; it takes floats only"
    if symbol == "^" and is_scalar(a) and _scalar_of(a)._ir_.is_float:
        return "; for a power, use `**`"
    if symbol in ("&", "|") and is_scalar(a) and _scalar_of(a) in scalars.FLOATS:
        return "; to join conditions, use `and` and `or`"
    if symbol == "**" and is_composite_value(a):
        return "; use cw_mul(), or a product"
    for whole, other in ((a, b), (b, a)):
        if is_composite_value(whole) and is_scalar(other) and symbol in ("+", "-"):
            return f"; to apply a scalar to every component, write {whole.type.__name__}(...) around it"
    kinds = [_scalar_of(value) for value in (a, b) if isinstance(value, Typed) or type(value) is float]
    if scalars.int32 in literal_kinds and any(kind in scalars.FLOATS for kind in kinds):
        return "; a variable that starts as `0` is an integer, and so is `1 / 2`, so write `0.0` for a float"
    if len(kinds) == 2 and None not in kinds and kinds[0] is not kinds[1]:
        return "; typed values are never promoted, so convert one of them"
    return for_tuple(a) or for_tuple(b) or for_misused(a, b)


def for_comparison(a: Any, b: Any) -> str:
    if is_composite_value(a) or is_composite_value(b):
        return "; compare components, or lengths"
    return for_misused(a, b)


def for_reassignment(name: str, old: Any, new: Any) -> str:
    if is_array(old) and not is_array(new):
        return f"; write to its elements, as in `{name}[i] = ...`"
    return "; a variable keeps its type"


def _scalar_of(value: Any) -> Any:
    return scalars.OF_PYTHON[type(value)] if is_literal(value) else value.type._scalar_
