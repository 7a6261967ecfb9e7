"""The smallest handle types, for testing the layer that the real ones share."""

import treadle as wp
from treadle.frontend.function import helper
from treadle.frontend.iterators import iterates
from treadle.runtime.handles import Handle, record_of
from treadle.types.annotations import ref


@wp.struct
class BagRecord:
    values: wp.array[float]
    scale: float


@wp.struct
class TagRecord:
    number: int


class Bag(Handle):
    def __init__(self, values, scale=1.0, device=None):
        self.device = wp.get_device(device)
        self.set(values, scale)

    def set(self, values, scale=1.0):
        self._publish(BagRecord(wp.array(values, dtype=float, device=self.device), scale))


class Tag(Handle):
    def __init__(self, device=None):
        self.device = wp.get_device(device)
        self._publish(TagRecord(1))


@helper
def bag_value(id: wp.uint64, i: int) -> float:
    bag = record_of(id, BagRecord)
    return bag.values[i] * bag.scale


@wp.struct
class Cursor:
    id: wp.uint64
    position: int


@iterates(Cursor, float)
@helper
def cursor_next(cursor: ref[Cursor], value: ref[float]) -> bool:
    found = cursor.position < record_of(cursor.id, BagRecord).values.shape[0]
    if found:
        value = bag_value(cursor.id, cursor.position)  # noqa: F841
        cursor.position += 1
    return found
