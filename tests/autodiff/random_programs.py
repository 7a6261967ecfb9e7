"""A seeded generator of differentiable programs: source text, and steps that run its kernels on shared buffers.

Threads never race. They read `src`, `other`, `points`, `shared` and `fixed` anywhere, read and write their own part of
`own`, `twin`, `rows`, `vecs` and `cells`, and only add to `bins`. Whoever runs the source supplies `wp` and the types.
"""

from contextlib import contextmanager

from random_source import RandomSource

SLOTS = 4  # in a row of a table, and in a local array
BINS = 5
SHAPES = {"vec3": (3,), "mat22": (2, 2), "Long": (17,)}  # A run-time index puts a `Long` in memory.

PRELUDE = """
@wp.struct
class Bundle:
    other: wp.array(dtype=real)
    scale: real
    twin: wp.array(dtype=real)

@wp.func
def soft(x: real):
    return x / (1.0 + x * x)
"""
SCALARS = "n: int, m: int, trips: wp.array2d(dtype=int), src: wp.array(dtype=real)"
KERNEL_PARAMETERS = (
    f"{SCALARS}, bundle: Bundle, points: wp.array(dtype=vec3), shared: wp.array(dtype=real), "
    "fixed: wp.array(dtype=real), own: wp.array(dtype=real), rows: wp.array2d(dtype=real), "
    "vecs: wp.array(dtype=vec3), cells: wp.array(dtype=Cell), bins: wp.array(dtype=real)"
)


