"""Replaces products by MatMulNBits, and embeddings by GatherBlockQuantized."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphweld.graph.cleanup import discard
from graphweld.graph.names import Names
from graphweld.graph.queries import all_graphs, defined_values, input_at
from graphweld.operators.signatures import MICROSOFT
from graphweld.quantization.weight_only.blocks import Blocks
from graphweld.quantization.weight_only.sites import Site


class Rewriter:
    """Constants go in the main graph, where the branches of an If share them."""

    def __init__(self, model: ir.Model, bits: int, block_size: int, accuracy_level: int) -> None:
        self._model, self._level = model, accuracy_level
        self._format = {"bits": bits, "block_size": block_size}
        graphs = list(all_graphs(model))
        self._node_names = Names(node.name for graph in graphs for node in graph)
        self._value_names = Names(value.name for graph in graphs for value in defined_values(graph))

    def replace(self, sites: Sequence[Site], blocks: Blocks) -> None:
        """All the sites read the same matrix."""
        self._model.opset_imports.setdefault(MICROSOFT, 1)
        has_product = not all(site.is_table for site in sites)
        stem, flat = sites[0].source.name, blocks.codes.reshape(len(blocks.codes), -1)
        codes = self._constant(f"{stem}_Q{self._format['bits']}", blocks.codes if has_product else flat)
        scales = self._constant(f"{stem}_scales", blocks.scales)
        for site in sites:
            node, table = site.node, codes
            if site.is_table:
                if has_product:
                    table = self._add(node, "Reshape", [codes, self._constant(f"{stem}_shape", np.array(flat.shape))])
                inputs = [table, node.inputs[1], scales]
                result = self._take_place(node, "GatherBlockQuantized", inputs, gather_axis=0, quantize_axis=1)
            else:
                result = self._product(site, codes, scales)
            old = node.outputs[0]
            result.name, result.type, result.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(result, replace_graph_outputs=True)
            discard(node)

    def _product(self, site: Site, codes: ir.Value, scales: ir.Value) -> ir.Value:
        node, (width, depth) = site.node, site.shape

        def times(value: ir.Value, attribute: str) -> ir.Value:
            factor = np.array(node.attributes.get_float(attribute, 1.0), site.tensor.dtype.numpy())
            return value if factor == 1 else self._add(node, "Mul", [value, self._constant(attribute, factor)])

        data = node.inputs[0]
        if node.attributes.get_int("transA", 0):
            data = self._add(node, "Transpose", [data])
        inputs = [data, codes, scales]
        result = times(
            self._take_place(node, "MatMulNBits", inputs, K=depth, N=width, accuracy_level=self._level), "alpha"
        )
        if (bias := input_at(node, 2)) is None or node.attributes.get_float("beta", 1.0) == 0:
            return result
        return self._add(node, "Add", [result, times(bias, "beta")])

    def _take_place(self, node: ir.Node, op_type: str, inputs: list[ir.Value | None], **attributes: int) -> ir.Value:
        """The new node has the old one's name, so that reports still show it."""
        return self._add(node, op_type, inputs, self._format | attributes, domain=MICROSOFT, name=node.name)

    def _add(
        self, anchor: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], *attributes: Any, **labels: Any
    ) -> ir.Value:
        labels.setdefault("name", self._node_names.fresh(f"{anchor.name}/{op_type}"))
        node = ir.node(op_type, inputs, *attributes, **labels)
        node.outputs[0].name = self._value_names.fresh(f"{node.name}_output")
        assert anchor.graph is not None
        anchor.graph.insert_before(anchor, node)
        return node.outputs[0]

    def _constant(self, wish: str, array: np.ndarray) -> ir.Value:
        name = self._value_names.fresh(wish)
        value = ir.val(name, const_value=ir.tensor(array, name=name))
        self._model.graph.register_initializer(value)
        return value
