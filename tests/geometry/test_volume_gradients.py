"""Gradients of volume samples match torch's, and those that cannot be carried are not lost in silence."""

import numpy as np
import pytest
from volume_probes import store, store_kernel, values_at

import treadle as wp
from treadle import Volume
from treadle.tape import Forward

torch = pytest.importorskip("torch")

SHEAR, SHIFT = np.array([[0.0, -2.0, 0.5], [1.5, 0.0, 0.0], [0.25, 0.0, 3.0]]), np.array([1.0, -2.0, 0.5])
SIZE, COUNT = 16, 50
RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(SIZE, SIZE, SIZE)).astype(np.float32)
# Away from the planes between cells, where the slope jumps.
POINTS = (RNG.integers(-2, SIZE + 1, (COUNT, 3)) + RNG.uniform(0.1, 0.9, (COUNT, 3))).astype(np.float32)
SEEDS = RNG.normal(size=COUNT).astype(np.float32)


def trilinear(dense, points, background):
    padded = torch.nn.functional.pad(dense - background, [3] * 6) + background
    cells = points.detach().floor()
    steps = torch.tensor(list(np.ndindex(2, 2, 2)))[:, None]
    weights = torch.where(steps == 1, points - cells, 1 - (points - cells)).prod(-1)
    return (weights * padded[(cells.long() + 3 + steps).unbind(-1)]).sum(0)


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def assert_close(ours, expected):
    np.testing.assert_allclose(ours.numpy(), expected.detach().numpy(), atol=3e-5, rtol=1e-4)


@wp.kernel
def sample_world(volume: wp.uint64, points: wp.array[wp.vec3], out: wp.array[float]):
    i = wp.tid()
    slope = wp.vec3()
    out[i] = wp.volume_sample_grad_f(volume, wp.volume_world_to_index(volume, points[i]), Volume.LINEAR, slope)
    out[i] += wp.length_sq(slope)


def sheared_volume(extra=()):
    volume = Volume.allocate_by_tiles([*(8 * np.argwhere(np.ones((2, 2, 2)))), *extra], None, 0.5, SHIFT, None, SHEAR)
    store(volume, list(np.ndindex(DENSE.shape)), DENSE.ravel())
    return volume


def expected_gradient():
    world = leaf(POINTS @ SHEAR.T + SHIFT)
    index = (world - torch.tensor(SHIFT)) @ torch.tensor(np.linalg.inv(SHEAR)).T
    values = trilinear(torch.tensor(DENSE).double(), index, 0.5)
    (slopes,) = torch.autograd.grad(values.sum(), index, create_graph=True)
    return torch.autograd.grad(values + (slopes**2).sum(-1), world, torch.tensor(SEEDS))[0]


