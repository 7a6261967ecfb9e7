"""Dr.Jit's LLVM backend. It traces a program at each call, and makes a new array for each result."""

from functools import partial

import drjit as dr
import inputs
import numpy as np
from drjit.llvm.ad import Array3f, Float, Int, UInt


def case(compute, read=np.asarray):
    def run():
        dr.eval(result := compute())
        dr.sync_thread()
        return result

    return run, lambda: [read(run())]


def of_points(compute, points, with_gradient):
    """`compute` maps flat points to a flat vector for each."""
    x, seed = Float(points.ravel()), Float(inputs.seed_for(*points.shape).ravel())

    def gradient():
        source = dr.detach(x)
        dr.enable_grad(source)
        dr.eval(out := compute(source))
        out.grad = seed
        return dr.backward_to(source)

    return case(gradient if with_gradient else lambda: compute(x))


def saxpy():
    x, y = map(Float, inputs.saxpy())
    return case(lambda: 2 * x + y)


def launch():
    x, y = map(Float, np.zeros((2, 8), np.float32))
    return case(lambda: 2 * x + y)[0], list


def waves():
    v = Float(inputs.waves())
    return case(lambda: dr.sin(3 * v) * dr.exp(-v * v) + dr.log(1 + v * v) * dr.tanh(v))


def nbody(with_gradient=False):
    n = inputs.BODIES

    def compute(x):
        def step(j, pull):
            d = dr.gather(Array3f, x, j) - dr.gather(Array3f, x, dr.arange(UInt, n))
            squared = dr.dot(d, d) + 0.01
            return j + 1, pull + d * (1 / (squared * dr.sqrt(squared)))

        start = dr.zeros(UInt, n), dr.zeros(Array3f, n)
        # The limit of -1 says that the loop is a sum, which is the kind that it can differentiate.
        return dr.ravel(dr.while_loop(start, lambda j, _: j < n, step, max_iterations=-1)[1])

    return of_points(compute, inputs.bodies(), with_gradient)


def stencil():
    n, u = inputs.STENCIL_SIDE, Float(inputs.image().ravel())

    def compute():
        at = dr.arange(Int, n * n)
        inside = (at >= n) & (at < n * n - n) & (at % n > 0) & (at % n < n - 1)
        return 0.25 * sum(dr.gather(Float, u, at + step, inside) for step in (-n, n, -1, 1))

    return case(compute)


def escape():
    n = inputs.ESCAPE_SIDE

    def compute():
        at = dr.arange(Int, n * n)
        real, imaginary = Float(at % n) * (2.5 / n) - 2, Float(at // n) * (2.5 / n) - 1.25
        return dr.while_loop(
            tuple(dr.zeros(each, n * n) for each in (Float, Float, Int)),
            lambda x, y, count: (count < 200) & (x * x + y * y < 4),
            lambda x, y, count: (x * x - y * y + real, 2 * x * y + imaginary, count + 1),
        )[2]

    return case(compute)


def springs(with_gradient=False):
    points, ends = inputs.cloth()
    a, b = (UInt(each.astype(np.uint32)) for each in ends.T)

    def compute(x):
        d = dr.gather(Array3f, x, b) - dr.gather(Array3f, x, a)
        pull, out = dr.normalize(d) * (dr.norm(d) - 0.9), dr.zeros(Float, points.size)
        dr.scatter_add(out, pull, a)
        dr.scatter_add(out, -pull, b)
        return out

    return of_points(compute, points, with_gradient)


CASES = {each.__name__: each for each in (saxpy, waves, nbody, stencil, escape, springs, launch)}
CASES |= {f"{each.__name__}_grad": partial(each, with_gradient=True) for each in (nbody, springs)}
