"""Ops under JAX's transforms, against the same maths in plain JAX."""

import gc
import weakref

import numpy as np
import pytest
from op_kernels import (
    ORIGINS,
    TRIANGLE,
    coupled,
    coupled_maths,
    cubes,
    first_heights,
    gather,
    generic,
    heights,
    heights_maths,
    project,
    project_kernel,
    rollout,
    rollout_body,
    rollout_maths,
    scale,
    scale_kernel,
    square,
    step_kernel,
    triangle_mesh,
)
from programs import run_python

import treadle as tr

jax = pytest.importorskip("jax")
jnp = jax.numpy

X = jnp.array([0.5, -1.0, 2.0, 0.25])
W = jnp.array([1.0, 3.0, -2.0, 0.5])
A = jnp.float32(1.5)
BATCH = jnp.stack([X, W, X * W])


def assert_close(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert isinstance(mine, jax.Array) and (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(mine, theirs, rtol=2e-5, atol=1e-5)


def loss_of(f):
    def loss(x, w, a):
        y, total = f(x, w, a)
        return (y * y * W).sum() + 3 * total

    return loss


def scanned(f):
    def run(x, w, a):
        return jax.lax.scan(lambda x, w: (lambda y, total: (0.1 * y, total))(*f(x, w, a)), x, w * BATCH)

    return run


ALL = (0, 1, 2)
TRANSFORMS = {
    "plain": lambda f: f,
    "number": lambda f: lambda x, w, a: f(x, w, 2.5),
    "vmap": lambda f: lambda x, w, a: jax.vmap(f, (0, None, None))(BATCH, w, a),
    "vmap of axis 1": lambda f: lambda x, w, a: jax.vmap(f, (None, 1, 0))(x, BATCH.T, w[:3]),
    "vmap of vmap": lambda f: (
        lambda x, w, a: jax.vmap(jax.vmap(f, (0, None, None)), (None, 0, None))(BATCH, BATCH[:2], a)
    ),
    "empty vmap": lambda f: lambda x, w, a: jax.vmap(f, (0, None, None))(BATCH[:0], w, a),
    "scan": scanned,
    "grad": lambda f: jax.grad(loss_of(f), ALL),
    "grad of one result": lambda f: jax.grad(lambda *args: f(*args)[1], ALL),
    "grad of one tensor twice": lambda f: jax.grad(lambda x, w, a: loss_of(f)(x, x, a)),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, (W, X, A)),
    "jacfwd": lambda f: jax.jacfwd(f, ALL),
    "jacrev": lambda f: jax.jacrev(f, ALL),
    "hessian": lambda f: jax.hessian(loss_of(f), ALL),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(loss_of(f), ALL), ALL),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(loss_of(f), ALL), ALL),
    "forward over forward": lambda f: jax.jacfwd(jax.jacfwd(loss_of(f), ALL), ALL),
    "third order": lambda f: jax.jacrev(jax.jacfwd(jax.grad(loss_of(f)))),
    "vmap of grad": lambda f: lambda x, w, a: jax.vmap(jax.grad(loss_of(f), ALL), (0, None, None))(BATCH, w, a),
    "grad of vmap": lambda f: jax.grad(
        lambda x, w, a: jax.vmap(loss_of(f), (0, None, None))(x * BATCH, w, a) @ X[:3], ALL
    ),
    "hessian of vmap": lambda f: jax.hessian(lambda x, w, a: jax.vmap(loss_of(f), (None, 0, None))(x, BATCH, a).sum()),
    "grad of scan": lambda f: jax.grad(lambda *args: scanned(f)(*args)[1].sum(), ALL),
    "grad of remat": lambda f: jax.grad(jax.checkpoint(loss_of(f)), ALL),
}


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_plain_jax(name):
    transform = TRANSFORMS[name]
    assert_close(jax.jit(transform(coupled))(X, W, A), jax.jit(transform(coupled_maths))(X, W, A))


def test_transforms_outside_jit():
    for name in "plain", "vmap", "grad", "jvp":
        assert_close(TRANSFORMS[name](coupled)(X, W, A), jax.jit(TRANSFORMS[name](coupled_maths))(X, W, A))
    assert_close(jax.jvp(lambda a: scale(X, a), (2.0,), (1.0,)), (2 * X, X))  # rules get Python's floats as they are
    with jax.disable_jit():
        assert_close(scale(X, 2.0), 2 * X)


