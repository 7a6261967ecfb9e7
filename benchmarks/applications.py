"""Kernels of the kinds that users bring, written as for Warp and not tuned for Treadle."""

import inputs
import numpy as np
from dialect import Launch, noise, workload, wp


@workload(gradient_of=("rest", "weights", "poses"))
def skinning():
    @wp.kernel(module="unique")
    def kernel(
        rest: wp.array[wp.vec3],
        joints: wp.array2d[int],
        weights: wp.array[wp.vec4],
        poses: wp.array[wp.transform],
        out: wp.array[wp.vec3],
    ):
        i = wp.tid()
        moved = wp.vec3()
        for k in range(4):
            moved += wp.transform_point(poses[joints[i, k]], rest[i]) * weights[i][k]
        out[i] = moved

    n = 1 << 18
    joints = wp.array(np.random.default_rng(0).integers(0, 64, (n, 4), np.int32), dtype=int)
    vertices = [noise(n, 3, dtype=wp.vec3), joints, noise(n, 4, dtype=wp.vec4)]
    return Launch(kernel, n, [*vertices, noise(64, 7, dtype=wp.transform), wp.zeros(n, dtype=wp.vec3)])


@workload(gradient_of=("spheres",))
def ray_march():
    @wp.func
    def distance(spheres: wp.array[wp.vec4], p: wp.vec3):
        nearest = p[2] + 1.0
        for k in range(4):
            sphere = spheres[k]
            d = wp.length(p - wp.vec3(sphere[0], sphere[1], sphere[2])) - sphere[3]
            blend = wp.max(0.3 - wp.abs(nearest - d), 0.0) / 0.3
            nearest = wp.min(nearest, d) - 0.075 * blend * blend
        return nearest

    @wp.kernel(module="unique")
    def kernel(spheres: wp.array[wp.vec4], eye: wp.vec3, out: wp.array2d[float]):
        i, j = wp.tid()
        u, v = float(j) / float(out.shape[1]), float(i) / float(out.shape[0])
        direction = wp.normalize(wp.vec3(3.0 * u - 1.5, 3.0 * v - 1.5, 0.0) - eye)
        t = float(0.0)
        for _ in range(64):
            d = distance(spheres, eye + t * direction)
            if d < 0.001:
                break
            t += d
        out[i, j] = t

    n = 256
    spheres = [[-0.5, 0.0, 0.0, 0.5], [0.4, 0.3, 0.1, 0.4], [0.2, -0.6, -0.3, 0.3], [0.0, 0.7, -0.5, 0.35]]
    return Launch(kernel, (n, n), [wp.array(spheres, dtype=wp.vec4), wp.vec3(0.3, -1.2, 2.5), wp.zeros((n, n))])


@workload(gradient_of=("x",))
def elasticity():
    @wp.kernel(module="unique")
    def kernel(x: wp.array[wp.vec3], corners: wp.array2d[int], rest: wp.array[wp.mat33], out: wp.array[wp.vec3]):
        t = wp.tid()
        a, b, c, d = corners[t, 0], corners[t, 1], corners[t, 2], corners[t, 3]
        F = wp.matrix_from_cols(x[b] - x[a], x[c] - x[a], x[d] - x[a]) * rest[t]
        cofactors = wp.transpose(wp.inverse(F))
        stress = 2.0 * (F - cofactors) + 5.0 * wp.log(wp.determinant(F)) * cofactors
        forces = rest[t] * wp.transpose(stress) / 6.0
        wp.atomic_add(out, a, forces[0] + forces[1] + forces[2])
        wp.atomic_sub(out, b, forces[0])
        wp.atomic_sub(out, c, forces[1])
        wp.atomic_sub(out, d, forces[2])

    points, corners, rest = inputs.tetrahedra()
    mesh = [wp.array(points, dtype=wp.vec3), wp.array(corners, dtype=int), wp.array(rest, dtype=wp.mat33)]
    out = wp.zeros(len(points), dtype=wp.vec3)
    return Launch(kernel, len(corners), [*mesh, out], prepare=out.zero_)


@workload(gradient_of=("deformation",))
def polar():
    @wp.kernel(module="unique")
    def kernel(deformation: wp.array[wp.mat33], out: wp.array[float]):
        i = wp.tid()
        _u, stretch, _v = wp.svd3(deformation[i])
        out[i] = wp.length_sq(wp.abs(stretch) - wp.vec3(1.0))

    n = 1 << 16
    return Launch(kernel, n, [noise(n, 3, 3, dtype=wp.mat33), wp.zeros(n)])


@workload(gradient_of=("image",))
def clamped_blur():
    @wp.kernel(module="unique")
    def kernel(image: wp.array2d[float], out: wp.array2d[float]):
        i, j = wp.tid()
        total = float(0.0)
        for di in range(-1, 2):
            for dj in range(-1, 2):
                total += image[wp.clamp(i + di, 0, image.shape[0] - 1), wp.clamp(j + dj, 0, image.shape[1] - 1)]
        out[i, j] = total / 9.0

    image = wp.array(inputs.image())
    return Launch(kernel, image.shape, [image, wp.zeros(image.shape)])


@workload(gradient_of=("x", "v"))
def particle_to_grid():
    @wp.kernel(module="unique")
    def kernel(x: wp.array[wp.vec3], v: wp.array[wp.vec3], affine: wp.array[wp.mat33], out: wp.array3d[wp.vec4]):
        p = wp.tid()
        place = (x[p] + wp.vec3(1.1)) * 28.0
        corner = wp.vec3i(int(place[0] - 0.5), int(place[1] - 0.5), int(place[2] - 0.5))
        f = place - wp.vec3(corner)
        low, middle, high = wp.vec3(1.5) - f, f - wp.vec3(1.0), f - wp.vec3(0.5)
        w = wp.matrix_from_rows(
            0.5 * wp.cw_mul(low, low), wp.vec3(0.75) - wp.cw_mul(middle, middle), 0.5 * wp.cw_mul(high, high)
        )
        for i in range(3):
            for j in range(3):
                for k in range(3):
                    momentum = v[p] + affine[p] * (wp.vec3(float(i), float(j), float(k)) - f)
                    share = w[i, 0] * w[j, 1] * w[k, 2] * wp.vec4(momentum[0], momentum[1], momentum[2], 1.0)
                    wp.atomic_add(out, corner[0] + i, corner[1] + j, corner[2] + k, share)

    n = 1 << 17
    particles = [noise(n, 3, dtype=wp.vec3), noise(n, 3, scale=2, dtype=wp.vec3), noise(n, 3, 3, dtype=wp.mat33)]
    out = wp.zeros((64, 64, 64), dtype=wp.vec4)
    return Launch(kernel, n, [*particles, out], prepare=out.zero_)


@workload(gradient_of=("x", "weights", "bias"))
def dense_layer():
    @wp.kernel(module="unique")
    def kernel(x: wp.array2d[float], weights: wp.array2d[float], bias: wp.array[float], out: wp.array2d[float]):
        i, j = wp.tid()
        total = bias[j]
        for k in range(x.shape[1]):
            total += weights[j, k] * x[i, k]
        out[i, j] = wp.max(total, 0.0)

    batch, n = 4096, 64
    return Launch(kernel, (batch, n), [noise(batch, n), noise(n, n, scale=0.2), noise(n), wp.zeros((batch, n))])
