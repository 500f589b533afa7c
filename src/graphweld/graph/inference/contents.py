"""Follows the values of small tensors, above all through the arithmetic that exporters do on shapes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.inference.facts import LARGEST_CONTENT, Call, Fact
from graphweld.operators import bind, is_deterministic, record_of
from graphweld.operators.sizes import (
    Size,
    UnknownError,
    product,
)

_FOLLOWED_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def contents_of(call: Call, outputs: Sequence[Fact]) -> Sequence[np.ndarray | None]:
    """Return the values of a standard operator's outputs, whose types and shapes are given."""
    if call.op.type == "Shape":
        return [_settle(call.shape()[call.attribute("start", 0) : call.attribute("end")], outputs[0])]
    if call.op.type == "Size":
        return [_settle(product(call.shape()), outputs[0])]
    # Quantized weights must stay quantized, however small they are.
    if call.op.type == "DequantizeLinear":
        return []
    given = [fact for fact in call.inputs if fact is not None]
    if all(fact.content is None for fact in given) or not all(map(_is_small, outputs)):
        return []
    if all(fact.constant is not None for fact in given):
        return _evaluate(call, [fact and fact.constant for fact in call.inputs]) if is_deterministic(call.op) else []
    if any(fact.dtype not in _FOLLOWED_TYPES for fact in (*given, *outputs)):
        return []
    return [_settle(result, output) for result, output in zip(_follow(call, outputs[0]), outputs, strict=True)]


def _follow(call: Call, output: Fact) -> Sequence[Any]:
    operator = record_of(call.op)
    if operator.view is not None or call.op.type in ("Concat", "Gather"):
        count = len(call.inputs) if call.op.type == "Concat" else 1
        controls = [fact and fact.constant for fact in call.inputs[count:]]
        if any(fact and fact.constant is None for fact in call.inputs[count:]):
            raise UnknownError
        return _evaluate(call, [*(_elements(call.fact(index)) for index in range(count)), *controls])
    operands = [_elements(call.fact(index)) for index in range(len(call.inputs))]
    if call.op.type == "Cast" and ir.DataType.BOOL not in (call.fact(0).dtype, output.dtype):
        return operands
    if call.op.type == "ReduceProd" and not any(dim != 1 for dim in output.shape or ()):
        return [product(operands[0].flat)]
    combine = operator.on_sizes
    if combine is None:
        raise UnknownError

    def apply(*items: Any) -> Any:
        return None if any(item is None for item in items) else combine(*items)

    return [np.frompyfunc(apply, len(operands), 1)(*operands)]


def _evaluate(call: Call, operands: Sequence[Any]) -> Sequence[Any]:
    compute = bind(call.op)
    if compute is None:
        raise UnknownError
    with np.errstate(all="ignore"):
        return compute(*operands)


def _is_small(fact: Fact) -> bool:
    plain = fact.container is None and fact.dtype not in (None, ir.DataType.STRING)
    return plain and fact.static_shape is not None and math.prod(fact.static_shape) <= LARGEST_CONTENT


def _elements(fact: Fact) -> np.ndarray:
    if fact.content is not None:
        return fact.content.astype(object)
    if not _is_small(fact):
        raise UnknownError
    return np.full(fact.static_shape or (), None)


def _settle(result: Any, output: Fact) -> np.ndarray:
    """Return an array of the output's own type if no symbol is left."""
    assert output.dtype is not None
    array = np.array(result, object).reshape(output.static_shape or ())
    if any(item is None or isinstance(item, Size) for item in array.flat):
        return array
    return array.astype(output.dtype.numpy())
