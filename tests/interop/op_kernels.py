"""Kernels and ops that the tests of `op` share, each beside the same maths for any NumPy-like module."""

from typing import Any

import numpy as np

import treadle as tr
from treadle.interop.ops.primal import Primal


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


@tr.kernel
def heights_kernel(mesh: tr.handle, origins: tr.array[tr.vec3], heights: tr.array[float]):
    t = tr.mesh_query_ray(mesh, origins[tr.tid()], tr.vec3(0.0, 0.0, 1.0), 100.0).t
    heights[tr.tid()] = t * t


def heights_maths(vertices, origins):
    """The squared distance up to the plane of the first three vertices."""
    a, u, v = vertices[0], vertices[1] - vertices[0], vertices[2] - vertices[0]
    normal = u[np.array([1, 2, 0])] * v[np.array([2, 0, 1])] - u[np.array([2, 0, 1])] * v[np.array([1, 2, 0])]
    return ((a - origins) @ normal / normal[2]) ** 2


TRIANGLE = np.float32([[-4, -4, 1], [4, -4, 2], [0, 4, 3]])
ORIGINS = np.float32([[0, 0, 0], [1, -1, -1]])


def triangle_mesh(vertices=TRIANGLE):
    return tr.Mesh(tr.array(vertices, dtype=tr.vec3), tr.array([0, 1, 2], dtype=int))


@tr.kernel
def first_heights_kernel(meshes: tr.array[tr.handle], heights: tr.array[float]):
    heights[tr.tid()] = tr.mesh_get(meshes[tr.tid()]).points[0][2]


@tr.kernel
def signs_kernel(x: tr.array[float], sizes: tr.array[float], marks: tr.array[tr.uint32]):
    i = tr.tid()
    sizes[i] = tr.abs(x[i])
    if x[i] < 0.0:
        marks[i] = tr.uint32(0xFFFFFFFF)


@tr.func
def cube(x: float):
    return x * x * x


@tr.func_grad(cube)
def _(x: float, adj_result: float):
    tr.adjoint[x] += 3.0 * x * x * adj_result


@tr.kernel
def cubes_kernel(x: tr.array[float], y: tr.array[float]):
    """Has only a first derivative in reverse mode."""
    y[tr.tid()] = cube(x[tr.tid()])


scale = tr.op(scale_kernel, outputs={"y": "x"})
coupled = tr.op(coupled_kernel, outputs={"y": "x", "total": ()})
rollout = tr.op(rollout_body, outputs={"final": "x"})
square = tr.op(square_kernel, inout=["x"])
project = tr.op(project_kernel, outputs={"heights": "points", "moved": "points"})
gather = tr.op(gather_kernel, outputs={"y": "indices"})
generic = tr.op(generic_kernel, outputs={"y": "x"})
heights = tr.op(heights_kernel, outputs={"heights": "origins"})
signs = tr.op(signs_kernel, outputs={"sizes": "x", "marks": "x"})
cubes = tr.op(cubes_kernel, outputs={"y": "x"})
first_heights = tr.op(first_heights_kernel, outputs={"heights": "meshes"})


def operator_of(op):
    """What an adapter would be given."""
    return Primal(op._declaration)
