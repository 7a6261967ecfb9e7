"""What the language keeps from Warp and what it does better, one test for each promise."""

import logging
import math

import numpy as np
import pytest
from language_checks import defined, output_of, refusal, run_body

import treadle as wp

pytestmark = pytest.mark.usefixtures("every_width")


def evaluated(function, *values):
    """`function` in several lanes of a kernel, on floats that the compiler cannot see."""
    function, count = wp.func(function), len(values)

    @wp.kernel
    def apply(x: wp.array2d[float], out: wp.array2d[float]):
        i = wp.tid()
        results = function(*wp.array(ptr=x[i].ptr, shape=1, dtype=wp.static(wp.types.vector(count, float)))[0])
        for k in range(wp.static(len(results))):
            out[i, k] = float(results[k])
        out[i, -1] = float(len(results))

    first, *others = output_of(apply, (9, 32), np.tile(np.float32(values), (9, 1)), dim=9)
    assert others == [first] * 8
    return first[: int(first[-1])]


class TestKept:
    def test_types(self):
        def sizes(x: float):
            return int(x) * 65536 * 65536, x + 1e-10 == x

        assert evaluated(sizes, 1.0) == [0, 1]
        assert "never promoted" in refusal("y = x[0] + n[0]")
        assert "never promoted" in refusal("y = wp.int64(n[0]) + n[0]")
        assert "a variable keeps its type" in refusal("y = x[0]\ny = n[0]")

    def test_division(self):
        def divide(x: float, y: float):
            a, b = int(x), int(y)
            return (
                a / b,
                a // b,
                a % b,
                -a % -b,
                x // y,
                x % y,
                -7 / 2,
                -7 // 2,
                -7 % 2,
                7 % -2,
                -7.5 // 2.0,
                -7.5 % 2.0,
            )

        assert evaluated(divide, -7.5, 2.0) == [-3, -4, -1, 1, -4, -1.5] * 2

    def test_integers(self):
        def integers(x: float):
            a = int(x)
            return a, 2147483647 - a == -2147483642, a >> 1, a and 5, 0 or a

        assert evaluated(integers, -7.9) == [-7, 1, -4, 1, 1]

    def test_maths(self):
        def maths(half: float, zero: float, nan: float):
            rounded = wp.round(half), wp.rint(half), wp.sign(zero), wp.step(zero - 1.0), wp.step(zero)
            ends = wp.min(nan, half), wp.min(half, nan), wp.max(nan, half), wp.max(half, nan)
            return *rounded, wp.frac(half - 10.0), wp.acos(zero + 2.0), *ends, math.sin(half)

        *exact, sine = evaluated(maths, 2.5, 0.0, np.nan)
        assert exact == [3, 2, 1, 1, 0, -0.5, 0, 2.5, 2.5, 2.5, 2.5]
        assert sine == pytest.approx(math.sin(2.5))

    def test_scope(self):
        def scope(x: float):
            trips = 0
            for i in range(int(x)):
                inside = i * 2
                i = 100
                trips += 1
            if x > 0.0:
                branch = 7
            return trips, inside, i, branch

        assert evaluated(scope, 3.0) == [3, 4, 100, 7]
        names = defined("@wp.kernel\ndef fill(out: wp.array[int]):\n    out[0] = STEP", STEP=0)
        for names["STEP"] in 1, 2:
            assert output_of(names["fill"], 1) == [1]

    def test_vectors(self):
        def vectors(x: float):
            v = wp.vec3(x, 2.0, 3.0)
            copy = v
            copy[0] = 9.0
            return v[0], v[-1], v[1:][0], v == copy, v == wp.vec3(1, 2, 3), *wp.normalize(v * 0.0)

        @wp.kernel
        def write_through(out: wp.array[wp.vec2]):
            out[wp.tid()][0] = 5.0

        assert evaluated(vectors, 1.0) == [1, 3, 2, 0, 1, 0, 0, 0]
        assert output_of(write_through, 9, dim=9) == [[5, 0]] * 9
        assert "use dot(), cross() or cw_mul()" in refusal("y = wp.vec3() * wp.vec3()")

    def test_matrices(self):
        def matrices(x: float):
            m, full = wp.mat22(1.0, x, 3.0, 4.0), wp.mat22(x)
            return *m[0], *(m * m)[0], *(m @ m)[1], *full[1], wp.inverse(full) == wp.mat22()

        assert evaluated(matrices, 2.0) == [1, 2, 7, 10, 15, 22, 2, 2, 1]

    def test_quaternions(self):
        def quaternions(one: float):
            i, j = wp.quat(one, 0.0, 0.0, 0.0), wp.quat(0.0, one, 0.0, 0.0)
            return *(i * j), (i * i).w, *wp.quat(), *wp.normalize(wp.quat() * one), *wp.transform(wp.vec3(2.0), j)

        assert evaluated(quaternions, 1.0) == [0, 0, 1, 0, -1, 0, 0, 0, 0, 0, 0, 0, 1, 2, 2, 2, 0, 1, 0, 0]

    def test_arrays(self):
        @wp.kernel
        def leading(x: wp.array(dtype=float), out: wp.array[float]):
            out[wp.tid()] += x[-1]

        source = np.array([1, 2], np.float32)
        a = wp.array(source, requires_grad=True)
        source[1] = 9
        a.numpy()[1] += 1
        assert output_of(leading, 2, a, dim=(2, 5)) == [15, 15]
        assert wp.zeros_like(a).requires_grad


