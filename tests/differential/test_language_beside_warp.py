"""One program, which uses most of the language, gives the same results on Warp and on Treadle."""

import importlib.util
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle

warp = pytest.importorskip("warp")


def results_on(library):
    name = f"language_programs_on_{library.__name__}"
    spec = importlib.util.spec_from_file_location(name, Path(__file__).with_name("language_programs.py"))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    module.wp = library
    spec.loader.exec_module(module)
    library.set_module_options({"enable_backward": False, "fuse_fp": False}, module)
    return module.results()


@pytest.fixture(scope="module")
def expected():
    return results_on(warp)


@pytest.mark.parametrize("width", [1, None])
def test_the_program_gives_warps_results(expected, width):
    treadle.config.simd_width = width
    results = results_on(treadle)
    assert results.keys() == expected.keys()
    for name, values in results.items():
        if name in ("composites", "functions", "structs"):  # whose sums of floats may be ordered differently
            assert_allclose(values, expected[name], rtol=1e-5, atol=1e-5, err_msg=name)
        else:
            assert_array_equal(values, expected[name], err_msg=name)
