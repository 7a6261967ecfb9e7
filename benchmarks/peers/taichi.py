"""Taichi, on its own ndarrays."""

from functools import partial

import inputs
import numpy as np
import taichi as ti
from taichi.math import vec2, vec3

ti.init(ti.cpu, offline_cache=False)
Numbers, Vectors = ti.types.ndarray(), ti.types.ndarray(vec3, 1)


def array(values, dtype=float, needs_grad=False):
    made = ti.ndarray(dtype, values.shape[:-1] if dtype is vec3 else values.shape, needs_grad=needs_grad)
    made.from_numpy(values)
    return made


def case(kernel, *arguments):
    def run():
        kernel(*arguments)
        ti.sync()

    return run, lambda: [arguments[-1].to_numpy()]


def sums(kernel, points, *others, with_gradient):
    """For a kernel that adds to a vector for each point."""
    x, out = array(points, vec3, with_gradient), array(0 * points, vec3, with_gradient)
    seed = array(inputs.seed_for(*points.shape), vec3)

    def run():
        out.fill(0)
        kernel(x, *others, out)
        if with_gradient:
            x.grad.fill(0)
            out.grad.copy_from(seed)
            kernel.grad(x, *others, out)
        ti.sync()

    return run, lambda: [(x.grad if with_gradient else out).to_numpy()]


@ti.kernel
def _saxpy(a: float, x: Numbers, y: Numbers, out: Numbers):
    for i in x:
        out[i] = a * x[i] + y[i]


def saxpy():
    x, y = inputs.saxpy()
    return case(_saxpy, 2.0, array(x), array(y), array(0 * x))


def launch():
    return case(_saxpy, 2.0, *map(array, np.zeros((3, 8), np.float32)))[0], list


def waves():
    @ti.kernel
    def kernel(x: Numbers, out: Numbers):
        for i in x:
            v = x[i]
            out[i] = ti.sin(3 * v) * ti.exp(-v * v) + ti.log(1 + v * v) * ti.tanh(v)

    x = inputs.waves()
    return case(kernel, array(x), array(0 * x))


def nbody(with_gradient=False):
    @ti.kernel
    def kernel(points: Vectors, out: Vectors):
        for i in points:
            pull = vec3(0)
            for j in range(points.shape[0]):
                d = points[j] - points[i]
                squared = d.dot(d) + 0.01
                pull += d * (1 / (squared * ti.sqrt(squared)))
            out[i] = pull

    @ti.kernel
    def differentiable(points: Vectors, out: Vectors):  # With no value carried from trip to trip.
        for i in points:
            for j in range(points.shape[0]):
                d = points[j] - points[i]
                squared = d.dot(d) + 0.01
                out[i] += d * (1 / (squared * ti.sqrt(squared)))

    return sums(differentiable if with_gradient else kernel, inputs.bodies(), with_gradient=with_gradient)


def stencil():
    @ti.kernel
    def kernel(u: Numbers, out: Numbers):
        for i, j in ti.ndrange(inputs.STENCIL_SIDE - 2, inputs.STENCIL_SIDE - 2):
            out[i + 1, j + 1] = 0.25 * (u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2])

    u = inputs.image()
    return case(kernel, array(u), array(0 * u))


def escape():
    @ti.kernel
    def kernel(step: float, out: Numbers):
        for i, j in out:
            c, z, count = vec2(j * step - 2, i * step - 1.25), vec2(0), 0
            while count < 200 and z.dot(z) < 4:
                z = vec2(z.x * z.x - z.y * z.y, 2 * z.x * z.y) + c
                count += 1
            out[i, j] = count

    n = inputs.ESCAPE_SIDE
    return case(kernel, 2.5 / n, ti.ndarray(int, (n, n)))


def springs(with_gradient=False):
    @ti.kernel
    def kernel(x: Vectors, ends: Numbers, out: Vectors):
        for s in range(ends.shape[0]):
            a, b = ends[s, 0], ends[s, 1]
            d = x[b] - x[a]
            pull = d.normalized() * (d.norm() - 0.9)
            out[a] += pull
            out[b] -= pull

    points, ends = inputs.cloth()
    return sums(kernel, points, array(ends, int), with_gradient=with_gradient)


CASES = {each.__name__: each for each in (saxpy, waves, nbody, stencil, escape, springs, launch)}
CASES |= {f"{each.__name__}_grad": partial(each, with_gradient=True) for each in (nbody, springs)}
