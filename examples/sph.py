"""A dam breaks in two dimensions. A hash grid finds each particle's neighbours, and a graph replays the step."""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import treadle as tr

TANK = tr.vec3(3.0, 2.0, 0.0)
GRAVITY = tr.vec3(0.0, -9.8, 0.0)
SOUND_SPEED, VISCOSITY = 25.0, 0.03

Vectors = tr.array[tr.vec3]


@tr.func
def weight(distance: float, radius: float):
    """Wendland's kernel, times the area of a particle, so that water at rest has a density of 1."""
    q = tr.min(distance / radius, 1.0)
    return 7.0 / tr.pi / 2.5**2 * (1.0 - q) ** 4.0 * (1.0 + 4.0 * q)


@tr.kernel
def measure(grid: tr.handle, x: Vectors, radius: float, density: tr.array[float]):
    i = tr.hash_grid_point_id(grid, tr.tid())  # In the order of the cells, SIMD lanes share their neighbours.
    total = 0.0
    for j in tr.hash_grid_query(grid, x[i], radius):
        total += weight(tr.length(x[i] - x[j]), radius)
    density[i] = tr.max(total, 1.0)  # Water pushes, and never pulls.


@tr.kernel
def accelerate(grid: tr.handle, x: Vectors, v: Vectors, density: tr.array[float], radius: float, a: Vectors):
    i = tr.hash_grid_point_id(grid, tr.tid())
    total = GRAVITY + (tr.min(tr.max(x[i], tr.vec3()), TANK) - x[i]) * (2.0 * SOUND_SPEED / radius) ** 2.0  # walls
    for j in tr.hash_grid_query(grid, x[i], radius):
        distance = tr.length(x[i] - x[j])
        if 0.0 < distance < radius:  # The grid gives candidates, some of which are too far.
            away = (x[i] - x[j]) / distance
            slope, _ = tr.grad(weight)(distance, radius)
            pressure = SOUND_SPEED**2.0 * (density[i] + density[j] - 2.0) / (density[i] * density[j])
            total -= (pressure - VISCOSITY * SOUND_SPEED * tr.dot(v[i] - v[j], away)) * slope * away
    a[i] = total


@tr.kernel
def move(a: Vectors, dt: float, x: Vectors, v: Vectors):
    i = tr.tid()
    v[i] += a[i] * dt
    x[i] += v[i] * dt


def simulate(size, times):
    """Yield the positions and velocities at each time, of a unit square of `size` by `size` particles."""
    radius = 2.5 / size
    dt = 0.25 * radius / SOUND_SPEED
    side = (np.arange(size) + 0.5) / size
    x = tr.array([(a, b, 0.0) for a in side for b in side], tr.vec3)
    v, a, density = tr.zeros_like(x), tr.zeros_like(x), tr.zeros(len(x))
    grid = tr.HashGrid(128, 64, 1)

    with tr.ScopedCapture() as step:
        grid.build(x, radius)
        tr.launch(measure, len(x), [grid, x, radius], [density])
        tr.launch(accelerate, len(x), [grid, x, v, density, radius], [a])
        tr.launch(move, len(x), [a, dt], [x, v])

    for interval in np.diff(times, prepend=0):
        for _ in range(round(interval / dt)):
            tr.capture_launch(step.graph)
        yield x.numpy().copy(), v.numpy().copy()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=48, help="particles along each side of the dam")
    parser.add_argument("--picture", default="sph.png")
    args = parser.parse_args(argv)

    times = [0.2, 0.5, 0.9, 1.6]
    figure, panels = plt.subplots(2, 2, figsize=(10, 6), sharex=True, sharey=True)
    for panel, time, (x, v) in zip(panels.flat, times, simulate(args.size, times), strict=True):
        speed = np.linalg.norm(v, axis=1)
        print(f"{time} s: the fastest of {len(x)} particles moves at {speed.max():.1f} m/s")
        dots = panel.scatter(x[:, 0], x[:, 1], s=(100 / args.size) ** 2, c=speed, vmin=0, vmax=5)
        panel.set(title=f"{time} s", xlim=(0, TANK.x), ylim=(0, TANK.y), aspect="equal")
    figure.colorbar(dots, ax=panels, label="m/s", shrink=0.6)
    figure.savefig(args.picture, bbox_inches="tight")


if __name__ == "__main__":
    main()
