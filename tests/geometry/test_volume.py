"""Volumes hold what they were given, and sample it as SciPy does."""

import gc
import pickle
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates
from volume_probes import bytes_of, indices_at, records_of, sample, store, values_at

import treadle as wp
from treadle import Volume
from treadle.geometry.nanovdb import layout

FAR = [[2**20, -(2**20), 2**20]]  # A tile there makes the grid too wide for a directory.
SHEAR = np.array([[0.0, -2.0, 0.5], [1.5, 0.0, 0.0], [0.25, 0.0, 3.0]])
layouts = pytest.mark.parametrize("extra", [[], FAR], ids=["directory", "tree"])


def interpolated(dense, points, background):
    """SciPy's trilinear samples, and their slopes from differences along each axis of the cell."""

    def at(where):
        return map_coordinates(dense, where.T, np.float64, order=1, mode="grid-constant", cval=background)

    points = points.astype(np.float64)
    lows = [np.where(axis, np.floor(points), points) for axis in np.eye(3)]
    return at(points), np.stack([at(low + axis) - at(low) for low, axis in zip(lows, np.eye(3), strict=True)], -1)


@layouts
@pytest.mark.parametrize("corner", [(0, 0, 0), (-16, 112, 4080)], ids=["one node", "across all nodes"])
def test_sparse_samples_match_scipy(device, extra, corner):
    rng = np.random.default_rng(1)
    kept = rng.random((4, 4, 4)) < 0.6
    is_stored = np.kron(kept, np.ones((8, 8, 8))).astype(bool)
    dense = np.where(is_stored, rng.normal(size=is_stored.shape), 2.5).astype(np.float32)
    volume = Volume.allocate_by_tiles([*(8 * np.argwhere(kept) + corner), *extra], 1.0, bg_value=2.5)
    assert volume._published.has_directory == (not extra)
    store(volume, np.argwhere(is_stored) + corner, dense[is_stored])

    points = rng.integers(-20 * 64, 52 * 64, (3001, 3)) / 64
    values, slopes = sample(volume, points + corner)
    expected, expected_slopes = interpolated(dense, points, 2.5)
    np.testing.assert_allclose(values, expected, atol=2e-6)
    np.testing.assert_allclose(slopes, expected_slopes, atol=4e-6)

    values, slopes = sample(volume, points + corner, Volume.CLOSEST)
    nearest = np.trunc(points + corner + np.copysign(0.5, points + corner)) - corner
    np.testing.assert_array_equal(values, interpolated(dense, nearest, 2.5)[0])
    assert not slopes.any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 3, 17), (130, 2, 8), (0, 4, 4)])
def test_a_dense_array_keeps_its_values_and_is_padded_with_the_background(shape):
    dense = np.random.default_rng(2).normal(size=shape)
    volume = Volume.load_from_numpy(dense, (1, 2, 3), (0.5, 1, 2), bg_value=-7.0)
    padded = np.pad(dense.astype(np.float32), 9, constant_values=-7)
    np.testing.assert_array_equal(values_at(volume, np.argwhere(np.ones_like(padded)) - 9), padded.ravel())
    assert volume.get_voxel_size() == (0.5, 1, 2)
    assert list(volume.get_grid_info().translation) == [1, 2, 3]
    assert volume.get_tile_count() == np.prod(np.ceil(np.divide(shape, 8)))


@wp.kernel
def store_and_read(volume: wp.uint64, given: wp.array[Any], out: wp.array[Any]):
    wp.volume_store(volume, -1, 7, 0, given[0])
    out[0] = wp.volume_lookup(volume, -1, 7, 0, dtype=out.dtype)
    out[1] = wp.volume_lookup(volume, -1, 7, 1, dtype=out.dtype)
    out[2] = wp.volume_lookup(volume, 500, 7, 1, dtype=out.dtype)


@pytest.mark.parametrize("dtype", layout.VALUE_TYPES, ids=lambda dtype: dtype.__name__)
def test_every_type_is_stored_and_read(dtype):
    volume = Volume.allocate_by_tiles([[-1, 0, 0], [-9, 0, 0]], 1.0, bg_value=dtype(3))
    value = wp.array(np.arange(5, 5 + np.prod(dtype._shape_, dtype=int)).reshape(1, *dtype._shape_), dtype)
    out = wp.zeros(3, dtype)
    wp.launch(store_and_read, 1, [volume, value, out])
    assert volume.dtype is dtype and not volume.is_index
    assert (out.numpy()[0] == value.numpy()).all() and (out.numpy()[1:] == 3).all()


