"""Loads a data set whose items launch kernels, in workers that are started by the method on the command line."""

import os
import sys
import threading

import numpy as np
import op_kernels
import torch
from numpy.testing import assert_allclose

import treadle as tr

SIZE = 200_000  # enough to use the pool
ORIGINS = op_kernels.ORIGINS
SHARED_MESH = op_kernels.triangle_mesh()  # A forked worker inherits it, and a spawned one makes its own.


def vertices_of(index):
    return op_kernels.TRIANGLE + np.float32([0, 0, index])


class Items(torch.utils.data.Dataset):
    def __init__(self):
        self.values = tr.full(SIZE, 2.0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        scaled, own, shared = torch.zeros(SIZE), torch.zeros(2), tr.zeros(2, float)
        tr.launch(op_kernels.scale_kernel, SIZE, [self.values, float(index), scaled])
        mesh = op_kernels.triangle_mesh(vertices_of(index))
        tr.launch(op_kernels.heights_kernel, 2, [mesh.id, ORIGINS, own])
        tr.launch(op_kernels.heights_kernel, 2, [SHARED_MESH.id, ORIGINS, shared])

        x = torch.full((1,), float(index), requires_grad=True)
        squared = tr.zeros(1, float, requires_grad=True)
        with tr.Tape() as tape:
            tr.copy(squared, tr.from_torch(x))
            tr.launch(op_kernels.square_kernel, 1, [squared])
        tape.backward(squared)
        return scaled, own, tr.to_torch(shared), x.grad, os.getpid()


def keep_busy(items, stop):
    """So that a fork finds another thread in the middle of launches, compilations and backward passes."""
    while not stop.is_set():
        items[0]


def main(method):
    items, stop = Items(), threading.Event()
    items[0]
    busy = threading.Thread(target=keep_busy, args=(items, stop), daemon=True)
    if method == "fork":
        busy.start()
    for batch_size in (None, 1, 1) if method == "fork" else (None,):
        workers = 2 if method == "fork" else 1
        loader = torch.utils.data.DataLoader(
            items, batch_size, num_workers=workers, multiprocessing_context=method, timeout=240
        )
        loaded = [*loader]
        assert len(loaded) == len(items)
        for index, (scaled, own, shared, gradient, process) in enumerate(loaded):
            assert process != os.getpid()
            assert (scaled == 2 * index).all()
            assert_allclose(own.ravel(), op_kernels.heights_maths(vertices_of(index), ORIGINS), rtol=1e-5)
            assert_allclose(shared.ravel(), op_kernels.heights_maths(op_kernels.TRIANGLE, ORIGINS), rtol=1e-5)
            assert gradient.item() == 2 * index
    stop.set()
    if method == "fork":
        busy.join()
    print("loaded")


if __name__ == "__main__":
    main(sys.argv[1])
