import numpy as np
import pytest
from derivative_checks import Doubles, Table, check_reverse, f64, gradients, scalar_gradient, uniform

import treadle as wp
from treadle.compiler.derivatives import adjoint_of

pytestmark = pytest.mark.usefixtures("device")

Long = wp.types.vector(20, f64)


@wp.kernel
def relax(u: Table, sweeps: wp.array[int]):
    i = wp.tid()
    for _ in range(sweeps[i]):
        for j in range(1, u.shape[1]):
            u[i, j] = 0.99 * u[i, j] + 0.01 * wp.sin(u[i, j - 1] * u[i, j])


@pytest.mark.parametrize("width", [None, 1])
def test_a_thread_that_overwrites_what_it_reads_many_times(width):
    wp.config.simd_width = width
    sweeps = np.array([0, 1, 300, 2, 17, 90, 3, 0, 40, 5, 1], np.int32)  # The log outgrows its first block.
    check_reverse(relax, len(sweeps), uniform(len(sweeps), 6), sweeps)


def test_one_array_as_two_arguments():
    @wp.kernel
    def twice(a: Doubles, b: Doubles):
        i = wp.tid()
        b[i] = a[i] * a[i]
        b[i] = a[i] * wp.sin(b[i])

    shared = uniform(9)
    check_reverse(twice, 9, shared, shared)
    check_reverse(twice, 9, shared, uniform(9, seed=1))


@wp.struct
class Sample:
    weight: wp.float32
    value: wp.float64
    count: wp.int16


@wp.func
def scale(value: wp.ref[wp.float64], factor: wp.float64):
    value *= factor


def test_local_arrays_of_mixed_sizes_and_references():
    @wp.kernel
    def sort_of_horner(x: Table, y: Doubles):
        i = wp.tid()
        samples = wp.zeros(shape=4, dtype=Sample)
        big = Long(0.5)
        for k in range(x.shape[1]):
            place = (i + k) % 4
            samples[place].value += x[i, k] * samples[(place + 3) % 4].value + x[i, 0]
            samples[place].count += wp.int16(1)
            scale(big[(3 * k) % 20], samples[place].value)
            scale(y[i], x[i, k])
        y[i] += big[i] * samples[i % 4].value * f64(samples[0].count)

    check_reverse(sort_of_horner, 10, uniform(10, 9, high=0.9), uniform(10))


def test_the_last_thread_to_store_gets_the_gradient():
    @wp.kernel
    def scatter(x: Doubles, where: wp.array[int], y: Doubles):
        i = wp.tid()
        y[where[i]] = x[i] * x[i]

    where = np.array([0, 2, 2, 1, 0, 2, 2, 1, 1, 0, 2], np.int32)
    found, left = gradients(scatter, 11, [np.ones(11), where, np.zeros(4)], [np.zeros(11), np.ones(4)])
    assert [found[where == k].sum() for k in range(3)] == [2, 2, 2]
    assert left.tolist() == [0, 0, 0, 1]
    if wp.get_device().is_cpu:
        assert found.nonzero()[0].tolist() == [8, 9, 10]


@wp.kernel
def extremes(x: Doubles, y: Doubles):
    i = wp.tid()
    wp.atomic_min(y, 0, x[i] * x[i])
    wp.atomic_max(y, 1, 3.0 * x[i])
    wp.atomic_max(y, 2, x[i])


def test_the_winner_of_an_atomic_min_or_max_gets_the_gradient_once():
    check_reverse(extremes, 40, uniform(40), np.array([5.0, 0.0, 9.0]))
    tied, _ = gradients(extremes, 40, [np.ones(40), np.array([5.0, 0.0, 9.0])], [np.zeros(40), np.ones(3)])
    assert tied.sum() == 5


def test_arrays_inside_an_array_of_structs():
    @wp.struct
    class Body:
        mass: wp.float64
        speeds: Doubles

    @wp.kernel
    def energy(bodies: wp.array[Body], total: Doubles):
        body = bodies[wp.tid()]
        for k in range(body.speeds.shape[0]):
            total[0] += body.mass * body.speeds[k] * body.speeds[k]

    speeds = [wp.array([1.0, 2.0], f64, requires_grad=True), wp.array([3.0], f64)]
    bodies = wp.array([Body(5.0, speeds[0]), Body(7.0, speeds[1])], Body, requires_grad=True)
    total = wp.zeros(1, f64, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(energy, 2, [bodies, total])
    tape.backward(total)
    assert speeds[0].grad.numpy().tolist() == [10, 20]
    assert bodies.grad.numpy()["mass"].tolist() == [5, 9]


def test_a_replay_repeats_no_side_effect(capsys):
    @wp.func
    def noisy(x: float, count: wp.array[int]):
        print("called")
        count[0] += 1
        return x * x

    @wp.kernel
    def fourth_power(x: wp.array[float], count: wp.array[int], y: wp.array[float]):
        y[0] = noisy(noisy(x[0], count), count)

    count = wp.zeros(1, int)
    assert scalar_gradient(fourth_power, [2.0], count) == [32]
    assert count.numpy().tolist() == [2]
    assert capsys.readouterr().out == "called\n" * 2


@wp.kernel
def step(x: Doubles, v: Doubles, mass: Doubles, moved: wp.array[int]):
    i = wp.tid()
    x[i] = x[i] + v[i] / mass[i]
    assert moved[i] >= 0
    moved[i] = moved[i] + 1


@pytest.mark.parametrize(
    ("active", "needed"), [({"x"}, set()), ({"x", "v"}, {"mass"}), ({"x", "v", "mass"}, {"v", "mass"})]
)
def test_an_adjoint_needs_only_what_its_partials_read(active, needed):
    adjoint = adjoint_of(step, frozenset(active))
    assert (adjoint.before, adjoint.after, adjoint.scratch) == (needed, set(), set())
