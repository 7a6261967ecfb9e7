"""Ops in fresh processes: under DistributedDataParallel, and compiled by Inductor before the adapter is loaded."""

import socket
import subprocess
import sys

import pytest
from programs import TIMEOUT, environment

torch = pytest.importorskip("torch")

MODEL = """
import sys, torch
from op_kernels import ORIGINS, TRIANGLE, coupled, heights, triangle_mesh

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.op, self.mesh = coupled, triangle_mesh()
        self.vertices = torch.nn.Parameter(torch.tensor(TRIANGLE))
        self.w, self.a = torch.nn.Parameter(torch.linspace(1, 2, 8)), torch.nn.Parameter(torch.tensor(0.1))

    def forward(self, origins):
        x = heights(self.mesh.with_points(2 * self.vertices), origins)
        y, total = self.op(x, self.w[: len(x)], self.a)
        return (y * x).sum() + total

def gradients(model, *batches):
    model.zero_grad()
    (sum(map(model, batches)) / len(batches)).backward()
    return [each.grad.clone() for each in model.parameters()]
"""

DISTRIBUTED = """
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
shared, single = torch.nn.parallel.DistributedDataParallel(Model()), Model()
for step in range(3):
    batches = [torch.tensor(ORIGINS) * (0.2 * step + 0.5 * k) for k in range(2)]
    torch.testing.assert_close(gradients(shared, batches[rank]), gradients(single, *batches))
    assert not torch.allclose(gradients(single, batches[rank])[0], gradients(single, *batches)[0])
torch.distributed.destroy_process_group()
"""

INDUCTOR = """
from torch._inductor import config
config.cpp.simdlen, config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = 1, True, False  # less C++ to compile
model = Model()
compiled = torch.compile(model, fullgraph=True, dynamic=True)
assert "treadle_torch.convert" not in sys.modules
for count in 4, 5:
    origins = torch.linspace(-1, 1, 3 * count).reshape(count, 3)
    with torch.compiler.set_stance("default" if count == 4 else "fail_on_recompile"):
        got = gradients(compiled, origins)
    torch.testing.assert_close(got, gradients(model, origins), rtol=1e-4, atol=1e-4)
"""


def run_together(script, argument_lists, **variables):
    options = {"env": environment(**variables), "stderr": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", MODEL + script, *each], **options) for each in argument_lists]
    try:
        for process in processes:
            _, errors = process.communicate(timeout=TIMEOUT)
            assert process.returncode == 0, errors.decode()
    finally:
        for process in processes:
            process.kill()


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this torch has no torch.distributed")
def test_two_processes_get_the_gradients_of_one(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    ranks = [[str(rank), (tmp_path / "store").as_uri()] for rank in range(2)]
    run_together(DISTRIBUTED, ranks, GLOO_SOCKET_IFNAME=loopback)


def test_inductor_compiles_a_model_whose_ops_have_never_run(tmp_path):
    run_together(INDUCTOR, [[]], TORCHINDUCTOR_CACHE_DIR=str(tmp_path), TORCHINDUCTOR_COMPILE_THREADS="1")
