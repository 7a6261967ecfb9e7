"""Write docs/builtins.md from the signatures and docstrings of the built-ins: `python scripts/write_reference.py`."""

import ast
import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import treadle

PAGE = Path(__file__).parent.parent / "docs" / "builtins.md"

PACKAGES = ("treadle.stdlib", "treadle.geometry")
# The heading of each of their modules that has built-ins, in the page's order.
SECTIONS = {
    "language": "The language",
    "constructors": "Constructors",
    "operators": "Operators",
    "atomics": "Atomics",
    "printing": "Printing and expectations",
    "scalar": "Scalars",
    "power": "Powers and roots",
    "exponential": "Exponentials and logarithms",
    "trigonometry": "Trigonometry",
    "special": "Error functions",
    "linalg": "Vectors and matrices",
    "norms": "Lengths",
    "inverses": "Determinants and inverses",
    "decompositions": "Factorisations",
    "quaternions": "Quaternions",
    "euler": "Euler angles",
    "transforms": "Transforms",
    "spatial": "Spatial vectors",
    "random": "Random numbers",
    "sampling": "Samplers",
    "noise": "Noise",
    "search": "Searching",
    "gradient": "Derivatives",
    "mesh_queries": "Mesh queries",
    "mesh_access": "Mesh data",
    "overlap_queries": "Overlap queries",
    "contacts": "Edges and triangles",
    "grid_queries": "Hash grids",
    "volume_queries": "Volumes",
}

INTRODUCTION = """\
# Built-ins

<!-- scripts/write_reference.py writes this page. Edit the docstrings in core/treadle, then run it. -->

Each of these is an attribute of `treadle`. Unless it needs a running kernel, as `tid` does, it also works from plain
Python.

| In a signature | Means |
|---|---|
| `int`, `float` | int32, float32 |
| `Scalar`, `Int`, `Float` | Any number, integer or float type. The generic arguments of one call share a scalar type |
| `Vector`, `Matrix`, `Quaternion`, `Transformation` | One of any size and scalar type |
| `FloatVector3`, `FloatMatrix33` and the like | One of that size, made of any float type |
| `FloatArray` | A 1-D array of float32 |
| `ref[T]` | A variable that the call changes |
| `Static[T]` | A value that is known at compile time |
| `Any` | A type that the description gives, or that follows from the arguments |

Editors and mypy see the same signatures. To them each scalar type is Python's `int`, `float` or `bool`, and
`array2d[T]` is `array[T]`. They cannot read a call as an annotation, so write `array[T]` for `array(dtype=T)`.
"""


def exported() -> dict[str, dict[str, Any]]:
    """The public built-ins of each module, by name."""
    modules: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in sorted(vars(treadle).items()):
        package, _, module = str(getattr(value, "__module__", "")).rpartition(".")
        if package in PACKAGES and not name.startswith("_") and not isinstance(value, type):
            modules[module][name] = value
    return modules


def signature(name: str, builtin: Any) -> str:
    """As the source spells it, less the compiler's context, which callers do not pass."""
    definition = ast.parse(inspect.getsource(getattr(builtin, "func", builtin))).body[0]
    assert isinstance(definition, ast.FunctionDef) and definition.returns
    public, arguments = inspect.signature(builtin).parameters, definition.args
    arguments.posonlyargs = [each for each in arguments.posonlyargs if each.arg in public]
    arguments.args = [each for each in arguments.args if each.arg in public]
    return f"{name}({ast.unparse(arguments).replace('=', ' = ')}) -> {ast.unparse(definition.returns)}"


def paragraphs() -> Iterator[str]:
    modules = exported()
    if unlisted := modules.keys() - SECTIONS.keys():
        sys.exit(f"add a heading to SECTIONS for: {', '.join(sorted(unlisted))}")
    yield INTRODUCTION.rstrip()
    rows = [
        f"| [{title}](#{title.lower().replace(' ', '-')}) | {', '.join(f'`{name}`' for name in modules[module])} |"
        for module, title in SECTIONS.items()
    ]
    yield "\n".join(["| Section | Built-ins |", "|---|---|", *rows])
    for module, title in SECTIONS.items():
        yield f"## {title}"
        yield str(inspect.getmodule(next(iter(modules[module].values()))).__doc__).splitlines()[0]
        for name, builtin in modules[module].items():
            yield from (f"### {name}", f"`{signature(name, builtin)}`", inspect.cleandoc(builtin.__doc__))


def page() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
