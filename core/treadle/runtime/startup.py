"""Keeps the native core in step with the settings."""

from treadle import config
from treadle._native import lib

_INT32_MAX = 2**31 - 1


def init() -> None:
    """Size the thread pool from the cores that the process may use now. Optional: the first large launch does it."""
    lib.tr_thread_count()


def _apply_settings() -> None:
    lib.tr_set_thread_limit(min(config.cpu_threads or 0, _INT32_MAX))


config._listeners.append(_apply_settings)
