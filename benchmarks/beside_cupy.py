"""Time workloads on a GPU beside the same kernels in CUDA C++, and saxpy beside the measured copy bandwidth.

python benchmarks/beside_cupy.py      exit status 1 if a result differs or a goal is missed
"""

import math
import sys
import time

import cupy
import workloads
from dialect import wp

BLOCK = 256
BANDWIDTH_GOAL = 0.9
NOISE = 1.03  # "No slower" allows for this much.

# Each takes the workload's arguments, then the number of threads and the launch's last extent.
CUDA_KERNELS = {
    "saxpy": ("float a, const float* x, const float* y, float* out", "out[t] = a * x[t] + y[t];"),
    "waves": (
        "const float* x, float* out",
        "float v = x[t]; out[t] = sinf(3.0f * v) * expf(-v * v) + logf(1.0f + v * v) * tanhf(v);",
    ),
    "nbody": (
        "const float3* points, int count, float3* out",
        """float3 here = points[t], pull = {0, 0, 0};
        for (int j = 0; j < count; ++j) {
            float x = points[j].x - here.x, y = points[j].y - here.y, z = points[j].z - here.z;
            float squared = x * x + y * y + z * z + 0.01f, weight = 1.0f / (squared * sqrtf(squared));
            pull.x += x * weight; pull.y += y * weight; pull.z += z * weight;
        }
        out[t] = pull;""",
    ),
    "stencil": (
        "const float* u, float* out",
        """int row = columns + 2, at = (t / columns + 1) * row + t % columns + 1;
        out[at] = 0.25f * (u[at - row] + u[at + row] + u[at - 1] + u[at + 1]);""",
    ),
    "escape": (
        "float step, int* out",
        """float cx = t % columns * step - 2.0f, cy = t / columns * step - 1.25f, x = 0, y = 0;
        int count = 0;
        for (; count < 200 && x * x + y * y < 4.0f; ++count) {
            float next = x * x - y * y + cx;
            y = 2.0f * x * y + cy; x = next;
        }
        out[t] = count;""",
    ),
}


def seconds(run, launches=50):
    """The best of five averages. Launches queue up, so this is the device's time unless issuing them is slower."""
    best = math.inf
    for _ in range(6):
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        for _ in range(launches):
            run()
        cupy.cuda.runtime.deviceSynchronize()
        best = min(best, (time.perf_counter() - start) / launches)
    return best


def compare(name):
    kernel, dim, arguments, _ = getattr(workloads, name)()
    extent = dim if isinstance(dim, tuple) else (dim,)
    parameters, body = CUDA_KERNELS[name]
    source = f"""extern "C" __global__ void peer({parameters}, int threads, int columns) {{
        int t = blockIdx.x * blockDim.x + threadIdx.x;
        if (t < threads) {{ {body} }}
    }}"""
    peer, threads = cupy.RawKernel(source, "peer"), math.prod(extent)
    scalars = {float: cupy.float32, int: cupy.int32}
    copies = [scalars[type(each)](each) if type(each) in scalars else cupy.array(each.numpy()) for each in arguments]
    peer_arguments = (*copies, cupy.int32(threads), cupy.int32(extent[-1]))
    ours = seconds(lambda: wp.launch(kernel, dim, arguments, block_dim=BLOCK))
    theirs = seconds(lambda: peer((-(-threads // BLOCK),), (BLOCK,), peer_arguments))
    wp.synchronize()
    same = math.isclose(
        abs(arguments[-1].numpy()).mean(dtype=float), abs(copies[-1].get()).mean(dtype=float), rel_tol=2e-3
    )
    return ours, theirs, same, threads


def main():
    wp.set_device("cuda:0")
    source, target = cupy.ones(1 << 26, cupy.float32), cupy.empty(1 << 26, cupy.float32)
    bandwidth = 2 * source.nbytes / seconds(lambda: cupy.copyto(target, source))
    print(f"{wp.get_device().name}: copy bandwidth {bandwidth / 1e9:.0f} GB/s\n")
    print("| Workload | CUDA C++, µs | Treadle, µs | Speed-up | Of copy bandwidth |\n|---|---|---|---|---|")
    met = True
    for name in CUDA_KERNELS:
        ours, theirs, same, threads = compare(name)
        share = 12 * threads / ours / bandwidth if name == "saxpy" else None
        met &= same and ours <= NOISE * theirs and (share is None or share >= BANDWIDTH_GOAL)
        speed_up = f"{theirs / ours:.2f}x" if same else "differs"
        print(f"| {name} | {1e6 * theirs:.1f} | {1e6 * ours:.1f} | {speed_up} | {f'{share:.0%}' if share else ''} |")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
