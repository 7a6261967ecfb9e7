"""Short kernels in the forms that Warp programs often take. Some suit SIMD, and some do not."""

import numpy as np
from dialect import Launch, noise, workload, wp


def random_indices(count, limit):
    return np.random.default_rng(0).integers(0, limit, count, np.int32)


@wp.func
def clamped(f: wp.array[float], x: int, y: int, size: int):
    return f[wp.clamp(y, 0, size - 1) * size + wp.clamp(x, 0, size - 1)]


@workload(gradient_of=("f",))
def flat_grid():
    @wp.kernel(module="unique")
    def kernel(f: wp.array[float], size: int, out: wp.array[float]):
        t = wp.tid()
        x, y = t % size, t // size
        across = clamped(f, x - 1, y, size) + clamped(f, x + 1, y, size)
        out[t] = across + clamped(f, x, y - 1, size) + clamped(f, x, y + 1, size) - 4.0 * f[t]

    size = 1024
    return Launch(kernel, size * size, [noise(size * size), size, wp.zeros(size * size)])


@workload(gradient_of=("f",))
def periodic_grid():
    @wp.kernel(module="unique")
    def kernel(f: wp.array3d[float], n: int, out: wp.array3d[float]):
        i, j, k = wp.tid()
        after = f[(i + 1) % n, j, k] + f[i, (j + 1) % n, k] + f[i, j, (k + 1) % n]
        out[i, j, k] = after + f[(i + n - 1) % n, j, k] + f[i, (j + n - 1) % n, k] + f[i, j, (k + n - 1) % n]

    n = 96
    return Launch(kernel, (n, n, n), [noise(n, n, n), n, wp.zeros((n, n, n))])


@workload()
def three_channels():
    @wp.kernel(module="unique")
    def kernel(image: wp.array3d[float], gains: wp.array[float], out: wp.array3d[float]):
        i, j, channel = wp.tid()
        out[i, j, channel] = wp.pow(wp.abs(gains[channel] * image[i, j, channel]), 2.2)

    shape = 512, 512, 3
    return Launch(kernel, shape, [noise(*shape), noise(3), wp.zeros(shape)])


@workload(gradient_of=("a", "b"))
def product_in_place():
    @wp.kernel(module="unique")
    def kernel(a: wp.array2d[float], b: wp.array2d[float], out: wp.array2d[float]):
        i, j = wp.tid()
        for k in range(a.shape[1]):
            out[i, j] += a[i, k] * b[k, j]

    n = 192
    out = wp.zeros((n, n))
    return Launch(kernel, (n, n), [noise(n, n), noise(n, n), out], prepare=out.zero_)


@workload(gradient_of=("centres", "colours"))
def early_exit():
    @wp.kernel(module="unique")
    def kernel(centres: wp.array[wp.vec2], colours: wp.array[wp.vec3], out: wp.array2d[wp.vec3]):
        i, j = wp.tid()
        colour, light = wp.vec3(), float(1.0)
        for k in range(centres.shape[0]):
            opacity = 0.6 * wp.exp(-0.005 * wp.length_sq(wp.vec2(float(i - 48), float(j - 48)) - centres[k]))
            colour += colours[k] * opacity * light
            light *= 1.0 - opacity
            if light < 0.01:
                break
        out[i, j] = colour

    splats = [noise(200, 2, scale=48, dtype=wp.vec2), noise(200, 3, dtype=wp.vec3)]
    return Launch(kernel, (96, 96), [*splats, wp.zeros((96, 96), dtype=wp.vec3)])


@workload()
def sums_by_body():
    @wp.kernel(module="unique")
    def kernel(bodies: wp.array[int], x: wp.array[wp.vec3], f: wp.array[wp.vec3], out: wp.array[wp.vec3]):
        i = wp.tid()
        wp.atomic_add(out, bodies[i], wp.cross(x[i], f[i]))

    n, out = 1 << 19, wp.zeros(256, dtype=wp.vec3)
    points, forces = noise(2, n, 3, dtype=wp.vec3).numpy()
    arguments = [
        wp.array(np.sort(random_indices(n, 256))),
        *(wp.array(each, dtype=wp.vec3) for each in (points, forces)),
    ]
    return Launch(kernel, n, [*arguments, out], prepare=out.zero_)


@workload(gradient_of=("grid",))
def random_samples():
    @wp.kernel(module="unique")
    def kernel(x: wp.array[wp.vec3], grid: wp.array3d[float], out: wp.array[float]):
        p = (x[wp.tid()] + wp.vec3(1.0)) * 31.0
        i, j, k = int(p[0]), int(p[1]), int(p[2])
        low = wp.lerp(grid[i, j, k], grid[i, j, k + 1], wp.frac(p[2]))
        high = wp.lerp(grid[i + 1, j + 1, k], grid[i + 1, j + 1, k + 1], wp.frac(p[2]))
        out[wp.tid()] = wp.lerp(low, high, wp.frac(p[0]))

    n = 1 << 18
    return Launch(kernel, n, [noise(n, 3, dtype=wp.vec3), noise(64, 64, 64), wp.zeros(n)])


@workload()
def random_flags():
    @wp.kernel(module="unique")
    def kernel(flags: wp.array[int], v: wp.array[wp.vec3], out: wp.array[wp.vec3]):
        i = wp.tid()
        if flags[i] != 0:
            out[i] = wp.normalize(v[i])

    n = 1 << 19
    return Launch(kernel, n, [wp.array(random_indices(n, 2)), noise(n, 3, dtype=wp.vec3), wp.zeros(n, dtype=wp.vec3)])


@workload()
def histogram():
    @wp.kernel(module="unique")
    def kernel(x: wp.array[float], out: wp.array[int]):
        wp.atomic_add(out, int((x[wp.tid()] + 1.0) * 127.0), 1)

    n, out = 1 << 21, wp.zeros(256, dtype=int)
    return Launch(kernel, n, [noise(n), out], prepare=out.zero_)
