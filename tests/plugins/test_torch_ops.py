"""Ops under torch's autograd, `torch.func` and the compiler, against the same maths in plain torch."""

import gc
import warnings
import weakref
from typing import Any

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
    heights_kernel,
    heights_maths,
    project,
    rollout,
    rollout_maths,
    scale,
    scale_kernel,
    signs,
    square,
    triangle_mesh,
)

import treadle as tr

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad, functional  # noqa: E402
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap  # noqa: E402

pytestmark = pytest.mark.usefixtures("unoptimised")

X = torch.tensor([0.5, -1.0, 2.0, 0.25])
W = torch.tensor([1.0, 3.0, -2.0, 0.5])
A = torch.tensor(1.5)
BATCH = torch.stack([X, W, X * W])
ALL = (0, 1, 2)


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=2e-5, atol=2e-5)


def leaf(tensor):
    return torch.as_tensor(tensor).clone().requires_grad_()


def loss_of(f):
    def loss(x, w, a):
        y, total = f(x, w, a)
        return (y * y * W).sum() + 3 * total

    return loss


def backward(loss):
    def run(*args):
        leaves = [leaf(each) for each in args]
        loss(*leaves).backward()
        return [each.grad for each in leaves]

    return run


def dual(f):
    def run(x, w, a):
        with forward_ad.dual_level():
            results = f(forward_ad.make_dual(x, W), w, forward_ad.make_dual(a, A))
            return [tuple(forward_ad.unpack_dual(each)) for each in results]

    return run


def checkpointed(f):
    return lambda *args: torch.utils.checkpoint.checkpoint(f, *args, use_reentrant=False)