class Program(RandomSource):
    """`steps` are lines of Python over the buffers that `buffer_shapes` names.

    A small one has one short kernel, which compiles several times faster.
    """

    def __init__(self, seed, is_small=False):
        super().__init__(seed, PRELUDE)
        rng = self.random
        self.threads = rng.choice([11, 19, 21])
        self.types = ["real", "real", "real", *rng.sample(["vec3", "vec3", "mat22", "Cell", "Long"], 2)]
        self.is_small = is_small
        if is_small:
            self.types = ["real", "real", "real", self.pick("real", "real", "vec3")]
        self.functions, self.procedures = [], []
        for _ in range(self.chance(0.2) if is_small else rng.randint(0, 2)):
            self.pick(self.function, self.procedure)()
        kernels = [self.kernel() for _ in range(1 if is_small else self.pick(1, 1, 2))]
        self.source = "\n".join(self.lines) + "\n"
        self.steps = [step for name in kernels * self.pick(1, 2) for step in self.launch(name)]

    def buffer_shapes(self):
        n = self.threads
        scalars = {"a": (n,), "b": (n,), "c": (n,), "double": (2 * n,), "table": (n, SLOTS), "spare": (n, SLOTS)}
        return scalars | {"p": (BINS,), "q": (BINS,), "u": (n, 3), "v": (n, 3), "cells": (n, 4)}

    def launch(self, kernel):
        rows, unused = self.random.sample(["table", "spare"], 2)
        whole = [name + self.pick("", "", "", "[::-1]") for name in "abc"]
        own, twin, src, other = self.random.sample([*whole, *whole, "double[::2]", "double[1::2]"], 4)
        # Writing a buffer through one view and reading it through another would be a race.
        src, other = (f"{unused}[:, 1]" if each in (own, twin) else each for each in (src, other))
        twin = self.pick(twin, twin, twin, own, f"{rows}[:, 2]")
        points, vecs = self.random.sample("uv", 2)
        shared, bins = self.random.sample("pq", 2)
        bundle = f"Bundle({other}, real(0.75), {twin})"
        arrays = ", ".join([src, bundle, points, shared, "fixed", own, rows, vecs, "cells", bins])
        yield f"wp.launch({kernel}, {self.threads}, [{self.threads}, 3, trips, {arrays}])"
        if self.chance(0.25):
            yield self.pick("wp.copy(a, b)", "wp.copy(spare, table)", "c.zero_()", "q.fill_(0.5)", "wp.copy(u, v)")

    @contextmanager
    def suite(self, header):
        """Variables that a block defines are not used after it, where Python might not have assigned them."""
        self.emit(header)
        saved = dict(self.variables), list(self.counters), self.may_run_long
        self.depth += 1
        yield
        self.depth -= 1
        self.variables, self.counters, self.may_run_long = saved

    # Definitions

    def begin(self, header, variables, rows=(), result=None):
        """`rows` are the arrays of `SLOTS` elements that belong to this thread."""
        self.lines += header
        self.is_kernel = header[0] == "@wp.kernel"
        self.variables, self.rows, self.result = variables, list(rows), result
        self.counters, self.depth, self.may_run_long = [], 1, True

    def function(self):
        name, result = self.fresh("f"), self.pick(*self.types)
        params = {self.fresh("x"): type_ for type_ in ("real", self.pick(*self.types))}
        listed = "".join(f"{param}: {type_}, " for param, type_ in params.items())
        self.begin([self.decorator(), f"def {name}({listed}i: int, {SCALARS}):"], dict(params), result=result)
        self.block(2)
        self.emit(f"return {self.expression(result)}")
        self.functions.append((name, list(params.values()), result))

    def procedure(self):
        name, type_ = self.fresh("g"), self.pick(*self.types)
        header = f"def {name}(place: wp.ref[{type_}], x: real, row: wp.array(dtype=real), i: int, {SCALARS}):"
        self.begin([self.decorator(), header], {"place": type_, "x": "real"}, rows=["row"])
        self.block(2)
        self.update("place", type_)
        self.procedures.append((name, type_))

    def decorator(self):
        return f"@wp.func(inline={self.pick(None, False)})"

    def kernel(self):
        name = self.fresh("kernel")
        self.begin(["@wp.kernel", f"def {name}({KERNEL_PARAMETERS}):"], {}, rows=["rows[i]"])
        # Kernels that use only registers, or little memory, take other paths through the compiler.
        self.uses_memory = self.chance(0.7)
        self.emit("i = wp.tid()")
        if self.chance(0.4):
            self.emit(f"scratch = wp.zeros(shape={SLOTS}, dtype=real)")
            self.emit(f"scratch[{self.index(SLOTS)}] = src[i]")
            self.rows.append("scratch")
        for type_ in self.types[1:]:
            self.define(type_)
        self.block(not self.is_small)
        self.loop()
        self.block(1 if self.is_small else 2)
        for variable, type_ in self.variables.items():
            target = self.pick("own[i]", "bundle.twin[i]", f"rows[i, {self.index(SLOTS)}]", f"bins[{self.index(BINS)}]")
            if type_ == "Cell":
                self.emit(f"cells[i] = {variable}")
            elif type_ == "vec3":
                self.emit(f"vecs[i] {self.pick('=', '+=', '+=')} {variable}")
            else:
                symbol = "+=" if "bins" in target else self.pick("=", "+=", "+=")
                self.emit(f"{target} {symbol} {self.part(variable, type_)}")
        return name

    # Statements

    def block(self, most):
        for _ in range(self.random.randint(max(1, most - 1), most) if most else 0):
            kinds = [self.assignment] * 4 + [self.swap, lambda: self.define(self.pick(*self.types))]
            kinds += [self.store] * 3 * bool(self.own_rows()) + [self.call] * 2 * bool(self.procedures and self.rows)
            kinds += [self.use_function] * 2 * bool(self.functions)
            kinds += [self.branch, self.branch, self.loop, self.loop, self.exit] * (
                self.depth < (3 if self.is_small else 4)
            )
            kinds += [self.exit] * 2 * bool(self.counters and self.depth < 5)
            self.pick(*kinds)()

    def own_rows(self):
        return [row for row in self.rows if row != "rows[i]" or self.uses_memory]

    def define(self, type_):
        name = self.fresh("x")
        self.emit(f"{name} = {self.expression(type_, 1)}")
        self.variables[name] = type_

    def assignment(self):
        name, type_ = self.pick(*self.variables.items())
        self.update(*((self.part(name, type_), "real") if self.chance(0.6) else (name, type_)))

    def update(self, target, type_):
        """Most changes are small, so that values stay in range and the first of 200 trips still matters at the end."""
        if type_ == "Cell":
            return self.emit(f"{target} = {self.expression(type_)}")
        value = f"soft({self.expression('real')})"
        options = [f"*= 1.0 + 0.0625 * {value}", f"= {self.leaf(type_)} * {value}"]
        step = "0.125" if type_ == "real" else f"{self.expression(type_, 1)} * 0.03125"
        options += [f"{self.pick('+=', '-=')} {step} * {value}", f"= {target} * 0.96875 + {step} * {value}"] * 2
        options += [f"= {self.expression(type_)}"] * (not self.counters)
        return self.emit(f"{target} {self.pick(*options)}")

    def swap(self):
        first, second = self.place(), self.place()
        name, type_ = self.pick(*self.variables.items())
        if self.chance(0.4):
            first, second = name, self.pick(*(other for other, same in self.variables.items() if same == type_))
        self.emit(f"{first}, {second} = {second}, {first}")

    def place(self):
        """A scalar that this thread may read and write."""
        if self.own_rows() and self.chance(0.3):
            return self.element()
        return self.part(*self.pick(*self.variables.items()))

    def element(self):
        row = self.pick(*self.own_rows())
        if row != "rows[i]":
            return f"{row}[{self.index(SLOTS)}]"
        options = ["own[i]", "own[i]", "bundle.twin[i]", self.part("vecs[i]", "vec3"), self.part("cells[i]", "Cell")]
        return self.pick(*options, f"rows[i, {self.index(SLOTS)}]", f"rows[i, ::-1][{self.index(SLOTS)}]")

    def store(self):
        if self.is_kernel and self.chance(0.25):
            self.emit(f"wp.atomic_{self.pick('add', 'sub')}(bins, {self.index(BINS)}, soft({self.expression('real')}))")
        elif self.is_kernel and self.chance(0.15):
            self.update("vecs[i]", "vec3")
        else:
            self.update(self.element(), "real")

    def call(self):
        name, type_ = self.pick(*self.procedures)
        row = self.pick(*self.rows)
        targets = [each for each, same in self.variables.items() if same == type_]
        if type_ == "real":
            targets.append(self.part(*self.pick(*self.variables.items())))
        if row == "scratch":  # The oracle copies a reference in and out, so the callee must have no other way to it.
            targets += {"real": ["own[i]", "rows[i, 1]"], "vec3": ["vecs[i]"], "Cell": ["cells[i]"]}.get(type_, [])
        if targets:
            self.emit(f"{name}({self.pick(*targets)}, {self.leaf('real')}, {row}, i, n, m, trips, src)")
        else:
            self.assignment()

    def use_function(self):
        name, params, result = self.pick(*self.functions)
        self.emit(f"{self.place()} += 0.125 * soft({self.part(self.called(name, params), result)})")

    def branch(self):
        for header in ["if {}:", *["elif {}:"] * self.chance(0.15), *["else:"] * self.chance(0.4)]:
            with self.suite(header.format(self.condition())):
                self.block(2)

    def exit(self):
        leave = f"return {self.expression(self.result, 1)}" if self.result else "return"
        if self.counters:
            leave = self.pick("break", "break", "continue", "continue", leave)
        # An exit that was always open would end every long loop early.
        gates = [f"{k} > {self.pick(1, 66, 140)}" for k in self.counters[-1:]] + [f"i % {self.pick(3, 4)} == 1"]
        gate = "" if leave == "continue" else f"{self.pick(*gates)} and "
        with self.suite(f"if {gate}{self.condition()}:"):
            if self.chance(0.3):
                self.assignment()
            self.emit(leave)

    def loop(self):
        """Columns 2 and 3 of `trips` are large for a few threads, and no thread is large in both."""
        counter, is_long = self.fresh("k"), self.may_run_long and self.chance(0.6)
        bound = self.pick("2", "m", "m", "trips[i, 0]", "trips[i, 1]", "i % 3", *[f"{k} % 3" for k in self.counters])
        if is_long:
            bound = self.pick(*["trips[i, 2]"] * 4, "18", "m * 23") if self.is_kernel else "trips[i, 3]"
        if is_while := self.chance(0.35):
            self.emit(f"{counter} = int(0)")
            also = self.pick("", "", f" and ({counter} < {self.pick(1, 100)} or {self.condition()})")
            header = f"while {counter} < {bound}{also}:"
        else:
            span = self.pick(*[f"range({bound})"] * 3, f"range(1, {bound} + 2, 2)", f"range({bound}, 0, -1)")
            header = f"for {counter} in {self.pick(span, span, span, f'reversed({span})')}:"
        with self.suite(header):
            if is_while:
                self.emit(f"{counter} += 1")
            self.counters.append(counter)
            self.may_run_long &= not is_long
            if self.chance(0.12):
                self.sum_only()
            else:
                self.block(3 if len(self.counters) == 1 and self.is_kernel else 2)
                self.assignment()
        if self.chance(0.1):
            with self.suite("else:"):
                self.assignment()

    def sum_only(self):
        target = self.part(*self.pick(*self.variables.items()))
        self.emit(f"{target} += 0.125 * soft(src[{self.thread()}] * {self.leaf('real')})")

    # Expressions

    def part(self, text, type_):
        if type_ == "Cell":
            return self.pick(f"{text}.mass", self.part(f"{text}.point", "vec3"))
        return f"{text}[{', '.join(map(self.index, SHAPES[type_]))}]" if type_ in SHAPES else text

    def index(self, size):
        if self.chance(0.4):
            return str(self.random.randrange(-size, size))
        return f"{self.pick('i', 'm', *self.counters, *[f'(i + {k})' for k in self.counters])} % {size}"

    def thread(self):
        looped = [form.format(k) for k in self.counters for form in ("{} % n", "(i + {}) % n")]
        return self.pick("i", "i", "0", "i - 1", "n - 1 - i", "i // 2", *looped)

    def condition(self):
        """The odd offset keeps the two sides from settling on one value, where rounding would decide."""
        ordered = f"{self.leaf('real')} {self.pick('<', '>=')} {self.leaf('real')} * 0.5 + {self.pick(0.137, -0.291)}"
        counted = f"{self.pick('i', 'm', *self.counters * 2)} % {self.pick(2, 3)} {self.pick('==', '!=')} 0"
        return self.pick(ordered, ordered, counted, f"({counted} {self.pick('and', 'or')} {ordered})")

    def leaf(self, type_):
        options = [name for name, same in self.variables.items() if same == type_] * 3
        if type_ == "real":
            options += [self.part(name, whole) for name, whole in self.variables.items() if whole != "real"]
            options += [f"src[{self.thread()}]", *[self.element() for _ in self.own_rows() * 2]]
        if type_ == "real" and self.is_kernel:
            options += [f"shared[{self.index(BINS)}]", f"bundle.other[{self.thread()}]"]
            options += [self.pick(f"fixed[{self.thread()}]", "bundle.scale", "real(0.375)")]
        if type_ == "vec3" and self.is_kernel:
            options += [f"points[{self.thread()}]", *["vecs[i]"] * self.uses_memory]
        if type_ == "Cell" and self.is_kernel:
            options += ["cells[i]"]
        return self.pick(*options) if options else self.constructed(type_, lambda of: self.leaf(of))

    def constructed(self, type_, sub):
        if type_ == "Cell":
            return f"Cell({sub('real')}, i, {sub('vec3')})"
        return f"{type_}({', '.join(sub('real') for _ in range({'vec3': 3, 'mat22': 4, 'Long': 1}[type_]))})"

    def called(self, name, params):
        return f"{name}({''.join(f'{self.leaf(param)}, ' for param in params)}i, n, m, trips, src)"

    def expression(self, type_, depth=2):
        if depth <= 0 or self.chance(0.1):
            return self.leaf(type_)

        def sub(of=type_):
            return self.expression(of, depth - self.pick(1, 2))

        callable_ = [function for function in self.functions if function[2] == type_]
        if callable_ and self.chance(0.1):
            name, params, _ = self.pick(*callable_)
            return self.called(name, params)
        if self.chance(0.08):
            return self.pick("({1} if {0} else {2})", "wp.where({}, {}, {})").format(self.condition(), sub(), sub())
        if type_ == "Cell" or (type_ != "real" and self.chance(0.3)):
            return self.constructed(type_, sub)
        form, *operands = self.pick(*(each for each in FORMS[type_] if set(each[1:]) <= {type_, *self.types}))
        return form.format(*map(sub, operands))


