"""Results that are overwritten through another array for the same memory, which has no gradient to stop theirs."""

import bisect
import itertools
from collections.abc import Collection, Sequence

from treadle._native import core
from treadle.runtime.array import array
from treadle.runtime.recording import Derivatives
from treadle.tape.arithmetic import float_leaves
from treadle.tape.records import Record


def may_be_alias(a: array) -> bool:
    """Whether another array of floats could have the same memory."""
    return (a._root is not a or core.is_exposed(a)) and bool(float_leaves(a.dtype))


def overwritten_results(records: Sequence[Record], written: Collection[array], gradient_of: Derivatives) -> list[str]:
    """A warning for each, given all the arrays that the records write."""
    aliases = [a for a in written if gradient_of(a) is None and may_be_alias(a)]
    if not aliases or not (suspects := meeting(aliases, [a for a in written if gradient_of(a) is not None])):
        return []
    computed: dict[array, None] = {}
    messages = []
    for record in records:
        for _, a in record.writes():
            if a in suspects:
                messages += [
                    f"{result!r} was computed on the tape and then overwritten through another array without a "
                    "gradient, so the gradient still flows to its old values; write through the array or a view of it"
                    for result in computed
                    if _share_elements(a, result)
                ]
            elif record.reads() and gradient_of(a) is not None:
                computed[a] = None
    return messages


def meeting(arrays: Sequence[array], others: Sequence[array]) -> set[array]:
    """Those of `arrays` whose range of addresses meets that of one of `others`."""
    ranges = sorted(map(core.address_range, others))
    starts, ends = [low for low, _ in ranges], [0, *itertools.accumulate((high for _, high in ranges), max)]

    def meets(a: array) -> bool:
        low, high = core.address_range(a)
        return low < ends[bisect.bisect_left(starts, high)]

    return set(filter(meets, arrays))


def _share_elements(a: array, other: array) -> bool:
    """Strided arrays may lie between each other's elements, as columns do, so they count only if they start alike."""
    if a.is_contiguous or other.is_contiguous:
        return bool(core.overlapping_pairs((a, other), (0,)))
    return a._address == other._address
