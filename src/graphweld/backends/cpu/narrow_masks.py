"""Keeps the mask of an attention in its smallest broadcast form.

Exporters blow a padding mask of [B,1,1,S] up to [B,1,S,S], with Expand or by And with a tensor that is true
everywhere. The scores have those axes anyway, so the mask need not.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.attention import is_scores, leads_to_softmax
from graphweld.backends.cpu.common.epilogues import product_behind
from graphweld.backends.cpu.common.operands import is_elementwise, operand, operands, scalar_of
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.backends.cpu.common.sizes import broadcast, covers, same_size, same_sizes
from graphweld.rules import (
    ELEMENTWISE,
    RESHAPES,
    Builder,
    Chain,
    Dim,
    Step,
    Subgraph,
    constant_of,
    implementation_of,
    is_op,
    producer_of,
    remove_dead_nodes,
    sizes_of,
)

_DEEPEST = 16


@dataclass(frozen=True, eq=False)
class _Form:
    """How to get what broadcasts to a value: from an existing `value`, an `array`, or `node` applied to `parts`."""

    sizes: tuple[Dim | None, ...] | None
    value: ir.Value | None = None
    array: np.ndarray | None = None
    node: ir.Node | None = None
    parts: tuple["_Form", ...] = ()

    def is_number(self, number: float) -> bool:
        return self.array is not None and self.array.size == 1 and bool(self.array.item() == number)


class NarrowMasks(Rewrite):
    """Drops the repeated axes of what is added to attention scores, and a mask that masks nothing."""

    name = "narrow_masks"

    # Every layer of a model reads the same mask.
    _built: dict[tuple[ir.Node, tuple[Dim | None, ...] | None], ir.Value]

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        self._built = {}

    def post_partition(self, model: ir.Model) -> None:
        del self._built
        remove_dead_nodes(model.graph)

    def create_selector(self) -> Chain:
        return Chain(Step("Add", "Sub", "Where", where=lambda node: _narrowed(node) is not None))

    def create_node(self, subgraph: Subgraph) -> ir.Value | None:
        form = _narrowed(subgraph.nodes[0])
        return (
            self.decline("its mask is narrow already")
            if form is None
            else self._build(Builder(subgraph.nodes[0]), form)
        )

    def _build(self, build: Builder, form: _Form) -> ir.Value:
        if form.value is not None:
            return form.value
        if form.array is not None:
            return build.constant(form.array)
        assert form.node is not None
        key = form.node, form.sizes
        if key not in self._built:
            self._built[key] = build.repeat(form.node, [self._build(build, part) for part in form.parts])[0]
        return self._built[key]


def _narrowed(node: ir.Node) -> _Form | None:
    """A form of the node that gives the same result from a smaller mask."""
    if not is_elementwise(node) or not leads_to_softmax(node):
        return None
    scores = next((value for value in operands(node) if (found := product_behind(value)) and is_scores(found)), None)
    if scores is None:
        return None
    known = {scores: _Form(sizes_of(scores), scores)}
    parts = [_form_of(value, node.graph, known, _DEEPEST) for value in operands(node)]
    for value, part in zip(operands(node), parts, strict=True):
        if part.value is not value and not _makes_up_for(sizes_of(scores), sizes_of(value), part.sizes):
            return None
    form = _combined(node, parts)
    is_needless = form.value is scores and same_sizes(form.sizes, sizes_of(node.outputs[0]))
    return form if is_needless or form.node is node else None


def _makes_up_for(
    scores: tuple[Dim | None, ...] | None, old: tuple[Dim | None, ...] | None, new: tuple[Dim | None, ...] | None
) -> bool:
    """Whether the scores have every axis that the mask loses."""
    if old is None or new is None:
        return False
    new = (1,) * (len(old) - len(new)) + new
    return covers(scores, [1 if same_size(before, after) else before for before, after in zip(old, new, strict=True)])


def _form_of(value: ir.Value, graph: object, known: dict[ir.Value, _Form], depth: int) -> _Form:
    if value not in known:
        known[value] = _find_form(value, graph, known, depth) or _Form(sizes_of(value), value)
    return known[value]


def _find_form(value: ir.Value, graph: object, known: dict[ir.Value, _Form], depth: int) -> _Form | None:
    if (array := constant_of(value)) is not None:
        smallest = _without_repeats(array)
        return _Form(smallest.shape, value if smallest.size == array.size else None, smallest)
    node = value.producer()
    if node is None or node.domain != "" or node.graph is not graph or depth == 0:
        return None
    if node.op_type == "Expand":
        return _form_of(operand(node, 0), graph, known, depth - 1)
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return _Form((), array=np.zeros((), np.float32) if fill is None else fill.numpy().reshape(()))
    if node.op_type in ("GreaterOrEqual", "Less") and _is_position(node.inputs[0]) and scalar_of(node.inputs[1]) == 0:
        return _Form((), array=np.array(node.op_type == "GreaterOrEqual"))
    if node.op_type in ("Slice", "Transpose", *RESHAPES):
        array = _form_of(operand(node, 0), graph, known, depth - 1).array
        return _Form((), array=array.reshape(())) if array is not None and array.size == 1 else None
    if node.op_type in ELEMENTWISE and node.op_type not in ("Clip", "PRelu") and "broadcast" not in node.attributes:
        return _combined(node, [_form_of(read, graph, known, depth - 1) for read in operands(node)])
    return None


def _combined(node: ir.Node, parts: list[_Form]) -> _Form:
    unchanged = _Form(sizes_of(node.outputs[0]), node.outputs[0])
    if all(part.array is not None and part.array.size == 1 for part in parts) and (compute := implementation_of(node)):
        with np.errstate(all="ignore"):
            (array,) = compute(*(part.array for part in parts))
        return _Form(array.shape, array=array)
    if is_op(node, "Where") and (parts[0].is_number(0) or parts[0].is_number(1)):
        return parts[1 if parts[0].is_number(1) else 2]
    # Adding zero turns -0 into 0, which no softmax can tell.
    neutral = {"Add": 0, "And": 1, "Or": 0}.get(node.op_type)
    for index, part in enumerate(parts):
        if neutral is not None and part.is_number(neutral):
            return parts[1 - index]
    shapes = [part.sizes for part in parts if part.sizes is not None]
    if len(shapes) < len(parts) or all(part.value is value for part, value in zip(parts, node.inputs, strict=True)):
        return unchanged
    return _Form(broadcast(*shapes), node=node, parts=tuple(parts))


def _without_repeats(array: np.ndarray) -> np.ndarray:
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _is_position(value: ir.Value | None) -> bool:
    """Whether the value counts up from a number that is not negative."""
    while view := producer_of(value, "Reshape", "Unsqueeze"):
        value = view.inputs[0]
    counter = producer_of(value, "Range")
    start, step = (None, None) if counter is None else (scalar_of(counter.inputs[0]), scalar_of(counter.inputs[2]))
    return start is not None and step is not None and start >= 0 and step > 0
