import subprocess
import sys

import cuda_double
import pytest


@pytest.mark.skipif(not cuda_double.COMPILER, reason="needs a C++ compiler")
def test_cuda_tests_pass_on_the_double(pytestconfig):
    """A process keeps its driver for good, and this one must see the machine as it is, so another runs these."""
    command = [sys.executable, "-m", "pytest", "--cuda-double", "-q", "--tb=short"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    if result.returncode:
        pytest.fail(f"`pytest --cuda-double` failed:\n{result.stdout}{result.stderr}", pytrace=False)
