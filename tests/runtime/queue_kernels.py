"""Kernels that show the order in which work ran, and that hold it up."""

import treadle as wp


@wp.kernel
def append_digit(x: wp.array(dtype=int), digit: int):
    i = wp.tid()
    x[i] = 10 * x[i] + digit


@wp.kernel
def wait_for_flag(flag: wp.array(dtype=int)):
    while wp.atomic_add(flag, 0, 0) == 0:
        pass
