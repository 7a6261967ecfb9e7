"""Procedural meshes, and answers to queries by brute force in float64."""

import numpy as np

import treadle as wp


def torus(side=12, bumps=0.04):
    """Closed, with its faces turned outwards."""
    u, v = np.meshgrid(*[np.linspace(0, 2 * np.pi, side, endpoint=False)] * 2, indexing="ij")
    tube = 0.3 + bumps * np.sin(3 * u) * np.cos(2 * v)
    ring = 0.7 + tube * np.cos(v)
    points = np.stack([ring * np.cos(u), ring * np.sin(u), tube * np.sin(v)], -1).reshape(-1, 3)
    a = np.arange(side * side).reshape(side, side)
    b, d = np.roll(a, -1, 0), np.roll(a, -1, 1)
    c = np.roll(b, -1, 1)
    return points.astype(np.float32), np.stack([a, b, c, a, c, d], -1).reshape(-1, 3).astype(np.int32)


def cube():
    points = np.array([(x, y, z) for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)], np.float32)
    sides = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
    return points, np.array([face for a, b, c, d in sides for face in ((a, b, c), (a, c, d))], np.int32)


def soup(rng, count, size):
    corners = rng.uniform(-1, 1, (count, 1, 3)) + size * rng.uniform(-1, 1, (count, 3, 3))
    return corners.reshape(-1, 3).astype(np.float32), np.arange(3 * count, dtype=np.int32).reshape(-1, 3)


def vectors(values, **options):
    return wp.array(np.asarray(values, np.float32).reshape(-1, 3), dtype=wp.vec3, **options)


def integers(values):
    return wp.array(np.asarray(values, np.int32).ravel(), dtype=int)


def make_mesh(points, faces, **options):
    return wp.Mesh(vectors(points), integers(faces), **options)


def run(kernel, result_type, *arguments):
    """Launches a thread for each row of the NumPy arguments, and gives the last parameter."""
    count = next(len(each) for each in arguments if isinstance(each, np.ndarray))
    results = wp.zeros(count, dtype=result_type)
    wp.launch(kernel, count, [*(vectors(a) if isinstance(a, np.ndarray) else a for a in arguments), results])
    return results.numpy()


def dot(a, b):
    return (a * b).sum(-1)


def corners_of(points, faces):
    return np.moveaxis(np.asarray(points, float)[faces], 1, 0)


def position(points, faces, found):
    a, b, c = corners_of(points, faces[found["face"]])
    u, v = found["u"][:, None].astype(float), found["v"][:, None].astype(float)
    return u * a + v * b + (1 - u - v) * c


def segment_distances(p, a, b):
    along = np.clip(dot(p - a, b - a) / np.maximum(dot(b - a, b - a), 1e-300), 0, 1)
    return np.linalg.norm(a + along[..., None] * (b - a) - p, axis=-1)


def distances(points, faces, queries):
    """From each query to each face."""
    (a, b, c), p = corners_of(points, faces), np.asarray(queries, float)[:, None]
    edges, normal = ((a, b), (b, c), (c, a)), np.cross(b - a, c - a)
    is_above = np.all([dot(np.cross(end - start, p - start), normal) > 0 for start, end in edges], axis=0)
    height = np.abs(dot(p - a, normal)) / np.maximum(np.linalg.norm(normal, axis=-1), 1e-300)
    return np.where(is_above, height, np.min([segment_distances(p, *edge) for edge in edges], axis=0))


def ray_times(points, faces, starts, directions):
    """For each ray and face: the t of the hit or infinity, and how far the hit or miss is from being the other."""
    a, b, c = corners_of(points, faces)
    gap, direction = np.asarray(starts, float)[:, None] - a, np.asarray(directions, float)[:, None]
    normal, turned = np.cross(b - a, c - a), np.cross(gap, direction)
    with np.errstate(all="ignore"):
        scale = -1 / dot(direction, normal)
        t, v, w = dot(gap, normal) * scale, dot(turned, c - a) * scale, -dot(turned, b - a) * scale
        margin = np.nan_to_num(np.min([t, v, w, 1 - v - w], axis=0), nan=-1.0)
    return np.where(margin >= 0, t, np.inf), np.abs(margin)


def winding_numbers(points, faces, queries):
    a, b, c = corners_of(points, faces)[:, None] - np.asarray(queries, float)[:, None]
    a, b, c = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (a, b, c))
    return np.arctan2(dot(a, np.cross(b, c)), 1 + dot(a, b) + dot(b, c) + dot(c, a)).sum(1) / (2 * np.pi)
