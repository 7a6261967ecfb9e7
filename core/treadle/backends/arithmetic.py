"""Pure ops, on scalars or vectors alike. None of them can trap or give poison."""

import math

from treadle.backends.text import Body, Operand, constant, scalar_type
from treadle.ir.nodes import Op
from treadle.ir.scalars import BOOL, F16, F32, F64, PTR, SIGNED, Type

_ON_INTEGERS = {"add", "sub", "mul", "and", "or", "xor"}
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTRINSICS = {"abs": "fabs", "rint": "rint", "popcount": "ctpop"} | {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "copysign", "fma")
}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def emit_pure(body: Body, op: Op, args: list[Operand]) -> Operand:
    name, type_, a = op.name, op.args[0].type, args[0]
    if name in _FLOAT_PREDICATES:
        sign = "" if name in ("eq", "ne") else "s" if type_.is_signed else "u"
        return body.compare(_FLOAT_PREDICATES[name] if type_.is_float else sign + name, *args)
    if name in _INTRINSICS:
        return body.intrinsic(_INTRINSICS[name], *args)
    if type_.is_float and name in _ON_FLOATS:
        return body.binary(_ON_FLOATS[name], *args)
    if name in _ON_INTEGERS:
        return body.binary(name, *args)
    match name:
        case "select":
            return body.select(*args)
        case "neg":
            return body.value(a.element, a.count, f"fneg {a}") if type_.is_float else body.binary("sub", a.filled(0), a)
        case "not":
            return body.invert(a)
        case "clz":
            return body.intrinsic("ctlz", a, constant(BOOL, False))
        case "shl" | "shr":
            count = body.binary("and", args[1], a.filled(type_.bits - 1))
            return body.binary("shl" if name == "shl" else "ashr" if type_.is_signed else "lshr", a, count)
        case "div" | "rem":
            return _divide(body, name, type_, a, args[1], op.args[1].const is not None)
        case "bitcast":
            conversion = "ptrtoint" if type_ is PTR else "inttoptr" if op.attr is PTR else "bitcast"
            return body.convert(conversion, a, scalar_type(op.attr))
    return cast(body, a, type_, op.attr)


def _divide(body: Body, name: str, type_: Type, a: Operand, b: Operand, is_constant: bool) -> Operand:
    traps = body.compare("eq", b, b.filled(0))
    if type_.is_signed:
        overflows = body.binary(
            "and", body.compare("eq", a, a.filled(type_.lowest)), body.compare("eq", b, b.filled(-1))
        )
        traps = body.binary("or", traps, overflows)
    b = body.select(traps, b.filled(1), b)
    sign = "s" if type_.is_signed else "u"
    if is_constant or not a.count or type_.size == 8:
        return body.binary(sign + name, a, b)
    # Vector units cannot divide integers, but a float with room to spare does it exactly. The reciprocal can leave a
    # loop, and is a little too large so that rounding never brings a whole quotient below its value.
    wide = F64 if type_.size == 4 else F32
    dividend, divisor = (body.convert(sign + "itofp", each, scalar_type(wide)) for each in (a, b))
    reciprocal = body.binary("fdiv", constant(wide, 1 + 2.0 ** (3 - wide.precision), a.count), divisor)
    ratio = body.binary("fmul", dividend, reciprocal)
    quotient = body.convert(f"fpto{sign}i", ratio, a.element)
    return quotient if name == "div" else body.binary("sub", a, body.binary("mul", quotient, b))


def cast(body: Body, value: Operand, source: Type, target: Type) -> Operand:
    element = scalar_type(target)
    if source is F16:
        return body.convert("fpext", body.convert("bitcast", value, "half"), element)
    if target is F16:
        return body.convert("bitcast", body.convert("fptrunc", value, "half"), element)
    if target is BOOL:
        return body.compare("une" if source.is_float else "ne", value, value.named("zeroinitializer"))
    if source.is_float and target.is_float:
        return body.convert("fpext" if target.size > source.size else "fptrunc", value, element)
    if source.is_float:
        signed = SIGNED[max(target.size, 4)]
        result = body.convert("trunc", _saturate(body, value, source, signed), element)
        if target.is_signed or target.size < 4:
            return result
        is_negative = body.compare("olt", value, value.named("zeroinitializer"))
        return body.select(is_negative, result, _saturate(body, value, source, target))
    if target.is_float:
        return body.convert("sitofp" if source.is_signed else "uitofp", value, element)
    if target.size < source.size:
        return body.convert("trunc", value, element)
    return body.convert("sext" if source.is_signed else "zext", value, element)


def _saturate(body: Body, value: Operand, source: Type, target: Type) -> Operand:
    """LLVM's own saturating conversion runs one lane at a time."""
    low, limit = (
        constant(source, float(bound), value.count)
        for bound in (target.lowest, math.ldexp(1, target.bits - target.is_signed))
    )
    above = body.compare("ogt", value, low)
    result = body.convert(
        "fptosi" if target.is_signed else "fptoui", body.select(above, value, low), scalar_type(target)
    )
    result = body.select(body.compare("oge", value, limit), constant(target, target.highest, value.count), result)
    return body.select(body.compare("uno", value, value), result.filled(0), result) if target.is_signed else result
