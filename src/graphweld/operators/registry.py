"""The table of operators."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphweld.operators.op import GROUP_DOMAIN, Op
from graphweld.operators.record import Operator

# Takes the inputs by position, None for an omitted one, and returns one value per output.
Implementation = Callable[..., Sequence[Any]]

# Importing a family defines its operators. A look-up imports them in this order until it succeeds, so that a compiled
# file does not wait for the rare ones.
_FAMILIES = (
    "views",
    "arithmetic",
    "activations",
    "functions",
    "matrices",
    "creation",
    "casts",
    "slicing",
    "indexing",
    "logic",
    "reductions",
    "softmax",
    "normalization",
    "convolution",
    "pooling",
    "quantized",
    "channel_normalization",
    "movement",
    "ranking",
    "resize",
    "einsum",
    "recurrent",
    "chance",
    "sampling",
    "detection",
    "losses",
    "sequences",
    "spectral",
    "ml.features",
    "ml.categories",
    "ml.linear",
    "ml.trees",
    "ml.support_vectors",
    "ml.maps",
    "text.strings",
    "text.patterns",
    "text.ngrams",
    "text.hashing",
    "elsewhere",
    "attention",
    "rotary",
    "microsoft.activations",
    "microsoft.attention",
    "microsoft.block_quantized",
    "microsoft.experts",
    "microsoft.grouped_attention",
    "microsoft.normalization",
    "microsoft.products",
    "microsoft.quantized",
    "microsoft.quantized_layers",
    "retired",
)
_OPERATORS: dict[str, Operator] = {}
_UNDEFINED = Operator("Undefined")
_PLAIN_RESULTS = np.ndarray, list
_imported: set[str] = set()


def define(*operators: Operator) -> None:
    _OPERATORS.update((operator.name, operator) for operator in operators)


def lookup(op_type: str, domain: str = "") -> Operator | None:
    name = op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"
    if name not in _OPERATORS and domain != GROUP_DOMAIN and len(_imported) < len(_FAMILIES):
        _import_until(name)
    return _OPERATORS.get(name)


def custom_names() -> set[str]:
    """The operators that users have defined."""
    return {name for name, operator in list(_OPERATORS.items()) if operator.is_custom}


def standard_types(test: Callable[[Operator], object]) -> frozenset[str]:
    """The operators of the standard domain that pass the test."""
    _import_until(None)
    return frozenset(name for name, operator in _OPERATORS.items() if not operator.domain and test(operator))


def _import_until(name: str | None) -> None:
    for family in _FAMILIES:
        if name in _OPERATORS:
            return
        if family not in _imported:
            importlib.import_module(f"graphweld.operators.{family}")
            _imported.add(family)


def bind(op: Op) -> Implementation | None:
    """The host implementation of `op`, or None if there is none."""
    operator = lookup(op.type, op.domain)
    compute = operator.bind(op) if operator and operator.bind else None
    if operator is None or compute is None:
        return None
    count = op.output_count

    def run_one(*inputs: Any) -> Sequence[Any]:
        result = compute(*inputs)
        return (result if type(result) in _PLAIN_RESULTS else _as_value(result),)

    def run_many(*inputs: Any) -> Sequence[Any]:
        return [_as_value(result) for result in compute(*inputs)[:count]]

    run = run_many if operator.many else run_one
    return run if op.layout is None else lambda *inputs: run(*op.arrange(inputs, np.asarray))


def record_of(op: Op) -> Operator:
    """An operator that nobody defined has a record with no rules and no traits."""
    return lookup(op.type, op.domain) or _UNDEFINED


def is_deterministic(op: Op) -> bool:
    """Whether equal inputs always give equal outputs, so that `op` may be folded or merged."""
    operator = lookup(op.type, op.domain)
    return operator is None or not (operator.random(op) if callable(operator.random) else operator.random)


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
