"""Where the lanes of a gang point, in the form that tells whether one vector can serve them all."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.backends.gang import Gang
from treadle.backends.text import Operand, constant_vector
from treadle.ir.nodes import Value
from treadle.ir.scalars import I32, I64, Type
from treadle.passes.lanes import VARYING
from treadle.passes.provenance import offset_chain

MAX_INTERLEAVE = 16  # scalars from one lane's element to the next, past which shuffling costs more than gathering


@dataclass
class Address:
    """Lane k is at `base + k * stride`, plus index * stride for each of the `terms` whose lanes are uneven."""

    base: Operand
    stride: int
    terms: list[tuple[Value, Value]]
    scale: int = 1  # of all distances: the gang's width in a local array whose lanes alternate


def address_of(gang: Gang, pointer: Value) -> Address:
    root, terms = offset_chain(pointer)
    scale = gang.width if root in gang.lanes.interleaved else 1
    spread = gang.lanes[root]
    address = Address(gang.operand(root), (spread.stride or 0) if spread.exact else 0, [], scale)
    for index, stride in terms:
        if (op := index.op) and op.name == "cast" and op.args[0].type is I32 and not gang.lanes[index].exact:
            index = op.args[0]  # It is cheaper at 32 bits.
        spread = gang.lanes[index]
        is_even = spread.exact and index.type is I64 and stride.const is not None
        if is_even or (gang.is_uniform(index) and gang.is_uniform(stride)):
            address.base = gang.advance(address.base, _scaled(gang, gang.distance(index, stride, gang.operand), scale))
            address.stride += (spread.stride or 0) * (stride.const or 0) * scale
        else:
            address.terms.append((index, stride))
    return address


def _scaled(gang: Gang, distance: Operand, scale: int) -> Operand:
    return distance if scale == 1 else gang.binary("mul", distance, distance.filled(scale))


def is_uniform(address: Address) -> bool:
    return not (address.base.count or address.stride or address.terms or address.scale > 1)


def if_shared(gang: Gang, address: Address) -> tuple[Operand, Operand] | None:
    """For an index from data: whether all lanes happen to have the same, and the pointer that they then share."""
    if address.base.count or address.stride or address.scale > 1 or len(address.terms) != 1:
        return None
    ((index, stride),) = address.terms
    if gang.lanes[index] != VARYING or not gang.is_uniform(stride):
        return None
    return is_evenly_spaced(gang, index), gang.advance(address.base, gang.distance(index, stride, gang.first_lane))


def lane_pointers(gang: Gang, address: Address) -> Operand:
    """A vector of each lane's pointer."""
    steps = constant_vector(I64, [lane * address.stride for lane in range(gang.width)])
    pointers = gang.advance(address.base, steps)
    for index, stride in address.terms:
        pointers = gang.advance(pointers, _scaled(gang, gang.distance(index, stride, gang.whole), address.scale))
    return pointers


def has_distinct_lanes(address: Address, types: Sequence[Type], offsets: Sequence[int]) -> bool:
    reach = max(offset + type_.size for offset, type_ in zip(offsets, types, strict=True)) - min(offsets)
    return not (address.base.count or address.terms) and abs(address.stride) >= reach


def expected_stride(gang: Gang, address: Address) -> int | None:
    total = address.stride
    for index, stride in address.terms:
        step = gang.lanes[index].stride
        if stride.const is None or step is None or not 0 < step <= MAX_INTERLEAVE:
            return None
        total += step * stride.const
    return None if address.base.count else total


def is_evenly_spaced(gang: Gang, index: Value) -> Operand:
    step, lanes = gang.lanes[index].stride or 0, gang.vector(index)
    steps = constant_vector(index.type, [step * lane for lane in range(gang.width)])
    expected = gang.binary("add", gang.shuffle(lanes, None, [0] * gang.width), steps)
    return gang.invert(gang.any(gang.among_active(gang.compare("ne", lanes, expected))))
