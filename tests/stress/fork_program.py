"""Forks while another thread is at one point after another of its first launch and backward pass."""

import itertools
import os
import signal
import sys
import threading

import treadle as tr

FORKS = int(sys.argv[1])


def differentiate(factor):
    @tr.kernel
    def scale(x: tr.array[float], y: tr.array[float]):
        y[0] = factor * x[0] * x[0]

    x, y = tr.ones(1, float, requires_grad=True), tr.zeros(1, float, requires_grad=True)
    with tr.Tape() as tape:
        tr.launch(scale, 1, [x, y])
    x.zero_()  # The tape must now ask what the adjoint needs.
    tape.backward(y)
    assert x.grad.numpy()[0] == 2 * factor


def with_a_pause(position, pause):
    """Calls `pause` at that function call within `differentiate`. Gives the number of calls."""
    calls = itertools.count()
    sys.setprofile(lambda frame, event, _: event == "call" and next(calls) == position and pause())
    differentiate(2.0)
    sys.setprofile(None)
    return next(calls)


def fork_at(position):
    paused, forked = threading.Event(), threading.Event()

    def pause():
        paused.set()
        forked.wait(0.05)  # A fork waits for a thread that compiles, so that thread must go on.

    thread = threading.Thread(target=with_a_pause, args=(position, pause))
    thread.start()
    assert paused.wait(120)
    if (child := os.fork()) == 0:
        signal.alarm(120)
        differentiate(2.0)
        os._exit(0)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0, f"the child that was forked at call {position} failed or hung"


differentiate(2.0)
total = with_a_pause(None, None)
for step in range(FORKS):
    fork_at(total * step // FORKS)
print("forked")
