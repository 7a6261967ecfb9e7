import pytest

from treadle import config

pytest.register_assert_rewrite("language_checks")


@pytest.fixture(params=[1, None], ids=["one-lane", "simd"])
def every_width(request):
    config.simd_width = request.param
