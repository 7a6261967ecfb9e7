"""What a small op costs: inside a jitted JAX loop, and called eagerly on NumPy arrays."""

import jax
import numpy as np
from timing import best_time

import treadle as tr

TRIPS = 100_000


@tr.kernel
def scale_kernel(x: tr.array[float], a: float, y: tr.array[float]):
    i = tr.tid()
    y[i] = a * x[i]


scale = tr.op(scale_kernel, outputs={"y": "x"})


def in_a_loop(step):
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, TRIPS, lambda _, x: step(x), x))
    x = jax.numpy.ones(16)
    return 1e6 * best_time(lambda: loop(x).block_until_ready()) / TRIPS


def eagerly(call):
    x = np.ones(16, np.float32)
    return 1e6 * best_time(lambda: call(x, 1.0))


def by_hand(x, a):
    y = np.empty_like(x)
    tr.launch(scale_kernel, 16, [x, a, y])
    return y


if __name__ == "__main__":
    rows = {
        "jitted loop": in_a_loop(lambda x: scale(x, 1.0)),
        "jitted loop, gradient": in_a_loop(lambda x: jax.vjp(lambda x: scale(x, 1.0), x)[1](x)[0]),
        "jitted loop, vmap of 4": in_a_loop(lambda x: jax.vmap(scale, (0, None))(x.reshape(4, 4), 1.0).ravel()),
        "NumPy": eagerly(scale),
        "NumPy, empty_like and launch": eagerly(by_hand),
    }
    for name, cost in rows.items():
        print(f"{name:30} {cost:6.2f} us")
