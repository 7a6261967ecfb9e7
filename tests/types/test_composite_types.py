import copy
import ctypes
import pickle
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle as wp
from treadle import types
from treadle.types import matrix, quaternion, transformation, vector

FLOAT_SUFFIXES = {"h": wp.float16, "f": wp.float32, "d": wp.float64, "": float}
INTEGER_SUFFIXES = {
    "b": wp.int8, "ub": wp.uint8, "s": wp.int16, "us": wp.uint16,
    "i": wp.int32, "ui": wp.uint32, "l": wp.int64, "ul": wp.uint64,
}  # fmt: skip


def test_every_alias_is_the_type_that_its_name_says():
    for n in 2, 3, 4:
        for suffix, scalar in (FLOAT_SUFFIXES | INTEGER_SUFFIXES).items():
            assert getattr(wp, f"vec{n}{suffix}") is vector(n, scalar)
    for suffix, scalar in FLOAT_SUFFIXES.items():
        for n in 2, 3, 4:
            assert getattr(wp, f"mat{n}{n}{suffix}") is matrix((n, n), scalar)
        assert getattr(wp, f"quat{suffix}") is quaternion(scalar)
        assert getattr(wp, f"transform{suffix}") is transformation(scalar)
        assert getattr(wp, f"spatial_vector{suffix}") is vector(6, scalar)
        assert getattr(wp, f"spatial_matrix{suffix}") is matrix((6, 6), scalar)


@pytest.mark.parametrize("scalar", [*FLOAT_SUFFIXES.values(), *INTEGER_SUFFIXES.values(), wp.bfloat16, bool])
def test_values_have_numpys_layout(scalar):
    dtype = matrix(shape=(2, 3), dtype=scalar)
    expected = np.array([[1, 0, 1], [0, 1, 1]], wp.dtype_to_numpy(dtype._wp_scalar_type_))
    for value in dtype(1, 0, 1, 0, 1, 1), dtype([[1, 0, 1], [0, 1, 1]]), dtype(expected), dtype(*expected):
        assert bytes(value) == expected.tobytes()
        assert np.array(value).dtype == expected.dtype
    assert (dtype._length_, dtype._shape_, types.type_size(dtype)) == (6, (2, 3), 6)
    assert types.type_size_in_bytes(dtype) == ctypes.sizeof(types.type_ctype(dtype)) == expected.nbytes


def test_constructors():
    assert wp.vec3() == (0, 0, 0)
    assert wp.vec3(2) == wp.vec3(x=2, y=2, z=2) == wp.vec3(wp.vec2(2), 2) == (2, 2, 2)
    assert wp.vec2i(wp.vec2(1.5, -2.5)) == (1, -2)
    assert wp.vec2l(2**63 - 1, np.int8(-1)) == (2**63 - 1, -1)
    assert wp.mat22(2.0) == [[2, 2], [2, 2]]
    assert wp.quat() == (0, 0, 0, 0)
    assert wp.transform() == (0, 0, 0, 0, 0, 0, 1)
    parts = (1, 2, 3), wp.quat(4, 5, 6, 7)
    assert wp.transform(*parts) == wp.transform(parts) == wp.transform(q=parts[1], p=parts[0]) == range(1, 8)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: wp.vec3(1, 2), ValueError, "vec3f has 3 components, but got 2"),
        (lambda: wp.vec2("1", "2"), TypeError, "takes numbers, not str"),
        (lambda: wp.vec2i(1.5, 2), TypeError, "1.5 is a float"),
        (lambda: wp.vec2ub(-1, 0), OverflowError, "-1 does not fit"),
        (lambda: wp.vec2h(1e6, 0), OverflowError, "does not fit"),
        (lambda: wp.vec2(1e39, 0), OverflowError, "does not fit"),
        (lambda: wp.vec2(x=1), TypeError, "missing the argument `y`"),
        (lambda: wp.mat22([[1, 2], [3]]), ValueError, "rows of one length"),
        (lambda: wp.vec2()[2], IndexError, "out of bounds"),
        (lambda: wp.vec2().z, AttributeError, "no attribute `z`"),
        (lambda: setattr(wp.vec2(), "u", 1), AttributeError, "no attribute `u`"),
        (lambda: vector(0, float), ValueError, "1 to 4096 components"),
        (lambda: vector(2.0, float), TypeError, "made of integers"),
        (lambda: vector(2, wp.vec2), TypeError, "scalar type"),
        (lambda: vector(Any, float)(1, 2), TypeError, "is generic"),
        (lambda: matrix(4, float), ValueError, "rows, columns"),
        (lambda: quaternion(int), TypeError, "made of floats"),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        make()


def keys(size):
    bounds = st.none() | st.integers(-size, size)
    slices = st.builds(slice, bounds, bounds, st.sampled_from([None, -1, 2]))
    return st.integers(-size, size - 1) | slices.filter(lambda key: len(range(size)[key]) > 0)


