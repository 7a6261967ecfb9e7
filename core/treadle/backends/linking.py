"""Joins PTX modules into one text, so that loading a kernel needs no linker."""

import re
from collections.abc import Iterator, Mapping

_NAME = r"[A-Za-z_$][\w$]*"
_VERSION = re.compile(r"^\.version (\d+)\.(\d+).*$", re.MULTILINE)
_HEADER = re.compile(r"\A.*?^\.address_size 64$", re.MULTILINE | re.DOTALL)
# Compilers begin what has module scope in the first column, and indent what lies in a function.
_SYMBOL = re.compile(
    rf"^(?=\.)(?:(?:\.attribute\(.*?\)|\.\w+|\d+|\(\.param[^)]*\))\s*?[ \t])+\s*({_NAME})", re.MULTILINE
)
_IMPORT = re.compile(r"^\.extern\b[^;]*;\n?", re.MULTILINE)
_LINKAGE = re.compile(r"^\.(?:visible|weak|common) ", re.MULTILINE)


def _body(module: str) -> str:
    return _HEADER.sub("", module, count=1)


def _name(declaration: str) -> str:
    return _SYMBOL.findall(declaration)[0]


def imports(module: str) -> set[str]:
    """The names that a module declares and does not define."""
    return set(map(_name, _IMPORT.findall(module)))


def functions(module: str) -> Iterator[tuple[str, str]]:
    """Each name of module scope, with the text from there to the next."""
    _, *parts = _SYMBOL.split(_body(module))
    return zip(parts[::2], parts[1::2], strict=True)


def renamed(module: str, entry: str, symbol: str) -> str:
    """The function `entry` becomes `symbol`, and all else that the module defines gets `symbol` as a suffix."""
    defined = set(_SYMBOL.findall(_body(module))) - imports(module)
    names = {name: symbol if name == entry else f"{name}_{symbol}" for name in defined}
    return re.sub(rf"(?<![\w$.%]){_NAME}", lambda name: names.get(name[0], name[0]), module)


def link(kernel: str, libraries: Mapping[str, str]) -> str:
    """`kernel`, with each import defined by the library of that name. They share a target, and no names."""
    modules = [*libraries.values(), kernel]
    declarations = {_name(each): each for module in modules for each in _IMPORT.findall(module)}
    major, minor = max((int(major), int(minor)) for module in modules for major, minor in _VERSION.findall(module))
    return "".join(
        [
            _VERSION.sub(f".version {major}.{minor}", _HEADER.findall(kernel)[0]),
            "\n\n",
            *(declaration for name, declaration in declarations.items() if name not in libraries),
            *(_LINKAGE.sub("", _IMPORT.sub("", _body(library))) for library in libraries.values()),
            _IMPORT.sub("", _body(kernel)),
        ]
    )
