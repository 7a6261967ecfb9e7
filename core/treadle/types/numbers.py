"""The scalar types for annotations. Type checkers see Python's numbers, so that a literal fits each of them."""

from typing import TYPE_CHECKING

__all__ = [
    "bfloat16", "bool", "float16", "float32", "float64", "handle", "int8", "int16", "int32", "int64", "uint8", "uint16",
    "uint32", "uint64",
]  # fmt: skip

if TYPE_CHECKING:
    import builtins

    bool = builtins.bool
    int8 = int
    int16 = int
    int32 = int
    int64 = int
    uint8 = int
    uint16 = int
    uint32 = int
    uint64 = int
    handle = int
    float16 = float
    bfloat16 = float
    float32 = float
    float64 = float
else:
    from treadle.types.scalars import (
        bfloat16,
        bool,
        float16,
        float32,
        float64,
        handle,
        int8,
        int16,
        int32,
        int64,
        uint8,
        uint16,
        uint32,
        uint64,
    )  # fmt: skip
