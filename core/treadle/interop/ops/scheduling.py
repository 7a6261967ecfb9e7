"""What is done to the steps of a trace before they are replayed: pruning, staging, and placing temporaries."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from treadle.interop.ops.tracing import Buffer, Pointer, Step, dense_transfer
from treadle.runtime.device import Device
from treadle.types.arrays import DATA, DESCRIPTOR_SIZE

_ALIGNMENT = 64


def pruned(steps: Sequence[Step], results: Iterable[Buffer]) -> list[Step]:
    """Without the work that no result depends on, such as a vjp's forward launch, or zeros that are overwritten."""
    live, kept = set(results), []
    for step in reversed(steps):
        if not step.written or any(each is None or each.pinned is not None or each in live for each in step.written):
            live.update(pointer.buffer for pointer in step.pointers if pointer.buffer)
            live.difference_update(step.overwritten)
            kept.append(step)
    return kept[::-1]


def copying(target: Buffer, source: Buffer, device: Device) -> Step:
    pointers = [Pointer(DATA, target.start, target), Pointer(DESCRIPTOR_SIZE + DATA, source.start, source)]
    return Step("c", dense_transfer(target.size, 1, device), pointers, [target])


def clearing(target: Buffer, size: int, device: Device) -> Step:
    return Step("f", dense_transfer(size, 1, device, b"\0"), [Pointer(DATA, target.start, target)], [target])


def laid_out(steps: Sequence[Step], passed: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """The offset of each temporary in scratch memory, and the size of that. One takes over from another of its size."""
    last_uses = {pointer.buffer: step for step in steps for pointer in step.pointers}
    offsets: dict[Buffer, int] = {}
    free, end = defaultdict[int, list[int]](list), 0
    for step in steps:
        buffers = dict.fromkeys(pointer.buffer for pointer in step.pointers)
        sizes = {
            each: each.size + -each.size % _ALIGNMENT
            for each in buffers
            if each and each.pinned is None and each not in passed
        }
        for buffer, size in sizes.items():
            if buffer not in offsets:
                offsets[buffer], end = (free[size].pop(), end) if free[size] else (end, end + size)
        for buffer, size in sizes.items():
            if last_uses[buffer] is step:
                free[size].append(offsets[buffer])
    return offsets, end
