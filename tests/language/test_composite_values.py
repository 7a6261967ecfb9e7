"""Constructors, components and slices of vectors, matrices, quaternions and transforms in kernels."""

import numpy as np
import pytest
from language_checks import NUMBERS, defined, name_of, numpy_type, output_of, refusal, run_body
from numpy.testing import assert_array_equal

import treadle as wp
from treadle.types import matrix, quaternion, vector

pytestmark = pytest.mark.usefixtures("any_device")

CONSTRUCTIONS = [
    ("wp.vec3()", wp.vec3, [0, 0, 0]),
    ("wp.vec3(x)", wp.vec3, [1.5, 1.5, 1.5]),
    ("wp.vec3(1, 2.5, x)", wp.vec3, [1, 2.5, 1.5]),
    ("wp.vec3i(0.0, 2.5, 3)", wp.vec3i, [0, 2, 3]),
    ("wp.vec4(wp.vec2(x, 2.0), 3.0, 4.0)", wp.vec4, [1.5, 2, 3, 4]),
    ("wp.vec2i(wp.vec2(x, -2.5))", wp.vec2i, [1, -2]),
    ("wp.vec3(*wp.vec2(x), 0.0)", wp.vec3, [1.5, 1.5, 0]),
    ("wp.vector(1, 2)", wp.vec2i, [1, 2]),
    ("wp.vector(1, x, 3, 4, 5)", vector(5, float), [1, 1.5, 3, 4, 5]),
    ("wp.vector(x, length=2)", wp.vec2, [1.5, 1.5]),
    ("wp.vector(length=2, dtype=wp.uint8)", wp.vec2ub, [0, 0]),
    ("wp.vector(0.1, 0.2, dtype=wp.float64)", wp.vec2d, [0.1, 0.2]),
    ("wp.vector(wp.vec2(x), dtype=wp.float16)", wp.vec2h, [1.5, 1.5]),
    ("wp.vector(True, x < 0.0)", vector(2, bool), [True, False]),
    ("wp.types.vector(x, length=3)", wp.vec3, [1.5, 1.5, 1.5]),
    ("wp.spatial_vector(w=wp.vec3(x), v=wp.vec3())", wp.spatial_vector, [1.5, 1.5, 1.5, 0, 0, 0]),
    ("wp.mat22(1, 2, x, 4)", wp.mat22, [[1, 2], [1.5, 4]]),
    ("wp.mat22d(wp.mat22(x))", wp.mat22d, [[1.5, 1.5], [1.5, 1.5]]),
    ("wp.matrix(x, shape=(1, 2))", matrix((1, 2), float), [[1.5, 1.5]]),
    ("wp.matrix(1, 2, 3, 4, 5, 6, shape=(3, 2))", matrix((3, 2), int), [[1, 2], [3, 4], [5, 6]]),
    ("wp.matrix(wp.mat22(x), dtype=int)", matrix((2, 2), int), [[1, 1], [1, 1]]),
    ("wp.types.matrix(shape=(2, 1), dtype=wp.int8)", matrix((2, 1), wp.int8), [[0], [0]]),
    ("wp.identity(n=2, dtype=wp.float64)", wp.mat22d, [[1, 0], [0, 1]]),
    ("wp.matrix_from_rows(wp.vec3(x), wp.vec3(1, 2, 3))", matrix((2, 3), float), [[1.5, 1.5, 1.5], [1, 2, 3]]),
    ("wp.matrix_from_cols(wp.vec3(x), wp.vec3(1, 2, 3))", matrix((3, 2), float), [[1.5, 1], [1.5, 2], [1.5, 3]]),
    ("wp.quaternion()", wp.quat, [0, 0, 0, 0]),
    ("wp.quaternion(1, 2, 3, 4)", wp.quat, [1, 2, 3, 4]),
    ("wp.quaternion(w=4.0, x=x, y=2.0, z=3.0)", wp.quat, [1.5, 2, 3, 4]),
    ("wp.quat(wp.vec3(x), 4.0)", wp.quat, [1.5, 1.5, 1.5, 4]),
    ("wp.types.quaternion(wp.quat(1, 2, 3, x), dtype=wp.bfloat16)", quaternion(wp.bfloat16), [1, 2, 3, 1.5]),
    ("wp.transformation(wp.vec3d(1.0), wp.quatd(1, 2, 3, 4))", wp.transformd, [1, 1, 1, 1, 2, 3, 4]),
    ("wp.transform(p=wp.vec3(x))", wp.transform, [1.5, 1.5, 1.5, 0, 0, 0, 1]),
    ("wp.transformh(wp.transform(1, 2, 3, 4, 5, 6, x))", wp.transformh, [1, 2, 3, 4, 5, 6, 1.5]),
    ("type(wp.vec2d())(0.1)", wp.vec2d, [0.1, 0.1]),
    ("wp.vec2i(wp.vec3().length, wp.mat33().shape[1])", wp.vec2i, [3, 3]),
]


