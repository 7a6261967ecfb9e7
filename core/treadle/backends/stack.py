"""A thread's own memory: local arrays, and one block that can grow. The lanes of a gang alternate in the block."""

from treadle.backends import services
from treadle.backends.gang import Gang, HeapBlock
from treadle.backends.text import Operand, constant, i64, pointer
from treadle.ir.nodes import Op, Zeroed
from treadle.ir.scalars import BOOL, I64, U8

_FIRST_BLOCK = 1024  # bytes on the stack, which spare most threads the allocator
_LARGEST_BLOCK = 1 << 40
_NOT_VOLATILE = constant(BOOL, False)


def emit_local(gang: Gang, op: Op) -> list[Operand]:
    size = op.attr * gang.width
    memory = gang.scrap(size, op)
    if isinstance(op.attr, Zeroed):
        gang.call(None, "llvm.memset.p0.i64", memory, constant(U8, 0), i64(size), _NOT_VOLATILE)
    return [memory]


def emit_heap(gang: Gang, op: Op) -> list[Operand]:
    gang.heap = block = gang.heap or HeapBlock(gang.variable(pointer("null")), gang.variable(i64(0)))
    first = gang.scrap(_FIRST_BLOCK * gang.width, "heap")

    def current() -> tuple[Operand, Operand]:
        capacity = gang.load("i64", 0, block.capacity)
        is_first = gang.compare("eq", capacity, i64(0))
        address = gang.select(is_first, first, gang.load("ptr", 0, block.address))
        return address, gang.select(is_first, i64(_FIRST_BLOCK), capacity)

    wanted = gang.whole(op.args[0])
    if wanted.count:
        wanted = gang.select(gang.active(), wanted, constant(I64, 0, gang.width))
        wanted = gang.call(i64(0), f"llvm.vector.reduce.umax.{wanted.suffix}", wanted)
    address, capacity = current()
    with gang.when(gang.compare("ugt", wanted, capacity), rare=True):
        larger = gang.binary("shl", gang.intrinsic("umin", wanted, i64(_LARGEST_BLOCK)), i64(1))
        fresh = gang.call(first, "malloc", gang.binary("mul", larger, i64(gang.width)))
        services.fault_if(gang, op, gang.compare("eq", fresh, pointer("null")), ())
        size = gang.binary("mul", capacity, i64(gang.width))
        gang.call(None, "llvm.memcpy.p0.p0.i64", fresh, address, size, _NOT_VOLATILE)
        release_heap(gang)
        gang.store(fresh, block.address)
        gang.store(larger, block.capacity)
    return [current()[0]]


def release_heap(gang: Gang) -> None:
    if gang.heap:
        with gang.when(gang.compare("ne", gang.load("i64", 0, gang.heap.capacity), i64(0))):
            gang.call(None, "free", gang.load("ptr", 0, gang.heap.address))
