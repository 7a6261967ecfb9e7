"""Compile errors that point at the user's source."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from treadle.errors import CompileError
from treadle.ir.nodes import Location, located


class Problem(Exception):
    """A mistake in a kernel. It gathers locations as it leaves each function, innermost first."""

    def __init__(self, message: str, *locations: Location) -> None:
        super().__init__(message)
        self.message = message
        self.locations = list(locations)

    def as_error(self) -> CompileError:
        text = self.message
        for depth, location in enumerate(self.locations):
            text = located(text, location, "called from" if depth else "in")
        return CompileError(text)


class DoesNotFit(Problem):
    def __init__(self, number: float, type_name: str) -> None:
        super().__init__(f"the constant {number!r} does not fit in {type_name}")
        self.number, self.type_name = number, type_name

    def name(self, name: str | None) -> None:
        if name:
            self.message = f"`{name}` is {self.number!r}, which does not fit in {self.type_name}"


@contextmanager
def as_problem() -> Iterator[None]:
    """Around rules that are shared with plain Python, where they raise its own exceptions."""
    try:
        yield
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        raise Problem(str(error)) from None


@contextmanager
def as_python_error(name: str) -> Iterator[None]:
    """Around lowering a call from Python of the function `name`. A problem with no location lies in the arguments."""
    try:
        yield
    except Problem as problem:
        if problem.locations:
            raise problem.as_error() from None
        raise (OverflowError if isinstance(problem, DoesNotFit) else TypeError)(problem.message) from None
    except RecursionError:
        raise CompileError(f"`{name}` has an expression that is nested too deeply") from None


def describe_fault(message: str, kernel: str, thread: str, location: Location | None) -> str:
    """The text of a run-time error."""
    text = f"{message}\n  in kernel `{kernel}`, thread {thread}"
    if location is None:
        return text
    inside = "" if location.function.startswith("kernel") else f", in {location.function}"
    return f"{text}{inside}, at {replace(location, file=os.path.basename(location.file)).excerpt}"
