"""The built-in CPU backend: rewrites first, then fusions, then static regions."""

from graphweld.backends import static_shape
from graphweld.partitioner import Property


def properties() -> list[Property]:
    return [*static_shape.properties()]
