"""The generator, Poisson sampler and noise in NumPy and SciPy, sharing no code with the built-ins."""

import itertools

import numpy as np
from scipy import stats


def pcg(words):
    mixed = np.atleast_1d(words).astype(np.uint32) * np.uint32(747796405) + np.uint32(2891336453)
    shifted = ((mixed >> ((mixed >> 28) + 4)) ^ mixed) * np.uint32(277803737)
    return (shifted >> 22) ^ shifted


def uniforms(states, count):
    """The next `count` values of `randf` for each state, as rows."""
    rows = []
    for _ in range(count):
        states = pcg(states)
        rows.append((states >> 8) / 2**24)
    return np.array(rows)


def poisson(states, rate):
    """The first count that Hörmann's PTRS accepts, judged by SciPy's probabilities. The rate is 10 or more."""
    draws = uniforms(states, 40)
    u, v = draws[0::2] - 0.5, draws[1::2]
    b = 0.931 + 2.53 * np.sqrt(rate)
    a, margin = -0.059 + 0.02483 * b, 0.5 - abs(u)
    counts = np.floor((2 * a / margin + b) * u + rate + 0.43)
    is_under = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b) <= stats.poisson.pmf(counts, rate)
    accepted = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2)) | ((margin >= 0.013) | (v <= margin)) & is_under
    return counts[accepted.argmax(axis=0), np.arange(len(states))]


def noise(state, points):
    """A weighted sum over the corners of each point's cell, in float64."""
    rank, cells = points.shape[1], np.floor(points)
    offsets = points - cells
    weights = 6 * offsets**5 - 15 * offsets**4 + 10 * offsets**3
    total = 0
    for corner in itertools.product((0, 1), repeat=rank):
        terms = (cells + corner).astype(np.int64) * [73856093, 19349663, 53471161, 10000019][:rank]
        terms[:, -1] += state
        gradients = 2 * uniforms(np.bitwise_xor.reduce(terms, axis=1), rank).T - 1
        if rank > 1:
            gradients /= np.linalg.norm(gradients, axis=1, keepdims=True)
        total += np.where(corner, weights, 1 - weights).prod(axis=1) * (gradients * (offsets - corner)).sum(axis=1)
    return total
