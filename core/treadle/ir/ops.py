"""The primitives. Everything else is written in the kernel language.

Pure ops have one result and never trap, so they can be repeated, moved and run in inactive lanes.
Half floats take part only in `cast`, `bitcast`, `select` and memory ops.
An atomic orders other memory accesses only if its result is used or it is a swap, as in a lock.
A built-in such as `sin` is a `call` to a function of that name until inlining, so a pass can give it a rule of its own.

| Op | Arguments | Attribute | Meaning |
|---|---|---|---|
| add sub mul neg | numbers | | Integers wrap |
| div rem | numbers (`rem`: integers) | | Truncating; an integer 0 divides like 1, and the lowest over -1 wraps |
| and or xor not | integers or bools | | |
| shl shr | integers | | The count is taken modulo the width |
| popcount clz | integer | | `clz(0)` is the width |
| abs sqrt floor ceil trunc rint copysign fma | floats | | Exactly rounded |
| eq ne lt le | scalars | | NaN is unequal to everything |
| select | condition, then, else | | |
| cast bitcast | scalar | result type | See `Type.convert` |
| offset | pointer, index, stride | | pointer + index * stride |
| tid extent | | axis | The thread's index and the launch's size, as i64 |
| handles | | | The device's handle table, whose layout is in `handle_table.py` |
| ordered | integer | | Itself; a hint that it gives neighbouring threads items that are close in space |
| overlapping | integer | | Itself; a hint that threads close in space count through much the same values |
| least | unsigned integer | | Its minimum over the gang's active lanes. No result may depend on who shares a gang |
| renumber | thread | | The number by which faults name this thread from here on. Only `passes/cell_order.py` makes it |
| threads | | | Marks the end of a kernel's ops that need run only once for any number of threads |
| local | | bytes | Uninitialised memory of this thread's own, or `Zeroed` |
| heap | bytes | `Site` | The thread's one block that can grow, now at least this large. It may have moved. |
| load | pointer | byte offsets | One result for each offset |
| store | pointer, values | byte offsets | |
| stream | pointer, values | byte offsets | A store that may bypass the cache |
| atomic | pointer, values | `Atomic` | Gives the old values; `cas` takes (expected, new) |
| accumulate | pointer, values | `Atomic` | An atomic with no result, which may wait for the end of the launch |
| index | index, size | `Site` | Faults unless -size <= index < size; wraps it, in the type of size |
| require | condition, reported values | `Site` | Faults unless the condition holds |
| print | reported values | `Site` | |
| extern | scalars | `Extern` | |
| call | scalars | `Function` | |
| if | condition | | Two regions yield its results |
| while | go, initial values | | Its region maps values to (go, values) |
| for | count, initial values | None, `SWEEP` or `BRIEF` | Its region maps (trip number, values) to (go, values) |
"""

from treadle.ir.nodes import Op, Value

ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg"})
BITWISE = frozenset({"and", "or", "xor", "not"})
INTEGER = frozenset({"rem", "shl", "shr", "popcount", "clz"})
FLOAT = frozenset({"abs", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma"})
COMPARISONS = frozenset({"eq", "ne", "lt", "le"})
CASTS = frozenset({"cast", "bitcast"})
HINTS = frozenset({"ordered", "overlapping"})
PURE = ARITHMETIC | BITWISE | INTEGER | FLOAT | COMPARISONS | CASTS | {"select", "offset", "tid", "extent", "handles"}
PURE |= HINTS

REDUCTIONS = frozenset({"add", "min", "max", "and", "or", "xor"})  # kinds of atomic whose order does not matter
WRITES = frozenset({"store", "stream", "atomic", "accumulate"})
CHECKS = frozenset({"index", "require"})
LOOPS = frozenset({"for", "while"})
# Kept even when nothing uses their results.
EFFECTS = WRITES | CHECKS | {"print", "extern", "renumber"}
ALL = PURE | EFFECTS | LOOPS | {"least", "threads", "local", "heap", "load", "call", "if"}
# A hint on a short `for`: no trip touches memory that another writes, and each carried value only folds in one
# term for each trip. Code for one thread may then run the trips side by side in SIMD lanes.
SWEEP = "sweep"
# A hint on an innermost `for`: it has at most `BRIEF_TRIPS` trips, so it need not ask at each whether to stop.
BRIEF, BRIEF_TRIPS = "brief", 256


def carried_params(loop: Op) -> list[Value]:
    """The parameters of a loop's region that match `loop.args[1:]`, its yields after `go`, and its results."""
    return loop.regions[0].params[loop.name == "for" :]
