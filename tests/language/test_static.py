import numpy as np
import pytest
from language_checks import output_of, refusal, run_body

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")


def test_static_runs_any_python():
    body = """
        out[0] = wp.static(float(np.linalg.norm(TABLE)))
        out[1] = wp.static(wp.vec2(1.0, 2.0) * 3.0)[1]
        out[2] = wp.static(sum(k * k for k in range(4)))
        out[3] = wp.static({"a": wp.sqrt}["a"])(x[2])
    """
    assert run_body(body, np=np, TABLE=np.array([3.0, 4.0])) == [5, 6, 14, 2]


def test_only_the_side_that_is_taken_is_compiled():
    body = """
        if wp.static(MODE == "a"):
            out[0] = undefined_name
        elif wp.static(MODE.startswith("b")):
            out[0] = 2.0
        else:
            out[0] = wp.static(1 / 0)
    """
    assert run_body(body, MODE="bc")[0] == 2


def test_a_loop_whose_variable_static_uses_is_unrolled(every_width):
    @wp.func
    def increment(v: int):
        return v + 1

    @wp.func
    def double(v: int):
        return v * 2

    steps = [increment, double] * 10

    @wp.kernel
    def chain(out: wp.array[int]):
        v = wp.tid()
        for k in range(wp.static(len(steps))):
            if v > 1000:
                break
            v = wp.static(steps[k])(v)
        out[wp.tid()] = v

    def expected(v):
        for step in steps:
            v = v if v > 1000 else step.func(v)
        return v

    assert output_of(chain, 11, dim=11) == [expected(v) for v in range(11)]


def test_static_sees_names_as_they_were_at_the_definition():
    kernels = []
    for k in range(3):

        @wp.kernel
        def fill(out: wp.array[int]):
            out[0], out[1] = wp.static(k), k  # noqa: B023

        kernels.append(fill)
    assert [output_of(kernel, 2) for kernel in kernels] == [[0, 2], [1, 2], [2, 2]]


def test_static_knows_the_types_of_variables():
    body = """
        v, size = wp.vec3(x[0]), 2
        out[0] = float(wp.static(len(v) * size))
        if wp.static(wp.types.type_is_vector(type(v)) and x.dtype == wp.float32 and x.ndim == 1):
            out[1] = 1.0
    """
    assert run_body(body)[:2] == [6, 1]


def test_static_refuses_run_time_values():
    assert "`y` is not" in refusal("y = x[0]\nz = wp.static(y + 1.0)")
    assert "`v` is not" in refusal("v = wp.vector(1.0, length=20)\nv[n[0]] = 2.0\nz = wp.static(v[0])")
    assert "static() failed with KeyError: 'b'" in refusal("z = wp.static({}['b'])")
    assert "is an array, so it cannot be captured" in refusal("z = wp.static(wp.zeros(2))")
