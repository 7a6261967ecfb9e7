"""Telling whether a function that runs again has found other arrays or objects, as after `self.mesh = Mesh(...)`.

What it makes afresh in each run is another too, but that is as the first was, or else is gone when the run is over.
"""

import weakref
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import Any

from treadle._native import core
from treadle.runtime.array import array
from treadle.runtime.handles import Handle
from treadle.tape import Tape
from treadle.tape.launches import LaunchRecord

Found = array | Handle


def owner_of(each: Found) -> Found:
    return each._root if isinstance(each, array) else each


def inputs_of(tape: Tape, own: Container[Found]) -> list[Found]:
    """What the work on a tape read and never wrote, unless its owner is in `own`."""
    written = {a._root for record in tape.launches for _, a in record.writes()}
    read: list[Found] = [a for record in tape.launches for _, a in record.reads()]
    for record in tape.launches:
        if isinstance(record, LaunchRecord):
            read += record.use.arrays.handles(record.call, record.arrays).named
    return [each for each in dict.fromkeys(read) if owner_of(each) not in written and owner_of(each) not in own]


def suspects(before: Collection[Found], now: Collection[Found]) -> Iterator[tuple[Found, Callable[[], Any]]]:
    """Each that is no longer read, with a weak reference to an unequal one of its kind that is read instead."""
    gone = _only_in(before, now)
    kinds, contents = {_kind_of(old): old for old in gone}, {_contents_of(old) for old in gone}
    for new in _only_in(now, before) if gone else ():
        if _kind_of(new) in kinds and _contents_of(new) not in contents:
            yield kinds[_kind_of(new)], _weakly(new)


def _only_in(ours: Iterable[Found], theirs: Iterable[Found]) -> list[Found]:
    places = set(map(_place_of, theirs))
    return [each for each in ours if _place_of(each) not in places]


def _place_of(each: Found) -> Any:
    """A tensor becomes a new array in each launch."""
    return (each._address, each.strides) if isinstance(each, array) else each


def _kind_of(each: Found) -> Any:
    return (each.dtype, each.shape, each.device) if isinstance(each, array) else type(each)


def _contents_of(each: Found) -> Any:
    """Arrays on a GPU all count as equal, since reading one would wait for it."""
    if isinstance(each, Handle):
        return each
    return hash(each._values().tobytes()) if each.device.is_cpu else None


def _weakly(each: Found) -> Callable[[], Any]:
    source = core.source_of(each._root) if isinstance(each, array) else None
    try:
        return weakref.ref(owner_of(each) if source is None else source)
    except TypeError:
        return weakref.ref(owner_of(each))
