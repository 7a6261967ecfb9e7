"""The library that KERNEL_LIB names, which speaks Warp's dialect, and the registry of work that is written for it."""

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import inputs

wp = importlib.import_module(os.environ.get("KERNEL_LIB", "treadle"))

WORKLOADS = {}
CASES = {}  # as in the modules of the other peers: each gives what to run, and how to read the result


class Launch(NamedTuple):
    """What a workload gives."""

    kernel: Any
    dim: Any
    arguments: list[Any]  # The last is the output.
    prepare: Callable[[], object] = lambda: None  # part of each run

    def run(self):
        self.prepare()
        wp.launch(self.kernel, self.dim, self.arguments)


def workload(gradient_of=()):
    """With the names of some parameters, there is also a case NAME_grad that differentiates by them."""

    def register(make):
        WORKLOADS[make.__name__] = make
        CASES[make.__name__] = functools.partial(_forward, make)
        if gradient_of:
            CASES[f"{make.__name__}_grad"] = functools.partial(_forward_and_backward, make, gradient_of)
        return make

    return register


def noise(*shape, scale=1.0, dtype=float):
    return wp.array(inputs.noise(*shape, scale=scale), dtype=dtype)


def _forward(make):
    launch = make()
    return launch.run, lambda: [launch.arguments[-1].numpy()]


def _forward_and_backward(make, names):
    launch = make()
    named = dict(zip(inspect.signature(launch.kernel.func).parameters, launch.arguments, strict=True))
    sources, out = [named[name] for name in names], launch.arguments[-1]
    seed = wp.array(inputs.seed_for(*out.numpy().shape), dtype=out.dtype)
    for array in (*sources, out):
        array.requires_grad = True

    def run():
        for array in sources:
            array.grad.zero_()
        with wp.Tape() as tape:
            launch.run()
        tape.backward(grads={out: seed})

    return run, lambda: [array.grad.numpy() for array in sources]
