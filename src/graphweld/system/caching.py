"""`functools.cached_property` without its lock."""

import functools
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class cached_property(functools.cached_property[_Value]):
    """Python 3.11's holds one lock for all instances, and a child that is forked meanwhile waits on it for ever."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        return instance.__dict__.setdefault(self.attrname, self.func(instance))