FORMS = {
    "real": [
        *[("({} * {})", "real", "real")] * 8,
        *[("({} + {})", "real", "real"), ("({} - {})", "real", "real")] * 3,
        ("({} / (1.5 + soft({})))", "real", "real"),
        ("wp.min({}, {} * 0.5 + 0.213)", "real", "real"),
        ("wp.abs({} + 0.317)", "real"),
        ("wp.sqrt(1.0 + soft({}))", "real"),
        ("wp.where({0} > 0.171, wp.sqrt({0}), {1})", "real", "real"),  # The side that is not chosen may be NaN.
        ("wp.sin({})", "real"),
        ("wp.tanh({})", "real"),
        ("wp.dot({}, {})", "vec3", "vec3"),
        ("wp.length({} + vec3(0.25))", "vec3"),
        ("wp.determinant({})", "mat22"),
    ],
    "vec3": [
        ("({} - {})", "vec3", "vec3"),
        ("({} * {})", "vec3", "real"),
        ("wp.cross({}, {})", "vec3", "vec3"),
        ("wp.normalize({} + vec3(0.25))", "vec3"),
    ],
    "mat22": [("({} @ {})", "mat22", "mat22"), ("wp.transpose({})", "mat22"), ("({} * {})", "mat22", "real")],
    "Long": [("({} * {})", "Long", "real")],
}