def test_vectors_integers_and_doubles_are_sampled():
    rng = np.random.default_rng(3)
    dense, point = rng.normal(size=(9, 9, 9, 3)).astype(np.float32), np.array([[7.25, 0.5, 7.75]])
    vectors = Volume.load_from_numpy(dense, bg_value=(1, 2, 3))

    @wp.kernel
    def read(volume: wp.uint64, uvw: wp.vec3, out: wp.array[wp.vec3], jacobian: wp.array[wp.mat33]):
        out[0] = wp.volume_sample_grad(volume, uvw, Volume.LINEAR, jacobian[0], dtype=wp.vec3)
        out[1] = wp.volume_sample_v(volume, uvw, Volume.CLOSEST)
        wp.volume_store_v(volume, 15, 0, 0, wp.vec3(4.0))
        out[2] = wp.volume_lookup_v(volume, 15, 0, 0) + wp.volume_lookup_v(volume, 16, 0, 0)

    out, jacobian = wp.zeros(3, wp.vec3), wp.zeros(1, wp.mat33)
    wp.launch(read, 1, [vectors, wp.vec3(point[0]), out, jacobian])
    values, rows = zip(*(interpolated(dense[..., n], point, n + 1) for n in range(3)), strict=True)
    np.testing.assert_allclose(out.numpy(), [np.concatenate(values), dense[7, 1, 8], [5, 6, 7]], atol=1e-6)
    np.testing.assert_allclose(jacobian.numpy()[0], np.concatenate(rows), atol=1e-6)

    integers = Volume.load_from_numpy(np.arange(8).reshape(2, 2, 2), bg_value=-1)
    wp.volume_store_i(integers.id, 0, 0, 0, 2**31 - 1)
    assert wp.volume_sample_i(integers.id, wp.vec3(0.5, 0.4, 0.9)) == 5
    assert [wp.volume_lookup_i(integers.id, i, 0, 0) for i in (-1, 0, 1)] == [-1, 2**31 - 1, 4]
    with pytest.raises(ValueError, match="only floats can be interpolated"):
        wp.volume_sample(integers.id, wp.vec3(), Volume.LINEAR, int)

    doubles, x = Volume.allocate([0, 0, 0], [0, 0, 0], 1.0, wp.float64(0.1)), float(np.float32(-1e-9))
    wp.volume_store(doubles.id, 0, 0, 0, wp.float64(1.1))
    assert wp.volume_sample(doubles.id, wp.vec3(x, 0, 0), Volume.LINEAR, wp.float64) == pytest.approx(1.1 + x, 1e-14)


coordinates = st.integers(-20, 20) | st.sampled_from([-4097, -4096, -129, 127, 128, 4095, 4096, 2**31 - 1, -(2**31)])


@given(st.lists(st.tuples(coordinates, coordinates, coordinates), max_size=12), st.booleans())
def test_indices_number_exactly_the_allocated_voxels(points, by_tiles):
    volume = Volume.allocate_by_tiles(points, 1.0, None) if by_tiles else Volume.allocate_by_voxels(points, 1.0)
    tiles = {tuple(each & ~7 for each in point) for point in points}
    wanted = (
        {(x + i, y + j, z + k) for x, y, z in tiles for i, j, k in np.ndindex(8, 8, 8)} if by_tiles else set(points)
    )
    voxels = list(map(tuple, volume.get_voxels().numpy().tolist()))
    assert volume.is_index and volume.dtype is None
    assert sorted(voxels) == sorted(wanted) and volume.get_voxel_count() == len(wanted)
    assert sorted(map(tuple, volume.get_tiles().numpy().tolist())) == sorted(tiles)
    queries = [*voxels, (0, 0, 0), *((x ^ step, y, z ^ step) for x, y, z in points for step in (1, 8, 128, 4096))]
    numbers = {voxel: index for index, voxel in enumerate(voxels)}
    assert indices_at(volume, queries).tolist() == [numbers.get(query, -1) for query in queries]


@wp.kernel
def sample_field(
    volume: wp.uint64,
    points: wp.array[wp.vec3],
    mode: int,
    data: wp.array[float],
    values: wp.array[float],
    slopes: wp.array[wp.vec3],
):
    i = wp.tid()
    values[i] = wp.volume_sample_grad_index(volume, points[i], mode, data, 2, slopes[i])


