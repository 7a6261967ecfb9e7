"""Random programs have the derivatives that plain Python gives, in both modes, to second order and at both widths.

TREADLE_RANDOM_PROGRAMS=start:stop runs those seeds in place of the quick set. Seeds from a million up give small
programs, and check second order for one in ten.
"""

import itertools
import os
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import scalar_oracle
from random_programs import SHAPES, Program

import treadle as wp
from treadle.tape import Forward

QUICK = [108, 121, 139, 144, 154, 155]  # These are small, and have every kind of statement between them.
FIRST_SMALL = 10**6
SPAN = os.environ.get("TREADLE_RANDOM_PROGRAMS")
SEEDS = range(*map(int, SPAN.split(":"))) if SPAN else QUICK
pytestmark = pytest.mark.filterwarnings("error")

# How near a comparison may come to a tie, how large numbers may grow, and the error that is then allowed.
PRECISIONS = {
    wp.float64: SimpleNamespace(margin=1e-8, limit=1e3, tolerance=1e-9),
    wp.float32: SimpleNamespace(margin=2e-4, limit=30.0, tolerance=1e-3),
}


def make_data(program, rng):
    """Every number is exact in float32. A few threads run long enough to need several blocks of checkpoints."""

    def numbers(shape):
        return rng.uniform(-1, 1, shape).astype(np.float32).astype(np.float64)

    trips = rng.integers(0, 5, (program.threads, 4))
    trips[rng.choice(program.threads, 5, replace=False), [2, 2, 2, 3, 3]] = rng.integers(
        [30, 62, 200, 62, 126], [36, 68, 270, 68, 132]
    )
    values, directions, weights = (
        {k: numbers(shape) for k, shape in program.buffer_shapes().items()} for _ in range(3)
    )
    return SimpleNamespace(
        values=values, directions=directions, weights=weights, trips=trips, fixed=numbers(program.threads)
    )


def make_case(seed, real):
    """The first of this seed's programs whose results do not hang on rounding."""
    precision = PRECISIONS[real]
    for attempt in itertools.count():
        program = Program(f"{seed}.{attempt}", is_small=seed >= FIRST_SMALL)
        data = make_data(program, np.random.default_rng([seed, attempt]))
        try:
            return program, data, scalar_oracle.differentiate(program, data, precision.margin, precision.limit)
        except scalar_oracle.Fragile:
            continue


def make_types(real):
    vec3, mat22, long = wp.types.vector(3, real), wp.types.matrix((2, 2), real), wp.types.vector(*SHAPES["Long"], real)

    @wp.struct
    class Cell:
        mass: real
        count: int
        point: vec3

    @wp.kernel
    def unpack(rows: wp.array2d[real], cells: wp.array[Cell]):
        i = wp.tid()
        cells[i] = Cell(rows[i, 0], 0, vec3(rows[i, 1], rows[i, 2], rows[i, 3]))

    @wp.kernel
    def pack(cells: wp.array[Cell], rows: wp.array2d[real]):
        i = wp.tid()
        rows[i, 0] = cells[i].mass
        for k in range(3):
            rows[i, k + 1] = cells[i].point[k]

    @wp.kernel
    def add_loss(x: wp.array[real], weights: wp.array[real], loss: wp.array[real]):
        i = wp.tid()
        loss[0] += (weights[i] + 0.25 * x[i]) * x[i]

    return SimpleNamespace(
        real=real, vec3=vec3, mat22=mat22, Long=long, Cell=Cell, unpack=unpack, pack=pack, add_loss=add_loss
    )


TYPES = {real: make_types(real) for real in PRECISIONS}


