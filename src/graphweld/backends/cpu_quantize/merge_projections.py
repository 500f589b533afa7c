"""Runs int8 dense layers that read one tensor, such as the projections to queries, keys and values, as one product."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import ends_fusion
from graphweld.backends.cpu.common.operands import other_operand
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.backends.cpu_quantize.codings import Weights, coding_of, weights_of
from graphweld.backends.cpu_quantize.constants import is_int8_layer
from graphweld.backends.cpu_quantize.conversions import dequantize
from graphweld.rules import (
    Builder,
    Chain,
    Feature,
    Step,
    Subgraph,
    allows,
    constant_of,
    graphs_within,
    is_op,
    only_reader,
    producer_of,
    remove_dead_nodes,
)


@dataclass(frozen=True)
class _Projection:
    nodes: tuple[ir.Node, ...]
    weights: Weights
    bias: np.ndarray

    @property
    def width(self) -> int:
        return len(self.bias)


@dataclass
class _Family:
    """`results` exist once the first member has been rewritten."""

    members: list[_Projection] = field(default_factory=list)
    results: dict[ir.Node, ir.Value] = field(default_factory=dict)


class MergeQuantizedProjections(Rewrite):
    """Turns sibling int8 dense layers into one MatMul, one Add and a Split."""

    name = "merge_quantized_projections"

    _families: dict[ir.Node, _Family]

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        families: dict[Hashable, _Family] = {}
        for graph in graphs_within(model.graph):
            for projection in filter(None, map(_projection_at, graph)):
                source, codes = projection.nodes[0].predecessors()[0], projection.weights.codes
                key = (graph, source.inputs[0], coding_of(source) or tuple(source.inputs), len(codes), codes.dtype)
                families.setdefault(key, _Family()).members.append(projection)
        merged = [family for family in families.values() if len(family.members) > 1]
        self._families = {node: family for family in merged for member in family.members for node in member.nodes}

    def post_partition(self, model: ir.Model) -> None:
        del self._families
        remove_dead_nodes(model.graph)

    def create_selector(self) -> Chain:
        is_member = self._families.__contains__
        return Chain(Step("MatMul", where=is_member), Step("Add", where=is_member, optional=True))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        product = subgraph.nodes[0]
        family = self._families[product]
        if not family.results:
            products = [member.nodes[0] for member in family.members]
            family.results.update(zip(products, _merge(family.members, product), strict=True))
        return family.results[product]


def _projection_at(product: ir.Node) -> _Projection | None:
    """Describe the layer, unless more could fuse with it, which the Split would prevent."""
    if not is_op(product, "MatMul") or not is_int8_layer(product) or not allows(product, Feature.CHANNEL_SCALES):
        return None
    weights = weights_of(producer_of(product.inputs[1]))
    assert weights is not None
    nodes, bias = [product], np.zeros(weights.codes.shape[1], np.float32)
    if (add := only_reader(product.outputs[0])) is not None and is_op(add, "Add"):
        given = constant_of(other_operand(add, product.outputs[0]))
        if given is None or given.shape != bias.shape:
            return None
        nodes, bias = [product, add], given
    if not ends_fusion(nodes[-1].outputs[0]):
        return None
    return _Projection(tuple(nodes), weights, bias)


def _merge(members: list[_Projection], first: ir.Node) -> list[ir.Value]:
    build = Builder(first)
    weights = dequantize(
        build,
        np.concatenate([member.weights.codes for member in members], axis=1),
        np.concatenate([np.broadcast_to(member.weights.scales, member.width) for member in members]),
        np.concatenate([np.broadcast_to(member.weights.zero_points, member.width) for member in members]),
        axis=1,
    )
    value = build.op("MatMul", first.inputs[0], weights, name=first.name)
    if (bias := np.concatenate([member.bias for member in members])).any():
        value = build.op("Add", value, bias, name=f"{first.name}_bias")
    widths = [member.width for member in members]
    return list(build.ops("Split", [value, widths], len(widths), name=f"{first.name}_split", axis=-1))
