"""Runs a generated kernel as plain Python on NumPy scalars, thread by thread. It shares no code with Treadle."""

import ast
import copy
import operator
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from random_kernels import COMPOSITES, FLOATS, INTEGERS

DTYPES = {name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in [*INTEGERS, *FLOATS, "bool"]}
PAIR = np.dtype([("count", "i4"), ("point", "f4", 3), ("small", "u1")], align=True)


def convert(dtype, x):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not isinstance(x, int | np.integer | np.bool_):
            lowest, highest = -(2 ** (max(limits.bits, 32) - 1)), max(limits.max, 2**31 - 1)
            x = 0 if np.isnan(x) else int(min(max(float(x), lowest), highest))
        return dtype.type((int(x) - limits.min) % 2**limits.bits + limits.min)
    if dtype.itemsize == 2 and dtype.kind != "b":
        return round_half(dtype, float(x))
    return np.array(x).astype(dtype)[()]


def round_half(dtype, x):
    """ml_dtypes rounds a double twice, so the neighbours are compared."""
    near = dtype.type(x)
    if not np.isfinite(near):
        return near
    others = [np.nextafter(near, dtype.type(side)) for side in (-np.inf, np.inf)]
    return min([near, *others], key=lambda candidate: abs(float(candidate) - x))


def combine(name, a, b):
    """Python's operators, but for C's integer division."""
    typed = [np.asarray(x).dtype for x in (a, b) if not isinstance(x, int | float) or isinstance(x, np.generic)]
    dtype = typed[0] if typed else np.dtype("i4")
    if np.ndim(a) or np.ndim(b):
        return getattr(operator, name)(a, b)
    if dtype.kind not in "iu":
        return dtype.type(getattr(operator, name)(dtype.type(a), dtype.type(b)))
    a, b = int(a), int(b)
    if name in ("truediv", "mod"):
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return convert(dtype, quotient if name == "truediv" else a - quotient * b)
    return convert(dtype, getattr(operator, name)(a, b))


OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift",
}  # fmt: skip


def call(name, *args):
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


class ValueSemantics(ast.NodeTransformer):
    def visit_BinOp(self, node):
        return call("combine", ast.Constant(OPERATORS[type(node.op)]), self.visit(node.left), self.visit(node.right))

    def visit_AugAssign(self, node):
        old = ast.parse(ast.unparse(node.target), mode="eval").body
        return self.visit(ast.Assign([node.target], ast.BinOp(old, node.op, node.value), lineno=0))

    def visit_Assign(self, node):
        self.generic_visit(node)
        return ast.Assign(node.targets, call("own", node.value), lineno=0)

    def visit_Attribute(self, node):
        self.generic_visit(node)
        is_field = node.attr in PAIR.names
        return ast.Subscript(node.value, ast.Constant(node.attr), node.ctx) if is_field else node


def own(value):
    return tuple(map(own, value)) if isinstance(value, tuple) else copy.deepcopy(value)


def composite(scalar, shape):
    return lambda *parts: np.broadcast_to(np.array(parts, DTYPES[scalar]), np.prod(shape)).reshape(shape).copy()


def function(f):
    return lambda *args, **keywords: f(*map(own, args), **{name: own(value) for name, value in keywords.items()})


def atomic(name):
    return lambda array, index, value: array.__setitem__(index, combine(name, array[index], value))


def run(source, dim, arguments):
    thread = []
    wp = SimpleNamespace(
        **{name: lambda x, dtype=dtype: convert(dtype, x) for name, dtype in DTYPES.items()},
        **{name: composite(*layout) for name, layout in COMPOSITES.items()},
        types=SimpleNamespace(vector=lambda length, _: composite("float32", (length,))),
        struct=lambda _: lambda count, point, small=0: np.array((count, point, small), PAIR)[()],
        func=lambda inline: function,
        kernel=lambda f: f,
        array=lambda dtype: None,
        array2d=lambda dtype: None,
        tid=lambda: thread[0] if len(thread) == 1 else tuple(thread),
        zeros=lambda shape, dtype: np.zeros(shape, np.float32),
        where=lambda condition, a, b: a if condition else b,
        atomic_add=atomic("add"),
        atomic_sub=atomic("sub"),
        atomic_xor=atomic("xor"),
        atomic_max=lambda array, index, value: array.__setitem__(index, max(array[index], value)),
        static=lambda value: value,
        min=min,
        max=max,
        floor=np.floor,
        sqrt=np.sqrt,
    )
    names = {"wp": wp, "combine": combine, "own": own}
    exec(ast.unparse(ValueSemantics().visit(ast.parse(source))), names)
    with np.errstate(all="ignore"):
        for index in np.ndindex(*dim):
            thread[:] = map(np.int32, index)
            names["kernel"](*arguments)