class Run:
    """The buffers of one run of a program."""

    def __init__(self, program, data, scope):
        self.program, self.data, self.scope = program, data, scope
        self.buffers = {name: self.array(values, requires_grad=True) for name, values in data.values.items()}
        self.loss = self.array([0.0], requires_grad=True)

    def array(self, values, requires_grad=False):
        return wp.array(values, dtype=self.scope["real"], requires_grad=requires_grad)

    def seed(self, forward):
        for name, buffer in self.buffers.items():
            forward.seed(buffer, self.array(self.data.directions[name], requires_grad=True))

    def execute(self):
        scope, threads, buffers = self.scope, self.program.threads, self.buffers
        cells = wp.zeros(threads, dtype=scope["Cell"], requires_grad=True)
        constants = {"trips": wp.array(self.data.trips, dtype=int), "fixed": self.array(self.data.fixed)}
        vectors = {name: buffers[name].view(scope["vec3"]) for name in "uv"}
        wp.launch(scope["unpack"], threads, [buffers["cells"], cells])
        exec("\n".join(self.program.steps), scope | buffers | vectors | constants | {"cells": cells})
        wp.launch(scope["pack"], threads, [cells, buffers["cells"]])
        for name, buffer in buffers.items():
            weights = self.array(self.data.weights[name].ravel())
            wp.launch(scope["add_loss"], buffer.size, [buffer.flatten(), weights, self.loss])

    def check(self, what, read, expected):
        tolerance = PRECISIONS[self.scope["real"]].tolerance * max(np.abs(each).max() for each in expected.values())
        for name, buffer in self.buffers.items():
            np.testing.assert_allclose(read(buffer).numpy(), expected[name], 0, tolerance, False, f"{what} of {name}")


def check_reverse(run, expected):
    with wp.Tape() as tape:
        run.execute()
    for _ in range(2):
        tape.backward(run.loss)
        run.check("gradient", lambda buffer: buffer.grad, expected.gradients)
        run.check("value", lambda buffer: buffer, expected.values)
        tape.zero()


def check_forward(run, expected):
    with Forward() as forward:
        run.seed(forward)
        run.execute()
        run.check("tangent", forward.tangent, expected.tangents)
    run.check("value", lambda buffer: buffer, expected.values)


def check_second_order(run, expected):
    with wp.Tape() as tape, Forward() as forward:
        run.seed(forward)
        run.execute()
        slope = forward.tangent(run.loss)
    tape.backward(slope)
    run.check("Hessian-vector product", lambda buffer: buffer.grad, expected.products)


def load(seed, folder):
    """Gives a maker of runs, and what they must find."""
    real = wp.float32 if seed % 4 == 3 else wp.float64
    program, data, expected = make_case(seed, real)
    path = folder / "generated.py"
    path.write_text(program.source + "".join(f"# {step}\n" for step in program.steps))
    print("the program is in", path)
    scope = runpy.run_path(str(path), {"wp": wp, **vars(TYPES[real])})
    return lambda: Run(program, data, scope), expected


@pytest.mark.parametrize("seed", SEEDS)
def test_derivatives_match_plain_python(seed, tmp_path, request):
    if seed % 10 != 1:
        request.getfixturevalue("unoptimised")
    new_run, expected = load(seed, tmp_path)
    wide = [8, 4, 8, 16, 4][seed % 5]
    # Each mode costs a compilation for each width, so all but the first take turns.
    checks = [(check_reverse, 1), (check_reverse, wide), (check_forward, wide if seed % 2 else 1)]
    if seed < FIRST_SMALL or seed % 10 == 0:
        checks.append((check_second_order, 1 if seed % 3 else wide))
    for check, wp.config.simd_width in checks:
        check(new_run(), expected)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_derivatives_on_the_gpu_match_plain_python(seed, tmp_path, cuda):
    new_run, expected = load(seed, tmp_path)
    check_reverse(new_run(), expected)
    check_forward(new_run(), expected)


@pytest.mark.parametrize("seed", QUICK[:3])
def test_the_oracle_matches_finite_differences(seed):
    program, data, expected = make_case(seed, wp.float64)
    step, ends = 1e-7, []
    for sign in 1, -1:
        moved = {name: values + sign * step * data.directions[name] for name, values in data.values.items()}
        ends.append(scalar_oracle.differentiate(program, SimpleNamespace(**vars(data) | {"values": moved}), 0, np.inf))
    slope = sum((expected.gradients[name] * data.directions[name]).sum() for name in data.values)
    assert slope == pytest.approx((ends[0].loss - ends[1].loss) / (2 * step), rel=1e-5)
    for name in data.values:
        for derivative, of in (expected.tangents, "values"), (expected.products, "gradients"):
            ahead, behind = (getattr(end, of)[name] for end in ends)
            np.testing.assert_allclose(derivative[name], (ahead - behind) / (2 * step), 1e-4, 1e-5)