TRANSFORMS = {
    "plain": lambda f: f,
    "number": lambda f: lambda x, w, a: f(x, w, 2.5),
    "strided": lambda f: backward(lambda x, w, a: f(x[::2], w[:1].expand(2), a)[0].sum()),
    "backward": lambda f: backward(loss_of(f)),
    "backward of one result": lambda f: backward(lambda *args: f(*args)[1]),
    "backward of one tensor twice": lambda f: lambda x, w, a: backward(lambda x: loss_of(f)(x, x, a))(x),
    "backward of a checkpoint": lambda f: backward(loss_of(checkpointed(f))),
    "dual tensors": dual,
    "functional.hessian": lambda f: lambda *args: functional.hessian(loss_of(f), args),
    "functional.hessian, vectorised": lambda f: lambda *args: functional.hessian(loss_of(f), args, vectorize=True),
    "functional.jvp": lambda f: lambda *args: functional.jvp(f, args, (W, X, A)),
    "vmap": lambda f: lambda x, w, a: vmap(f, (0, None, None))(BATCH, w, a),
    "vmap of axis 1": lambda f: lambda x, w, a: vmap(f, (None, 1, 0))(x, BATCH.T, w[:3]),
    "vmap of vmap": lambda f: lambda x, w, a: vmap(vmap(f, (0, None, None)), (None, 0, None))(BATCH, BATCH[:2], a),
    "backward of vmap": lambda f: backward(lambda x, w, a: vmap(loss_of(f), (0, None, None))(x * BATCH, w, a) @ X[:3]),
    "grad": lambda f: grad(loss_of(f), ALL),
    "vjp": lambda f: lambda *args: vjp(f, *args)[1]((W, A)),
    "backward of vjp": lambda f: backward(lambda *args: vjp(f, *args)[1]((W, A))[0].sum()),
    "jvp": lambda f: lambda *args: jvp(f, args, (W, X, A)),
    "jacfwd": lambda f: jacfwd(f, ALL),
    "jacrev": lambda f: jacrev(f, ALL),
    "hessian": lambda f: hessian(loss_of(f), ALL),
    "reverse over reverse": lambda f: jacrev(grad(loss_of(f), ALL), ALL),
    "reverse over forward": lambda f: jacrev(jacfwd(loss_of(f), ALL), ALL),
    "forward over forward": lambda f: jacfwd(jacfwd(loss_of(f), ALL), ALL),
    "third order": lambda f: jacrev(jacfwd(grad(loss_of(f)))),
    "vmap of grad": lambda f: lambda x, w, a: vmap(grad(loss_of(f), ALL), (0, None, None))(BATCH, w, a),
    "hessian of vmap": lambda f: hessian(lambda x, w, a: vmap(loss_of(f), (None, 0, None))(x, BATCH, a).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_plain_torch(name):
    transform = TRANSFORMS[name]
    wanted = transform(coupled_maths)(X, W, A)
    for _ in range(3):  # later calls take the native shortcut
        assert_close(transform(coupled)(X, W, A), wanted)


@tr.kernel
def wave_kernel(x: tr.array[Any], a: Any, y: tr.array[Any]):
    y[tr.tid()] = tr.sin(a * x[tr.tid()]) * x[0]


def test_gradcheck_and_gradgradcheck():
    wave, inputs = tr.op(wave_kernel, outputs={"y": "x"}), (leaf(X.double()), leaf(A.double()))
    assert torch.autograd.gradcheck(
        wave, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(wave, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("transform", [lambda f: lambda *args: functional.jacobian(f, args), jacfwd, hessian])
def test_a_function_with_temporaries_and_a_scalar_tensor(transform):
    def through(f):
        return transform(lambda inputs: f(inputs[:4], inputs[4], 3))(torch.cat([X, torch.tensor([0.3])]))

    assert_close(through(rollout), through(rollout_maths))


def mixed_loss(project, square, gather):
    def loss(points, axis):
        heights, moved = project(points, axis)
        return (gather(square(heights), torch.tensor([1, 0, 0], dtype=torch.int32), 1) @ moved[:3]).sum()

    return loss


PLAIN_MIX = (lambda p, axis: (p @ axis, p + axis), lambda x: x * x, lambda x, indices, shift: x[indices + shift])


def test_vectors_inout_and_integers():
    got, wanted = (backward(mixed_loss(*each))(BATCH.T, X[:3]) for each in ((project, square, gather), PLAIN_MIX))
    assert_close(got, wanted)
    x = X.clone()
    assert_close((square(x), x), (X * X, X))


def test_integer_results_keep_their_dtype_and_have_no_gradient():
    x = leaf(X)
    sizes, marks = signs(x)
    assert marks.dtype == torch.uint32 and marks.tolist() == [0, 2**32 - 1, 0, 0] and not marks.requires_grad
    assert_close(torch.autograd.grad(sizes.sum(), x)[0], X.sign())
    assert_close(jacfwd(lambda x: signs(x)[0])(X), X.sign().diag())
    assert_close(dual(lambda x, w, a: signs(x)[:1])(X, W, A), [(X.abs(), X.sign() * W)])


def test_modes_and_tensors_without_plain_memory():
    x = leaf(X)
    with torch.no_grad():
        assert not scale(x, 2.0).requires_grad
    with torch.inference_mode():
        assert scale(x, 2.0).is_inference()
    with torch.device("meta"):
        assert_close(scale(X, 2.0), 2 * X)
    assert_close(scale(torch.nn.Parameter(X), 2.0), 2 * X)
    assert_close(scale(torch._neg_view(X), 2.0), -2 * X)
    assert_close(scale(torch._efficientzerotensor(4), 2.0), 0 * X)
    assert_close(scale(X[:0], 2.0), X[:0])
    assert project(torch.empty(5, 3, device="meta"), (0, 0, 1))[0].shape == (5,)
    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(5, 3)
    assert project(fake, (0, 0, 1))[0].shape == (5,)


def test_mistakes_name_their_cause():
    with pytest.raises(TypeError, match="`w` is from NumPy and `x` from torch"):
        coupled(X, W.numpy(), 1.0)
    for call in scale, vmap(scale, (0, None)):
        with pytest.raises(TypeError, match="argument `x` of op `scale_kernel`"):
            call(leaf(BATCH.double()), 2.0)
    with pytest.raises(IndexError, match="index 4 is out of bounds for axis 0 of `x`"):
        gather(leaf(X), torch.tensor([3], dtype=torch.int32), 1)
    with pytest.raises(TypeError, match=r"`axis`.*takes numbers, not Tensor"):
        project(BATCH.T, (leaf(A), 0.0, 0.0))
    with pytest.raises(TypeError, match="derivative would be lost"):
        jvp(lambda a: project(BATCH.T, (a, 0.0, 0.0)), (A,), (A,))
    with pytest.raises(TypeError, match="derivative would be lost"):
        tr.vec3(leaf(X[:3]))


def test_what_changes_before_backward_raises_or_was_copied():
    x = leaf(X) * 1
    y = square(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    for axis in [1.0, 2.0, 3.0], tr.vec3(1.0, 2.0, 3.0):
        points = leaf(BATCH.T)
        loss = project(points, axis)[0].sum()
        axis[0] = 9.0
        loss.backward()
        assert points.grad.tolist() == [[1, 2, 3]] * 4


def test_an_order_that_cannot_be_given_raises():
    def loss(x):
        return cubes(x).sum()

    assert_close(grad(loss)(X), 3 * X * X)
    for second in hessian(loss), jacrev(jacrev(loss)), jacfwd(jacfwd(loss)), lambda x: functional.hessian(loss, x):
        with pytest.raises(tr.GradientError, match="func_grad"):
            second(X)


def test_meshes_go_as_objects_ids_and_tensors_of_ids():
    meshes, origins = [triangle_mesh(TRIANGLE + np.float32([0, 0, k])) for k in range(3)], torch.tensor(ORIGINS)
    ids = torch.tensor([mesh.id for mesh in meshes])
    wanted = [heights_maths(tr.to_torch(mesh.points), origins) for mesh in meshes]
    assert_close([heights(meshes[0], origins), heights(meshes[1].id, origins), heights(ids[2], origins)], wanted)
    assert_close(vmap(heights, (0, None))(ids.int(), origins), torch.stack(wanted))
    assert first_heights(ids).tolist() == [1, 2, 3]


def compiled(f, **options):
    torch.compiler.reset()
    return torch.compile(f, **{"fullgraph": True, "backend": "aot_eager"} | options)


@pytest.mark.parametrize("transform", [backward, jacfwd, hessian, lambda f: backward(compiled(f))])
def test_gradients_reach_the_points_of_a_mesh(transform):
    mesh, origins, vertices = triangle_mesh(), torch.tensor(ORIGINS), torch.tensor(TRIANGLE)
    got = transform(lambda vertices: heights(mesh.with_points(2 * vertices), origins).sum())(vertices)
    plain = backward if isinstance(got, list) else transform
    assert_close(got, plain(lambda vertices: heights_maths(2 * vertices, origins).sum())(vertices))


@pytest.mark.parametrize("prepare", [lambda f: f, compiled])
def test_a_mesh_is_kept_for_backward_and_must_not_change(prepare):
    loss, origins = prepare(lambda mesh, origins: heights(mesh, origins).sum()), leaf(ORIGINS)
    mesh = triangle_mesh()
    stale = loss(mesh, origins)
    mesh.points.assign(2 * TRIANGLE)
    mesh.refit()
    fresh, watch = loss(mesh, origins), weakref.ref(mesh)
    del mesh
    gc.collect()
    with pytest.raises(tr.GradientError, match="has changed"):
        stale.backward()
    fresh.backward()
    assert_close([origins.grad], backward(lambda o: heights_maths(torch.tensor(2 * TRIANGLE), o).sum())(ORIGINS))
    del stale, fresh
    gc.collect()
    assert watch() is None


# ---- The compiler ----


@pytest.mark.parametrize("name", ["plain", "number", "vmap", "grad", "jvp", "hessian", "vmap of grad"])
def test_compiled_transforms_match_plain_torch(name):
    transform = TRANSFORMS[name]
    assert_close(compiled(transform(coupled))(X, W, A), transform(coupled_maths)(X, W, A))


def test_sizes_integers_and_floats_change_without_compiling_again():
    @tr.kernel
    def ramp_kernel(x: tr.array[float], count: int, start: Any, y: tr.array[float]):
        y[tr.tid()] = x[0] * float(tr.tid()) + start

    ramp = tr.op(ramp_kernel, outputs={"y": lambda x, count: 2 * x.shape[0] + count})

    def loss(x, a):
        return scale(ramp(rollout(x, 0.3, len(x)), count=len(x), start=len(x)), a).sum()

    def plain(x, a):
        return (a * (rollout_maths(x, 0.3, len(x))[0] * torch.arange(3 * len(x)) + len(x))).sum()

    ours = compiled(loss, dynamic=True)
    for size, a in (3, 0.5), (5, 1.25), (6, -3.5):
        x = torch.linspace(0.1, 1, size)
        with torch.compiler.set_stance("default" if size == 3 else "fail_on_recompile"):
            got, wanted = (backward(lambda x, f=f, a=a: f(x, a))(x) for f in (ours, plain))
        assert_close(got, wanted)


def test_a_graph_follows_its_op_and_its_constants():
    call = compiled(lambda op, *args: op(*args))
    assert_close([call(scale, X, 2.0), call(generic, X.double(), 3.0), call(square, X)], [2 * X, 3 * X.double(), X * X])
    assert_close(compiled(scale)(X, a=2.0), 2 * X)
    height, axis = compiled(lambda points, axis: project(points, axis)[0].sum()), tr.vec3(1.0, 2.0, 3.0)
    points = leaf(BATCH.T)
    first = height(points, axis)
    axis[0] = 9.0
    (first + height(points, axis)).backward()
    assert points.grad.tolist() == [[10, 4, 6]] * 4
    for spelled in (1.0, 0.0, 0.0), np.float32([1, 0, 0]):
        assert_close(height(BATCH.T, spelled), X.sum())


def test_ids_change_without_compiling_again():
    call, origins = compiled(lambda mesh, origins: heights(mesh, origins), dynamic=True), torch.tensor(ORIGINS)
    for k, mesh in enumerate([triangle_mesh(), triangle_mesh(2 * TRIANGLE)]):
        with torch.compiler.set_stance("fail_on_recompile" if k else "default"):
            assert_close(call(mesh.id, origins), heights_maths(tr.to_torch(mesh.points), origins))


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_other_tensors_break_the_graph():
    a = tr.array([1.0, 2.0, 3.0, 4.0], dtype=float)
    call = compiled(lambda x: (x + 1, scale(a, 2.0)), fullgraph=False)
    assert call(X)[1].list() == [2, 4, 6, 8]


@pytest.mark.filterwarnings("error:Dynamo")
def test_an_op_runs_eagerly_where_dynamo_gives_up():
    def loop(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = scale(x, 2.0)
        x.sum().backward()

    x = leaf(X)
    scale(x, 2.0)
    compiled(loop, fullgraph=False)(x)
    assert x.grad.tolist() == [4] * 4


def test_tracers_record_the_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    class Model(torch.nn.Module):
        def forward(self, x, w, a):
            return loss_of(coupled)(x, w, a)

    wanted = backward(loss_of(coupled_maths))(W, X, A)
    for graph in make_fx(Model())(X, -W, A), torch.export.export(Model(), (X, -W, A)).module():
        gc.collect()
        assert_close(backward(graph)(W, X, A), wanted)
    with pytest.raises(RuntimeError, match="cannot record op `square_kernel`"):
        torch.jit.trace(lambda x: square(x), X)


def test_opcheck():
    from torch.fx.experimental.proxy_tensor import make_fx

    checked = []

    class Checker(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "treadle":
                leaves = [leaf(each) if isinstance(each, torch.Tensor) else each for each in args]
                checked.append(set(torch.library.opcheck(target, tuple(leaves)).values()))
            return super().call_function(target, args, kwargs)

    Checker(make_fx(grad(loss_of(coupled)))(X, W, A)).run(X, W, A)
    assert checked == [{"SUCCESS"}] * 2  # the op and its vjp


def test_a_tensor_that_a_function_closes_over_loses_no_gradient_in_silence():
    weights, x = torch.ones(2, requires_grad=True), torch.ones(2)

    def body(x: tr.array[float], y: tr.array[float]):
        tr.launch(scale_kernel, 2, [weights, 1.0, y])
        y *= x

    op = tr.op(body, outputs={"y": "x"})
    with pytest.warns(UserWarning, match="outside the arguments of op `body` holds an array that requires a gradient"):
        op(x)
    with warnings.catch_warnings(action="error"):
        with torch.no_grad():
            op(x)
        weights.requires_grad = False
        y = op(x.requires_grad_())
    weights.mul_(2)
    with pytest.raises(tr.GradientError, match="has changed"):
        y.sum().backward()


@pytest.mark.parametrize("as_id", [int, torch.tensor])
def test_a_mesh_behind_an_id_must_not_change(as_id):
    mesh, origins = triangle_mesh(), torch.tensor(ORIGINS, requires_grad=True)
    y = heights(as_id(mesh.id), origins)
    _, pullback = torch.func.vjp(torch.func.vmap(lambda o: heights(as_id(mesh.id), o)), origins[None])
    mesh.points.assign(2 * TRIANGLE)
    for derivative in y.sum().backward, lambda: pullback(torch.ones(1, 2)):
        with pytest.raises(tr.GradientError, match="has changed"):
            derivative()


def closing_over(mesh):
    def body(origins: tr.array[tr.vec3], y: tr.array[float]):
        tr.launch(heights_kernel, len(y), [mesh.id, origins, y])

    return tr.op(body, outputs={"y": "origins"})


def under_a_dispatch_mode(f):
    def run(*args):
        with torch.utils.flop_counter.FlopCounterMode(display=False):
            return f(*args)

    return run


WAYS_TO_A_MESH = {
    "compiled ID": lambda mesh: compiled(lambda o, id=mesh.id: heights(id, o)),
    "compiled vmap of IDs": lambda mesh: compiled(
        lambda o, ids=torch.tensor([mesh.id]): vmap(heights, (0, None))(ids, o)
    ),
    "compiled closure": lambda mesh: compiled(closing_over(mesh)),
    "compiled checkpoint of an object": lambda mesh: compiled(checkpointed(lambda o: heights(mesh, o))),
    "compiled checkpoint of a closure": lambda mesh: compiled(checkpointed(closing_over(mesh))),
    "dispatch mode": lambda mesh: under_a_dispatch_mode(lambda o: heights(mesh.id, o)),
}


@pytest.mark.parametrize("way", WAYS_TO_A_MESH)
def test_each_traced_run_watches_what_it_read(way):
    mesh, origins = triangle_mesh(), leaf(ORIGINS)
    f = WAYS_TO_A_MESH[way](mesh)
    stale = f(origins).sum()
    mesh.points = tr.array(2 * TRIANGLE, dtype=tr.vec3)
    fresh = f(origins).sum()
    with pytest.raises(tr.GradientError, match="has changed"):
        stale.backward()
    fresh.backward()
    assert_close([origins.grad], backward(lambda o: heights_maths(torch.tensor(2 * TRIANGLE), o).sum())(ORIGINS))


def test_a_graph_watches_nothing_for_a_kernel_that_has_never_run_and_reads_only_tensors():
    from torch.fx.experimental.proxy_tensor import make_fx

    op = tr.op(wave_kernel, outputs={"y": "x"})
    assert "snapshot" not in make_fx(lambda x: op(x, 2.0), tracing_mode="fake")(leaf(X)).code


def test_a_sparse_gradient_flows_into_an_op():
    points = leaf(BATCH.T)
    torch.nn.functional.embedding(torch.tensor([1]), project(points, (1, 0, 0))[1], sparse=True).sum().backward()
    assert points.grad.sum(1).tolist() == [0, 3, 0, 0]
