import ast
import enum
import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pytest
from language_checks import defined, output_of, refusal, run_body

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")

OVERLOADS = """
    from typing import Any

    @wp.func
    def kind(a: Any):
        return 0.0

    @wp.func
    def kind(a: wp.Float):
        return 1.0

    @wp.func
    def kind(a: wp.float64):
        return 2.0

    @wp.func
    def kind(a: float, b: wp.uint8):
        return 3.0
"""


def test_the_most_specific_overload_wins():
    body = "out[0], out[1], out[2], out[3] = kind(n), kind(x[0]), kind(wp.float64(1.0)), kind(1, 2)"
    assert run_body(body, OVERLOADS) == [0, 1, 2, 3]


def test_a_call_that_fits_no_overload_lists_them():
    message = refusal("y = kind(x[0], x[0])", OVERLOADS)
    assert "no overload of `kind` takes (float32, float32)" in message
    assert "kind(a: float32, b: uint8)" in message


def test_a_function_named_after_a_built_in_adds_to_it():
    before = "@wp.func\ndef length(a: wp.array[float]):\n    return float(len(a))"
    assert run_body("out[0] = length(x)\nout[1] = length(wp.vec2(3.0, 4.0))", before)[:2] == [3, 5]


def test_defaults_and_keywords():
    before = """
        @wp.func
        def blend(a: float, b: float = 2, v: wp.vec2 = wp.vec2(10.0, 20.0), *, k: int = 1, c: wp.array[float] = None):
            return a * b + v[k] + (c[0] if c else 0.0)
    """
    body = "out[0], out[1], out[2], out[3] = blend(1.0), blend(b=3.0, a=x[0]), blend(1.0, k=0), blend(1.0, c=x)"
    assert run_body(body, before) == [22, 24.5, 12, 23.5]
    assert "missing a required argument: 'a'" in refusal("y = blend()", before)
    assert "unexpected keyword argument 'd'" in refusal("y = blend(1.0, d=1.0)", before)
    assert "`a` must be float32, not int32" in refusal("y = blend(n[0])", before)


def test_several_results_and_tuples():
    before = """
        @wp.func
        def split(v: float) -> tuple[int, float]:
            if v < 0.0:
                return 0, 0
            return int(v), v - float(int(v))

        @wp.func
        def join(parts: tuple[int, float]):
            return float(parts[0]) + parts[-1]
    """
    body = """
        whole, rest = split(x[0])
        out[0], out[1] = rest, join(split(x[0])) + join(split(x[1]))
        items = (10.0, *(x[0], x[1]), 40.0)
        out[2], out[3] = items[n[2]], items[1:][-1] + float(len(items))
    """
    assert run_body(body, before) == [0.5, 1.5, -2.5, 44]
    assert "2 values cannot be unpacked into 3 names" in refusal("a, b, c = split(x[0])", before)


def test_arguments_are_copies():
    before = "@wp.func\ndef change(v: wp.vec2, k: int):\n    v[0] = 9.0\n    k += 1"
    body = "v, k = wp.vec2(1.0), n[2]\nchange(v, k)\nout[0], out[1] = v[0], float(k)"
    assert run_body(body, before)[:2] == [1, 2]