@layouts
def test_an_index_grid_samples_an_array(device, extra):
    rng = np.random.default_rng(4)
    dense = np.where(rng.random((20, 20, 20)) < 0.5, rng.normal(size=(20, 20, 20)), 2).astype(np.float32)
    volume = Volume.allocate_by_voxels([*(np.argwhere(dense != 2) - 10), *extra], 1.0)
    data = wp.array(dense[*np.clip(volume.get_voxels().numpy() + 10, 0, 19).T])
    points = rng.integers(-2 * 63, 22 * 63, (999, 3)).astype(np.float32) / 63 - 10
    values, slopes = wp.zeros(999), wp.zeros(999, wp.vec3)
    for mode, where in ((Volume.CLOSEST, np.rint(points)), (Volume.LINEAR, points)):
        wp.launch(sample_field, 999, [volume, wp.array(points, wp.vec3), mode, data, values, slopes])
        expected, expected_slopes = interpolated(dense, where.astype(float) + 10, 2)
        np.testing.assert_allclose(values.numpy(), expected, atol=2e-6)
        np.testing.assert_allclose(slopes.numpy(), mode * expected_slopes, atol=4e-6)
    with pytest.raises(IndexError, match="`voxel_data`, which has size 5"):
        wp.launch(sample_field, 999, [volume, wp.array(points, wp.vec3), mode, data[:5], values, slopes])
        wp.synchronize()


@pytest.mark.parametrize("dtype", [wp.float16, wp.vec2d, wp.mat22, wp.uint8], ids=lambda dtype: dtype.__name__)
def test_the_array_of_an_index_grid_may_have_any_type(dtype):
    volume, mode = Volume.allocate_by_voxels([[0, 0, 0]], 1.0), Volume.CLOSEST if dtype is wp.uint8 else Volume.LINEAR
    value = wp.volume_sample_index(volume.id, wp.vec3(0.25, 0, 0), mode, wp.full(1, 8, dtype), dtype(4))
    assert (np.asarray(value) == (7 if mode else 8)).all()


@pytest.mark.parametrize("background", [np.inf, -np.inf, 3e38, 0.3])
def test_any_background_is_sampled_exactly(background):
    volume = Volume.load_from_numpy(np.ones((8, 8, 8)), bg_value=background)
    values = sample(volume, [[50.3, 50.4, 50.7], [7.5, 1.5, 1.5], [-0.5, 1.5, 1.5], [np.nan, 0, 0]])[0]
    assert values[0] == np.float32(background)
    np.testing.assert_allclose(values[1:], [(1 + background) / 2] * 2 + [np.nan], rtol=1e-6)


def test_any_affine_transform_maps_both_ways():
    shift, point = np.array([0.1, -20.0, 3.0]), np.array([4.3, -7.1, 9.2])
    volume = Volume.allocate_by_voxels([SHEAR @ point + shift], transform=wp.mat33(SHEAR), translation=shift)
    assert volume.get_voxels().numpy().tolist() == [[4, -7, 9]]
    np.testing.assert_array_equal(volume.get_grid_info().transform_matrix, SHEAR)

    @wp.kernel
    def convert(volume: wp.uint64, p: Any, out: wp.array[Any]):
        out[0], out[1] = wp.volume_index_to_world(volume, p), wp.volume_index_to_world_dir(volume, p)
        out[2], out[3] = wp.volume_world_to_index(volume, p), wp.volume_world_to_index_dir(volume, p)

    expected = [SHEAR @ point + shift, SHEAR @ point, *np.linalg.solve(SHEAR, np.stack([point - shift, point], 1)).T]
    for dtype, tolerance in ((wp.vec3f, 1e-5), (wp.vec3d, 1e-13)):
        out = wp.zeros(4, dtype)
        wp.launch(convert, 1, [volume, dtype(point), out])
        np.testing.assert_allclose(out.numpy(), expected, atol=tolerance, rtol=0)


def test_a_box_is_rounded_out_to_tiles():
    def tiles(*args, **kwargs):
        return Volume.allocate(*args, **kwargs).get_tiles().numpy().tolist()

    assert tiles([-1, 0, 0], [8, 7, 0], 0.5) == [[-8, 0, 0], [0, 0, 0], [8, 0, 0]]
    assert tiles([1, 0, 0], [4.8, 0, 0], 0.5, translation=(1, 0, 0), points_in_world_space=True) == [
        [0, 0, 0],
        [8, 0, 0],
    ]


