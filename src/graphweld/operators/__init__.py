"""What each operator means: one `Operator` record for each, in a file for its family."""

from graphweld.operators.op import Op
from graphweld.operators.record import Numerics, Operator, View
from graphweld.operators.registry import Implementation, bind, is_deterministic, lookup, record_of, standard_types

__all__ = [
    "Implementation",
    "Numerics",
    "Op",
    "Operator",
    "View",
    "bind",
    "is_deterministic",
    "lookup",
    "record_of",
    "standard_types",
]
