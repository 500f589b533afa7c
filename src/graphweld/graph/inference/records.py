"""Applies the type and shape rules of an operator's record."""

import contextlib
from collections.abc import Sequence

import onnx_ir as ir

from graphweld.graph.inference.control_flow import Results
from graphweld.graph.inference.facts import RULE_ERRORS, Call, Fact
from graphweld.operators import Operator
from graphweld.operators.shapes import PartialShape, broadcast_shape


def apply_record(operator: Operator, call: Call) -> Results:
    count = call.op.output_count
    shapes: Sequence[PartialShape | None] = ()
    with contextlib.suppress(*RULE_ERRORS):
        if operator.shapes is not None:
            shapes = operator.shapes(call)
        else:
            shapes = [(operator.shape or broadcast_shape)(call)] * count
    sources = operator.types(call) if callable(operator.types) else operator.types
    return [
        (Fact(_type_of(call, sources[min(index, len(sources) - 1)])), shapes[index] if index < len(shapes) else None)
        for index in range(count)
    ]


def _type_of(call: Call, source: int) -> ir.DataType | None:
    # A type is a member of an enumeration, and a position is a plain integer.
    return call.fact(source).dtype if type(source) is int else ir.DataType(source)