def test_points_may_be_tensors_and_may_be_masked():
    torch = pytest.importorskip("torch")
    points = torch.tensor([[0.5, -0.5, 2.5], [np.nan, 0, 0], [0.49, 9, 9]], requires_grad=True)
    volume = Volume.allocate_by_voxels(points, 1.0, point_mask=torch.tensor([1, 0, 2]))
    out = torch.zeros((2, 3), dtype=torch.int32)
    assert volume.get_voxels(out) is out and out.tolist() == [[1, -1, 3], [0, 9, 9]]
    assert volume.get_tiles(wp.zeros(2, wp.vec3i)).numpy().tolist() == [[0, -8, 0], [0, 8, 8]]


def test_an_empty_grid_misses_everywhere(device):
    points = np.float32([[0, 0, 0], [-0.3, 7.5, 1e9], [-1e30, 1e30, 3]])
    volume = Volume.allocate_by_tiles(wp.zeros(0, wp.vec3i), 1.0, bg_value=0.3)
    store(volume, [[0, 0, 0]], [5.0])
    values, slopes = sample(volume, points)
    assert (values == np.float32(0.3)).all() and not slopes.any()
    assert indices_at(volume, [[0, 0, 0]]) == -1 and volume.get_active_stats() == (0, 0, 0, 0)

    values, slopes, indexed = wp.zeros(3), wp.zeros(3, wp.vec3), Volume.allocate_by_voxels([], 1.0)
    wp.launch(sample_field, 3, [indexed, wp.array(points, wp.vec3), Volume.LINEAR, wp.zeros(0), values, slopes])
    assert (values.numpy() == 2).all() and indexed.get_voxels().shape == (0, 3)


@layouts
def test_wild_positions_and_stores_outside_the_tiles_are_harmless(device, extra):
    volume = Volume.allocate_by_tiles([[0, 0, 0], *extra], 1.0, bg_value=1.0)
    before = bytes_of(volume)
    store(volume, [[8, 0, 0], [200, 0, 0], [-1, 0, 0], [2**31 - 1] * 3, [-(2**31)] * 3], [9.0] * 5)
    np.testing.assert_array_equal(bytes_of(volume), before)
    wild = np.float32([[3e38, -3e38, 2**31], [np.nan, 0, 0], [0, np.inf, -np.inf]])
    np.testing.assert_array_equal(sample(volume, wild)[0], [1, np.nan, np.nan])


@pytest.mark.parametrize("has_root_tile", [False, True])
def test_constant_tiles_of_every_level_are_read(has_root_tile):
    grid = bytes_of(Volume.allocate_by_tiles([[0, 0, 0], *([[4096, 0, 0]] * has_root_tile)], 1.0, bg_value=1.0))
    parts = records_of(grid)
    parts["lower"]["slots"]["value"][0, 1], parts["upper"]["slots"]["value"][0, 1] = 2, 3
    if has_root_tile:  # It takes the place of the second branch.
        parts["tiles"]["child"][1], parts["tiles"]["value"][1], parts["tree"]["counts"] = 0, 4, 1
    volume = Volume(wp.array(grid))
    voxels = [[7, 7, 7], [7, 7, 8], [0, 0, 15], [0, 0, 16], [0, 0, 128], [127, 127, 255], [0, 0, 256], [8191, 4095, 0]]
    store(volume, voxels[1:], [9.0] * 7)
    assert values_at(volume, voxels).tolist() == [1, 2, 2, 1, 3, 3, 1, 4 if has_root_tile else 1]
    assert sample(volume, [[1, 1, 7.5], [1, 1, 127.25]])[0].tolist() == [1.5, 1.5]
    assert volume._published.has_directory != has_root_tile and (indices_at(volume, voxels[1:]) == -1).all()


def test_a_grid_may_be_one_tile_of_the_root(device):
    grid = bytes_of(Volume.allocate_by_tiles([[0, 0, 0]], 1.0, bg_value=1.0))
    parts = records_of(grid)
    parts["tiles"]["child"], parts["tiles"]["value"], parts["tree"]["counts"] = 0, 4, 0
    assert sample(Volume(wp.array(grid)), [[9, 9, 9], [-0.5, 9, 9], [-9, 9, 9]])[0].tolist() == [4, 2.5, 1]


