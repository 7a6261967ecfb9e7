"""A seeded generator of random kernels, as source text. Threads never race, so every result is well defined."""

from contextlib import contextmanager

from random_source import RandomSource

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPOSITES = {
    "vec3": ("float32", (3,)),
    "vec2i": ("int32", (2,)),
    "mat22d": ("float64", (2, 2)),
    "Long": ("float32", (19,)),
}
SLOTS = 4  # columns of each thread's row in the outputs
BINS = 7

PRELUDE = """
Long = wp.types.vector(19, wp.float32)

@wp.struct
class Pair:
    count: wp.int32
    point: wp.vec3
    small: wp.uint8

@wp.func(inline=None)
def swapped(first, second):
    return second, first
"""


def type_text(name):
    return name if name in ("Long", "Pair") else f"wp.{name}"


class Generator(RandomSource):
    """With `inexact`, it also calls built-ins whose bits NumPy cannot reproduce."""

    def __init__(self, seed, inexact=False):
        super().__init__(seed, PRELUDE)
        rng = self.random
        self.inexact = inexact
        self.rank = rng.choice([1, 1, 2])
        self.scalars = ["int32", "float32", "float64", *rng.sample([t for t in INTEGERS + FLOATS if t[-2:] != "32"], 2)]
        self.scalars = list(dict.fromkeys([*self.scalars, *rng.sample(["uint32", "int32"], 1)]))
        self.types = [*self.scalars, "bool", "Pair", *rng.sample(sorted(COMPOSITES), 2)]
        self.sum_index = rng.choice(["i", "order[i]"])  # One permutation, or two threads would share an element.
        self.functions = []
        for _ in range(rng.randint(0, 3)):
            self.function()
        self.kernel()
        self.source = "\n".join(self.lines) + "\n"

    @contextmanager
    def suite(self, header, is_loop=False):
        """Variables that a block defines are not used after it, where Python might not have assigned them."""
        self.emit(header)
        saved = dict(self.variables), list(self.counters), self.in_loop
        self.depth += 1
        self.in_loop |= is_loop
        yield
        self.depth -= 1
        self.variables, self.counters, self.in_loop = saved

    def begin(self, variables, result):
        self.variables, self.counters, self.depth, self.in_loop, self.result = variables, [], 1, False, result

    def function(self):
        name, result = self.fresh("f"), self.pick(*self.types)
        params = {self.fresh("p"): self.pick(*self.types) for _ in range(self.random.randint(1, 3))}
        self.lines.append(f"@wp.func(inline={self.pick(None, False, False)})")
        listed = "".join(f"{param}: {type_text(type_)}, " for param, type_ in params.items())
        self.lines.append(f"def {name}({listed}i: int, n: int, x_float32: wp.array(dtype=float)):")
        self.is_kernel = False
        self.begin(dict(params), result)
        self.block(3)
        self.emit(f"return {self.expression(result)}")
        self.functions.append((name, list(params.values()), result))

    def kernel(self):
        params = ["n: int", "columns: int", "order: wp.array(dtype=int)", "table: wp.array2d(dtype=float)"]
        params += ["bins: wp.array(dtype=int)", "totals: wp.array(dtype=int)", "sums: wp.array(dtype=float)"]
        for type_ in self.types:
            dtype = type_text(type_)
            params += [f"x_{type_}: wp.array(dtype={dtype})", f"y_{type_}: wp.array(dtype={dtype})"]
            params.append(f"z_{type_}: wp.array2d(dtype={dtype})")
        self.lines += ["@wp.kernel", f"def kernel({', '.join(params)}):"]
        self.is_kernel = True
        self.begin({}, None)
        if self.rank == 1:
            self.emit("i = wp.tid()")
        else:
            self.emit("row, column = wp.tid()")
            self.emit("i = row * columns + column")
        self.emit(f"scratch = wp.zeros(shape={BINS}, dtype=float)")
        if self.inexact:
            self.emit("state = wp.rand_init(7, i)")
        for type_ in self.random.sample(self.types, 4):
            self.define(type_)
        self.block(8)
        for slot, (name, type_) in enumerate(self.variables.items()):
            self.emit(f"z_{type_}[i, {slot % SLOTS}] = {name}")

    def define(self, type_):
        name = self.fresh("v")
        self.emit(f"{name} = {self.expression(type_)}")
        self.variables[name] = type_

    def block(self, most):
        for _ in range(self.random.randint(max(1, most // 2), most)):
            kinds = [self.assignment] * 3 + [lambda: self.define(self.pick(*self.types))]
            kinds += [self.store] * 2 * self.is_kernel
            kinds += [self.branch, self.branch, self.loop, self.loop, self.exit] * (self.depth < 4)
            self.pick(*kinds)()

    def assignment(self):
        if not self.variables:
            return self.define("float32")
        name, type_ = self.pick(*self.variables.items())
        twins = [other for other, same in self.variables.items() if same == type_ and other != name]
        if twins and self.chance(0.2):
            swap = self.pick(f"{twins[0]}, {name}", f"swapped({name}, second={twins[0]})")
            return self.emit(f"{name}, {twins[0]} = {swap}")
        if type_ in ("vec3", "Long") and self.chance(0.2):
            return self.emit(f"{name}[0:2] {self.pick('=', '+=')} {self.leaf(type_)}[{self.pick('-2:', '2::-2')}]")
        target, type_ = self.part(name, type_) if self.chance(0.6) else (name, type_)
        symbol = self.pick("=", "+=", "-=", "*=") if type_ in INTEGERS + FLOATS else "="
        return self.emit(f"{target} {symbol} {self.expression(type_)}")

    def part(self, text, type_):
        if type_ == "Pair":
            return self.pick((f"{text}.count", "int32"), self.part(f"{text}.point", "vec3"))
        if type_ in COMPOSITES:
            scalar, shape = COMPOSITES[type_]
            return f"{text}[{', '.join(self.small_index(size) for size in shape)}]", scalar
        return text, type_

    def small_index(self, size):
        if self.chance(0.5):
            return str(self.random.randrange(-size, size))
        return f"{self.pick('i', *self.counters, self.expression('int32', 1))} % {size}"  # which may be negative

    def store(self):
        type_ = self.pick(*self.types)
        element, part = self.part(f"y_{type_}[i]", type_)
        options = [
            f"y_{type_}[i] = {self.expression(type_)}",
            f"z_{type_}[i, {self.small_index(SLOTS)}] = {self.expression(type_)}",
            f"{element} {self.pick('=', '+=') if part in INTEGERS + FLOATS else '='} {self.expression(part)}",
            f"scratch[{self.small_index(BINS)}] {self.pick('=', '+=')} {self.expression('float32')}",
            f"sums[{self.sum_index}] += {self.expression('float32')}",
            f"wp.atomic_add(bins, {self.small_index(BINS)}, {self.expression('int32')})",
            f"wp.atomic_{self.pick('add', 'sub')}(totals, 0, {self.expression('int32')})",
            f"wp.atomic_{self.pick('max(totals, 1', 'xor(totals, 2')}, {self.expression('int32')})",
        ]
        self.emit(self.pick(*options))

    def branch(self):
        for header in ["if {}:", *["elif {}:"] * self.chance(0.2), *["else:"] * self.chance(0.5)]:
            with self.suite(header.format(self.expression("bool"))):
                self.block(2)

    def exit(self):
        leave = "return" if self.is_kernel else f"return {self.expression(self.result)}"
        rarely = "" if self.in_loop else f"i % {self.pick(3, 5, 11)} == 0 and "
        with self.suite(f"if {rarely}{self.expression('bool')}:"):
            self.emit(self.pick("break", "break", "continue", "continue", leave) if self.in_loop else leave)

    def loop(self):
        counter = self.fresh("k")
        bound = self.pick("2", "3", "n % 4", "i % 4", "i % 3 + 1", f"{self.expression('int32', 1)} % 4")
        if self.chance(0.35):
            self.emit(f"{counter} = {self.pick('0', 'int(0)')}")
            header = f"while {counter} < {bound}{self.pick('', ' and ' + self.expression('bool', 1))}:"
        else:
            span = self.pick(
                f"range({bound})", f"range(1, {bound} + 2, 2)", f"range({bound}, -1, -1)", "range(i, i + 2)"
            )
            header = f"for {counter} in {self.pick(span, span, f'reversed({span})')}:"
        with self.suite(header, is_loop=True):
            if header.startswith("while"):
                self.emit(f"{counter} += 1")
            self.counters.append(counter)
            self.block(3)
        if self.chance(0.15):
            with self.suite("else:"):
                self.block(1)

    def index(self):
        options = ["i", "i", "i", "0", "-1", "i - 1", "n - 1 - i", "(i + 3) % n", "wp.min(i + 1, n - 1)", "i // 2"]
        options += [f"({counter} + i) % n" for counter in self.counters] + [
            f"{counter} % n" for counter in self.counters
        ]
        return self.pick(*options, *["order[i]"] * self.is_kernel)

    def literal(self, type_):
        if type_ in FLOATS:
            return self.pick("0.0", "0.5", "1.0", "2.0", "3", "(-1.25)", "0.125", "100.0")
        return self.pick("0", "1", "2", "3", "7", "100", *["(-1)", "(-5)"] * (type_[0] == "i"))

    def leaf(self, type_):
        options = [name for name, same in self.variables.items() if same == type_] * 2
        if type_ in self.types and (self.is_kernel or type_ == "float32"):
            options.append(f"x_{type_}[{self.index()}]")
        if type_ == "int32":
            options += ["i", "n", *self.counters]
        if type_ == "float32" and self.is_kernel:
            options += [
                f"scratch[{self.plain_index(BINS)}]",
                self.pick("table[i, {}]", "table[i][{}]", "table[i, ::-1][{}]", "table[i:][0, {}]").format(
                    self.pick(0, 1, "wp.static(1 + 1)", "i % 3")
                ),
            ]
        if options and self.chance(0.9):
            return self.pick(*options)
        if type_ == "bool":
            return f"(i % {self.pick(2, 3, 9)} == 0)"
        if type_ == "Pair":
            return f"Pair({self.leaf('int32')}, {self.leaf('vec3')})"
        if type_ in COMPOSITES:
            return f"{type_text(type_)}({self.leaf(COMPOSITES[type_][0])})"
        return f"wp.{type_}({self.pick('i', self.literal(type_))})"

    def plain_index(self, size):
        return self.pick(str(self.random.randrange(size)), f"{self.pick('i', *self.counters)} % {size}")

    def expression(self, type_, depth=2):
        if depth <= 0 or self.chance(0.15):
            return self.leaf(type_)

        def sub(of=type_):
            return self.expression(of, depth - 1)

        callable_ = [function for function in self.functions if function[2] == type_]
        if callable_ and self.chance(0.25):
            name, params, _ = self.pick(*callable_)
            return f"{name}({''.join(f'{sub(param)}, ' for param in params)}i, n, x_float32)"
        if self.chance(0.1):
            return self.pick("({1} if {0} else {2})", "wp.where({}, {}, {})").format(sub("bool"), sub(), sub())
        if self.inexact and (forms := INEXACT.get(type_)) and self.chance(0.4):
            form = self.pick(*(form for form in forms if self.is_kernel or "state" not in form))
            return form.format(*(sub(of) for of in ("float32", "float32", "vec3", "vec3", "float64", "mat22d")))
        if type_ == "bool":
            compared = self.pick(*self.scalars)
            comparison = f"({sub(compared)} {self.pick('<', '<=', '==', '!=', '>', '>=')} {sub(compared)})"
            return self.pick(comparison, comparison, f"({sub()} {self.pick('and', 'or')} {sub()})", f"(not {sub()})")
        if type_ == "Pair":
            return f"Pair({sub('int32')}, {sub('vec3')}, {sub('uint8')})"
        if type_ in COMPOSITES:
            scalar, shape = COMPOSITES[type_]
            options = [f"({sub()} {self.pick('+', '-')} {sub()})", f"({sub()} * {sub(scalar)})", f"(-{sub()})"]
            if shape in ((2,), (3,)):
                options.append(f"{type_text(type_)}({', '.join(sub(scalar) for _ in range(shape[0]))})")
            return self.pick(*options)
        return self.number(type_, sub)

    def number(self, type_, sub):
        kind = self.random.randrange(8)
        if kind == 0:
            return f"wp.{type_}({sub(self.pick(*self.scalars, 'bool'))})"
        if kind == 1:
            for name, whole in self.random.sample(sorted(self.variables.items()), len(self.variables)):
                if whole not in self.scalars and whole != "bool" and COMPOSITES.get(whole, ("int32",))[0] == type_:
                    text, part = self.part(name, whole)
                    if part == type_:
                        return text
        if kind == 2:
            return f"wp.{self.pick('min', 'max')}({sub()}, {sub()})" if type_ in INTEGERS else f"wp.floor({sub()})"
        if kind == 3 and type_ in INTEGERS:
            divisor = self.pick("3", "7", f"({sub()} | 1)")
            return self.pick(
                f"({sub()} {self.pick('/', '//', '%')} {divisor})", f"({sub()} {self.pick('<<', '>>')} ({sub()} & 7))"
            )
        if kind == 3:
            return self.pick(f"wp.sqrt({sub()})", f"({sub()} / {sub()})", f"(-{sub()})")
        symbol = self.pick("+", "-", "*", *["&", "|", "^"] * (type_ in INTEGERS))
        return f"({sub()} {symbol} {self.pick(sub(), sub(), self.literal(type_))})"


# The placeholders are two float32, two vec3, a float64 and a mat22d.
INEXACT = {
    "float32": [
        *(f"wp.{name}({{0}})" for name in ("sin", "cos", "tan", "exp", "log", "tanh", "acos", "cbrt", "erf", "round")),
        *("({0} % {1})", "({0} ** {1})", "wp.atan2({0}, {1})", "wp.clamp({0}, -1.0, {1})", "wp.lerp({0}, {1}, 0.25)"),
        *("wp.length({2})", "wp.dot({2}, {3})", "wp.randf(state)", "wp.randn(state)", "wp.noise(state, wp.sin({0}))"),
    ],
    "float64": ["wp.sin({4})", "wp.exp({4})", "wp.log({4})", "wp.determinant({5})", "wp.trace({5} * {5})"],
    "vec3": [
        *("wp.normalize({2})", "wp.cross({2}, {3})", "wp.sample_unit_sphere(state)", "(wp.outer({2}, {3}) * {2})"),
        *("wp.quat_rotate(wp.quat_from_axis_angle({2}, {0}), {3})", "wp.svd3(wp.outer({2}, {3}))[1]"),
    ],
    "mat22d": ["wp.inverse({5})", "wp.transpose({5})"],
}
