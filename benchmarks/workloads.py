"""Small kernels that each stress one thing, and spatial queries."""

import inputs
from dialect import Launch, noise, workload, wp

KEPT = []  # An ID does not keep its object alive.


@workload()
def saxpy():
    @wp.kernel(module="unique")
    def kernel(a: float, x: wp.array[float], y: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = a * x[i] + y[i]

    n = inputs.SAXPY_SIZE
    return Launch(kernel, n, [2.0, *map(wp.array, inputs.saxpy()), wp.zeros(n)])


@workload()
def waves():
    @wp.kernel(module="unique")
    def kernel(x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        v = x[i]
        out[i] = wp.sin(3.0 * v) * wp.exp(-v * v) + wp.log(1.0 + v * v) * wp.tanh(v)

    n = inputs.WAVES_SIZE
    return Launch(kernel, n, [wp.array(inputs.waves()), wp.zeros(n)])


@workload(gradient_of=("points",))
def nbody():
    @wp.kernel(module="unique")
    def kernel(points: wp.array[wp.vec3], count: int, out: wp.array[wp.vec3]):
        i = wp.tid()
        here, pull = points[i], wp.vec3()
        for j in range(count):
            d = points[j] - here
            squared = wp.dot(d, d) + 0.01
            pull += d * (1.0 / (squared * wp.sqrt(squared)))
        out[i] = pull

    n = inputs.BODIES
    return Launch(kernel, n, [wp.array(inputs.bodies(), dtype=wp.vec3), n, wp.zeros(n, dtype=wp.vec3)])


@workload()
def stencil():
    @wp.kernel(module="unique")
    def kernel(u: wp.array2d[float], out: wp.array2d[float]):
        i, j = wp.tid()
        out[i + 1, j + 1] = 0.25 * (u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2])

    n = inputs.STENCIL_SIDE
    return Launch(kernel, (n - 2, n - 2), [wp.array(inputs.image()), wp.zeros((n, n))])


@workload()
def escape():
    @wp.kernel(module="unique")
    def kernel(step: float, out: wp.array2d[int]):
        i, j = wp.tid()
        c = wp.vec2(float(j) * step - 2.0, float(i) * step - 1.25)
        z, count = wp.vec2(), int(0)
        while count < 200 and wp.dot(z, z) < 4.0:
            z = wp.vec2(z.x * z.x - z.y * z.y, 2.0 * z.x * z.y) + c
            count += 1
        out[i, j] = count

    n = inputs.ESCAPE_SIDE
    return Launch(kernel, (n, n), [2.5 / n, wp.zeros((n, n), dtype=int)])


@workload()
def volume():
    @wp.kernel(module="unique")
    def kernel(field: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        out[i] = wp.volume_sample_f(field, wp.volume_world_to_index(field, points[i]), wp.Volume.LINEAR)

    n = 1 << 19
    field = wp.Volume.load_from_numpy(noise(128, 128, 128).numpy(), (-1.0, -1.0, -1.0), 2 / 128)
    KEPT.append(field)
    return Launch(kernel, n, [field.id, noise(n, 3, dtype=wp.vec3), wp.zeros(n)])


@workload()
def total():
    @wp.kernel(module="unique")
    def kernel(x: wp.array[wp.vec3], out: wp.array[float]):
        wp.atomic_add(out, 0, wp.length(x[wp.tid()]))

    n, out = 1 << 18, wp.zeros(1)
    return Launch(kernel, n, [noise(n, 3, dtype=wp.vec3), out], prepare=out.zero_)


@workload(gradient_of=("x",))
def springs():
    @wp.kernel(module="unique")
    def kernel(x: wp.array[wp.vec3], ends: wp.array2d[int], out: wp.array[wp.vec3]):
        s = wp.tid()
        a, b = ends[s, 0], ends[s, 1]
        d = x[b] - x[a]
        pull = wp.normalize(d) * (wp.length(d) - 0.9)
        wp.atomic_add(out, a, pull)
        wp.atomic_sub(out, b, pull)

    points, ends = inputs.cloth()
    x, out = wp.array(points, dtype=wp.vec3), wp.zeros(len(points), dtype=wp.vec3)
    return Launch(kernel, len(ends), [x, wp.array(ends, dtype=int), out], prepare=out.zero_)


@workload()
def neighbours():
    @wp.kernel(module="unique")
    def kernel(grid: wp.uint64, points: wp.array[wp.vec3], radius: float, out: wp.array[float]):
        i = wp.hash_grid_point_id(grid, wp.tid())
        here, total = points[i], float(0.0)
        for j in wp.hash_grid_query(grid, here, radius):
            total += wp.max(radius * radius - wp.length_sq(points[j] - here), 0.0)
        out[i] = total

    n, radius = 1 << 17, 0.06
    points = noise(n, 3, dtype=wp.vec3)
    grid = wp.HashGrid(64, 64, 64)
    return Launch(kernel, n, [grid.id, points, radius, wp.zeros(n)], prepare=lambda: grid.build(points, radius))


def bumpy_torus(**size):
    points, faces = inputs.bumpy_torus(**size)
    return wp.array(points, dtype=wp.vec3), wp.array(faces.ravel(), dtype=int)


def torus_id(**options):
    KEPT.append(wp.Mesh(*bumpy_torus(), **options))
    return KEPT[-1].id


def ray_casts(starts, directions):
    @wp.kernel(module="unique")
    def kernel(mesh: wp.uint64, starts: wp.array[wp.vec3], directions: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        hit = wp.mesh_query_ray(mesh, starts[i], directions[i], 100.0)
        out[i] = wp.where(hit.result, hit.t, 0.0)

    rays = [wp.array(each, dtype=wp.vec3) for each in (starts, directions)]
    return Launch(kernel, len(starts), [torus_id(), *rays, wp.zeros(len(starts))])


@workload()
def camera_rays():
    return ray_casts(*inputs.camera_rays())


@workload()
def random_rays():
    return ray_casts(*inputs.random_rays())


@workload()
def closest():
    @wp.kernel(module="unique")
    def kernel(mesh: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        found = wp.mesh_query_point_no_sign(mesh, points[i], 100.0)
        out[i] = wp.length(wp.mesh_eval_position(mesh, found.face, found.u, found.v) - points[i])

    n = 1 << 15
    return Launch(kernel, n, [torus_id(), noise(n, 3, dtype=wp.vec3), wp.zeros(n)])


@workload()
def signed_distance():
    @wp.kernel(module="unique")
    def kernel(mesh: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        found = wp.mesh_query_point(mesh, points[i], 100.0)
        out[i] = 1.0 + found.sign * wp.length(wp.mesh_eval_position(mesh, found.face, found.u, found.v) - points[i])

    n = 1 << 15
    return Launch(kernel, n, [torus_id(), noise(n, 3, dtype=wp.vec3), wp.zeros(n)])


@workload()
def winding_sign():
    @wp.kernel(module="unique")
    def kernel(mesh: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
        i = wp.tid()
        out[i] = 1.0 - wp.mesh_query_point_sign_winding_number(mesh, points[i], 100.0).sign

    n = 1 << 15
    return Launch(kernel, n, [torus_id(support_winding_number=True), noise(n, 3, dtype=wp.vec3), wp.zeros(n)])


@workload()
def box_overlaps():
    @wp.kernel(module="unique")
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
    return Launch(kernel, n, [KEPT[-1].id, lowers, uppers, wp.zeros(n, dtype=int)])