def test_a_changing_float_compiles_nothing_new(caplog):
    scale(X, 1.0)
    with jax.log_compiles():
        results = [scale(X, float(a)) for a in range(3)]
    assert not caplog.records
    assert_close(results, [a * X for a in range(3)])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jacrev, jax.jacfwd, jax.hessian])
def test_a_function_with_temporaries_and_a_traced_scalar(transform):
    def through(f):
        return jax.jit(transform(lambda inputs: f(inputs[0], inputs[1], 3)))((X, jnp.float32(0.3)))

    assert_close(through(rollout), through(rollout_maths))


def test_vectors_inout_and_integers():
    points, axis = BATCH.T, X[:3]

    def loss(project, square, gather, points, axis):
        heights, moved = project(points, axis)
        return (gather(square(heights), jnp.array([2, 0, 0]), jnp.int32(1)) @ moved[:3]).sum()

    plain = (lambda p, axis: (p @ axis, p + axis), lambda x: x * x, lambda x, indices, shift: x[indices + shift])
    gradient = jax.jit(jax.value_and_grad(loss, (3, 4)), static_argnums=(0, 1, 2))
    assert_close(gradient(project, square, gather, points, axis), gradient(*plain, points, axis))


def test_dtypes_follow_x64():
    @tr.kernel
    def widen(x: tr.array[float], y: tr.array[tr.float64]):
        y[tr.tid()] = tr.float64(x[tr.tid()])

    with pytest.raises(TypeError, match="returns float64, which JAX would narrow"):
        tr.op(widen, outputs={"y": "x"})(X)
    with jax.enable_x64():
        x = jnp.asarray(np.array([1.0, 2.0]) / 3)
        np.testing.assert_array_equal(generic(x, 0.1), x * 0.1)
        np.testing.assert_array_equal(jax.jit(scale)(X, 2.0), 2 * X)  # a float64 tracer for a float32 parameter


def test_the_program_calls_native_code_and_no_python():
    text = jax.jit(jax.grad(lambda x: scale(x, 2.0).sum())).lower(X).as_text()
    assert text.count("custom_call @treadle_op") == 1 and "callback" not in text


def test_a_fault_is_a_jax_error_with_our_message():
    with pytest.raises(
        Exception, match=r"IndexError: index 4 is out of bounds for axis 0 of `x`(.|\n)*op_kernels.py"
    ) as info:
        jax.jit(gather)(X, jnp.array([0, 3]), 1).block_until_ready()
    assert isinstance(info.value, jax.errors.JaxRuntimeError)
    assert_close(jax.jit(gather)(X, jnp.array([0, 2]), 1), X[1::2])


def test_a_kernel_prints(capsys):
    @tr.kernel
    def shout(x: tr.array[float], y: tr.array[float]):
        tr.printf("saw %g\n", x[tr.tid()])
        y[tr.tid()] = 1.0

    jax.jit(tr.op(shout, outputs={"y": 2}))(X).block_until_ready()
    assert capsys.readouterr().out == "saw 0.5\nsaw -1\n"


def test_mistakes_name_their_cause():
    def peek(x: tr.array[float], y: tr.array[float]):
        y.fill_(float(x.numpy()[0]))

    with pytest.raises(TypeError, match="`w` is from NumPy and `x` from jax"):
        coupled(X, np.asarray(W), 1.0)
    with pytest.raises(TypeError, match="`x` of op `scale_kernel` is complex64"):
        scale(1j * X, 1.0)
    with pytest.raises(TypeError, match="`steps` was passed to the op as a tensor"):
        jax.jit(rollout)(X, 0.3, 3)
    with pytest.raises(RuntimeError, match=r"only recorded(.|\n)*while tracing op `peek`"):
        tr.op(peek, outputs={"y": "x"})(X)
    assert_close(scale(X, 2.0), 2 * X)


def test_an_order_that_cannot_be_given_raises():
    def loss(x):
        return cubes(x).sum()

    assert_close(jax.grad(loss)(X), 3 * X * X)
    with pytest.raises(tr.GradientError, match="func_grad"):
        jax.hessian(loss)(X)