@layouts
def test_writing_over_the_grid_changes_only_values(device, extra, tmp_path):
    volume = Volume.allocate_by_tiles([[0, 0, 0], [-200, 5, 5], *extra], 1.0)
    voxels = volume.get_voxels().numpy()
    volume.array().fill_(0x41)
    assert (values_at(volume, [*voxels, [99, 99, 99]]) == np.frombuffer(b"AAAA", np.float32)).all()
    np.testing.assert_array_equal(indices_at(volume, voxels), np.arange(len(voxels)))
    with pytest.raises(ValueError, match="not a NanoVDB grid"):
        volume.save_to_nvdb(tmp_path / "scribbled.nvdb")
    assert not list(tmp_path.iterdir())


def test_memory_is_shared_only_when_that_is_asked_for(device):
    first = Volume.allocate([0, 0, 0], [1, 1, 1], 1.0)
    data = first.array()
    copied, shared, addressed = Volume(data), Volume(data, copy=False), Volume.load_from_address(data.ptr)
    store(first, [[1, 2, 3]], [5.0])
    del first, data
    gc.collect()
    assert [values_at(each, [[1, 2, 3]])[0] for each in (copied, shared, addressed)] == [0, 5, 5]


def test_a_read_only_grid_refuses_stores():
    grid = bytes_of(Volume.allocate([0, 0, 0], [1, 1, 1], 1.0, 3.0))
    grid.flags.writeable = False
    volume = Volume(grid, copy=False)
    with pytest.raises(ValueError, match="read-only"):
        store(volume, [[0, 0, 0]], [1.0])
    assert values_at(volume, [[0, 0, 0]]) == 3


def test_a_rebuild_keeps_the_id_and_respects_its_limits(device):
    status = wp.full(1, 99, wp.uint32)
    volume = Volume.allocate_by_voxels([[1, 2, 3]], 2.0, max_active_voxels=3, max_lower_nodes=1, status=status)
    id_ = volume.id
    assert volume.get_rebuild_info() == ("voxels", 3, 3, 1, 1) and status.numpy() == Volume.REBUILD_SUCCESS
    assert volume.rebuild([[2.0, 2.0, 2.0], [40.0, 0.0, 0.0]]) is None
    assert volume.id == id_ and indices_at(volume, [[1, 2, 3], [1, 1, 1], [20, 0, 0]]).tolist() == [-1, 0, 1]
    assert volume.get_voxels().numpy().tolist() == [[1, 1, 1], [20, 0, 0], [0, 0, 0]]
    assert volume.get_active_stats() == (2, 2, 1, 1)

    too_many = [[0, 0, 0], [0, 0, 1], [0, 0, 2], [0, 0, 128]]
    with pytest.raises(ValueError, match="needs 4 voxels, but the volume has room for 3"):
        volume.rebuild(too_many)
    assert indices_at(volume, [[20, 0, 0]]) == 1
    assert volume.rebuild(too_many, status) is status
    assert status.numpy() == Volume.REBUILD_VOXEL_CAPACITY_EXCEEDED | Volume.REBUILD_LOWER_CAPACITY_EXCEEDED
    assert volume.get_active_stats() == (0, 0, 0, 0) and indices_at(volume, [[20, 0, 0]]) == -1
    assert volume.rebuild([[np.nan, 0, 0]], status).numpy() == Volume.REBUILD_INVALID_INPUT


def test_graphs_may_sample_but_not_build(device):
    volume = Volume.allocate_by_voxels([[0, 0, 0]], 1.0, rebuildable=True)
    arguments = [wp.zeros(1, wp.vec3), Volume.LINEAR, wp.full(1, 7.0), values := wp.zeros(1), wp.zeros(1, wp.vec3)]
    with wp.ScopedCapture() as capture:
        wp.launch(sample_field, 1, [volume.id, *arguments])
        for build in (lambda: volume.rebuild([[1, 1, 1]]), lambda: Volume.load_from_numpy(np.ones((1, 1, 1)))):
            with pytest.raises(NotImplementedError, match="a Volume is built on the host, which a graph cannot"):
                build()
    wp.capture_launch(capture.graph)
    assert values.numpy() == 7
    volume.rebuild([[5, 5, 5]])
    wp.capture_launch(capture.graph)
    assert values.numpy() == 2