def test_constructors():
    source = "@wp.func\ndef make(x: float):\n    return " + ", ".join(text for text, _, _ in CONSTRUCTIONS)
    for value, (text, dtype, components) in zip(defined(source)["make"](1.5), CONSTRUCTIONS, strict=True):
        assert (type(value), np.array(value).tolist()) == (dtype, components), text


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("wp.vec3(1.0, 2.0)", "vec3f has 3 components, but got 2"),
        ("wp.vector(1.0, 2.0, length=3)", "has 3 components, but got 2"),
        ("wp.vec3(wp.vec2())", "vec3f has 3 components, but got 2"),
        ("wp.vector(1.0)", "needs `length=`"),
        ("wp.vector(length=3)", "needs `dtype=`"),
        ("wp.vector(1.0, length=n[0])", "known at compile time"),
        ("wp.vector(1.0, length=0)", "1 to 4096 components"),
        ("wp.vector(x[0], n[0])", "must be float32, not int32"),
        ("wp.vec2d(x[0], x[1])", "must be float64, not float32"),
        ("wp.vec2(x, x)", "components must be scalars, not array"),
        ("wp.matrix(1.0, 2.0, 3.0, 4.0)", "needs `shape=`"),
        ("wp.matrix(1.0, 2.0, 3.0, shape=(2, 2))", "has 4 components, but got 3"),
        ("wp.matrix(1.0, shape=2)", "(rows, columns)"),
        ("wp.matrix(wp.vec2(), wp.vec2(), shape=(2, 2))", "matrix_from_rows()"),
        ("wp.mat22(wp.matrix(1.0, shape=(1, 4)))", "cannot be made from values of shape (1, 4)"),
        ("wp.matrix_from_rows(wp.vec2(), wp.vec3())", "one length and scalar type"),
        ("wp.matrix_from_cols(wp.vec2(), wp.vec2d())", "one length and scalar type"),
        ("wp.quaternion(n[0], n[0], n[0], n[0])", "made of floats"),
        ("wp.transform(wp.quat(), wp.vec3())", "cannot be made from"),
        ("wp.transformation(wp.vec3(), wp.quatd())", "must be float32, not float64"),
        ("wp.vec3()[3]", "index 3 is out of bounds"),
        ("wp.vec3()[0, 0]", "at most 1 ind"),
        ("wp.vec3()[2:1]", "is empty"),
        ("wp.vec3()[: n[1]]", "known at compile time"),
        ("wp.vec3()[x[0]]", "an index must be an integer"),
        ("wp.vec2().z", "has no attribute `z`"),
        ("wp.mat22().x", "has no attribute `x`"),
    ],
)
def test_a_bad_construction_or_component_says_what_is_wrong(expression, message):
    assert message in refusal(f"y = {expression}")


@pytest.mark.parametrize("dtype", NUMBERS, ids=name_of)
def test_components_of_every_scalar_type(dtype):
    row = vector(5, dtype)

    @wp.kernel
    def rotate(rows: wp.array[row]):
        i = wp.tid()
        v = rows[i]
        v[i % 5] += v[-1]
        rows[i] = v + v
        rows[i][0] = 7

    data = np.arange(55).reshape(11, 5) % 20
    rows = wp.array(data.astype(numpy_type(dtype)), dtype=row)
    wp.launch(rotate, 11, [rows])
    for i, v in enumerate(data):
        v[i % 5] += v[-1]
        v *= 2
        v[0] = 7
    assert_array_equal(rows.numpy().astype(int), data)


