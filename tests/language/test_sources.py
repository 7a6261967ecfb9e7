"""Kernels work wherever Python keeps their source."""

import runpy
import textwrap

import pytest
from language_checks import defined, output_of
from programs import run_python

import treadle as wp

SCRIPT = """
import treadle as wp

STEP = {step}

@wp.func
def scaled(i: int):
    return i * STEP

@wp.kernel
def fill(out: wp.array[int]):
    out[wp.tid()] = scaled(wp.tid())

out = wp.zeros(3, dtype=int)
wp.launch(fill, 3, [out])
print(out.numpy().tolist())
"""


def test_python_dash_c_works_and_prints_nothing_else():
    done = run_python("-c", SCRIPT.format(step=2))
    assert (done.stdout, done.stderr) == ("[0, 2, 4]\n", "")


def test_a_second_run_sees_a_changed_global(tmp_path):
    script, cache = tmp_path / "edited.py", tmp_path / "cache"
    for step in 4, 7:
        script.write_text(SCRIPT.format(step=step))
        done = run_python(script, TREADLE_CACHE_DIR=cache)
        assert done.stdout == f"{[0, step, 2 * step]}\n", done.stderr
        assert any(cache.iterdir())


def test_a_notebook_cell(capsys):
    defined(SCRIPT.format(step=3))
    assert capsys.readouterr().out == "[0, 3, 6]\n"


def test_exec_says_what_to_do_and_that_works():
    source = "def fill(out: wp.array[int]):\n    out[0] = 5\n"
    names = {"wp": wp}
    exec(source, names)
    with pytest.raises(wp.CompileError, match=r"Python kept no source for `fill`.*Kernel\(source=\.\.\.\)"):
        wp.kernel(names["fill"])
    assert output_of(wp.Kernel(names["fill"], source=source), 1) == [5]


def test_editing_the_file_after_the_definition_changes_nothing(tmp_path):
    path = tmp_path / "kernels.py"
    template = "import treadle as wp\n@wp.kernel\ndef fill(out: wp.array[int]):\n    out[0] = {}\n"
    kernels = []
    for value in 1, 22:
        path.write_text(template.format(value))
        names = {}
        exec(compile(path.read_text(), path, "exec"), names)
        kernels.append(names["fill"])
    path.unlink()
    assert [output_of(kernel, 1) for kernel in kernels] == [[1], [22]]


def test_postponed_annotations(tmp_path, capsys):
    path = tmp_path / "postponed.py"
    source = """
        from __future__ import annotations
        from typing import Any
        import treadle as wp

        def make(scalar):
            pair = wp.types.vector(2, scalar)

            @wp.struct
            class Box:
                v: pair

            @wp.func
            def second(box: Box) -> scalar:
                return box.v[1]

            class Kernels:
                @wp.kernel
                def read(box: Box, scale: Any, out: wp.array(dtype=scalar)):
                    out[0] = second(box) * scale

            return Kernels.read, Box(pair(1, 2))

        @wp.kernel
        def generic(x: Any):
            pass

        @wp.overload
        def generic(x: wp.vec2): ...

        def run(scalar):
            kernel, box = make(scalar)
            out = wp.zeros(1, dtype=scalar)
            wp.launch(kernel, 1, [box, scalar(3), out])
            return out.numpy()[0]

        print(run(wp.float64), run(wp.uint8), len(generic.overloads))
    """
    path.write_text(textwrap.dedent(source))
    runpy.run_path(str(path))
    assert capsys.readouterr().out == "6.0 6 1\n"


def test_an_annotation_that_cannot_be_found_is_named():
    with pytest.raises(NameError, match="in an annotation of `lost`: name 'Missing'"):

        @wp.kernel
        def lost(x: "Missing"):  # noqa: F821
            pass


def test_kernels_and_overloads_in_classes():
    class Solver:
        damping = 0.5

        @staticmethod
        @wp.func
        def damped(v: float):
            return v * Solver.damping

        @staticmethod
        @wp.func
        def damped(v: int):  # noqa: F811
            return -1.0

        @wp.kernel
        def step(out: wp.array[float]):
            out[0], out[1] = Solver.damped(3.0), Solver.damped(3)

    assert output_of(Solver().step, 2) == [1.5, -1]


def test_a_kernel_that_a_method_makes_sees_self():
    class Model:
        def __init__(self, gain):
            self.gain = gain

            @wp.kernel
            def fill(out: wp.array[int]):
                out[0] = self.gain

            self.fill = fill

    assert [output_of(Model(gain).fill, 1) for gain in (2, 3)] == [[2], [3]]


def test_odd_layouts_and_names():
    names = defined(
        "if True:\n"
        "\t@wp.kernel(\n\t)\n"
        "\tdef größe(\n\t\tπ: float,  # def other():\n out: wp.array[float]):\n"
        '\t\t"""A docstring\nat the margin."""\n'
        "# a comment at the margin\n"
        "\t\tout[0] = (π +\n1.0); out[1] = \\\n2.0\n"
        "@wp.kernel\ndef one_line(out: wp.array[int]): out[0] = 1"
    )
    assert output_of(names["größe"], 2, 3.0) == [4, 2]
    assert output_of(names["one_line"], 1) == [1]


def test_built_ins_and_types_need_no_prefix():
    source = "@wp.kernel\ndef bare(out: wp.array[float]):\n    out[tid()] = dot(vec2(1.0), vec2(sqrt(float32(4))))"
    assert output_of(defined(source)["bare"], 1) == [4]