def test_mistakes_in_kernels_raise():
    integers, indexed = Volume.allocate([0] * 3, [0] * 3, 1.0, 0), Volume.allocate_by_voxels([[0, 0, 0]], 1.0)
    with pytest.raises(TypeError, match=r"(?s)holds int32 values, not float32.*volume_sample_grad_f"):
        sample(integers, [[0, 0, 0]])
    with pytest.raises(TypeError, match="is an index grid"):
        store(indexed, [[0, 0, 0]], [1.0])
    with pytest.raises(ValueError, match="2 is not a sampling mode"):
        sample(Volume.allocate([0] * 3, [0] * 3, 1.0), [[0, 0, 0]], 2)
    with pytest.raises(TypeError, match=r"a volume holds one of float32, .*, not int8"):
        wp.volume_lookup(integers.id, 0, 0, 0, wp.int8)

    @wp.kernel
    def wrong_slope(volume: wp.uint64):
        slope = wp.vec3()
        wp.volume_sample_grad(volume, wp.vec3(), Volume.LINEAR, slope, wp.vec4)

    with pytest.raises(wp.CompileError, match=r"needs `grad` to be .*\(4, 3\).* for vec4f values, not vec3f"):
        wp.launch(wrong_slope, 1, [integers])
    dead = indexed.id
    del indexed
    gc.collect()
    with pytest.raises(wp.HandleError, match="not the ID of a Volume"):
        wp.volume_voxel_count(dead)


ORIGIN = [[0, 0, 0]]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Volume.allocate_by_tiles(ORIGIN), ValueError, "either `voxel_size` or `transform`"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, transform=SHEAR), ValueError, "not both"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, (1, 0, 1)), ValueError, "must be positive"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, np.nan), ValueError, "must be finite"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, "1"), TypeError, "must hold real numbers"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, transform=np.ones((3, 3))), ValueError, "must have an inverse"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, transform=np.eye(4)), ValueError, r"shape \(3, 3\)"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, True), TypeError, "`bg_value` must be"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, [1, 2]), TypeError, "`bg_value` must be"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, 2**40), OverflowError, "int32"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, max_tiles=0), ValueError, "`max_tiles` .* at least 1"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, max_tiles=2.5), TypeError, "`max_tiles` .* an integer"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, max_tiles=2**32), ValueError, "`max_tiles` .* a uint32"),
        (lambda: Volume.allocate_by_tiles(None, 1.0, rebuildable=True), TypeError, "`tile_points` must hold"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, point_mask=[1, 1]), ValueError, "`point_mask` must have"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0, status=wp.zeros(1)), TypeError, "`status`"),
        (lambda: Volume.allocate_by_tiles(ORIGIN, 1.0).rebuild(ORIGIN), RuntimeError, "rebuildable=True"),
        (lambda: Volume.allocate_by_voxels([[0, 0]], 1.0), ValueError, "N x 3"),
        (lambda: Volume.allocate_by_voxels([[0, np.nan, 0]], 1.0), ValueError, "not three int32s"),
        (lambda: Volume.allocate_by_voxels([[0, 2**31, 0]], 1.0), ValueError, "not three int32s"),
        (lambda: Volume.allocate_by_voxels(4096 * np.argwhere(np.ones((40, 40, 40))), 1.0), ValueError, "too large"),
        (lambda: Volume.allocate_by_voxels(ORIGIN, 1.0).get_voxels(wp.zeros(1, wp.vec3)), TypeError, "vec3i"),
        (lambda: Volume.allocate_by_voxels(ORIGIN, 1.0).get_tiles(wp.zeros(0, wp.vec3i)), ValueError, "at least 1"),
        (lambda: Volume.allocate([1, 0, 0], [0, 0, 0], 1.0), ValueError, "must not exceed"),
        (lambda: Volume.allocate([-1e9] * 3, [1e9] * 3, 1.0), ValueError, "too large"),
        (lambda: Volume.load_from_numpy(np.ones((2, 2))), ValueError, r"\(X, Y, Z\)"),
        (lambda: Volume.load_from_numpy(np.full((1, 1, 1), 0.5), bg_value=0), ValueError, "cannot hold 0.5"),
        (lambda: Volume.load_from_address(0), ValueError, "null"),
        (lambda: Volume(wp.zeros(9999, wp.uint8)), ValueError, "not a NanoVDB grid"),
        (lambda: Volume(wp.zeros(9999, wp.uint8)[1:], copy=False), ValueError, "aligned"),
        (lambda: pickle.dumps(Volume.allocate_by_voxels(ORIGIN, 1.0)), TypeError, "pickled"),
    ],
)
def test_bad_arguments_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
