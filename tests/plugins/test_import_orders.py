"""The frameworks and llvmlite each bring their own native libraries, LLVM among them, into one process."""

import importlib.util

import pytest
from programs import run_python

SCRIPT = """
import {order}

@treadle.kernel
def add(x: treadle.array[float], y: treadle.array[float], out: treadle.array[float]):
    out[treadle.tid()] = x[treadle.tid()] + y[treadle.tid()]

treadle.config.cache_kernels = False
out = paddle.zeros([2]).cpu()
x = jax.jit(lambda x: x + 1)(jax.numpy.ones(2, device=jax.devices("cpu")[0]))
treadle.launch(add, 2, [x, torch.ones(2), out])
print((out * 2).tolist())
"""


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["torch", "jax", "paddle"])), reason="needs every framework")
@pytest.mark.parametrize(
    "order", ["llvmlite.binding, treadle, torch, jax, paddle", "paddle, jax, torch, treadle, llvmlite.binding"]
)
def test_the_order_of_imports_does_not_matter(order, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(order=order))
    assert run_python(script).stdout == "[6.0, 6.0]\n"
