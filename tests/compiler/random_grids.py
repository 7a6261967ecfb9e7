"""A seeded generator of kernels that work on large grids, each with its meaning in NumPy.

They do what the compiler settles for a launch's interior: clamps, wraps, tests for the boundary, rows and columns
worked out from a flat index, and loops around the thread's own position.
"""

import random

import numpy as np

PARAMETERS = ["p", "q", "w", "v"]  # two small offsets, and two lengths that the kernel may divide by
SIGNATURE = "a: wp.array2d(dtype=int), flat: wp.array(dtype=int), out: wp.array(dtype=int), sums: wp.array(dtype=int)"


class Oracle:
    """Runs all threads at once. `active` says which of them are in the branch in hand."""

    def __init__(self, count):
        self.active, self.has_failed = np.ones(count, bool), False

    def check(self, is_right):
        self.has_failed |= bool((self.active & ~is_right).any())

    def divide(self, a, b):
        self.check(np.asarray(b != 0))
        b = np.where(b == 0, 1, b).astype(np.int64)
        return (np.abs(a + 0 * b) // np.abs(b) * np.sign(a) * np.sign(b)).astype(np.int32)

    def floor(self, a, b):
        self.check(np.asarray(b != 0))
        return (np.asarray(a, np.int64) // np.where(b == 0, 1, b)).astype(np.int32)

    def remainder(self, a, b):
        return a - self.divide(a, b) * b

    def index(self, index, size):
        self.check(np.asarray((-size <= index) & (index < size)))
        return np.broadcast_to(np.mod(index, size), self.active.shape)

    def read(self, array, *indices):
        return array[tuple(map(self.index, indices, array.shape))]


class GridKernel:
    """Each expression is a pair of texts: the kernel's, and NumPy's."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.rank = rng.choice([1, 1, 2, 2, 3])
        self.names, self.depth = ["i", "j", "k"][: self.rank], 0
        self.lines, self.steps = [f"{', '.join(self.names)} = wp.tid()"], []
        self.assign("t", self.same({1: "i", 2: "i * n1 + j", 3: "(i * n1 + j) * n2 + k"}[self.rank]))
        if self.rank == 1 or rng.random() < 0.2:
            self.assign("x", self.call("floor", "//", self.same("t"), self.same("w")))
            column = self.call("remainder", "%", self.same("t"), self.same("w"))
            self.assign("y", rng.choice([column, self.same("t - x * w")]))
            self.assign("z", self.call("divide", "/", self.same("t"), self.same("v")))
        else:
            for name, source in zip("xyz", [*self.names[-2:], "i"], strict=True):
                self.assign(name, self.same(source))
        self.assign("s", self.same("int(0)"))
        self.assign("d", self.same("int(0)"))
        for _ in range(rng.randint(2, 4)):
            self.statement()
        self.lines.append("out[t] += s")
        body = "".join(f"    {line}\n" for line in self.lines)
        numbers = ", ".join(f"{name}: int" for name in [*PARAMETERS, "n1", "n2"])
        self.source = f"@wp.kernel\ndef kernel({SIGNATURE}, {numbers}):\n{body}"

    def same(self, text):
        return text, text

    def join(self, pattern, *parts):
        return tuple(pattern.format(*texts) for texts in zip(*parts, strict=True))

    def call(self, method, symbol, a, b):
        return f"(({a[0]}) {symbol} ({b[0]}))", f"oracle.{method}({a[1]}, {b[1]})"

    def emit(self, line, *steps):
        self.lines.append("    " * self.depth + line)
        self.steps += steps

    def assign(self, name, value):
        self.emit(f"{name} = {value[0]}", f"{name} = np.where(oracle.active, {value[1]}, {name}).astype(np.int32)")

    def shifted(self, name):
        rng = self.random
        forms = ["{}", "{} + 1", "{} - 1", "{} - 2", "{} + p", "{} - q", "{} + d", "{0} * 3 - {0} - {0} + 1", "q - {}"]
        return self.same(rng.choice([*forms, "{} + 2147483000"] if rng.random() < 0.1 else forms).format(name))

    def position(self, name, size):
        """Mostly in range."""
        rng, moved, limit = self.random, self.shifted(name), self.same(size)
        wrapped = self.call("remainder", "%", self.join("{} + {}", moved, limit), limit)
        clamped = f"wp.clamp({moved[0]}, 0, {size} - 1)", f"np.clip({moved[1]}, 0, {size} - 1)"
        bounded = f"wp.min({moved[0]}, {size} - 1)", f"np.minimum({moved[1]}, {size} - 1)"
        halved, masked = self.call("floor", "//", clamped, self.same("2")), self.join("({}) & 3", moved)
        return rng.choices([wrapped, clamped, bounded, halved, masked, moved], [5, 5, 1, 1, 1, 0.4])[0]

    def read(self):
        row, column = self.position("x", "a.shape[0]"), self.position("y", "a.shape[1]")
        if self.random.random() < 0.5:
            return f"a[{row[0]}, {column[0]}]", f"oracle.read(a, {row[1]}, {column[1]})"
        nested = self.join("({}) * a.shape[1] + ({})", row, column)
        index = self.random.choice([nested, nested, self.position("t", "flat.shape[0]"), self.same("t - w")])
        return f"flat[{index[0]}]", f"oracle.read(flat, {index[1]})"

    def condition(self):
        rng = self.random
        limits = ["0", "1", "p", "a.shape[0] - 1", "a.shape[1] - 1", "a.shape[1] - q", "w", "x", "t"]
        left = self.shifted(rng.choice("xyyzt"))[0]
        return f"({left} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {rng.choice(limits)})"

    def statement(self):
        rng = self.random
        kind = rng.choice(["add", "add", "sum", "update"] + ["if", "if", "for"] * (self.depth < 2))
        if kind == "add":
            self.assign("s", self.join("s * 3 + {} + ({})", self.read(), self.position(rng.choice("xyz"), "w")))
        elif kind == "update":
            value = self.read()
            self.emit(f"out[t] += {value[0]}", f"np.add.at(out, t, np.where(oracle.active, {value[1]}, 0))")
        elif kind == "sum":
            index = rng.choice(
                [self.same("t * 3 + d"), self.same("t * 2 + 1"), self.same("t * p + q"), self.shifted("t")]
            )
            step = f"np.add.at(sums, oracle.index({index[1]}, len(sums)), np.where(oracle.active, s + 1, 0))"
            self.emit(f"sums[{index[0]}] += s + 1", step)
        elif kind == "if":
            tests = [self.condition() for _ in range(rng.randint(1, 3))]
            word, symbol = rng.choice([(" and ", " & "), (" or ", " | ")])
            self.block(f"if {word.join(tests)}:", [(symbol.join(tests), None)])
        else:
            start, stop = rng.choice([("0", "p"), ("-q", "q + 1"), ("max(y - q, 0)", "min(y + q + 1, a.shape[1])")])
            low, high = (text.replace("max", "np.maximum").replace("min", "np.minimum") for text in (start, stop))
            counter = "d = c - y" if "y" in start else "d = c"
            trips = [(f"({low}) + {k} < ({high})", f"c = ({low}) + {k}; {counter}") for k in range(9)]
            self.block(f"for c in range({start}, {stop}):", trips, counter)

    def block(self, header, passes, first_line=None):
        """The body runs once for each pair of a condition and a step that comes before."""
        self.emit(header)
        outer, self.steps, self.depth = self.steps, [], self.depth + 1
        saved = f"active{self.depth}"
        if first_line:
            self.emit(first_line)
        for _ in range(self.random.randint(1, 2)):
            self.statement()
        outer.append(f"{saved} = oracle.active")
        for condition, step in passes:
            outer.append(f"oracle.active = {saved} & ({condition})")
            if step:
                outer.append(f"old = d; {step}; d = np.where(oracle.active, d, old).astype(np.int32)")
            outer += self.steps
        self.steps, self.depth = [*outer, f"oracle.active = {saved}"], self.depth - 1

    def evaluate(self, dim, arrays, numbers):
        """Updates the arrays, and gives whether some thread failed."""
        oracle, indices = Oracle(int(np.prod(dim))), np.indices(dim, np.int32).reshape(len(dim), -1)
        scope = dict.fromkeys("txyzsd", np.int32(0)) | dict(zip(self.names, indices, strict=True))
        scope |= {"np": np, "oracle": oracle, **arrays, **{name: np.int32(each) for name, each in numbers.items()}}
        exec("\n".join([*self.steps, "np.add.at(out, t, s)"]), scope)
        return oracle.has_failed
