"""Strings that stand for Python objects in a graph, which can hold only tensors, numbers and strings."""

import itertools
import uuid
import weakref
from typing import Any

import torch

_named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_in_graphs: list[Any] = []  # nothing tells when a graph is gone
_serials = itertools.count()


def key_for(value: Any, label: str, *, is_kept: bool) -> str:
    """Keys repeat from run to run, so that Inductor's cache hits, except in graphs that another process may load."""
    key = f"{label} {uuid.uuid4() if torch.compiler.is_exporting() else next(_serials)}"
    _named[key] = value
    if is_kept:
        _in_graphs.append(value)
    return key


def named(key: str) -> Any:
    if (value := _named.get(key)) is None:
        raise RuntimeError(f"a graph calls the Treadle op {key!r}, which runs only in the process that traced it")
    return value
