"""A released name is a promise, so a change to the list must be deliberate. Running this file rewrites the list."""

import ast
import builtins
import functools
import importlib
import inspect
from pathlib import Path

import treadle as tr

LIST = Path(__file__).with_name("public_names.txt")
MODULES = ("autograd", "interop", "sparse", "testing", "types", "utils")


@functools.cache
def assigned_to_self(module):
    """For each class of a module, the attributes that its methods set."""
    source = inspect.getsource(module) if inspect.getsourcefile(module) else ""  # the native core has none
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    return {
        class_.name: {
            node.attr
            for node in ast.walk(class_)
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
        }
        for class_ in classes
    }


def members(class_):
    found = set()
    for base in class_.__mro__:
        if base.__module__.startswith("treadle"):
            found |= {*vars(base), *inspect.get_annotations(base), *vars(base).get("_fields_", ())}
            found |= assigned_to_self(inspect.getmodule(base)).get(base.__name__, set())
    return sorted(name for name in found if not name.startswith(("_", "test_")))


def exports():
    shadowing = [name for name in vars(tr) if hasattr(builtins, name) and not name.startswith("_")]
    yield from ((name, getattr(tr, name)) for name in (*tr.__all__, *shadowing))
    yield from ((f"config.{name}", None) for name in inspect.get_annotations(tr.config) if not name.startswith("_"))
    for short in MODULES:
        module = importlib.import_module(f"treadle.{short}")
        yield from ((f"{short}.{name}", getattr(module, name)) for name in module.__all__)


def public_names():
    """A line for each name. Classes that have the same members, as all vectors do, list them once."""
    first_with = {}
    for name, value in sorted(exports(), key=lambda pair: pair[0]):
        listed = " ".join(members(value)) if inspect.isclass(value) else ""
        first = first_with.setdefault(listed, name)
        yield name if not listed else f"{name}: {listed}" if first == name else f"{name}: as {first}"


def test_the_public_names_are_those_in_the_list():
    assert list(public_names()) == LIST.read_text().splitlines()


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in public_names()))
