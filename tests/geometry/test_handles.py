"""IDs: where they are taken, how bad ones fail, and what keeps their objects' memory alive."""

import copy
import ctypes
import gc
import itertools
import os
import pickle
import re
import sys
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
import pytest
from toy_handles import Bag, Tag, bag_value

import treadle as wp
from treadle._native import ffi, lib
from treadle.ir import handle_table as layout
from treadle.runtime import handle_table, handles


@wp.struct
class Scene:
    bag: wp.handle
    spare: wp.uint64


@wp.struct
class World:
    scene: Scene


@wp.kernel
def by_handle(bag: wp.handle, out: wp.array[float]):
    out[wp.tid()] = bag_value(bag, 0)


@wp.kernel
def by_uint64(bag: wp.uint64, out: wp.array[float]):
    out[wp.tid()] = bag_value(bag, 0)


@wp.kernel
def by_element(bags: wp.array[wp.handle], out: wp.array[float]):
    out[wp.tid()] = bag_value(bags[wp.tid()], 0)


@wp.kernel
def by_field(world: World, out: wp.array[float]):
    out[wp.tid()] = bag_value(world.scene.bag, 0)


@wp.kernel
def by_field_of_element(scenes: wp.array[Scene], out: wp.array[float]):
    out[wp.tid()] = bag_value(scenes[wp.tid()].bag, 0)


ROUTES = {
    "handle": (by_handle, lambda bag: bag),
    "uint64": (by_uint64, lambda bag: bag),
    "list": (by_element, lambda bag: wp.array([bag], dtype=wp.handle)),
    "uint64 list": (by_element, lambda bag: wp.array([bag], dtype=wp.uint64)),
    "full": (by_element, lambda bag: wp.full(1, bag, dtype=wp.handle)),
    "clone": (by_element, lambda bag: wp.clone(wp.array([bag], dtype=wp.handle))),
    "field": (by_field, lambda bag: World(copy.copy(Scene(bag)))),
    "struct list": (by_field_of_element, lambda bag: wp.array([Scene(bag)], dtype=Scene)),
}


def read(argument, kernel=by_handle, count=1):
    out = wp.zeros(count)
    wp.launch(kernel, count, [argument, out])
    return out.numpy().tolist()


def has_memory(bag):
    """Whether the values of the bag have not been freed, even after the bag itself has gone."""
    values = weakref.ref(bag._published.values)
    return lambda: values() is not None


# ---- Passing ----


@pytest.mark.parametrize("route", ROUTES)
def test_an_id_is_taken_and_keeps_nothing_alive(device, route):
    kernel, wrap = ROUTES[route]
    bag = Bag([3.0], scale=2.0)
    assert type(bag.id) is int
    assert 0 < bag.id < 2**31
    argument = wrap(bag.id)
    assert read(argument, kernel) == [6.0]
    del bag
    with pytest.raises(wp.HandleError, match="its object is gone"):
        read(argument, kernel)


@pytest.mark.parametrize("route", ROUTES)
def test_an_object_is_taken_and_kept_alive(device, route):
    kernel, wrap = ROUTES[route]
    bag = Bag([3.0])
    argument, is_held = wrap(bag), has_memory(bag)
    del bag
    assert read(argument, kernel) == [3.0]
    del argument
    wp.synchronize()
    assert not is_held()


def test_each_thread_has_its_own_object(device):
    bags = [Bag([float(k)]) for k in range(21)]
    assert read(wp.array(bags), by_element, 21) == list(range(21))


def test_overwriting_lets_go_of_objects():
    ids, scene = wp.array([Bag([1.0]), Bag([2.0])]), Scene(Bag([3.0]))
    old = [*ids.list(), int(scene.bag)]
    ids[1:].fill_(Bag([4.0]))
    assert read(ids, by_element, 2) == [1.0, 4.0]
    ids.assign([Bag([5.0]), Bag([6.0])])
    scene.bag = 0
    assert read(ids, by_element, 2) == [5.0, 6.0]
    assert not handles.find(old)


def test_generic_kernels_and_calls_from_python_take_objects():
    @wp.kernel
    def generic(bag: Any, out: wp.array[float]):
        out[0] = bag_value(bag, 0)

    assert read(Bag([2.0]), generic) == [2.0]
    assert [bag_value(Bag([value]), 0) for value in (4.0, 5.0)] == [4.0, 5.0]


