"""Spells an operator, given in its current form, for a model of an older operator set."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.queries import constant_of
from graphweld.operators.expansions import centered, unit_rows
from graphweld.operators.sizes import UnknownError
from graphweld.operators.terms import Term
from graphweld.operators.versions import MOVED_TO_INPUTS, SCALAR_ATTRIBUTES

if TYPE_CHECKING:
    from graphweld.graph.building import Operand

_END = np.iinfo(np.int64).max


def respell(
    op_type: str, operands: Sequence[Operand], attributes: dict[str, Any], opset: int
) -> tuple[Sequence[Operand], dict[str, Any]]:
    """The operands and attributes that the operator takes in this operator set."""
    since, names = MOVED_TO_INPUTS.get(op_type, (0, ()))
    if opset < since:
        if any(operand is not None for operand in operands[1 + len(names) :]):
            raise UnknownError(f"{op_type} takes only {', '.join(names)} before operator set {since}")
        moved = {
            name: _as_attribute(op_type, name, operand) for name, operand in zip(names, operands[1:], strict=False)
        }
        operands, attributes = operands[:1], {**attributes, **moved}
        if attributes.pop("noop_with_empty_axes", 0) and not attributes.get("axes"):
            raise UnknownError(f"{op_type} cannot reduce along no axes before operator set {since}")
    if op_type == "Split" and opset < 18:
        attributes = {**attributes, "num_outputs": None}
    return operands, attributes


def is_spelled_otherwise(node: ir.Node, opset: int) -> bool:
    """Whether a node in its current form may need another spelling in this operator set."""
    return any(opset < table[node.op_type][0] for table in (MOVED_TO_INPUTS, _FORMULAS) if node.op_type in table) or (
        node.op_type == "Split" and opset < 18
    )


def formula_for(
    op_type: str, attributes: dict[str, Any], opset: int, rank: Callable[[], int]
) -> Callable[..., Term] | None:
    """What stands in for an operator, or a use of one, that the operator set lacks. `rank` is its first input's."""
    since, formula = _FORMULAS.get(op_type, (0, None))
    if opset >= since or (op_type == "Shape" and not attributes):
        return None
    if (
        op_type in _ALONG_AN_AXIS
        and "axis" in attributes
        and (attributes["axis"] == -1 or attributes["axis"] == rank() - 1)
    ):
        return None
    return formula


def _as_attribute(op_type: str, name: str, operand: Operand) -> Any:
    if operand is None:
        return None
    value = operand.value if isinstance(operand, Term) else operand
    given = constant_of(value) if isinstance(value, ir.Value) else value
    if given is None:
        raise UnknownError(f"the {name} of {op_type} must be constant in the model's operator set")
    array = np.asarray(given)
    if name in SCALAR_ATTRIBUTES:
        return float(array.item())
    return array.item() if name == "k" else array.ravel().tolist() or None


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        gate = ((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh")
    else:
        gate = (x / math.sqrt(2)).apply("Erf")
    return x * (gate + 1) * 0.5


def _axes_from(x: Term, axis: int) -> range:
    return range(axis if axis < 0 else axis - x.rank, 0)


def _rms_norm(x: Term, scale: Term, axis: int = -1, epsilon: float = 1e-5) -> Term:
    return unit_rows(x, _axes_from(x, axis), epsilon) * scale


def _layer_norm(x: Term, scale: Term, bias: Term | None = None, axis: int = -1, epsilon: float = 1e-5) -> Term:
    scaled = _rms_norm(centered(x, _axes_from(x, axis)), scale, axis, epsilon)
    return scaled if bias is None else scaled + bias


def _shape(x: Term, start: int = 0, end: int = _END) -> Term:
    if end == (start + 1 or _END):
        return x.apply("Shape").apply("Gather", [start])
    return x.apply("Shape").apply("Slice", [start], [end], [0])


def _along_an_axis(op_type: str) -> Callable[..., Term]:
    """These used to work on all the axes from `axis` on, which is the same only for the last."""

    def formula(x: Term, axis: int = -1) -> Term:
        if axis == -1:
            return x.apply(op_type, axis=-1)
        order = list(range(x.rank))
        order[axis], order[-1] = order[-1], order[axis]
        return x.transpose(*order).apply(op_type, axis=x.rank - 1).transpose(*order)

    return formula


_ALONG_AN_AXIS = ("Hardmax", "LogSoftmax", "Softmax")

# The first operator set in which each can be written as it is.
_FORMULAS: dict[str, tuple[int, Callable[..., Term]]] = {
    **{op_type: (13, _along_an_axis(op_type)) for op_type in _ALONG_AN_AXIS},
    "Gelu": (20, _gelu),
    "GreaterOrEqual": (12, lambda left, right: (left > right) | left.equals(right)),
    "HardSwish": (14, lambda x: x * x.apply("HardSigmoid", alpha=1 / 6, beta=0.5)),
    "LayerNormalization": (17, _layer_norm),
    "LessOrEqual": (12, lambda left, right: (left < right) | left.equals(right)),
    "RMSNormalization": (23, _rms_norm),
    "Shape": (15, _shape),
}
