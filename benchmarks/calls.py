"""The cost of a launch and of each converter, on arrays of eight numbers, for the frameworks that are installed."""

import importlib
import importlib.util
from functools import partial

import numpy as np
from dialect import CASES, wp

SIZE = 8
FRAMEWORKS = {"torch": "torch", "jax": "jax.numpy", "paddle": "paddle"}  # and the module that has `zeros`


@wp.kernel
def saxpy(a: float, x: wp.array[float], y: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = a * x[i] + y[i]


def own():
    return wp.zeros(SIZE)


def tensor(framework):
    return importlib.import_module(FRAMEWORKS[framework]).zeros([SIZE])


def launch(make):
    x, y, out = make(), make(), make()
    return lambda: wp.launch(saxpy, dim=SIZE, inputs=[2.0, x, y, out], device="cpu"), list


def conversion(name, make):
    return partial(getattr(wp, name), make()), list


INSTALLED = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
CASES["launch"] = partial(launch, own)
if "torch" in INSTALLED:
    CASES["launch_torch"] = partial(launch, partial(tensor, "torch"))
CASES["from_dlpack"] = partial(conversion, "from_dlpack", partial(np.zeros, SIZE, np.float32))
for framework in INSTALLED:
    CASES[f"from_{framework}"] = partial(conversion, f"from_{framework}", partial(tensor, framework))
    CASES[f"to_{framework}"] = partial(conversion, f"to_{framework}", own)
