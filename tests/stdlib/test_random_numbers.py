import functools

import numpy as np
import pytest
import random_model as model
from scipy import stats

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")

COUNT = 20_003
STATES = model.pcg(np.arange(COUNT))


@functools.cache
def kernel_of(function, dtype):
    @wp.kernel
    def draw(states: wp.array[wp.uint32], out: wp.array[dtype]):
        i = wp.tid()
        state = states[i]
        out[i] = function(state)
        states[i] = state

    return draw


@functools.cache
def kernel_with(function, dtype, first, second):
    @wp.kernel
    def draw(states: wp.array[wp.uint32], a: first, b: second, out: wp.array[dtype]):
        i = wp.tid()
        out[i] = function(states[i], a, b)

    return draw


def draw(function, dtype, states=STATES):
    """A value for each state, and the states afterwards."""
    states, out = states.copy(), wp.zeros(len(states), dtype)
    wp.launch(kernel_of(function, dtype), len(states), [states, out])
    return out.numpy(), states


def draw_between(function, dtype, low, high):
    out = wp.zeros(COUNT, dtype)
    wp.launch(kernel_with(function, dtype, dtype, dtype), COUNT, [STATES.copy(), low, high, out])
    return out.numpy()


@wp.kernel
def draw_counts(rates: wp.array[float], states: wp.array[wp.uint32], out: wp.array[wp.uint32]):
    i = wp.tid()
    out[i] = wp.poisson(states[i], rates[i])


def poisson(rate, states=STATES):
    states, out = states.copy(), np.zeros(len(states), np.uint32)
    wp.launch(draw_counts, len(out), [np.full(len(out), rate, np.float32), states, out])
    return out, states


def advanced(count):
    return functools.reduce(lambda states, _: model.pcg(states), range(count), STATES)


def assert_uniform(*columns):
    """Each column is uniform on [0, 1], and they are independent."""
    columns = np.array(columns, float)
    assert columns.min() >= 0 and columns.max() <= 1 + 1e-6
    for column in columns:
        assert stats.kstest(column, "uniform").pvalue > 1e-3
    cells = np.histogramdd(columns.T, bins=5, range=[(0, 1 + 1e-6)] * len(columns))[0]
    assert stats.chisquare(cells.ravel()).pvalue > 1e-3


def turns(points):
    return np.arctan2(points[:, 1], points[:, 0]) / (2 * np.pi) % 1


def test_known_sequence():
    state = wp.rand_init(42, 7)
    assert state == 3115480925
    assert wp.randf(state) == np.float32(0.494278312)
    assert state == model.pcg(3115480925)[0]


def test_rand_init():
    @wp.kernel
    def start(seeds: wp.array[int], out: wp.array2d[wp.uint32]):
        i = wp.tid()
        out[i, 0] = wp.rand_init(seeds[i])
        out[i, 1] = wp.rand_init(seeds[i], i - 5)

    out = np.zeros((COUNT, 2), np.uint32)
    wp.launch(start, COUNT, [STATES.view(np.int32), out])
    assert np.array_equal(out[:, 0], model.pcg(STATES))
    assert np.array_equal(out[:, 1], model.pcg(STATES + model.pcg(np.arange(COUNT) - 5)))


def test_draws_follow_the_model():
    words = model.pcg(STATES)
    assert np.array_equal(draw(wp.randu, wp.uint32), [words, words])
    assert np.array_equal(draw(wp.randi, int)[0], words.view(np.int32))
    assert np.array_equal(draw(wp.randf, float)[0], model.uniforms(STATES, 1)[0])


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-5, 1000), (-(2**31), 2**31 - 1), (2**31 - 4, 2**31 - 1)])
def test_integer_ranges(low, high):
    steps = model.pcg(STATES).astype(np.int64) % (high - low)
    assert np.array_equal(draw_between(wp.randi, int, low, high), low + steps)
    assert np.array_equal(draw_between(wp.randu, wp.uint32, low + 2**31, high + 2**31), low + 2**31 + steps)


def test_float_range():
    expected = -1.5 + 9 * model.uniforms(STATES, 1)[0]
    np.testing.assert_allclose(draw_between(wp.randf, float, -1.5, 7.5), expected, atol=1e-6)


def test_the_state_advances_only_on_the_path_taken():
    @wp.kernel
    def uneven(states: wp.array[wp.uint32]):
        i = wp.tid()
        state = states[i]
        for _ in range(i % 3):
            wp.randf(state)
        states[i] = state

    states = STATES.copy()
    wp.launch(uneven, COUNT, [states])
    assert np.array_equal(states, np.choose(np.arange(COUNT) % 3, [advanced(k) for k in range(3)]))


def test_randn():
    values, (first, second) = draw(wp.randn, float)[0], model.uniforms(STATES, 2)
    assert stats.kstest(values, "norm").pvalue > 1e-3
    np.testing.assert_allclose(values, np.sqrt(-2 * np.log(first + 2**-24)) * np.cos(2 * np.pi * second), atol=1e-5)


def test_randn_is_finite_when_a_draw_is_zero():
    state = np.array([-2891336453 * pow(747796405, -1, 2**32) % 2**32], np.uint32)
    assert model.uniforms(state, 1) == 0
    assert abs(draw(wp.randn, float, state)[0][0]) < 6


