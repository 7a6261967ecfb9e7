"""Objects that change under running queries. Answers may be stale or mixed, but the process must live."""

import contextlib
import threading
import weakref

import numpy as np
import pytest
from toy_handles import Bag, bag_value

import treadle as wp

SIZES = (1, 3000, 40, 900)


@wp.kernel
def sum_twice(id: wp.uint64, flags: wp.array[int], out: wp.array[float]):
    out[0] = bag_value(id, 0)
    wp.atomic_exch(flags, 0, 1)
    while wp.atomic_add(flags, 1, 0) == 0:
        pass
    out[1] = bag_value(id, 0)


def test_a_published_record_is_never_written_again(device):
    """A launch reads a record's fields one by one, so it could otherwise pair one array's size with another's data."""
    bag = Bag([1.0], device=device)
    first, before = bag._record, bag._record.numpy().tobytes()
    bag.set([2.0, 3.0], 4.0)
    assert first.numpy().tobytes() == before
    assert bag._entry.numpy().tolist() == [bag._record.ptr] != [first.ptr]


def test_a_running_launch_sees_one_record_or_another():
    bag, flags, out = Bag([2.0], 3.0, "cpu"), np.zeros(2, np.int32), np.zeros(2, np.float32)
    thread = threading.Thread(target=wp.launch, args=(sum_twice, 1, [bag.id, flags, out]), kwargs={"device": "cpu"})
    thread.start()
    while not flags[0] and thread.is_alive():
        thread.join(0.001)
    for _ in range(3):  # which would reuse the first one's memory, if that were free
        bag.set([5.0], 7.0)
    flags[1] = 1
    thread.join()
    assert out[0] == 6.0 and out[1] in (6.0, 35.0)


def test_changes_on_unordered_streams_leave_the_last(device):
    bag, streams = Bag([0.0], device=device), [wp.Stream(device) for _ in range(2)]
    for k in range(20):
        with wp.ScopedStream(streams[k % 2], sync_enter=False):
            bag.set([float(k)])
    wp.synchronize()
    assert bag._entry.numpy().tolist() == [bag._record.ptr]


def test_an_object_keeps_its_slot_while_a_change_is_queued():
    stream, flags = wp.Stream("cpu"), np.zeros(2, np.int32)
    blocker, bag = Bag([1.0], device="cpu"), Bag([1.0], device="cpu")
    wp.launch(sum_twice, 1, [blocker, flags, np.zeros(2, np.float32)], stream=stream)
    with wp.ScopedStream(stream, sync_enter=False, sync_exit=False):
        bag.set([2.0])
    entry = weakref.ref(bag._entry)
    del bag
    is_kept, flags[1] = entry() is not None, 1
    wp.synchronize_stream(stream)
    assert is_kept and entry() is None


@wp.kernel
def read_first(id: wp.uint64, out: wp.array[float]):
    out[0] += wp.mesh_get(id).points[0][0]


def test_a_tape_finds_the_record_that_each_launch_had(device):
    """The adjoint needs no vertex's value here, only where its gradient is."""
    states = [wp.array(np.eye(3), wp.vec3, device=device, requires_grad=True) for _ in range(3)]
    mesh = wp.Mesh(states[0], wp.array([0, 1, 2], int, device=device))
    out = wp.zeros(1, device=device, requires_grad=True)
    with wp.Tape() as tape:
        for count, state in enumerate(states):
            mesh.points = state
            for _ in range(count + 1):
                wp.launch(read_first, 1, [mesh.id, out], device=device)
    tape.backward(out)
    assert [state.grad.numpy()[0, 0] for state in states] == [1, 2, 3]


@wp.kernel
def ask_bvh(ids: wp.array[wp.uint64], points: wp.array[wp.vec3], out: wp.array[float]):
    i = wp.tid()
    for j in wp.bvh_query_sphere(ids[i], points[i], 8.0):
        out[i] = float(j)


@wp.kernel
def ask_mesh(ids: wp.array[wp.uint64], points: wp.array[wp.vec3], out: wp.array[float]):
    i = wp.tid()
    found = wp.mesh_query_point_no_sign(ids[i], points[i], 1e3)
    out[i] = wp.mesh_eval_velocity(ids[i], found.face, found.u, found.v)[0]


@wp.kernel
def ask_grid(ids: wp.array[wp.uint64], points: wp.array[wp.vec3], out: wp.array[float]):
    i = wp.tid()
    for j in wp.hash_grid_query(ids[i], points[i], 4.0):
        out[i] = float(j)


@wp.kernel
def ask_volume(ids: wp.array[wp.uint64], points: wp.array[wp.vec3], out: wp.array[float]):
    i = wp.tid()
    x, y, z = int(points[i][0]), int(points[i][1]), int(points[i][2])
    wp.volume_store_f(ids[i], x, y, z, 1.0)
    out[i] = float(wp.volume_lookup_index(ids[i], x, y, z))


def cloud(count, seed):
    return np.random.default_rng(seed).uniform(0, 100, (count, 3)).astype(np.float32)


def changing_bvh():
    lowers = cloud(3000, 0)
    bvh = wp.Bvh(lowers, lowers)

    def change(k):
        lowers[:] = cloud(3000, k) ** (1 + k % 3)
        bvh.rebuild(("sah", "median")[k % 2])

    return bvh, ask_bvh, change


def changing_mesh():
    mesh = wp.Mesh(cloud(90, 0), np.arange(90, dtype=np.int32))

    def change(k):
        mesh.points = cloud(90 * SIZES[k % 4], k)[:: SIZES[k % 4]]
        mesh.velocities = None if k % 3 else mesh.points

    return mesh, ask_mesh, change


def changing_grid():
    grid = wp.HashGrid(16, 16, 16, "cpu")
    return grid, ask_grid, lambda k: grid.build(cloud(SIZES[k % 4], k), 4.0)


def changing_volume():
    volume = wp.Volume.allocate_by_tiles([[0, 0, 0]], 1.0, max_tiles=4000, device="cpu")
    far = [[2**20, 2**20, 2**20]]  # which makes it a tree, and not a directory
    return volume, ask_volume, lambda k: volume.rebuild([*cloud(SIZES[k % 4] // 4, k), *far * (k % 3 == 0)])


@pytest.mark.parametrize("make", [changing_bvh, changing_mesh, changing_grid, changing_volume])
def test_an_object_changes_while_another_thread_queries_it(make):
    thing, kernel, change = make()
    arguments = [np.full(4096, thing.id, np.uint64), cloud(4096, 99), np.zeros(4096, np.float32)]
    wp.launch(kernel, 4096, arguments, device="cpu")
    is_over, errors = threading.Event(), []

    def ask():
        while not is_over.is_set():
            try:
                with contextlib.suppress(IndexError):  # An answer from one state may not exist in the next.
                    wp.launch(kernel, 4096, arguments, device="cpu")
            except Exception as error:
                return errors.append(error)

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        for k in range(24):
            change(k)
    finally:
        is_over.set()
        thread.join()
    assert not errors
