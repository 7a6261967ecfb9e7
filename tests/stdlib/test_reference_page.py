import runpy
from pathlib import Path

import treadle as wp

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "write_reference.py"))


def test_the_page_is_current():
    assert SCRIPT["PAGE"].read_text("utf-8") == SCRIPT["page"](), "run `python scripts/write_reference.py`"


def test_every_exported_built_in_is_listed_with_a_docstring():
    listed = {name: builtin for module in SCRIPT["exported"]().values() for name, builtin in module.items()}
    assert {name for name, value in vars(wp).items() if isinstance(value, wp.Function)} <= listed.keys()
    assert [name for name, builtin in listed.items() if not builtin.__doc__] == []


def test_signatures_are_what_callers_pass():
    signature = SCRIPT["signature"]
    assert signature("tid", wp.tid) == "tid() -> Any"
    assert signature("rand_init", wp.rand_init) == "rand_init(seed: int, offset: int | None = None) -> uint32"
