"""The cost of a launch, a graph and each converter, on arrays of eight numbers, for the installed frameworks."""

import importlib
import importlib.util
from functools import partial

import numpy as np
from dialect import CASES, wp

SIZE, REPLAYED = 8, 1000
FRAMEWORKS = {"torch": "torch", "jax": "jax.numpy", "paddle": "paddle"}  # and the module that has `zeros`


@wp.kernel
def saxpy(a: float, x: wp.array[float], y: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = a * x[i] + y[i]


@wp.struct
class Operands:
    x: wp.array[float]
    y: wp.array[float]
    out: wp.array[float]


@wp.kernel
def add_fields(first: Operands, second: Operands):
    i = wp.tid()
    first.out[i] = second.x[i] + second.y[i]


def own():
    return wp.zeros(SIZE)


def tensor(framework):
    return importlib.import_module(FRAMEWORKS[framework]).zeros([SIZE])


def launch(make):
    x, y, out = make(), make(), make()
    return lambda: wp.launch(saxpy, dim=SIZE, inputs=[2.0, x, y, out], device="cpu"), list


def launch_structs():
    pair = Operands(), Operands()
    for each in pair:
        each.x, each.y, each.out = own(), own(), own()
    return lambda: wp.launch(add_fields, dim=SIZE, inputs=pair, device="cpu"), list


def replay():
    run, read = launch(own)
    run()
    with wp.ScopedCapture(device="cpu") as capture:
        for _ in range(REPLAYED):
            run()
    return partial(wp.capture_launch, capture.graph), read


def conversion(name, make):
    return partial(getattr(wp, name), make()), list


INSTALLED = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
CASES["launch"] = partial(launch, own)
CASES["launch_structs"] = launch_structs
CASES[f"replay_{REPLAYED}_launches"] = replay
if "torch" in INSTALLED:
    CASES["launch_torch"] = partial(launch, partial(tensor, "torch"))
CASES["from_dlpack"] = partial(conversion, "from_dlpack", partial(np.zeros, SIZE, np.float32))
for framework in INSTALLED:
    CASES[f"from_{framework}"] = partial(conversion, f"from_{framework}", partial(tensor, framework))
    CASES[f"to_{framework}"] = partial(conversion, f"to_{framework}", own)
