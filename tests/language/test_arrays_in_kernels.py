"""Views, attributes and local arrays."""

import numpy as np
import pytest
from language_checks import output_of, refusal, run_body

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")


def test_slices_clamp_as_pythons_do(every_width):
    @wp.kernel
    def digits(x: wp.array[int], bounds: wp.array[wp.vec3i], out: wp.array[int]):
        i = wp.tid()
        start, stop, step = bounds[i]
        part = x[start:stop:step]
        for k in range(part.shape[0]):
            out[i] = out[i] * 10 + part[k]

    x = np.arange(1, 6, dtype=np.int32)
    bounds = [(a, b, c) for a in range(-7, 8, 2) for b in range(-7, 8) for c in (-3, -1, 1, 2)]
    expected = [int("0" + "".join(map(str, x[a:b:c]))) for a, b, c in bounds]
    assert output_of(digits, len(bounds), x, np.array(bounds, np.int32), dim=len(bounds)) == expected


def test_views_share_memory_and_can_be_passed_and_returned(every_width):
    @wp.func
    def column(a: wp.array2d[int], j: int) -> wp.array[int]:
        return a[:, j]

    @wp.kernel
    def edit(a: wp.array3d[int]):
        i = wp.tid()
        column(a[i], -1)[1] = a[i][0][1] + a[i, ::-1, 1:][0, 0]

    a = np.arange(9 * 3 * 4, dtype=np.int32).reshape(9, 3, 4)
    expected = a.copy()
    expected[:, 1, -1] = a[:, 0, 1] + a[:, -1, 1]
    wp.launch(edit, 9, [a])
    assert a.tolist() == expected.tolist()


def test_attributes():
    @wp.kernel
    def describe(a: wp.array2d[wp.vec2d], axis: int, out: wp.array[int]):
        rows, columns = a.shape
        out[0], out[1], out[2], out[3], out[4] = rows, columns, a.shape[axis], a.shape[2], len(a)
        out[5], out[6], out[7], out[8] = a.ndim, a.size, a.strides[0], len(a.dtype())

    assert output_of(describe, 9, wp.zeros((3, 5), dtype=wp.vec2d), 1) == [3, 5, 5, 0, 3, 2, 15, 80, 2]


def test_sizes_past_int32_are_read_with_a_cast_and_never_wrap():
    @wp.kernel
    def measure(a: wp.array2d[wp.uint8], narrow: bool, out: wp.array[wp.int64]):
        out[0], out[1] = wp.int64(a.shape[0]), wp.int64(a.size)
        if narrow:
            rows = a.shape[0]
            out[0] = wp.int64(rows)

    huge = np.broadcast_to(np.uint8(0), (2**33, 3))
    assert output_of(measure, 2, huge, False) == [2**33, 3 * 2**33]
    with pytest.raises(OverflowError, match=f"the size of axis 0 of `a` is {2**33}, which does not fit in int32"):
        output_of(measure, 2, huge, True)


def test_an_optional_array_is_an_array():
    @wp.struct
    class Extras:
        weights: wp.array[float] | None

    @wp.func
    def first(a: wp.array[float] | None = None):
        return a[0] if a is not None else -1.0

    @wp.kernel
    def read(a: wp.array[float] | None, extras: Extras, out: wp.array[float]):
        out[0], out[1], out[2] = first(a), first(extras.weights), first()

    assert output_of(read, 3, None, Extras(wp.ones(1))) == [-1, 1, -1]
    assert output_of(read, 3, wp.ones(1), Extras()) == [1, -1, -1]


def test_an_array_from_a_pointer():
    assert run_body("pairs = wp.array(ptr=n.ptr, shape=(4, 2), dtype=int)\nout[0] = float(pairs[2, 1])")[0] == 5


def test_a_view_is_bounds_checked():
    with pytest.raises(IndexError, match="index 2 is out of bounds for axis 0 of `part`, which has size 2"):
        run_body("part = n[1:3]\nout[0] = float(part[n[2]])")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = x[0, 0]", "`x` has 1 dimension, but got 2 indices"),
        ("y = x[1.0]", "an index must be an integer"),
        ("out[1:] = 0.0", "is a view of an array"),
        ("y = x.numpy()", "an array has no attribute `numpy` in a kernel"),
        ("x.shape[0] = 1", "the size of axis 0 of `x` cannot be assigned to"),
        ("y = x + x", "`+` cannot combine array"),
        ("for y in x:\n    pass", "loop over range(a.shape[0])"),
        ("y = wp.zeros(n[2], dtype=float)", "known at compile time"),
        ("y = wp.zeros(0, dtype=float)", "a local array has 1 to"),
        ("y = wp.zeros(2, dtype=float)\ny = wp.zeros(3, dtype=float)", "a variable keeps its type"),
    ],
)
def test_misused_arrays(body, message):
    assert message in refusal(body)


