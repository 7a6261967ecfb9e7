"""Find the wind from the shape of a sail, by differentiating through every step of a cloth simulation."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import treadle as tr

GRAVITY, WIND = tr.vec3(0.0, 0.0, -9.8), (3.0, 6.0, 4.0)
STIFFNESS, DRAG, SLACK = 10.0, 4.0, 1.05

Grid = tr.array2d[tr.vec3]


@tr.kernel
def step(x: Grid, v: Grid, wind: tr.array[tr.vec3], dt: float, next_x: Grid, next_v: Grid):
    i, j = tr.tid()
    last = x.shape[0] - 1
    spacing = 1.0 / float(last)
    force = GRAVITY + DRAG * (wind[0] - v[i, j])
    for a in range(max(i - 1, 0), min(i + 1, last) + 1):  # Yarn, which can only pull, leads to each neighbour.
        for b in range(max(j - 1, 0), min(j + 1, last) + 1):
            yarn = x[a, b] - x[i, j]
            stretch = tr.length(yarn) - SLACK * spacing * tr.length(tr.vec2(float(a - i), float(b - j)))
            force += STIFFNESS / spacing**2.0 * tr.max(stretch, 0.0) * tr.normalize(yarn)
    velocity = v[i, j] + force * dt if 0 < j < last else tr.vec3()  # The top and the bottom are tied.
    next_v[i, j] = velocity
    next_x[i, j] = x[i, j] + velocity * dt


@tr.kernel
def compare(x: Grid, observed: Grid, loss: tr.array[float]):
    i, j = tr.tid()
    loss[0] += tr.length_sq(x[i, j] - observed[i, j])


def simulate(wind, size):
    """The sail after a second. Each step has new arrays, which inherit `requires_grad`."""
    side = np.linspace(0.0, 1.0, size)
    x = tr.array([[(a, 0.0, b) for b in side] for a in side], tr.vec3, requires_grad=True)
    v = tr.zeros_like(x)
    steps = 10 * size  # A finer cloth needs shorter steps.
    for _ in range(steps):
        next_x, next_v = tr.empty_like(x), tr.empty_like(v)
        tr.launch(step, x.shape, [x, v, wind, 1 / steps], [next_x, next_v])
        x, v = next_x, next_v
    return x


def loss_and_gradient(guess, observed):
    wind, loss = tr.array([guess], tr.vec3, requires_grad=True), tr.zeros(1, requires_grad=True)
    with tr.Tape() as tape:
        tr.launch(compare, observed.shape, [simulate(wind, len(observed)), observed], [loss])
    tape.backward(loss)
    print(f"wind {guess.round(2)} has the loss {loss.numpy()[0]:.4f}")
    return loss.numpy()[0], wind.grad.numpy()[0]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=24, help="particles along each side")
    parser.add_argument("--picture", default="cloth.png")
    args = parser.parse_args(argv)

    observed = simulate(tr.array([WIND], tr.vec3), args.size)
    guess = np.array([0.0, -1.0, 0.0])
    found = minimize(loss_and_gradient, guess, args=(observed,), jac=True, method="L-BFGS-B", tol=1e-5).x

    figure, panels = plt.subplots(1, 3, figsize=(13, 5), subplot_kw={"projection": "3d", "azim": 30, "elev": 15})
    for panel, (title, wind) in zip(panels, {"Guess": guess, "Found": found, "True": WIND}.items(), strict=True):
        panel.plot_surface(*simulate(tr.array([wind], tr.vec3), args.size).numpy().T, color="tomato")
        panel.set(title=f"{title}: {np.round(wind, 2)}", xlim=(0, 1), ylim=(-0.5, 0.5), zlim=(0, 1), aspect="equal")
        panel.locator_params(nbins=2)
    figure.savefig(args.picture, bbox_inches="tight")


if __name__ == "__main__":
    main()
