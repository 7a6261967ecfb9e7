"""Kernels and ops that the tests of `op` share, each beside the same maths for any NumPy-like module."""

from typing import Any

import treadle as tr


@tr.kernel
def scale_kernel(x: tr.array[float], a: float, y: tr.array[float]):
    i = tr.tid()
    y[i] = a * x[i]


@tr.kernel
def coupled_kernel(x: tr.array[float], w: tr.array[float], a: float, y: tr.array[float], total: tr.array[float]):
    """Reads `x[0]` and accumulates, so a batch cannot be folded into the launch."""
    i = tr.tid()
    y[i] = a * x[i] * x[i] * x[0] + w[i]
    tr.atomic_add(total, 0, x[i] * x[i] * w[i] * a * a)


def coupled_maths(x, w, a):
    return a * x * x * x[0] + w, (x * x * w * a * a).sum()


@tr.kernel
def step_kernel(x: tr.array[float], dt: float, moved: tr.array[float]):
    i = tr.tid()
    moved[i] = x[i] - dt * x[i] * x[i]


def rollout_body(x: tr.array[float], duration: float, steps: int, final: tr.array[float]):
    for _ in range(steps):
        moved = tr.empty(x.shape, float)
        tr.launch(step_kernel, x.shape, [x, duration / steps, moved])
        x = moved
    tr.copy(final, x)


def rollout_maths(x, duration, steps):
    for _ in range(steps):
        x = x - duration / steps * x * x
    return x


@tr.kernel
def square_kernel(x: tr.array[float]):
    i = tr.tid()
    x[i] = x[i] * x[i]


@tr.kernel
def project_kernel(points: tr.array[tr.vec3], axis: tr.vec3, heights: tr.array[float], moved: tr.array[tr.vec3]):
    i = tr.tid()
    heights[i] = tr.dot(points[i], axis)
    moved[i] = points[i] + axis


@tr.kernel
def gather_kernel(x: tr.array[float], indices: tr.array[int], shift: int, y: tr.array[float]):
    i = tr.tid()
    y[i] = x[indices[i] + shift]


@tr.kernel
def generic_kernel(x: tr.array[Any], a: Any, y: tr.array[Any]):
    i = tr.tid()
    y[i] = a * x[i]


scale = tr.op(scale_kernel, outputs={"y": "x"})
coupled = tr.op(coupled_kernel, outputs={"y": "x", "total": ()})
rollout = tr.op(rollout_body, outputs={"final": "x"})
square = tr.op(square_kernel, inout=["x"])
project = tr.op(project_kernel, outputs={"heights": "points", "moved": "points"})
gather = tr.op(gather_kernel, outputs={"y": "indices"})
generic = tr.op(generic_kernel, outputs={"y": "x"})
