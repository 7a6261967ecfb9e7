"""Which arrays a kernel overwrites without looking, so that nobody has to clear them first."""

from collections import Counter

from treadle.ir.nodes import Function, Value
from treadle.passes.facts import ArrayParameter
from treadle.passes.provenance import offset_chain


def is_overwritten(kernel: Function, array: ArrayParameter) -> bool:
    """Whether a launch with the array's shape stores to every byte of it, and has no other use for its memory."""
    params = kernel.body.params
    uses = Counter(arg for op in kernel.body.walk() for arg in op.args)
    uses.update(value for op in kernel.body.walk() for region in op.regions for value in region.yields)
    own = [
        (axis, params[size], params[stride])
        for axis, (size, stride) in enumerate(zip(array.shape, array.strides, strict=True))
    ]
    for op in kernel.body.ops:  # those that every thread reaches, unless it faults
        if op.name != "store" or sum(value.type.size for value in op.args[1:]) != array.item_size:
            continue
        base, terms = offset_chain(op.args[0])
        if base is params[array.data] and [(*checked_thread_index(index), stride) for index, stride in terms] == own:
            pointer = op.args[0]
            while uses[pointer] == 1 and pointer.op:
                pointer = pointer.op.args[0]
            return uses[pointer] == 1
    return False


def checked_thread_index(index: Value) -> tuple[int | None, Value | None]:
    """The axis of the thread index that this is, and the size that it was checked against."""
    if index.op is None or index.op.name != "index":
        return None, None
    value, size = index.op.args
    if value.op and value.op.name == "cast" and value.type.is_int and value.type.size >= 4:
        value = value.op.args[0]
    return value.op.attr if value.op and value.op.name == "tid" else None, size
