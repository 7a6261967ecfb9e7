import numpy as np
import pytest

import treadle as wp
from treadle.ir import evaluate
from treadle.ir.builder import Builder
from treadle.ir.nodes import TRUE, Function, Site, const
from treadle.ir.printer import format_function
from treadle.ir.scalars import BOOL, F32, I32
from treadle.ir.verifier import MalformedIR, verify
from treadle.passes.prune import prune
from treadle.stdlib.toolkit import primitive

INTEGER_OPS = ["add", "sub", "mul", "div", "rem", "and", "or", "xor", "shl", "shr", "neg", "not", "popcount", "clz"]
FLOAT_OPS = ["add", "sub", "mul", "div", "copysign", "neg", "abs", "sqrt", "floor", "ceil", "trunc", "rint"]
UNARY = {"neg", "not", "popcount", "clz", "abs", "sqrt", "floor", "ceil", "trunc", "rint"}


@pytest.mark.parametrize(
    "dtype", [wp.int8, wp.uint16, wp.int32, wp.uint32, wp.int64, wp.uint64, wp.float32, wp.float64]
)
def test_folding_gives_what_the_processor_gives(dtype):
    type_ = dtype._ir_
    names = FLOAT_OPS if type_.is_float else INTEGER_OPS
    targets = (wp.int8, wp.int32, wp.uint32, wp.int64, wp.uint64, wp.float32, wp.float64)

    @wp.kernel
    def apply(x: wp.array(dtype=dtype), out: wp.array3d(dtype=dtype), casts: wp.array2d(dtype=wp.float64)):
        i, j = wp.tid()
        for k in range(wp.static(len(names))):
            if wp.static(names[k] in UNARY):
                out[k, i, j] = primitive(wp.static(names[k]), x[j])
            else:
                out[k, i, j] = primitive(wp.static(names[k]), x[j], x[i])
        if i == 0:
            for k in range(wp.static(len(targets))):
                casts[k, j] = wp.float64(wp.static(targets[k])(x[j]))

    if type_.is_float:
        numbers = [0.0, -0.0, 0.1, -0.5, 2.5, -3.5, 1e-42, 3e9, -3e9, 2.0**63, 3e38, np.inf, -np.inf, np.nan]
    else:
        numbers = [0, 1, -1, 7, -7, 33, 100, 2**24 + 1, type_.lowest, type_.highest, type_.highest - 1]
    numbers = [type_.convert(number) for number in numbers]
    x = np.array(numbers, dtype._numpy_)
    out, casts = np.zeros((len(names), len(x), len(x)), x.dtype), np.zeros((len(targets), len(x)))
    wp.launch(apply, out.shape[1:], [x, out, casts])
    for name, actual in zip(names, out, strict=True):
        folded = [
            [evaluate.evaluate(name, [a] if name in UNARY else [a, b], type_, type_) for a in numbers] for b in numbers
        ]
        assert repr(actual.tolist()) == repr(folded), name
    assert repr(casts.tolist()) == repr([[float(target._ir_.convert(a)) for a in numbers] for target in targets])


def test_pure_ops_are_shared_only_where_they_dominate():
    builder = Builder()
    x = builder.param(F32)
    outer = builder.pure("mul", x, x)
    with builder.region():
        assert builder.pure("mul", x, x) is outer
        inner = builder.pure("sqrt", x)
    assert builder.pure("sqrt", x) is not inner


def test_float_identities_keep_signed_zeros_and_nans():
    builder = Builder()
    x, zero = builder.param(F32), const(F32, 0.0)
    assert all(builder.pure(name, x, y).op for name, y in (("add", zero), ("mul", zero), ("sub", x)))
    assert builder.pure("add", x, zero) is not x
    assert const(F32, -0.0) is not zero


def test_pruning_drops_dead_carried_values_and_keeps_checks():
    builder = Builder()
    n = builder.param(I32)
    with builder.region([I32, I32, I32]) as body:
        k, wanted, unwanted = body.params
        builder.index(k, n, Site("bad"))
        body.yields = [TRUE, builder.pure("add", wanted, k), builder.pure("mul", unwanted, k)]
    builder.current.yields = [builder.loop("for", n, [n, n], body)[0]]
    function = prune(Function("f", builder.current))
    verify(function)
    assert format_function(function).splitlines() == [
        "func f.0(%0: i32):",
        "  %1: i32 = for %0, %0",
        "    do(%2: i32, %3: i32):",
        "      %4: i32 = index['bad'] %2, %0",
        "      %5: i32 = add %3, %2",
        "      yield bool(True), %5",
        "  yield %1",
    ]


def test_the_verifier_refuses_mixed_types():
    builder = Builder()
    builder.emit("add", (builder.param(F32), builder.param(I32)), (F32,))
    with pytest.raises(MalformedIR, match="`add` cannot map"):
        verify(Function("f", builder.current))


def test_the_verifier_refuses_a_value_outside_its_region():
    builder = Builder()
    condition, x = builder.param(BOOL), builder.param(F32)
    with builder.region() as then:
        hidden = builder.pure("neg", x)
    with builder.region() as otherwise:
        pass
    builder.branch(condition, then, otherwise)
    builder.current.yields = [hidden]
    with pytest.raises(MalformedIR, match="not defined there"):
        verify(Function("f", builder.current))