@tr.struct
class Source:
    values: tr.array[float]


@tr.kernel
def read_through(sources: tr.array[Source], y: tr.array[float]):
    y[tr.tid()] = sources[0].values[tr.tid()] + sources[1].values[tr.tid()]


def test_constants_and_memory_that_structs_point_to():
    def body(x: tr.array[float], y: tr.array[float]):
        constant = tr.array(np.asarray([1.0, 2.0, 3.0, 4.0]), dtype=float)
        tr.launch(read_through, 4, [tr.array([Source(x), Source(constant)], dtype=Source), y])

    assert_close(jax.jit(jax.vmap(tr.op(body, outputs={"y": "x"})))(BATCH), BATCH + jnp.arange(1, 5))


def test_a_compiled_op_keeps_its_arrays_only_while_it_lives():
    @tr.kernel
    def read(source: Source, x: tr.array[float], y: tr.array[float]):
        y[tr.tid()] = x[tr.tid()] * source.values[tr.tid()]

    def jitted(values):
        source = Source(tr.array(np.asarray(values)))
        return weakref.ref(source.values), jax.jit(lambda x: op(source, x)).lower(X).compile()

    op = tr.op(read, outputs={"y": "x"})
    (first, times_w), (_, times_x) = jitted(W), jitted(X)
    gc.collect()
    assert_close((times_w(X), times_x(X)), (X * W, X * X))
    del times_w
    jax.clear_caches()
    gc.collect()
    jitted(X)
    gc.collect()
    assert first() is None


def test_meshes_go_as_objects_ids_and_tensors_of_ids():
    meshes, origins = [triangle_mesh(TRIANGLE + np.float32([0, 0, k])) for k in range(3)], jnp.asarray(ORIGINS)
    ids, wanted = (
        jnp.array([mesh.id for mesh in meshes]),
        [heights_maths(mesh.points.numpy(), origins) for mesh in meshes],
    )
    assert ids.dtype == jnp.int32
    assert_close([heights(meshes[0], origins), heights(meshes[1].id, origins), heights(ids[2], origins)], wanted)
    assert_close(jax.jit(jax.vmap(heights, (0, None)))(ids, origins), jnp.stack(wanted))
    assert_close(jax.jit(first_heights)(ids), jnp.array([1.0, 2.0, 3.0]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="HandleError: 0 is not the ID of a Mesh"):
        first_heights(0 * ids).block_until_ready()


@pytest.mark.parametrize(
    "transform", [jax.value_and_grad, jax.hessian, lambda f: lambda v: jax.vmap(jax.grad(f))(jnp.stack([v, 2 * v]))]
)
def test_gradients_reach_the_points_of_a_mesh(transform):
    mesh, origins = triangle_mesh(), jnp.asarray(ORIGINS)
    mine = jax.jit(transform(lambda vertices: heights(mesh.with_points(2 * vertices), origins).sum()))
    theirs = jax.jit(transform(lambda vertices: heights_maths(2 * vertices, origins).sum()))
    for shift in 0.0, 0.5:
        assert_close(mine(jnp.asarray(TRIANGLE + shift)), theirs(jnp.asarray(TRIANGLE + shift)))
    np.testing.assert_array_equal(mesh.points.numpy(), TRIANGLE)


def test_warps_forms():
    @tr.kernel
    def both(a: float, x: tr.array[float], doubled: tr.array[float]):
        doubled[tr.tid()] = 2.0 * x[tr.tid()]
        x[tr.tid()] *= a

    assert_close(tr.jax_kernel(scale_kernel)(X, 2.0), [2 * X])
    assert_close(tr.jax_kernel(scale_kernel, output_dims={"y": 3})(X, 1.0, launch_dims=2), [X[:3].at[2].set(0)])
    assert_close(tr.jax_kernel(both, 2, in_out_argnames=["x"])(3.0, X), [3 * X, 2 * X])
    assert_close(tr.jax_kernel(project_kernel, 2)(BATCH.T, (0.0, 1.0, 0.0))[0], W)
    assert_close(jax.grad(lambda x: tr.jax_kernel(step_kernel, enable_backward=True)(x, 1.0)[0].sum())(X), 1 - 2 * X)
    assert_close(tr.jax_callable(rollout_body)(X, 0.3, 2), [rollout_maths(X, 0.3, 2)])
    with pytest.raises(ValueError, match="num_outputs=4"):
        tr.jax_kernel(scale_kernel, 4)


SHARDED = """
import jax, sys, numpy as np
from jax.sharding import PartitionSpec as P
from op_kernels import coupled, coupled_maths

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
x, w = np.linspace(-1, 1, 16, dtype=np.float32), np.float32([1, 3, -2, 0.5])

def part(f, x, w, a):
    y, total = f(x, w, a)
    return (y * y).sum() + total

def sharded(x, w, a):
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    local = lambda *args: jax.lax.psum(part(coupled, *args), "rows")
    return jax.shard_map(local, mesh=mesh, in_specs=(P("rows"), P(), P()), out_specs=P())(x, w, a)

def whole(x, w, a):
    return sum(part(coupled_maths, rows, w, a) for rows in x.reshape(4, 4))

def compare(mine, theirs, *args):
    got, wanted = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*args) for f in (mine, theirs))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), got, wanted)

compare(sharded, whole, x, w, 1.5)
with jax.set_mesh(jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))):
    rows = jax.device_put(x[:4], P("rows"))
    compare(lambda *args: coupled(*args)[1], lambda x, w, a: (x * x * w * a * a).sum(), rows, w, 1.5)
try:
    coupled(*jax.device_put([w, w], jax.devices()[:2]), 1.0)
except RuntimeError as error:
    print(error, file=sys.stderr)
print(jax.device_count(), not any(event.endswith("cache_misses") for event in events))
"""


def test_shard_map_on_four_devices_and_the_persistent_cache(tmp_path):
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "JAX_COMPILATION_CACHE_DIR": tmp_path}
    for is_cached in False, True:
        done = run_python("-c", SHARDED, check=False, **variables)
        assert done.stdout.split() == ["4", str(is_cached)], done.stderr
        assert "`x` is on {CpuDevice(id=0)} and `w` on {CpuDevice(id=1)}" in done.stderr


