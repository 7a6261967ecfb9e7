"""Random launches, copies and fills on overlapping views of one array, against NumPy's complex-step derivatives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tape_kernels import add_squares, multiply, next_row, run, square_in_place, tracked

import treadle as wp

SIDE = 4
VIEWS = [*range(SIDE), (slice(None), 1), (slice(None), 2), (2, slice(None, None, -1))]
views, rows = st.sampled_from(VIEWS), st.integers(0, SIDE - 1)
steps = st.one_of(
    st.tuples(st.just("multiply"), rows, rows, rows),
    st.tuples(st.just("add_squares"), st.permutations(range(SIDE))),
    st.tuples(st.just("square"), views),
    st.tuples(st.just("next_row"), st.integers(-1, SIDE - 2)),
    st.tuples(st.just("copy"), views, views),
    st.tuples(st.just("fill"), views),
    st.tuples(st.just("look"), views),
)


def on_device(a, program):
    for step in program:
        match step:
            case "multiply", x, w, y:
                run(multiply, a[x], a[w], a[y])
            case "add_squares", (x, y, *_):
                run(add_squares, a[x], a[y])
            case "square", x:
                run(square_in_place, a[x])
            case "next_row", t:
                wp.launch(next_row, SIDE, [a, t])
            case "copy", x, y:
                wp.copy(a[y], a[x])
            case "fill", x:
                a[x].fill_(0.5)
            case "look", x:
                a[x].numpy()
    return a


def in_numpy(a, program):
    for step in program:
        match step:
            case "multiply", x, w, y:
                a[y] = a[x] * a[w]
            case "add_squares", (x, y, *_):
                a[y] += a[x] ** 2
            case "square", x:
                a[x] **= 2
            case "next_row", t:
                a[t + 1] = np.sin(a[t])
            case "copy", x, y:
                a[y] = a[x].copy()
            case "fill", x:
                a[x] = 0.5
    return a


@pytest.mark.filterwarnings("ignore:.*go to the host")  # a look uses no values
@settings(max_examples=150)
@given(st.lists(steps, max_size=8), st.lists(steps, max_size=2))
def test_both_modes(program, afterwards):
    start, seed = np.random.default_rng(0).uniform(0.3, 0.9, (2, SIDE, SIDE))
    nudges = 1e-30j * np.eye(SIDE**2).reshape(-1, SIDE, SIDE)
    jacobian = np.array([in_numpy(start + nudge, program).imag.ravel() / 1e-30 for nudge in nudges])

    def check(found, expected):
        np.testing.assert_allclose(found.list(), expected.ravel(), rtol=1e-4, atol=1e-5)

    a = tracked(start)
    with wp.Tape() as tape:
        on_device(a, program)
    on_device(a, afterwards)
    result = wp.zeros_like(a)
    with tape:
        wp.copy(result, a)
    for count in 1, 2:
        tape.backward(grads={result: seed})
        check(a.grad, count * jacobian @ seed.ravel())
    check(a, in_numpy(start.copy(), program + afterwards))

    _, tangent = wp.autograd.jvp(on_device, inputs=[tracked(start), program], tangents=[seed, None])
    check(tangent, seed.ravel() @ jacobian)
