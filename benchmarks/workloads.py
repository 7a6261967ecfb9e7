"""Benchmark work, written once for any library that speaks Warp's dialect. KERNEL_LIB names the library.

Each workload gives the kernel, the launch size and the arguments, of which the last is the output.
"""

import importlib
import os

import numpy as np

wp = importlib.import_module(os.environ.get("KERNEL_LIB", "treadle"))

WORKLOADS = {}
KEPT = []  # An ID does not keep its object alive.


def workload(make):
    WORKLOADS[make.__name__] = make
    return make


def noise(*shape, scale=1.0, dtype=float):
    values = np.random.default_rng(sum(shape)).uniform(-scale, scale, shape).astype(np.float32)
    return wp.array(values, dtype=dtype)


def integers(*shape, below):
    return wp.array(np.random.default_rng(below).integers(0, below, shape, np.int32), dtype=int)


@workload
def saxpy():
    @wp.kernel
    def kernel(a: float, x: wp.array[float], y: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = a * x[i] + y[i]

    n = 1 << 24
    return kernel, n, [2.0, noise(n), noise(n, scale=2), wp.zeros(n)]


@workload
def waves():
    @wp.kernel
    def kernel(x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        v = x[i]
        out[i] = wp.sin(3.0 * v) * wp.exp(-v * v) + wp.log(1.0 + v * v) * wp.tanh(v)

    n = 1 << 21
    return kernel, n, [noise(n, scale=4), wp.zeros(n)]


@workload
def nbody():
    @wp.kernel
    def kernel(points: wp.array[wp.vec3], count: int, out: wp.array[wp.vec3]):
        i = wp.tid()
        here, pull = points[i], wp.vec3()
        for j in range(count):
            d = points[j] - here
            squared = wp.dot(d, d) + 0.01
            pull += d * (1.0 / (squared * wp.sqrt(squared)))
        out[i] = pull

    n = 4096
    return kernel, n, [noise(n, 3, dtype=wp.vec3), n, wp.zeros(n, dtype=wp.vec3)]


@workload
def stencil():
    @wp.kernel
    def kernel(u: wp.array2d[float], out: wp.array2d[float]):
        i, j = wp.tid()
        out[i + 1, j + 1] = 0.25 * (u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2])

    n = 1024
    return kernel, (n - 2, n - 2), [noise(n, n), wp.zeros((n, n))]


@workload
def escape():
    @wp.kernel
    def kernel(step: float, out: wp.array2d[int]):
        i, j = wp.tid()
        c = wp.vec2(float(j) * step - 2.0, float(i) * step - 1.25)
        z, count = wp.vec2(), int(0)
        while count < 200 and wp.dot(z, z) < 4.0:
            z = wp.vec2(z.x * z.x - z.y * z.y, 2.0 * z.x * z.y) + c
            count += 1
        out[i, j] = count

    n = 768
    return kernel, (n, n), [2.5 / n, wp.zeros((n, n), dtype=int)]


@workload
def clamped_blur():
    @wp.kernel
    def kernel(image: wp.array2d[float], out: wp.array2d[float]):
        i, j = wp.tid()
        total = float(0.0)
        for di in range(-1, 2):
            for dj in range(-1, 2):
                total += image[wp.clamp(i + di, 0, image.shape[0] - 1), wp.clamp(j + dj, 0, image.shape[1] - 1)]
        out[i, j] = total / 9.0

    n = 1024
    return kernel, (n, n), [noise(n, n), wp.zeros((n, n))]


@workload
def skinning():
    @wp.kernel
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
    inputs = [noise(n, 3, dtype=wp.vec3), integers(n, 4, below=64), noise(n, 4, dtype=wp.vec4)]
    return kernel, n, [*inputs, noise(64, 7, dtype=wp.transform), wp.zeros(n, dtype=wp.vec3)]


@workload
def polar():
    @wp.kernel
    def kernel(deformation: wp.array[wp.mat33], out: wp.array[float]):
        i = wp.tid()
        _u, stretch, _v = wp.svd3(deformation[i])
        out[i] = wp.length_sq(wp.abs(stretch) - wp.vec3(1.0))

    n = 1 << 16
    return kernel, n, [noise(n, 3, 3, dtype=wp.mat33), wp.zeros(n)]


@workload
def volume():
    @wp.kernel
    def kernel(field: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        out[i] = wp.volume_sample_f(field, wp.volume_world_to_index(field, points[i]), wp.Volume.LINEAR)

    n = 1 << 19
    field = wp.Volume.load_from_numpy(noise(128, 128, 128).numpy(), (-1.0, -1.0, -1.0), 2 / 128)
    KEPT.append(field)
    return kernel, n, [field.id, noise(n, 3, dtype=wp.vec3), wp.zeros(n)]


@workload
def total():
    @wp.kernel
    def kernel(x: wp.array[wp.vec3], out: wp.array[float]):
        wp.atomic_add(out, 0, wp.length(x[wp.tid()]))

    n = 1 << 18
    return kernel, n, [noise(n, 3, dtype=wp.vec3), wp.zeros(1)]


@workload
def springs():
    @wp.kernel
    def kernel(x: wp.array[wp.vec3], ends: wp.array2d[int], out: wp.array[wp.vec3]):
        s = wp.tid()
        a, b = ends[s, 0], ends[s, 1]
        d = x[b] - x[a]
        pull = wp.normalize(d) * (wp.length(d) - 0.9)
        wp.atomic_add(out, a, pull)
        wp.atomic_sub(out, b, pull)

    n = 1 << 18
    first = np.arange(2 * n, dtype=np.int32) // 2
    ends = wp.array(np.stack([first, (first + 1 + 511 * (np.arange(2 * n) % 2)) % n], 1).astype(np.int32), dtype=int)
    return kernel, 2 * n, [noise(n, 3, dtype=wp.vec3), ends, wp.zeros(n, dtype=wp.vec3)]


@workload
def neighbours():
    @wp.kernel
    def kernel(grid: wp.uint64, points: wp.array[wp.vec3], radius: float, out: wp.array[float]):
        i = wp.hash_grid_point_id(grid, wp.tid())
        here, total = points[i], float(0.0)
        for j in wp.hash_grid_query(grid, here, radius):
            total += wp.max(radius * radius - wp.length_sq(points[j] - here), 0.0)
        out[i] = total

    n, radius = 1 << 17, 0.06
    points = noise(n, 3, dtype=wp.vec3)
    kernel.grid = wp.HashGrid(64, 64, 64)  # Its ID does not keep it alive.
    kernel.grid.build(points, radius)
    return kernel, n, [kernel.grid.id, points, radius, wp.zeros(n)]


def bumpy_torus(side=224):
    """The vertices and indices of a closed mesh of `2 * side**2` triangles."""
    u, v = np.meshgrid(*[np.linspace(0, 2 * np.pi, side, endpoint=False)] * 2, indexing="ij")
    tube = 0.3 + 0.04 * np.sin(9 * u) * np.cos(7 * v)
    ring = 0.7 + tube * np.cos(v)
    points = np.stack([ring * np.cos(u), ring * np.sin(u), tube * np.sin(v)], -1).reshape(-1, 3)
    a = np.arange(side * side, dtype=np.int32).reshape(side, side)
    b, d = np.roll(a, -1, 0), np.roll(a, -1, 1)
    c = np.roll(b, -1, 1)
    return wp.array(points, dtype=wp.vec3), wp.array(np.stack([a, b, c, a, c, d], -1).ravel(), dtype=int)


def torus_id(**options):
    KEPT.append(wp.Mesh(*bumpy_torus(), **options))
    return KEPT[-1].id


def ray_casts(starts, directions):
    @wp.kernel
    def kernel(mesh: wp.uint64, starts: wp.array[wp.vec3], directions: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        out[i] = wp.mesh_query_ray(mesh, starts[i], directions[i], 100.0).t

    rays = [wp.array(each, dtype=wp.vec3) for each in (starts, directions)]
    return kernel, len(starts), [torus_id(), *rays, wp.zeros(len(starts))]


@workload
def camera_rays():
    x, y = np.meshgrid(*[np.linspace(-1.1, 1.1, 512)] * 2)
    eyes = np.tile([0.3, -1.2, 2.5], (x.size, 1))
    return ray_casts(eyes, np.stack([x, y, 0 * x], -1).reshape(-1, 3) - eyes)


@workload
def random_rays():
    return ray_casts(*np.random.default_rng(0).uniform(-1, 1, (2, 1 << 18, 3)))


@workload
def signed_distance():
    @wp.kernel
    def kernel(mesh: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        found = wp.mesh_query_point(mesh, points[i], 100.0)
        out[i] = 1.0 + found.sign * wp.length(wp.mesh_eval_position(mesh, found.face, found.u, found.v) - points[i])

    n = 1 << 15
    return kernel, n, [torus_id(), noise(n, 3, dtype=wp.vec3), wp.zeros(n)]


@workload
def winding_sign():
    @wp.kernel
    def kernel(mesh: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        out[i] = 1.0 - wp.mesh_query_point_sign_winding_number(mesh, points[i], 100.0).sign

    n = 1 << 15
    return kernel, n, [torus_id(support_winding_number=True), noise(n, 3, dtype=wp.vec3), wp.zeros(n)]


@workload
def box_overlaps():
    @wp.kernel
    def kernel(bvh: wp.uint64, lowers: wp.array[wp.vec3], uppers: wp.array[wp.vec3], out: wp.array[int]):
        i = wp.tid()
        query, other, count = wp.bvh_query_aabb(bvh, lowers[i], uppers[i]), int(0), int(0)
        while wp.bvh_query_next(query, other):
            count += int(other > i)
        out[i] = count

    n = 1 << 17
    lowers = noise(n, 3, dtype=wp.vec3)
    uppers = wp.array(lowers.numpy() + 0.04, dtype=wp.vec3)
    KEPT.append(wp.Bvh(lowers, uppers))
    return kernel, n, [KEPT[-1].id, lowers, uppers, wp.zeros(n, dtype=int)]
