"""Seeded inputs that every library gets alike. They need only NumPy, since peers may live in other environments."""

import numpy as np

SAXPY_SIZE, WAVES_SIZE, BODIES, STENCIL_SIDE, ESCAPE_SIDE = 1 << 24, 1 << 21, 4096, 1024, 768


def noise(*shape, scale=1.0):
    return np.random.default_rng([*shape, int(100 * scale)]).uniform(-scale, scale, shape).astype(np.float32)


def saxpy():
    return noise(SAXPY_SIZE), noise(SAXPY_SIZE, scale=2)


def waves():
    return noise(WAVES_SIZE, scale=4)


def bodies():
    return noise(BODIES, 3)


def image():
    return noise(STENCIL_SIDE, STENCIL_SIDE)


def seed_for(*shape):
    """The gradient that a backward pass starts from, for an output of this shape."""
    return noise(*shape, scale=0.5)


def lattice(*sides):
    """The numbers of the nodes of a grid, and their jittered positions in space."""
    nodes = np.arange(np.prod(sides), dtype=np.int32).reshape(sides)
    points = noise(nodes.size, 3, scale=0.1)
    points[:, : len(sides)] += np.indices(sides).reshape(len(sides), -1).T
    return nodes, points


def cloth(side=512):
    """Points, and the two ends of each spring between neighbours."""
    nodes, points = lattice(side, side)
    pairs = (nodes[:, :-1], nodes[:, 1:]), (nodes[:-1], nodes[1:])
    return points, np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in pairs])


def tetrahedra(side=32):
    """Points, the corners of each tetrahedron, and the inverse of its matrix of edges at rest."""
    nodes, points = lattice(side, side, side)
    axes = np.eye(3, dtype=np.int32)
    edges = np.array([np.roll(axes, turn, 0)[::way].cumsum(0) for turn in range(3) for way in (1, -1)])
    steps = np.pad(edges @ [side * side, side, 1], [(0, 0), (1, 0)])
    corners = (nodes[:-1, :-1, :-1].reshape(-1, 1, 1) + steps).reshape(-1, 4).astype(np.int32)
    return points, corners, np.tile(np.linalg.inv(edges.transpose(0, 2, 1)), (len(corners) // 6, 1, 1))


def bumpy_torus(side=224):
    """The vertices and faces of a closed mesh of `2 * side**2` triangles."""
    u, v = np.meshgrid(*[np.linspace(0, 2 * np.pi, side, endpoint=False)] * 2, indexing="ij")
    tube = 0.3 + 0.04 * np.sin(9 * u) * np.cos(7 * v)
    ring = 0.7 + tube * np.cos(v)
    points = np.stack([ring * np.cos(u), ring * np.sin(u), tube * np.sin(v)], -1).reshape(-1, 3)
    a = np.arange(side * side, dtype=np.int32).reshape(side, side)
    b, d = np.roll(a, -1, 0), np.roll(a, -1, 1)
    c = np.roll(b, -1, 1)
    return points.astype(np.float32), np.stack([a, b, c, a, c, d], -1).reshape(-1, 3)


def _rays(starts, directions):
    return starts.astype(np.float32), (directions / np.linalg.norm(directions, axis=1)[:, None]).astype(np.float32)


def camera_rays(side=512):
    x, y = np.meshgrid(*[np.linspace(-1.1, 1.1, side)] * 2)
    eyes = np.tile([0.3, -1.2, 2.5], (x.size, 1))
    return _rays(eyes, np.stack([x, y, 0 * x], -1).reshape(-1, 3) - eyes)


def random_rays():
    return _rays(*noise(2, 1 << 17, 3))
