"""What a small eager op costs in torch and Paddle, beside a bare `Function` or `PyLayer` around the same kernel.

python benchmarks/framework_ops.py [torch] [paddle]
"""

import sys
import time

import numpy as np

import treadle as tr

SIZE = 16
CALLS = 10


@tr.kernel
def scale_kernel(x: tr.array[float], a: float, y: tr.array[float]):
    i = tr.tid()
    y[i] = a * x[i]


@tr.kernel
def lift_kernel(x: tr.array[float], mesh: tr.handle, y: tr.array[float]):
    i = tr.tid()
    y[i] = tr.mesh_get_point(mesh, 0)[2] * x[i]


MESH = tr.Mesh(tr.array(np.eye(3), dtype=tr.vec3), np.int32([0, 1, 2]))


def bare_layer(kernel, base, empty_like):
    """The least that works: no higher orders, no transforms and no checks."""

    class Bare(base):
        @staticmethod
        def forward(ctx, x, a):
            y = empty_like(x)
            tr.launch(kernel, SIZE, [x, a, y])
            ctx.save_for_backward(x)
            ctx.a = a
            return y

        @staticmethod
        def backward(ctx, dy):
            dx = empty_like(dy)
            tr.launch(kernel, SIZE, [dy, ctx.a, dx])
            return (dx, None) if hasattr(ctx, "needs_input_grad") else dx

    return Bare.apply


def with_torch():
    import torch

    return (torch.autograd.Function, torch.empty_like), torch.ones(SIZE), torch.ones(SIZE, requires_grad=True)


def with_paddle():
    import paddle

    leaf = paddle.ones([SIZE])
    leaf.stop_gradient = False
    return (paddle.autograd.PyLayer, paddle.empty_like), paddle.ones([SIZE]), leaf


def microseconds(step, calls):
    """The best of many short rounds, taken in turn so that noise meets each alike."""
    best = [float("inf")] * len(calls)
    for _ in range(1000):
        for k, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(CALLS):
                step(*call)
            best[k] = min(best[k], time.perf_counter() - start)
    return [1e6 * seconds / CALLS for seconds in best]


def report(name):
    parts, x, leaf = {"torch": with_torch, "paddle": with_paddle}[name]()
    # The bare layer gets the mesh's ID, which is the quicker to launch with.
    rows = {
        "no gradient": (scale_kernel, 2.0, lambda call, a: call(x, a)),
        "recording a gradient": (scale_kernel, 2.0, lambda call, a: call(leaf, a)),
        "forward and backward": (scale_kernel, 2.0, lambda call, a: call(leaf, a).backward(x)),
        "with a mesh, recording a gradient": (lift_kernel, MESH, lambda call, a: call(leaf, a)),
        "with a mesh, forward and backward": (lift_kernel, MESH, lambda call, a: call(leaf, a).backward(x)),
    }
    for kind, (kernel, a, step) in rows.items():
        bare, op = bare_layer(kernel, *parts), tr.op(kernel, outputs={"y": "x"})
        theirs, ours = microseconds(step, [(bare, getattr(a, "id", a)), (op, a)])
        print(f"| {name}, {kind} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    print("| Call | Bare, µs | `tr.op`, µs | Ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or ("torch", "paddle"):
        report(name)
