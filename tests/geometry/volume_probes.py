"""Kernels that several volume tests share, and grids that only other programs would make."""

import numpy as np

import treadle as wp
from treadle.geometry.nanovdb import layout
from treadle.geometry.nanovdb.layout import GRID, TREE


@wp.kernel
def _sample(
    volume: wp.uint64, points: wp.array[wp.vec3], mode: int, values: wp.array[float], slopes: wp.array[wp.vec3]
):
    i = wp.tid()
    slope = wp.vec3(9.0)
    values[i] = wp.volume_sample_grad_f(volume, points[i], mode, slope)
    slopes[i] = slope


@wp.kernel
def _index(volume: wp.uint64, voxels: wp.array[wp.vec3i], indices: wp.array[int]):
    i = wp.tid()
    indices[i] = wp.volume_lookup_index(volume, voxels[i].x, voxels[i].y, voxels[i].z)


@wp.kernel
def store_kernel(volume: wp.uint64, voxels: wp.array[wp.vec3i], values: wp.array[float]):
    i = wp.tid()
    wp.volume_store_f(volume, voxels[i].x, voxels[i].y, voxels[i].z, values[i])


def sample(volume, points, mode=wp.Volume.LINEAR):
    values, slopes = wp.zeros(len(points)), wp.zeros(len(points), wp.vec3)
    wp.launch(_sample, len(points), [volume.id, wp.array(points, wp.vec3), mode, values, slopes])
    return values.numpy(), slopes.numpy()


def values_at(volume, voxels):
    return sample(volume, np.asarray(voxels, np.float32), wp.Volume.CLOSEST)[0]


def indices_at(volume, voxels):
    indices = wp.zeros(len(voxels), int)
    wp.launch(_index, len(voxels), [volume.id, wp.array(voxels, wp.vec3i), indices])
    return indices.numpy()


def store(volume, voxels, values):
    wp.launch(store_kernel, len(voxels), [volume.id, wp.array(voxels, wp.vec3i), wp.array(values, float)])


def bytes_of(volume):
    return np.array(volume.array().numpy())


def records_of(grid):
    """Writable views of the parts of a grid's bytes, by name."""
    header, tree = np.frombuffer(grid, GRID, 1), np.frombuffer(grid, TREE, 1, GRID.itemsize)
    type_, (*starts, root_at) = layout.TYPES[header["type"][0]], GRID.itemsize + tree["offsets"][0]
    root = np.frombuffer(grid, type_.root, 1, root_at)
    tiles = np.frombuffer(grid, type_.root_tile, root["tile_count"][0], root_at + root.itemsize)
    parts = {"header": header, "tree": tree, "root": root, "tiles": tiles}
    for level, at, count in zip((layout.LEAF, layout.LOWER, layout.UPPER), starts, tree["counts"][0], strict=True):
        parts[level.name] = np.frombuffer(grid, type_.nodes[level], count, at)
    if count := header["feature_count"][0]:
        parts["features"] = np.frombuffer(grid, layout.FEATURE, count, header["features_at"][0])
    return parts


def with_feature(grid, name, values):
    """`grid` with a feature array of float32."""
    entry = np.zeros(1, layout.FEATURE)
    entry["at"], entry["count"], entry["value_size"] = entry.itemsize, len(values), 4
    entry["type"], entry["name"] = layout.VALUE_TYPES[wp.float32].code, name
    data = np.float32(values).view(np.uint8)
    whole = np.concatenate([grid, entry.view(np.uint8), data, np.zeros(-len(data) % 32, np.uint8)])
    header = records_of(whole)["header"]
    header["features_at"], header["feature_count"], header["size"] = len(grid), 1, len(whole)
    return whole


def in_sequence(*grids):
    """One buffer of named grids."""
    for index, grid in enumerate(grids):
        header = records_of(grid)["header"]
        header["index"], header["count"], header["name"] = index, len(grids), f"grid {index}"
    return np.concatenate(grids)
