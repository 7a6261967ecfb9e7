"""Embree, through embreex. That casts one ray at a time on one thread, so each core gets a process and a scene."""

import functools
import mmap
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import inputs
import numpy as np
from embreex import mesh_construction, rtcore_scene

CHUNK = 1 << 14
_inherited = {}  # by the workers, which are forked


@functools.cache
def torus():
    scene = rtcore_scene.EmbreeScene()
    mesh_construction.TriangleMesh(scene, *inputs.bumpy_torus())
    return scene


def cast(first):
    starts, directions, out = (each[first : first + CHUNK] for each in _inherited["rays"])
    out[:] = torus().run(starts, directions, query="DISTANCE")


def case(make_rays):
    starts, directions = make_rays()
    out = np.frombuffer(mmap.mmap(-1, 4 * len(starts)), np.float32)
    _inherited["rays"] = starts, directions, out
    pool = ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("fork"))
    return lambda: list(pool.map(cast, range(0, len(out), CHUNK))), lambda: [np.where(out < 100, out, 0)]


CASES = {each.__name__: functools.partial(case, each) for each in (inputs.camera_rays, inputs.random_rays)}
