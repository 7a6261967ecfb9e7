"""Checks a table of expressions against expected values, all in one kernel.

Inputs and expected values are NumPy arrays with one row for each thread. The shape of a row gives the type: a scalar,
vector or matrix, unless the array is marked as `quats`, `transforms` or `indices`.
"""

import linecache

import ml_dtypes
import numpy as np

import treadle as tr

ROWS = 37  # whole gangs and a partial one
FLOATS = [tr.float16, tr.bfloat16, tr.float32, tr.float64]
INTEGERS = [tr.int8, tr.uint8, tr.int16, tr.uint16, tr.int32, tr.uint32, tr.int64, tr.uint64]


class _Quats(np.ndarray): ...


class _Transforms(np.ndarray): ...


class _Indices(np.ndarray): ...


def quats(rows):
    return np.asarray(rows).view(_Quats)


def transforms(rows):
    return np.asarray(rows).view(_Transforms)


def indices(rows):
    return np.asarray(rows).view(_Indices)


def type_name(scalar):
    return scalar.__name__


def epsilon(scalar):
    return float(ml_dtypes.finfo(tr.dtype_to_numpy(scalar)).eps)


def rounded(rows, scalar):
    """The nearest float64 numbers that `scalar` holds."""
    return np.asarray(rows).astype(tr.dtype_to_numpy(scalar)).astype(np.float64)


def _type_of(rows, scalar):
    if isinstance(rows, _Quats):
        return tr.types.quaternion(scalar)
    if isinstance(rows, _Transforms):
        return tr.types.transformation(scalar)
    if isinstance(rows, _Indices):
        return tr.dtype_from_numpy(rows.dtype)
    if rows.ndim == 1:
        return scalar
    return tr.types.vector(rows.shape[1], scalar) if rows.ndim == 2 else tr.types.matrix(rows.shape[1:], scalar)


def _array(rows, scalar):
    type_ = _type_of(rows, scalar)
    return tr.array(np.asarray(rows).astype(tr.dtype_to_numpy(type_._scalar_)), dtype=type_)


def _scope(scalar):
    return {**vars(tr), "T": scalar}


def evaluate(scalar, inputs, samples, setup=""):
    """The rows of each expression that is a key of `samples`, whose values give only the types of the results."""
    arrays = [_array(rows, scalar) for rows in inputs.values()]
    outputs = [tr.zeros(len(arrays[0]), dtype=_type_of(rows, scalar)) for rows in samples.values()]
    types = [each.dtype for each in (*arrays, *outputs)]
    lines = [f"def table({', '.join(f'array_{k}: array[TYPES[{k}]]' for k in range(len(types)))}):"]
    lines += [f"{name} = array_{k}[tid()]" for k, name in enumerate(inputs)] + [setup]
    lines += [f"array_{k}[tid()] = {expression}" for k, expression in enumerate(samples, len(inputs))]
    source = "\n    ".join(lines) + "\n"
    path, scope = f"<table {hash(source)}>", _scope(scalar) | {"TYPES": types, "__name__": __name__}
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    exec(compile(source, path, "exec"), scope)
    tr.launch(tr.kernel(scope["table"]), len(arrays[0]), [*arrays, *outputs])
    return {expression: output.numpy() for expression, output in zip(samples, outputs, strict=True)}


def check(scalar, inputs, expected, ulps=0):
    """An error is measured against the largest component of its row, or 1 if that is more.

    Half floats are computed as float32, so they get at most one rounding error.
    """
    for expression, got in evaluate(scalar, inputs, expected).items():
        want = np.asarray(expected[expression])
        if scalar in INTEGERS or not ulps:
            np.testing.assert_array_equal(got.astype(want.dtype), want, expression)
            continue
        size = np.abs(want).max(axis=tuple(range(1, want.ndim)), keepdims=True, initial=1)
        tolerance = ulps * epsilon(scalar) if got.itemsize > 2 else epsilon(scalar) / 2 + ulps * epsilon(tr.float32)
        np.testing.assert_allclose((got.astype(np.float64) - want) / size, 0, 0, tolerance, err_msg=expression)


def check_same_everywhere(scalar, inputs, samples):
    """A kernel at full SIMD width, one at width 1, and plain Python give the same numbers."""
    results = evaluate(scalar, inputs, samples)
    tr.config.simd_width = 1
    for expression, got in evaluate(scalar, inputs, samples).items():
        np.testing.assert_array_equal(got, results[expression], expression)
    for row in (0, -1):
        values = {name: _type_of(rows, scalar)(rows[row].tolist()) for name, rows in inputs.items()}
        for expression, want in results.items():
            got = eval(expression, _scope(scalar) | values)
            np.testing.assert_array_equal(getattr(got, "value", got), want[row], expression)
