"""One LLVM module in the making, and the few things in it that differ between the CPU and the GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from treadle.backends.target import Target
from treadle.backends.text import Operand
from treadle.caching import cached_property
from treadle.ir.nodes import Function, Op
from treadle.passes.interior import Interior
from treadle.passes.spin_locks import may_wait_for_a_thread
from treadle.passes.writes import SummedArray

if TYPE_CHECKING:
    from treadle.backends.gang import Gang

ATTRIBUTES = "#0"
FAULT, PRINT = 0, 1


@dataclass(frozen=True)
class Specialised:
    """A kernel that is ready to emit."""

    kernel: Function
    guard: Function  # whether the kernel is right for a launch of this rank
    offsets: Sequence[int]  # of each parameter in the argument block
    size: int  # of that block
    rank: int
    width: int
    site_number: Callable[[Op], int]
    sums: Sequence[SummedArray]
    shape: Function  # gives the extents that `tid` ranges over; `extent` is still the launch's
    interior: Interior | None

    @property
    def axis(self) -> int:
        """The one that gangs run along."""
        return len(self.shape.body.yields) - 1

    @property
    def forms(self) -> list[Function]:
        return [self.kernel, self.interior.kernel] if self.interior else [self.kernel]


class Unit(ABC):
    """Nothing that a user named reaches its text."""

    worker: Operand  # how the code reaches the runtime; every function is handed it

    def __init__(self, specialised: Specialised, target: Target, width: int) -> None:
        self.specialised = specialised
        self.target = target
        self.width = width
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.symbols: dict[object, str] = {}

    @cached_property
    def has_waiting_threads(self) -> bool:
        return may_wait_for_a_thread(self.specialised.kernel)

    def once(self, symbol: str, define: Callable[[], str]) -> str:
        """The name of a support function, which is defined when it is first needed."""
        if symbol not in self.symbols:
            self.symbols[symbol] = symbol
            self.definitions.append(define())
        return f"@{symbol}"

    def text(self, attributes: str) -> str:
        return "\n".join(
            [
                f'target triple = "{self.target.triple}"\n',
                *self.definitions[::-1],
                *self.declarations.values(),
                f"attributes {ATTRIBUTES} = {{ nounwind {attributes} }}",
                '!0 = !{!"branch_weights", i32 1, i32 100000}',
                "!1 = !{i32 1}\n",
            ]
        )

    @abstractmethod
    def report(self, gang: "Gang", kind: int, site: int, lanes: Operand, table: Operand, count: int) -> None:
        """Report for each lane in the bits of `lanes`. Its value k is the word `table[k * width + lane]`."""

    @abstractmethod
    def should_stop(self, gang: "Gang") -> Operand: ...

    @abstractmethod
    def handle_table(self, gang: "Gang") -> Operand: ...

    @abstractmethod
    def by_sharing(self, gang: "Gang", emit: Callable[[bool], list[Operand]]) -> list[Operand]:
        """Emit an update. Its argument says that no other thread is running, so the update need not be atomic."""

    @abstractmethod
    def atomically(self, gang: "Gang", orders_memory: bool, emit: Callable[[str], Operand]) -> Operand:
        """Emit one atomic instruction, given the text of its ordering."""

    def with_neighbours(
        self, gang: "Gang", op: Op, pointer: Operand, values: list[Operand], apply: Callable[[list[Operand]], object]
    ) -> None:
        """Apply an atomic whose result is not used, perhaps once for several gangs that share its address."""
        apply(values)
