"""Carries out a plan: puts QuantizeLinear and DequantizeLinear into the model, and makes the weights int8."""

import json
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphweld.graph.annotations import typed_like
from graphweld.graph.editing import Editor
from graphweld.graph.groups import REPLACES_KEY, original_names
from graphweld.graph.names import take_over
from graphweld.graph.queries import constant_of, input_at
from graphweld.quantization.layers import Layer
from graphweld.quantization.options import Options
from graphweld.quantization.plan import Plan, Site
from graphweld.quantization.scales import choose_coding, quantize_rows
from graphweld.quantization.table import Entry, Table


@dataclass(frozen=True)
class Weights:
    """A layer's weights as rows of codes, and what to add to its output to undo their mean error."""

    codes: np.ndarray
    scales: np.ndarray
    correction: np.ndarray | None

    def restored(self) -> np.ndarray:
        return self.codes * self.scales[:, None]


def quantize_weights(layer: Layer, entry: Entry | None, options: Options) -> Weights:
    rows = layer.rows()
    if entry is None:
        return Weights(*quantize_rows(rows, options.per_channel), None)
    divisors = np.float32(1) if entry.divisors is None else entry.divisors
    rows = rows * divisors
    bias, step = _bias_of(layer), choose_coding(entry.range, options.activations).scale
    codes, scales = quantize_rows(rows, options.per_channel, None if bias is None else bias.astype(float) / step)
    if not options.bias_correction or entry.means is None:
        return Weights(codes, scales, None)
    return Weights(codes, scales, layer.respond(rows - codes * scales[:, None], entry.means / divisors))


def _bias_of(layer: Layer) -> np.ndarray | None:
    place = layer.bias_place()
    bias = None if place is None else constant_of(place[0].inputs[place[1]])
    return None if bias is None else np.nan_to_num(bias.ravel(), posinf=0, neginf=0)