# NumPy runs the same statements. Above 16 components, a variable moves from registers to memory.
EDITS = """
    {m}[i, j] = 100.0
    {m}[j][i] += {m}[-1 - i, j]
    {m}[i] = {m}[j] * 2.0
    {m}[:, j] += {m}[0]
    {m}[1:, :2] = {m}[:-1, 1:3] * 3.0
    {m}[i][1:3] -= {m}[::-1, j][:2]
    {m}[i % 2 : i % 2 + 2, 0] = {m}[1, j % 2 : j % 2 + 2] * 1.0
    {m}[1:, 1:][i % 2, j % 2] *= 0.5
    {m}[0, :2] = 9.0
    for k in range(j):
        if k != 1:
            {m}[k, -k] += 1.0
"""


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("place", ["m", "ms[t]", "box.m"], ids=["variable", "element", "field"])
def test_run_time_indices_and_slices(size, place, every_width):
    square = matrix((size, size), float)
    source = f"""
@wp.struct
class Box:
    flag: wp.uint8
    m: square

@wp.kernel
def edit(ms: wp.array[square]):
    t = wp.tid()
    i, j = t / {size}, t % {size}
    m, box = ms[t], Box(1, ms[t])
{EDITS.format(m=place)}
    ms[t] = {place}
"""
    data = np.random.default_rng(0).integers(0, 50, (size * size, size, size)).astype(np.float32)
    ms = wp.array(data, dtype=square)
    wp.launch(defined(source, square=square)["edit"], len(data), [ms])
    for t, m in enumerate(data):
        exec("if True:" + EDITS.format(m="m"), {"m": m, "i": t // size, "j": t % size})
    assert_array_equal(ms.numpy(), data)


def test_large_vectors_are_still_values(every_width):
    wide = vector(20, int)
    table = wide(*range(100, 120))

    @wp.func
    def bumped(v: wide, k: int):
        v[k] += 1
        return v

    @wp.kernel
    def copies(out: wp.array2d[int]):
        i = wp.tid()
        a = table
        b = a
        a[i] = 0
        for _ in range(i):
            a, b = bumped(b, i), a
        if i % 2 == 0:
            sometimes = table
        out[i, 0], out[i, 1], out[i, 2] = a[i], b[i], sometimes[i]
        out[i, 3] = table[i] + bumped(table, i)[i]

    def expected(i):
        a, b = 0, 100 + i
        for _ in range(i):
            a, b = b + 1, a
        return [a, b, 0 if i % 2 else 100 + i, 201 + 2 * i]

    assert output_of(copies, (20, 4), dim=20) == [expected(i) for i in range(20)]


@pytest.mark.parametrize("length", [3, 20])
def test_a_run_time_component_out_of_bounds_raises(length, every_width):
    with pytest.raises(IndexError, match=f"index 21 is out of bounds for axis 0 of `v`, which has size {length}"):
        run_body(f"v = wp.vector(1.0, length={length})\nv[n[7] * 3] = 2.0")


def test_named_components():
    body = """
        t = wp.transform(wp.vec3(1.0, 2.0, 3.0), wp.quat(4.0, 5.0, 6.0, 7.0))
        t.p += wp.vec3(x[0])
        t.q.w = 9.0
        t.p.x *= 2.0
        out[0], out[1], out[2], out[3] = t[0], t.p.z, t[-1], t.q.y
    """
    assert run_body(body) == [5, 4.5, 9, 5]


def test_vectors_unpack_and_matrices_iterate_by_rows():
    body = "for row in wp.mat22(1.0, 2.0, 3.0, x[2]):\n    a, b = row\n    out[0] = out[0] * 100.0 + a * 10.0 + b"
    assert run_body(body)[0] == 1234


def test_a_subclass_of_a_vector_type_is_that_type():
    class Five(vector(length=5, dtype=float)):
        pass

    @wp.func
    def doubled(v: Five) -> Five:
        return v * 2.0

    @wp.kernel
    def apply(v: Five, out: wp.array[Five]):
        out[0] = doubled(v) + Five(1.0) + wp.vector(0.5, length=5)

    assert output_of(apply, 1, Five(0, 1, 2, 3, 4)) == [[1.5, 3.5, 5.5, 7.5, 9.5]]