REFERENCES = """
    @wp.func
    def bump(a: wp.ref[float], b: wp.ref[float]):
        a += 1.0
        b += a

    @wp.func
    def relay(a: wp.ref[float], b: wp.ref[float]):
        bump(a, b)

    @wp.func
    def advance(k: wp.ref[int], by: int):
        k += by
        return k
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a, b = x[0], 1.0\nbump(a, b)\nout[0], out[1] = a, b", [2.5, 3.5]),
        ("v = wp.vec2(1.0)\nrelay(v.x, v[1])\nout[0], out[1] = v", [2, 3]),
        ("relay(out[0], out[1])", [1, 1]),
        ("a = x[0]\nrelay(a, a)\nout[0] = a", [5, 0]),
        ("a = 1.0\nfor _ in range(n[2]):\n    bump(a, a)\nout[0] = a", [10, 0]),
        ("v = wp.vec2(1.0)\nbump(v[n[1]], v.y)\nout[0], out[1] = v", [1, 4]),
        ("bump(out[n[1]], out[1])", [0, 2]),
        ("k = n[1]\nadvance(k, advance(k, 2))\nout[0] = float(k)", [6, 0]),
        ("k = 0\nwhile advance(k, 2) < n[7]:\n    out[1] += 1.0\nout[0] = float(k)", [8, 3]),
    ],
)
def test_references_behave_as_addresses(body, expected):
    assert run_body(body, REFERENCES)[:2] == expected


def test_a_reference_to_memory_is_written_only_where_the_function_writes(every_width):
    @wp.func(inline=False)
    def set_if(cell: wp.ref[wp.vec2i], wanted: bool):
        if wanted:
            cell[1] = 7

    @wp.kernel
    def one_writer(out: wp.array[wp.vec2i]):
        set_if(out[wp.tid() / 16], wp.tid() % 16 == 3)

    assert output_of(one_writer, 3, dim=48) == [[0, 7]] * 3


@pytest.mark.parametrize(("scalar", "bits"), [(wp.float32, 0x7F80_0001), (wp.float64, 0x7FF0_0000_0000_0001)])
def test_a_call_returns_every_bit_of_many_floats(scalar, bits, every_width):
    row = wp.types.vector(4, scalar)

    @wp.func(inline=False)
    def fetched(rows: wp.array[row], i: int):
        return rows[i]

    @wp.kernel
    def copy(rows: wp.array[row], out: wp.array[row]):
        out[wp.tid()] = fetched(rows, wp.tid())

    signalling_nans = (bits + np.arange(12).reshape(3, 4)).astype(f"u{wp.types.type_size_in_bytes(scalar)}")
    rows = wp.array(signalling_nans.view(wp.dtype_to_numpy(scalar)), dtype=row)
    out = wp.zeros_like(rows)
    wp.launch(copy, 3, [rows, out])
    np.testing.assert_array_equal(out.numpy().view(signalling_nans.dtype), signalling_nans)


def test_a_reference_needs_a_variable():
    assert "`b` of bump() is a reference, so it needs a variable" in refusal("bump(out[0], x[0] + 1.0)", REFERENCES)


def test_functions_are_values():
    @wp.func
    def double(v: float):
        return 2.0 * v

    @wp.func
    def twice(f: wp.Function, v: float):
        return f(f(v))

    @wp.func
    def once(v: float, f: Callable[[float], float] = double):
        return f(v)

    body = """
        f, root = double, wp.sqrt
        out[0], out[1], out[2], out[3] = f(x[0]), twice(root, 16.0), once(1.0), twice(f, 1.0)
    """
    assert run_body(body, double=double, twice=twice, once=once) == [3, 2, 2, 4]
    chosen = "f = double\nif n[0] > 0:\n    f = once\ny = f(1.0)"
    assert "on one path" in refusal(chosen, double=double, once=once)


def test_closures_make_distinct_kernels():
    def make(factor, dtype):
        @wp.func
        def scaled(v: dtype):
            return v * factor

        @wp.kernel
        def apply(v: dtype, out: wp.array[dtype]):
            out[0] = scaled(v)

        return apply

    kernels = [make(2, int), make(3, int), make(0.1, wp.float64)]
    assert [output_of(kernel, 1, 7)[0] for kernel in kernels] == [14, 21, 7 * 0.1]


def test_generic_functions():
    @wp.func
    def total(v: wp.types.vector(length=Any, dtype=wp.Scalar)):
        result = v.dtype(0)
        for k in range(len(v)):
            result += v[k]
        return result

    @wp.func
    def halved(v: wp.Float) -> wp.Float:
        return v * type(v)(0.5)

    @wp.func
    def first(a: wp.array(dtype=Any), k: wp.Int):
        return a[k] + a.dtype(1)

    names = {"total": total, "halved": halved, "first": first}
    body = """
        out[0] = total(wp.vec3(x[0])) + float(total(wp.vec2ub(200, 100)))
        out[1] = float(halved(wp.float16(3.0))) + halved(1)
        out[2] = first(x, wp.uint8(2)) + float(first(n, 3))
    """
    assert run_body(body, **names) == [48.5, 2, 9, 0]
    assert "`v` must be Float, not int32" in refusal("y = halved(n[0])", **names)
    assert "`k` must be Int, not float32" in refusal("y = first(x, x[0])", **names)


def make_generic_kernel():
    @wp.kernel
    def scale(a: wp.array(dtype=Any), s: Any):
        a[wp.tid()] *= s

    return scale


def test_a_generic_kernel_follows_its_arguments():
    scale = make_generic_kernel()
    for values, factor in (np.array([1, 2], np.int32), 3), (np.array([1.0, 2.0]), wp.float64(0.1)):
        expected = values * float(factor)
        wp.launch(scale, 2, [values, factor])
        assert values.tolist() == expected.tolist()
    vectors = wp.ones(1, dtype=wp.vec2)
    wp.launch(scale, 1, [vectors, 2.0])
    assert vectors.numpy().tolist() == [[2, 2]]
    with pytest.raises(wp.CompileError, match="cannot combine int32 and float32"):
        wp.launch(scale, 1, [wp.ones(1, dtype=int), 2.0])


def test_overload_declares_concrete_forms():
    scale = make_generic_kernel()

    @wp.overload
    def scale(a: wp.array[wp.float64], s: wp.float64): ...  # noqa: F811

    by_position = wp.overload(scale, [wp.array[wp.uint8], wp.uint8])
    assert wp.overload(scale, {"a": wp.array(dtype=wp.uint8), "s": wp.uint8}) is by_position
    doubles, small = np.ones(1), np.full(1, 100, np.uint8)
    wp.launch(scale, 1, [doubles, 0.1])
    wp.launch(by_position, 1, [small, 3])
    assert (doubles[0], small[0]) == (0.1, 44)
    for types, message in ([float], "needs 2 types"), ({"b": float}, "no parameter `b`"), ([float, float], "`a`"):
        with pytest.raises(TypeError, match=message):
            wp.overload(scale, types)
    with pytest.raises(TypeError, match="not generic"):
        wp.overload(by_position, [wp.array[wp.uint8], wp.uint8])


def test_every_way_to_annotate_an_array():
    @wp.kernel
    def gather(
        a: wp.array2d[float],
        b: wp.array[float, Literal[2]],
        c: wp.array(dtype=float, ndim=2),
        d: wp.array2d(dtype=wp.Float),
        e: wp.array(),
    ):
        e[0] = a[0, 0] + b[0, 0] + c[0, 0] + d[0, 0]

    grid, out = wp.ones((1, 1)), wp.zeros(1)
    wp.launch(gather, 1, [grid, grid, grid, grid, out])
    assert out.numpy()[0] == 4


class Shape(enum.IntEnum):
    BALL = 1
    BOX = 2


class Flags(enum.IntFlag):
    FIXED = 1
    HIDDEN = 4


def test_enums_are_integers():
    @wp.kernel
    def classify(shape: Shape, flags: int, out: wp.array[int]):
        out[0] = 10 if shape == Shape.BOX else 20
        out[1] = flags & ~Flags.FIXED
        out[2] = (Flags.FIXED | Flags.HIDDEN) + Shape.BALL.value

    assert output_of(classify, 3, Shape.BOX, Flags.FIXED | Flags.HIDDEN) == [10, 4, 6]


def test_captured_constants():
    class Settings:
        gravity = wp.constant(wp.vec3(0.0, -9.5, 0.0))
        mode = "fast"

    names = {"Settings": Settings, "HALF": wp.float16(0.5), "WEIGHTS": [1.0, np.float64(2.0)], "ON": True, "np": np}
    body = """
        out[0] = Settings.gravity[n[1]] + float(HALF)
        out[1] = WEIGHTS[n[1]]
        if ON and Settings.mode == "fast":
            out[2] = np.pi
    """
    assert run_body(body, **names) == [-9, 2, np.float32(np.pi), 0]
    assert "`TABLE` is an array, so it cannot be captured" in refusal("y = TABLE[0]", TABLE=wp.zeros(1))
    for value in wp.zeros(1), object():
        with pytest.raises(TypeError):
            wp.constant(value)


def test_a_kernel_keeps_the_globals_of_its_first_launch():
    cell = """
        @wp.func
        def offset():
            return {}
    """
    kernel = "@wp.kernel\ndef fill(out: wp.array[int]):\n    out[0] = offset() + STEP"
    names = defined(kernel, **defined(cell.format(10)), STEP=0)
    names["STEP"] = 1
    old = names["fill"]
    assert output_of(old, 1) == [11]
    names.update(defined(cell.format(20), **names), STEP=2)
    wp.config.simd_width = 2  # which compiles it again
    assert output_of(old, 1) == [11]
    assert output_of(defined(kernel, **names)["fill"], 1) == [22]


def test_all_forms_of_a_generic_kernel_keep_the_same_globals():
    names = defined("@wp.kernel\ndef fill(out: wp.array[wp.Int]):\n    out[0] = STEP", STEP=1)
    first, second = np.zeros(1, np.int32), np.zeros(1, np.int64)
    wp.launch(names["fill"], 1, [first])
    names["STEP"] = 2
    wp.launch(names["fill"], 1, [second])
    assert first[0] == second[0] == 1


def test_a_kernel_with_a_key_and_code_transformers():
    class Sevens(ast.NodeTransformer):
        def visit_Constant(self, node):
            return ast.Constant(7) if node.value == 1 else node

    def fill(out: wp.array[int]):
        out[0] = 1

    plain, rewritten = wp.Kernel(fill), wp.Kernel(func=fill, key="sevens", code_transformers=[Sevens()])
    assert (plain.key, output_of(plain, 1)) == ("fill", [1])
    assert (rewritten.key, output_of(rewritten, 1)) == ("sevens", [7])


def test_wrappers_are_looked_through():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args):
            return function(*args)

        return wrapper

    @wp.func
    @logged
    def three():
        return 3

    @wp.kernel(enable_backward=False, launch_bounds=64, cuda_max_registers=32)
    @logged
    def fill(out: wp.array[int]):
        out[0] = three()

    assert output_of(fill, 1) == [3]
