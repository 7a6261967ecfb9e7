"""Recorded launches."""

import ctypes
from typing import Any

import numpy as np
import pytest

import treadle as wp


@wp.kernel
def line(start: int, step: wp.vec2i, out: wp.array(dtype=int)):
    i = wp.tid()
    out[i] = start + step[0] * i + step[1]


@pytest.fixture
def out():
    return np.zeros(3, np.int32)


@pytest.fixture
def command(out):
    return wp.launch(line, 3, [10, wp.vec2i(1, 0)], [out], record_cmd=True)


def replayed(command, out):
    out[:] = 0
    command.launch()
    return out.tolist()


def test_recording_runs_nothing_and_copies_values(out):
    step = wp.vec2i(1, 0)
    command = wp.launch(line, 3, [10, step, out], record_cmd=True)
    step[0] = 5
    assert isinstance(command, wp.Launch) and command.kernel is line and not out.any()
    assert replayed(command, out) == replayed(command, out) == [10, 11, 12]
    wp.config.simd_width = 1
    assert replayed(command, out) == [10, 11, 12]


def test_setters(command, out):
    command.set_dim(2)
    assert replayed(command, out) == [10, 11, 0]
    command.set_param_by_name("start", 20)
    assert replayed(command, out) == [20, 21, 0]
    command.set_param_at_index(1, (2, 100))
    assert replayed(command, out) == [120, 122, 0]
    command.set_params([1])
    assert replayed(command, out) == [101, 103, 0]
    other = wp.zeros(4, dtype=int)
    command.set_params([0, wp.vec2i(1, 1), other[::2]])
    assert replayed(command, out) == [0, 0, 0] and other.numpy().tolist() == [1, 0, 2, 0]


def test_ctype_setters(command, out):
    command.set_param_by_name_from_ctype("start", ctypes.c_int32(7))
    command.set_param_at_index_from_ctype(1, (ctypes.c_int32 * 2)(2, 1))
    assert replayed(command, out) == [8, 10, 12]
    other = wp.zeros(3, dtype=int)
    command.set_params_from_ctypes([1, wp.vec2i(1, 0), other.__ctype__()])
    command.launch()
    assert other.numpy().tolist() == [1, 2, 3]


def test_made_directly(out):
    command = wp.Launch(line, "cpu")
    command.launch()
    command.set_dim((3,))
    command.set_param_by_name("out", out)
    command.set_param_by_name("step", wp.vec2i(4, 0))
    assert replayed(command, out) == [0, 4, 8]


def test_generic_kernel_is_fixed_when_recorded():
    @wp.kernel
    def double(x: wp.array(dtype=Any)):
        x[wp.tid()] *= 2

    x = np.ones(2)
    command = wp.launch(double, 2, [x], record_cmd=True)
    command.launch()
    assert x.tolist() == [2, 2]
    with pytest.raises(TypeError, match=r"argument `x`.*float64"):
        command.set_params([np.ones(2, np.int32)])
    with pytest.raises(TypeError, match="not generic"):
        wp.Launch(double)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "text"),
    [
        ("set_dim", [-1], ValueError, "must not be negative"),
        ("set_param_by_name", ["begin", 1], ValueError, "no parameter `begin`; it has start, step, out"),
        ("set_param_by_name", ["start", 2**31], OverflowError, "argument `start` of kernel `line`"),
        ("set_param_by_name", ["start", 1, True], ValueError, "without adjoint=True"),
        ("set_param_at_index", [3, 1], IndexError, "none has index 3"),
        ("set_params", [[1, "step"]], TypeError, "argument `step`"),
        ("set_params", [[1, 2, None, 4]], TypeError, "has 3 parameters, but got 4"),
        ("set_param_at_index_from_ctype", [1, (ctypes.c_int32 * 3)()], TypeError, "has 8 bytes, but .* has 12"),
        ("set_param_at_index_from_ctype", [2, ctypes.c_void_p(64)], TypeError, "argument `out`"),
        ("launch", [object()], TypeError, "treadle.Stream"),
    ],
)
def test_refusal_changes_nothing(command, out, method, arguments, error, text):
    with pytest.raises(error, match=text):
        getattr(command, method)(*arguments)
    assert replayed(command, out) == [10, 11, 12]
