"""Between one vector for each field, as registers hold them, and one run for each lane, as memory does."""

from treadle.backends.gang import Gang
from treadle.backends.text import Operand


def concatenate(gang: Gang, vectors: list[Operand]) -> Operand:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], None], strict=False)
        vectors = [gang.shuffle(first, second, range(2 * first.count)) for first, second in pairs]
    return vectors[0]


def interleave(gang: Gang, fields: list[Operand]) -> Operand:
    order = [k * gang.width + lane for lane in range(gang.width) for k in range(len(fields))]
    return fields[0] if len(fields) == 1 else gang.shuffle(concatenate(gang, fields), None, order)


def transpose(gang: Gang, runs: list[Operand]) -> list[Operand]:
    """Four fields from one short run for each lane."""
    runs = [run if run.count == 4 else gang.shuffle(run, None, range(4)) for run in runs]
    return transpose_groups(gang, [concatenate(gang, runs[k::4]) for k in range(4)])


def transpose_groups(gang: Gang, vectors: list[Operand]) -> list[Operand]:
    """Transposes each 4 by 4 block of four vectors. No shuffle leaves its group of four, so all are cheap."""
    a, b, c, d = vectors
    halves = [(_mix(gang, a, b, pattern), _mix(gang, c, d, pattern)) for pattern in ("0415", "2637")]
    return [_mix(gang, *half, pattern) for half in halves for pattern in ("0145", "2367")]


def sum_groups(gang: Gang, vectors: list[Operand]) -> Operand:
    """In each group of four lanes, the kth is the sum of that group of the kth vector. There may be fewer than four."""

    def pair(first: Operand, second: Operand, patterns: tuple[str, str]) -> Operand:
        return gang.binary("fadd", *(_mix(gang, first, second, pattern) for pattern in patterns))

    pairs = [
        pair(vectors[k], vectors[min(k + 1, len(vectors) - 1)], ("0415", "2637")) for k in range(0, len(vectors), 2)
    ]
    return pair(pairs[0], pairs[-1], ("0145", "2367"))


def running_sum(gang: Gang, integers: Operand) -> Operand:
    """Each lane plus all before it."""
    step, count = 1, integers.count
    while step < count:
        shifted = gang.shuffle(integers.named("zeroinitializer"), integers, range(count - step, 2 * count - step))
        integers, step = gang.binary("add", integers, shifted), 2 * step
    return integers


def _mix(gang: Gang, first: Operand, second: Operand, pattern: str) -> Operand:
    """Digits up to 3 pick from a group of `first`, and the others from that of `second`."""
    picks = [int(digit) % 4 + int(digit) // 4 * first.count for digit in pattern]
    return gang.shuffle(first, second, [group + pick for group in range(0, first.count, 4) for pick in picks])
