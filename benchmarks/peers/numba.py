"""Numba has neither gradients nor atomics on the CPU."""

import inputs
import numba
import numpy as np
from numba import float32, prange

parallel = numba.njit(parallel=True, error_model="numpy")


def case(function, *arguments):
    return lambda: function(*arguments), lambda: [arguments[-1]]


def _saxpy(a, x, y, out):
    for i in prange(len(x)):
        out[i] = a * x[i] + y[i]


def saxpy():
    x, y = inputs.saxpy()
    return case(parallel(_saxpy), np.float32(2), x, y, np.zeros_like(x))


def launch():
    return case(numba.njit(_saxpy), np.float32(2), *np.zeros((3, 8), np.float32))[0], list


def waves():
    @parallel
    def kernel(x, out):
        for i in prange(len(x)):
            v = x[i]
            out[i] = np.sin(float32(3) * v) * np.exp(-v * v) + np.log(float32(1) + v * v) * np.tanh(v)

    x = inputs.waves()
    return case(kernel, x, np.zeros_like(x))


def nbody():
    @parallel
    def kernel(points, out):
        for i in prange(len(points)):
            pull_x = pull_y = pull_z = float32(0)
            for j in range(len(points)):
                x, y, z = points[j, 0] - points[i, 0], points[j, 1] - points[i, 1], points[j, 2] - points[i, 2]
                squared = x * x + y * y + z * z + float32(0.01)
                weight = float32(1) / (squared * np.sqrt(squared))
                pull_x, pull_y, pull_z = pull_x + x * weight, pull_y + y * weight, pull_z + z * weight
            out[i, 0], out[i, 1], out[i, 2] = pull_x, pull_y, pull_z

    points = inputs.bodies()
    return case(kernel, points, np.zeros_like(points))


def stencil():
    @parallel
    def kernel(u, out):
        for i in prange(u.shape[0] - 2):
            for j in range(u.shape[1] - 2):
                out[i + 1, j + 1] = float32(0.25) * (u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2])

    u = inputs.image()
    return case(kernel, u, np.zeros_like(u))


def escape():
    @parallel
    def kernel(step, out):
        for i in prange(out.shape[0]):
            for j in range(out.shape[1]):
                real, imaginary = float32(j) * step - float32(2), float32(i) * step - float32(1.25)
                x, y, count = float32(0), float32(0), 0
                while count < 200 and x * x + y * y < 4:
                    x, y, count = x * x - y * y + real, float32(2) * x * y + imaginary, count + 1
                out[i, j] = count

    n = inputs.ESCAPE_SIDE
    return case(kernel, np.float32(2.5 / n), np.zeros((n, n), np.int32))


def springs():
    @numba.njit(error_model="numpy")  # In parallel, its sums would race.
    def kernel(points, ends, out):
        out[:] = 0
        for s in range(len(ends)):
            a, b = ends[s, 0], ends[s, 1]
            d = points[b, 0] - points[a, 0], points[b, 1] - points[a, 1], points[b, 2] - points[a, 2]
            length = np.sqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2])
            tension = (length - float32(0.9)) / length
            for k in range(3):
                out[a, k] += d[k] * tension
                out[b, k] -= d[k] * tension

    points, ends = inputs.cloth()
    return case(kernel, points, ends, np.zeros_like(points))


CASES = {each.__name__: each for each in (saxpy, waves, nbody, stencil, escape, springs, launch)}
