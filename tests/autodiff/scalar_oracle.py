"""Runs a random program as plain Python in float64, and differentiates it without any of Treadle.

Every scalar operation goes on one list, with its partial derivatives and their tangents. A sweep back over that list
gives the gradient and the Hessian-vector product. Loops, memory and aliasing are left to Python and NumPy.
"""

import ast
import dataclasses
import math
from types import SimpleNamespace

import numpy as np
from random_programs import SHAPES


class Fragile(Exception):
    """Rounding could decide a comparison or swamp a result, so this run proves nothing."""


class Trace:
    def __init__(self, margin, limit):
        self.margin, self.limit = margin, limit
        self.edges = []  # For each number, (operand's position, partial derivative, its tangent) for each operand.

    def number(self, value, tangent=0.0):
        return Number(self, float(value), float(tangent), ())

    def sweep(self, loss):
        """The derivative of `loss` with respect to each number, and the tangent of that."""
        first, second = [0.0] * len(self.edges), [0.0] * len(self.edges)
        first[loss.position] = 1.0
        for position in range(loss.position, -1, -1):
            weight, change = first[position], second[position]
            if weight or change:
                for operand, partial, tangent in self.edges[position]:
                    first[operand] += weight * partial
                    second[operand] += change * partial + weight * tangent
        return first, second


def _binary(method):
    def operator(self, other):
        if isinstance(other, np.ndarray):
            return NotImplemented
        return method(self, other if isinstance(other, Number) else self.trace.number(other))

    return operator


class Number:
    __slots__ = ("position", "tangent", "trace", "value")

    def __init__(self, trace, value, tangent, edges):
        if abs(value) > trace.limit or abs(tangent) > trace.limit:
            raise Fragile
        self.trace, self.value, self.tangent, self.position = trace, value, tangent, len(trace.edges)
        trace.edges.append(edges)

    def through(self, value, slope, curvature):
        return Number(self.trace, value, slope * self.tangent, ((self.position, slope, curvature * self.tangent),))

    @_binary
    def __add__(self, other):
        edges = (self.position, 1.0, 0.0), (other.position, 1.0, 0.0)
        return Number(self.trace, self.value + other.value, self.tangent + other.tangent, edges)

    @_binary
    def __mul__(self, other):
        edges = (self.position, other.value, other.tangent), (other.position, self.value, self.tangent)
        tangent = self.tangent * other.value + self.value * other.tangent
        return Number(self.trace, self.value * other.value, tangent, edges)

    @_binary
    def __truediv__(self, other):
        inverse = 1.0 / other.value
        return self * other.through(inverse, -(inverse**2), 2.0 * inverse**3)

    @_binary
    def __lt__(self, other):
        if abs(self.value - other.value) < self.trace.margin:
            raise Fragile
        return self.value < other.value

    def __neg__(self):
        return self.through(-self.value, -1.0, 0.0)

    __radd__, __rmul__ = __add__, __mul__
    __sub__ = _binary(lambda self, other: self + -other)
    __gt__ = __ge__ = _binary(lambda self, other: other < self)


def _sqrt(x):
    if x.value <= 0.0:
        return x.trace.number(math.nan)
    if x.value < 1e-100:  # Its second derivative would overflow.
        raise Fragile
    root = math.sqrt(x.value)
    return x.through(root, 0.5 / root, -0.25 / root**3)


def _tanh(x):
    value = math.tanh(x.value)
    return x.through(value, 1.0 - value**2, -2.0 * value * (1.0 - value**2))


def _atomic_add(array, index, value):
    array[index] += value


@dataclasses.dataclass
class Cell:
    mass: Number
    count: int
    point: np.ndarray


class Buffer(np.ndarray):
    def __array_wrap__(self, array, *_):
        return np.asarray(array)[()]  # A dot product is then a number, and not a buffer without axes.

    def fill_(self, value):
        self.fill(self.flat[0].trace.number(value))

    def zero_(self):
        self.fill_(0.0)


def _copied(value):
    """Vectors, matrices and structs are values."""
    if isinstance(value, Cell):
        return Cell(value.mass, value.count, value.point.copy())
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


