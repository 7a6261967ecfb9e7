"""A conformance suite for plugins. It needs pytest, so `import treadle` does not load it."""

import pytest

pytest.register_assert_rewrite("treadle.testing.conformance")  # so that a failure shows its values

from treadle.testing.conformance import PluginConformance  # noqa: E402

__all__ = ["PluginConformance"]
