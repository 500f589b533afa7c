"""Takes the rows that are read before the layers that make them, and not after.

    x -> MatMul -> Add -> LayerNormalization -> Gather(0)    becomes    x -> Gather(0) -> MatMul -> Add -> ...

The selection passes through the query side of attention too, so a classifier computes its last layer, bar the keys and
values, for the first token only.
"""

import heapq
from typing import Any

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import FLOAT, is_weight, operand
from graphweld.backends.cpu.common.rules import QuietChain, Rewrite
from graphweld.backends.cpu.skipping.places import Place, free_axes, is_per_tensor, relocate, row_use
from graphweld.backends.cpu.skipping.selections import Selection, selection_of
from graphweld.rules import (
    RESHAPES,
    Builder,
    Chain,
    Dim,
    Editor,
    Step,
    Subgraph,
    UnknownError,
    exact_quotient,
    is_op,
    only_reader,
    refresh,
)

# Of a free number of rows, taking this many or fewer is presumed to leave most of them unread.
_FEW = 32

# For each node that the selection passes, where the rows are in its output and in each input that has them.
Route = dict[ir.Node, tuple[Place, list[Place | None]]]


class SkipUnreadRows(Rewrite):
    """Moves a Gather or Slice of a few rows up through the layers that treat each row alone."""

    name = "skip_unread_rows"
    recursive = False

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        self._editor: Editor | None = None
        self._order: dict[ir.Node, int] = {}
        self._changed = False

    def create_selector(self) -> Chain:
        return QuietChain(Step("Gather", "Slice", where=_takes_few_rows))

    def create_node(self, subgraph: Subgraph) -> ir.Value | None:
        (node,) = subgraph.nodes
        if self._editor is None:
            self._editor = Editor(subgraph.model)
            self._editor.sweep([])
            self._order = {member: position for position, member in enumerate(subgraph.model.graph)}
        selection = selection_of(node)
        assert selection is not None
        mover = _Mover(self._editor, node, selection)
        route = mover.find_route(self._order)
        if not any(row_use(self._editor, member).has_product for member in route):
            return self.decline("no product of matrices is computed for these rows alone")
        self._changed = True
        try:
            return mover.move(route)
        except UnknownError:
            return self.decline("a Reshape on the way has a size that is not known")

    def post_partition(self, model: ir.Model) -> None:
        self._editor, self._order = None, {}
        if self._changed:
            refresh(model)


def _takes_few_rows(node: ir.Node) -> bool:
    selection = selection_of(node)
    if selection is None:
        return False
    value = operand(node, 0)
    if value.dtype != FLOAT or value.producer() is None or value.shape is None or only_reader(value) is not node:
        return False
    count = value.shape[selection.axis]
    if isinstance(count, int):
        return 0 < 2 * len(selection.rows(count)) <= count
    return 0 < len(selection.rows(2**30)) <= _FEW


