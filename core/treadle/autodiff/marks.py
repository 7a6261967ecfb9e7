"""The ops that exist only inside autodiff. A *shadow* is the memory that holds an array's gradient or tangent.

| Op | Arguments | Attribute | Meaning |
|---|---|---|---|
| attach | value, source | | The first's value with the second's derivative |
| shadow_load | shadow | byte offsets | Zeros, with the derivative of the elements |
| shadow_store | shadow, values | byte offsets | The elements get the derivative of the values |
| shadow_add | shadow, values | byte offsets | They gain it |
| contest | pointer, shadow, values | `Atomic` | An atomic `min` or `max`, whose winner gives the derivative |
| opaque | scalars | `Opaque` | Zeros, whose derivative is given by a function, or refused |
| cut | scalars | reason | Their derivatives end here, which the user should hear of |
| recall | those of another op | `Recall` | That op, if its results turn out to be needed |

Ordinary memory ops and calls carry no derivative.
"""

from dataclasses import dataclass

from treadle.errors import GradientError
from treadle.ir.nodes import Function, Location, Op, located

SHADOW_WRITES = frozenset({"shadow_store", "shadow_add"})
SHADOW_ACCESSES = SHADOW_WRITES | {"shadow_load"}


@dataclass(frozen=True)
class Opaque:
    sources: tuple[int, ...]  # positions of the shadows that derivatives may come from
    sinks: tuple[int, ...]  # and of those that they may go to
    gradient: Function | None = None  # takes the op's arguments, then the cotangents of its results
    refusal: str = ""
    left_alone: tuple[int, ...] = ()  # the sinks that `gradient` reads and does not clear
    stores_unseen: bool = False  # in native code, so that nothing else clears them either


@dataclass(frozen=True)
class Recall:
    origin: Op
    is_recording: bool  # It runs in the sweep that replays stores, and not in the pure one.
    is_effect: bool = False


def refusal(message: str, location: Location | None) -> GradientError:
    return GradientError(located(message, location))
