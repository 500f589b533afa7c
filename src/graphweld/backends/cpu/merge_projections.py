"""Runs dense layers that read one value, such as the projections to queries, keys and values, as one product."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.affine import (
    Affine,
    affine_after,
    channels_of,
    has_fixed_weights,
    matrix_of,
    scaled,
)
from graphweld.backends.cpu.common.epilogues import ends_fusion
from graphweld.backends.cpu.common.operands import FLOAT, operand, operands
from graphweld.backends.cpu.common.rules import Rewrite
from graphweld.rules import (
    Builder,
    Chain,
    Grow,
    Step,
    Subgraph,
    graphs_within,
    is_constant,
    is_op,
    only_reader,
    rank_of,
    stored_in_16_bits,
)


@dataclass
class _Family:
    """Each layer is a product and then its bias and scale. `results` exist once the first has been rewritten."""

    layers: list[list[ir.Node]]
    results: dict[ir.Node, ir.Value] = field(default_factory=dict)


class MergeProjections(Rewrite):
    """Turns sibling dense layers into one MatMul, one Add and a Split, which costs no copy."""

    name = "merge_projections"

    _families: dict[ir.Node, _Family]
    # Layers that share their weights, as ALBERT's do, share the merged ones too.
    _merged: dict[tuple[Any, ...], ir.Value]

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        siblings: dict[tuple[ir.Graph, ir.Value], list[list[ir.Node]]] = {}
        for graph in graphs_within(model.graph):
            for node in graph:
                if is_op(node, "MatMul", "Gemm") and (layer := _projection_from(node)):
                    siblings.setdefault((graph, operand(node, 0)), []).append(layer)
        families = [_Family(layers) for layers in siblings.values() if _can_merge(layers)]
        self._families = {node: family for family in families for layer in family.layers for node in layer}
        self._merged = {}

    def post_partition(self, model: ir.Model) -> None:
        del self._families, self._merged

    def create_selector(self) -> Chain:
        members = self._families
        tail = Grow(lambda node: node in members and not is_op(node, "MatMul", "Gemm"))
        return Chain(Step("MatMul", "Gemm", where=members.__contains__), tail)

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        product = subgraph.nodes[0]
        family = self._families[product]
        if not family.results:
            family.results.update(zip((layer[0] for layer in family.layers), self._merge(family, product), strict=True))
        return family.results[product]

    def _merge(self, family: _Family, first: ir.Node) -> list[ir.Value]:
        products = [layer[0] for layer in family.layers]
        affines = [found for layer in family.layers if isinstance(found := affine_after(layer[0], layer[1:]), Affine)]
        scales = [affine.scale for affine in affines]
        key = (first.graph, *map(_identity_of_weights, products), np.concatenate(scales).tobytes())
        build = Builder(first)
        if key not in self._merged:
            self._merged[key] = _merged_weights(build, products, scales, f"{first.name}_merged_weights")
        widths = [len(scale) for scale in scales]
        value = build.op("MatMul", first.inputs[0], self._merged[key], name=first.name)
        shift = np.concatenate([affine.shift for affine in affines]).astype(np.float32)
        if shift.any():
            bias = build.constant(shift, f"{first.name}_merged_bias")
            value = build.op("Add", value, bias, name=f"{first.name}_bias")
        axis = (rank_of(first.outputs[0]) or 0) - 1
        return list(build.ops("Split", [value, widths], len(widths), name=f"{first.name}_split", axis=axis))


def _projection_from(product: ir.Node) -> list[ir.Node] | None:
    """The layer's nodes, unless more could fuse with it, which the Split would prevent."""
    if product.outputs[0].dtype != FLOAT or not has_fixed_weights(product) or product.attributes.get_int("transA"):
        return None
    layer = [product]
    while len(layer) < 4 and (reader := only_reader(layer[-1].outputs[0])) and is_op(reader, "Add", "Div", "Mul"):
        if not any(map(is_constant, operands(reader))):
            return None
        layer.append(reader)
    if not ends_fusion(layer[-1].outputs[0]):
        return None
    return layer if isinstance(affine_after(product, layer[1:]), Affine) else None


def _can_merge(layers: list[list[ir.Node]]) -> bool:
    depths = {len(matrix_of(layer[0])) for layer in layers} if len(layers) > 1 else set()
    return len(depths) == 1 and all(channels_of(layer[0]) for layer in layers)


def _identity_of_weights(product: ir.Node) -> tuple[ir.Value, int]:
    return operand(product, 1), product.attributes.get_int("transB", 0)


def _merged_weights(build: Builder, products: list[ir.Node], scales: list[np.ndarray], name: str) -> ir.Value:
    """Those of a 16-bit model stay in 16 bits, unless they are scaled."""
    merged, stored = _side_by_side(products, scales), [stored_in_16_bits(product.inputs[1]) for product in products]
    types = {None if tensor is None else tensor.dtype for tensor in stored}
    if len(types) == 1 and (dtype := types.pop()) and all((scale == 1).all() for scale in scales):
        return build.cast(build.constant(merged.astype(dtype.numpy()), name), FLOAT)
    return build.constant(merged, name)


def _side_by_side(products: list[ir.Node], scales: list[np.ndarray]) -> np.ndarray:
    merged = np.empty((len(matrix_of(products[0])), sum(map(len, scales))), np.float32)
    start = 0
    for product, scale in zip(products, scales, strict=True):
        scaled(matrix_of(product), scale, out=merged[:, start : start + len(scale)])
        start += len(scale)
    return merged
