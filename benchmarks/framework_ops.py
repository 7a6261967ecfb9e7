"""What a small eager op costs in torch and Paddle, beside a bare `Function` or `PyLayer` around the same kernel.

python benchmarks/framework_ops.py [torch] [paddle]
"""

import sys
import time

import treadle as tr

SIZE = 16
CALLS = 10


@tr.kernel
def scale_kernel(x: tr.array[float], a: float, y: tr.array[float]):
    i = tr.tid()
    y[i] = a * x[i]


scale = tr.op(scale_kernel, outputs={"y": "x"})


def bare_layer(base, empty_like):
    """The least that works: no higher orders, no transforms and no checks."""

    class Bare(base):
        @staticmethod
        def forward(ctx, x, a):
            y = empty_like(x)
            tr.launch(scale_kernel, SIZE, [x, a, y])
            ctx.save_for_backward(x)
            ctx.a = a
            return y

        @staticmethod
        def backward(ctx, dy):
            dx = empty_like(dy)
            tr.launch(scale_kernel, SIZE, [dy, ctx.a, dx])
            return (dx, None) if hasattr(ctx, "needs_input_grad") else dx

    return Bare.apply


def with_torch():
    import torch

    return bare_layer(torch.autograd.Function, torch.empty_like), torch.ones(SIZE), torch.ones(SIZE, requires_grad=True)


def with_paddle():
    import paddle

    leaf = paddle.ones([SIZE])
    leaf.stop_gradient = False
    return bare_layer(paddle.autograd.PyLayer, paddle.empty_like), paddle.ones([SIZE]), leaf


def microseconds(step, calls):
    """The best of many short rounds, taken in turn so that noise meets each alike."""
    best = [float("inf")] * len(calls)
    for _ in range(1000):
        for k, call in enumerate(calls):
            start = time.perf_counter()
            for _ in range(CALLS):
                step(call)
            best[k] = min(best[k], time.perf_counter() - start)
    return [1e6 * seconds / CALLS for seconds in best]


def report(name):
    bare, x, leaf = {"torch": with_torch, "paddle": with_paddle}[name]()
    steps = {
        "no gradient": lambda call: call(x, 2.0),
        "recording a gradient": lambda call: call(leaf, 2.0),
        "forward and backward": lambda call: call(leaf, 2.0).backward(x),
    }
    for kind, step in steps.items():
        theirs, ours = microseconds(step, [bare, scale])
        print(f"| {name}, {kind} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    print("| Call | Bare, µs | `tr.op`, µs | Ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or ("torch", "paddle"):
        report(name)
