import itertools
import time

import pytest

import treadle as wp


@pytest.fixture(autouse=True)
def clock_that_steps_a_millisecond(monkeypatch):
    monkeypatch.setattr(time, "perf_counter_ns", itertools.count(step=1_000_000).__next__)


def test_nested_timers_print_and_record(capsys):
    times = {}
    with wp.ScopedTimer("outer", dict=times, synchronize=True) as outer:
        outer.extra_msg = "(note)"
        for _ in range(2):
            with wp.ScopedTimer("quiet", print=False, dict=times), wp.ScopedTimer("inner"):
                pass
    assert capsys.readouterr().out == "    inner took 1.00 ms\n" * 2 + "outer took 9.00 ms (note)\n"
    assert times == {"quiet": [3.0, 3.0], "outer": [9.0]} and outer.elapsed == 9.0


def test_inactive_timers_do_nothing(capsys, monkeypatch):
    times = {}
    with wp.ScopedTimer("one", active=False, dict=times) as timer:
        pass
    monkeypatch.setattr(wp.ScopedTimer, "enabled", False)
    with wp.ScopedTimer("all", dict=times):
        pass
    assert (capsys.readouterr().out, times, timer.elapsed) == ("", {}, 0.0)


def test_exception_passes_through_a_profile(capsys):
    def profiled_function():
        raise KeyError

    with pytest.raises(KeyError), wp.ScopedTimer("failing", detailed=True):
        profiled_function()
    out = capsys.readouterr().out
    assert "profiled_function" in out and out.endswith("\nfailing took 1.00 ms\n")


def test_a_fault_in_the_final_wait_leaves_later_timers_unindented(capsys):
    with wp.ScopedStream(wp.Stream("cpu")), pytest.raises(IndexError), wp.ScopedTimer("failing", synchronize=True):
        wp.zeros(1)[wp.ones(1, int)].zero_()
    with wp.ScopedTimer("next"):
        pass
    assert capsys.readouterr().out == "next took 1.00 ms\n"
