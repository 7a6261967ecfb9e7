"""Eight Python threads at once, with first compilations, shared inputs and shared handles."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import op_kernels
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle as tr
from treadle.autograd import jvp
from treadle.tape import ShadowTape

THREADS, ROUNDS = 8, 12
SIZE = 100_000  # enough for a launch to release the GIL


def together(work):
    """The results of `work(number)` on each thread. They start at once, and are switched often."""
    barrier, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def start(number):
        barrier.wait()
        return work(number)

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(start, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@tr.kernel
def weigh(x: tr.array[float], weight: float, y: tr.array[float]):
    i = tr.tid()
    y[i] = weight * x[i] * x[i]


@tr.kernel
def lift(mesh: tr.handle, weight: float, heights: tr.array[float]):
    i = tr.tid()
    z = tr.mesh_get(mesh).points[i % 3][2]
    heights[i] = weight * z * z


def test_first_launches_and_first_backward_passes():
    values = np.arange(50, dtype=np.float32)

    @tr.func
    def cube(x: float):
        return x * x * x

    @tr.kernel
    def common(x: tr.array[float], y: tr.array[float]):
        y[tr.tid()] = cube(x[tr.tid()])

    def work(number):
        factor = float(number % 2 + 2)

        @tr.kernel
        def own(y: tr.array[float], z: tr.array[float]):
            z[tr.tid()] = factor * y[tr.tid()]

        x = tr.array(values, requires_grad=True)
        y, z = tr.zeros_like(x), tr.zeros_like(x)
        with tr.Tape() as tape:
            tr.launch(common, 50, [x, y])
            tr.launch(own, 50, [y, z])
        tape.backward(grads={z: np.ones(50, np.float32)})
        assert_array_equal(z.numpy(), factor * values**3)
        assert_array_equal(x.grad.numpy(), 3 * factor * values**2)

    together(work)


def add_gradients(x, number):
    """Adds `2 * number * x` to the gradient of `x`, once in each round."""
    ones = tr.ones(SIZE, float)
    for _ in range(ROUNDS):
        y = tr.zeros(SIZE, float, requires_grad=True)
        with tr.Tape() as tape:
            tr.launch(weigh, SIZE, [x, float(number), y])
        tape.backward(grads={y: ones})


def test_a_shared_input_gets_the_gradient_of_every_tape():
    x = tr.full(2 * SIZE, 3.0, requires_grad=True)
    together(lambda number: add_gradients(x[SIZE:], number))
    assert_array_equal(x.grad.numpy(), np.repeat([0, 6 * ROUNDS * sum(range(THREADS))], SIZE))


def test_a_shared_tensor_gets_the_gradient_of_every_tape():
    torch = pytest.importorskip("torch")
    x = torch.full((SIZE,), 3.0, requires_grad=True)
    for _ in range(2):
        x.grad = None
        together(lambda number: add_gradients(x, number))
        assert_array_equal(x.grad.numpy(), 6 * ROUNDS * sum(range(THREADS)))


def test_a_backward_pass_waits_only_for_those_that_share_a_gradient(monkeypatch):
    def tape_of(x):
        y = tr.zeros(SIZE, float, requires_grad=True)
        with tr.Tape() as tape:
            tr.launch(weigh, SIZE, [x, 1.0, y])
        y.grad.fill_(1)
        return tape

    x = tr.ones(2 * SIZE, float, requires_grad=True)
    outer, apart, sharing = (tape_of(view) for view in (x[:SIZE], x[SIZE:], x[:SIZE]))
    with ThreadPoolExecutor(1) as pool:
        # The user's own function may wait for any other thread.
        outer.record_func(lambda: pool.submit(sharing.backward).result(60), [x[:SIZE]])
        y = outer.launches[0].arrays[1]
        outer._record_operation(
            "wait", reads=[y], writes=[y], backward=lambda _: pool.submit(apart.backward).result(60)
        )
        outer.backward()
    assert_array_equal(x.grad.numpy(), np.repeat([4, 2], SIZE))


def test_a_shared_mesh_under_every_kind_of_derivative():
    points = tr.array(op_kernels.TRIANGLE, dtype=tr.vec3, requires_grad=True)
    mesh, count = tr.Mesh(points, tr.array([0, 1, 2], dtype=int)), 150_000
    ones, slope = tr.ones(count, float), 2 * op_kernels.TRIANGLE * [0, 0, 1]

    def work(number):
        for _ in range(ROUNDS):
            heights = tr.zeros(count, float, requires_grad=True)
            if number % 4 == 3:
                direction = {points: tr.full(3, tr.vec3(float(number)))}
                _, (tangent,) = jvp(lift, count, [mesh, 1.0], [heights], tangents=direction)
                assert_array_equal(tangent.numpy(), np.tile(number * slope[:, 2], count // 3))
                continue
            with ShadowTape() if number % 2 == 0 else tr.Tape() as tape:
                if number % 2 == 0:
                    tape.watch(points)
                tr.launch(lift, count, [mesh, float(number), heights])
            tape.backward(grads={heights: ones})
            if number % 2 == 0:
                assert_array_equal(tape.gradient(points).numpy(), number * slope * count / 3)

    together(work)
    assert_array_equal(points.grad.numpy(), (1 + 5) * ROUNDS * slope * count / 3)


def test_meshes_come_and_go_beside_a_shared_one():
    shared, origins = op_kernels.triangle_mesh(), op_kernels.ORIGINS

    def work(number):
        for k in range(ROUNDS):
            vertices = op_kernels.TRIANGLE + np.float32([0, 0, number + k])
            for mesh, corners in (shared, op_kernels.TRIANGLE), (op_kernels.triangle_mesh(vertices), vertices):
                heights = np.zeros(2, np.float32)
                tr.launch(op_kernels.heights_kernel, 2, [mesh.id, origins, heights])
                assert_allclose(heights, op_kernels.heights_maths(corners, origins), rtol=1e-5)

    together(work)