def taped_samples(volume):
    points = wp.array(POINTS @ SHEAR.T + SHIFT, wp.vec3, requires_grad=True)
    out = wp.zeros(COUNT, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(sample_world, COUNT, [volume.id, points, out])
    return tape, points, out


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extra", [[], [[2**20] * 3]], ids=["directory", "tree"])
def test_gradients_reach_the_position_through_the_value_and_the_slope(device, extra):
    tape, points, out = taped_samples(sheared_volume(extra))
    tape.backward(grads={out: wp.array(SEEDS)})
    assert_close(points.grad, expected_gradient())


def test_tangents_follow_the_position():
    volume, points, out = sheared_volume(), wp.array(POINTS @ SHEAR.T + SHIFT, wp.vec3), wp.zeros(COUNT)
    with Forward() as forward:
        forward.seed(points, wp.full(COUNT, wp.vec3(1.0, 2.0, -1.0)))
        wp.launch(sample_world, COUNT, [volume.id, points, out])
    assert_close(forward.tangent(out), expected_gradient() @ leaf([1, 2, -1]) / torch.tensor(SEEDS))


@pytest.mark.parametrize("change", ["store", "fill", "shared store"])
def test_a_later_write_does_not_change_the_gradient(device, change):
    volume = sheared_volume()
    tape, points, out = taped_samples(volume)
    if change == "fill":
        volume.array().zero_()
    else:
        target = volume if change == "store" else Volume(volume.array(), copy=False)
        store(target, list(np.ndindex(DENSE.shape)), np.zeros(DENSE.size))
    tape.backward(grads={out: wp.array(SEEDS)})
    assert_close(points.grad, expected_gradient())
    assert not values_at(volume, list(np.ndindex(DENSE.shape))).any()


@wp.kernel
def sample_field(
    volume: wp.uint64,
    points: wp.array[wp.vec3],
    mode: int,
    data: wp.array[float],
    background: wp.array[float],
    out: wp.array[float],
):
    i = wp.tid()
    out[i] = wp.volume_sample_index(volume, points[i], mode, data, background[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("mode", [Volume.CLOSEST, Volume.LINEAR])
def test_gradients_reach_the_data_of_an_index_grid_even_after_a_rebuild(device, mode):
    volume = Volume.allocate_by_voxels(np.argwhere(DENSE > -0.5), 1.0, rebuildable=True)
    voxels = tuple(volume.get_voxels().numpy().T)
    given = [POINTS, DENSE[voxels], [0.25]]
    points, data, background = (
        wp.array(values, dtype, requires_grad=True)
        for values, dtype in zip(given, (wp.vec3, float, float), strict=True)
    )
    out = wp.zeros(COUNT, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(sample_field, COUNT, [volume, points, mode, data, background, out])
    volume.rebuild([[0, 0, 0]])
    tape.backward(grads={out: wp.array(SEEDS)})

    leaves = where, values, outside = list(map(leaf, given))
    dense = outside.expand(DENSE.shape).index_put(tuple(map(torch.tensor, voxels)), values)
    result = trilinear(dense, where if mode == Volume.LINEAR else where.round(), outside)
    assert_close(out, result)
    for ours, expected in zip(
        (points, data, background), torch.autograd.grad(result, leaves, torch.tensor(SEEDS)), strict=True
    ):
        assert_close(ours.grad, expected)
    assert volume.get_active_stats().voxel_count == 1


@pytest.mark.filterwarnings("error")
def test_a_kernel_that_overwrites_what_it_sampled_is_differentiated_at_the_old_values():
    @wp.kernel
    def erode(volume: wp.uint64, point: wp.array[wp.vec3], out: wp.array[float]):
        out[0] = wp.volume_sample_f(volume, point[0], Volume.LINEAR)
        wp.volume_store_f(volume, 1, 0, 0, -5.0)
        out[0] += 10.0 * wp.volume_sample_f(volume, point[0], Volume.LINEAR)

    volume = Volume.load_from_numpy(np.reshape([1.0, 3.0], (2, 1, 1)))
    point, out = wp.array([[0.5, 0, 0]], wp.vec3, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(erode, 1, [volume.id, point, out])
    tape.backward(out)
    assert point.grad.numpy()[0, 0] == (3 - 1) + 10 * (-5 - 1)
    assert values_at(volume, [[1, 0, 0]]) == -5


@pytest.mark.parametrize("others", ["alone", "beside a mesh with gradients"])
def test_a_gradient_through_a_store_is_not_dropped_in_silence(others):
    volume, values = sheared_volume(), wp.ones(1, requires_grad=True)
    corners = wp.array(np.eye(3), wp.vec3, requires_grad=True)
    _mesh = None if others == "alone" else wp.Mesh(corners, wp.array([0, 1, 2], int))
    ids, out = wp.array([volume.id], wp.uint64), wp.zeros(1, requires_grad=True)

    @wp.kernel
    def write(ids: wp.array[wp.uint64], values: wp.array[float]):
        wp.volume_store_f(ids[0], 0, 0, 0, values[0])

    with wp.Tape() as tape:
        wp.launch(write, 1, [ids, values])
        wp.launch(sample_world, 1, [volume.id, wp.array([SHIFT], wp.vec3), out])
    with pytest.warns(UserWarning, match=r"(?s)the gradient stops at volume_store.*wp.volume_store_f\(ids"):
        tape.backward(out)
    with pytest.warns(UserWarning, match="the gradient stops at volume_store"), Forward() as forward:
        forward.seed(values, wp.ones(1))
        wp.launch(write, 1, [ids, values])


@pytest.mark.filterwarnings("error")
def test_storing_constants_on_a_tape_is_quiet():
    volume = sheared_volume()
    tape, points, out = taped_samples(volume)
    with tape:
        wp.launch(store_kernel, 1, [volume, wp.array([[3, 3, 3]], wp.vec3i), wp.ones(1)])
    tape.backward(grads={out: wp.array(SEEDS)})
    assert_close(points.grad, expected_gradient())


def test_loading_an_array_that_has_a_gradient_is_refused_on_a_tape():
    dense = wp.ones((2, 2, 2), requires_grad=True)
    assert values_at(Volume.load_from_numpy(dense), [[1, 1, 1]]) == 1
    with wp.Tape(), pytest.raises(wp.GradientError, match="volume_sample_index"):
        Volume.load_from_numpy(dense)
