"""`print`, `printf`, the expectations and `assert`."""

import numpy as np
import pytest
from language_checks import output_of, refusal, run_body

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")


@wp.struct
class Sample:
    count: int
    v: wp.vec2


def test_print_shows_every_kind_of_value(capsys):
    shown = {
        "n[3]": "3",
        "x[1]": "-2.5",
        "x[0] > 0.0": "True",
        "wp.uint64(-n[1])": str(2**64 - 1),
        "wp.int8(-n[1])": "-1",
        "wp.float16(x[0])": "1.5",
        "'100% {text} \"é\" \\\\n'": '100% {text} "é" \\n',
        "wp.vec3(x[0], 1e10, 0.0)": "1.5 1e+10 0",
        "wp.mat22(1.0, 2.0, 3.0, x[2])": "1 2\n3 4",
        "wp.transform(wp.vec3(x[0]))": "(1.5 1.5 1.5) (0 0 0 1)",
        "Sample(n[2], wp.vec2(x[0]))": "Sample(count=2, v=1.5 1.5)",
        "x": "array(shape=(3,), dtype=float32)",
        "(1, x[0]), 'and', x.shape": "(1, 1.5) and (3,)",
    }
    run_body("".join(f"print({expression})\n" for expression in shown), Sample=Sample)
    assert capsys.readouterr().out == "".join(f"{text}\n" for text in shown.values())


def test_printf_follows_c(capsys):
    body = r"""
        wp.printf("%d|%5i|%-4d|%03u|%lld\n", -n[1], n[2], n[3], wp.uint8(n[4]), wp.int64(n[1]) << 40)
        wp.printf("%f|%8.2f|%e|%g|%+.0f\n", x[0], x[1], wp.float64(x[2]), wp.float16(x[0]), 2.0)
        wp.printf("%x|%#X|%u|%c|%s|%4s|100%%|%d", n[7] + 248, 255, -n[1], 65, "50%", "ab", x[0] > 0.0)
    """
    run_body(body)
    assert capsys.readouterr().out.split("\n") == [
        f"-1|    2|3   |004|{2**40}",
        "1.500000|   -2.50|4.000000e+00|1.5|+2",
        "ff|0XFF|4294967295|A|50%|  ab|100%|1",
    ]


@pytest.mark.cpu_only
def test_output_is_in_thread_order(capsys, every_width):
    @wp.kernel
    def chatter():
        i = wp.tid()
        for k in range(i % 3):
            wp.printf("%d.%d ", i, k)

    wp.launch(chatter, 5000)
    assert capsys.readouterr().out == "".join(f"{i}.{k} " for i in range(5000) for k in range(i % 3))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("wp.printf('%d %d', 1)", "has 2 conversions, but got 1 values"),
        ("wp.printf('%d', x[0])", "`%d` of printf() cannot show float32"),
        ("wp.printf('%s', n[0])", "`%s` of printf() cannot show int32"),
        ("wp.printf('%f', wp.vec2())", "cannot show vec2f"),
        ("wp.printf('%n', n[0])", "does not support the conversion `%n`"),
        ("wp.printf('50%')", "conversion"),
        ("wp.printf(n[0])", "must be a string"),
        ("wp.expect_eq(x[0], n[0])", "needs two values of one type"),
        ("wp.expect_near(n[0], n[0])", "needs floats"),
        ("assert n[0] > 0, n[0]", "must be a string"),
    ],
)
def test_misuse_is_found_at_compile_time(body, message):
    assert message in refusal(body)


def test_expectations_that_hold_do_nothing():
    body = """
        wp.expect_eq(n[1], 1)
        wp.expect_eq(x[0] > 0.0, True)
        wp.expect_eq(wp.mat22(x[0]), wp.mat22(1.5))
        wp.expect_neq(wp.vec2(x[0], x[1]), wp.vec2(1.5))
        wp.expect_near(x[0], 1.5000001)
        wp.expect_near(x[0] / 0.0, wp.inf)
        wp.expect_near(wp.vec2(x[0]), wp.vec2(1.0, 2.0), tolerance=0.5)
        assert n[1] and x
        out[0] = 1.0
    """
    assert run_body(body)[0] == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("wp.expect_eq(n[1], 2)", "expect_eq failed: 1 is not 2"),
        ("wp.expect_eq(wp.vec2(x[0]), wp.vec2(1.5, 2.0))", "expect_eq failed: 1.5 1.5 is not 1.5 2"),
        ("wp.expect_neq(n[1], 1)", "expect_neq failed: both values are 1"),
        ("wp.expect_near(x[0], 2.0, 0.25)", "expect_near failed: 1.5 and 2 differ by more than 0.25"),
        ("wp.expect_near(x[0] * wp.nan, 2.0, 0.25)", "expect_near failed: nan and 2"),
        ("assert n[5] % 2 == 0", "assertion failed: n[5] % 2 == 0"),
        ("assert False, 'not 100% {sure}'", "not 100% {sure}"),
    ],
)
def test_expectations_that_fail_raise(body, message):
    with pytest.raises(AssertionError) as caught:
        run_body(body)
    assert str(caught.value).startswith(message)
    assert str(caught.value).endswith(body)


def test_an_assertion_names_the_first_thread_and_the_function(every_width):
    @wp.func
    def checked(v: int):
        assert v < 13
        return v

    @wp.kernel
    def copy(x: wp.array[int], out: wp.array[int]):
        out[wp.tid()] = checked(x[wp.tid()])

    with pytest.raises(AssertionError, match="in kernel `copy`, thread 13, in function `checked`, at test_printing"):
        output_of(copy, 20, np.arange(20, dtype=np.int32), dim=20)
