"""Treadle's own exceptions. Mistakes that Python has a name for raise the built-in type."""

__all__ = ["CompileError", "GradientError", "HandleError", "PluginError"]


class CompileError(RuntimeError):
    """A kernel or function cannot be compiled. The message shows the file, line and source text."""


# Warp has a class for each kind of mistake. With these names, `except` clauses for any of them keep working.
WarpCodegenError = CompileError
WarpCodegenAttributeError = CompileError
WarpCodegenIndexError = CompileError
WarpCodegenKeyError = CompileError
WarpCodegenTypeError = CompileError
WarpCodegenValueError = CompileError


class GradientError(RuntimeError):
    """A derivative would be wrong, so it is refused. The message says where, and what to do."""


class HandleError(RuntimeError):
    """A kernel was given an ID that is not that of a live object of the right kind on its device."""


class PluginError(RuntimeError):
    """A plugin was asked for, but it is broken or its framework is missing."""
