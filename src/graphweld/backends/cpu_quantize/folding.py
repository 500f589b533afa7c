"""The post-quantize properties, which wrap the float backend's groups together with the conversions around them.

    DequantizeLinear ...  ->  group  ->  [smoothing Mul]  ->  QuantizeLinear

The kernel then reads and writes 8 bits. Tools that round after every operator leave a QuantizeLinear and a
DequantizeLinear before each bias, sum and activation, so a group goes on through those too.
"""

from collections.abc import Collection

import onnx_ir as ir

from graphweld.backends.cpu.attention import Attention
from graphweld.backends.cpu.common.epilogues import REACH, keeps_shape
from graphweld.backends.cpu.common.operands import is_elementwise, operands
from graphweld.backends.cpu.common.rules import Fusion
from graphweld.backends.cpu.conv import Conv
from graphweld.backends.cpu.dense import Dense
from graphweld.backends.cpu.elementwise import Elementwise
from graphweld.backends.cpu.rows import Rows
from graphweld.backends.cpu_quantize.codings import (
    DEQUANTIZE,
    QUANTIZE,
    coding_of,
    dequantizes_activation,
    weights_of,
)
from graphweld.rules import (
    Editor,
    Selector,
    graphs_within,
    is_constant,
    is_op,
    kind_of,
    only_reader,
    producer_of,
    typed_like,
)


def separate_dequantize(model: ir.Model) -> bool:
    """Gives each reader of a DequantizeLinear its own, which it can then take into its group."""
    editor, changed = Editor(model, annotated=True), False
    for graph in list(graphs_within(model.graph)):
        for node in [node for node in graph if dequantizes_activation(node) or weights_of(node) is not None]:
            floats = node.outputs[0]
            for reader in floats.consumers():
                if only_reader(floats) is not reader:
                    own = typed_like(editor.before(reader).repeat(node)[0], floats)
                    for index in [index for index, value in enumerate(reader.inputs) if value is floats]:
                        reader.replace_input_with(index, own)
                    changed = True
            if not floats.uses() and not floats.is_graph_output():
                graph.remove(node, safe=True)
    return changed


class _Conversions(Selector):
    def __init__(self, owner: "FoldConversions") -> None:
        self._owner = owner
        self._members: set[ir.Node] = set()

    def select(self, node: ir.Node) -> bool:
        if not self._owner.starts_at(node):
            return False
        computing = [node, *self._owner.tail_of(node)]
        apart = self._owner.left_outside(node)
        read = [value for member in computing for value in operands(member) if value not in apart]
        sources = [value.producer() for value in read if only_reader(value) is not None]
        self._members = {*computing, *(source for source in sources if source and self._owner.takes(source, node))}
        return len(self._members) > 1

    def select_input(self, node: ir.Node, producer: ir.Node) -> bool:
        return producer in self._members

    def select_output(self, node: ir.Node, consumer: ir.Node) -> bool:
        return consumer in self._members


class FoldConversions(Fusion):
    """By default, it starts at the groups of its own kind."""

    inference_only = True

    def create_selector(self) -> Selector:
        return _Conversions(self)

    def starts_at(self, node: ir.Node) -> bool:
        return bool(kind_of(node) == self.kind)

    def takes(self, source: ir.Node, seed: ir.Node) -> bool:
        """Whether to take in a producer that only the group reads."""
        return _is_conversion(source, DEQUANTIZE)

    def left_outside(self, seed: ir.Node) -> Collection[ir.Value | None]:
        """The inputs that the kernel must get as floats."""
        return ()

    def tail_of(self, seed: ir.Node) -> list[ir.Node]:
        """The nodes after the seed that join it."""
        path = [seed]
        while len(path) < REACH and len(path[-1].outputs) == 1 and (reader := only_reader(path[-1].outputs[0])):
            if not _is_lane_wise(reader) or keeps_shape(seed, reader) is not True or _has_nearer_product(reader, path):
                break
            path.append(reader)
        while len(path) > 1 and is_op(path[-1], DEQUANTIZE):  # it belongs to its reader
            path.pop()
        return path[1:] if any(is_op(node, QUANTIZE) for node in path) else []


