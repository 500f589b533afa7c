"""Errors that can be caught both as `GraphweldError` and as what ONNX Runtime would have raised."""

import functools
from typing import Any

from graphweld.drop_in.original import imported_original
from graphweld.errors import GraphweldError


class Mistake(GraphweldError):
    """One that ONNX Runtime may overlook, so it does not get the model either."""


def also_as(problem: object, *kinds: str | type[Exception]) -> GraphweldError:
    """A name is that of one of ONNX Runtime's classes. Nobody can be catching those before it is imported."""
    classes = imported_original()
    bases = [kind for kind in kinds if not isinstance(kind, str)]
    if classes is not None:
        bases += (getattr(classes.C, kind) for kind in kinds if isinstance(kind, str))
    return _rebuilt(tuple(base for base in bases if not issubclass(GraphweldError, base)), str(problem))


def _rebuilt(bases: tuple[type[Exception], ...], message: str) -> GraphweldError:
    return _joined(bases)(message)  # type: ignore[arg-type]


@functools.cache
def _joined(bases: tuple[type[Exception], ...]) -> type[GraphweldError]:
    def reduce(error: GraphweldError) -> tuple[Any, ...]:  # a pool of workers sends errors back
        return _rebuilt, (bases, str(error))

    members = {"__module__": GraphweldError.__module__, "__reduce__": reduce}
    return type(GraphweldError.__name__, (GraphweldError, *bases), members) if bases else GraphweldError
