"""The source of a lambda, as that of a function that returns its body."""

import ast
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from treadle.caching import cached_property
from treadle.errors import CompileError
from treadle.frontend.source import Source


class LambdaSource(Source):
    takes_lambdas = True

    @cached_property
    def tree(self) -> ast.FunctionDef:
        code = self.func.__code__
        on_line = [node for node in _lambdas_in("".join(self.lines)) if node.lineno == code.co_firstlineno]
        spans = list(_spans(code))
        found = [node for node in on_line if all(_holds(node.body, *span) for span in spans)]
        if not found or (len(found) > 1 and not spans):
            raise CompileError(f"the lambda at {self.file}:{self.first_line} cannot be found in its source; use `def`")
        node = found[-1]  # the innermost
        body: Any = [ast.copy_location(ast.Return(node.body), node.body)]
        return ast.copy_location(ast.FunctionDef("<lambda>", node.args, body, []), node)


@functools.lru_cache(maxsize=4)
def _lambdas_in(text: str) -> list[ast.Lambda]:
    """Outer ones come first."""
    try:
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda)]
    except (SyntaxError, RecursionError, MemoryError):
        return []


def _spans(code: CodeType) -> Iterator[tuple[tuple[Any, Any], tuple[Any, Any]]]:
    """Where each instruction came from. Those that enter and leave the function have no extent."""
    for line, end_line, column, end_column in code.co_positions():
        if column is not None and (line, column) != (end_line, end_column):
            yield (line, column), (end_line, end_column)


def _holds(node: ast.expr, start: tuple[int, int], end: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset)
