import gc

import numpy as np
import pytest
from language_checks import output_of, refusal, run_body

import treadle as wp

pytestmark = pytest.mark.usefixtures("any_device")


@wp.struct
class Inner:
    flag: bool
    half: wp.float16
    v: wp.vec3d


@wp.struct
class Outer:
    tag: wp.int8
    inner: Inner
    m: wp.mat22
    weight: float = 2.5


@wp.struct
class Buffer:
    values: wp.array[float]
    count: int


@wp.struct
class Scene:
    scale: float
    buffer: Buffer
    grid: wp.array2d[int]


def test_nested_structs_as_arguments_results_and_elements(every_width):
    @wp.func
    def advanced(s: Outer, i: int) -> Outer:
        s.tag += wp.int8(i)
        s.inner.v[i % 3] = 7.0
        s.inner.flag = i % 2 == 0
        return s

    @wp.kernel
    def fill(seed: Outer, out: wp.array[Outer]):
        i = wp.tid()
        out[i] = advanced(seed, i)
        out[i].m[1, 0] = float(seed.tag)
        out[i].inner.half *= 2.0

    seed = Outer(tag=3)
    seed.inner.half = 0.25
    out = wp.zeros(11, dtype=Outer)
    wp.launch(fill, 11, [seed, out])
    records, i = out.numpy(), np.arange(11)
    assert records["tag"].tolist() == (3 + i).tolist()
    assert records["inner"]["flag"].tolist() == (i % 2 == 0).tolist()
    assert records["inner"]["v"].tolist() == (7 * np.eye(3)[i % 3]).tolist()
    assert records["inner"]["half"].tolist() == [0.5] * 11
    assert records["m"].tolist() == [[[0, 0], [3, 0]]] * 11
    assert records["weight"].tolist() == [2.5] * 11


@pytest.mark.cpu_only
def test_a_kernel_sees_writes_through_a_numpy_view():
    @wp.kernel
    def read(items: wp.array[Outer], out: wp.array[wp.float64]):
        out[wp.tid()] = items[wp.tid()].inner.v.y

    items = wp.zeros(3, dtype=Outer)
    items.numpy()["inner"]["v"][:, 1] = [0.1, 0.2, 0.3]
    assert output_of(read, 3, items, dim=3) == [0.1, 0.2, 0.3]


def test_constructors_defaults_and_copies():
    body = """
        a = Outer(1, weight=x[0])
        b = a
        b.weight = 9.0
        out[0], out[1], out[2], out[3] = a.weight, Outer().weight, float(b.tag), float(Inner(True, 0.5).half)
    """
    assert run_body(body, Outer=Outer, Inner=Inner) == [1.5, 2.5, 1, 0.5]


def test_structs_hold_arrays(every_width):
    @wp.kernel
    def scale(scene: Scene, out: wp.array[float]):
        i = wp.tid()
        mine = Buffer(out, 1)
        mine.values[i] = scene.buffer.values[i] * scene.scale
        scene.grid[i, 1] += scene.buffer.count + mine.count

    scene = Scene(2.0, Buffer(wp.array([1.0, 2.0, 3.0], dtype=float), 4), wp.ones((3, 2), dtype=int))
    assert output_of(scale, 3, scene, dim=3) == [2, 4, 6]
    assert scene.grid.numpy().tolist() == [[1, 6]] * 3


def test_arrays_of_structs_that_hold_arrays(every_width):
    @wp.kernel
    def total(buffers: wp.array[Buffer], out: wp.array[float]):
        i = wp.tid()
        for k in range(len(buffers[i].values)):
            out[i] += buffers[i].values[k]
        buffers[i].values[0] = -1.0

    first = wp.ones(1)
    buffers = wp.array([Buffer(first), *(Buffer(wp.full(n, float(n))) for n in range(2, 12))], dtype=Buffer)
    gc.collect()
    assert output_of(total, 11, buffers, dim=11) == [n * n for n in range(1, 12)]
    assert first.numpy().tolist() == [-1]


@pytest.mark.cpu_only
def test_an_unset_array_field_is_false_and_faults_when_indexed():
    @wp.kernel
    def first(b: Buffer, careful: bool, out: wp.array[float]):
        out[0] = -1.0 if careful and not b.values else b.values[0]

    assert output_of(first, 1, Buffer(), True) == [-1]
    with pytest.raises(IndexError, match=r"`b\.values`.*None"):
        output_of(first, 1, Buffer(), False)


@pytest.mark.cpu_only
def test_read_only_memory_stays_so_behind_an_array_of_structs():
    @wp.kernel
    def write(buffers: wp.array[Buffer]):
        buffers[0].values[0] = 1.0

    frozen = np.zeros(1, np.float32)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        wp.launch(write, 1, [wp.array([Buffer(wp.from_dlpack(frozen))], dtype=Buffer)])
    assert frozen[0] == 0


def test_a_captured_struct_is_a_constant():
    assert run_body("out[0] = SEED.weight + float(SEED.tag)", SEED=Outer(4))[0] == 6.5
    assert "`HELD` holds arrays" in refusal("y = HELD.count", HELD=Buffer(wp.zeros(1)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Buffer().size", "struct `Buffer` has no field `size`; it has values, count"),
        ("y = Buffer(x, 1, 2)", "has 2 fields, but got 3 values"),
        ("y = Buffer(n)", "field `values` of struct `Buffer` must be array(dtype=float32), not array(dtype=int32)"),
        ("y = Buffer(total=1)", "unexpected or repeated field `total`"),
        ("y = Buffer()\ny.count = x[0]", "`y.count` must be int32, not float32"),
        ("y = Buffer() + Buffer()", "`+` cannot combine Buffer and Buffer"),
        ("y = Buffer()[0]", "cannot be indexed"),
    ],
)
def test_misused_structs(body, message):
    assert message in refusal(body, Buffer=Buffer)
