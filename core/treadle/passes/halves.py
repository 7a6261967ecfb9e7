"""Spells out what hardware lacks for half floats, leaving at most casts between float16 and float32."""

from collections.abc import Sequence

from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Atomic, Function, Op, Value, const
from treadle.ir.rewrite import Callees, Rewriter, rewrite_with_callees
from treadle.ir.scalars import BF16, F32, F64, U16, U32, Type
from treadle.passes.prune import prune
from treadle.passes.writes import combine


def expand_halves(kernel: Function, converts_float16: bool) -> Function:
    if not any(value.type.is_half for op in kernel.reachable_ops() for value in (*op.args, *op.results)):
        return kernel
    return rewrite_with_callees(kernel, lambda each, callees: prune(_Expander(callees, converts_float16).rewrite(each)))


class _Bits:
    """Unsigned 32-bit arithmetic on the bits of floats."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __call__(self, name: str, *args: Value | int) -> Value:
        return self.builder.pure(name, *(const(U32, arg) if isinstance(arg, int) else arg for arg in args))

    def of(self, value: Value) -> Value:
        return self.builder.cast(self.builder.pure("bitcast", value, attr=U16 if value.type.is_half else U32), U32)

    def to(self, type_: Type, bits: Value) -> Value:
        return self.builder.pure("bitcast", self.builder.cast(bits, U16 if type_.is_half else U32), attr=type_)

    def rounded(self, bits: Value, dropped: int) -> Value:
        """`bits` without its `dropped` lowest, to the nearest, with ties to even."""
        odd = self("and", self("shr", bits, dropped), 1)
        return self("shr", self("add", self("add", bits, (1 << dropped - 1) - 1), odd), dropped)


class _Expander(Rewriter):
    def __init__(self, callees: Callees, converts_float16: bool) -> None:
        super().__init__(callees)
        self.converts_float16 = converts_float16
        self.bits = _Bits(self.builder)

    def copy_op(self, op: Op, args: list[Value]) -> Sequence[Value]:
        if op.name == "call":
            return super().copy_op(op, args)
        if op.name == "cast":
            return (self._cast(args[0], op.attr),)
        if op.name == "atomic" and op.results[0].type.is_half and op.attr.kind not in ("exch", "take", "cas"):
            return [self._atomic(op.attr.kind, args[0], *pair) for pair in zip(op.attr.offsets, args[1:], strict=True)]
        if op.name in ("require", "print"):
            args = [self._cast(arg, F32) if arg.type.is_half else arg for arg in args]
        return super().copy_op(op, args)

    def _cast(self, value: Value, target: Type) -> Value:
        if value.type.is_half:
            value = self._widen(value)
        if not target.is_half:
            return self.builder.cast(value, target)
        return self._narrow(value if value.type is F32 else self._round_to_odd(self.builder.cast(value, F64)), target)

    def _round_to_odd(self, value: Value) -> Value:
        """A float32 whose last bit says that more followed, so that rounding it again is right."""
        builder, bits = self.builder, self.bits
        near = builder.cast(value, F32)
        back = builder.cast(near, F64)
        overshot = builder.pure("lt", builder.pure("abs", value), builder.pure("abs", back))
        truncated = bits("sub", bits.of(near), builder.cast(overshot, U32))
        return bits.to(F32, bits("or", truncated, builder.cast(builder.pure("ne", back, value), U32)))

    def _widen(self, value: Value) -> Value:
        bits = self.bits
        if value.type is BF16:
            return bits.to(F32, bits("shl", bits.of(value), 16))
        if self.converts_float16:
            return self.builder.cast(value, F32)
        shifted = bits("shl", bits("and", bits.of(value), 0x7FFF), 13)
        scaled = bits.of(bits("mul", bits.to(F32, shifted), const(F32, 2.0**112)))
        magnitude = bits("select", bits("lt", shifted, 0x7C00 << 13), scaled, bits("or", shifted, 0x7F800000))
        return bits.to(F32, bits("or", magnitude, bits("shl", bits("and", bits.of(value), 0x8000), 16)))

    def _narrow(self, value: Value, target: Type) -> Value:
        bits = self.bits
        whole, is_nan = bits.of(value), bits("ne", value, value)
        if target is BF16:
            return bits.to(target, bits("select", is_nan, 0x7FC0, bits.rounded(whole, 16)))
        if self.converts_float16:
            return self.builder.cast(value, target)
        size = bits("abs", value)
        # Adding a half lines a subnormal result up with the lowest bits.
        tiny = bits("sub", bits.of(bits("add", size, const(F32, 0.5))), 0x3F000000)
        normal = bits.rounded(bits("sub", bits.of(size), 112 << 23), 13)
        finite = bits("select", bits("lt", size, const(F32, 2.0**-14)), tiny, normal)
        magnitude = bits(
            "select", bits("lt", size, const(F32, 65536.0)), finite, bits("select", is_nan, 0x7E00, 0x7C00)
        )
        return bits.to(target, bits("or", magnitude, bits("and", bits("shr", whole, 16), 0x8000)))

    def _atomic(self, kind: str, pointer: Value, offset: int, operand: Value) -> Value:
        builder, half = self.builder, operand.type
        (first,) = builder.emit("load", (pointer,), (half,), (offset,))
        with builder.region([half]) as body:
            (expected,) = body.params
            new = self._narrow(combine(builder, kind, self._widen(expected), [self._widen(operand)]), half)
            (seen,) = builder.emit("atomic", (pointer, expected, new), (half,), Atomic("cas", (offset,)))
            body.yields = [self.bits("ne", self.bits.of(seen), self.bits.of(expected)), seen]
        return builder.loop("while", TRUE, [first], body)[0]