class _Mover:
    def __init__(self, editor: Editor, node: ir.Node, selection: Selection) -> None:
        self._editor, self._node, self._selection = editor, node, selection
        shape = editor.fact(operand(node, 0)).shape
        self._count: Dim = shape[selection.axis] if shape else 0
        self._narrowed: dict[tuple[ir.Value, Place], ir.Value] = {}
        # A value that has the selected rows, and their axis, to read their number from.
        self._sample: tuple[ir.Value, int] | None = None

    def find_route(self, order: dict[ir.Node, int]) -> Route:
        """Walk up from the last node to the first, so that all of a value's readers have been decided before it."""
        route: Route = {}
        wanted: dict[tuple[ir.Node, int], Place | None] = {(self._node, 0): Place(self._selection.axis)}
        pending = [(0, operand(self._node, 0).producer())] if self._count else []
        queued = set()
        while pending:
            node = heapq.heappop(pending)[1]
            assert node is not None
            result = node.outputs[0]
            places = {wanted.get((reader, index)) for reader, index in result.uses()}
            place = places.pop() if len(places) == 1 and not result.is_graph_output() else None
            sources = None if place is None else self._sources(node, place)
            if place is None or sources is None:
                continue
            route[node] = place, sources
            for index, (value, source) in enumerate(zip(node.inputs, sources, strict=True)):
                wanted[node, index] = source
                producer = value.producer() if value and source else None
                if producer in order and producer not in queued:
                    queued.add(producer)
                    heapq.heappush(pending, (-order[producer], producer))
        return dict(reversed(route.items()))

    def _sources(self, node: ir.Node, place: Place) -> list[Place | None] | None:
        """Where the rows are in each input, or None if the node mixes them."""
        result = self._editor.fact(node.outputs[0]).shape
        shapes = [self._editor.fact(value).shape if value else None for value in node.inputs]
        if result is None or is_op(node, "Expand", "Split") or is_weight(node.outputs[0]):
            return None
        if is_op(node, *RESHAPES):
            source = relocate(place, self._count, result, shapes[0] or ())
            return [source, *[None] * (len(shapes) - 1)] if source else None
        sources: list[Place | None] = []
        for index, (value, shape) in enumerate(zip(node.inputs, shapes, strict=True)):
            axes = {} if value is None else free_axes(self._editor, node, index)
            axis = next((axis for axis, target in axes.items() if target == place.axis), None)
            if value is not None and shape is None:
                return None
            if axis is None or shape is None or shape[axis] == 1:
                sources.append(None)
            # Cutting the weights at run time would lose their packing.
            elif shape[axis] != result[place.axis] or (is_op(node, "MatMul") and is_weight(value)):
                return None
            else:
                sources.append(Place(axis, place.outer))
        return sources if any(sources) else None

    def move(self, route: Route) -> ir.Value:
        for node, (place, sources) in route.items():
            build = self._editor.after(node)
            pairs = zip(node.inputs, sources, strict=True)
            inputs = [self._narrow(build, value, source) if value and source else value for value, source in pairs]
            if is_op(node, *RESHAPES) and inputs[0] is not None:
                result = build.reshape(inputs[0], self._narrow_shape(build, node.outputs[0], place))
            else:
                result = build.repeat(node, inputs)[0]
            self._narrowed[node.outputs[0], place] = result
        axis = self._selection.axis
        result = self._narrowed[operand(self._node, 0), Place(axis)]
        return self._editor.after(self._node).squeeze(result, [axis] if self._selection.drops_axis else [])

    def _narrow(self, build: Builder, value: ir.Value, place: Place) -> ir.Value:
        if (value, place) not in self._narrowed:
            producer = value.producer()
            if producer is not None and is_per_tensor(self._editor, producer):
                # A quantized layer is recognized by the DequantizeLinear right before it.
                source = self._narrow(build, operand(producer, 0), place)
                self._narrowed[value, place] = build.repeat(producer, [source, *producer.inputs[1:]])[0]
            else:
                self._narrowed[value, place] = self._select(build, value, place)
        return self._narrowed[value, place]

    def _select(self, build: Builder, value: ir.Value, place: Place) -> ir.Value:
        shape, axis = build.shape(value), place.axis
        merged = shape[axis] != self._count
        apart = value
        if merged:
            inner = exact_quotient(shape[axis], place.outer * self._count)
            assert inner is not None
            apart = build.reshape(value, [*shape[:axis], place.outer, self._count, inner, *shape[axis + 1 :]])
        rows = self._selection.apply(build, apart, axis + merged)
        self._sample = self._sample or (rows, axis + merged)
        return build.reshape(rows, self._narrow_shape(build, value, place)) if merged else rows

    def _narrow_shape(self, build: Builder, value: ir.Value, place: Place) -> list[Dim | ir.Value]:
        shape: list[Dim | ir.Value] = list(build.shape(value))
        others = exact_quotient(build.shape(value)[place.axis], self._count)
        assert self._sample is not None and others is not None
        taken = build.shape(self._sample[0])[self._sample[1]]
        if isinstance(taken, int):
            shape[place.axis] = others * taken
        else:
            shape[place.axis] = build.op("Mul", build.size(*self._sample), build.sizes([others]))
        return shape
