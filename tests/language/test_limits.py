"""Programs just inside each limit run, and those past it are refused with the limit in the message."""

import sys

import pytest
from language_checks import refusal, run_body

import treadle as wp
from treadle.frontend import limits
from treadle.frontend.function import helper


def early_returns(count):
    return "".join(f"if n[1] == {k + 2}:\n    return\n" for k in range(count)) + "out[0] = 1.0"


def test_nesting():
    depth = sys.getrecursionlimit()
    assert run_body(early_returns(limits.MAX_NESTING - 2))[0] == 1
    assert f"nest more than {limits.MAX_NESTING} deep" in refusal(early_returns(limits.MAX_NESTING + 1))
    assert sys.getrecursionlimit() == depth


def test_long_chains_of_branches_and_conditions():
    chain = "if n[7] == 0:\n    pass\n" + "".join(f"elif n[7] == {k}:\n    out[0] = {k}.0\n" for k in range(1, 200))
    assert run_body(chain)[0] == 7
    terms = " or ".join(f"n[0] == {k}" for k in range(limits.MAX_NESTING + 2))
    assert "nest more than" in refusal(f"y = {terms}")


def test_a_long_expression():
    assert run_body("y = x[2]\nout[0] = " + " + ".join(["y"] * 900))[0] == 3600


def call_chain(depth, body="f{k}(v) + 1.0", decorator="@wp.func"):
    first = f"{decorator}\ndef f0(v: float):\n    return v * v + 1.0\n"
    return first + "".join(
        f"{decorator}\ndef f{k + 1}(v: float):\n    return {body.format(k=k)}\n" for k in range(depth - 1)
    )


def test_call_depth():
    most = limits.MAX_CALL_DEPTH
    assert run_body(f"out[0] = f{most - 1}(x[2])", call_chain(most))[0] == 16 + most
    assert f"calls nest more than {most} deep" in refusal(f"out[0] = f{most}(x[2])", call_chain(most + 1))


def test_recursion_on_ever_new_types():
    before = "@wp.func\ndef grow(items):\n    return grow((*items, 1))"
    assert "recursion is not supported" in refusal("y = grow(())", before)


def test_calls_that_double_at_each_level_compile_at_once():
    body = "if n[0] > 0:\n    out[0] = f29(x[0])\nout[1] = 1.0"
    assert run_body(body, call_chain(30, "f{k}(f{k}(v))"))[1] == 1


def test_forced_inlining():
    message = refusal("out[0] = f39(x[0])", call_chain(40, "f{k}(f{k}(v))", "@wp.func(inline=True)"))
    assert f"passes the limit of {limits.MAX_OPS} operations" in message


def test_operations():
    body = "m = wp.matrix(x[0], shape=(64, 64))\nm[0, 0] = x[1]\n" + "for k in range(16):\n    m = m * 2.0 + big\n"
    big = wp.types.matrix((64, 64), float)(*range(4096))
    assert f"more than {limits.MAX_OPS} operations" in refusal(body, big=big)


def test_operations_inside_a_built_in():
    @helper
    def power(m):
        for _ in range(20):
            m = m * m[0, 0] + type(m)(*[k for k in range(4096)])  # noqa: C416
        return m

    message = refusal("y = power(wp.matrix(x[0], shape=(64, 64)))", power=power)
    assert f"more than {limits.MAX_OPS} operations" in message


def test_statements():
    body = "for i in range(4000):\n    for j in range(4000):\n        y = wp.static(i + j)\n" + "        pass\n" * 50
    assert f"more than {limits.MAX_STATEMENTS} statements" in refusal(body)


@pytest.mark.parametrize(
    "body",
    [
        "for k in range(10**9):\n    y = wp.static(k)",
        "for k in wp.static(tuple(range(5000))):\n    pass",
        "y = wp.vector(*range(10**12))",
    ],
)
def test_trips_that_must_be_unrolled(body):
    assert str(limits.MAX_STATIC_TRIPS) in refusal(body)


def test_nested_constant_loops_stop_unrolling():
    loops = "".join("    " * depth + f"for k{depth} in range(16):\n" for depth in range(5))
    assert run_body(f"total = 0\n{loops}{'    ' * 5}total += n[1]\nout[0] = float(total)")[0] == 16**5


def test_deeply_nested_loops_that_each_learn_something():
    depth = 12
    opening = "".join(f"{'    ' * k}for k{k} in range(n[1]):\n{'    ' * k}    s{k} = 0.1\n" for k in range(depth))
    total = " + ".join(f"s{k}" for k in range(depth))
    assert run_body(f"{opening}out[0] = float(wp.float64(x[0]) + {total})")[0] == pytest.approx(2.7)


def test_local_memory(every_width):
    most = limits.MAX_LOCAL_BYTES // 4
    assert run_body(f"a = wp.zeros({most}, dtype=float)\na[-n[1]] = 2.0\nout[wp.tid()] = a[{most - 1}]")[0] == 2
    assert str(limits.MAX_LOCAL_BYTES) in refusal(f"a = wp.zeros({most + 1}, dtype=float)")
    two = f"a = wp.zeros({most}, dtype=float)\nb = wp.zeros(1, dtype=float)\nout[0] = a[n[0]] + b[n[0]]"
    assert f"the limit is {limits.MAX_LOCAL_BYTES}" in refusal(two)


@pytest.mark.parametrize("expression", ["10**10**10", "1 << 10**12"])
def test_huge_constants(expression):
    assert "more than 4096 bits" in refusal(f"y = {expression}")


def test_components():
    assert "1 to 4096 components" in refusal("y = wp.identity(n=1000, dtype=float)")
