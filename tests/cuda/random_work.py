"""Random programs of copies, fills, launches, frees, streams and graphs, each mirrored in NumPy."""

import contextlib
import gc
import itertools
import random

import numpy as np

import treadle as wp

SIZE = 8
VIEWS = [slice(0, 4), slice(2, 6), slice(0, 8, 2), slice(7, None, -2)]


@wp.kernel
def accumulate(total: wp.array(dtype=int), amount: int):
    i = wp.tid()
    total[i] = total[i] * 3 + amount


class Program:
    """Every change of stream is ordered both ways, so the results are those of running the steps in sequence."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.gpus = wp.get_cuda_devices()[:2]
        self.streams = [wp.Stream(device) for device in self.gpus for _ in range(2)]
        self.pairs = []  # of an array and what it should hold
        self.graphs = []  # with the steps that each launch takes
        self.captured_on, self.steps = None, None

    def run(self, count):
        for _ in range(count):
            self.step(depth=0)
        for array, expected in self.pairs:
            np.testing.assert_array_equal(array.numpy(), expected)

    def step(self, depth):
        choices = [self.create, self.copy, self.copy, self.fill, self.launch, self.drop]
        if not self.captured_on:
            choices += [self.replay, self.read]
        if depth < 2 and self.random.random() < 0.2:
            scope = self.capture if not self.captured_on and self.random.random() < 0.4 else self.other_stream
            with scope():
                for _ in range(self.random.randrange(5)):
                    self.step(depth + 1)
        else:
            self.random.choice(choices)()

    def expect(self, step):
        self.steps.append(step) if self.captured_on else step()

    def pick(self, on_gpu=False):
        """A view of an array that may be used now, or of a new one."""
        usable = [
            pair
            for pair in self.pairs
            if (pair[0].device.is_cuda or not on_gpu) and (not self.captured_on or pair[0].device == self.captured_on)
        ]
        array, expected = self.random.choice(usable) if usable else self.create(on_gpu)
        view = self.random.choice(VIEWS)
        return array[view], expected[view]

    def create(self, on_gpu=False):
        device = self.captured_on or self.random.choice([*self.gpus, *([] if on_gpu else ["cpu"])])
        pinned = device == "cpu" and self.random.random() < 0.7
        expected = np.zeros(SIZE, np.int32)
        pair = wp.zeros(SIZE, dtype=int, device=device, pinned=pinned), expected
        self.expect(lambda: expected.fill(0))
        self.pairs.append(pair)
        return pair

    def copy(self):
        (target, written), (source, read) = self.pick(), self.pick()
        if target.pinned or source.pinned:  # Nothing else orders two devices' use of host memory.
            for later, earlier in itertools.permutations(self.gpus, 2):
                later.stream.wait_stream(earlier.stream)
        wp.copy(target, source)
        self.expect(lambda: np.copyto(written, read.copy()))

    def fill(self):
        (array, expected), value = self.pick(), self.random.randrange(1000)
        array.fill_(value)
        self.expect(lambda: expected.fill(value))

    def launch(self):
        (array, expected), amount = self.pick(on_gpu=True), self.random.randrange(1000)
        wp.launch(accumulate, len(expected), [array, amount])
        self.expect(lambda: np.copyto(expected, expected * 3 + amount))

    def drop(self):
        for things in self.pairs, self.graphs:
            if len(things) > 3:
                things.pop(self.random.randrange(len(things)))
        gc.collect(0)

    def read(self):
        array, expected = self.pick()
        np.testing.assert_array_equal(array.numpy(), expected)

    def replay(self):
        if self.graphs:
            self.play(*self.random.choice(self.graphs))

    def play(self, graph, steps):
        wp.capture_launch(graph)
        for step in steps:
            step()

    @contextlib.contextmanager
    def other_stream(self):
        streams = [each for each in self.streams if self.captured_on in (None, each.device)]
        with wp.ScopedStream(self.random.choice([*streams, wp.Stream(streams[0].device)]), sync_exit=True):
            yield

    @contextlib.contextmanager
    def capture(self):
        self.captured_on, self.steps = self.random.choice(self.gpus), []
        with wp.ScopedCapture(self.captured_on) as capture:
            yield
        self.captured_on = None
        self.graphs.append((capture.graph, self.steps))
        self.play(*self.graphs[-1])  # Arrays made in the capture hold nothing until then.
