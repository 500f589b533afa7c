"""Decides which layers run in 8 bits, which tensors are stored so, and who reads them so."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from graphweld.backends.cpu.common.operands import operand
from graphweld.backends.cpu_quantize.alignment import MOVERS
from graphweld.graph.dependence import shape_derived
from graphweld.graph.queries import constant_of, graphs_within, is_op, producer_of
from graphweld.operators.kinds import SHAPE_READERS
from graphweld.quantization.layers import Layer, as_layer, is_embedding
from graphweld.rules import only_reader

# These have no weights, but can pass 8-bit tensors from one layer to the next.
_CARRIERS = (*MOVERS, "Add", "AveragePool", "GlobalAveragePool", "Mul", "Sum")
# One 8-bit instruction sums four products, so a shorter sum gains nothing.
_SHORTEST_SUM = 4
# A look-up is no faster in 8 bits. It pays by shrinking the model, so only if the table is large.
_SMALLEST_EMBEDDING = 1 << 20


@dataclass
class Site:
    """An activation that is stored in 8 bits. `axis` is that of its channels, if all layers agree on one."""

    value: ir.Value
    axis: int | None
    layers: list[Layer] = field(default_factory=list)
    carriers: list[ir.Node] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.value.name or ""

    @property
    def smoothable(self) -> bool:
        return self.axis == -1


@dataclass
class Plan:
    sites: dict[ir.Value, Site] = field(default_factory=dict)
    embeddings: list[ir.Node] = field(default_factory=list)

    @property
    def layers(self) -> list[Layer]:
        return [layer for site in self.sites.values() for layer in site.layers]

    @property
    def nodes(self) -> list[ir.Node]:
        """Every node that the plan touches."""
        carriers = [node for site in self.sites.values() for node in site.carriers]
        return list(dict.fromkeys([*self.embeddings, *(layer.node for layer in self.layers), *carriers]))

    def site_of(self, value: ir.Value) -> Site:
        if value not in self.sites:
            axes = {layer.data_axis for layer in _layers_reading(value)}
            self.sites[value] = Site(value, axes.pop() if len(axes) == 1 else None)
        return self.sites[value]


def make_plan(model: ir.Model, mode: str, excluded: Collection[str], calibrated: bool) -> Plan:
    """Calibration cannot see into control-flow bodies, and without it only the inputs of layers get ranges."""
    graphs = [model.graph] if calibrated else graphs_within(model.graph)
    nodes = [node for graph in graphs for node in graph if node.name not in excluded]
    layers = [layer for layer in map(as_layer, nodes) if layer is not None]
    plan = Plan(embeddings=[node for node in nodes if is_embedding(node) and (mode == "full" or _is_large(node))])
    for layer in layers if mode == "full" else _those_that_pay(layers):
        plan.site_of(layer.data).layers.append(layer)
    if calibrated and mode == "full":
        _add_every_carrier(plan, nodes, shape_derived(model.graph))
    elif calibrated:
        _add_carriers_between_layers(plan, nodes)
    return plan


def _is_large(embedding: ir.Node) -> bool:
    table = constant_of(embedding.inputs[0])
    return table is not None and table.size >= _SMALLEST_EMBEDDING


def _those_that_pay(layers: list[Layer]) -> list[Layer]:
    """A depthwise convolution is bound by memory, so it gains only where its neighbours are in 8 bits too."""
    dense_enough = [layer.node for layer in layers if not layer.is_depthwise and _sum_length(layer) >= _SHORTEST_SUM]
    near = _reach(dense_enough, ir.Node.predecessors) | _reach(dense_enough, ir.Node.successors)
    chosen = set(dense_enough)
    return [layer for layer in layers if layer.node in (near if layer.is_depthwise else chosen)]


def _sum_length(layer: Layer) -> int:
    return layer.stored_weights.size // layer.stored_weights.shape[layer.weight_axis]


def _add_carriers_between_layers(plan: Plan, nodes: list[ir.Node]) -> None:
    """Let pools, sums and concatenations between convolutions work on 8 bits, where that spares a float tensor."""
    anchors = [layer.node for layer in plan.layers]
    between = _reach(anchors, ir.Node.predecessors) & _reach(anchors, ir.Node.successors)
    carriers = dict.fromkeys(node for node in nodes if node in between and _is_carrier(node))
    convolutions = {layer.node for layer in plan.layers if not layer.is_dense}

    def may_drop_float(value: ir.Value) -> bool:
        readers = [node for node in value.consumers() if not is_op(node, *SHAPE_READERS)]
        inner = producer_of(value) in between and not value.is_graph_output()
        return inner and all(node in carriers or node in convolutions for node in readers)

    for node in reversed(carriers):
        operands = [value for value in dict.fromkeys(node.inputs) if value is not None and may_drop_float(value)]
        if is_op(node, *MOVERS) and node.outputs[0] in plan.sites and may_drop_float(node.outputs[0]):
            for value in operands:
                plan.site_of(value)
        elif is_op(node, "Add", "Sum") and (shortcut := _shortcut_of(node, convolutions)) is not None:
            plan.site_of(shortcut)
    for site in plan.sites.values():
        if may_drop_float(site.value):
            site.carriers = [node for node in site.value.consumers() if node in carriers]


def _shortcut_of(node: ir.Node, convolutions: set[ir.Node]) -> ir.Value | None:
    """When two convolutions are summed, one adds the other's stored result. Store the one on the shortcut."""
    operands = [value for value in node.inputs if value is not None and only_reader(value) is node]
    producers = {producer: value for value in operands if (producer := value.producer()) in convolutions}
    if len(producers) != 2:
        return None
    return producers[max(producers, key=lambda conv: len(operand(conv, 0).consumers()))]


def _add_every_carrier(plan: Plan, nodes: list[ir.Node], known: set[ir.Value]) -> None:
    """Quantize every operand that is an activation, those of the products in attention included."""
    for node in nodes:
        operands = [value for value in dict.fromkeys(node.inputs) if value is not None]
        if not (_is_carrier(node) or is_op(node, "MatMul")) or any(value in known for value in operands):
            continue
        if any(is_op(reader, "Softmax") for reader in node.successors()) and not is_op(node, "MatMul"):
            continue  # a mask's huge values would leave no codes for the scores
        for value in operands:
            if value.dtype == ir.DataType.FLOAT and not any(layer.is_dense for layer in _layers_reading(value)):
                plan.site_of(value).carriers.append(node)


def _is_carrier(node: ir.Node) -> bool:
    return is_op(node, *_CARRIERS) and len(node.outputs) == 1 and node.outputs[0].dtype == ir.DataType.FLOAT


def _layers_reading(value: ir.Value) -> list[Layer]:
    return [layer for layer in map(as_layer, value.consumers()) if layer is not None and layer.data is value]


def _reach(starts: Iterable[ir.Node], neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    pending = list(starts)
    reached = set(pending)
    while pending:
        fresh = [node for node in neighbours(pending.pop()) if node not in reached]
        reached.update(fresh)
        pending.extend(fresh)
    return reached
