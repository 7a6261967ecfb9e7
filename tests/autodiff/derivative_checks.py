"""Both modes of a float64 kernel, beside central differences of its forward launch."""

import numpy as np

import treadle as wp

Doubles = wp.array[wp.float64]
Table = wp.array2d[wp.float64]
f64 = wp.float64


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def arrays_for(values, requires_grad=False):
    """One NumPy array that is passed twice becomes one array."""
    made = {}
    for value in values:
        if isinstance(value, np.ndarray) and id(value) not in made:
            made[id(value)] = wp.array(value, requires_grad=requires_grad and is_float(value))
    return [made.get(id(value), value) for value in values]


def float_positions(values):
    return sorted({id(value): k for k, value in enumerate(values) if is_float(value)}.values())


def final_state(kernel, dim, values):
    arguments = arrays_for(values)
    wp.launch(kernel, dim, arguments)
    return np.concatenate([arguments[k].numpy().ravel() for k in float_positions(values)])


def gradients(kernel, dim, values, seeds):
    """For each float array, the gradient of its first contents, given `seeds` for its last."""
    arguments = arrays_for(values, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(kernel, dim, arguments)
    floats = [arguments[k] for k in float_positions(values)]
    tape.backward(grads={each: wp.array(seed) for each, seed in zip(floats, seeds, strict=True)})
    return [each.grad.numpy().copy() for each in floats]


def check_reverse(kernel, dim, *values, directions=3, step=1e-6):
    """The kernel maps the contents of all its float arrays to their new contents. Checks that map's transpose."""
    rng, positions = np.random.default_rng(0), float_positions(values)
    seeds = [rng.normal(size=values[k].shape) for k in positions]
    found = gradients(kernel, dim, values, seeds)
    weights = np.concatenate([seed.ravel() for seed in seeds])
    for _ in range(directions):
        moves = {id(values[k]): rng.normal(size=values[k].shape) for k in positions}
        ends = []
        for sign in (1, -1):
            moved = {id(values[k]): values[k] + sign * step * moves[id(values[k])] for k in positions}
            ends.append(final_state(kernel, dim, [moved.get(id(value), value) for value in values]))
        expected = weights @ (ends[0] - ends[1]) / (2 * step)
        actual = sum((gradient * moves[id(values[k])]).sum() for gradient, k in zip(found, positions, strict=True))
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


def scalar_gradient(kernel, x, *others, dim=1):
    """Of `kernel(x, *others, y)`, whose `y` has one element."""
    x = wp.array(x, dtype=kernel.parameters[0].type.dtype, requires_grad=True)
    y = wp.zeros(1, dtype=kernel.parameters[-1].type.dtype, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(kernel, dim, [x, *others, y])
    tape.backward(y)
    return x.grad.numpy().tolist()


def uniform(*shape, low=0.5, high=1.5, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape)