def test_other_types_refuse_objects():
    with pytest.raises(TypeError, match="holds a Bag"):
        wp.array([Bag([1.0])], dtype=float)
    with pytest.raises(TypeError, match="must be int64, not Bag"):
        wp.full(1, Bag([1.0]), dtype=wp.int64)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_objects_cannot_be_duplicated(duplicate):
    with pytest.raises(TypeError, match="a Bag cannot be copied or pickled"):
        duplicate(Bag([1.0]))


@pytest.mark.parametrize("wrap", [Scene, lambda bag: wp.array([bag])])
def test_what_holds_an_object_cannot_be_pickled(wrap):
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(wrap(Bag([1.0])))


def test_ids_cross_dlpack_as_int64(device):
    bags = [Bag([1.0]), Bag([2.0])]
    as_integers = wp.from_dlpack(wp.array(bags).__dlpack__())
    assert (as_integers.dtype, as_integers.device) == (wp.int64, device)
    assert read(wp.from_dlpack(as_integers.__dlpack__(), dtype=wp.handle), by_element, 2) == [1.0, 2.0]


@pytest.mark.parametrize("protocol", ["__cuda_array_interface__", "__dlpack__"])
def test_foreign_cuda_tensors_of_int64_are_taken_as_ids(cuda, protocol):
    bag = Bag([7.0])
    ids = wp.array([bag.id], dtype=wp.int64)
    members = {name: property(lambda _, name=name: getattr(ids, name)) for name in (protocol, "__dlpack_device__")}
    assert read(type("Tensor", (), members)(), by_element) == [7.0]


# ---- Bad IDs ----


def test_bad_ids_raise_with_the_kernel_line_and_value(device):
    bag, tag = Bag([1.0]), Tag()
    kind = handles._kind_of(bag._record.dtype)
    reasons = {0: "never set", tag.id: "belongs to a Tag"}
    garbage = [1, 12345, 2**31 - 1, 2**63, 2**64 - 1, bag.id + 2**32, bag.id + (kind << 32), bag.id + layout.SLOTS]
    for bad, reason in (reasons | dict.fromkeys(garbage, "no object has it")).items():
        ids = wp.array([bag.id] * 10 + [bad] + [bag.id] * 9, dtype=wp.handle)
        with pytest.raises(wp.HandleError, match=f"^{bad} is not the ID of a Bag: .*{reason}") as caught:
            read(ids, by_element, 20)
        assert "kernel `by_element`, thread 10, at " in str(caught.value)
        assert "bag_value(bags[wp.tid()], 0)" in str(caught.value)


def test_a_reused_slot_does_not_revive_an_id():
    dead = Bag([1.0]).id
    bags = [Bag([2.0]) for _ in range(len(handle_table._free_ids))]
    assert dead % layout.SLOTS in {bag.id % layout.SLOTS for bag in bags}
    with pytest.raises(wp.HandleError):
        read(dead)


def test_an_id_of_another_device_raises(cuda):
    on_cpu, on_gpu = Bag([1.0], device="cpu"), Bag([1.0])
    with pytest.raises(wp.HandleError, match="is on cpu, but the kernel ran on another device"):
        read(on_cpu)
    with wp.ScopedDevice("cpu"), pytest.raises(wp.HandleError, match="is on cuda:0"):
        read(on_gpu.id)


def test_a_bad_id_that_is_never_looked_up_is_harmless(device):
    @wp.kernel
    def guarded(fallback: wp.handle, bags: wp.array[wp.handle], trips: int, out: wp.array[float]):
        bag = bags[wp.tid()]
        for k in range(trips):
            if bag != wp.handle(0):
                out[wp.tid()] += bag_value(bag, k)
            elif k > 5:
                out[wp.tid()] += bag_value(fallback, k)

    bag, out = Bag([1.0, 2.0]), wp.zeros(18)
    wp.launch(guarded, 18, [2**40 + 17, wp.array([bag.id, 0] * 9, dtype=wp.handle), 2, out])
    assert out.numpy().tolist() == [3.0, 0.0] * 9


