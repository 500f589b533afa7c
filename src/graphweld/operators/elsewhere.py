"""Operators that others compute: the runtime runs control flow, and ONNX's reference evaluator the rest."""

from graphweld.operators.record import Operator
from graphweld.operators.registry import define

CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")

define(
    # A body can read anything, so no list of inputs decides the shapes.
    *(Operator(name, data_dependent=True) for name in CONTROL_FLOW),
    Operator("ImageDecoder", controls=(0,), data_dependent=True),
    Operator("Unpack", controls=(1,)),
)
