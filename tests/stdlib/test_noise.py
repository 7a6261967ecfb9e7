import functools

import numpy as np
import pytest
import random_model as model

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")

STATE = 3115480925
POINT_TYPES = {1: float, 2: wp.vec2, 3: wp.vec3, 4: wp.vec4}
PERIODS = (3, 1, 5, 2)


def points_in(rank, reach=20, count=1003):
    """Multiples of 2**-12, so that shifting them is exact."""
    return np.random.default_rng(rank).integers(-reach << 12, reach << 12, (count, rank)) / 2**12


@functools.cache
def noise_kernel(rank):
    @wp.kernel
    def sample(state: wp.uint32, points: wp.array[POINT_TYPES[rank]], p: wp.vec4i, out: wp.array2d[float]):
        i = wp.tid()
        out[0, i] = wp.noise(state, points[i])
        if wp.static(rank == 1):
            out[1, i] = wp.pnoise(state, points[i], p[0])
        elif wp.static(rank == 2):
            out[1, i] = wp.pnoise(state, xy=points[i], px=p[0], py=p[1])
        elif wp.static(rank == 3):
            out[1, i] = wp.pnoise(state, points[i], p[0], p[1], p[2])
        else:
            out[1, i] = wp.pnoise(state, points[i], p[0], p[1], p[2], p[3])

    return sample


def both_noises(points, periods=PERIODS, state=STATE):
    rank, out = points.shape[1], np.zeros((2, len(points)), np.float32)
    points = wp.array(points if rank > 1 else points[:, 0], POINT_TYPES[rank])
    wp.launch(noise_kernel(rank), len(points), [state, points, wp.vec4i(periods), out])
    return out


@functools.cache
def curl_kernel(rank):
    result = wp.vec2 if rank == 2 else wp.vec3

    @wp.kernel
    def sample(points: wp.array[POINT_TYPES[rank]], octaves: wp.uint32, gain: float, out: wp.array[result]):
        i = wp.tid()
        out[i] = wp.curlnoise(wp.uint32(STATE), points[i], octaves, lacunarity=1.5, gain=gain)

    return sample


def curl(points, octaves=1, gain=0.5):
    rank = points.shape[1]
    out = np.zeros((len(points), min(rank, 3)), np.float32)
    wp.launch(curl_kernel(rank), len(points), [points.astype(np.float32), octaves, gain, out])
    return out


def slopes(field, points, step):
    """Central differences along each axis."""
    return np.array([(field(points + e) - field(points - e)) / (2 * step) for e in step * np.eye(points.shape[1])])


@pytest.mark.parametrize("rank", POINT_TYPES)
class TestNoise:
    def test_follows_the_model(self, rank):
        points = points_in(rank)
        values = both_noises(points)[0]
        np.testing.assert_allclose(values, model.noise(STATE, points), atol=2e-6)
        assert abs(values).max() <= 1 and values.std() > 0.1

    def test_is_zero_on_the_lattice(self, rank):
        assert not both_noises(np.round(points_in(rank))).any()

    def test_is_continuous_across_cells(self, rank):
        for axis in range(rank):
            points = points_in(rank)
            points[:, axis] = np.round(points[:, axis])
            assert abs(slopes(both_noises, points, 2**-10)).max() < 3

    def test_states_select_unrelated_fields(self, rank):
        points = points_in(rank, reach=2000)
        assert abs(np.corrcoef(both_noises(points)[0], both_noises(points, state=7)[0])[0, 1]) < 0.1

    def test_pnoise_repeats_on_both_sides_of_zero(self, rank):
        points = points_in(rank)
        values = both_noises(points)[1]
        for shift in np.diag(PERIODS[:rank]):
            assert np.array_equal(both_noises(points - 7 * shift)[1], values)
        assert not np.array_equal(both_noises(points + 1)[1], values)

    def test_pnoise_is_noise_within_a_period(self, rank):
        assert np.array_equal(*both_noises(abs(points_in(rank)), (22, 23, 24, 2**31 - 1)))

    def test_any_coordinate_is_safe(self, rank):
        values = both_noises(np.array([[1e30], [-1e30], [np.inf], [np.nan]]).repeat(rank, axis=1))
        assert not values[:, :2].any() and np.isnan(values[:, 2:]).all()


@pytest.mark.parametrize("period", [0, -3])
def test_periods_must_be_positive(period):
    with pytest.raises(ValueError, match=rf"(?s)positive periods, but got {period}.*wp.pnoise\(state, xy="):
        both_noises(points_in(2), (4, period, 1, 1))


def test_mistaken_calls():
    with pytest.raises(TypeError, match="one period for each coordinate"):
        wp.pnoise(1, wp.vec2(), 4)
    with pytest.raises(TypeError, match="one period for each coordinate"):
        wp.pnoise(1, 0.5, 4, 4)
    with pytest.raises(TypeError, match="`x` must be float32 or vec2f or vec3f or vec4f, not vec2d"):
        wp.noise(1, wp.vec2d())
    with pytest.raises(TypeError, match="two of the keywords x, xy name one parameter"):
        wp.noise(1, x=0.5, xy=wp.vec2())
    with pytest.raises(ValueError, match="cannot sum -1 octaves"):
        wp.curlnoise(1, wp.vec2(), -1)


def test_curl_in_a_plane_runs_along_the_contours():
    points = points_in(2)
    dx, dy = slopes(functools.partial(model.noise, STATE), points, 1e-6)
    np.testing.assert_allclose(curl(points), np.transpose([-dy, dx]), atol=1e-5)
    np.testing.assert_allclose(curl(points, 2, 0.25), curl(points) + 0.25 * curl(1.5 * points), atol=1e-6)


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_curl_has_no_divergence(rank):
    points = points_in(rank)
    jacobians = slopes(lambda shifted: curl(shifted, octaves=3), points, 2**-9)
    terms = np.array([jacobians[axis, :, axis] for axis in range(min(rank, 3))])
    assert terms.std() > 1 and abs(terms.sum(axis=0)).max() < 0.03
    assert not curl(points, octaves=0).any()


def test_lanes_and_plain_python_agree():
    points = points_in(3)
    noises, flows = both_noises(points), curl(points)
    point = wp.vec3(points[7])
    assert wp.noise(STATE, xyz=point) == noises[0, 7]
    assert wp.pnoise(STATE, point, *PERIODS[:3]) == noises[1, 7]
    assert wp.curlnoise(STATE, xyz=point) == flows[7]
    wp.config.simd_width = 1
    assert np.array_equal(both_noises(points), noises) and np.array_equal(curl(points), flows)
