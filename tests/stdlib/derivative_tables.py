"""Differentiates many expressions with one kernel, which evaluates the expression that a launch asks for.

The variables of an expression are its arguments, and their names give their types. A *point* is the components of
all of them, in the order in which the expression first names them. Each thread has one row of every array.
"""

import ast
import functools

import numpy as np

import treadle as tr
from treadle.compiler.derivatives import adjoint_of, tangent_of
from treadle.frontend.function import intrinsic

KINDS = {
    "x y z": ("T({})", 1),
    "xy": ("vector({})", 2),
    "u v": ("vector({})", 3),
    "xyzt": ("vector({})", 4),
    "twist wrench": ("vector({})", 6),
    "p q": ("quaternion({})", 4),
    "frame pose": ("transformation({})", 7),
    "m2": ("matrix({}, shape=(2, 2))", 4),
    "m n": ("matrix({}, shape=(3, 3))", 9),
    "m4": ("matrix({}, shape=(4, 4))", 16),
}
VARIABLES = {name: kind for names, kind in KINDS.items() for name in names.split()}
COLUMNS = 36  # the most that a point or a result has
BOTH = frozenset({"given", "results"})


def _scalars(value):
    return [each for part in value for each in _scalars(part)] if type(value) is tuple else value.components()


@intrinsic
def as_row(ctx, row, value):
    parts = _scalars(value)
    return ctx.call(row, *parts, *[0] * (COLUMNS - len(parts)))


def names_in(expression):
    names = [node for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)]
    return list(dict.fromkeys(name.id for name in sorted(names, key=lambda name: name.col_offset)))


def size_of(expression):
    return sum(VARIABLES[name][1] for name in names_in(expression) if name in VARIABLES)


class Table:
    """An expression may follow statements, with semicolons between them. Results are padded with zeros."""

    def __init__(self, scalar, expressions):
        self.scalar, self.expressions = scalar, list(expressions)

    @functools.cached_property
    def kernel(self):
        lines = [
            "def table(which: int, given: array[Row], results: array[Row]):",
            "point = given[tid()]",
            "out = Row()",
        ]
        for number, expression in enumerate(self.expressions):
            columns, body = iter(range(COLUMNS)), []
            for name in filter(VARIABLES.__contains__, names_in(expression)):
                form, size = VARIABLES[name]
                body.append(f"{name} = {form.format(', '.join(f'point[{next(columns)}]' for _ in range(size)))}")
            *statements, value = expression.split("; ")
            body += [*statements, f"out = as_row(Row, ({value}))"]
            lines += [f"if which == {number}:", *(f"    {line}" for line in body)]
        source = "\n    ".join([*lines, "results[tid()] = out"])
        row = tr.types.vector(COLUMNS, self.scalar)
        scope = vars(tr) | {"T": self.scalar, "Row": row, "as_row": as_row, "__name__": __name__}
        exec(source, scope)
        return tr.Kernel(scope["table"], source=source)

    def _launch(self, kernel, expression, points, *others):
        """The contents afterwards of the kernel's arrays, which start as the rows given. None stands for zeros."""
        arrays = [np.zeros((len(points), COLUMNS), tr.dtype_to_numpy(self.scalar)) for _ in (points, *others)]
        for array, rows in zip(arrays, (points, *others), strict=True):
            if rows is not None:
                array[:, : np.shape(rows)[1]] = rows
        tr.launch(kernel, len(points), [self.expressions.index(expression), *arrays])
        return [array.astype(np.float64) for array in arrays]

    def values(self, expression, points):
        return self._launch(self.kernel, expression, points, None)[1]

    def tangents(self, expression, points, directions):
        return self._launch(tangent_of(self.kernel, BOTH), expression, points, None, directions, None)[3]

    def gradients(self, expression, points, weights):
        arrays = self._launch(adjoint_of(self.kernel, BOTH), expression, points, None, None, weights)
        return arrays[2][:, : size_of(expression)]

    def second(self, expression, points, directions, weights):
        """The gradients of the tangents."""
        kernel = adjoint_of(tangent_of(self.kernel, BOTH), frozenset({"given", "tangent[results]"}))
        arrays = self._launch(kernel, expression, points, None, directions, None, None, weights)
        return arrays[4][:, : size_of(expression)]

    def jacobians(self, expression, point):
        """At one point, by forward mode and by reverse mode, with a row for each result."""
        size = size_of(expression)
        by_columns = self.tangents(expression, np.tile(point, (size, 1)), np.eye(size)).T
        return by_columns, self.gradients(expression, np.tile(point, (COLUMNS, 1)), np.eye(COLUMNS))


def difference(function, points, directions, step):
    """The derivative of `function` along `directions`, with an error of the fourth order in `step`."""
    far_behind, behind, ahead, far_ahead = (function(points + k * step * directions) for k in (-2, -1, 1, 2))
    return (8 * (ahead - behind) - (far_ahead - far_behind)) / (12 * step)
