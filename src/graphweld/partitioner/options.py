"""The caller's options, which remember whether anything read them."""

from collections.abc import Iterator, Mapping
from typing import Any

from graphweld.errors import GraphweldError, warn

_TRUTH = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


class Options(dict[str, Any]):
    """Looking a name up counts as reading it, and going through them as reading all. Copies share that record."""

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        super().__init__(dict.items(given) if isinstance(given, Options) else given or {})
        self._read: set[object] = given._read if isinstance(given, Options) else set()

    def count_as_read(self) -> None:
        self._read.update(dict.keys(self))

    def warn_of_unread(self) -> None:
        if unread := [name for name in dict.keys(self) if name not in self._read]:
            asked = ", ".join(sorted(str(name) for name in self._read if not dict.__contains__(self, name)))
            message = f"no property of this backend read the option {', '.join(map(repr, unread))}"
            warn(message + (asked and f"; they looked for {asked}"))

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: object) -> bool:
        self._read.add(name)
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        self.count_as_read()
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        self._read.add(name)
        return super().pop(name, *default)

    def setdefault(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().setdefault(name, default)

    def items(self) -> Any:
        self.count_as_read()
        return super().items()

    def values(self) -> Any:
        self.count_as_read()
        return super().values()

    def copy(self) -> "Options":
        return Options(self)


def read_switch(options: Mapping[str, Any], name: str, default: bool = True) -> bool:
    """An option that is on or off. From the command line it comes as text."""
    given = options.get(name, default)
    if str(given).lower() not in _TRUTH:
        raise GraphweldError(f"option {name!r} must be true or false, not {given!r}")
    return _TRUTH[str(given).lower()]
