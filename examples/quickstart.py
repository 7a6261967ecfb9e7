"""Run one kernel on NumPy arrays, and on the tensors of each framework that is installed, without copying them."""

from importlib.util import find_spec

import numpy as np

import treadle as tr


@tr.kernel
def attract(positions: tr.array[tr.vec3], softening: float, accelerations: tr.array[tr.vec3]):
    """The pull of every body on body `i`. Neighbouring bodies share SIMD registers, and all cores share the work."""
    i = tr.tid()
    total = tr.vec3(0.0)
    for j in range(positions.shape[0]):
        offset = positions[j] - positions[i]
        squared = tr.dot(offset, offset) + softening
        total += offset / (squared * tr.sqrt(squared))
    accelerations[i] = total


COUNT, SOFTENING = 1000, 0.01
POINTS = np.random.default_rng(0).random((COUNT, 3), dtype=np.float32)


def with_numpy():
    out = np.empty_like(POINTS)
    tr.launch(attract, dim=COUNT, inputs=[POINTS, SOFTENING], outputs=[out])
    return out


def with_torch():
    import torch

    positions = torch.tensor(POINTS)
    out = torch.empty_like(positions)
    tr.launch(attract, dim=COUNT, inputs=[positions, SOFTENING], outputs=[out])
    return out


def with_jax():
    import jax.numpy as jnp

    # JAX arrays are immutable, so the kernel writes to a Treadle array, which JAX then adopts.
    positions = jnp.array(POINTS)
    out = tr.empty(COUNT, dtype=tr.vec3, device=tr.device_from_jax(positions.device))
    tr.launch(attract, dim=COUNT, inputs=[positions, SOFTENING], outputs=[out])
    return tr.to_jax(out)


def with_paddle():
    import paddle

    positions = paddle.to_tensor(POINTS)
    out = paddle.empty_like(positions)
    tr.launch(attract, dim=COUNT, inputs=[positions, SOFTENING], outputs=[out])
    return out


def main():
    offsets = POINTS.astype(np.float64) - POINTS[:, None]
    expected = (offsets / ((offsets**2).sum(axis=2, keepdims=True) + SOFTENING) ** 1.5).sum(axis=1)

    for name, run in {"numpy": with_numpy, "torch": with_torch, "jax": with_jax, "paddle": with_paddle}.items():
        if find_spec(name) is None:
            print(f"{name:7} not installed")
            continue
        result = np.asarray(run())
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=0.05)
        print(f"{name:7} first of {COUNT} accelerations: {result[0].round(1)}, which matches plain NumPy")


if __name__ == "__main__":
    main()
