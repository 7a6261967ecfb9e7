"""A typical program, which test_type_checking.py both runs and gives to mypy."""

from typing import Any

import numpy as np

import treadle as wp

GRAVITY = wp.constant(wp.vec3(0.0, -9.8, 0.0))


@wp.struct
class Cloud:
    positions: wp.array[wp.vec3]
    velocities: wp.array[wp.vec3]
    pose: wp.transform
    drag: float


@wp.func
def falloff(x: wp.vec3, radius: wp.float32) -> float:
    return wp.clamp(1.0 - wp.length(x) / radius, 0.0, 1.0) * radius


@wp.func
def twice(x: Any):
    return x + x


@wp.func
def bump(count: wp.ref[int]):
    count += 1


@wp.kernel
def step(
    cloud: Cloud,
    field: wp.array2d[float],
    energy: wp.array[wp.float32],
    ids: wp.array[wp.int32],
    seed: int,
    dt: wp.float32,
):
    i = wp.tid()
    state = wp.rand_init(seed, i)
    x = wp.transform_point(cloud.pose, cloud.positions[i])
    v = cloud.velocities[i] + (GRAVITY + wp.curlnoise(state, x)) * dt
    v += wp.sample_unit_sphere(state) * wp.randf(state, 0.0, 0.1) * falloff(x, 2.0)
    spin = wp.quat_from_axis_angle(wp.vec3(0.0, 1.0, 0.0), wp.sin(dt) * wp.pi)
    m = wp.identity(n=3, dtype=float) * wp.mat33(2.0)
    scale = wp.float32(2.0) * falloff(x, dt)
    scale = wp.max(scale, 1.0)
    total = float(0.0)
    hits = 0
    for k in range(field.shape[1]):
        total += field[i, k] * wp.noise(state, x) * dt
        bump(hits)
    if x[1] < 0.0 and wp.dot(v, v) > cloud.drag:
        v.y = -v.y * scale
    cloud.velocities[i] = wp.quat_rotate(spin, m @ twice(v))
    ids[i] = wp.randi(state, 0, ids[i] + 1) + wp.lower_bound(energy, total)
    energy[i] += wp.float32(ids[i])
    wp.atomic_add(energy, 0, 0.5 * wp.length_sq(v))
    wp.expect_eq(hits, 3)


@wp.kernel
def gather(rows: wp.indexedarray2d[float], out: wp.fabricarray[float]) -> None:
    out[wp.tid()] += rows[wp.tid(), 0] * float(len(rows))


def main() -> None:
    cloud = Cloud()
    cloud.positions = wp.array(np.zeros((8, 3)), dtype=wp.vec3)
    cloud.velocities = wp.zeros(8, dtype=wp.vec3)
    cloud.pose = wp.transform_identity()
    cloud.drag = 0.1
    field: wp.array2d[float] = wp.ones((8, 3), dtype=float)
    energy = wp.zeros(8, dtype=float)
    wp.launch(step, dim=8, inputs=[cloud, field, energy, wp.zeros(8, dtype=int), 42, 0.01], device="cpu")
    assert energy.numpy().sum() > 0 and field.shape == (8, 3) and wp.length(wp.vec3(1.0, 2.0, 2.0)) == 3