@pytest.mark.parametrize("rate", [0.05, 1, 9.99, 10, 17.5, 1e3, 1e6, 4e9])
def test_poisson_distribution(rate):
    counts = poisson(rate)[0]
    edges = np.unique(stats.poisson.ppf(np.linspace(0.002, 0.998, 30), rate))
    observed = np.bincount(np.searchsorted(edges, counts), minlength=len(edges) + 1)
    expected = COUNT * np.diff(stats.poisson.cdf(edges, rate), prepend=0, append=1)
    assert stats.chisquare(observed, expected).pvalue > 1e-3


@pytest.mark.parametrize("rate", [10, 12.5, 300, 1e6])
def test_poisson_rejects_exactly(rate):
    assert np.array_equal(poisson(rate)[0], model.poisson(STATES, rate))


def test_poisson_of_zero_draws_nothing():
    counts, states = poisson(0)
    assert not counts.any() and np.array_equal(states, STATES)


@pytest.mark.parametrize("rate", [-1, np.nan, np.inf, 5e9])
def test_poisson_refuses_bad_rates(rate):
    with pytest.raises(ValueError, match=r"(?s)poisson\(\) needs a rate .* wp.poisson\(states\[i\]"):
        poisson(rate)


def radii(points):
    return np.linalg.norm(points.astype(float), axis=1)


# For each shape: its type, the draws that it takes, and coordinates in which it is a uniform box.
SHAPES = {
    "triangle": (wp.vec2, 2, lambda p: [(1 - p[:, 1]) ** 2, p[:, 0] / (1 - p[:, 1])]),
    "unit_ring": (wp.vec2, 1, lambda p: [turns(p)]),
    "unit_disk": (wp.vec2, 2, lambda p: [turns(p), radii(p) ** 2]),
    "unit_square": (wp.vec2, 2, lambda p: p.T + 0.5),
    "unit_cube": (wp.vec3, 3, lambda p: p.T + 0.5),
    "unit_sphere_surface": (wp.vec3, 2, lambda p: [turns(p[:, 1:]), (p[:, 0] + 1) / 2]),
    "unit_sphere": (wp.vec3, 3, lambda p: [turns(p[:, 1:]), (p[:, 0] / radii(p) + 1) / 2, radii(p) ** 3]),
    "unit_hemisphere_surface": (wp.vec3, 2, lambda p: [turns(p), p[:, 2]]),
    "unit_hemisphere": (wp.vec3, 3, lambda p: [turns(p), p[:, 2] / radii(p), radii(p) ** 3]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_are_sampled_uniformly(shape):
    dtype, draws, coordinates = SHAPES[shape]
    points, states = draw(getattr(wp, f"sample_{shape}"), dtype)
    assert_uniform(*coordinates(points))
    assert np.array_equal(states, advanced(draws))
    if shape.endswith(("ring", "surface")):
        np.testing.assert_allclose(radii(points), 1, atol=1e-6)


@wp.kernel
def draw_bins(cdf: wp.array[float], states: wp.array[wp.uint32], out: wp.array[int]):
    i = wp.tid()
    state = states[i]
    out[i] = wp.sample_cdf(state, cdf)


@pytest.mark.parametrize("cdf", [[1.0], [0.1, 0.1, 0.35, 0.9, 1.0], [0.2, 0.5]])
def test_sample_cdf(cdf):
    cdf, out = np.array(cdf, np.float32), np.zeros(COUNT, np.int32)
    wp.launch(draw_bins, COUNT, [cdf, STATES, out])
    assert np.array_equal(out, np.searchsorted(cdf, model.uniforms(STATES, 1)[0]).clip(0, len(cdf) - 1))


@pytest.mark.parametrize("cdf", [None, np.zeros(0, np.float32)])
def test_sample_cdf_needs_a_bin(cdf):
    with pytest.raises(ValueError, match="`cdf` is empty"):
        wp.launch(draw_bins, 1, [cdf, STATES, np.zeros(1, np.int32)])


@pytest.mark.parametrize(("low", "high"), [(3, 3), (5, 2)])
def test_empty_ranges_raise(low, high):
    for function, dtype in ((wp.randi, int), (wp.randu, wp.uint32)):
        with pytest.raises(ValueError, match=rf"{function.key}\(\) needs low < high, but got {low} and {high}"):
            draw_between(function, dtype, low, high)


@pytest.mark.parametrize("function", [wp.randi, wp.randu, wp.randf])
def test_a_range_needs_both_ends(function):
    with pytest.raises(TypeError, match="needs both `low` and `high`"):
        function(wp.rand_init(1), 3)


@pytest.mark.parametrize(("function", "dtype"), [(wp.randn, float), (wp.sample_unit_sphere, wp.vec3)])
def test_lanes_and_plain_python_agree(function, dtype):
    values, states = draw(function, dtype)
    state = wp.uint32(STATES[5])
    assert np.array_equal(function(state), values[5]) and state == states[5]
    wp.config.simd_width = 1
    assert np.array_equal(draw(function, dtype)[0], values)


def test_poisson_agrees_across_lanes_and_plain_python():
    rates = np.resize(np.float32([0, 3, 50, 9.5, 1e5]), COUNT)
    counts, states = poisson(rates)
    assert [wp.poisson(wp.uint32(STATES[k]), rates[k]) for k in range(10)] == counts[:10].tolist()
    wp.config.simd_width = 1
    assert np.array_equal(poisson(rates), [counts, states])
