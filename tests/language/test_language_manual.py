from pathlib import Path

from treadle.frontend import limits

MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")


def test_the_limits_are_the_compilers():
    for limit in limits.MAX_NESTING, limits.MAX_CALL_DEPTH, limits.MAX_OPS, limits.MAX_STATEMENTS:
        assert f"| {limit:,} |" in MANUAL
    assert f"| {limits.MAX_LOCAL_BYTES // 1024} KiB |" in MANUAL
