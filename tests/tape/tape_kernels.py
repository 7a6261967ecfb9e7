"""Kernels that the tests of tapes share, so that each is compiled once."""

import numpy as np

import treadle as wp

Floats = wp.array[float]


def tracked(values, **options):
    return wp.array(values, dtype=float, requires_grad=True, **options)


def blank(shape, **options):
    return wp.zeros(shape, requires_grad=True, **options)


def run(kernel, *arguments, **options):
    wp.launch(kernel, len(arguments[0]), arguments, **options)


def check(a, expected):
    np.testing.assert_allclose(a.numpy(), expected, rtol=1e-5, atol=1e-6)


@wp.kernel
def square(x: Floats, y: Floats):
    i = wp.tid()
    y[i] = x[i] * x[i]


@wp.kernel
def double(x: Floats, y: Floats):
    i = wp.tid()
    y[i] = 2.0 * x[i]


@wp.kernel
def multiply(x: Floats, w: Floats, y: Floats):
    i = wp.tid()
    y[i] = x[i] * w[i]


@wp.kernel
def square_in_place(x: Floats):
    i = wp.tid()
    x[i] = x[i] * x[i]


@wp.kernel
def add_squares(x: Floats, y: Floats):
    i = wp.tid()
    wp.atomic_add(y, i, x[i] * x[i])


@wp.kernel
def total(x: Floats, loss: Floats):
    wp.atomic_add(loss, 0, x[wp.tid()])


@wp.kernel
def sum_cubes(x: Floats, loss: Floats):
    v = x[wp.tid()]
    wp.atomic_add(loss, 0, v * v * v)


@wp.kernel
def next_row(states: wp.array2d[float], t: int):
    i = wp.tid()
    states[t + 1, i] = wp.sin(states[t, i])


def summed(x):
    loss = blank(1, device=x.device)
    run(total, x, loss)
    return loss
