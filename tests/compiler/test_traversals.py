"""`@traversal` and `sweep`, which the library's tree searches are made of."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp
from treadle.stdlib.toolkit import helper
from treadle.stdlib.traversals import advance, data_of, peek, sweep, traversal


@helper
def _terms(k, row, limit: float):
    value = peek(row, k, wp.float32)
    if value > limit:
        value = peek(row, k, wp.float32) - 5.0
    return value < 0.0, int(value * 100.0), value


@helper
def _checked_terms(k, table, row: int, limit: float):
    return _terms(0, advance(data_of(table), row * 8 + int(k), 4), limit + 0.0 * table[row, k])


@traversal
def _fold_row(table, row: int, limit: float):
    return sweep(8, "bits min add", _terms, advance(table, row, 32), limit)


@wp.kernel
def fold_rows(table: wp.array2d[float], limit: float, out: wp.array2d[wp.vec3]):
    i = wp.tid()
    if i % 5 != 0:
        bits, least, total = _fold_row(data_of(table), i, limit)
        out[i, 0] = wp.vec3(float(bits), float(least), total)
        bits, least, total = sweep(8, "bits min add", _checked_terms, table, i, limit)  # a plain loop
        out[i, 1] = wp.vec3(float(bits), float(least), total)


@pytest.mark.parametrize("width", [1, 8])
def test_a_sweep_gives_what_its_loop_does(width):
    wp.config.simd_width = width
    table, out = np.random.default_rng(0).uniform(-1, 6, (43, 8)).astype(np.float32), np.zeros((43, 2, 3), np.float32)
    wp.launch(fold_rows, 43, [table, 2.0, out])
    assert_array_equal(out[:, 0], out[:, 1])

    values, is_active = np.where(table > 2, table - 5, table), np.arange(43) % 5 != 0
    expected = np.stack([(values < 0) @ 2 ** np.arange(8), np.trunc(values * 100).min(1), values.sum(1)], 1)
    np.testing.assert_allclose(out[:, 0], expected * is_active[:, None], atol=1e-5)
    assert "llvm.vector.reduce.fadd.v8f32" in wp.dump(fold_rows, "llvm")


def test_a_traversal_whose_result_is_unused_is_dropped():
    @wp.kernel
    def face_only(mesh: wp.uint64, out: wp.array[int]):
        out[0] = wp.mesh_query_point(mesh, wp.vec3(), 1.0).face

    text = wp.dump(face_only)
    assert "closest_face" in text and "is_inside_by_rays" not in text
