"""`cached_property` as Python 3.12 has it: without a lock.

In 3.11 all instances share one, which is held while the value is computed. A forked child inherits it locked, and two
threads that take it and the compiler's lock in opposite orders wait for ever.
"""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Type checkers know the original by name.
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            # Threads that race may each compute a value, but they all get the first.
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


__all__ = ["cached_property"]
