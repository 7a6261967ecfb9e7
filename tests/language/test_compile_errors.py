import pytest
from language_checks import defined, output_of, refusal

import treadle as wp


def test_an_error_shows_file_line_and_text_for_each_call():
    @wp.func
    def inner(v: wp.vec3):
        return wp.dot(v, 1.0)

    @wp.kernel
    def outer(out: wp.array[float]):
        out[0] = 1.0
        out[1] = inner(wp.vec3())

    with pytest.raises(wp.CompileError) as caught:
        output_of(outer, 2)
    problem, *trace = str(caught.value).splitlines()
    assert problem.startswith("dot(): `b` must be vector(")
    assert problem.endswith("not the float 1.0")
    assert trace == [
        f"  in function `inner`, at {__file__}:{inner.func.__code__.co_firstlineno + 2}",
        "      return wp.dot(v, 1.0)",
        f"  called from kernel `outer`, at {__file__}:{outer.func.__code__.co_firstlineno + 3}",
        "      out[1] = inner(wp.vec3())",
    ]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("try:\n    pass\nfinally:\n    pass", "`try`"),
        ("with x:\n    pass", "`with`"),
        ("raise ValueError", "`raise`"),
        ("import math", "`import`"),
        ("from math import pi", "`import`"),
        ("global other", "`global`"),
        ("del x", "`del`"),
        ("def nested():\n    pass", "a nested function"),
        ("class Nested:\n    pass", "a nested `class`"),
        ("match n[0]:\n    case 0:\n        pass", "`match`"),
        ("y = lambda: 1", "`lambda`"),
        ("yield 1", "`yield`"),
        ("y = {1: 2}", "a dict"),
        ("y = {1}", "a set"),
        ("y = [k for k in range(3)]", "a list comprehension"),
        ("y = wp.vec3(k for k in range(3))", "a generator expression"),
        ("print(f'{x}')", "an f-string"),
        ("if (y := 1):\n    pass", "an assignment expression"),
        ("a, *b = 1, 2", "a starred name"),
        ("y = 1j", "complex constants"),
        ("wp.sin(**x)", "`**` arguments"),
    ],
)
def test_unsupported_python_is_refused_by_name(body, name):
    problem, _, text = refusal(body).splitlines()
    assert problem.startswith(name)
    assert "not supported in kernels" in problem
    assert text.strip() == body.splitlines()[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("speed = 1.0\ny = sped", "`sped` is not defined; did you mean `speed`?"),
        ("y = z\nz = 1", "`z` is used before it is assigned"),
        ("y = wp.lenght(x)", "`wp` has no attribute `lenght`; did you mean `length`?"),
        ("y = plain(1)", "`plain` is plain Python, so a kernel cannot call it; write it as a @func"),
        ("y = np.sinc(x[0])", "`sinc` is plain Python"),
        ("y = str(1)", "the Python class `str` cannot be called"),
        ("y = x[0](1)", "float32 cannot be called"),
        ("body(x, n, out)", "`body` is a kernel, so it cannot be called"),
        ("y = index()", "tid() works only in the body of a kernel"),
        ("a, b, c, d, e = wp.tid()", "at most 4 indices"),
        ("return 1", "a kernel cannot return a value"),
        ("y = nothing()", "nothing() returns nothing"),
        ("y = mixed(n[0])", "`mixed` returns"),
        ("y = wrong()", "the result must be float32, not vec2f"),
        ("if n[0] > 0:\n    y = x[0]\nelse:\n    y = n[0]\nz = y", "`y` is float32 on one path and int32 on another"),
        ("y = x[0] if n[0] else n[0]", "float32 on one path and int32 on another"),
        ("y = (1, 2)\nwhile n[0] > 0:\n    y = (1, 2, 3)", "it must keep its type"),
        ("if wp.vec2():\n    pass", "a condition must be a scalar, not vec2f"),
        ("y = wp.vec2() < wp.vec2()", "`<` cannot compare vec2f and vec2f"),
        ("y = ~x[0]", "`~` cannot be applied to float32"),
        ("y = float(wp.vec2())", "float32() takes a scalar, not vec2f"),
        ("y = wp.cast(x[0], wp.int64)", "numbers of one size"),
        ("y = wp.where(n[0], x[0], n[0])", "two values of one type"),
        ("for k in range(x[0]):\n    pass", "range() needs integers"),
        ("y: int = x[0]", "`y` must be int32, not float32"),
        ("UP[0] = 1.0", "only a variable or an array element can be assigned to"),
        ("y = (1, 2)\ny[0] = 3", "`y[0]` cannot be assigned to"),
        ("y = x.shape[0, 0]", "cannot be indexed like this"),
        ("y = wp.identity(2, wp.Float)", "`dtype` must be a concrete type"),
        ("y = (1, 2)[2]", "the int 2 is not an index"),
        ("y = wp.tile_load(x, shape=4)", "`tile_load` is not available: Treadle does not support tiles"),
        ("y = x * 2.0", "index the array to get one element"),
        ("out = x[0]", "write to its elements, as in `out[i] = ...`"),
        ("y = x[wp.tid]", "not the function `tid`; call it, as in `tid()`"),
        ("y = x[x[0]]", "not float32; convert it with int(...)"),
        ("y = x[0, 1]", "the annotation gives the rank"),
        ("y = wp.sqrt(n[0])", "not int32; convert it with float32(...)"),
        ("y = wp.floor(UP)", "call it on each component"),
        ("y = wp.length((1.0, 2.0))", "a tuple is not a vector"),
        ("y = wp.max(1.0, 2.0, x[0])", "it takes (a, b)"),
        ("y = UP + 1.0", "write vec3f(...) around it"),
        ("y = x[0] ^ 2", "for a power, use `**`"),
        ("y = wp.mat22().T", "use the function transpose("),
        ("y = np.array([1.0, 2.0])", "use a vector"),
        ("for k, v in enumerate(UP):\n    pass", "loop over range(len(...))"),
        ("print('a' if n[0] else 'b')", "use each in its own branch"),
        ("a, *b = 1, 2, 3", "give each value a name"),
        ("y = wp.ones(3)", "call it before the launch"),
        ("index = wp.sin\nif n[0]:\n    index = wp.cos\ny = index(1.0)", "use each in its own branch"),
        ("s = 0\nfor k in range(n[3]):\n    s += x[k]", "write `0.0` for a float"),
        ("y = x[0] > 0.0 & x[1] > 0.0", "use `and` and `or`"),
        ("print('%f' % x[0])", "or printf()"),
        ("y = [0.0] * 3", "use a vector, or a local array"),
        ("y = []\ny.append(1)", "use a vector, or a local array"),
        ("for k in range(x.shape):\n    pass", "write a.shape[0]"),
        ("for k in n[0]:\n    pass", "use range()"),
        ("y = UP.x()", "leave out the parentheses"),
        ("wp.atomic_add(x[0], 1.0)", "write atomic_add(a, i, value)"),
        ("y = tile_sum(x)", "does not support tiles"),
        ("y = wp.texture_sample(x)", "does not support textures"),
    ],
)
def test_mistakes_say_what_was_expected(body, message):
    before = """
        import numpy as np
        UP = wp.vec3(0.0, 1.0, 0.0)
        def plain(v): return v
        @wp.func
        def index(): return wp.tid()
        @wp.func
        def nothing(): pass
        @wp.func
        def wrong() -> float: return wp.vec2()
        @wp.func
        def mixed(k: int):
            if k > 0:
                return wp.vec2()
            return k
    """
    refused = refusal(body, before)
    assert message in refused
    assert "kernel `body`, at <cell" in refused


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("@wp.kernel\ndef k(a): pass", TypeError, "parameter `a` of kernel `k` needs a type annotation"),
        ("@wp.kernel\ndef k(a: list): pass", TypeError, "parameter `a` of `k`: list is not a type that kernels"),
        ("@wp.kernel\ndef k(a: list[float]): pass", TypeError, r"as in array\[float\]"),
        ("class C:\n    x: int\n@wp.kernel\ndef k(a: C): pass", TypeError, "needs @struct"),
        ("@wp.kernel\ndef k(a: str): pass", TypeError, "define the kernel inside a function"),
        ("@wp.kernel\ndef k(a: wp.array(float)): pass", TypeError, r"array\(dtype=float\)"),
        ("@wp.kernel\ndef k(a: wp.array): pass", TypeError, r"array\[float\]"),
        ("@wp.kernel\ndef k(a: wp.ref[int]): pass", TypeError, r"cannot be ref\[int32\]"),
        ("@wp.kernel\ndef k(a: wp.fixedarray(int, 2)): pass", TypeError, "cannot be fixedarray"),
        ("@wp.kernel\ndef k(*a: int): pass", TypeError, "are not supported"),
        ("@wp.kernel\ndef k() -> int: pass", TypeError, "cannot return a value"),
        ("@wp.kernel\ndef k(): pass\nk()", TypeError, r"use launch\(k"),
        ("@wp.kernel\nasync def k(): pass\nwp.launch(k, 1)", wp.CompileError, "must be a plain `def`"),
        ("wp.func(lambda: 1)", wp.CompileError, "a lambda cannot be compiled"),
        ("wp.func(print)", TypeError, "a function made by `def`"),
        ("wp.kernel(3)", TypeError, "made from a function"),
        ("wp.tile(dtype=float)", AttributeError, "does not support tiles"),
        ("wp.launch_tiled", AttributeError, "does not support tiles"),
        ("wp.Texture2D", AttributeError, "does not support textures"),
        ("wp.optim", AttributeError, "use the optimisers of torch"),
        ("wp.zeros(3, 4)", TypeError, "a shape of several axes is a tuple"),
    ],
)
def test_mistakes_outside_a_body(source, error, message):
    with pytest.raises(error, match=message):
        defined(source)


def test_recursion_is_refused_by_name():
    before = """
        @wp.func
        def even(k: int):
            return True if k == 0 else odd(k - 1)

        @wp.func
        def odd(k: int):
            return False if k == 0 else even(k - 1)
    """
    assert "recursion is not supported: `even` calls `odd` calls `even`" in refusal("y = even(n[0])", before)
