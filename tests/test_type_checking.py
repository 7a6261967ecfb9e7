"""Type checkers accept a correct program, and see the real signatures of built-ins and of users' functions."""

import re
import runpy
import shutil
from pathlib import Path

from programs import run_python

PROGRAM = Path(__file__).with_name("typed_program.py")

MISTAKES = {
    "wp.sin(1.0, 2.0)": "Too many arguments",
    "wp.cross(wp.vec3())": 'Missing positional argument "b"',
    "wp.rand_init(1, ofset=2)": 'Unexpected keyword argument "ofset"',
    "wp.atomic_add()": '"arr", "i"',
    "wp.quat_inverse(wp.vec3())": 'incompatible type "vec3f"; expected "Quaternion"',
    "falloff(wp.vec3())": 'Missing positional argument "radius"',
    "Cloud().mass": 'has no attribute "mass"',
    "wp.randf(wp.rand_init(1)).x": '"float" has no attribute "x"',
}


def test_the_program_runs():
    runpy.run_path(str(PROGRAM))["main"]()


def test_mypy_reports_the_mistakes_and_nothing_else(tmp_path):
    header = ["import treadle as wp", "from typed_program import Cloud, falloff"]
    (tmp_path / "mistakes.py").write_text("\n".join([*header, *MISTAKES]))
    shutil.copy(PROGRAM, tmp_path)
    done = run_python(
        "-m", "mypy", "--check-untyped-defs", "typed_program.py", "mistakes.py", check=False, cwd=tmp_path
    )
    errors = re.findall(r"^(.+?):(\d+): error: (.*)", done.stdout, re.MULTILINE)
    assert len(errors) == len(MISTAKES), done.stdout + done.stderr
    for line, (error, expected) in enumerate(zip(errors, MISTAKES.values(), strict=True), len(header) + 1):
        assert error[:2] == ("mistakes.py", str(line)) and expected in error[2]
