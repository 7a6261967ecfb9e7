from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from language_checks import NUMBERS, name_of, output_of

import treadle as wp


def test_a_function_gives_what_it_gives_in_a_kernel():
    @wp.func
    def mixed(a: int, x: float):
        return float(a / 2 + a * 1000000000) + wp.sin(x) * 0.1

    @wp.kernel
    def apply(a: int, x: float, out: wp.array[float]):
        out[0] = mixed(a, x)

    for a, x in (-7, 0.3), (0, 1e6):
        assert mixed(a, x) == mixed(x=x, a=a) == output_of(apply, 1, a, x)[0]


@pytest.mark.parametrize("dtype", NUMBERS, ids=name_of)
def test_scalars_keep_their_type(dtype):
    result = dtype(100) + 20
    assert result == 120
    assert type(result) is {wp.int32: int, wp.float32: float}.get(dtype, dtype)


def test_operators_follow_the_kernel_language():
    assert (wp.uint8(200) + wp.uint8(100), wp.int64(-7) / 2, 7 % wp.int16(-2), ~wp.uint8(1)) == (44, -3, 1, 254)
    assert wp.float64(1.0) / 3 == 1 / 3
    v, m = wp.vec2(1, 2), wp.mat22(1, 2, 3, 4)
    assert [v + v, 2 * v, v / 2, -v, abs(-v), m @ v, v * m] == [(2, 4), (2, 4), (0.5, 1), (-1, -2), v, (5, 11), (7, 10)]
    with pytest.raises(TypeError, match="cannot combine vec2f and vec2d"):
        v + wp.vec2d()
    with pytest.raises(ZeroDivisionError):
        wp.int32(1) / 0


def test_numpy_scalars_keep_their_type_where_they_can():
    @wp.func
    def twice(k: int):
        return 2 * k

    assert wp.sqrt(np.float64(2)) == 2**0.5
    assert wp.sqrt(np.float32(2)) == wp.sqrt(2) == float(np.float32(2**0.5))
    assert twice(np.int64(4)) == 8
    assert wp.vec2(1, 2) * np.float64(2) == (2, 4)
    assert (np.ones(2) + wp.vec2(1, 2)).tolist() == [2, 3]


def test_overloads_defaults_generics_and_several_results():
    @wp.func
    def parts(x: Any, k: int = 3):
        return x * 2, (k, k > 0)

    @wp.func
    def parts(x: wp.vec2):  # noqa: F811
        return x.y

    assert parts(1.5) == (3.0, (3, True))
    assert parts(wp.vec3i(1), -1) == (wp.vec3i(2), (-1, False))
    assert parts(wp.vec2(1, 2)) == 2


def test_arrays_and_structs():
    @wp.struct
    class Buffer:
        values: wp.array[float]
        count: int

    @wp.func
    def pushed(b: Buffer, x: float):
        b.values[b.count] = x
        b.count += 1
        return b

    @wp.func
    def last(a: wp.array[float]):
        return a[-1]

    empty = Buffer(wp.zeros(2))
    full = pushed(pushed(empty, 1.0), 2.0)
    assert (empty.count, full.count, full.values is empty.values) == (0, 2, True)
    assert last(full.values) == last(np.float32([1, 2])) == 2
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        pushed(full, 3.0)


def test_references_change_the_callers_values():
    @wp.func
    def advance(k: wp.ref[wp.uint32], v: wp.ref[wp.vec2]):
        k += 1
        v.x = float(k)

    k, v = wp.uint32(4), wp.vec2()
    assert advance(k, v) is None
    assert (k, v) == (5, (5, 0))
    with pytest.raises(TypeError, match="is changed in place"):
        advance(4, v)


def test_the_languages_own_built_ins(capsys):
    counts = wp.zeros(2, dtype=int)
    assert [wp.atomic_add(counts, 1, 5), wp.atomic_add(counts, 1, 2), wp.len(counts)] == [0, 5, 2]
    assert wp.identity(2, dtype=wp.float64) == np.eye(2)
    assert wp.matrix_from_cols(wp.vec2(1, 2), wp.vec2(3, 4)) == [[1, 3], [2, 4]]
    assert (wp.where(False, 1.0, 2.0), wp.cast(1.0, wp.uint32)) == (2, 0x3F800000)
    wp.printf("%d-%.1f", 1, 2.5)
    assert capsys.readouterr().out == "1-2.5"
    with pytest.raises(AssertionError, match="1 is not 2"):
        wp.expect_eq(1, 2)


def test_mistakes_raise_pythons_exceptions():
    @wp.func
    def small(k: wp.uint8):
        return k

    @wp.func
    def broken(k: int):
        return k + wp.vec2()

    for _ in range(2):  # before and after it has been compiled
        with pytest.raises(OverflowError, match="256"):
            small(256)
        assert small(255) == 255
    with pytest.raises(TypeError, match=r"`k` must be uint8, not the float 1\.5"):
        small(1.5)
    for arguments in (), ("1",), (None,), ({},), (1, 2):
        with pytest.raises(TypeError, match="small"):
            small(*arguments)
    with pytest.raises(wp.CompileError, match="in function `broken`"):
        broken(1)
    with pytest.raises(TypeError, match="only in the body of a kernel"):
        wp.tid()


def test_threads_get_their_own_results():
    @wp.func
    def slow_identity(k: int):
        total = 0
        for i in range(20_000):
            total ^= i * i
        return k + total - total

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(slow_identity, range(400))) == list(range(400))