class TestBetter:
    def test_a_literal_takes_the_type_of_what_it_meets(self):
        @wp.kernel
        def literals(x: float, d: wp.float64, out: wp.array[wp.float64]):
            out[0], out[1], out[2] = wp.float64(x * 2), d * 0.1, wp.float64(1.0 / 3.0)

        assert output_of(literals, 3, 1.5, 3.0) == [3, 3.0 * 0.1, 1 / 3]

    def test_a_literal_variable_changes_in_a_loop(self):
        assert run_body("s = 0.0\nfor k in range(n[3]):\n    s += x[k]\nout[0] = s")[0] == 3

    def test_swaps_and_loop_else_mean_what_they_do_in_python(self):
        def swap(x: float, y: float):
            finished = False
            for _ in range(int(x + y)):
                x, y = y, x
            else:
                finished = True
            return x, y, finished

        assert evaluated(swap, 1.0, 2.0) == [2, 1, 1]

    def test_an_integer_that_does_not_fit_is_named(self):
        @wp.kernel
        def take(small: wp.uint8):
            pass

        class Limits:
            most = 2**31

        with pytest.raises(OverflowError, match="argument `small` of kernel `take`"):
            wp.launch(take, 1, [256])
        assert "`BIG` is 2654435761, which does not fit in int32" in refusal("n[0] = n[1] * BIG", BIG=2654435761)
        assert "`Limits.most` is 2147483648, which" in refusal("n[0] = Limits.most", Limits=Limits)

    def test_faults_raise_with_kernel_line_and_value_and_the_next_launch_works(self):
        @wp.kernel
        def risky(x: wp.array[int], offset: int, out: wp.array[int]):
            i = wp.tid()
            out[i] = 60 / x[i + offset]

        x, line = np.arange(12, dtype=np.int32), risky.func.__code__.co_firstlineno + 3
        where = f"at test_dialect.py:{line}\n      out[i] = 60 / x[i + offset]"
        faults = [
            (x, 3, IndexError, "index 12 is out of bounds for axis 0 of `x`, which has size 12", 9),
            (x, -1, ZeroDivisionError, "integer division or modulo by zero", 1),
            (
                None,
                0,
                IndexError,
                "index 0 is out of bounds for axis 0 of `x`, which has size 0, because it is None",
                0,
            ),
        ]
        for array, offset, error, message, thread in faults:
            with pytest.raises(error) as caught:
                output_of(risky, 10, array, offset, dim=10)
            assert str(caught.value) == f"{message}\n  in kernel `risky`, thread {thread}, {where}"
        assert output_of(risky, 10, x, 1, dim=10) == [60 // k for k in range(1, 11)]

    def test_assert_and_expect_eq_raise(self):
        for body in "assert x[0] < 0.0", "wp.expect_eq(n[1], 2)":
            with pytest.raises(AssertionError, match="in kernel `body`"):
                run_body(body)

    def test_an_ill_typed_kernel_fails_alone(self):
        @wp.kernel
        def bad(out: wp.array[int]):
            out[0] = wp.vec3()

        @wp.kernel
        def good(out: wp.array[int]):
            out[0] = 1

        for _ in range(2):
            with pytest.raises(wp.CompileError):
                output_of(bad, 1)
            assert output_of(good, 1) == [1]

    def test_one_thread_and_one_lane_give_warps_order(self):
        @wp.kernel
        def running_total(out: wp.array[int]):
            i = wp.tid()
            out[i + 1] = out[i] + i

        wp.config.cpu_threads = wp.config.simd_width = 1
        assert output_of(running_total, 50_001, dim=50_000) == [0, *np.cumsum(np.arange(50_000))]

    def test_a_launch_needs_no_device(self):
        @wp.kernel
        def fill(out: wp.array[int]):
            out[0] = 1

        out = wp.zeros(1, dtype=int, device="cpu")
        assert wp.launch(fill, 1, [out], record_cmd=True).device == out.device

    def test_compiling_reports_through_logging(self, caplog, capfd):
        wp.config.cache_kernels = False
        with caplog.at_level(logging.DEBUG, "treadle"):
            run_body(f"out[0] = x[0] + {918273 + (wp.config.simd_width or 0)}.0")
        assert "compiled kernel body" in caplog.text
        assert capfd.readouterr() == ("", "")

    def test_jax_memory_is_neither_written_nor_copied_in_silence(self):
        jnp = pytest.importorskip("jax.numpy")

        @wp.kernel
        def fill(out: wp.array[float]):
            out[0] = 1.0

        with pytest.raises(ValueError, match="read-only"):
            wp.launch(fill, 1, [jnp.zeros(2)])
        misaligned = wp.ones(4)[1:]
        with pytest.raises((ValueError, BufferError), match="copy=True"):
            wp.to_jax(misaligned)
        assert wp.to_jax(misaligned, copy=True).tolist() == [1, 1, 1]