@pytest.mark.parametrize("passed", [lambda mesh: mesh, lambda mesh: mesh.id, lambda mesh: jnp.array(mesh.id)])
def test_a_pullback_refuses_a_mesh_that_has_changed(passed):
    mesh, origins = triangle_mesh(), jnp.asarray(ORIGINS)
    y, pullback = jax.vjp(lambda o: heights(passed(mesh), o), origins)
    _, wanted = jax.vjp(lambda o: heights_maths(TRIANGLE, o), origins)
    assert_close(pullback(y), wanted(y))
    mesh.points = tr.array(2 * TRIANGLE, dtype=tr.vec3)
    for stale in pullback, jax.jit(pullback):
        with pytest.raises(tr.GradientError, match="has changed"):
            stale(y)
    fresh = jax.grad(lambda o: heights(passed(mesh), o).sum())(origins)
    assert_close(fresh, jax.grad(lambda o: heights_maths(2 * TRIANGLE, o).sum())(origins))


def test_a_derivative_must_be_of_the_function_that_was_traced():
    factors = [2.0]

    def body(x: tr.array[float], y: tr.array[float]):
        tr.launch(scale_kernel, x.shape, [x, factors[-1], y])

    op = tr.op(body, outputs={"y": "x"})
    op(X)
    factors.append(3.0)  # which the compiled op will never see
    loss = jax.value_and_grad(lambda x: op(x).sum())
    for stale in loss, jax.jit(loss):
        with pytest.raises(tr.GradientError, match="other numbers"):
            stale(X)
    assert_close(loss(X[:1]), (3 * X[0], jnp.array([3.0])))


@pytest.mark.parametrize(("debug", "factor", "kind"), [(jax.debug_nans, np.nan, "nan"), (jax.debug_infs, 3e38, "inf")])
def test_debugging_finds_the_op_that_gave_a_bad_value(debug, factor, kind):
    with debug(True):
        assert_close(scale(X, 2.0), 2 * X)
        for call in scale, jax.jit(scale, static_argnums=1):
            with pytest.raises(FloatingPointError, match=rf"\({kind}\) encountered in op `scale_kernel`"):
                call(X, factor)