class _ValueSemantics(ast.NodeTransformer):
    """Assignments and arguments copy. A procedure returns its `ref` parameter, and the caller assigns that."""

    def visit_FunctionDef(self, node):
        self.is_procedure = node.args.args[0].arg == "place"
        self.generic_visit(node)
        values = [each.arg for each in node.args.args if "array" not in ast.unparse(each.annotation)]
        node.body[:0] = ast.parse("\n".join(f"{name} = copied({name})" for name in values)).body
        node.body += ast.parse("return place").body * self.is_procedure
        node.decorator_list = []
        for each in node.args.args:
            each.annotation = None
        return node

    def visit_Return(self, node):
        return ast.parse("return place").body[0] if self.is_procedure else node

    def visit_Assign(self, node):
        return ast.Assign(node.targets, ast.Call(ast.Name("copied", ast.Load()), [node.value], []))

    def visit_Expr(self, node):
        if isinstance(node.value.func, ast.Name):
            return ast.parse(f"{ast.unparse(node.value.args[0])} = {ast.unparse(node.value)}").body[0]
        return node


def _scope(trace):
    def real(x):
        return x if isinstance(x, Number) else trace.number(x)

    def composite(shape):
        return lambda *parts: np.resize(np.array([real(part) for part in parts]), shape)

    def launch(kernel, threads, arguments):
        for thread in range(threads):
            wp.tid = lambda thread=thread: thread
            kernel(*arguments)

    wp = SimpleNamespace(
        struct=dataclasses.dataclass,
        array=lambda dtype: None,
        launch=launch,
        copy=np.copyto,
        zeros=lambda shape, dtype: composite(shape)(0.0),
        atomic_add=_atomic_add,
        atomic_sub=lambda array, index, value: _atomic_add(array, index, -value),
        where=lambda condition, a, b: a if condition else b,
        min=lambda a, b: a if a < b else b,
        abs=lambda x: -x if x < 0.0 else x,
        sqrt=_sqrt,
        sin=lambda x: x.through(math.sin(x.value), math.cos(x.value), -math.sin(x.value)),
        tanh=_tanh,
        dot=np.matmul,
        cross=lambda a, b: a[[1, 2, 0]] * b[[2, 0, 1]] - a[[2, 0, 1]] * b[[1, 2, 0]],
        length=lambda a: _sqrt(a @ a),
        normalize=lambda a: a / _sqrt(a @ a),
        transpose=np.transpose,
        determinant=lambda m: m[0, 0] * m[1, 1] - m[0, 1] * m[1, 0],
    )
    types = {name: composite(shape) for name, shape in SHAPES.items()}
    return {"wp": wp, "real": real, "Cell": Cell, "copied": _copied, "__name__": __name__, **types}


def differentiate(program, data, margin, limit):
    """For each buffer, by name: its final values and their tangents, and the loss's gradient and the tangent of that.

    The loss is the sum of `(weight + x / 4) * x` over every final number `x`.
    """
    trace = Trace(margin, limit)
    numbers = np.frompyfunc(trace.number, 2, 1)
    initial = {name: numbers(values, data.directions[name]) for name, values in data.values.items()}
    buffers = {name: each.copy().view(Buffer) for name, each in initial.items()}
    cells = [Cell(row[0], 0, row[1:]) for row in buffers["cells"]]
    scope = _scope(trace) | buffers | {"cells": cells, "fixed": numbers(data.fixed, 0.0)}
    scope["trips"] = data.trips.astype(object)
    tree = ast.fix_missing_locations(_ValueSemantics().visit(ast.parse(program.source)))
    exec(compile(tree, "<oracle>", "exec"), scope)
    with np.errstate(invalid="ignore"):
        exec("\n".join(program.steps), scope)

    final = buffers | {"cells": np.array([[cell.mass, *cell.point] for cell in cells])}
    trace.limit = math.inf  # The loss is a long sum.
    loss = sum(((array * 0.25 + data.weights[name]) * array).sum() for name, array in final.items())
    first, second = trace.sweep(loss)
    if max(map(abs, first + second)) > limit**2:
        raise Fragile

    def each(arrays, read):
        return {name: np.vectorize(read, otypes=[float])(np.asarray(array)) for name, array in arrays.items()}

    return SimpleNamespace(
        loss=loss.value,
        values=each(final, lambda x: x.value),
        tangents=each(final, lambda x: x.tangent),
        gradients=each(initial, lambda x: first[x.position]),
        products=each(initial, lambda x: second[x.position]),
    )
