"""Things that Warp programs do, though Python or a first reading of Warp's manual might not allow them."""

import enum
import types

import numpy as np
import pytest
from language_checks import output_of, refusal, run_body

import treadle as wp


def test_a_variable_hides_no_function():
    before = "@wp.func\ndef double(a: float): return 2.0 * a"
    body = """
        double = double(x[0])
        max = max(double, x[2])
        range = 2
        for k in range(range):
            out[k] = double(max)
    """
    assert run_body(body, before) == [8, 8, 0, 0]


def test_a_global_is_the_first_value_of_a_variable_with_its_name():
    body = """
        for k in range(n[3]):
            step *= 2.0
        if n[0] > 0:
            up = up * 2.0
        out[0], out[1] = step, up.y
    """
    assert run_body(body, step=0.5, up=wp.vec3(0, 1, 0))[:2] == [4, 1]
    assert "`data` is used before it is assigned" in refusal("data = data[0]", data=wp.zeros(1))


def test_numpy_functions_and_module_casts_mean_built_ins():
    body = """
        out[0] = np.sqrt(x[2]) + np.abs(x[1])
        out[1] = np.dot(wp.vec2(x[0], 1.0), wp.vec2(2.0, 3.0))
        out[2] = wp.float(wp.int(x[1]))
    """
    assert run_body(body, np=np)[:3] == [4.5, 6, -2]


def test_attributes_of_outer_arrays_enums_and_struct_classes(capsys):
    class Axis(enum.Enum):
        UP = wp.vec2(0, 3)

    @wp.struct
    class Cell:
        mass: float
        CORNERS = 8

    holder = types.SimpleNamespace(data=wp.zeros(1, dtype=wp.uint8))
    body = """
        print(Axis.UP.name)
        out[0] = Axis.UP.value.y
        out[1] = float(holder.data.dtype(n[1] - 2))
        out[2] = float(Cell().CORNERS)
    """
    assert run_body(body, Axis=Axis, Cell=Cell, holder=holder)[:3] == [3, 255, 8]
    assert capsys.readouterr().out == "UP\n"


def test_a_slice_of_an_array_unpacks():
    @wp.kernel
    def gather(x: wp.array[float], grid: wp.array2d[float], out: wp.array[wp.vec3]):
        i = wp.tid()
        out[i] = wp.vec3(*x[3 * i : 3 * i + 3]) + wp.vec3(*x[1:6:2]) + wp.vec3(*grid[i, :3])

    x, grid = np.arange(6, dtype=np.float32), np.arange(8, dtype=np.float32).reshape(2, 4) * 10
    assert output_of(gather, 2, x, grid, dim=2) == (x.reshape(2, 3) + x[1::2] + grid[:, :3]).tolist()
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        output_of(gather, 3, x, np.zeros((3, 4), np.float32), dim=3)
    assert "needs an end" in refusal("y = wp.vec3(*x[:])")


def test_cast_keeps_the_bytes_of_composites_and_structs():
    @wp.struct
    class Packed:
        flag: bool
        half: wp.float16
        count: int

    @wp.kernel
    def recast(word: wp.uint64, out: wp.array[wp.uint64]):
        packed = wp.cast(word, Packed)
        out[0] = wp.uint64(packed.count)
        out[1] = wp.cast(packed, wp.uint64)
        out[2] = wp.uint64(wp.cast(wp.cast(word, wp.vec2), wp.vec4us)[3])
        out[3] = wp.cast(wp.cast(word, wp.vec4s), wp.uint64)

    word = 0x12345678_C001_FF01
    assert output_of(recast, 4, word) == [0x12345678, word & ~0xFF00, 0x1234, word]
    assert "without arrays" in refusal("y = wp.cast(x, wp.uint64)")


def test_a_cast_that_moves_no_bits_keeps_the_gradient():
    @wp.kernel
    def last(q: wp.array[wp.quat], out: wp.array[float]):
        out[0] = 2.0 * wp.cast(q[0], wp.vec4).w

    q, out = wp.ones(1, dtype=wp.quat, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(last, 1, [q, out])
    tape.backward(out)
    assert q.grad.numpy().tolist() == [[0, 0, 0, 2]]


def test_the_other_spellings_of_arguments():
    body = """
        v = wp.vec3(x[0], 0.0, 0.0)
        out[0] = wp.transform_point(mat=wp.mat44(1.0), point=v).x + wp.transform_vector(mat=wp.mat44(1.0), vec=v).x
        out[1] = wp.where(arr=x, value_if_true=1.0, value_if_false=2.0)
        q = wp.quaternion(wp.quaternion(v, 2.0, float), wp.float64)
        out[2] = float(q.w * wp.float64(2)) + wp.transformation(v, wp.quaternion(float), float).p.x
        out[3] = wp.array(x.ptr, 3, float)[2]
    """
    assert run_body(body) == [4, 1, 5.5, 4]


def test_static_knows_the_lengths_of_rows_and_elements():
    body = """
        m = wp.matrix(x[0], shape=(2, 3))
        rows = wp.zeros(2, dtype=wp.vec4)
        out[0] = float(wp.static(len(m[0]) + 10 * len(rows[n[1]]) + 100 * m.shape[0]))
    """
    assert run_body(body)[0] == 243
    assert "known at compile time" in refusal("y = wp.static(x[0])")


def test_an_assertion_may_have_an_f_string():
    with pytest.raises(AssertionError, match="negative: "):
        run_body("assert x[1] > 0.0, f'negative: {x[1]}'")


def test_warps_names_for_compile_errors_catch_them():
    names = [name for name in dir(wp) if name.startswith("WarpCodegen")]
    assert len(names) == 6
    for name in names:
        with pytest.raises(getattr(wp, name)):
            run_body("y = x[0] + n[0]")


def test_a_kernel_declares_and_finds_its_overloads():
    @wp.kernel
    def fill(value: wp.Float, out: wp.array[wp.Float]):
        out[0] = value

    double = [wp.float64, wp.array[wp.float64]]
    assert fill.get_overload(double) is None
    assert fill.add_overload(double) is fill.get_overload(double) is wp.overload(fill, double)