def _is_conversion(node: ir.Node | None, op_type: str) -> bool:
    return is_op(node, op_type) and coding_of(node) is not None


def _is_lane_wise(node: ir.Node) -> bool:
    return coding_of(node) is not None or is_elementwise(node) or kind_of(node) == Elementwise.kind


def _has_nearer_product(node: ir.Node, path: list[ir.Node]) -> bool:
    """A sum is left to the product whose floats it reads, which then need not be stored."""
    rivals = [value.producer() for value in operands(node) if only_reader(value) is node]
    return any(rival and rival not in path and kind_of(rival) in (Conv.kind, Dense.kind) for rival in rivals)


def _rounding_of(value: ir.Value) -> list[ir.Node]:
    """Return the first QuantizeLinear that reads the value, directly or through a Mul by a constant."""
    for reader in value.consumers():
        if reader.graph is not value.graph:
            continue
        if _is_conversion(reader, QUANTIZE):
            return [reader]
        if is_op(reader, "Mul") and any(map(is_constant, reader.inputs)) and reader.outputs[0].shape == value.shape:
            after = only_reader(reader.outputs[0])
            if after is not None and _is_conversion(after, QUANTIZE):
                return [reader, after]
    return []


class _QuantizedProduct(FoldConversions):
    def takes(self, source: ir.Node, seed: ir.Node) -> bool:
        return super().takes(source, seed) or source.outputs[0] in seed.inputs[:2]

    def left_outside(self, seed: ir.Node) -> Collection[ir.Value | None]:
        # A group's inputs come in order of first use, so its product's operands are the first two.
        data, weights = map(producer_of, (*seed.inputs, None)[:2])
        return () if dequantizes_activation(data) and weights_of(weights) is not None else seed.inputs[:2]


class QuantizedConv(_QuantizedProduct):
    """Runs a convolution on 8-bit inputs and weights, with its residual sum, activation and requantization."""

    name = "quantized_conv"
    kind = Conv.kind


class QuantizedDense(_QuantizedProduct):
    """Runs a dense layer on 8-bit inputs and weights, with its element-wise nodes and requantization."""

    name = "quantized_dense"
    kind = Dense.kind


class QuantizedAttention(FoldConversions):
    """Lets attention read 8-bit queries, keys and values, and write an 8-bit result."""

    name = "quantized_attention"
    kind = Attention.kind

    def tail_of(self, seed: ir.Node) -> list[ir.Node]:
        return _rounding_of(seed.outputs[0]) if only_reader(seed.outputs[0]) else []


class QuantizedRows(FoldConversions):
    """Lets a norm or softmax write an 8-bit copy of its result in the same pass."""

    name = "quantized_rows"
    kind = Rows.kind

    def tail_of(self, seed: ir.Node) -> list[ir.Node]:
        return [node for value in seed.outputs for node in _rounding_of(value)]


class QuantizedPool(FoldConversions):
    """Groups an average pool with the conversions from and to 8 bits."""

    name = "quantized_pool"
    kind = "pool:1"

    def starts_at(self, node: ir.Node) -> bool:
        return is_op(node, "AveragePool", "GlobalAveragePool")

    def tail_of(self, seed: ir.Node) -> list[ir.Node]:
        reader = only_reader(seed.outputs[0])
        return [reader] if reader is not None and _is_conversion(reader, QUANTIZE) else []


class QuantizedElementwise(FoldConversions):
    """Runs the sums, products and other element-wise nodes that are left straight from 8 bits to 8 bits."""

    name = "quantized_elementwise"
    kind = Elementwise.kind

    def starts_at(self, node: ir.Node) -> bool:
        return _is_lane_wise(node) and not is_op(node, DEQUANTIZE)
