import copy
import ctypes
import pickle
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle as wp

FIELDS = [wp.bool, wp.int8, wp.uint16, wp.float16, int, wp.float64, wp.vec3ub, wp.vec3h, wp.vec3, wp.mat22d]


def struct_and_twin(fields):
    """A struct of these types, where a list is a nested struct, and the same in ctypes."""
    pairs = [struct_and_twin(each) if type(each) is list else (each, wp.types.type_ctype(each)) for each in fields]
    ours = wp.struct(type("Made", (), {"__annotations__": {f"f{k}": pair[0] for k, pair in enumerate(pairs)}}))
    return ours, type("Twin", (ctypes.Structure,), {"_fields_": [(f"f{k}", pair[1]) for k, pair in enumerate(pairs)]})


@given(st.lists(st.sampled_from(FIELDS) | st.lists(st.sampled_from(FIELDS), min_size=1, max_size=3), min_size=1))
def test_the_layout_is_cs(fields):
    ours, twin = struct_and_twin(fields)
    layout = ours.numpy_dtype()
    assert wp.types.type_size_in_bytes(ours) == layout.itemsize == ctypes.sizeof(twin)
    assert [layout.fields[name][1] for name in layout.names] == [getattr(twin, name).offset for name in layout.names]


@wp.struct
class Body:
    position: wp.vec3
    mass: float = 2.0

    def weight(self):
        return self.mass * 10


@wp.struct
class World:
    steps: wp.uint8
    body: Body
    forces: wp.array[wp.vec3]


def test_fields_start_at_zero_or_their_default():
    world = World()
    assert (world.steps, world.body.position, world.forces) == (0, (0, 0, 0), None)
    assert world.body.mass == Body().mass == 2
    assert Body((1, 2, 3), mass=4).weight() == 40
    assert repr(Body()) == "Body(position=vec3f([0.0, 0.0, 0.0]), mass=2.0)"


def test_nested_values_are_live():
    world = World()
    world.body.position.y = 5
    record = world.numpy_value()
    assert record["body"]["position"].tolist() == [0, 5, 0]
    assert World().body.position == (0, 0, 0)


def test_a_default_is_not_shared_between_instances():
    @wp.struct
    class Pair:
        first: Body = Body(mass=3.0)

    Pair().first.mass = 9.0
    assert Pair().first.mass == 3


def test_structs_copy_and_pickle():
    body = Body((1, 2, 3))
    for twin in copy.deepcopy(body), pickle.loads(pickle.dumps(body)):
        twin.position.x += 1
        assert (twin.position, body.position) == ((2, 2, 3), (1, 2, 3))


def test_a_struct_can_extend_another():
    @wp.struct
    class Charged(Body):
        charge: int

    assert Charged.numpy_dtype().names == ("position", "mass", "charge")
    assert Charged(charge=1).weight() == 20
    with pytest.raises(TypeError, match="must be Body, not Charged"):
        World().body = Charged()


def test_arrays_of_structs_round_trip():
    bodies = wp.array([Body((k, 0, 0), k) for k in range(3)], dtype=Body)
    assert bodies.numpy()["mass"].tolist() == [0, 1, 2]
    assert [body.position.x for body in bodies.list()] == [0, 1, 2]


@pytest.mark.parametrize(
    ("field", "value", "error", "message"),
    [
        ("steps", 256, OverflowError, "field `steps` of struct `World` must be uint8"),
        ("steps", 1.0, TypeError, "is a float"),
        ("body", 1, TypeError, "must be Body, not int"),
        ("forces", wp.zeros(1), TypeError, r"must be array\(dtype=vec3f\), not array\(dtype=float32\)"),
        ("forces", np.zeros((1, 3), np.float32), TypeError, "not ndarray; `from_dlpack`"),
        ("forces", np.zeros((1, 3), np.float32), TypeError, "not ndarray"),
        ("step", 1, AttributeError, "has no field `step`"),
    ],
)
def test_a_wrong_value_is_refused(field, value, error, message):
    with pytest.raises(error, match=message):
        setattr(World(), field, value)


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({}, "no annotated fields"),
        ({"x": str}, "field `x` of struct `Bad`: str is not a type"),
        ({"x": Any}, "must have a concrete type"),
        ({"x": wp.fixedarray(float, 2)}, "cannot be a fixedarray"),
        ({"numpy_dtype": int}, "a name that structs reserve"),
    ],
)
def test_a_wrong_definition_is_refused(annotations, message):
    with pytest.raises(TypeError, match=message):
        wp.struct(type("Bad", (), {"__annotations__": annotations}))


def test_vars_and_to_describe_and_move_a_struct(device):
    @wp.struct
    class Inner:
        values: wp.array[float]

    @wp.struct
    class Outer:
        count: int
        inner: Inner
        missing: wp.array[int]

    outer = Outer(3, Inner(wp.ones(2, device="cpu")))
    assert [(each.label, each.type) for each in Outer.vars.values()][:2] == [("count", wp.int32), ("inner", Inner)]
    moved = outer.to(device)
    assert (moved.count, moved.inner.values.device, moved.missing) == (3, device, None)
    assert (moved.inner.values is outer.inner.values) == device.is_cpu
    assert moved.inner is not outer.inner


def test_fields_may_be_named_to_and_vars():
    @wp.struct
    class Edge:
        to: int
        vars: int = 4

    @wp.struct
    class Weighted(Edge):
        weight: float

    assert (Edge(2).to, Weighted().to, Weighted().vars, Weighted(vars=5).vars) == (2, 0, 4, 5)


def test_a_structs_own_init_may_leave_fields_out():
    @wp.struct
    class Ball:
        radius: float
        hits: int
        mass: float = 2.0

        def __init__(self, diameter):
            self.radius = diameter / 2

    assert Ball(3.0).numpy_value().tolist() == (1.5, 0, 2.0)
    assert Ball.__annotations__ == {"radius": float, "hits": int, "mass": float}
