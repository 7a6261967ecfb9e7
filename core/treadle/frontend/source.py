"""The syntax tree of a Python function, and the names that it can see."""

import ast
import builtins
import inspect
import linecache
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from treadle.caching import cached_property
from treadle.errors import CompileError

MISSING: Any = object()


class Source:
    """The text is taken when the function is defined, so that editing its file later changes nothing."""

    takes_lambdas = False

    def __init__(self, func: Any, text: str | None = None, transformers: Sequence[ast.NodeTransformer] = ()) -> None:
        self.func = func
        self.file = func.__code__.co_filename
        self.transformers = transformers
        if func.__code__.co_name == "<lambda>" and not (text or self.takes_lambdas):
            raise CompileError(f"a lambda cannot be compiled; use `def` at {self.file}:{func.__code__.co_firstlineno}")
        self.lines, self.first_line = (text.splitlines(keepends=True), 1) if text else _find_lines(func)
        self.static_values: dict[ast.AST, Any] = {}
        self.static_names: dict[str, Any] = {}
        if text or any("static" in code.co_names + code.co_freevars for code in _nested_code(func.__code__)):
            self._evaluate_statics()

    @cached_property
    def tree(self) -> ast.FunctionDef:
        text = "".join(inspect.getblock(self.lines[self.first_line - 1 :]))
        indented = text[0].isspace()
        try:
            module = ast.parse("if True:\n" + text if indented else text)
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise CompileError(f"the source of `{self.func.__name__}` in {self.file} cannot be read: {error}") from None
        ast.increment_lineno(module, self.first_line - 1 - indented)
        if isinstance(module.body[0], ast.If):
            module.body = module.body[0].body
        for transformer in self.transformers:
            module = ast.fix_missing_locations(transformer.visit(module))
        if not isinstance(module.body[0], ast.FunctionDef):
            raise CompileError(f"`{self.func.__name__}` at {self.file}:{self.first_line} must be a plain `def`")
        return module.body[0]

    @cached_property
    def local_names(self) -> frozenset[str]:
        arguments = [node.arg for node in ast.walk(self.tree.args) if isinstance(node, ast.arg)]
        stored = [node for node in ast.walk(self.tree) if isinstance(node, ast.Name)]
        return frozenset(arguments + [node.id for node in stored if isinstance(node.ctx, ast.Store)])

    def line_text(self, line: int) -> str:
        return self.lines[line - 1].strip() if 0 < line <= len(self.lines) else ""

    def look_up(self, name: str) -> Any:
        """The present value of a closure variable, global or Python built-in, or MISSING."""
        free = self.func.__code__.co_freevars
        if name in free:
            try:
                return self.func.__closure__[free.index(name)].cell_contents
            except ValueError:
                return MISSING
        return self.func.__globals__.get(name, vars(builtins).get(name, MISSING))

    def _evaluate_statics(self) -> None:
        """`static` sees names as they are at the definition, so that kernels made in a loop differ."""
        for node in ast.walk(self.tree):
            if not (is_static_call(node) and isinstance(node, ast.Call) and len(node.args) == 1):
                continue
            names = free_names(node.args[0])
            found = {name: self.look_up(name) for name in names - self.local_names}
            found = {name: value for name, value in found.items() if value is not MISSING}
            self.static_names |= found
            if names == found.keys():
                try:
                    self.static_values[node] = evaluate_python(node.args[0], found)
                except Exception:  # It may sit in a branch that is never taken. If not, it fails again there.
                    continue


def undecorated(func: Any) -> Any:
    """The function under `staticmethod` and `functools.wraps`. Kernels run no Python, so they run no wrapper."""
    return inspect.unwrap(func) if inspect.isfunction(func) or isinstance(func, staticmethod) else func


def is_static_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and "static" in (getattr(node.func, "id", ""), getattr(node.func, "attr", ""))


def free_names(expression: ast.AST) -> set[str]:
    nodes = list(ast.walk(expression))
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {node.id for node in nodes if isinstance(node, ast.Name)} - bound


def evaluate_python(expression: ast.expr, names: dict[str, Any]) -> Any:
    return eval(compile(ast.Expression(expression), "<static>", "eval"), dict(names))


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _find_lines(func: Any) -> tuple[list[str], int]:
    code = func.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, func.__globals__)
    if code.co_filename == "<string>":
        lines = _command_lines(code)
    if len(lines) < code.co_firstlineno:
        try:
            lines = inspect.findsource(func)[0] if code.co_filename != "<string>" else []
        except (OSError, IndexError):
            lines = []
    if len(lines) < code.co_firstlineno:
        raise CompileError(
            f"Python kept no source for `{func.__name__}`, which was defined in {code.co_filename}. Define it in a "
            "file, a notebook, IPython or the prompt of Python 3.13 or newer, or pass the text as Kernel(source=...)"
        )
    return lines, code.co_firstlineno


def _command_lines(code: CodeType) -> list[str]:
    """The text after `python -c`, if `code` came from there and not from `exec`, which has the same file name."""
    for argument in sys.orig_argv[1:]:
        if ("lambda" if code.co_name == "<lambda>" else f"def {code.co_name}") in argument:
            try:
                command = compile(argument, "<string>", "exec", dont_inherit=True)
            except (SyntaxError, ValueError):
                continue
            if code in _nested_code(command):
                return argument.splitlines(keepends=True)
    return []
