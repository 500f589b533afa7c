"""ONNX's maps, from integers or strings to single numbers or strings.

`onnx_ir` has no map type, so between reading and writing a model, an opaque type stands in for each.
"""

from typing import Any, NamedTuple

import numpy as np

_DOMAIN = "graphweld.map"


class MapType(NamedTuple):
    """The element types of the keys and the values."""

    key: int
    value: int

    def stand_in(self) -> tuple[str, str]:
        """The domain and the name of the opaque type."""
        return _DOMAIN, f"{self.key}:{self.value}"

    @staticmethod
    def behind(kind: Any) -> "MapType | None":
        """The map for which this type stands, if it is an opaque type that does."""
        return MapType(*map(int, kind.name.split(":"))) if getattr(kind, "domain", None) == _DOMAIN else None


class Map(dict[Any, Any]):
    """A map that was fed to a model. It knows the type of its values even when it has none."""

    dtype: np.dtype
