"""The table from an operator's type to its host implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphweld.operators.op import Op

# Takes the inputs by position, None for an omitted one, and returns one value per output.
Implementation = Callable[..., Sequence[Any]]
Compute = Callable[..., Any]
# Reads the attributes once. It returns None for a variant that it does not cover.
Builder = Callable[[Op], Compute | None]

_BUILDERS: dict[str, tuple[Builder, bool]] = {}
_STANDARD_DOMAINS = ("", "ai.onnx")
_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def implements(*op_types: str, many: bool = False) -> Callable[[Builder], Builder]:
    """Register a builder. Its function returns one value, or with `many` a sequence of them."""

    def register(builder: Builder) -> Builder:
        for op_type in op_types:
            _BUILDERS[op_type] = (builder, many)
        return builder

    return register


def bind(op: Op) -> Implementation | None:
    """The host implementation of `op`, or None if there is none."""
    if op.domain not in _STANDARD_DOMAINS or op.type not in _BUILDERS:
        return None
    builder, many = _BUILDERS[op.type]
    compute = builder(op)
    if compute is None:
        return None
    count = op.output_count

    def run_one(*inputs: Any) -> Sequence[Any]:
        result = compute(*inputs)
        return (result if type(result) is np.ndarray else _as_value(result),)

    def run_many(*inputs: Any) -> Sequence[Any]:
        return [_as_value(result) for result in compute(*inputs)[:count]]

    return run_many if many else run_one


def implemented_types() -> frozenset[str]:
    return frozenset(_BUILDERS)


def is_deterministic(op: Op) -> bool:
    """Whether equal inputs always give equal outputs, so that `op` may be folded or merged."""
    if op.domain not in _STANDARD_DOMAINS:
        return True
    # From opset 12 an input can put Dropout in training mode.
    return op.type not in _RANDOM and not (op.type == "Dropout" and op.opset >= 12)


def required(op: Op, name: str) -> Any:
    if name not in op.attributes:
        raise ValueError(f"{op.type} needs the attribute {name!r}")
    return op.attributes[name]


def choice(op: Op, name: str, *allowed: str) -> str:
    """A string attribute that must be one of `allowed`. The first is its default."""
    value = op.attributes.get(name, allowed[0])
    if value not in allowed:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(allowed)}")
    return value


def _as_value(result: Any) -> Any:
    # NumPy answers with a scalar where ONNX has a tensor of rank 0.
    if isinstance(result, np.generic):
        return np.asarray(result)
    return np.array(result, object) if isinstance(result, str | bytes) else result
