"""Modules, their options, and the settings that change how kernels compile."""

import sys

import numpy as np
import pytest
from language_checks import defined, output_of, run_body

import treadle as wp

FILL = "@wp.kernel\ndef fill(out: wp.array[int]):\n    out[0] = STEP\n"


def test_a_kernel_belongs_to_its_python_module_unless_told_otherwise():
    def fill(out: wp.array[int]):
        out[0] = 1

    assert wp.kernel(fill).module is wp.get_module(__name__)
    assert wp.kernel(module="named")(fill).module is wp.get_module("named")
    assert wp.kernel(module="unique")(fill).module is not wp.kernel(module="unique")(fill).module
    assert wp.kernel(name="other")(fill).key == "other"


@pytest.mark.parametrize(
    "load",
    [
        "wp.load_module()",
        "wp.load_module(__name__, device='cpu')",
        "wp.load_module(fill.module, device=['cpu'])",
        "wp.force_load(modules=[fill.module])",
    ],
)
def test_loading_compiles_and_freezes_globals(load):
    names = defined(f"{FILL}{load}\nSTEP = 2", STEP=1)
    assert output_of(names["fill"], 1) == [1]


def test_loading_reaches_submodules_only_if_asked():
    parent, child, stranger = (defined(FILL, __name__=name, STEP=1) for name in ("pack", "pack.part", "package"))
    wp.load_module("pack")
    parent["STEP"] = child["STEP"] = 2
    wp.load_module("pack", recursive=True)
    child["STEP"] = stranger["STEP"] = 3
    assert [output_of(names["fill"], 1) for names in (parent, child, stranger)] == [[1], [2], [3]]


def test_loading_compiles_every_kernel_of_one_name_and_declared_overloads():
    source = """
        def make():
            @wp.kernel
            def fill(out: wp.array[wp.Int]):
                out[0] = STEP
            return wp.overload(fill, [wp.array[int]]), fill
        first, second = make(), make()
        wp.load_module()
        STEP = 2
    """
    names = defined(source, STEP=1)
    assert [output_of(names[key][0], 1) for key in ("first", "second")] == [[1], [1]]


def test_loading_reports_mistakes():
    with pytest.raises(wp.CompileError, match="`STEP` is not defined"):
        defined(f"{FILL}wp.load_module()")
    with pytest.raises((ValueError, RuntimeError), match="nowhere"):
        wp.force_load("nowhere", modules=[])


def test_options_belong_to_the_callers_module():
    names = defined("wp.set_module_options({'enable_backward': False})\noptions = wp.get_module_options()")
    assert names["options"]["enable_backward"] is False
    assert wp.get_module_options(names["__name__"]) == names["options"]
    assert wp.get_module_options(sys.modules[__name__])["enable_backward"] is True
    for options, message in ({"max_unrol": 1}, "no module option `max_unrol`"), ({"max_unroll": -1}, "non-negative"):
        with pytest.raises(ValueError, match=message):
            wp.set_module_options(options)


@pytest.mark.parametrize(
    ("setting", "decorator"),
    [
        ("wp.set_module_options({'max_unroll': 2})", "wp.kernel"),
        ("wp.config.max_unroll = 2", "wp.kernel"),
        ("", "wp.kernel(module_options={'max_unroll': 2})"),
    ],
)
def test_max_unroll(setting, decorator):
    source = "{}\n@{}\ndef count(out: wp.array[int]):\n    for k in range(3):\n        out[k] = k"
    unrolled = defined(source.format("", "wp.kernel"))["count"]
    looped = defined(source.format(setting, decorator))["count"]
    assert (wp.dump(unrolled).count(" for "), wp.dump(looped).count(" for ")) == (0, 1)
    assert output_of(unrolled, 3) == output_of(looped, 3) == [0, 1, 2]


def test_verify_fp_names_the_line_that_made_a_nan_or_an_infinity(every_width):
    @wp.kernel
    def roots(x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        root = wp.sqrt(x[i])
        out[i] = 1.0 / root

    def launch(bad):
        return output_of(roots, 11, np.float32([4] * 9 + [bad, 4]), dim=11)

    assert np.isnan(launch(-1)[9])
    wp.config.verify_fp = True
    assert launch(4) == [0.5] * 11
    with pytest.raises(FloatingPointError, match=r"(?s)thread 9.*root = wp\.sqrt"):
        launch(-1)
    with pytest.raises(FloatingPointError, match=r"(?s)thread 9.*1\.0 / root"):
        launch(0)


def test_verify_fp_ignores_what_built_ins_do_inside():
    wp.config.verify_fp = True
    body = (
        "out[0] = wp.normalize(wp.vec2(x[0] - 1.5))[0] + wp.tanh(x[2] * 100.0)\nif n[0] > 0:\n    out[1] = x[0] / 0.0"
    )
    assert run_body(body)[:2] == [1, 0]


def test_settings_that_warp_programs_make_are_accepted():
    wp.config.quiet, wp.config.mode, wp.config.log_level, wp.config.enable_backward = True, "debug", wp.LOG_ERROR, False
    wp.config.verify_autograd_array_access, wp.config.load_module_max_workers = True, 4
    assert run_body("out[0] = 1.0")[0] == 1
    with pytest.raises(ValueError, match="'release' or 'debug'"):
        wp.config.mode = "fast"
    with pytest.raises(AttributeError, match="did you mean `verbose`"):
        wp.config.verbos = True
