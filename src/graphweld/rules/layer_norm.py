"""A pattern for layer normalization, which exporters write as one operator from opset 17 on and spell out before."""

import copy

import onnx_ir as ir

from graphweld.graph.annotations import sizes_of
from graphweld.graph.queries import constant_of, input_at, is_read, rank_of
from graphweld.partitioner.patterns import Chain
from graphweld.partitioner.steps import OneOf, Operand, Step


class LayerNorm(Chain):
    """Matches a layer norm over the last axis, with the operands "scale" and "shift", each as long as a row.

    `source` is the pattern of what is normalized. By default it is the operand "input".
    """

    def __init__(self, source: Step | Operand | None = None) -> None:
        source = _named(source or Operand())
        scale, shift = Operand("scale"), Operand("shift")
        whole = Step("LayerNormalization", name="norm", inputs=[source, scale, shift], where=_is_over_rows)

        mean = Step("ReduceMean", name="mean", inputs=[source], where=_is_over_rows)
        centered = Step("Sub", name="centered", inputs=[source, mean])
        square = OneOf(
            Step("Pow", inputs=[centered, Operand(where=lambda value: _number_in(value) == 2)]),
            Step("Mul", inputs=[centered, centered]),
        )
        variance = Step("ReduceMean", inputs=[square], where=_is_over_rows)
        epsilon = Operand("epsilon", where=lambda value: _number_in(value) is not None)
        root = Step("Sqrt", inputs=[Step("Add", inputs=[variance, epsilon], commutative=True)])
        scaled = Step("Mul", inputs=[Step("Div", inputs=[centered, root]), scale], commutative=True)
        super().__init__(OneOf(whole, Step("Add", inputs=[scaled, shift], commutative=True)), where=_has_rows)

    @property
    def epsilon(self) -> float:
        if (norm := self["norm"]) is not None:
            return norm.attributes.get_float("epsilon", 1e-5)
        return _number_in(self["epsilon"]) or 0.0


def _named(source: Step | Operand) -> Step | Operand:
    """A name makes both places where the pattern reads the source match the same thing."""
    if source.name is not None:
        return source
    if isinstance(source, Operand):
        return Operand("input", source.where)
    source = copy.copy(source)
    source.name = "input"
    return source


def _number_in(value: ir.Value) -> float | None:
    array = constant_of(value) if sizes_of(value) in ((), (1,)) else None
    return None if array is None else float(array.item())


def _is_over_rows(node: ir.Node) -> bool | str:
    if node.op_type == "LayerNormalization":
        axes, fits = [node.attributes.get_int("axis", -1)], not any(map(is_read, node.outputs[1:]))
    else:
        given = constant_of(input_at(node, 1))
        axes = list(node.attributes.get_ints("axes", ())) if given is None else given.ravel().tolist()
        fits = node.attributes.get_int("keepdims", 1) == 1
    is_last = axes in ([-1], [(rank_of(node.inputs[0]) or 0) - 1])
    return (fits and is_last) or f"{node.name} does not give one result for the last axis alone"


def _has_rows(match: Chain) -> bool | str:
    row = (match["norm"] or match["mean"]).inputs[0]
    if match["centered"] is not None and match["centered"].inputs[0] is not row:
        return False
    width = (sizes_of(row) or ())[-1:]
    for value in match["scale"], match["shift"]:
        if width in ((), (None,)) or sizes_of(value) != width:
            return f"{value.name} is not as long as a row of {row.name}"
    return True
