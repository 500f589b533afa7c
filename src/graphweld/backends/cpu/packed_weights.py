"""Products and look-ups whose weights are stored in fewer bits than they compute with, and stay so."""

from typing import Any

import onnx_ir as ir

from graphweld.backends.cpu.common.epilogues import with_epilogue
from graphweld.backends.cpu.common.operands import FLOAT, Verdict, is_float, operand
from graphweld.backends.cpu.common.rules import Fusion, QuietChain, Rewrite
from graphweld.backends.cpu.common.stored import BLOCK_PRODUCTS, WEIGHT_POSITIONS, unpacking_of, weights_of
from graphweld.rules import (
    Builder,
    Chain,
    Step,
    Subgraph,
    is_constant,
    only_reader,
    remove_dead_nodes,
    stored_in_16_bits,
)

# Smaller matrices are multiplied from float32 anyway.
_LEAST_NARROWED = 1 << 16


class NarrowWeights(Rewrite):
    """Takes the large matrices of a 16-bit model back to 16 bits, once the other rewrites have read them as float32."""

    name = "narrow_weights"

    _casts: dict[tuple[ir.Graph | None, ir.Value], ir.Value]

    def pre_partition(self, model: ir.Model, options: dict[str, Any]) -> None:
        self._casts = {}

    def post_partition(self, model: ir.Model) -> None:
        del self._casts
        remove_dead_nodes(model.graph)

    def create_selector(self) -> Chain:
        return QuietChain(Step(*WEIGHT_POSITIONS, where=_has_widened_weights))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (reader,) = subgraph.nodes
        build, inputs, position = Builder(reader), list(reader.inputs), WEIGHT_POSITIONS[reader.op_type]
        wide = operand(reader, position)
        if (reader.graph, wide) not in self._casts:
            stored = stored_in_16_bits(wide)
            assert stored is not None
            self._casts[reader.graph, wide] = build.cast(build.constant(stored.numpy(), f"{wide.name}_stored"), FLOAT)
        inputs[position] = self._casts[reader.graph, wide]
        return build.repeat(reader, inputs)[0]


def _has_widened_weights(reader: ir.Node) -> bool:
    stored = stored_in_16_bits(weights_of(reader))
    return stored is not None and len(stored.shape) == 2 and stored.size >= _LEAST_NARROWED


class SeparateUnpacking(Rewrite):
    """Gives each reader of packed weights its own copy of the nodes that unpack them, so that they can join it."""

    name = "separate_unpacking"

    def create_selector(self) -> Chain:
        return QuietChain(Step(*WEIGHT_POSITIONS, where=_shares_unpacking))

    def create_node(self, subgraph: Subgraph) -> ir.Value:
        (reader,) = subgraph.nodes
        build, inputs, steps = Builder(reader), list(reader.inputs), unpacking_of(reader)
        value = steps[0].inputs[0]
        for step in steps:
            (value,) = build.repeat(step, [value, *step.inputs[1:]])
        inputs[WEIGHT_POSITIONS[reader.op_type]] = value
        return build.repeat(reader, inputs)[0]

    def post_partition(self, model: ir.Model) -> None:
        remove_dead_nodes(model.graph)


def _shares_unpacking(reader: ir.Node) -> bool:
    return any(step.graph is not reader.graph or not only_reader(step.outputs[0]) for step in unpacking_of(reader))


def _unpacking() -> Step:
    """At most a DequantizeLinear, a Cast and a Transpose. Each may be absent."""
    step = None
    for op_types in (("DequantizeLinear",), ("Cast", "Transpose"), ("Cast", "Transpose")):
        step = Step(*op_types, inputs=[step], optional=True)
    assert step is not None
    return step


class PackedDense(Fusion):
    """Groups such a product with the nodes that unpack its weights, and with any element-wise nodes after it."""

    name = "packed_dense"
    kind = "packed_dense:1"

    def create_selector(self) -> Chain:
        return with_epilogue(("Gemm", "MatMul", *BLOCK_PRODUCTS), _is_packed, inputs=[None, _unpacking()])


def _is_packed(product: ir.Node) -> Verdict:
    return (is_constant(product.inputs[1]) if product.domain else bool(unpacking_of(product))) and is_float(product)


class PackedGather(Fusion):
    """Groups a Gather with the nodes that unpack its table, so that only the chosen rows are unpacked."""

    name = "packed_gather"
    kind = "packed_gather:1"

    def create_selector(self) -> Chain:
        return QuietChain(Step("Gather", where=lambda node: bool(unpacking_of(node)), inputs=[_unpacking()]))