def test_each_thread_sorts_in_a_local_array_of_its_own(every_width):
    @wp.func
    def insert(items: wp.array[int], count: int, item: int):
        while count > 0 and items[count - 1] > item:
            items[count] = items[count - 1]
            count -= 1
        items[count] = item

    @wp.kernel
    def sort(x: wp.array2d[int], out: wp.array2d[int]):
        i = wp.tid()
        items = wp.zeros(shape=7, dtype=int)
        for k in range(x.shape[1]):
            insert(items, k, x[i, k])
        for k in range(len(items)):
            out[i, k] = items[k]

    x = np.random.default_rng(0).integers(-99, 99, (37, 7), np.int32)
    assert output_of(sort, x.shape, x, dim=37) == np.sort(x).tolist()


def test_a_local_array_is_zero_again_on_each_trip():
    body = """
        for k in range(n[4]):
            cells = wp.empty((2, 2), dtype=wp.vec2)
            cells[1, k % 2].y += 1.0
            out[k] = cells[1][0][1] + 2.0 * cells[1, 1].y
    """
    assert run_body(body) == [1, 2, 1, 2]


def test_local_arrays_are_values(every_width):
    @wp.func
    def step(pair: wp.array[int]) -> wp.fixedarray(dtype=int, shape=2):
        later = wp.zeros(2, dtype=int)
        later[0] = pair[1]
        later[1] = pair[0] + pair[1]
        return later

    @wp.kernel
    def fibonacci(out: wp.array[wp.vec4i]):
        i = wp.tid()
        pair = other = wp.zeros(2, dtype=int)
        pair[1] = 1
        start = pair
        both = (pair, other)
        for _ in range(i):
            pair = step(pair)
            start, other = other, start
            both = (both[1], both[0])
        out[i] = wp.vec4i(pair[0], start[1], other[1], both[1][1])

    numbers = [0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55]
    assert output_of(fibonacci, 11, dim=11) == [[n, 1 - i % 2, i % 2, i % 2] for i, n in enumerate(numbers)]


def test_a_fixedarray_parameter_takes_only_its_shape():
    before = "@wp.func\ndef mark(a: wp.fixedarray(dtype=float, shape=2)):\n    a[1] = 3.0"
    assert run_body("a = wp.zeros(2, dtype=float)\nmark(a)\nout[0] = a[1]", before)[0] == 3
    assert "must be fixedarray(dtype=float32, shape=(2,)), not array" in refusal("mark(x)", before)
    assert "not fixedarray(dtype=float32, shape=(3,))" in refusal("mark(wp.zeros(3, dtype=float))", before)


def test_a_local_array_is_bounds_checked():
    with pytest.raises(IndexError, match="index 5 is out of bounds for axis 0 of `a`, which has size 2"):
        run_body("a = wp.zeros(2, dtype=float)\na[n[5]] = 1.0")


@wp.struct
class Holder:
    values: wp.array[float]


@wp.func(inline=False)
def keep(holders: wp.array[Holder], values: wp.array[float]):
    holders[0].values = values


def test_a_local_array_cannot_outlive_its_thread():
    @wp.kernel
    def directly(holders: wp.array[Holder]):
        holders[0] = Holder(wp.zeros(4, dtype=float)[1:])

    @wp.kernel
    def through_a_call(holders: wp.array[Holder]):
        keep(holders, wp.zeros(4, dtype=float))

    for kernel, text in (directly, r"holders\[0\] = Holder"), (through_a_call, r"holders\[0\].values = values"):
        with pytest.raises(wp.CompileError, match=rf"(?s)a local array .* cannot be stored in memory.*{text}"):
            wp.launch(kernel, 1, [wp.zeros(1, dtype=Holder)])


def test_a_view_of_a_local_array_cannot_leave_its_function():
    @wp.struct
    class Holder:
        values: wp.array[float]

    @wp.func
    def held():
        return Holder(wp.zeros(shape=2, dtype=float))

    @wp.func
    def tail():
        values = wp.zeros(shape=2, dtype=float)
        return values[1:]

    for function in held, tail:
        assert f"`{function.key}` cannot return a view of its own local array" in refusal("y = f()", f=function)