class Rewriter:
    """With no table, ranges are taken at run time. What is replaced stays behind, dead."""

    def __init__(self, model: ir.Model, table: Table | None, options: Options) -> None:
        self.editor = Editor(model, annotated=True)
        self._table, self._options = table, options
        self._entries: dict[ir.Value, Entry | None] = {}
        self._order = {node: index for index, node in enumerate(model.graph.all_nodes())}

    def round_activations(self, plan: Plan) -> None:
        """This comes first, while tensors still have the names that the table knows."""
        for value, site in plan.sites.items():
            self._entries[value] = None if self._table is None else self._table.entries[site.name]
            self._round_for_readers(site, self._entries[value])

    def quantize_constants(self, plan: Plan) -> None:
        for layer in plan.layers:
            self._quantize_layer(layer, self._entries[layer.data])
        tables: dict[object, tuple[ir.Value, ir.Value]] = {}
        for node in plan.embeddings:
            if (key := (node.inputs[0], node.graph)) not in tables:
                tables[key] = self._quantize_table(node)
            take_over(node.outputs[0], self._look_up(node, *tables[key]))

    def _round_for_readers(self, site: Site, entry: Entry | None) -> None:
        rounded: dict[ir.Graph | None, ir.Value] = {}
        for node in sorted([*(layer.node for layer in site.layers), *site.carriers], key=self._order.__getitem__):
            if node.graph not in rounded:
                rounded[node.graph] = self._round_activation(node, site.value, entry)
            for index, value in enumerate(node.inputs):
                if value is site.value:
                    node.replace_input_with(index, rounded[node.graph])

    def _round_activation(self, place: ir.Node, value: ir.Value, entry: Entry | None) -> ir.Value:
        """Add the tensor's way to 8 bits and back, and return where it ends."""
        build, name = self.editor.before(place), value.name
        if entry is None:
            coded = build.ops("DynamicQuantizeLinear", [value], 3, name=f"{name}_quantized")
            return build.op("DequantizeLinear", *coded, name=f"{name}_dequantized")
        if entry.divisors is not None:
            factors = build.constant(1 / entry.divisors, f"{name}_smoothing")
            value = typed_like(build.op("Mul", value, factors, name=f"{name}_smoothed"), value)
        arrays = choose_coding(entry.range, self._options.activations).arrays()
        scale, zero = build.constant(arrays[0], f"{name}_scale"), build.constant(arrays[1], f"{name}_zero_point")
        codes = build.op("QuantizeLinear", value, scale, zero, name=f"{name}_quantized")
        return build.op("DequantizeLinear", codes, scale, zero, name=f"{name}_dequantized")

    def _quantize_layer(self, layer: Layer, entry: Entry | None) -> None:
        build, node, name = self.editor.before(layer.node), layer.node, f"{layer.name}_weights"
        weights = quantize_weights(layer, entry, self._options)
        scales = weights.scales if self._options.per_channel else np.array(weights.scales[0])
        inputs = [
            build.constant(layer.as_stored(weights.codes), f"{name}_quantized"),
            build.constant(scales, f"{name}_scale"),
            build.constant(np.zeros(scales.shape, np.int8), f"{name}_zero_point"),
        ]
        axis = layer.weight_axis if scales.ndim else None
        node.replace_input_with(1, build.op("DequantizeLinear", *inputs, name=name, axis=axis))
        if weights.correction is not None:
            self._add_to_output(layer, weights.correction.astype(np.float32))

    def _add_to_output(self, layer: Layer, correction: np.ndarray) -> None:
        build, node, name = self.editor.before(layer.node), layer.node, f"{layer.name}_bias"
        if (place := layer.bias_place()) is not None:
            holder, index = place
            holder.replace_input_with(index, build.constant(constant_of(holder.inputs[index]) + correction, name))
        elif node.op_type != "MatMul" and input_at(node, 2) is None:
            node.attributes.pop("beta", None)
            node.resize_inputs(3)
            node.replace_input_with(2, build.constant(correction, name))
        else:
            spatial = (1,) * (layer.stored_weights.ndim - 2)
            bias = build.constant(correction.reshape(-1, *spatial), name)
            append_node(self.editor, node, f"{layer.name}_corrected", "Add", [node.outputs[0], bias])

    def _quantize_table(self, gather: ir.Node) -> tuple[ir.Value, ir.Value]:
        """Return an embedding table's codes, and a column with the scale of each row."""
        table = constant_of(gather.inputs[0])
        assert table is not None
        codes, scales = quantize_rows(table, per_channel=True)
        return (
            self.editor.before(gather).constant(codes, f"{gather.name}_table_quantized"),
            self.editor.before(gather).constant(scales[:, None], f"{gather.name}_table_scale"),
        )

    def _look_up(self, gather: ir.Node, codes: ir.Value, scales: ir.Value) -> ir.Value:
        """Restore only the rows that are asked for, as a DequantizeLinear before the Gather would do all."""
        build, name, indices = self.editor.before(gather), gather.name, gather.inputs[1]
        rows = build.op("Gather", codes, indices, name=f"{name}_codes")
        build.nodes[-1].metadata_props[REPLACES_KEY] = json.dumps(original_names(gather))
        one = build.constant(np.array(1, np.float32), f"{name}_unit")
        rows = build.op("DequantizeLinear", rows, one, name=f"{name}_dequantized")
        scales = build.op("Gather", scales, indices, name=f"{name}_scales")
        return typed_like(build.op("Mul", rows, scales, name=f"{name}_rows"), gather.outputs[0])


def append_node(editor: Editor, node: ir.Node, name: str, op_type: str, inputs: list[ir.Value]) -> None:
    """Put a new node after `node`, to stand in for its output, which may be among the `inputs`."""
    old = node.outputs[0]
    build = editor.after(node)
    take_over(old, typed_like(build.op(op_type, *inputs, name=name), old))
    for index, value in enumerate(inputs):
        build.nodes[0].replace_input_with(index, value)