@given(keys(3) | st.tuples(keys(3), keys(4)))
def test_subscripts_match_numpys(key):
    expected = np.arange(12).reshape(3, 4)
    m = matrix((3, 4), int)(expected)
    assert np.array(m[key]).tolist() == expected[key].tolist()
    m[key] = expected[key] = expected[key] + 20
    assert m == expected


def test_named_parts():
    t, m = wp.transform(), wp.mat22()
    t.p, t.q = (1, 2, 3), wp.quat(4, 5, 6, 7)
    m.set_row(0, (1, 2))
    m.set_col(1, wp.vec2(3, 4))
    assert (t.p.z, t.q.w, type(t.q)) == (3, 7, wp.quat)
    assert (m.get_row(0), m.get_col(1), list(m)) == ((1, 3), (3, 4), [(1, 3), (0, 4)])


def test_values_copy_compare_and_print():
    v = vector(5, wp.float64)(0.1)
    for twin in copy.copy(v), copy.deepcopy(v), pickle.loads(pickle.dumps(v)):
        assert twin == v
        twin[0] = 2
        assert twin != v
    assert wp.vec2() != wp.vec3() != "text"
    assert (str(wp.mat22(1)), repr(wp.vec2i(1, 2))) == ("[[1.0, 1.0], [1.0, 1.0]]", "vec2i([1, 2])")


class Row(vector(7, float)):
    pass


@pytest.mark.parametrize("dtype", [wp.vec3, vector(5, int), matrix((2, 3), wp.bfloat16), vector(Any, wp.Float), Row])
def test_types_pickle(dtype):
    assert pickle.loads(pickle.dumps(dtype)) is dtype


def test_a_subclass_adds_methods_and_attributes():
    class Colour(wp.vec3):
        def brightness(self):
            return sum(self)

    colour = Colour(1, 2, 3)
    colour.name = "dusk"
    assert (colour.brightness(), colour.name, colour + colour) == (6, "dusk", (2, 4, 6))
    assert types.types_equal(Colour, wp.vec3)


@wp.struct
class Record:
    count: int


KINDS = [
    (wp.uint8, wp.uint8(1), {"int", "scalar", "value"}),
    (int, 1, {"int", "scalar", "value"}),
    (float, wp.float16(1), {"float", "scalar", "value"}),
    (bool, True, {"value"}),
    (wp.spatial_vector, wp.vec2i(), {"vector", "composite", "value"}),
    (wp.mat22, wp.mat33d(), {"matrix", "composite", "value"}),
    (wp.quat, wp.quath(), {"quaternion", "composite", "value"}),
    (wp.transform, wp.transformd(), {"transformation", "composite", "value"}),
    (Record, Record(), {"struct"}),
    (wp.array[float], wp.zeros(1), {"array"}),
    (str, "text", set()),
]


@pytest.mark.parametrize(("dtype", "value", "kinds"), KINDS, ids=[types.type_repr(kind[0]) for kind in KINDS])
def test_predicates(dtype, value, kinds):
    every = set().union(*(each for _, _, each in KINDS))
    assert {kind for kind in every if getattr(types, f"type_is_{kind}")(dtype)} == kinds
    assert {kind for kind in every if getattr(types, f"is_{kind}")(value)} == kinds


def test_types_equal():
    assert types.types_equal(float, wp.float32)
    assert types.types_equal(wp.array(dtype=int), wp.array[wp.int32])
    assert not types.types_equal(wp.vec4, wp.quat)
    assert not types.types_equal(str, str)


def test_other_libraries_vectors_and_arrays_give_components():
    class Foreign:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return (1.0, 2.0, 3.0)[index]

    @wp.struct
    class Body:
        position: wp.vec3

    assert wp.vec3(Foreign()) == wp.transform(Foreign()).p == Body(Foreign()).position == (1, 2, 3)
    assert wp.vec3((ctypes.c_float * 3)(1, 2, 3)) == (1, 2, 3)
    assert wp.vec3(wp.array([[1, 2, 3]], dtype=wp.vec3).numpy()) == (1, 2, 3)
    assert wp.mat22(np.arange(4).reshape(1, 2, 2)) == [[0, 1], [2, 3]]


def test_a_tensor_gives_components_only_to_a_constructor():
    torch = pytest.importorskip("torch")

    @wp.struct
    class Body:
        position: wp.vec3

    assert wp.transform(torch.ones(3), torch.eye(4)[3]) == (1, 1, 1, 0, 0, 0, 1)
    with pytest.raises(TypeError, match="must be vec3f, not Tensor"):
        Body(torch.ones(3))
    with pytest.raises(TypeError, match="derivative would be lost"):
        Body([torch.ones(3)])
