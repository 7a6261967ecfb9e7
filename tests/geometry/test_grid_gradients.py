"""Gradients through neighbour loops, against torch on all pairs."""

import numpy as np
import pytest

import treadle as wp

torch = pytest.importorskip("torch")

COUNT, RADIUS = 70, 0.5
POINTS = np.random.default_rng(0).uniform(-1, 1, (COUNT, 3))
WEIGHTS = np.random.default_rng(1).uniform(0.5, 1.5, COUNT)


@wp.kernel
def crowding(grid: wp.uint64, points: wp.array[wp.vec3d], masses: wp.array[wp.float64], out: wp.array[wp.float64]):
    """A sum, whose loop is run again, and a product, whose loop runs backwards from checkpoints."""
    i = wp.hash_grid_point_id(grid, wp.tid())
    total, product = wp.float64(0.0), wp.float64(1.0)
    for j in wp.hash_grid_query(grid, points[i], wp.float64(RADIUS)):
        if j != i:
            total += masses[j] * max(RADIUS - wp.length(points[j] - points[i]), 0.0)
    query, k = wp.hash_grid_query(grid, points[i], wp.float64(RADIUS)), 0
    while wp.hash_grid_query_next(query, k):
        product *= 1.0 + masses[k] * max(RADIUS * RADIUS - wp.length_sq(points[k] - points[i]), 0.0)
    out[i] = total * total + product


def crowding_in_torch(points, masses):
    squares, own = ((points[None] - points[:, None]) ** 2).sum(-1), torch.eye(COUNT)
    total = (masses * (RADIUS - (squares + own).sqrt()).clamp(min=0)).sum(1)
    return total * total + (1 + masses * (RADIUS**2 - squares).clamp(min=0)).prod(1)


@wp.kernel
def push_apart(grid: wp.uint64, points: wp.array[wp.vec3d], moved: wp.array[wp.vec3d]):
    i = wp.hash_grid_point_id(grid, wp.tid())
    place = points[i] + wp.vec3d(0.3, 0.0, 0.0)  # into other cells, so that a stale grid gives other neighbours
    for j in wp.hash_grid_query(grid, points[i], wp.float64(RADIUS)):
        apart = points[i] - points[j]
        place += apart * max(RADIUS * RADIUS - wp.length_sq(apart), 0.0)
    moved[i] = place


def push_apart_in_torch(points):
    apart = points[:, None] - points[None]
    push = (apart * (RADIUS**2 - (apart**2).sum(-1, keepdim=True)).clamp(min=0)).sum(1)
    return points + push + torch.tensor([0.3, 0, 0], dtype=torch.float64)


def test_sums_and_products_over_neighbours(device):
    grid, points = wp.HashGrid(3, 8, 8, dtype=wp.float64), wp.array(POINTS, wp.vec3d, requires_grad=True)
    masses, out = wp.array(WEIGHTS, requires_grad=True), wp.zeros(COUNT, wp.float64, requires_grad=True)
    grid.build(points, RADIUS)
    with wp.Tape() as tape:
        wp.launch(crowding, COUNT, [grid.id, points, masses, out])
    tape.backward(grads={out: wp.array(WEIGHTS)})

    inputs = [torch.tensor(each, requires_grad=True) for each in (POINTS, WEIGHTS)]
    expected = crowding_in_torch(*inputs)
    expected.backward(torch.tensor(WEIGHTS))
    np.testing.assert_allclose(out.numpy(), expected.detach(), rtol=1e-12)
    for ours, theirs in zip((points, masses), inputs, strict=True):
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("grids", ["one, rebuilt", "one, rebuilt with other cells", "a new one for each step"])
def test_a_rollout_rebuilds_its_grid_within_the_tape(device, grids):
    grid, states = wp.HashGrid(8, 8, 8, dtype=wp.float64), [wp.array(POINTS, wp.vec3d, requires_grad=True)]
    with wp.Tape() as tape:
        for step in range(3):
            if grids == "a new one for each step":
                grid = wp.HashGrid(8, 8, 8, dtype=wp.float64)
            if grids == "one, rebuilt with other cells":
                grid.reserve(COUNT << step)
            grid.build(states[-1], RADIUS if grids == "one, rebuilt" else RADIUS / (step + 1))
            states.append(wp.zeros(COUNT, wp.vec3d, requires_grad=True))
            wp.launch(push_apart, COUNT, [grid.id, *states[-2:]])
    grid.build(wp.array(POINTS[:5], wp.vec3d), 2.0)

    start = torch.tensor(POINTS, requires_grad=True)
    push_apart_in_torch(push_apart_in_torch(push_apart_in_torch(start))).backward(torch.tensor(POINTS))
    for _ in range(2):
        tape.zero()
        tape.backward(grads={states[-1]: wp.array(POINTS, wp.vec3d)})
        np.testing.assert_allclose(states[0].grad.numpy(), start.grad, rtol=1e-10, atol=1e-12)

    five, moved = wp.array(POINTS[:5], wp.vec3d), wp.zeros(5, wp.vec3d)  # The grid is left as it was last built.
    wp.launch(push_apart, 5, [grid, five, moved])
    np.testing.assert_allclose(moved.numpy(), push_apart_in_torch(torch.tensor(POINTS[:5])), rtol=1e-12)
