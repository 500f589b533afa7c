"""Runs block-quantized products that read one value, such as those for queries, keys and values, as one."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.backends.cpu.common.operands import FLOAT, is_elementwise
from graphweld.backends.cpu.common.rules import QuietChain, Rewrite
from graphweld.rules import (
    Builder,
    Chain,
    Step,
    Subgraph,
    constant_of,
    graphs_within,
    input_at,
    is_constant,
    objection_to,
    rank_of,
    release,
    remove_dead_nodes,
)

_PRODUCT = Step("com.microsoft::MatMulNBits")
_BLOCKS_OF_TERMS = 4


class MergeBlockProjections(Rewrite):
    """Turns sibling MatMulNBits into one and a Split, which costs no copy. A token then has fewer stages."""

    name = "merge_block_projections"

    _families: dict[ir.Node, list[ir.Node]]
    _results: dict[ir.Node, ir.Value]

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        siblings: dict[Hashable, list[ir.Node]] = {}
        for graph in graphs_within(model.graph):
            for node in filter(_PRODUCT.fits, graph):
                if layout := _layout_of(node):
                    siblings.setdefault((graph, node.inputs[0], layout), []).append(node)
        self._families = {node: family for family in siblings.values() if len(family) > 1 for node in family}
        self._results = {}

    def post_partition(self, model: ir.Model) -> None:
        del self._families, self._results
        remove_dead_nodes(model.graph)

    def create_selector(self) -> Chain:
        return QuietChain(Step(*_PRODUCT.op_types, where=self._families.__contains__))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (product,) = subgraph.nodes
        if product not in self._results:
            family = self._families[product]
            self._results.update(zip(family, _merge(family, product), strict=True))
        return self._results[product]


def _layout_of(product: ir.Node) -> Hashable | None:
    """What siblings must have in common. None for a product that has to stay alone, or has more to fuse."""
    result, columns = product.outputs[0], product.attributes.get_int("N", 0)
    if result.dtype != FLOAT or not rank_of(result) or columns < 1 or objection_to(product):
        return None
    if input_at(product, _BLOCKS_OF_TERMS) is not None or result.is_graph_output():
        return None
    if any(map(is_elementwise, result.consumers())) or not all(map(is_constant, filter(None, product.inputs[1:]))):
        return None
    arrays = [constant_of(input_at(product, position)) for position in range(1, 6)]
    if any(array is not None and (not array.size or array.size % columns) for array in arrays):
        return None
    attributes = sorted((name, item.value) for name, item in product.attributes.items() if name != "N")
    return *attributes, *(None if array is None else (array.dtype, array.size // columns) for array in arrays)


def _merge(family: list[ir.Node], first: ir.Node) -> list[ir.Value]:
    build, widths = Builder(first), [product.attributes.get_int("N", 0) for product in family]
    inputs = [first.inputs[0]]
    for position, value in enumerate(first.inputs[1:], 1):
        arrays = [array for product in family if (array := constant_of(input_at(product, position))) is not None]
        if value is None:
            inputs.append(None)
            continue
        merged = np.concatenate([array.ravel() for array in arrays]).reshape(-1, *arrays[0].shape[1:])
        inputs.append(build.constant(merged, f"{value.name}_merged"))
        for array in arrays:
            release(array)
    (product,) = build.repeat(first, inputs, N=sum(widths))
    axis = (rank_of(first.outputs[0]) or 0) - 1
    return list(build.ops("Split", [product, widths], len(widths), name=f"{first.name}_split", axis=axis))
