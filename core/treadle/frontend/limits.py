"""Sizes past which compiling is refused, because it would take minutes or overflow a stack."""

MAX_NESTING = 500  # branches, loops and early exits inside one another
MAX_CALL_DEPTH = 64
MAX_OPS = 50_000  # scalar operations in one function after unrolling, and in one kernel after inlining
MAX_STATEMENTS = 100_000  # in one function after unrolling
MAX_STATIC_TRIPS = 4096  # of a loop that must be unrolled
MAX_NESTED_TRIPS = 512  # of loops unrolled inside one another; past this some stay loops
MAX_SELECT_CHAIN = 16  # components of a variable that a run-time index picks from without memory
MAX_LOCAL_BYTES = 256 * 1024  # of local arrays, for each thread
