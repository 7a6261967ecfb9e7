"""The types of IR values, and how a Python number becomes one."""

import math
import struct
from dataclasses import dataclass

Number = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    name: str
    size: int
    is_int: bool = False
    is_signed: bool = False
    precision: int = 0  # significant bits of a float
    max_exponent: int = 0

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.precision > 0

    @property
    def is_half(self) -> bool:
        return self.is_float and self.size == 2

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def lowest(self) -> int:
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> int:
        return (1 << self.bits - self.is_signed) - 1

    def convert(self, number: Number) -> Number:
        """`number` cast to this type. Integers wrap and floats round.

        A float is truncated and saturates an integer of at least 32 bits, which is signed if the float is negative.
        That integer then wraps, as C's casts do on x86, so that hashing `uint32(floor(x))` works below zero.
        """
        if self is BOOL:
            return bool(number)
        if self.is_float:
            return self._round(number)
        if isinstance(number, float):
            signed = SIGNED[max(self.size, 4)]
            highest = signed.highest if self.size < 4 else self.highest
            number = 0 if math.isnan(number) else int(min(max(number, signed.lowest), highest))
        return (number - self.lowest) % (1 << self.bits) + self.lowest

    def _round(self, number: Number) -> float:
        if isinstance(number, float) and (self is F64 or number == 0 or not math.isfinite(number)):
            return number
        if isinstance(number, float):
            quantum = 2.0 ** (max(math.frexp(number)[1], 2 - self.max_exponent) - self.precision)
            magnitude = round(abs(number) / quantum) * quantum
        else:  # Going through float() would round twice.
            step = 1 << max(number.bit_length() - self.precision, 0)
            whole, rest = divmod(abs(number), step)
            magnitude = (whole + (2 * rest + (whole & 1) > step)) * step
        rounded = math.inf if magnitude >= 2 << self.max_exponent else float(magnitude)
        return -rounded if number < 0 else rounded

    def to_bytes(self, number: Number) -> bytes:
        """The memory of `number`, which must be a value of this type."""
        if self is BF16:
            return struct.pack("<f", number)[2:]
        return struct.pack(_FORMATS[self], number)

    def from_bytes(self, data: bytes | bytearray, offset: int = 0) -> Number:
        if self is BF16:
            return struct.unpack("<f", b"\0\0" + data[offset : offset + 2])[0]
        return struct.unpack_from(_FORMATS[self], data, offset)[0]


BOOL = Type("bool", 1)
I8, I16, I32, I64 = (Type(f"i{8 * size}", size, is_int=True, is_signed=True) for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (Type(f"u{8 * size}", size, is_int=True) for size in (1, 2, 4, 8))
F16 = Type("f16", 2, precision=11, max_exponent=15)
BF16 = Type("bf16", 2, precision=8, max_exponent=127)
F32 = Type("f32", 4, precision=24, max_exponent=127)
F64 = Type("f64", 8, precision=53, max_exponent=1023)
PTR = Type("ptr", 8)

SIGNED = {1: I8, 2: I16, 4: I32, 8: I64}
UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}

_FORMATS = {
    scalar: "<" + code
    for scalar, code in zip(
        (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64, PTR), "?bhiqBHIQefdQ", strict=True
    )
}
