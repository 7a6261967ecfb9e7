"""What the generators of random kernels and of random differentiable programs share."""

import random


class RandomSource:
    """Python source that is written line by line, by choices that the seed fixes."""

    def __init__(self, seed, prelude):
        self.random = random.Random(seed)
        self.lines, self.depth, self.names = [prelude], 0, 0

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def fresh(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def emit(self, line):
        self.lines.append("    " * self.depth + line)
