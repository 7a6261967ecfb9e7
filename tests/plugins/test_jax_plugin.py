import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import run_python

import treadle as tr

jax = pytest.importorskip("jax")
jnp = jax.numpy


def test_dtypes_and_devices():
    for name in ["bool", "int8", "uint16", "uint32", "int64", "float16", "bfloat16", "float32", "float64"]:
        assert tr.dtype_from_jax(getattr(jnp, name)) is getattr(tr, name)
        assert tr.dtype_to_jax(getattr(tr, name)) is getattr(jnp, name)
    assert tr.dtype_to_jax(tr.handle) is jnp.int64
    assert tr.device_to_jax("cpu") == jax.devices("cpu")[0]
    assert tr.device_from_jax(jax.devices("cpu")[0]) is tr.get_device("cpu")
    with pytest.raises(TypeError, match="complex64"):
        tr.dtype_from_jax(jnp.complex64)


@pytest.mark.parametrize("route", [tr.from_jax, tr.from_dlpack, lambda x: tr.array(x, copy=False)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])  # by the buffer protocol, and by a legacy capsule
def test_jax_arrays_are_read_only_by_every_route(route, dtype):
    x = jnp.ones(3, dtype)
    a = route(x)
    assert a.ptr == x.unsafe_buffer_pointer()
    with pytest.raises(ValueError, match="read-only"):
        a.zero_()
    tr.from_jax(x, copy=True).zero_()
    assert x.tolist() == [1, 1, 1]


def test_a_bare_capsule_is_writable():
    assert tr.from_dlpack(jnp.ones(3).__dlpack__()).writable


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_import_survives_donation_and_deletion(dtype):
    x, y = jnp.ones(100_000, dtype), jnp.ones(100_000, dtype)
    a, b = tr.from_jax(x), tr.from_jax(y)
    jax.jit(lambda v: v + 1, donate_argnums=0)(x).block_until_ready()
    y.delete()
    jnp.zeros(100_000, dtype).block_until_ready()
    assert (a.numpy() == 1).all()
    assert (b.numpy() == 1).all()
    with pytest.raises(RuntimeError, match="deleted"):
        tr.from_jax(y)


def test_an_import_waits_for_the_computation():
    x = jnp.ones((600, 600))
    assert (tr.from_jax(x @ x @ x).numpy() == 600**2).all()


def test_things_without_memory_are_refused():
    with pytest.raises(TypeError, match="tracer"):
        jax.jit(tr.from_jax)(jnp.ones(2))
    with pytest.raises(TypeError, match="ndarray"):
        tr.from_jax(np.ones(2))
    with pytest.raises(TypeError, match="ndarray"):
        tr.to_jax(np.ones(2))


@pytest.mark.parametrize("dtype", [tr.int64, tr.uint64, tr.float64, tr.handle, tr.vec3d])
@pytest.mark.parametrize("copied", [False, True])
def test_64_bit_values_are_never_narrowed(dtype, copied):
    with pytest.raises(TypeError, match="x64"):
        tr.to_jax(tr.zeros(2, dtype), copy=copied)


@pytest.mark.parametrize(
    ("key", "cause"),
    [(np.s_[1:], "aligned to 64"), (np.s_[::2], "gaps"), (np.s_[::-1], "negative"), (np.s_[:, :1], "gaps")],
)
def test_memory_that_jax_would_copy_needs_copy(key, cause):
    a = tr.array(np.arange(12).reshape(4, 3), dtype=float)[key]
    with pytest.raises(BufferError, match=cause):
        tr.to_jax(a)
    assert_array_equal(tr.to_jax(a, copy=True), a.numpy())


def test_a_copy_does_not_alias_even_aligned_memory():
    a = tr.ones(4, tr.vec2)
    shared, copied = tr.to_jax(a), tr.to_jax(a, copy=True)
    assert shared.unsafe_buffer_pointer() == a.ptr
    a.zero_()
    assert copied.tolist() == [[1, 1]] * 4


def test_read_only_memory_is_still_shared():
    x = jnp.arange(32.0)
    assert tr.to_jax(tr.from_jax(x)).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()


def test_a_column_major_array_keeps_its_element_order():
    expected = np.arange(15.0).reshape(3, 5).T
    x = tr.to_jax(tr.array(expected.T, dtype=float).transpose())
    assert_array_equal(x, expected)
    assert float(x[3, 1]) == 8
    assert_array_equal(jax.jit(lambda m: m.reshape(-1) + 1)(x), expected.ravel() + 1)
    assert_array_equal(tr.from_jax(x).numpy(), expected)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="needs `__numpy_dtype__`")
def test_jax_can_copy_an_array_by_itself():
    assert jnp.asarray(tr.ones(2, tr.vec3)).tolist() == [[1, 1, 1]] * 2


def test_a_copy_is_safe_from_writes_while_jax_still_reads():
    @jax.jit
    def late(x, m):
        return x + 0 * jax.lax.fori_loop(0, 50, lambda _, m: jnp.tanh(m @ m), m).sum()

    a = tr.ones(64)
    pending = late(tr.to_jax(a, copy=True), jnp.eye(256))
    a.fill_(2.0)
    assert tr.from_jax(pending).list() == [1] * 64  # which also has to wait for the result


def test_conversions_leave_nothing_for_the_garbage_collector():
    a, objects = tr.ones(8, float), []
    for _ in range(3):
        for _ in range(500):
            tr.to_jax(a)
        sys._clear_type_cache()  # It keeps names that native code made.
        objects.append(sys.getallocatedblocks())
    assert max(np.diff(objects)) < 100


def test_a_sharded_array_can_be_copied():
    script = """if True:
        import jax, numpy as np, treadle as tr
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
        x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))
        print(len(x.devices()), tr.from_jax(x, copy=True).list(), tr.array(x, device="cpu").list())
    """
    printed = run_python("-c", script, XLA_FLAGS="--xla_force_host_platform_device_count=2").stdout
    assert printed == "2 [0.0, 1.0, 2.0, 3.0] [0.0, 1.0, 2.0, 3.0]\n"
