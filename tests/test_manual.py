"""The manual's code blocks and the quickstart run as written, away from the checkout."""

import re
import runpy
from pathlib import Path

import pytest
from programs import run_python

ROOT = Path(__file__).parent.parent
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]
PAGES.remove(ROOT / "docs/testing.md")  # Its block is a test, not a program.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)))
    assert runpy.run_path(str(script)).keys() & {"tr", "wp", "treadle"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./]+\.\w+|(?=#))(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {name}#{anchor}")
    assert not broken


def test_quickstart_runs_on_every_framework(tmp_path):
    lines = run_python(ROOT / "examples/quickstart.py", cwd=tmp_path).stdout.splitlines()
    assert [line.split()[0] for line in lines if "matches" in line] == ["numpy", "torch", "jax", "paddle"]
