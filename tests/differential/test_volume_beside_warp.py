"""Volumes agree with Warp's, and each library opens the other's files."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import treadle

warp = pytest.importorskip("warp")

INSTALLED = sorted(Path(warp.__file__).parent.rglob("*.nvdb"))
CODECS = ["none", "zip", *["blosc"] * bool(importlib.util.find_spec("blosc"))]
SHEAR = [0.0, -2.0, 0.5, 1.5, 0.0, 0.0, 0.25, 0.0, 3.0]
KINDS = {"float": 0, "Vec3f": 1, "int32": 2, "Index": 3, "OnIndex": 3}


def _probe(wp):
    @wp.kernel(module="unique", enable_backward=False)
    def probe(volume: wp.uint64, kind: int, data: wp.array[float], points: wp.array[wp.vec3], out: wp.array2d[wp.vec3]):
        i = wp.tid()
        p = points[i]
        slope = wp.vec3()
        out[i, 0] = wp.volume_index_to_world(volume, p)
        out[i, 1] = wp.volume_world_to_index(volume, p)
        index = wp.volume_lookup_index(volume, int(p[0]), int(p[1]), int(p[2]))
        out[i, 2] = wp.vec3(float(index % 1000), float(index / 1000), float(wp.volume_voxel_count(volume)))
        if kind == 0:
            out[i, 3][0] = wp.volume_sample_grad_f(volume, p, wp.Volume.LINEAR, slope)
            out[i, 3][1] = wp.volume_sample_f(volume, p, wp.Volume.CLOSEST)
        elif kind == 1:
            out[i, 3] = wp.volume_sample_v(volume, p, wp.Volume.LINEAR)
        elif kind == 2:
            out[i, 3][0] = float(wp.volume_sample_i(volume, p))
        else:
            out[i, 3][0] = wp.volume_sample_grad_index(volume, p, wp.Volume.LINEAR, data, 0.5, slope)
        out[i, 4] = slope

    return probe


PROBES = {wp: _probe(wp) for wp in (warp, treadle)}


def assert_alike(ours, theirs):
    assert ours.get_grid_info()[:5] == theirs.get_grid_info()[:5]
    assert ours.get_active_stats() == theirs.get_active_stats() and ours.is_index == theirs.is_index
    np.testing.assert_allclose(ours.get_voxel_size(), theirs.get_voxel_size(), rtol=1e-7)
    np.testing.assert_array_equal(*(np.ravel(each.get_grid_info().transform_matrix) for each in (ours, theirs)))
    np.testing.assert_array_equal(ours.get_tiles().numpy(), theirs.get_tiles().numpy())
    np.testing.assert_array_equal(voxels := ours.get_voxels().numpy(), theirs.get_voxels().numpy())
    assert ours.get_feature_array_count() == theirs.get_feature_array_count()
    for index in range(ours.get_feature_array_count()):
        np.testing.assert_array_equal(ours.feature_array(index).numpy(), theirs.feature_array(index).numpy())

    rng = np.random.default_rng(0)
    steps = rng.integers(-8, 9, (2000, 3)) * rng.choice([0.125, 0.31, 2.5], (2000, 1))
    points, data, found = rng.choice(voxels, 2000) + steps, rng.random(len(voxels)), []
    for wp, volume in ((treadle, ours), (warp, theirs)):
        arrays = [wp.array(data, float, device="cpu"), wp.array(points, wp.vec3, device="cpu")]
        out = wp.zeros((2000, 5), wp.vec3, device="cpu")
        wp.launch(PROBES[wp], 2000, [volume.id, KINDS[volume.get_grid_info().type_str], *arrays, out], device="cpu")
        found.append(out.numpy())
    np.testing.assert_array_equal(found[0][:, 2], found[1][:, 2])
    for column in (0, 1, 3, 4):
        np.testing.assert_allclose(*(each[:, column] for each in found), atol=1e-6 * abs(found[1][:, column]).max())


def assert_all_alike(ours, theirs):
    kept = []  # Warp's later grids borrow the memory of the first.
    while theirs:
        assert_alike(ours, theirs)
        kept.append(theirs)
        ours, theirs = ours.load_next_grid(), theirs.load_next_grid()
    assert ours is None


@pytest.mark.parametrize("path", INSTALLED, ids=lambda path: path.name)
def test_we_read_the_files_that_warp_installs_and_it_reads_our_copies(path, tmp_path):
    ours = treadle.Volume.load_from_nvdb(path)
    for file in (path, ours.save_to_nvdb(tmp_path / "copy.nvdb")):
        assert_all_alike(ours, warp.Volume.load_from_nvdb(file.read_bytes(), "cpu"))


def _volumes(wp):
    rng = np.random.default_rng(1)
    points = rng.uniform(-30, 30, (300, 3))
    scattered = wp.array(points * np.where(np.arange(300) < 2, 400, 1)[:, None], wp.vec3, device="cpu")
    frame = {"transform": wp.mat33(*SHEAR), "translation": (1.0, -2.0, 0.5), "device": "cpu"}
    return [
        wp.Volume.load_from_numpy(rng.random((9, 20, 5)), (1.0, 2.0, 3.0), 0.3, 2.0, "cpu"),
        wp.Volume.load_from_numpy(rng.random((9, 4, 5, 3)), bg_value=(1.0, 2.0, 3.0), device="cpu"),
        wp.Volume.allocate([0.1, 0, 0], [3.75, 3.7, 9], 0.5, 7, (0.0, 0.0, -1.0), True, "cpu"),
        wp.Volume.allocate_by_tiles(wp.array(np.rint(points) / 2, wp.vec3, device="cpu"), 1.0, None, device="cpu"),
        wp.Volume.allocate_by_voxels(scattered, **frame),
    ]


def test_both_build_the_same_volumes_and_open_each_others_files(tmp_path):
    path = tmp_path / "volume.nvdb"
    for number, (ours, theirs) in enumerate(zip(_volumes(treadle), _volumes(warp), strict=True)):
        assert_alike(ours, theirs)
        for codec in CODECS if number == 0 else ["zip"]:
            assert_alike(ours, warp.Volume.load_from_nvdb(ours.save_to_nvdb(path, codec).read_bytes(), "cpu"))
            theirs.save_to_nvdb(path, codec)
            assert_alike(treadle.Volume.load_from_nvdb(path), theirs)


@pytest.mark.parametrize("name", ["uint32", "int64", "float64", "vec3d", "vec4f", "vec4d"])
def test_the_other_types_are_laid_out_as_warps_are(name):
    tiles = np.int32([[0, 0, 0], [-9, 200, 3]])
    volumes = [
        wp.Volume.allocate_by_tiles(wp.array(tiles, device="cpu"), 0.5, getattr(wp, name)(3), device="cpu")
        for wp in (treadle, warp)
    ]
    np.testing.assert_array_equal(*(volume.array().numpy()[736:] for volume in volumes))  # after the headers