def test_a_failed_constructor_leaves_nothing(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", pytest.fail)
    before = len(handles._live)
    for make in (lambda: Bag("text"), lambda: Bag([1.0], device="nowhere"), lambda: wp.HashGrid(0, 1, 1)):
        with pytest.raises((TypeError, ValueError)):
            make()
    assert repr(Bag.__new__(Bag)) == "<Bag that was never made>"
    assert len(handles._live) <= before


# ---- The table ----


def test_the_compiler_and_the_core_agree_on_the_table():
    offsets = [ffi.offsetof("tr_handle_entry", name) for name in ("id", "kind", "record", "tangents")]
    assert offsets == [layout.ID, layout.KIND, layout.RECORD, layout.TANGENTS]
    assert ffi.sizeof("tr_handle_entry") == layout.ENTRY_SIZE
    assert (lib.TR_HANDLE_SLOTS, lib.TR_MAX_RECORD_BYTES) == (layout.SLOTS, layout.MAX_RECORD_SIZE)


def test_many_short_lives_leave_memory_flat():
    def usage():
        return wp.get_memory_usage().current_bytes, sys.getallocatedblocks()

    Tag()
    slots, before = len(handle_table._latest_ids), usage()
    ids = np.fromiter((Tag().id for _ in range(20_000)), np.int64)
    after = usage()
    assert len(np.unique(ids)) == len(ids)
    assert ids.max() < 2**31
    assert len(handle_table._latest_ids) <= slots + 3  # A slot serves 8,191 objects.
    assert after[0] <= before[0]
    assert after[1] < before[1] + 1000


def test_a_full_table_raises_and_recovers(monkeypatch):
    gc.collect()
    monkeypatch.setattr(handle_table, "_unused_slots", itertools.count(layout.SLOTS - 2))
    monkeypatch.setattr(handle_table, "_free_ids", deque())
    monkeypatch.setattr(handle_table, "_repeated_ids", deque())
    bags = [Bag([1.0]), Bag([2.0])]
    with pytest.raises(MemoryError, match="the handle table is full: at most 262144"):
        Bag([3.0])
    del bags[0]
    assert read(Bag([3.0])) == [3.0]
    del bags


# ---- Dying while in use ----


@wp.kernel
def wait_and_read(bag: wp.handle, gate: wp.array[int], out: wp.array[float]):
    out[0] = bag_value(bag, 0)
    wp.atomic_exch(gate, 0, 1)
    while wp.atomic_add(gate, 1, 0) == 0:
        pass
    out[1] = bag_value(bag, 1)


@pytest.mark.parametrize("route", ["thread", "stream", "graph"])
@pytest.mark.parametrize("change", ["dies", "is replaced"])
def test_a_running_launch_keeps_what_it_can_reach(route, change):
    bag, gate, out = Bag([1.0, 2.0]), np.zeros(2, np.int32), np.zeros(2, np.float32)
    is_held, id_, stream = has_memory(bag), bag.id, wp.Stream()
    command = wp.launch(wait_and_read, 1, [id_, gate, out], record_cmd=True)
    with wp.ScopedCapture() as capture:
        command.launch()
    start = {"thread": command.launch, "stream": lambda: command.launch(stream)}
    thread = threading.Thread(target=start.get(route, lambda: wp.capture_launch(capture.graph)))
    thread.start()
    try:
        while not gate[0]:
            os.sched_yield()
        if change == "dies":
            del bag
        else:
            bag.set([1.0, 2.0])
        assert is_held()
    finally:
        gate[1] = 1
        thread.join()
    wp.synchronize()
    assert out.tolist() == [1.0, 2.0]
    assert not is_held()


@pytest.mark.parametrize("captured", [False, True])
def test_queued_launches_outlive_their_object(device, captured):
    bag, stream, out = Bag([5.0]), wp.Stream(), wp.zeros(1)
    id_, is_held = bag.id, has_memory(bag)
    with wp.ScopedStream(stream):
        if captured:
            with wp.ScopedCapture() as capture:
                wp.launch(by_handle, 1, [id_, out])
            wp.capture_launch(capture.graph)
        else:
            wp.launch(by_handle, 1, [id_, out])
    del bag
    others = [Bag([-1.0]) for _ in range(3)]
    wp.synchronize()
    assert out.numpy().tolist() == [5.0]
    assert not is_held()
    with pytest.raises(wp.HandleError):
        read(id_)
    assert read(others[0]) == [-1.0]


def test_objects_come_and_go_beside_queued_lookups_of_others(device):
    first, middle, last, out = Bag([1.0]), Bag([2.0]), Bag([3.0]), wp.zeros(2)
    del middle
    wp.launch(by_element, 2, [wp.array([first, last]), out])
    assert read(Bag([4.0])) == [4.0]
    assert out.numpy().tolist() == [1.0, 3.0]


@pytest.mark.parametrize("route", ["handle", "field", "list"])
@pytest.mark.parametrize("as_object", [True, False])
def test_graphs_and_recorded_launches_keep_objects_and_notice_dead_ids(device, route, as_object):
    kernel, wrap = ROUTES[route]
    for use_graph in (False, True):
        bag, out = Bag([5.0]), wp.zeros(1)
        replay = wp.launch(kernel, 1, [wrap(bag if as_object else bag.id), out], record_cmd=True).launch
        if use_graph:
            with wp.ScopedCapture() as capture:
                replay()
            replay = lambda graph=capture.graph: wp.capture_launch(graph)  # noqa: E731
        del bag
        if as_object:
            replay()
            assert out.numpy().tolist() == [5.0]
        else:
            with pytest.raises(wp.HandleError, match="its object is gone"):
                replay()
                wp.synchronize()


def test_the_graph_of_another_librarys_capture_keeps_the_objects_that_it_may_use(double, cuda):
    bag, out, stream = Bag([5.0]), wp.zeros(1), wp.Stream(cuda_stream=double.create_stream())
    is_held = has_memory(bag)
    with double.context():
        double.call("cuStreamBeginCapture", stream.cuda_stream, 0)
    with wp.ScopedCapture(stream=stream, external=True) as capture:
        wp.launch(by_handle, 1, [bag.id, out], stream=stream)
    with double.context():
        double.call("cuStreamEndCapture", stream.cuda_stream, ctypes.byref(ctypes.c_uint64()))
    del bag
    wp.synchronize()
    assert is_held()
    del capture
    assert not is_held()


def test_objects_can_be_made_and_dropped_during_a_capture(device):
    doomed, out = Bag([1.0]), wp.zeros(1)
    with wp.ScopedCapture() as capture:
        del doomed
        wp.launch(by_handle, 1, [Bag([2.0]), out])
    wp.capture_launch(capture.graph)
    assert out.numpy().tolist() == [2.0]


def test_a_captured_change_happens_at_each_replay_and_outlasts_the_graph(device):
    bag = Bag([1.0])
    with wp.ScopedCapture() as capture:
        bag.set([2.0])
    assert read(bag) == [1.0]
    bag.set([3.0])
    assert read(bag) == [3.0]
    wp.capture_launch(capture.graph)
    del capture
    wp.synchronize()
    assert read(bag) == [2.0]


def test_threads_make_use_and_drop_objects():
    def work(value, results):
        for _ in range(200):
            bag = Bag([value])
            results.append(read(bag.id) == [value])

    read(Bag([0.0]))
    results = []
    threads = [threading.Thread(target=work, args=(float(k), results)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 800


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_objects_and_none_of_the_parents_launches():
    bag, gate, out = Bag([1.0, 2.0]), np.zeros(2, np.int32), np.zeros(2, np.float32)
    assert read(bag) == [1.0]
    thread = threading.Thread(target=wp.launch, args=(wait_and_read, 1, [bag.id, gate, out]))
    thread.start()
    while not gate[0]:
        os.sched_yield()
    if (child := os.fork()) == 0:
        try:
            is_held, works = has_memory(bag), read(bag) + read(Bag([3.0])) == [1.0, 3.0]
            del bag
            os._exit(0 if works and not is_held() else 1)
        finally:
            os._exit(2)
    gate[1] = 1
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
    assert read(bag) == [1.0]


# ---- The code ----


@wp.kernel
def sum_in_a_loop(bag: wp.handle, trips: int, own: wp.array[float], shared: wp.array[float]):
    for k in range(trips):
        own[wp.tid()] += bag_value(bag, k)
    shared[0] += bag_value(bag, 0)


def test_lookups_are_shared_and_leave_loops_and_atomics_cheap():
    before, loop = wp.dump(sum_in_a_loop).split(" for ", 1)
    assert (before + loop).count("handles") == before.count("handles") == 1
    own = re.findall(r"(%\d+): ptr = local", before)  # The thread's own element waits there.
    assert len([place for place in re.findall(r"load\[.*\] (%\d+)", loop) if place not in own]) == 2  # the two values
    assert "accumulate" in loop
    assert "atomic" not in loop
