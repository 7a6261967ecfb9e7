"""Random numbers, noise and searches give Warp's values, and leave the state where Warp leaves it."""

import numpy as np
import pytest

import treadle

warp = pytest.importorskip("warp")

COUNT = 4001


def _draws(wp):
    @wp.kernel(module="unique", enable_backward=False)
    def draws(cdf: wp.array[float], words: wp.array2d[wp.uint32], points: wp.array2d[wp.vec3]):
        i = wp.tid()
        state = wp.rand_init(-42, i)
        words[i, 0] = wp.rand_init(i)
        words[i, 1] = wp.randu(state)
        words[i, 2] = wp.randu(state, wp.uint32(7), wp.uint32(2000000000))
        words[i, 3] = wp.uint32(wp.randi(state))
        words[i, 4] = wp.uint32(wp.randi(state, -2000000000, 2000000000))
        words[i, 5] = wp.uint32(wp.sample_cdf(state, cdf))
        words[i, 6] = wp.uint32(wp.lower_bound(cdf, 1.2 * wp.randf(state)))
        words[i, 7] = wp.uint32(wp.lower_bound(cdf, 1, 1 + i % 5, wp.randf(state)))
        words[i, 8] = wp.poisson(state, float(i % 100) * 0.25)
        points[i, 0] = wp.vec3(wp.randf(state), wp.randf(state, -1.3, 7.7), wp.randn(state))
        triangle = wp.sample_triangle(state)
        ring = wp.sample_unit_ring(state)
        disk = wp.sample_unit_disk(state)
        square = wp.sample_unit_square(state)
        points[i, 1] = wp.vec3(triangle[0], triangle[1], ring[0])
        points[i, 2] = wp.vec3(disk[0], disk[1], ring[1])
        points[i, 3] = wp.vec3(square[0], square[1], 0.0)
        points[i, 4] = wp.sample_unit_sphere_surface(state)
        points[i, 5] = wp.sample_unit_sphere(state)
        points[i, 6] = wp.sample_unit_hemisphere_surface(state)
        points[i, 7] = wp.sample_unit_hemisphere(state)
        points[i, 8] = wp.sample_unit_cube(state)
        words[i, 9] = state

    cdf = wp.array([0.1, 0.1, 0.35, 0.9, 1.0], dtype=float, device="cpu")
    words = wp.zeros((COUNT, 10), dtype=wp.uint32, device="cpu")
    points = wp.zeros((COUNT, 9), dtype=wp.vec3, device="cpu")
    wp.launch(draws, COUNT, [cdf, words, points], device="cpu")
    return words.numpy(), points.numpy()


def _noises(wp):
    @wp.kernel(module="unique", enable_backward=False)
    def noises(points: wp.array[wp.vec4], out: wp.array2d[wp.vec3]):
        i = wp.tid()
        state = wp.rand_init(5, i)
        p = points[i]
        q = wp.abs(p)  # Warp's pnoise takes no negative coordinates.
        xy, xyz = wp.vec2(p[0], p[1]), wp.vec3(p[0], p[1], p[2])
        flow = wp.curlnoise(state, xy, wp.uint32(3))
        out[i, 0] = wp.vec3(wp.noise(state, p[0]), wp.noise(state, xy=xy), wp.noise(state, xyz=xyz))
        out[i, 1] = wp.vec3(wp.noise(state, p), wp.pnoise(state, q[0], 3), wp.pnoise(state, wp.abs(xy), 3, 4))
        out[i, 2] = wp.vec3(wp.pnoise(state, wp.abs(xyz), 3, 4, 1), wp.pnoise(state, q, 3, 4, 5, 7), flow[0])
        out[i, 3] = wp.curlnoise(state, xyz, wp.uint32(3), 1.7, 0.6)
        out[i, 4] = wp.curlnoise(state, xyzt=p, octaves=wp.uint32(2))
        out[i, 5] = wp.vec3(flow[1])

    points = wp.array(np.random.default_rng(0).uniform(-20, 20, (COUNT, 4)), dtype=wp.vec4, device="cpu")
    out = wp.zeros((COUNT, 6), dtype=wp.vec3, device="cpu")
    wp.launch(noises, COUNT, [points, out], device="cpu")
    return out.numpy()


def test_draws():
    (words, points), (expected_words, expected_points) = _draws(treadle), _draws(warp)
    np.testing.assert_array_equal(words, expected_words)
    np.testing.assert_allclose(points, expected_points, atol=2e-6)


def test_noise():
    np.testing.assert_allclose(_noises(treadle), _noises(warp), atol=1e-5)
