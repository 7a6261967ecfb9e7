"""Helpers shared by the tests of the kernel language."""

import itertools
import linecache
import textwrap

import ml_dtypes
import numpy as np
import pytest

import treadle as wp

INTEGERS = [wp.int8, wp.int16, wp.int32, wp.int64, wp.uint8, wp.uint16, wp.uint32, wp.uint64]
FLOATS = [wp.float16, wp.bfloat16, wp.float32, wp.float64]
NUMBERS = INTEGERS + FLOATS

_serial = itertools.count()


def numpy_type(dtype):
    return np.dtype(ml_dtypes.bfloat16 if dtype is wp.bfloat16 else dtype.__name__)


def name_of(dtype):
    return dtype.__name__


def output_of(kernel, shape, *args, dim=1):
    """Launch with a new array of zeros as the last argument, and give its contents."""
    out = wp.zeros(shape, dtype=kernel.parameters[-1].type.dtype)
    wp.launch(kernel, dim, [*args, out])
    return out.numpy().tolist()


def assert_runs_as_python(function, values=range(-3, 20)):
    """`function` takes an int and gives an int. Python is the oracle, so it must not divide a negative number."""
    compiled = wp.func(function)

    @wp.kernel
    def apply(x: wp.array[int], out: wp.array[int]):
        out[wp.tid()] = compiled(x[wp.tid()])

    assert output_of(apply, len(values), np.array(values, np.int32), dim=len(values)) == [function(n) for n in values]


def defined(source, **names):
    """Run `source` as a notebook runs a cell, and give its globals."""
    source, file = textwrap.dedent(source), f"<cell {next(_serial)}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = {"wp": wp, "__name__": file, **names}
    exec(compile(source, file, "exec"), names)
    return names


def run_body(body, before="", **names):
    """Run statements in one thread, and give `out`. They also see `x` (1.5, -2.5, 4.0) and `n` (0 to 7)."""
    header = "@wp.kernel\ndef body(x: wp.array[float], n: wp.array[int], out: wp.array[float]):\n"
    source = textwrap.dedent(before) + "\n" + header + textwrap.indent(textwrap.dedent(body), "    ")
    kernel = defined(source, **names)["body"]
    return output_of(kernel, 4, np.array([1.5, -2.5, 4.0], np.float32), np.arange(8, dtype=np.int32))


def refusal(body, before="", **names):
    with pytest.raises(wp.CompileError) as caught:
        run_body(body, before, **names)
    return str(caught.value)
