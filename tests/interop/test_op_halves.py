"""Gradients of 16-bit floats that many threads or items share, against the same sums in float64."""

from typing import Any

import ml_dtypes
import numpy as np
import pytest
from op_kernels import generic, operator_of

import treadle as tr

pytestmark = pytest.mark.usefixtures("unoptimised")

ROWS = 3000
BFLOAT16 = ml_dtypes.bfloat16


@tr.func
def element(values: tr.array[Any], j: int):
    return values[j]


@tr.kernel
def affine_kernel(x: tr.array2d[Any], w: tr.array[Any], b: tr.array2d[Any], y: tr.array2d[Any]):
    i, j = tr.tid()
    y[i, j] = x[i, j] * element(w, j) * w[j] + b[1][j]


@tr.kernel
def pick_kernel(table: tr.array[tr.vec3h], rows: tr.array[int], y: tr.array[tr.float16]):
    i = tr.tid()
    y[i] = table[rows[i]][i % 3]


affine = operator_of(tr.op(affine_kernel, outputs={"y": "x"}))


def assert_rounded(got, wanted, dtype):
    np.testing.assert_array_equal(got.astype(np.float64), np.float64(wanted).astype(dtype).astype(np.float64))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_parameters_that_all_threads_read(dtype):
    x, w, b = np.ones((ROWS, 2), dtype), np.array([0.5, 2], dtype), np.zeros((2, 2), dtype)
    for _ in range(3):  # without a shortcut, then with one
        of_x, of_w, of_b = affine.vjp([0, 1, 2], [0]).run(x, w, b, x)
        assert_rounded(of_x, [[0.25, 4]] * ROWS, dtype)
        assert_rounded(of_w, [ROWS, 4 * ROWS], dtype)
        assert_rounded(of_b, [[0, 0], [ROWS, ROWS]], dtype)


def test_second_derivatives():
    x, w, b = np.ones((ROWS, 2), BFLOAT16), np.array([0.5, 2], BFLOAT16), np.zeros((2, 2), BFLOAT16)
    (product,) = affine.vjp([1], [0]).jvp([1], [0]).run(x, w, b, x, w)
    assert_rounded(product, [ROWS, 4 * ROWS], BFLOAT16)


def test_a_number_in_a_tensor_and_a_batch_that_shares_it():
    x, a = np.ones((600, 1), BFLOAT16), np.array(2, BFLOAT16)
    assert_rounded(operator_of(generic).vjp([1], [0]).run(x.ravel(), a, x.ravel())[0], 600, BFLOAT16)
    assert_rounded(operator_of(generic).batched([0]).vjp([1], [0]).run(x[:300], a, x[:300])[0], 300, BFLOAT16)


def test_components_of_a_strided_table_in_a_function():
    def pick(table: tr.array[tr.vec3h], rows: tr.array[int], y: tr.array[tr.float16]):
        tr.launch(pick_kernel, len(y), [table[::2], rows, y])

    table, rows = np.ones((4, 3), np.float16), np.ones(3 * ROWS, np.int32)
    seeds = np.tile(np.float16([1, 2, 3]), ROWS)
    (gradient,) = operator_of(tr.op(pick, outputs={"y": "rows"})).vjp([0], [0]).run(table, rows, seeds)
    assert_rounded(gradient, np.outer([0, 0, ROWS, 0], [1, 2, 3]), np.float16)


def test_on_every_device(device):
    x, a = tr.ones((2, ROWS // 2), tr.float16), tr.ones(1, tr.float16)
    (gradient,) = operator_of(generic).batched([0]).vjp([1], [0]).run(x, a.reshape(()), x)
    assert gradient.numpy() == ROWS
