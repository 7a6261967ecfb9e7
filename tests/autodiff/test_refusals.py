import pytest
from derivative_checks import scalar_gradient

import treadle as wp
from treadle.compiler.derivatives import adjoint_of, tangent_of

Floats, Ints = wp.array[float], wp.array[int]
ACTIVE = frozenset({"x", "y"})


@wp.kernel
def ticket(x: Floats, count: Ints, y: Floats):
    y[wp.atomic_add(count, 0, 1)] = x[0]


@wp.kernel
def running_total(x: Floats, y: Floats):
    y[1] = wp.atomic_add(y, 0, x[0])


@wp.kernel
def swap(x: Floats, y: Floats):
    wp.atomic_cas(y, 0, 0.0, x[0])


@wp.kernel
def flip(x: Floats, y: Floats):
    y[0] = wp.cast(wp.cast(x[0], wp.uint32) ^ wp.uint32(1), float)


@wp.kernel
def lower_then_reset(x: Floats, y: Floats):
    wp.atomic_min(y, 0, x[0])
    y[1] = x[1]


@wp.func_native("return 2.0f * x;")
def native_double(x: float) -> float: ...


@wp.kernel
def bare_snippet(x: Floats, y: Floats):
    y[0] = native_double(x[0])


@wp.func
def clipped(x: float):
    return x


@wp.func_grad(clipped)
def _(x: float, adj_ret: float):
    wp.adjoint[x] += wp.clamp(adj_ret, -1.0, 1.0)


@wp.kernel
def custom(x: Floats, y: Floats):
    y[0] = clipped(x[0])


@pytest.mark.parametrize(
    ("derive", "kernel", "remedy", "line"),
    [
        (adjoint_of, ticket, "func_replay", "atomic_add"),
        (adjoint_of, running_total, "later launch", "atomic_add"),
        (tangent_of, running_total, "later launch", "atomic_add"),
        (adjoint_of, swap, "func_grad", "atomic_cas"),
        (adjoint_of, flip, "func_grad", "wp.cast"),
        (tangent_of, flip, "func_grad", "wp.cast"),
        (adjoint_of, lower_then_reset, "another launch", "atomic_min"),
        (adjoint_of, bare_snippet, "adj_snippet", "native_double"),
        (tangent_of, bare_snippet, "reverse mode only", "native_double"),
        (tangent_of, custom, "reverse mode only", "clipped"),
    ],
)
def test_a_refusal_names_the_line_and_the_remedy(derive, kernel, remedy, line):
    with pytest.raises(wp.GradientError, match=rf"(?s){remedy}.*test_refusals.py:\d+\n.*{line}"):
        derive(kernel, ACTIVE)


def test_nothing_is_refused_off_the_path_of_a_derivative():
    @wp.kernel
    def bystanders(x: Floats, count: Ints, log: Floats, y: Floats):
        log[wp.atomic_add(count, 0, 1)] = native_double(x[0])
        noise = float(wp.cast(x[0], wp.uint32) >> wp.uint32(30))
        y[0] = x[0] * noise * native_double(clipped(log[1] * 0.0 + 3.0))

    tangent_of(bystanders, ACTIVE)
    with pytest.raises(wp.GradientError, match="func_replay"):  # It reads `log` back, wherever the atomic put it.
        adjoint_of(bystanders, ACTIVE)

    @wp.kernel
    def logged(x: Floats, count: Ints, log: Floats, y: Floats):
        log[wp.atomic_add(count, 0, 1)] = native_double(x[0])
        y[0] = x[0] * float(wp.cast(x[0], wp.uint32) >> wp.uint32(30)) * native_double(clipped(3.0))

    assert scalar_gradient(logged, [2.0], wp.zeros(1, int), wp.zeros(1)) == [6]


def test_a_second_derivative_through_an_atomic_max_is_refused():
    @wp.kernel
    def largest(x: Floats, y: Floats):
        wp.atomic_max(y, 0, x[wp.tid()] * x[0])

    with pytest.raises(wp.GradientError, match="atomic_max"):
        adjoint_of(tangent_of(largest, ACTIVE), ACTIVE | {"tangent[x]", "tangent[y]"})
